"""Loops of whole steps, and loops that add up gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from steps import (
    BATCHES,
    PARAMS,
    assert_on_rows,
    close,
    in_calls,
    loss,
    scanned,
    start,
    stepper,
    strictly,
)

import jaxapply as ja

each = pytest.mark.parametrize
ADAGRAD, ADAMW = optax.adagrad(0.1), optax.adamw(0.01, weight_decay=0.1)
assert_catches_up = partial(assert_on_rows, tolerance=1e-4, stamps=True)


def accumulating(tx):
    def step(state, batches):
        def add(total, ids):
            value, grads = jax.value_and_grad(loss)(state[0], ids)
            return optax.tree.add_scale(total, 1 / len(batches), grads), value

        grads, values = jax.lax.scan(add, optax.tree.zeros_like(state[0]), batches)
        return ja.apply_gradients(tx, grads, state[1], state[0]), values

    return step


@pytest.mark.thorough
def test_gradients_added_up_by_a_scan():
    tx = optax.chain(optax.clip_by_global_norm(0.1), ADAGRAD)
    assert_on_rows(accumulating(tx), start(tx), BATCHES[:4])


def test_gradients_may_be_subtracted_or_skipped_but_not_averaged():
    def step(add, table, batches):
        def body(total, ids):
            return add(total, jax.grad(lambda x: jnp.sin(x[ids]).sum())(table), ids), None

        return table + jax.lax.scan(body, jnp.zeros_like(table), batches)[0]

    skipping = partial(step, lambda total, grad, ids: jnp.where(ids[0] % 2, total - grad, total))
    assert_on_rows(skipping, PARAMS["table"], BATCHES[:4])
    averaging = partial(step, lambda total, grad, _: total + (grad - total) / 2)
    with pytest.raises(ValueError, match=r"`table` steps densely.* not a plain sum"):
        jax.eval_shape(strictly(averaging), PARAMS["table"], BATCHES[:4])


@pytest.mark.thorough
def test_a_scan_of_such_steps():
    step = scanned(accumulating(ADAMW))
    assert_catches_up(step, start(ADAMW), BATCHES.reshape(10, 3, -1))


@pytest.mark.thorough
def test_such_steps_under_jit():
    step, batches = accumulating(ADAMW), BATCHES.reshape(10, 3, -1)
    expected, _ = scanned(step)(start(ADAMW), batches)
    close(in_calls(step, start(ADAMW), batches), expected, 1e-4)


def counted(step, state, batches):
    return jax.lax.fori_loop(0, len(batches), lambda i, x: step(x, batches[i])[0], state)


def until(step, state, batches):
    def body(carry):
        return carry[0] + 1, step(carry[1], batches[carry[0]])[0]

    return jax.lax.while_loop(lambda carry: carry[0] < batches[0, 0] % 7 + 20, body, (0, state))[1]


LOOPS = {
    "scan": jax.lax.scan,
    "backwards": lambda *x: jax.lax.scan(*x, reverse=True, unroll=2),
    "fori_loop": counted,
    "while_loop": until,
    "epochs": lambda step, state, batches: jax.lax.scan(
        scanned(step), state, batches.reshape(3, 10, -1)
    ),
}


@pytest.mark.thorough
@each("name, tx", [("scan", ADAGRAD), *((name, ADAMW) for name in LOOPS)])
def test_a_loop_of_steps(name, tx):
    assert_catches_up(lambda *x: LOOPS[name](stepper(tx), *x), start(tx), BATCHES)


@pytest.mark.thorough
def test_a_running_average_of_the_weights_and_the_weights_before():
    def step(state, ids):
        (params, opt_state), value = stepper(ADAMW)(state[:2], ids)
        return (params, opt_state, optax.incremental_update(params, state[2], 0.1), state[0]), value

    assert_catches_up(scanned(step), (*start(ADAMW), PARAMS, PARAMS), BATCHES)


@pytest.mark.thorough
def test_two_optimizers_on_one_table():
    first, second = optax.sgd(0.01, 0.9), optax.adam(0.01)

    def step(state, ids):
        (params, one), _ = stepper(first)(state[:2], ids)
        (params, other), value = stepper(second)((params, state[2]), ids[:3] + 1)
        return (params, one, other), value

    assert_catches_up(scanned(step), (*start(first), second.init(PARAMS)), BATCHES)


@pytest.mark.thorough
@each("tx", [optax.sgd(0.01, 0.9), optax.adam(0.01)], ids=["momentum", "adam"])
def test_a_banned_row_and_a_slot_that_overflowed_stay_infinite(tx):
    table = PARAMS["table"].copy()
    table[1] = -np.inf
    step = partial(stepper, loss=lambda table, x: (table[x[0]] * x[1]).sum())
    batches = BATCHES[:6], np.float32([1e25, 1, 1, 1, 1, 1])
    expected = scanned(step(tx))(start(tx, table), batches)[0][0]
    close(jax.jit(strictly(scanned(step(tx))))(start(tx, table), batches)[0][0], expected, 1e-4)
    close(in_calls(step(tx), start(tx, table), zip(*batches, strict=True))[0], expected, 1e-4)


@pytest.mark.thorough
def test_a_clip_at_a_bound_that_is_injected():
    tx = optax.inject_hyperparams(lambda x: optax.chain(optax.clip(x), optax.sgd(0.1, 0.5)))(0.1)
    assert_catches_up(scanned(stepper(tx)), start(tx), BATCHES[:5])


def test_a_penalty_on_the_whole_table_is_weight_decay():
    def step(params, ids):
        grads = jax.grad(lambda x: loss(x, ids) + 0.01 * jnp.square(x["table"]).sum())(params)
        return optax.tree.add_scale(params, -0.1, grads), None

    assert_catches_up(scanned(step), PARAMS, BATCHES)


@pytest.mark.thorough
@each("jit", [lambda x: jax.jit(strictly(x)), ja.jit(strict=True)], ids=["sparse", "jit"])
def test_a_whole_run_from_a_key(jit):
    def train(key, batches):
        params = {"table": jax.random.normal(key, PARAMS["table"].shape), "head": jnp.ones(4)}
        state, values = jax.lax.scan(stepper(ADAMW), start(ADAMW, params), batches)
        return state[0], values, jnp.abs(state[0]["table"]).max()

    close(*(x(train)(jax.random.key(0), BATCHES) for x in (jit, jax.jit)), 1e-4)
