"""PyTorch as a contender on a CPU or GPU, and TensorFlow and FBGEMM on a CPU, if installed."""

import importlib
import importlib.util
import inspect
import itertools
from functools import partial

import jax
import numpy as np

from .race import ON_CPU, Contender


def _load(name):
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


torch = _load("torch")
if torch and not (ON_CPU or (jax.default_backend() == "gpu" and torch.cuda.is_available())):
    torch = None
fbgemm = ON_CPU and torch and _load("fbgemm_gpu")
tf = ON_CPU and _load("tensorflow")
if tf:
    tf.config.set_visible_devices([], "GPU")


def _cycling(step, batches, result):
    batches = itertools.cycle(batches)
    return Contender(lambda: step(*next(batches)), result, lambda: torch.cuda.synchronize())


def _bound(op, state, operands):
    """The variable, and the raw op as a function of the operands that are still missing."""
    variables = [tf.Variable(x) for x in state]
    function = getattr(tf.raw_ops, op.resource_name)
    handles = zip(inspect.signature(function).parameters, variables, strict=False)
    dtypes = {float: variables[0].dtype, int: tf.int64}
    keywords = {name: x.handle for name, x in handles} | {
        name: tf.constant(x, dtypes.get(type(x))) for name, x in operands.items()
    }
    call = partial(function, **keywords)
    call.variables = variables  # A handle does not keep its variable alive.
    return variables[0], call


def tf_function(op, state, grad):
    """A `tf.function` that applies the raw op to its argument, and returns the variable's sum."""
    if not tf:
        return None
    var, call = _bound(op, state, op.numbers)

    @tf.function(autograph=False)
    def step(grad):
        call(**{op.grad: grad})
        return tf.reduce_sum(var)

    return _cycling(step, [(tf.constant(grad),)], var.numpy)


def tf_op(op, state, operands, ids=None, agrees=True):
    """TensorFlow's eager raw op. A sparse one takes each batch of `ids` in turn."""
    if not tf:
        return None
    var, call = _bound(op, state, operands)
    result = var.numpy if agrees else None
    if ids is None:
        return _cycling(call, [()], result)
    return _cycling(lambda x: call(indices=x), [(tf.constant(x),) for x in ids], result)


def tf_rows(op, problem, *slots):
    """A row step in a `tf.function`, with repeats summed as in TensorFlow's own optimizers."""
    if not tf:
        return None
    state = [np.full(problem.shapes[0], x, np.float32) for x in (1, *slots)]
    (table, call), target = _bound(op, state, op.numbers), tf.constant(problem.target)

    @tf.function(autograph=False)
    def step(ids):
        (distinct, positions), rows = tf.unique(ids), tf.gather(table, ids)
        grad = target if problem.given else rows - target
        call(
            indices=distinct, grad=tf.math.unsorted_segment_sum(grad, positions, tf.size(distinct))
        )
        return rows if problem.given else None

    return _cycling(step, [(tf.constant(x),) for x in problem.batches], table.numpy)


def tf_tree(name, learning_rate, params, grads):
    """A step of a `tf.compat.v1.train` optimizer in a `tf.function`."""
    if not tf:
        return None
    variables, grads = [tf.Variable(x) for x in params], [tf.constant(x) for x in grads]
    optimizer = getattr(tf.compat.v1.train, name)(learning_rate)

    @tf.function(autograph=False)
    def step():
        optimizer.apply_gradients(zip(grads, variables, strict=True))

    return _cycling(step, [()], variables[0].numpy)


def _tensor(x):
    return torch.tensor(x, device="cpu" if ON_CPU else "cuda")


def torch_fused(name, var, grad, **options):
    """A step of `torch.optim`, with its fused kernel, which Adagrad may have only for a CPU."""
    if not torch:
        return None
    param = _tensor(var)
    param.grad = _tensor(grad)
    kernel = "fused" if ON_CPU or name != "Adagrad" else "foreach"
    optimizer = getattr(torch.optim, name)([param], **{kernel: True}, **options)
    return _cycling(optimizer.step, [()], None)


def _backward(problem):
    """A function that sends the problem's gradient back from the looked-up rows."""
    target = _tensor(problem.target.reshape(len(problem.target), -1))
    return lambda rows: rows.backward(target if problem.given else rows.detach() - target)


def torch_rows(name, problem, agrees=True, **options):
    """A row step of `torch.optim` on the sparse gradient of an embedding."""
    if not torch:
        return None
    torch.sparse.check_sparse_tensor_invariants.disable()
    (shape,), backward = problem.shapes, _backward(problem)
    table = _tensor(np.ones(shape, np.float32).reshape(shape[0], -1))
    optimizer = getattr(torch.optim, name)([table.requires_grad_()], **options)

    def step(ids):
        optimizer.zero_grad()
        backward(torch.nn.functional.embedding(ids, table, sparse=True))
        optimizer.step()

    result = (lambda: table.detach().cpu().numpy()) if agrees else None
    return _cycling(step, [(_tensor(np.int64(x)),) for x in problem.batches], result)


def fbgemm_rows(name, problem, learning_rate, accumulator):
    """FBGEMM's batched tables, which its backward pass updates. It has no scalar rows."""
    if not fbgemm or len(problem.shapes[0]) == 1:
        return None
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training

    where = training.EmbeddingLocation.HOST, training.ComputeDevice.CPU
    embedding = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, *where) for shape in problem.shapes],
        optimizer=training.OptimType[name],
        learning_rate=learning_rate,
    )
    tables, backward = embedding.split_embedding_weights(), _backward(problem)
    for table, (slot,) in zip(tables, embedding.split_optimizer_states(), strict=True):
        table.fill_(1)
        slot.fill_(accumulator)
    batches = [
        (_tensor(np.int64(ids)), _tensor(np.cumsum(np.r_[0, lengths], dtype=np.int64)))
        for ids, lengths in map(problem.ragged, problem.batches)
    ]
    return _cycling(lambda *batch: backward(embedding(*batch)), batches, tables[0].numpy)
