"""Row steps and sparse ops on big tables. Each batch has new ids."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxapply as ja

from . import peers
from .ops import NUMBERS, Op
from .race import BASELINE, US, compiling, jitted, settings, values
from .transforms import in_two_calls

# The table's shape and the number of ids in a batch.
LAYOUTS = {"embedding": ((10**6, 64), 8192), "wide": ((2**24,), 160_000)}
RATE, ACCUMULATOR = NUMBERS["lr"], 0.1


@cache
def _ids(height, count, pattern):
    """Enough batches that their rows have left the cache when the first comes round again."""
    random, shape = np.random.default_rng(0), (np.clip(2**22 // count, 4, 256), count)
    first = random.integers(height, size=(shape[0], 1))
    ids = {
        # A hash spreads the frequent ids over the table.
        "Zipf": lambda: np.uint64(random.zipf(1.1, shape)) * np.uint64(2654435761),
        "random": lambda: random.integers(height, size=shape),
        "sorted": lambda: np.sort(random.integers(height, size=shape)),
        "strided": lambda: first + 64 * np.arange(count),
        "equal": lambda: np.broadcast_to(first, shape),
    }[pattern]()
    return list(np.int32(ids % height))


class Problem:
    """A table of ones, batches of ids, and a target for each looked-up row."""

    def __init__(self, layout, pattern="Zipf", taller=1, more_ids=1):
        (height, *row), count = LAYOUTS[layout]
        self.shape = taller * settings.size(height), *row
        self.ids = _ids(self.shape[0], more_ids * settings.size(count), pattern)
        self.target = values((len(self.ids[0]), *row))

    def full(self, value):
        return np.full(self.shape, value, np.float32)

    def contender(self, step, tx, dtype=jnp.float32, agrees=True):
        table, batches = jnp.ones(self.shape, dtype), [(x,) for x in self.ids]
        state, target = (table, jax.jit(tx.init)(table)), self.target.astype(dtype)
        return jitted(partial(step, tx), state, target, batches=batches, agrees=agrees)


def _loss(tables, target, ids):
    errors = jax.tree.map(lambda table, ids: jnp.square(table[ids] - target).sum(), tables, ids)
    return sum(jax.tree.leaves(errors)) / 2


def _on_rows(tx, state, target, ids, library=ja, catch_up=False):
    params, opt_state = state
    rows = library.select_rows(params, ids, *[opt_state] * catch_up)
    grads = jax.grad(_loss)(rows.params, target, rows.ids)
    return library.update_rows(tx, grads, opt_state, params, rows)


def _dense(tx, state, target, ids):
    return in_two_calls(tx, state, jax.grad(_loss)(state[0], target, ids))


def _adagrad(problem):
    table, data = problem.full(1), (problem.target, problem.ids)
    return {
        US: problem.contender(_on_rows, ja.adagrad(RATE, ACCUMULATOR)),
        "TensorFlow": peers.tf_rows(
            Op("SparseApplyAdagrad"), [table, problem.full(ACCUMULATOR)], *data
        ),
        "PyTorch": peers.torch_rows(
            "Adagrad", table, *data, lr=RATE, initial_accumulator_value=ACCUMULATOR
        ),
        "FBGEMM": peers.fbgemm_rows("EXACT_ADAGRAD", table, *data, ACCUMULATOR, learning_rate=RATE),
        "dense Optax": problem.contender(_dense, optax.adagrad(RATE, ACCUMULATOR)),
    }


def _ftrl(problem):
    op, state = Op("SparseApplyFtrl"), [problem.full(x) for x in (1, ACCUMULATOR, 0)]
    tx = ja.ftrl(RATE, initial_accumulator_value=ACCUMULATOR, l1=NUMBERS["l1"], l2=NUMBERS["l2"])
    return {
        US: problem.contender(_on_rows, tx),
        "TensorFlow": peers.tf_rows(op, state, problem.target, problem.ids),
    }


def _adam(problem):
    tx, old = optax.adam(RATE), settings.baseline
    return {
        US: problem.contender(_on_rows, tx),
        "PyTorch": peers.torch_rows(
            "SparseAdam", problem.full(1), problem.target, problem.ids, agrees=False, lr=RATE
        ),
        BASELINE: old and problem.contender(partial(_on_rows, library=old), tx),
    }


def _race(build, layout):
    return lambda: build(Problem(layout))


def rows():
    """Row steps on Zipf ids: lookup, gradient and update"""
    for name, build in ("Adagrad", _adagrad), ("FTRL", _ftrl), ("optax.adam", _adam):
        for layout in LAYOUTS:
            yield f"{name}, {layout}", _race(build, layout)


def _bfloat16(problem):
    tx = ja.adagrad(RATE)
    return {
        US: problem.contender(_on_rows, tx, jnp.bfloat16, agrees=False),
        "float32": problem.contender(_on_rows, tx, agrees=False),
    }


def _rowwise(problem):
    data = problem.full(1), problem.target, problem.ids
    return {
        US: problem.contender(_on_rows, ja.rowwise_adagrad(RATE, ACCUMULATOR)),
        "FBGEMM": peers.fbgemm_rows(
            "EXACT_ROWWISE_ADAGRAD", *data, ACCUMULATOR, learning_rate=RATE
        ),
    }


def _caught_up(problem):
    """Results are not compared: lazy Adam has no decay, and our idle rows lag until settled."""
    tx, decay = ja.adam(1e-3), {"weight_decay": 0.1}
    return {
        US: problem.contender(partial(_on_rows, catch_up=True), ja.catch_up(tx, **decay)),
        "lazy Adam": problem.contender(_on_rows, tx, agrees=False),
        "dense Optax": problem.contender(_dense, optax.adamw(1e-3, **decay), agrees=False),
    }


def variants():
    """Other row steps on Zipf ids"""
    yield "rowwise_adagrad, embedding", _race(_rowwise, "embedding")
    yield "catch_up AdamW, embedding", _race(_caught_up, "embedding")
    for layout in LAYOUTS:
        yield f"bfloat16 Adagrad, {layout}", _race(_bfloat16, layout)


def scaling():
    """Adagrad row steps against the same step on random ids"""

    def build(layout, change):
        problems = Problem(layout, **{"pattern": "random"} | change), Problem(layout, "random")
        ours, plain = (x.contender(_on_rows, ja.adagrad(RATE), agrees=False) for x in problems)
        return {US: ours, "random ids": plain}

    changes = {"table 4 times taller": {"taller": 4}, "10 times the ids": {"more_ids": 10}}
    changes |= {f"{x} ids": {"pattern": x} for x in ("strided", "sorted", "equal")}
    for layout in LAYOUTS:
        for name, change in changes.items():
            yield f"{layout}, {name}", partial(build, layout, change)


def tables():
    """Tracing and compiling one step for 26 tables of 10 to 10^7 rows"""

    def build(tx):
        heights = np.geomspace(10, 10**7, 26).astype(int)
        params = [jax.ShapeDtypeStruct((n, 16), jnp.float32) for n in heights]
        ids = [np.zeros(2048, np.int32)] * len(params)
        arguments = (params, jax.eval_shape(tx.init, params)), values((2048, 16)), ids
        return {
            US: compiling(partial(_on_rows, tx), *arguments),
            "dense Optax": compiling(partial(_dense, tx), *arguments),
        }

    yield "optax.adam", partial(build, optax.adam(RATE))


def _in_sequence(name, problem):
    op = Op(name)
    inputs = op.inputs(problem.shape, grad_shape=problem.target.shape)
    return {
        US: op.contender(ja, *inputs, batches=[(x,) for x in problem.ids]),
        # TensorFlow's Adagrad gives the repeats of an id to threads that race.
        "TensorFlow": peers.tf_op(op, *inputs, problem.ids, agrees=name != "SparseApplyAdagrad"),
    }


def sparse():
    """Sparse ops on Zipf ids, duplicates in sequence"""
    for name in "SparseApplyAdagrad", "SparseApplyFtrl":
        for layout in LAYOUTS:
            yield f"{name}, {layout}", _race(partial(_in_sequence, name), layout)
