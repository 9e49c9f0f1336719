"""Dense training steps under `ja.jit` and `ja.sparse`, and sparse ops, on big tables."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxapply as ja

from . import peers
from .ops import NUMBERS, Op
from .problems import HEIGHTS, LAYOUTS, Bags, Problem
from .race import US, compiling, settings, values

RATE, ACCUMULATOR = NUMBERS["lr"], 0.1
ADAGRAD, ADAMW = optax.adagrad(RATE, ACCUMULATOR), optax.adamw(0.01, weight_decay=0.01)
BY_HAND, UNDECORATED = "`select_rows`", "undecorated"


def _race(build, layout, **options):
    return lambda: build(Problem(*LAYOUTS[layout], **options))


def _adagrad(problem):
    return {
        (US, "`ja.jit`"): problem.jit(ADAGRAD),
        (US, "`sparse`"): problem.sparse(ADAGRAD),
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
    """One step a call on Zipf ids, under `sparse` unless stated"""
    for layout in LAYOUTS:
        yield f"Adagrad, {layout}", _race(_adagrad, layout)
    yield "rowwise_adagrad, embedding", _race(_rowwise, "embedding")
    yield "FTRL, wide", _race(_ftrl, "wide")
    yield "lazy Adam, embedding", _race(_lazy_adam, "embedding")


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
    yield "bfloat16, embedding", _race(bfloat16, "embedding")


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


def scaling():
    """Adagrad under `sparse`, against the same step on the embedding with as many random ids"""

    def build(taller=1, more=1, pattern="random"):
        (height, width), count = LAYOUTS["embedding"]
        problems = {
            US: Problem((taller * height, width), more * count, pattern),
            "the usual step": Problem((height, width), count, "random"),
        }
        return {name: x.sparse(ADAGRAD, agrees=False) for name, x in problems.items()}

    yield "10 times the ids", partial(build, more=10)
    yield "10 times as tall", partial(build, taller=10)
    yield "strided ids", partial(build, pattern="strided")


def shares():
    """Small tables and large shares of them under `ja.jit`, on random ids"""

    def build(tx, height, count):
        problem = Problem((height, 64), count, "random")
        return {US: problem.dense(tx, jit=ja.jit), UNDECORATED: problem.dense(tx)}

    sizes = (10, 256), (1000, 256), (10**4, 2048), (10**5, 32_768), (10**5, 10**5)
    for name, tx in ("Adagrad", ADAGRAD), ("AdamW", ADAMW):
        for height, count in sizes:
            yield f"{name}, {height:,} x 64, {count:,} ids", partial(build, tx, height, count)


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

    yield "Adagrad, 26 tables", partial(build, ADAGRAD, HEIGHTS, 0)
    yield "AdamW, one table", partial(build, ADAMW, HEIGHTS[:1], 0)
    yield "AdamW, 26 tables", partial(build, ADAMW, HEIGHTS, 0)
    yield "AdamW, a table and 100 dense leaves", partial(build, ADAMW, HEIGHTS[:1], 100)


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
