"""`lazy` and `update_rows` around optimizers that spread a step over several calls."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from steps import PARAMS, close, loss, start

import jaxapply as ja

each = pytest.mark.parametrize
ADAM, CLIP = optax.adam(0.1), optax.clip_by_global_norm(1.0)
IS_TABLE = {"table": True, "head": False}
MICRO_BATCHES = np.int32([[1, 2], [4, 5], [7, 7], [2, 10]])


def own_accumulator(advance, by_cond=False):
    """`advance` takes a counter, and returns whether the step is due and the next counter."""

    def update(grads, state, params=None):
        due, count = advance(state["count"])
        total, zeros = optax.tree.add(state["total"], grads), optax.tree.zeros_like(grads)
        if by_cond:
            updates, total = lax.cond(due, lambda: (total, zeros), lambda: (zeros, total))
        else:
            updates, total = optax.tree.scale(due, total), optax.tree.scale(~due, total)
        return updates, {"count": count, "total": total}

    def init(params):
        return {"count": jnp.int32(0), "total": optax.tree.zeros_like(params)}

    return optax.GradientTransformation(init, update)


def multi_steps(tx=ADAM, k=4, **options):
    return optax.MultiSteps(tx, k, **options).gradient_transformation()


def converted(**settings):
    return ja.from_keras_config({"class_name": "Adam", "config": settings})


def is_even(step):
    return step % 2 == 0


SPANNING = {
    "MultiSteps": optax.MultiSteps(ADAM, 4),
    "a long round": multi_steps(k=100_000),
    "a schedule of rounds": multi_steps(k=lambda step: jnp.where(step < 1000, 1, 2)),
    "skipping": multi_steps(should_skip_update_fn=optax.skip_not_finite),
    "apply_every first": optax.chain(CLIP, optax.apply_every(2), ADAM, CLIP),
    "apply_every last": optax.chain(ADAM, optax.apply_every(2)),
    "partition": optax.partition({True: multi_steps(), False: ADAM}, IS_TABLE),
    "masked": optax.masked(optax.apply_every(3), IS_TABLE),
    "injected": optax.inject_hyperparams(optax.apply_every)(k=2),
    "if finite": optax.apply_if_finite(multi_steps(), 3),
    "converted": converted(gradient_accumulation_steps=3, use_ema=True),
    "own remainder": own_accumulator(lambda n: (n % 3 == 2, n + 1)),
    "own mask of bits": own_accumulator(lambda n: (n & 3 == 3, n + 1), by_cond=True),
    "own countdown": own_accumulator(lambda n: (n == 0, jnp.where(n == 0, 2, n - 1))),
    "a rate that is mostly zero": optax.chain(
        optax.trace(1.0), optax.scale_by_schedule(lambda n: -(n % 4 == 3).astype(float) / 4)
    ),
    "own rounds": own_accumulator(lambda n: ((n + 1) // 3 > n // 3, n + 1)),
    "own reset": optax.apply_if_finite(own_accumulator(lambda n: (n > 1, (n < 2) * (n + 1))), 1),
}
IN_ONE_CALL = {
    "a round of one": multi_steps(k=1),
    "apply_every call": optax.chain(optax.apply_every(1), ADAM),
    "if finite": optax.chain(ADAM, optax.apply_if_finite(optax.identity(), 3)),
    "a periodic rate": optax.chain(
        optax.adam(lambda n: 0.1 * (n % 5)), optax.apply_if_finite(optax.identity(), 3)
    ),
    "a late start": optax.adam(lambda n: jnp.where(n < 5, 0.0, 0.1)),
    "a late epoch": optax.inject_hyperparams(optax.adam)(lambda n: 0.1 * (n // 100 > 0)),
    "no first step": optax.contrib.adopt(0.1),
    "every other batch": optax.conditionally_mask(ADAM, is_even),
    "converted": converted(use_ema=True, ema_overwrite_frequency=3),
}


def lazily(tx):
    return jax.eval_shape(lambda: ja.lazy(tx).update(PARAMS, tx.init(PARAMS), PARAMS))


def by_hand(tx):
    def step(params):
        rows = ja.select_rows(params, {"table": MICRO_BATCHES[0]})
        return ja.update_rows(tx, rows.params, tx.init(params), params, rows)

    return jax.eval_shape(step, PARAMS)


@pytest.fixture(autouse=True)
def _as_optax_needs():
    with jax.numpy_dtype_promotion("standard"):
        yield


@each("name", SPANNING)
def test_lazy_refuses_a_step_over_several_calls(name):
    with pytest.raises(ValueError, match=r"lazy: `tx` must finish .*MultiSteps\(ja.lazy.*lax.scan"):
        lazily(SPANNING[name])


@each("name", ["partition", "converted", "own countdown"])
def test_update_rows_refuses_it_too(name):
    with pytest.raises(ValueError, match=r"update_rows: `tx` must finish .*params\['table'\]"):
        by_hand(SPANNING[name])


@each("name", IN_ONE_CALL)
def test_lazy_takes_a_step_in_one_call(name):
    assert lazily(IN_ONE_CALL[name])[0]["table"].shape == PARAMS["table"].shape


def test_update_rows_takes_a_round_of_one():
    assert by_hand(multi_steps(k=1))[0]["table"].shape == PARAMS["table"].shape


def test_an_accumulator_that_cannot_be_traced_is_known_by_its_state():
    tx, params = ja.lazy(multi_steps(optax.identity(), lambda n: 2 if n < 9 else 4)), jnp.ones(2)
    with pytest.raises(ValueError, match="lazy: `tx` must finish each step in one call"):
        tx.update(params, tx.init(params))


def test_both_recipes_train_every_micro_batch():
    lazy = ja.lazy(ADAM)

    def outside(params):
        def step(both, ids):
            return ja.apply_gradients(tx, jax.grad(loss)(both[0], ids), both[1], both[0]), None

        tx = optax.MultiSteps(lazy, len(MICRO_BATCHES))
        return lax.scan(step, start(tx, params), MICRO_BATCHES)[0][0]

    def in_a_scan(params, state):
        def add(total, ids):
            return optax.tree.add_scale(total, 1 / 4, jax.grad(loss)(params, ids)), None

        grads, _ = lax.scan(add, optax.tree.zeros_like(params), MICRO_BATCHES)
        return ja.apply_gradients(lazy, grads, state, params)

    # Adam's first step has the length of its rate.
    grads = jax.jit(jax.grad(loss))(PARAMS, MICRO_BATCHES.ravel())
    expected = {name: x - np.float32(0.1) * np.sign(grads[name]) for name, x in PARAMS.items()}
    assert set(np.flatnonzero(np.any(grads["table"], axis=1))) == set(MICRO_BATCHES.flat)
    close(jax.jit(outside)(PARAMS), expected, 1e-4)
    close(jax.jit(ja.sparse(in_a_scan, strict=True))(*start(lazy))[0], expected, 1e-4)
