"""TensorFlow, PyTorch and FBGEMM as contenders, where they are installed and can use JAX's device.

A row step looks up a batch of ids, and descends on half the rows' squared distance from `target`.
"""

import importlib
import importlib.util
import inspect
import itertools
import sys
from functools import partial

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
fbgemm = torch and _load("fbgemm_gpu", lambda _: False)
tf = _load("tensorflow", lambda tf: tf.config.list_physical_devices("GPU"))


def other_version(checkout):
    """The `jaxapply` of another checkout, under a module name of its own."""
    spec = importlib.util.spec_from_file_location("baseline", checkout / "jaxapply/__init__.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    ours, sys.modules["jaxapply"] = sys.modules["jaxapply"], module  # It imports itself by name.
    try:
        spec.loader.exec_module(module)
    finally:
        sys.modules["jaxapply"] = ours
    return module


def _cycling(step, batches, result):
    """TensorFlow and PyTorch return before a GPU has finished, but not before the CPU has."""
    batches = itertools.cycle(batches)

    def turn():
        step(*next(batches))
        if ON_GPU and tf:
            tf.test.experimental.sync_devices()
        if ON_GPU and torch:
            torch.cuda.synchronize()

    return Contender(turn, result)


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


def tf_op(op, state, operands, ids=None, agrees=True):
    """TensorFlow's eager raw op. A sparse one takes each batch of `ids` in turn."""
    if not tf:
        return None
    var, call = _bound(op, state, operands)
    result = var.numpy if agrees else None
    if ids is None:
        return _cycling(call, [()], result)
    return _cycling(lambda x: call(indices=x), [(tf.constant(x),) for x in ids], result)


def tf_rows(op, state, target, ids):
    """A row step in a `tf.function`, with repeats summed as in TensorFlow's own optimizers."""
    if not tf:
        return None
    table, call = _bound(op, state, op.numbers)
    target = tf.constant(target)

    @tf.function(autograph=False)
    def step(ids):
        distinct, positions = tf.unique(ids)
        grad = tf.gather(table, ids) - target
        call(
            indices=distinct, grad=tf.math.unsorted_segment_sum(grad, positions, tf.size(distinct))
        )

    return _cycling(step, [(tf.constant(x),) for x in ids], table.numpy)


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
    return torch.tensor(x, device="cuda" if ON_GPU else "cpu")


def torch_fused(name, var, grad, **options):
    """A step of `torch.optim`, with its fused kernel."""
    if not torch or (ON_GPU and name == "Adagrad"):
        return None
    param = _tensor(var)
    param.grad = _tensor(grad)
    return _cycling(getattr(torch.optim, name)([param], fused=True, **options).step, [()], None)


def torch_rows(name, table, target, ids, agrees=True, **options):
    """A row step of `torch.optim` on the sparse gradient of an embedding."""
    if not torch:
        return None
    torch.sparse.check_sparse_tensor_invariants.disable()
    table, target = (_tensor(x.reshape(len(x), -1)) for x in (table, target))
    optimizer = getattr(torch.optim, name)([table.requires_grad_()], **options)

    def step(ids):
        optimizer.zero_grad()
        rows = torch.nn.functional.embedding(ids, table, sparse=True)
        rows.backward(rows.detach() - target)
        optimizer.step()

    result = (lambda: table.detach().cpu().numpy()) if agrees else None
    return _cycling(step, [(_tensor(np.int64(x)),) for x in ids], result)


def fbgemm_rows(name, table, target, ids, accumulator, **options):
    """A row step of FBGEMM's fused embedding, with one id in each bag. It has no scalar rows."""
    if not fbgemm or table.ndim == 1:
        return None
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training

    embedding = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)],
        optimizer=training.OptimType[name],
        **options,
    )
    (weights,), ((slot,),) = embedding.split_embedding_weights(), embedding.split_optimizer_states()
    weights.copy_(torch.from_numpy(table))
    slot.fill_(accumulator)
    target, offsets = _tensor(target), torch.arange(len(target) + 1)

    def step(ids):
        rows = embedding(ids, offsets)
        rows.backward(rows.detach() - target)  # This also updates the table.

    return _cycling(step, [(_tensor(np.int64(x)),) for x in ids], weights.numpy)
