"""Row steps and sparse ops on big tables."""

import jax
import numpy as np
import optax

import jaxapply as ja
from tests.helpers import cases, optimizers

from . import ops, peers
from .race import US, donating, race, settings

# The table's shape and the number of ids in a batch.
SHAPES = {"embedding": ((10**6, 64), 8192), "wide": ((2**24,), 160_000)}


def _batch(shape, count, pattern="Zipf"):
    """A table's shape, ids and a gradient for each. Zipf's frequent ids are spread by a hash."""
    height, count, random = settings.size(shape[0]), settings.size(count), np.random.RandomState(0)
    ids = {
        "Zipf": lambda: np.uint64(random.zipf(1.1, count)) * np.uint64(2654435761) % height,
        "distinct": lambda: random.permutation(height)[:count],
        "random": lambda: random.randint(0, height, count),
        "sorted": lambda: np.sort(random.randint(0, height, count)),
        "strided": lambda: np.arange(count) * 64 % height,
        "equal": lambda: np.full(count, 7),
    }[pattern]()
    return (height, *shape[1:]), np.int32(ids), cases.draw(random, (count, *shape[1:]), np.float32)


def _loss(table, ids, grad):
    """Its gradient has one row of `grad` for each id."""
    return (table[ids] * grad).sum()


def _on_rows(tx, shape, ids, grad, **options):
    def step(state, ids, grad):
        params, opt_state = state
        rows = ja.select_rows(params, ids)
        grads = jax.grad(_loss)(rows.params, rows.ids, grad)
        return ja.update_rows(tx, grads, opt_state, params, rows)

    table = np.ones(shape, np.float32)
    return donating(step, (table, tx.init(table)), ids, grad, **options)


def _summed(indices, grad):
    distinct, positions = peers.tf.unique(indices)
    total = peers.tf.math.unsorted_segment_sum(grad, positions, peers.tf.size(distinct))
    return {"indices": distinct, "grad": total}


def _adagrad_peers(table, ids, grad):
    def dense(state, ids, grad):
        return optimizers.step(tx, *state, jax.grad(_loss)(state[0], ids, grad))

    tx = optax.adagrad(0.1)
    return {
        "torch": peers.torch_optimizer(
            "Adagrad", table, grad, ids, agrees=True, lr=0.1, initial_accumulator_value=0.1
        ),
        "dense Optax": donating(dense, (table, tx.init(table)), ids, grad),
    }


def rows():
    """Row steps on Zipf ids, duplicates summed"""
    for name, tx in ("Adagrad", ja.adagrad(0.1)), ("Ftrl", ja.ftrl(0.3, **cases.PENALTIES)):
        case = ops.CASES["SparseApply" + name]
        for label, layout in SHAPES.items():
            shape, ids, grad = _batch(*layout)
            starts = zip(case.state_names, (1, 0.1, 0), strict=False)
            state = {slot: np.full(shape, x, np.float32) for slot, x in starts}
            contenders = {
                US: _on_rows(tx, shape, ids, grad),
                "TensorFlow": peers.raw_op(case, state, {"indices": ids, "grad": grad}, _summed),
            }
            others = _adagrad_peers(state["var"], ids, grad) if name == "Adagrad" else {}
            yield race(f"{name}, {label}", contenders | others)


def scaling():
    """Adagrad row steps against the same step on random ids"""

    def step(*layout):
        return _on_rows(ja.adagrad(0.1), *_batch(*layout), result=None)

    for label, ((height, *row), count) in SHAPES.items():
        shape = height, *row
        base = {"base": step(shape, count, "random")}
        changes = {
            "table 10 times taller": ((10 * height, *row), count, "random"),
            "10 times the ids": (shape, 10 * count, "random"),
            **{f"{x} ids": (shape, count, x) for x in ("strided", "sorted", "equal")},
        }
        for change, layout in changes.items():
            yield race(f"{label}, {change}", {US: step(*layout), **base})


def sparse():
    """Sparse ops, duplicates in sequence"""
    for name in "SparseApplyAdagrad", "SparseApplyFtrl":
        case = ops.CASES[name]
        for label, layout in SHAPES.items():
            for pattern in "distinct", "Zipf":
                shape, ids, grad = _batch(*layout, pattern)
                state = {slot: np.ones(shape, np.float32) for slot in case.state_names}
                operands = {"indices": ids, "grad": grad}
                races = name == "SparseApplyAdagrad" and pattern == "Zipf"  # TensorFlow's threads.
                contenders = {
                    US: ops.ours(case, state, operands),
                    "TensorFlow": peers.raw_op(case, state, operands, agrees=not races),
                }
                yield race(f"{name}, {label}, {pattern}", contenders)
