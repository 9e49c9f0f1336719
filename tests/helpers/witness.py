"""Runs the tables on TensorFlow. As a script, it records the results for the default tests.

python tests/helpers/witness.py
"""

import cases
import numpy as np
import optimizers
import tensorflow as tf
from recorded import PATH


def op_history(case, dtype, shape=cases.SHAPE):
    variables = {name: tf.Variable(x) for name, x in case.state(dtype, shape).items()}

    def step(_, operands):
        call(case, variables, {**operands, **case.settings})
        return {name: x.numpy() for name, x in variables.items()}

    return cases.run(case, dtype, step, shape)


def call(case, variables, arguments):
    dtype = next(iter(variables.values())).dtype
    # Without a dtype, TensorFlow would round a Python float to float32 on its way.
    arguments = {
        name: tf.constant(np.array(x, dtype.as_numpy_dtype)) if isinstance(x, float) else x
        for name, x in arguments.items()
    }
    handles = {name: x.handle for name, x in variables.items()}
    getattr(tf.raw_ops, case.name)(**case.raw_keywords(tf.raw_ops, handles), **arguments)


def trained(optimizer, rate=0.01):
    """The weights after the table's 100 steps."""
    var, finished = tf.Variable(optimizers.START), tf.Variable(0, dtype=tf.int64)
    if optimizer.witness.endswith("Optimizer"):
        needs = {"global_step": finished} if optimizer.name == "adagrad_da" else {}
        theirs = getattr(tf.compat.v1.train, optimizer.witness)(rate, **optimizer.theirs, **needs)
        for grad in optimizers.GRADIENTS:
            theirs.apply_gradients([(tf.constant(grad), var)], global_step=finished)
        return var.numpy()
    case = next(case for case in cases.DENSE if case.name == optimizer.witness)
    variables = {"var": var} | {
        x: tf.Variable(tf.zeros_like(var) + optimizer.starts.get(x, 0))
        for x in case.state_names[1:]
    }
    for t, grad in enumerate(optimizers.GRADIENTS, 1):
        powers = {
            f"{beta}_power": float(np.float32(optimizer.theirs[beta]) ** t)
            for beta in ("beta1", "beta2")
            if f"{beta}_power" in case.arguments
        }
        settings = {key: x(t - 1) if callable(x) else x for key, x in optimizer.theirs.items()}
        call(case, variables, {"lr": rate, "grad": grad, **powers, **settings})
    return var.numpy()


if __name__ == "__main__":
    tf.config.threading.set_intra_op_parallelism_threads(1)  # Sparse Adagrad races otherwise.
    results = {"version": tf.__version__}
    for case in cases.ALL:
        # The first and last step: enough to see an error grow, and small enough to commit.
        results |= {f"{case}/{x}": op_history(case, x)[[0, -1]] for x in cases.dtypes(case)}
    results |= {str(optimizer): trained(optimizer) for optimizer in optimizers.WITNESSED}
    np.savez_compressed(PATH, **results)
