"""Row steps on half-precision tables."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxapply as ja

each = pytest.mark.parametrize
KEY = jax.random.key(0)


def train(step, tx, params, steps):
    def body(count, both):
        return step(*both, jax.random.fold_in(KEY, count))

    return jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))[0]


@each("on_rows", [True, False])
def test_small_adam_steps_move_a_bfloat16_weight(on_rows):
    tx = ja.adam(1e-3, state_dtype=jnp.float32)

    def step(params, state, key):
        if not on_rows:
            return ja.apply_gradients(tx, jnp.ones_like(params), state, params, rounding_key=key)
        rows = ja.select_rows(params, [1], dtype=jnp.float32)
        return ja.update_rows(tx, jnp.ones_like(rows.params), state, params, rows, rounding_key=key)

    params = train(step, tx, jnp.ones((3, 1000), jnp.bfloat16), 500)
    assert params.dtype == jnp.bfloat16
    assert abs(np.float32(params[1]).mean() - 0.5) < 0.005  # Four standard errors.
    assert (params[::2] == 1).all() == on_rows


def test_wide_rows_sum_repeats_exactly():
    tx, params = optax.sgd(-1.0), jnp.zeros(9, jnp.bfloat16)
    rows = ja.select_rows(params, np.full(1000, 4), dtype=jnp.float32)
    grads = jax.grad(lambda small: small[rows.ids].sum())(rows.params)
    assert grads.dtype == jnp.float32
    assert ja.update_rows(tx, grads, tx.init(params), params, rows)[0][4] == 1000


@each("tx", [optax.sgd(1e-3), ja.gradient_descent(1e-3)])
@each("cast_first", [True, False])
def test_narrow_rows_update_a_float32_table(tx, cast_first):
    def step(params, state, _):
        if cast_first:
            rows = ja.select_rows(params.astype(jnp.bfloat16), [1])
        else:
            rows = ja.select_rows(params, [1], dtype=jnp.bfloat16)
        return ja.update_rows(tx, jnp.ones_like(rows.params), state, params, rows)

    np.testing.assert_allclose(train(step, tx, jnp.ones(3), 200), [1, 0.8, 1], 1e-5)


def test_catch_up_decays_a_bfloat16_table():
    tx = ja.catch_up(ja.adam(1e-3, state_dtype=jnp.float32), weight_decay=1.0)

    def step(params, state, key):
        rows = ja.select_rows(params, [1], state, dtype=jnp.float32)
        return ja.update_rows(tx, 0 * rows.params, state, params, rows, rounding_key=key)

    params = train(step, tx, jnp.ones((3, 1000), jnp.bfloat16), 500)
    assert abs(np.float32(params[1]).mean() - 0.999**500) < 0.005


def test_integer_rows_are_refused():
    with pytest.raises(TypeError, match="select_rows: `dtype` must be floating"):
        ja.select_rows(jnp.ones(3), [1], dtype=jnp.int32)


def test_a_dtype_in_the_place_of_the_state_is_refused():
    with pytest.raises(TypeError, match="pass a dtype as `dtype=`"):
        ja.select_rows(jnp.ones(3, jnp.bfloat16), [0], jnp.float32)


def test_catching_up_never_rounds_a_slot_of_squares_to_zero():
    tx = ja.catch_up(ja.rmsprop(1e-3, initial_scale=1e-6, state_dtype=jnp.float16))
    table = jnp.ones(2, jnp.float16)

    def step(_, both):
        rows = ja.select_rows(both[0], [0], both[1])
        return ja.update_rows(tx, rows.params, both[1], both[0], rows)

    _, state = ja.settle(*jax.lax.fori_loop(0, 100, step, (table, tx.init(table))))
    assert state.inner.ms[1] == np.finfo(np.float16).smallest_subnormal
