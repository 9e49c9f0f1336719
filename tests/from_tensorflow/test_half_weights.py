"""Converted optimizers compute in float32 and round once. These tests need no TensorFlow."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxapply as ja


def converted(name, **settings):
    return ja.from_keras_config({"class_name": name, "config": settings})


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "settings", "dtype"),
    [
        ("AdamW", dict(weight_decay=0.3, global_clipnorm=1.0), jnp.float16),
        ("SGD", dict(momentum=0.9, clipnorm=1.0), jnp.float16),
        ("Ftrl", dict(weight_decay=0.3, clipvalue=0.3), jnp.bfloat16),
        ("Nadam", dict(gradient_accumulation_steps=2), jnp.bfloat16),
        ("Adagrad", dict(use_ema=True, ema_overwrite_frequency=2), jnp.bfloat16),
        ("Lamb", {}, jnp.float16),
        ("Adafactor", {}, jnp.float16),
    ],
)
def test_updates_are_those_of_float32_rounded_and_the_state_is_the_same(name, settings, dtype):
    tx = converted(name, learning_rate=0.1, **settings)
    params, *grads = (np.random.default_rng(0).normal(size=(3, 4, 8)) * 300).astype(dtype)
    state, exact = tx.init(jnp.array(params)), tx.init(jnp.float32(params))
    for grad in grads:
        updates, state = jax.jit(tx.update)(grad, state, params)
        expected, exact = jax.jit(tx.update)(np.float32(grad), exact, np.float32(params))
        assert updates.dtype == dtype
        np.testing.assert_array_equal(np.float32(updates), np.float32(expected.astype(dtype)))
    assert updates.any()
    chex.assert_trees_all_equal_dtypes(state, exact)
    chex.assert_trees_all_close(state, exact, rtol=1e-6)


@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm"])
def test_a_norm_that_overflows_float16(clip):
    tx, params = converted("SGD", learning_rate=0.5, **{clip: 1}), jnp.ones(2, jnp.float16)
    params, _ = ja.apply_gradients(tx, jnp.float16([300, 400]), tx.init(params), params)
    np.testing.assert_allclose(params, [0.7, 0.6], atol=5e-4)


def test_a_half_precision_gradient_does_not_round_the_update_of_float32_weights():
    tx, params = converted("SGD", learning_rate=1e-9, clipvalue=2.0), jnp.zeros(2)
    updates, _ = tx.update(jnp.float16([1, 3]), tx.init(params), params)
    np.testing.assert_allclose(updates, [-1e-9, -2e-9], rtol=1e-6)


def test_decay_too_small_for_bfloat16_counts_with_a_rounding_key():
    tx = converted("AdamW", learning_rate=0.01, weight_decay=0.02)
    params = jnp.ones(4096, jnp.bfloat16)

    def step(carry, key):
        params, state = carry
        zeros = optax.tree.zeros_like(params)
        return ja.apply_gradients(tx, zeros, state, params, rounding_key=key), None

    keys = jax.random.split(jax.random.key(0), 500)
    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), keys)
    np.testing.assert_allclose(np.float32(params).mean(), 0.9048, atol=2e-3)
