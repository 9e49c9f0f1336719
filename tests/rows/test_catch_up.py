"""`catch_up` and `settle`, against dense runs."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiled import HEIGHT, LITTLE, as_for_users, scratch, table
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from zipf_runs import (
    AROUND,
    COSINE,
    IDS,
    PARAMS,
    STEPPED,
    TABLE,
    adamw,
    dense_step,
    error,
    row_step,
    run,
    with_decay,
)

import jaxapply as ja

each = pytest.mark.parametrize


CASES = {
    "adam": (ja.adam, 1e-3, 0.0),
    "adamw, cosine": (ja.adam, COSINE, 0.1),
    "nesterov adam, stepped": (partial(ja.adam, nesterov=True), STEPPED, 0.01),
    "amsgrad": (partial(ja.adam, amsgrad=True), COSINE, 0.1),
    "b1=0.99": (partial(ja.adam, b1=0.99), COSINE, 0.1),
    "b1=0": (partial(ja.adam, b1=0), COSINE, 0.1),
    "b2=0.95": (partial(ja.adam, b2=0.95), COSINE, 0.1),
    "eps near the root": (partial(ja.adam, eps=3e-3), STEPPED, 0.0),
    "eps near the root, b2=0.95": (partial(ja.adam, b2=0.95, eps=3e-3), STEPPED, 0.0),
    "momentum": (ja.momentum, STEPPED, 0.1),
    "nesterov": (partial(ja.momentum, nesterov=True), 0.02, 0.1),
    "keras_momentum": (partial(ja.keras_momentum, nesterov=True), STEPPED, 0.1),
    "rmsprop": (partial(ja.rmsprop, eps=1e-4), COSINE, 0.0),
    "centered": (partial(ja.rmsprop, momentum=0.5, eps=1e-4, centered=True), COSINE, 0.1),
    "add_sign": (partial(ja.add_sign, sign_decay=ja.linear_sign_decay(1500)), 0.01, 0.1),
    "power_sign": (ja.power_sign, STEPPED, 0.1),
    "adagrad": (ja.adagrad, 0.05, 0.01),
    "rowwise_adagrad": (ja.rowwise_adagrad, STEPPED, 0.1),
    "gradient_descent": (ja.gradient_descent, COSINE, 0.1),
}


@pytest.mark.slow
@each("name", CASES)
def test_follows_the_dense_run(name):
    make, rate, weight_decay = CASES[name]
    start = {"table": TABLE}
    expected, (slots, _) = run(dense_step, with_decay(make, rate, weight_decay), start)
    actual, state = ja.settle(*run(row_step, ja.catch_up(make(rate), weight_decay), start))
    assert error(actual, expected) < 1e-3
    for ours, dense in zip(*map(jax.tree.leaves, (state.inner, slots)), strict=True):
        assert np.linalg.norm(ours - dense) <= 1e-3 * np.linalg.norm(dense)


@each("dtype, tolerance", [("float32", 1e-4), ("float64", 1e-8)])
def test_follows_optax_adamw_with_dense_leaves(dtype, tolerance):
    """The two put `eps` in different places, so it is too small to matter here."""
    with jax.enable_x64(dtype == "float64"):
        params = optax.tree.cast(jax.tree.map(jnp.asarray, PARAMS), dtype)
        expected, _ = run(dense_step, optax.adamw(COSINE, eps=1e-20, weight_decay=0.1), params)
        tx = ja.catch_up(ja.adam(COSINE, eps=1e-20), 0.1)
        actual, _ = ja.settle(*run(row_step, tx, params))
        assert error(actual, expected) < tolerance
        chex.assert_trees_all_close(actual, expected, atol=10 * tolerance, rtol=0)
        chex.assert_trees_all_equal_dtypes(actual, params)


def test_follows_optax_adamw_with_schedules_for_weight_decay_and_optaxs_eps():
    start, decay = {"table": TABLE}, optax.linear_schedule(0.5, 0, 2000)
    expected, _ = run(dense_step, optax.adamw(COSINE, eps=3e-3, weight_decay=decay), start)
    inner = ja.adam(COSINE, eps=lambda count: 3e-3 * jnp.sqrt(1 - 0.999 ** (count + 1)))
    actual, _ = ja.settle(*run(row_step, ja.catch_up(inner, decay), start))
    assert error(actual, expected) < 1e-4


@each("b2", [0.999, 0.95])
def test_the_first_steps_follow_optaxs_eps_too(b2):
    """There the schedule changes fastest, and no warm-up hides it."""
    start, ids = {"table": TABLE}, IDS[:30]
    expected, _ = run(dense_step, optax.adam(0.01, b2=b2, eps=0.03), start, ids)
    inner = ja.adam(0.01, b2=b2, eps=lambda count: 0.03 * jnp.sqrt(1 - b2 ** (count + 1)))
    actual, _ = ja.settle(*run(row_step, ja.catch_up(inner), start, ids))
    assert error(actual, expected) < 2e-3


@each("rate, eps, bound", [(1e-3, 3e-3, 0.018), (0.1, 10, 1e-3)], ids=["eps near", "eps far above"])
def test_a_warning_bounds_the_error_when_the_root_decays_fast(rate, eps, bound):
    inner, start = ja.adam(rate, b2=0.9, eps=eps), {"table": TABLE}
    with pytest.warns(UserWarning, match=r"catch_up: .*up to 1\.\d%.*Raise `b2`") as warned:
        tx = ja.catch_up(inner)
    assert warned[0].filename == __file__
    actual, _ = ja.settle(*run(row_step, tx, start))
    assert error(actual, run(dense_step, inner, start)[0]) < bound
    ja.catch_up(ja.adam(b2=0.9, eps=1e-16))  # This `eps` is too small to matter, so it is quiet.


@each("dtype", ["float32", "bfloat16"])
@each("make", [ja.adam, ja.rowwise_adagrad, ja.momentum])
def test_row_steps_under_strict_promotion(make, dtype):
    tx, params = ja.catch_up(make(0.01), 0.1), jnp.asarray(TABLE, dtype)

    def step(params, state):
        rows = ja.select_rows(params, IDS[0], state, dtype=jnp.float32)
        key = jax.random.key(0)
        return ja.settle(*ja.update_rows(tx, rows.params, state, params, rows, rounding_key=key))

    with jax.numpy_dtype_promotion("strict"):
        result = jax.jit(step)(params, state := tx.init(params))
    chex.assert_trees_all_equal_shapes_and_dtypes(result, (params, state))


@pytest.mark.slow
def test_rows_idle_for_a_million_steps_or_never_seen():
    """Row 0 is used in the first step alone. Dense float32 would itself drift by rounding."""
    rate, weight_decay, steps = 1e-3, 1e-3, 1_000_000
    tx = ja.catch_up(ja.adam(rate, b1=0.5), weight_decay)

    def step(_, state):
        params, opt_state = state
        rows = ja.select_rows(params, jnp.where(opt_state.inner.count == 0, 0, -1), opt_state)
        return ja.update_rows(tx, jnp.ones_like(rows.params), opt_state, params, rows)

    settled, _ = ja.settle(*jax.lax.fori_loop(0, steps, step, (jnp.ones(3), tx.init(jnp.ones(3)))))
    t, kept = np.arange(1, 200), 1 - rate * weight_decay
    m, v = 0.5**t, 0.001 * 0.999 ** (t - 1)
    moves = rate * m / (1 - 0.5**t) / np.sqrt(v / (1 - 0.999**t))
    expected = kept**steps - np.array([(moves * kept ** (steps - t)).sum(), 0, 0])
    np.testing.assert_allclose(settled, expected, rtol=1e-6)


@each("name", AROUND)
def test_inside_other_transforms(name):
    dense = AROUND[name](optax.adamw(0.01, eps=1e-20, weight_decay=0.1))
    expected, _ = run(dense_step, dense, ids=IDS[:100])
    actual, _ = ja.settle(*run(row_step, AROUND[name](adamw()), ids=IDS[:100]))
    chex.assert_trees_all_close(actual, expected, atol=1e-4)


def test_the_warning_counts_weight_decay():
    ja.catch_up(ja.adam(0.01, b1=0.99), 0.1)
    with pytest.warns(UserWarning, match="lower .*`weight_decay`"):
        ja.catch_up(ja.adam(0.01, b1=0.99), 0.9)


def test_a_leaf_without_a_gradient_stays_frozen():
    tx, params = adamw(), {"frozen": jnp.ones(4), "table": jnp.ones(4)}
    rows = ja.select_rows(params, {"frozen": [1], "table": [1]}, state := tx.init(params))
    step = jax.jit(partial(ja.update_rows, tx))
    settled, _ = ja.settle(*step(rows.params | {"frozen": None}, state, params, rows))
    np.testing.assert_array_equal(settled["frozen"], 1)
    np.testing.assert_allclose(settled["table"], [0.999, 0.989, 0.999, 0.999], 1e-6)


@pytest.mark.slow
@each("kind", ["Auto", "Explicit"])
@each("make", [ja.adam, ja.rowwise_adagrad])
def test_split_by_rows(kind, make):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(AxisType[kind],))
    tx, start = ja.catch_up(make(0.01), 0.1), {"table": TABLE}
    step = partial(row_step, loss=lambda small, where, _: jnp.cos(small["table"][where]).sum())
    train = jax.jit(lambda *x: ja.settle(*run(step, tx, x[0], IDS[:20], x[1])))
    params = jax.device_put(start, NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        state = tx.init(params)
        compiled = as_for_users(train, params, state)
        actual = compiled(params, state)
    assert "[600" not in compiled.as_text().partition("\n")[2]
    for x in jax.tree.leaves((state, actual)):
        assert x.shape[:1] != (600,) or x.addressable_shards[0].data.shape[0] == 150
    chex.assert_trees_all_close(jax.device_get(actual), train(start, tx.init(start)), atol=1e-6)


def test_no_scratch_grows_with_the_table():
    tx, params = adamw(), {"table": table()}
    state = params, jax.eval_shape(tx.init, params)
    step = partial(row_step, tx, loss=lambda small, where, _: (small["table"][where] ** 2).sum())
    assert scratch(step, state, np.arange(0, HEIGHT, HEIGHT // 64)) < LITTLE


def test_settling_copies_no_table():
    params = jax.ShapeDtypeStruct((HEIGHT, 64), jnp.float32)
    state = params, jax.eval_shape(adamw().init, params)
    assert scratch(lambda both: ja.settle(*both), state) < 64 * HEIGHT  # A quarter of the table.
