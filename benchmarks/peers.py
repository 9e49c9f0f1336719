"""TensorFlow and PyTorch as contenders, where they are installed and can use JAX's device."""

import importlib
import importlib.util

import jax
import numpy as np

from .race import Contender

ON_GPU = jax.default_backend() == "gpu"


def _load(name, sees_gpu):
    if importlib.util.find_spec(name) and jax.default_backend() != "tpu":
        module = importlib.import_module(name)
        return module if not ON_GPU or sees_gpu(module) else None
    return None


torch = _load("torch", lambda torch: torch.cuda.is_available())
tf = _load("tensorflow", lambda tf: tf.config.list_physical_devices("GPU"))


def raw_op(case, state, operands, prepare=None, agrees=True):
    """TensorFlow's eager raw op, or a `tf.function` that will `prepare` its operands first."""
    if not tf:
        return None
    variables = {name: tf.Variable(x) for name, x in state.items()}
    var = variables[case.state_names[0]]
    keywords = case.raw_keywords(tf.raw_ops, {k: x.handle for k, x in variables.items()}) | {
        name: tf.constant(x, var.dtype if isinstance(x, float) else tf.int64)
        for name, x in case.settings.items()
    }
    operands = {name: tf.constant(x) for name, x in operands.items()}
    op = getattr(tf.raw_ops, case.name)

    def call(operands):
        op(**keywords, **(prepare(**operands) if prepare else operands))

    call = tf.function(call, autograph=False) if prepare else call
    return Contender(waiting(lambda: call(operands)), var.numpy if agrees else None)


def waiting(step):
    """TensorFlow's eager calls return before the GPU has finished, but not before the CPU has."""
    return (lambda: (step(), tf.test.experimental.sync_devices())) if ON_GPU else step


def torch_optimizer(name, var, grad, indices=None, agrees=False, **options):
    """A step of `torch.optim`, on a sparse gradient if there are `indices`."""
    if not torch:
        return None

    def tensor(x):
        return torch.tensor(x, device="cuda" if ON_GPU else "cpu")

    param, grad = tensor(var), tensor(grad)
    if indices is not None:
        torch.sparse.check_sparse_tensor_invariants.disable()
        grad = torch.sparse_coo_tensor(tensor(np.int64(indices[None])), grad, var.shape)
    optimizer = getattr(torch.optim, name)([param], **options)

    def step():
        param.grad = grad
        optimizer.step()
        if ON_GPU:
            torch.cuda.synchronize()

    return Contender(step, (lambda: param.cpu().numpy()) if agrees else None)
