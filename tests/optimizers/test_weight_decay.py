"""`with_weight_decay` gives jaxapply's optimizers the decay of AdamW."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxapply as ja

PARAMS = {"bias": jnp.float32([0.5, -2.0]), "kernel": jnp.cos(jnp.arange(6.0)).reshape(3, 2)}
COSINE = optax.cosine_decay_schedule(0.1, 12)


def train(tx, steps=10):
    def step(both, number):
        params, state = both
        grads = jax.tree.map(lambda x: jnp.sin(3 * x + number), params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), jnp.arange(steps, dtype="float32"))[0]


@pytest.mark.thorough
@pytest.mark.parametrize("rate", [0.1, COSINE], ids=["constant rate", "scheduled rate"])
@pytest.mark.parametrize(
    "decay", [0.0, 0.3, optax.linear_schedule(0.9, 0.0, 8)], ids=["none", "constant", "scheduled"]
)
def test_adam_becomes_optaxs_adamw(rate, decay):
    ours = ja.with_weight_decay(ja.adam(rate, eps=1e-12), decay)
    theirs = optax.inject_hyperparams(optax.adamw)(rate, eps=1e-12, weight_decay=decay)
    chex.assert_trees_all_close(train(ours)[0], train(theirs)[0], atol=2e-5)


def test_the_state_is_the_inner_optimizers():
    tx, weight = ja.with_weight_decay(ja.momentum(0.5, 0.5), 0.25), jnp.float32(4)
    chex.assert_trees_all_equal(tx.init(weight), ja.momentum(0.5).init(weight), strict=True)
    update, state = tx.update(jnp.float32(1), ja.MomentumState(jnp.int32(3), 2.0), weight)
    assert update == -0.5 * 2 - 0.5 * 0.25 * 4
    assert state == ja.MomentumState(4, 2.0)


def test_a_parameter_without_a_gradient_does_not_decay():
    tx = ja.with_weight_decay(ja.gradient_descent(0.5), 1.0)
    grads = {"bias": None, "kernel": jnp.zeros((3, 2))}
    params, _ = ja.apply_gradients(tx, grads, tx.init(PARAMS), PARAMS)
    chex.assert_trees_all_equal(params, {"bias": PARAMS["bias"], "kernel": PARAMS["kernel"] / 2})


def test_half_precision_keeps_its_dtype():
    tx, params = ja.with_weight_decay(ja.gradient_descent(0.5), 0.5), jnp.full(2, 4, jnp.bfloat16)
    updates, _ = tx.update(jnp.ones_like(params), tx.init(params), params)
    np.testing.assert_array_equal(updates, jnp.full(2, -1.5, jnp.bfloat16), strict=True)


def test_the_decay_can_be_injected():
    def adamw(learning_rate, weight_decay):
        return ja.with_weight_decay(ja.adam(learning_rate), weight_decay)

    injected = optax.inject_hyperparams(adamw)(COSINE, 0.3)
    chex.assert_trees_all_close(train(injected)[0], train(adamw(COSINE, 0.3))[0], atol=1e-6)


@pytest.mark.parametrize(
    "tx, decay, error, message",
    [
        (optax.adam(0.1), 0.1, TypeError, "`tx` must be one of jaxapply's .*optax.adamw"),
        (optax.chain(ja.adam()), 0.1, TypeError, "`tx` must be one of jaxapply's .*before you"),
        (ja.adam, 0.1, TypeError, "`tx` must"),
        (ja.adam(), -0.1, ValueError, "`weight_decay` must .*got -0.1"),
        (ja.adam(), None, TypeError, "`weight_decay` must"),
        (ja.adam(), [0.1, 0.2], ValueError, "`weight_decay` must"),
    ],
)
def test_bad_arguments_are_refused(tx, decay, error, message):
    with pytest.raises(error, match="with_weight_decay: " + message):
        ja.with_weight_decay(tx, decay)


def test_an_update_needs_the_parameters_and_the_right_state():
    tx = ja.with_weight_decay(ja.adam(), 0.1)
    with pytest.raises(ValueError, match="with_weight_decay: `params` must be passed to `update`"):
        tx.update(PARAMS, tx.init(PARAMS))
    with pytest.raises(TypeError, match="`state` must be the AdamState"):
        tx.update(PARAMS, optax.EmptyState(), PARAMS)
