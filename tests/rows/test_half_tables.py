"""Half-precision tables, under `sparse`, under `ja.jit` and by hand."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from behind import on_rows
from compiled import allocated, table
from steps import HEIGHT, TABLE, assert_little_scratch, in_calls, scanned, start, strictly, taller

import jaxapply as ja

each = pytest.mark.parametrize
KEY = jax.random.key(0)


def train(step, tx, params, steps):
    def body(count, both):
        return step(*both, jax.random.fold_in(KEY, count))

    return jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))[0]


def test_small_adam_steps_move_a_bfloat16_row():
    tx = ja.adam(1e-3)

    def step(params, state, key):
        rows = ja.select_rows(params, [1], dtype=jnp.float32)
        return ja.update_rows(tx, jnp.ones_like(rows.params), state, params, rows, rounding_key=key)

    params = train(step, tx, jnp.ones((3, 1000), jnp.bfloat16), 500)
    assert params.dtype == jnp.bfloat16 and (params[::2] == 1).all()
    assert abs(np.float32(params[1]).mean() - 0.5) < 0.005  # Four standard errors.


@pytest.mark.thorough
def test_wide_rows_sum_repeats_exactly():
    tx, params = optax.sgd(-1.0), jnp.zeros(9, jnp.bfloat16)
    rows = ja.select_rows(params, np.full(1000, 4), dtype=jnp.float32)
    grads = jax.grad(lambda small: small[rows.ids].sum())(rows.params)
    assert grads.dtype == jnp.float32
    assert ja.update_rows(tx, grads, tx.init(params), params, rows)[0][4] == 1000


@each("cast_first", [True, False])
def test_narrow_rows_update_a_float32_table(cast_first):
    tx = optax.sgd(1e-3)

    def step(params, state, _):
        if cast_first:
            rows = ja.select_rows(params.astype(jnp.bfloat16), [1])
        else:
            rows = ja.select_rows(params, [1], dtype=jnp.bfloat16)
        return ja.update_rows(tx, jnp.ones_like(rows.params), state, params, rows)

    np.testing.assert_allclose(train(step, tx, jnp.ones(3), 200), [1, 0.8, 1], 1e-5)


def keyed(tx, loss, rounds=True):
    """A dense step whose batch is ids and a number, from which it takes its key."""

    def step(both, batch):
        key = jax.random.fold_in(KEY, batch[1]) if rounds else None
        grads = jax.grad(loss)(both[0], batch[0])
        return ja.apply_gradients(tx, grads, both[1], both[0], rounding_key=key), None

    return step


def squares(table, ids):
    return jnp.square(table[ids].astype(jnp.float32)).sum()


@pytest.mark.thorough
@each("rounds", [False, True], ids=["nearest", "at random"])
@each("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_sparse_gives_the_bits_of_the_dense_step_on_rows(dtype, rounds):
    tx = ja.adagrad(0.01, state_dtype=dtype if rounds else None)
    step, both = keyed(tx, squares, rounds), start(tx, jnp.asarray(TABLE, dtype))
    batch = np.arange(0, HEIGHT, 200), 0
    actual, expected = (jax.jit(x)(both, batch)[0] for x in (strictly(step), step))
    chex.assert_trees_all_equal(actual, expected, strict=True)
    assert (actual[0] != both[0]).sum() > 50
    table(dtype)  # Skips the rest where JAX itself copies such a table.
    assert_little_scratch(step, both, batch)


@each("rounds", [False, True], ids=["nearest", "at random"])
def test_sparse_sums_repeats_in_float32(rounds):
    """In bfloat16, a sum of ones would stop at 256."""
    tx, params = optax.sgd(-1.0), jnp.zeros(2**16, jnp.bfloat16)
    step = keyed(tx, lambda table, ids: table[ids].sum(), rounds)
    assert jax.jit(strictly(step))(start(tx, params), (np.full(1000, 4), 0))[0][0][4] == 1000


ADAMW = optax.adamw(1e-3, weight_decay=1.0)
ONES = np.ones((HEIGHT, 16), jnp.bfloat16)
STEPS = np.tile(np.arange(64), (500, 1)), np.arange(500)  # The first 64 rows are in every batch.


def no_loss(table, ids):
    return 0 * squares(table, ids)


def assert_decayed(table):
    """Each step takes less from a weight than rounding to the nearest would give back."""
    assert table.dtype == jnp.bfloat16
    for rows in table[:64], table[64:]:
        assert abs(np.float32(rows).mean() - 0.999**500) < 0.004  # Four standard errors or more.


@pytest.mark.thorough
def test_a_scan_decays_a_bfloat16_table():
    train = jax.jit(strictly(scanned(keyed(ADAMW, no_loss))))
    assert_decayed(train(start(ADAMW, ONES), STEPS)[0][0])


@pytest.mark.thorough
@each("calls", [500, pytest.param(3, marks=pytest.mark.slow)], ids=["read once", "read often"])
def test_jit_decays_a_bfloat16_table(calls):
    step, both = on_rows(keyed(ADAMW, no_loss)), start(ADAMW, ONES)
    for ids, number in zip(*STEPS, strict=True):
        both, _ = step(both, (ids, number))
        if number % calls == calls - 1:
            assert np.float32(both[0]).mean() < 1
    assert_decayed(both[0])


@pytest.mark.thorough
def test_jit_needs_no_scratch_for_a_bfloat16_table():
    tx = optax.chain(optax.clip_by_global_norm(1.0), ja.with_weight_decay(ja.adam(0.1), 0.1))
    table("bfloat16")  # Skips the rest where JAX itself copies such a table.
    both = taller(start(tx, jnp.asarray(TABLE, jnp.bfloat16)), 2**26)
    assert allocated(on_rows(keyed(tx, squares)), both, (np.arange(64), 0)) < 2**23


def test_integer_rows_are_refused():
    with pytest.raises(TypeError, match="select_rows: `dtype` must be floating"):
        ja.select_rows(jnp.ones(3), [1], dtype=jnp.int32)


@pytest.mark.slow
@each("momentum", [0, 0.5])
def test_catching_up_never_rounds_a_slot_of_squares_to_zero(momentum):
    tx = ja.rmsprop(1e-3, momentum=momentum, initial_scale=1e-6, state_dtype=jnp.float16)
    both, batches = start(tx, np.ones((HEIGHT, 4), np.float16)), [(np.array([0]), 0)] * 100
    _, state = in_calls(keyed(tx, squares, rounds=False), both, batches)
    assert (state.ms[1:] == np.finfo(np.float16).smallest_subnormal).all()


@pytest.mark.thorough
def test_catching_up_keeps_only_what_divides_above_zero():
    tx = optax.chain(optax.add_decayed_weights(1.0), optax.sgd(0.5))
    adam, tiny = optax.adam(1e-3, 0.5, 0.5), np.full((HEIGHT, 4), 1e-6, np.float16)
    batches = [(np.array([0]), i) for i in range(40)]
    weights, _ = in_calls(keyed(tx, no_loss), start(tx, tiny), batches)
    assert not np.any(weights)
    state = optax.tree.set(adam.init(tiny), mu=tiny, nu=tiny)
    _, (state, _) = in_calls(keyed(adam, no_loss), (tiny, state), batches)
    assert not np.any(state.mu)
    assert (state.nu == np.finfo(np.float16).smallest_subnormal).all()
