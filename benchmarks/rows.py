"""Dense training steps under `ja.jit` and `ja.sparse`, and sparse ops, on big tables."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxapply as ja

from . import peers
from .ops import NUMBERS, Op
from .problems import LAYOUTS, Bags, Problem
from .race import US, compiling, settings, values

RATE, ACCUMULATOR = NUMBERS["lr"], 0.1
ADAGRAD, ADAMW = optax.adagrad(RATE, ACCUMULATOR), optax.adamw(0.01, weight_decay=0.01)
HEIGHTS = np.geomspace(10**6, 10, 26).round().astype(int).tolist()
BY_HAND, UNDECORATED = "`select_rows`", "undecorated"


def _race(build, layout, **options):
    return lambda: build(Problem(*LAYOUTS[layout], **options))


def _adagrad(problem):
    return {
        US: problem.sparse(ADAGRAD),
        "TensorFlow": peers.tf_rows(Op("SparseApplyAdagrad"), problem, ACCUMULATOR),
        "PyTorch": peers.torch_rows(
            "Adagrad", problem, lr=RATE, initial_accumulator_value=ACCUMULATOR
        ),
        "FBGEMM": peers.fbgemm_rows("EXACT_ADAGRAD", problem, RATE, ACCUMULATOR),
        BY_HAND: problem.by_hand(ADAGRAD),
        UNDECORATED: problem.dense(ADAGRAD),
    }


def _rowwise(problem):
    tx = ja.rowwise_adagrad(RATE, ACCUMULATOR)
    return {
        US: problem.sparse(tx),
        "FBGEMM": peers.fbgemm_rows("EXACT_ROWWISE_ADAGRAD", problem, RATE, ACCUMULATOR),
        BY_HAND: problem.by_hand(tx),
    }


def _ftrl(problem):
    tx = ja.ftrl(RATE, initial_accumulator_value=ACCUMULATOR, l1=NUMBERS["l1"], l2=NUMBERS["l2"])
    return {
        US: problem.sparse(ja.lazy(tx)),  # A dense step would set the unused rows to 0.
        "TensorFlow": peers.tf_rows(Op("SparseApplyFtrl"), problem, ACCUMULATOR, 0),
        BY_HAND: problem.by_hand(tx),
    }


def _lazy_adam(problem):
    tx = optax.adam(RATE)
    return {
        US: problem.sparse(ja.lazy(tx)),
        # It adds epsilon before it corrects the bias, which shows where a gradient is small.
        "PyTorch": peers.torch_rows("SparseAdam", problem, agrees=False, lr=RATE),
        BY_HAND: problem.by_hand(tx),
    }


def rows():
    """One step a call under `sparse`, on Zipf ids"""
    for name, build in ("Adagrad", _adagrad), ("rowwise_adagrad", _rowwise):
        yield f"{name}, embedding", _race(build, "embedding")
        yield f"{name}, embedding, gradient given", _race(build, "embedding", given=True)
    yield "Adagrad, wide", _race(_adagrad, "wide")
    for name, build in ("FTRL", _ftrl), ("lazy Adam", _lazy_adam):
        for layout in LAYOUTS:
            yield f"{name}, {layout}", _race(build, layout)


def variants():
    """Other Adagrad steps under `sparse`"""

    def bags():
        problem = Bags(HEIGHTS, width=64, examples=512, longest=20)
        return {
            US: problem.sparse(ADAGRAD),
            "FBGEMM": peers.fbgemm_rows("EXACT_ADAGRAD", problem, RATE, ACCUMULATOR),
        }

    def bfloat16(problem):
        return {
            US: problem.sparse(ADAGRAD, dtype=jnp.bfloat16, agrees=False),
            "float32": problem.sparse(ADAGRAD, agrees=False),
        }

    yield "26 tables with bags, gradient given", bags
    for layout in LAYOUTS:
        yield f"bfloat16, {layout}", _race(bfloat16, layout)


def adamw():
    """A step of `optax.adamw` with dense results, on the embedding"""

    def in_a_scan(problem):
        options = {"scanned": settings.size(500), "agrees": False}
        return {
            US: problem.sparse(ADAMW, **options),
            "a lazy step": problem.sparse(ja.lazy(ADAMW), **options),
            "dense Optax": problem.dense(ADAMW, agrees=False),
        }

    def a_step_a_call(problem):
        return {
            US: problem.jit(ADAMW),
            "a lazy step": problem.sparse(ja.lazy(ADAMW)),
            "dense Optax": problem.dense(ADAMW),
        }

    yield "a step a call under `ja.jit`", _race(a_step_a_call, "embedding")
    yield "in a scan of 500", _race(in_a_scan, "embedding")


def _adagrad_alone(problem):
    return problem.sparse(ADAGRAD, agrees=False)


def _only_adding(problem):
    """Visits the rows that Adagrad does and computes next to nothing, so it times cache misses."""

    def step(state, target, ids):
        return jax.tree.map(lambda x: ja.scatter_add(x, ids, target), state), None

    return problem.contender(
        step, partial(jax.tree.map, jnp.zeros_like), problem.batches, agrees=False
    )


def scaling():
    """Adagrad under `sparse`, against the same step on the usual table and as many random ids"""

    def build(layout, taller=1, more=1, pattern="random", contender=_adagrad_alone):
        (height, *row), count = LAYOUTS[layout]
        return {
            US: contender(Problem((taller * height, *row), more * count, pattern)),
            "the usual step": contender(Problem(*LAYOUTS[layout], "random")),
        }

    changes = {
        "10 times the ids": {"more": 10},
        "10 times as tall": {"taller": 10},
        "10 times as tall, only adding": {"taller": 10, "contender": _only_adding},
    }
    changes |= {f"{x} ids": {"pattern": x} for x in ("strided", "sorted", "equal")}
    for layout in LAYOUTS:
        for name, change in changes.items():
            yield f"{layout}, {name}", partial(build, layout, **change)


def shares():
    """Small tables and large shares of them, on random ids"""

    def build(on_rows, tx, scanned, shape, count):
        problem = Problem(shape, count, "random")
        return {
            US: on_rows(problem, tx, scanned=scanned),
            UNDECORATED: problem.dense(tx, scanned=scanned),
        }

    few = [((10, 64), 256), ((1000, 64), 256), ((10**4, 64), 2048), ((10**5, 64), 32_768)]
    more = [((10, 64), 8), ((1000, 64), 32), ((1000, 64), 8192), ((10**4, 64), 256)]
    more += [((10**4, 64), 8192), ((10**5, 64), 8192), ((10**5, 64), 10**5)]
    more += [((10**6,), count) for count in (10**4, 10**5, 10**6)]
    for name, on_rows, tx, scanned, sizes in [
        ("Adagrad", Problem.sparse, ADAGRAD, None, sorted(few + more)),
        ("AdamW under `ja.jit`", Problem.jit, ADAMW, None, few),
        ("AdamW in a scan of 10", Problem.sparse, ADAMW, 10, few),
    ]:
        for shape, count in sizes:
            work = f"{name}, {' x '.join(f'{n:,}' for n in shape)}, {count:,} ids"
            yield work, partial(build, on_rows, tx, scanned, shape, count)


def _model_step(tx, state, target, ids):
    def loss(params):
        features = zip(params["tables"], ids, strict=True)
        x = sum(table[column] for table, column in features)
        return jnp.square(x - target).sum() + sum((x @ w).sum() for w in params["dense"])

    updates, opt_state = tx.update(jax.grad(loss)(state[0]), state[1], state[0])
    return optax.apply_updates(state[0], updates), opt_state


def compiles():
    """Tracing and compiling a step under `ja.jit`"""

    def build(tx, heights, leaves):
        like = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
        params = {"tables": [like((n, 16)) for n in heights], "dense": [like((16, 8))] * leaves}
        batch = values((2048, 16)), [np.zeros(2048, np.int32)] * len(heights)
        step, state = partial(_model_step, tx), (params, jax.eval_shape(tx.init, params))
        return {
            US: compiling(step, state, *batch, jit=ja.jit),
            UNDECORATED: compiling(step, state, *batch),
        }

    for name, tx in ("Adagrad", ADAGRAD), ("AdamW", ADAMW):
        yield f"{name}, one table", partial(build, tx, HEIGHTS[:1], 0)
        yield f"{name}, 26 tables", partial(build, tx, HEIGHTS, 0)
        yield f"{name}, a table and 100 dense leaves", partial(build, tx, HEIGHTS[:1], 100)


def sparse():
    """Sparse ops on Zipf ids, duplicates in sequence"""

    def build(name, problem):
        op = Op(name)
        inputs = op.inputs(problem.shapes[0], grad_shape=problem.target.shape)
        agrees = name != "SparseApplyAdagrad"  # TensorFlow gives an id's repeats to racing threads.
        return {
            US: op.contender(*inputs, batches=[(x,) for x in problem.batches]),
            "TensorFlow": peers.tf_op(op, *inputs, problem.batches, agrees=agrees),
        }

    for name in "SparseApplyAdagrad", "SparseApplyFtrl":
        for layout in LAYOUTS:
            yield f"{name}, {layout}", _race(partial(build, name), layout)
