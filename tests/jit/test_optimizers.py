"""Optimizers as people combine and change them, under `ja.jit` and in a dense run."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from behind import on_rows, passes
from steps import BATCHES, IDS, PARAMS, TABLE, close, in_calls, loss, one_by_one, start, stepper

import jaxapply as ja

each, slow = pytest.mark.parametrize, pytest.mark.slow
ADAMW = optax.adamw(0.1, weight_decay=0.1)


def both_runs(tx, params=PARAMS, batches=BATCHES):
    """The state of a run under `ja.jit`, and that of the dense run."""
    return [run(stepper(tx), start(tx, params), batches) for run in (in_calls, one_by_one)]


@slow
def test_the_start_of_a_steep_range_test():
    tx = optax.adam(optax.exponential_decay(1e-7, 100, 1e8))
    params = PARAMS | {"table": 0 * TABLE}  # So that rounding does not swallow the steps.
    actual, expected = (x[0]["table"] for x in both_runs(tx, params, BATCHES[:20]))
    assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)


@slow
def test_two_states_take_turns_on_one_table():
    """Dense steps of (state, row) = (0, 0), (0, 1), (1, 0) leave 1.512 in row 0."""
    tx, table = ja.momentum(0.1), jnp.zeros(2**15)

    @partial(on_rows, donate_argnums=(0, 1), static_argnums=2)
    def step(table, states, which, row):
        grads = jax.grad(lambda x: jnp.square(x[row] - 3))(table)
        table, new = ja.apply_gradients(tx, grads, states[which], table)
        return table, [new if i == which else x for i, x in enumerate(states)]

    states = [tx.init(table), tx.init(table)]
    for which, row in (0, 0), (0, 1), (1, 0):
        table, states = step(table, states, which, row)
    np.testing.assert_allclose(table[0], 1.512, 1e-6)


LABELS = {"table": "rows", "head": "dense"}
NESTED = {
    "alone": ADAMW,
    "clip": optax.chain(optax.clip_by_global_norm(0.1), ADAMW),
    "partition": optax.partition({"rows": ADAMW, "dense": optax.lamb(0.01)}, LABELS),
    "masked": optax.chain(optax.scale(0.1), optax.masked(ADAMW, lambda _: True)),
    "finite": optax.apply_if_finite(optax.named_chain(("z", ADAMW)), 1),
    "scaled after": optax.chain(optax.sgd(0.01, 0.9), optax.scale(0.5)),
    "slots before": optax.chain(optax.trace(0.9), optax.sgd(0.01, 0.9)),
}


@pytest.mark.thorough
@each("name", [pytest.param(x, marks=[slow] * (x != "partition")) for x in NESTED])
def test_inside_other_transforms(name):
    actual, expected = both_runs(NESTED[name])
    close(actual[0], expected[0], 1e-4)


@slow
def test_weight_decay_of_our_own_optimizers_is_adamws():
    rate, decay = optax.cosine_decay_schedule(0.1, 40), optax.linear_schedule(0.5, 0, 40)
    adam = ja.adam(rate, eps=lambda count: 1e-8 * jnp.sqrt(1 - 0.999 ** (count + 1.0)))
    tx, peer = ja.with_weight_decay(adam, decay), optax.adamw(rate, weight_decay=decay)
    actual, _ = in_calls(stepper(tx), start(tx), BATCHES)
    close(actual, one_by_one(stepper(peer), start(peer), BATCHES)[0], 5e-4)


def test_goes_on_from_the_state_of_a_dense_run():
    step = stepper(ADAMW)
    dense = one_by_one(step, start(ADAMW), BATCHES)
    close(in_calls(step, dense, BATCHES[:9]), one_by_one(step, dense, BATCHES[:9]), 1e-4)


@slow
@each("name", ["alone", "partition"])
@each("frozen", ["table", "head"])
def test_a_leaf_without_a_gradient_neither_moves_nor_loses_what_it_owes(frozen, name):
    def step(state, ids):
        grads = jax.grad(loss)(state[0], ids) | {frozen: None}
        return ja.apply_gradients(NESTED[name], grads, state[1], state[0]), None

    behind, dense = both_runs(NESTED[name])
    behind, _ = on_rows(step)(behind, BATCHES[0])  # The change of step may cost a pass.
    actual, _ = in_calls(step, behind, BATCHES[1:5])
    close(actual, one_by_one(step, dense, BATCHES[:5])[0], 1e-4)
    close(actual[frozen], dense[0][frozen], 1e-4)


def test_a_small_table_and_one_that_is_not_looked_up_take_dense_steps():
    tx = ja.with_weight_decay(ja.gradient_descent(0.5), 1.0)
    params = {"large": jnp.ones(2**15), "small": jnp.ones(9)}
    step = stepper(tx, lambda x, row: x["small"][row] + x["large"].sum())
    with passes(0):
        new, _ = in_calls(step, start(tx, params), [1])
        assert new["small"][:3].tolist() == [0.5, 0, 0.5] and not new["large"].any()


@slow
@each("height", [50, len(TABLE)], ids=["from small", "from large"])
def test_a_table_grows(height):
    def extend(old, fresh):
        return old if old.shape == fresh.shape else fresh.at[: len(old)].set(old)

    def train(run):
        state = start(ADAMW, PARAMS | {"table": TABLE[:height]})
        params, opt_state = run(stepper(ADAMW), state, BATCHES[:9] % height)
        params = params | {"table": jnp.concatenate([params["table"], -TABLE])}
        state = params, jax.tree.map(extend, opt_state, ADAMW.init(params))
        return run(stepper(ADAMW), state, BATCHES[:9] + height // 2)

    close(train(in_calls), train(one_by_one), 1e-4)


@pytest.mark.thorough
def test_dense_leaves_add_little_more_to_the_program_than_under_jax_jit():
    def size(jit, leaves):
        params = PARAMS | {"layers": [np.ones((16, 8), np.float32)] * leaves}
        return jit(stepper(ADAMW)).lower(start(ADAMW, params), IDS).as_text().count("\n")

    actual, dense = (size(jit, 11) - size(jit, 1) for jit in (on_rows, jax.jit))
    assert actual < 1.5 * dense


@slow
@each("dtype", ["float32", "bfloat16"])
def test_under_strict_promotion(dtype):
    tx = ja.with_weight_decay(ja.adam(0.01), 0.1)

    def step(state, ids):
        grads = jax.grad(lambda x: jnp.sin(x[ids]).sum())(state[0])
        key = jax.random.key(ids.sum())
        return ja.apply_gradients(tx, grads, state[1], state[0], rounding_key=key), None

    def train():
        return jax.device_get(in_calls(step, start(tx, jnp.asarray(TABLE, dtype)), BATCHES[:3]))

    with jax.numpy_dtype_promotion("strict"):
        actual = train()
    chex.assert_trees_all_equal(actual, train(), strict=True)
