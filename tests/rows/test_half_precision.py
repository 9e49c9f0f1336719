"""Wide rows of half-precision tables, and stochastic rounding."""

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


@jax.jit
def add(params, updates, key=KEY):
    tx = optax.identity()
    return ja.apply_gradients(tx, updates, tx.init(params), params, rounding_key=key)[0]


@each("dtype", [jnp.bfloat16, jnp.float16])
@each("value", [1.001, -1.9999, 0.3, 1234.5, 1e-6, -2e-8])
def test_rounding_is_unbiased_between_the_two_neighbours(dtype, value):
    rounded = np.asarray(add(jnp.zeros(40_000, dtype), jnp.full(40_000, value, jnp.float32)))
    low, high = np.unique(np.float64(rounded))
    assert low < value < high == np.nextafter(np.array(low, dtype), np.array(np.inf, dtype))
    assert abs(np.float64(rounded).mean() - value) < 0.01 * (high - low)  # Four standard errors.


@each("dtype", [jnp.bfloat16, jnp.float16])
def test_rounding_leaves_every_representable_value_alone(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        wide = np.float32(values)
        # XLA reads float32's subnormal numbers, which bfloat16 shares, as 0.
        keep = ~((wide != 0) & (abs(wide) < np.finfo(np.float32).tiny))
    rounded = np.float32(add(values[keep], jnp.full(keep.sum(), -0.0, jnp.float32)))
    np.testing.assert_array_equal(rounded, wide[keep])
    np.testing.assert_array_equal(np.signbit(rounded[rounded == 0]), [False, True])


def test_the_key_decides_and_each_leaf_draws_its_own_bits():
    params = [jnp.ones(100, jnp.bfloat16)] * 2 + [jnp.ones(100)]
    updates = [jnp.full(100, 0.003, jnp.float32)] * 3
    first, second, full = add(params, updates)
    np.testing.assert_array_equal(add(params, updates, jax.random.PRNGKey(0))[0], first)
    assert (first != second).any()
    assert (first != add(params, updates, jax.random.key(1))[0]).any()
    np.testing.assert_array_equal(full, np.float32(1) + np.float32(0.003))


@each("key", [0, jax.random.split(KEY), jnp.zeros(2)])
def test_what_is_not_one_key_is_refused(key):
    with pytest.raises(TypeError, match="apply_gradients: `rounding_key` must be one random key"):
        add(jnp.ones(2), jnp.ones(2), key)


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
