"""Every way to use a few rows gives the dense results, with no scratch as tall as the table."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from steps import (
    BATCHES,
    HEIGHT,
    IDS,
    PARAMS,
    TABLE,
    assert_on_rows,
    close,
    in_calls,
    loss,
    start,
    stepper,
    strictly,
)

import jaxapply as ja

each = pytest.mark.parametrize
TX = optax.adagrad(0.1)
WILD = np.int32([7, -1, HEIGHT, -HEIGHT, -HEIGHT - 1, 2**31 - 1, 7, -(2**31), HEIGHT - 1, 0])


def through(lookup):
    def loss(table, ids):
        rows = jnp.nan_to_num(lookup(table, ids).astype(jnp.float32), nan=3.0)
        return jnp.sin(rows.ravel() * jnp.linspace(1, 2, rows.size)).sum()

    return stepper(TX, loss)


def unit(x):
    return x / jnp.linalg.norm(x, axis=1, keepdims=True)


LOOKUPS = {
    "subscript": lambda table, ids: table[ids],
    "take": lambda table, ids: jnp.take(table, ids, axis=0),
    "take, wrap": lambda table, ids: jnp.take(table, ids, axis=0, mode="wrap"),
    "clip": lambda table, ids: table.at[ids].get(mode="clip"),
    "fill": lambda table, ids: table.at[ids].get(mode="fill", fill_value=2.0),
    "no wrap": lambda table, ids: table.at[ids].get(mode="drop", wrap_negative_indices=False),
    "vmap": lambda table, ids: jax.vmap(lambda i: table[i])(ids),
    "vmap of take": lambda table, ids: jax.vmap(lambda i: jnp.take(table, i, axis=0))(ids),
    "checkpoint": jax.checkpoint(lambda table, ids: jnp.tanh(table[ids])),
    "one id": lambda table, ids: table[ids[0]] + table[ids[2]] * table[ids[4]],
    "fixed rows": lambda table, ids: table[3] * table[5:11:2].sum(0) + table[ids].sum(0),
    "columns": lambda table, ids: table[ids, 1:3],
    "elements": lambda table, ids: table[ids, ids % 5],
    "twice": lambda table, ids: table[ids] * table[ids[::-1]],
    "bags": lambda table, ids: (table[ids.reshape(2, 5)] * (ids > 0).reshape(2, 5, 1)).sum(1),
    "cast": lambda table, ids: table.astype(jnp.float16)[ids[3:6]],
    "normalised": lambda table, ids: unit(table)[ids],
    "projected": lambda table, ids: (table @ TABLE[:4])[ids],
    "in a scan": lambda table, ids: jax.lax.scan(
        lambda x, i: (jnp.tanh(x + table[i]),) * 2, jnp.zeros(4), ids
    )[1],
}


@pytest.mark.thorough
@each("name", LOOKUPS)
def test_lookups_with_ids_of_any_value(name):
    assert_on_rows(through(LOOKUPS[name]), start(TX, TABLE), WILD)


@pytest.mark.thorough
@each("options", [{}, {"mode": "fill"}, {"mode": "clip"}, {"unique_indices": True}], ids=str)
def test_rows_that_catch_up_with_ids_of_any_value(options):
    tx, batches = optax.sgd(0.1, 0.9), np.stack([WILD[1:5], WILD[4:8], WILD[1:5]])
    step = stepper(tx, lambda x, ids: jnp.sin(x.at[ids].get(fill_value=1.0, **options)).sum())
    train, state = partial(jax.lax.scan, step), start(tx, TABLE)
    expected = train(state, batches)
    close(jax.jit(strictly(train))(state, batches), expected)
    close(in_calls(step, state, batches), expected[0])


@pytest.mark.thorough
@each("dtype", ["int8", "uint8", "int16", "uint32", "int64", "uint64"])
def test_ids_of_any_type(dtype):
    """The dense step gets int32, since XLA's quick scatter overruns on a type too narrow."""
    ids = np.array([3, np.iinfo(dtype).max, 3, 0, 100], dtype)
    plain = np.int32([min(int(x), HEIGHT) for x in ids])
    with jax.enable_x64("64" in dtype):
        step, state = through(LOOKUPS["take"]), start(TX, TABLE)
        close(jax.jit(strictly(step))(state, ids), jax.jit(step)(state, plain))


@pytest.mark.thorough
@each("shape", [(HEIGHT, 2, 3), (HEIGHT, 4, 1)], ids=str)
def test_rows_of_any_shape(shape):
    table = np.resize(TABLE, shape)
    assert_on_rows(through(LOOKUPS["subscript"]), start(TX, table), BATCHES[:2])


def test_a_table_of_scalars():
    step, state = through(LOOKUPS["subscript"]), start(TX, TABLE.ravel())
    close(jax.jit(strictly(step))(state, WILD), jax.jit(step)(state, WILD))


def test_many_tables_beside_a_dense_leaf_of_their_height():
    params = {"a": TABLE, "b": TABLE[::-1], "frozen": TABLE, "dense": TABLE, "small": TABLE[:9]}

    def loss(x, ids):
        rows = x["a"][ids] * x["b"][ids[::-1]] + jax.lax.stop_gradient(x["frozen"])[ids]
        return jnp.sin(rows + x["small"][ids % 9]).sum() + jnp.cos(x["dense"]).mean()

    step, state = stepper(TX, loss), start(TX, params)
    close(jax.jit(strictly(step))(state, IDS), jax.jit(step)(state, IDS))


@pytest.mark.thorough
def test_rows_may_be_read_before_and_after_the_update():
    def step(state, ids):
        before = state[0]["table"][ids], state[0]["table"][ids + 1].sum()
        state, _ = stepper(TX)(state, ids)
        return state, before, state[0]["table"][ids[::2] // 2 * 2 + 1]

    assert_on_rows(step, start(TX), IDS)


def test_rows_may_be_set_and_counted():
    def step(state, ids):
        (params, opt_state), _ = stepper(TX)(state[:2], ids)
        table = params["table"].at[0].set(0).at[ids[:2] + 1].multiply(2)
        return params | {"table": table}, opt_state, state[2].at[ids].add(1)

    assert_on_rows(step, (*start(TX), np.zeros(HEIGHT, np.int32)), IDS)


STATISTICS = {
    "norm": optax.tree.norm,
    "flat norm": lambda g: jnp.linalg.norm(g["table"].ravel()),
    "dot": lambda g: jnp.vdot(g["table"], g["table"]),
    "largest": lambda g: (-jnp.abs(g["table"])).max(),
    "mean": lambda g: (g["table"] + 1e-3).mean(0),
    "count": lambda g: (g["table"] != 0).any(1).sum(),
    "finite": lambda g: jnp.isfinite(g["table"]).all(),
}


@pytest.mark.thorough
def test_statistics_of_the_gradient():
    def step(state, ids):
        grads = jax.grad(loss)(state[0], ids)
        logged = {name: function(grads) for name, function in STATISTICS.items()}
        return ja.apply_gradients(TX, grads, state[1], state[0]), logged

    assert_on_rows(step, start(TX), IDS, tolerance=1e-4)


@pytest.mark.thorough
@each("scale", [1.0, np.inf])
def test_a_step_that_may_be_skipped(scale):
    def step(state, ids, scale):
        new, value = stepper(TX, lambda *x: scale * loss(*x))(state, ids)
        return optax.tree.where(jnp.isfinite(value), new, state)

    (params, _) = assert_on_rows(step, start(TX), IDS, np.float32(scale))
    assert (params["table"] == TABLE).all() == (scale == np.inf)


def test_complex_tables():
    table = TABLE + 1j * TABLE[::-1]
    step = stepper(optax.sgd(0.1), lambda table, ids: jnp.abs(table[ids] - 1).sum())
    assert_on_rows(step, start(optax.sgd(0.1), table), IDS)


@pytest.mark.thorough
def test_two_steps_in_a_call():
    def step(state, batches):
        return stepper(TX)(stepper(TX)(state, batches[0])[0], batches[1])

    assert_on_rows(step, start(TX, PARAMS), BATCHES[:2])
