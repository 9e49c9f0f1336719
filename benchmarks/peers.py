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


def cycling(step, batches, result):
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

    return cycling(step, [(tf.constant(grad),)], var.numpy)


def tf_op(op, state, operands, ids=None, agrees=True):
    """TensorFlow's eager raw op. A sparse one takes each batch of `ids` in turn."""
    if not tf:
        return None
    var, call = _bound(op, state, operands)
    result = var.numpy if agrees else None
    if ids is None:
        return cycling(call, [()], result)
    return cycling(lambda x: call(indices=x), [(tf.constant(x),) for x in ids], result)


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

    return cycling(step, [(tf.constant(x),) for x in problem.batches], table.numpy)


def tensor(x):
    return torch.tensor(x, device="cpu" if ON_CPU else "cuda")


def torch_fused(name, var, grad, **options):
    """A step of `torch.optim`, with its fused kernel."""
    if not torch:
        return None
    param = tensor(var)
    param.grad = tensor(grad)
    optimizer = getattr(torch.optim, name)([param], fused=True, **options)
    return cycling(optimizer.step, [()], None)


def _backward(problem):
    """A function that sends the problem's gradient back from the looked-up rows."""
    target = tensor(problem.target.reshape(len(problem.target), -1))
    return lambda rows: rows.backward(target if problem.given else rows.detach() - target)


def torch_rows(name, problem, agrees=True, **options):
    """A row step of `torch.optim` on the sparse gradient of an embedding."""
    if not torch:
        return None
    torch.sparse.check_sparse_tensor_invariants.disable()
    (shape,), backward = problem.shapes, _backward(problem)
    table = tensor(np.ones(shape, np.float32).reshape(shape[0], -1))
    optimizer = getattr(torch.optim, name)([table.requires_grad_()], **options)

    def step(ids):
        optimizer.zero_grad()
        backward(torch.nn.functional.embedding(ids, table, sparse=True))
        optimizer.step()

    result = (lambda: table.detach().cpu().numpy()) if agrees else None
    return cycling(step, [(tensor(np.int64(x)),) for x in problem.batches], result)


def fbgemm_tables(name, tables, learning_rate, accumulator):
    """FBGEMM's batched copies of these tables, which its backward pass updates."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training

    where = training.EmbeddingLocation.HOST, training.ComputeDevice.CPU
    embedding = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(*x.shape, *where) for x in tables],
        optimizer=training.OptimType[name],
        learning_rate=learning_rate,
    )
    own = embedding.split_embedding_weights(), embedding.split_optimizer_states()
    for start, table, (slot,) in zip(tables, *own, strict=True):
        table.numpy()[...] = start
        slot.fill_(accumulator)
    return embedding


def fbgemm_rows(name, problem, learning_rate, accumulator):
    """A row step of FBGEMM, which has no scalar rows."""
    if not fbgemm or len(problem.shapes[0]) == 1:
        return None
    ones = [np.broadcast_to(np.float32(1), shape) for shape in problem.shapes]
    embedding = fbgemm_tables(name, ones, learning_rate, accumulator)
    tables, backward = embedding.split_embedding_weights(), _backward(problem)
    batches = [
        (tensor(np.int64(ids)), tensor(np.cumsum(np.r_[0, lengths], dtype=np.int64)))
        for ids, lengths in map(problem.ragged, problem.batches)
    ]
    return cycling(lambda *batch: backward(embedding(*batch)), batches, tables[0].numpy)
