"""A converted run goes on under `sparse`, on rows and with the numbers of live Keras."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from runs import k3, keras, tf

import jaxapply as ja

pytestmark = pytest.mark.tensorflow

RATE = k3.schedules.CosineDecay(0.05, 30)
RUNS = {
    "AdamW": partial(k3.AdamW, RATE, 0.3, global_clipnorm=0.9),
    "Nadam": partial(k3.Nadam, 0.05, weight_decay=0.3),
    "averaging": partial(k3.AdamW, 0.05, 0.3, use_ema=True, ema_overwrite_frequency=7),
    "accumulating": partial(k3.SGD, RATE, weight_decay=0.3, gradient_accumulation_steps=3),
}
START = np.random.default_rng(0).normal(size=(50_000, 4)).astype("float32")
BATCHES = np.random.default_rng(1).integers(20, size=(20, 3))


def gradient(table, ids):
    return jax.grad(lambda table: ((table[ids] - 3) ** 2).sum())(table)


@pytest.mark.parametrize("case", RUNS)
@pytest.mark.parametrize(
    "catch_up", [pytest.param(False, marks=pytest.mark.slow), True], ids=["scan", "catch_up"]
)
def test_rows_follow_keras(case, catch_up):
    optimizer, variable = RUNS[case](), keras.Variable(START)

    def train_keras(batches):
        for ids in batches:
            optimizer.apply([tf.constant(gradient(variable.numpy(), ids))], [variable])

    def step(carry, ids):
        table, state = carry
        return ja.apply_gradients(tx, gradient(table, ids), state, table), None

    train_keras(BATCHES[:4])
    tx, *carry = ja.from_tensorflow(optimizer, variable)
    if catch_up:
        tx = ja.catch_up(tx)
        carry[1] = tx.init(*carry)
        one_step = jax.jit(ja.sparse(step, strict=True))
        for ids in BATCHES[4:]:
            carry, _ = one_step(tuple(carry), ids)
    else:
        train = ja.sparse(lambda carry, ids: jax.lax.scan(step, carry, ids), strict=True)
        carry, _ = jax.jit(train)(tuple(carry), BATCHES[4:])
    table, state = ja.settle(*carry)

    train_keras(BATCHES[4:])
    np.testing.assert_allclose(table, variable.numpy(), atol=1e-5)
    if optimizer.use_ema:
        optimizer.finalize_variable_values([variable])
        np.testing.assert_allclose(optax.tree.get(state, "average"), variable.numpy(), atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [k3.Adamax, k3.Ftrl, k3.Lamb, k3.Adafactor, partial(k3.Adam, gradient_accumulation_steps=2)],
)
def test_what_cannot_catch_up_is_refused(make):
    with pytest.raises(ValueError, match="catch_up"):
        ja.catch_up(ja.from_tensorflow(make(), keras.Variable(START))[0]).init(START)
