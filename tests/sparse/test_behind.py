"""Other functions than the training step, given a table of `catch_up` whose rows are behind."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from behind import ADAMW, TX, evaluate, states
from steps import (
    BATCHES,
    IDS,
    TABLE,
    assert_little_scratch,
    close,
    loss,
    start,
    stepper,
    strictly,
)

import jaxapply as ja

pytestmark = pytest.mark.filterwarnings("ignore:sparse.* densely")


def test_a_table_that_is_read_whole_comes_back_as_it_was():
    def step(params, opt_state):
        return params | {"head": params["table"].mean(0)}, opt_state

    behind, dense = states()
    params, _ = jax.jit(ja.sparse(step))(*behind)
    close(ja.settle(params, behind[1])[0], step(*dense)[0], 1e-4)


def test_a_table_may_be_edited_if_its_state_is_returned_too():
    def edit(params, opt_state):
        return params | {"table": params["table"].at[0].set(1)}, opt_state

    behind, dense = states()
    close(ja.settle(*jax.jit(ja.sparse(edit))(*behind))[0], edit(*dense)[0], 1e-4)
    with pytest.raises(ValueError, match=r"`ja.settle.*returns `args\[0\]\['table'\]` or a"):
        ja.sparse(lambda *args: edit(*args)[0])(*behind)


def test_updates_may_be_applied_by_the_caller():
    (behind, dense), grads = states(), {"table": TABLE, "head": TABLE[0]}
    updates, opt_state = jax.jit(ja.sparse(TX.update))(grads, behind[1], behind[0])
    actual, _ = ja.settle(optax.apply_updates(behind[0], updates), opt_state)
    close(actual, ja.apply_gradients(ADAMW, grads, dense[1], dense[0])[0], 1e-4)


def test_a_step_that_changes_its_arguments_first_reads_them_up_to_date():
    def step(tx, params, opt_state):
        params = params | {"table": params["table"].at[5].set(0)}
        opt_state = optax.tree.where(params["head"][0] > 99, tx.init(params), opt_state)
        return stepper(tx)((params, opt_state), BATCHES[0])[0]

    behind, dense = states()
    actual = jax.jit(ja.sparse(step), static_argnums=0)(TX, *behind)
    close(ja.settle(*actual)[0], step(ADAMW, *dense)[0], 1e-4)


def test_a_state_whose_table_is_in_doubt_is_refused():
    (params, opt_state), dense = states()
    with pytest.raises(
        ValueError, match="which table a state belongs to, got no array with a path"
    ):
        ja.sparse(lambda table, _: table[IDS])(params["table"], opt_state)
    with pytest.raises(
        ValueError, match=r"belongs to, got `x\['table'\]` and `args\[1\]\['table'\]`"
    ):
        ja.sparse(lambda x, *_: loss(x, IDS))(params, jax.tree.map(jnp.copy, params), opt_state)
    read = strictly(lambda x, _, opt_state: loss(ja.settle(x, opt_state)[0], BATCHES[0]))
    close(jax.jit(read)(params, params, opt_state), loss(dense[0], BATCHES[0]), 1e-4)


@pytest.mark.parametrize(
    "around",
    [
        lambda f: lambda state: f(state, BATCHES[0]),
        lambda f: lambda state: jax.lax.map(lambda ids: jax.jit(f)(state, ids), BATCHES[:3]),
        lambda f: lambda state: jax.vmap(lambda ids: f(state, ids))(BATCHES[:3]),
        lambda f: lambda state: jax.grad(lambda x: f((x, state[1]), BATCHES[0]))(state[0])["head"],
    ],
    ids=["call", "loop", "vmap", "grad"],
)
def test_an_outer_function_may_close_over_the_state_of_an_inner_one(around):
    (behind, dense), outer = states(), around(ja.sparse(evaluate))

    def closing(state):
        return ja.sparse(lambda: outer(state))()

    for call in closing, jax.jit(closing), jax.jit(ja.sparse(outer)):
        close(call(behind), around(evaluate)(dense), 1e-4)


def test_an_inner_function_steps_and_reads_on_rows():
    def both(tx, wrap, state):
        state, _ = wrap(stepper(tx))(state, BATCHES[0])
        return state, wrap(evaluate)(state, BATCHES[1])

    behind, dense = states()
    state, actual = jax.jit(strictly(step := partial(both, TX, ja.sparse)))(behind)
    (params, _), expected = both(ADAMW, lambda f: f, dense)
    close((ja.settle(*state)[0], actual), (params, expected), 1e-4)
    assert_little_scratch(step, behind)


def test_a_step_may_close_over_the_state_that_it_updates():
    def gradient(tx, wrap, state):
        def after(scale):
            (params, _), _ = stepper(tx)(state, BATCHES[0])
            return scale * loss(params, BATCHES[1])

        return jax.value_and_grad(wrap(after))(2.0)

    behind, dense = states()
    close(gradient(TX, ja.sparse, behind), gradient(ADAMW, lambda f: f, dense), 1e-4)


def after_a_step(tx, state, ids):
    return evaluate(stepper(tx)(state, IDS)[0], ids)


@pytest.mark.parametrize("around", [lambda f: f, ja.sparse], ids=["plain", "nested"])
@pytest.mark.parametrize(
    ("read", "densely"),
    [
        (ja.sparse(evaluate), evaluate),
        (jax.checkpoint(ja.sparse(evaluate)), evaluate),
        (lambda state, ids: evaluate(ja.settle(*state), ids), evaluate),
        (jax.jit(ja.sparse(partial(after_a_step, TX))), partial(after_a_step, ADAMW)),
    ],
    ids=["sparse", "checkpoint", "settle", "update"],
)
def test_a_gradient_is_that_of_the_dense_weights(read, densely, around):
    def gradient(read, params, opt_state):
        def total(params):
            return jax.lax.map(lambda ids: read((params, opt_state), ids), BATCHES[:2]).sum()

        return jax.grad(total)(params)

    behind, dense = states()
    close(jax.jit(around(partial(gradient, read)))(*behind), gradient(densely, *dense), 1e-3)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: jax.lax.scan(lambda x, ids: (x, evaluate(x, ids)), x, BATCHES[:3])[1],
        lambda x: jax.lax.cond(x[0]["head"][0] < 99, evaluate, lambda *_: 0.0, x, BATCHES[0]),
        lambda x: evaluate(x, BATCHES[0]) + 0 * optax.tree.norm(x[1]),
    ],
    ids=["scan", "cond", "norm"],
)
def test_a_function_may_use_the_state_for_something_else(read):
    behind, dense = states()
    close(jax.jit(ja.sparse(read))(behind), read(dense), 1e-4)


def test_a_step_by_hand_stays_on_rows():
    def step(state, ids):
        rows = ja.select_rows(state[0], {"table": ids, "head": None}, state[1])
        return ja.update_rows(TX, rows.params, state[1], state[0], rows)

    behind, _ = states()
    close(jax.jit(strictly(step))(behind, IDS), step(behind, IDS))


@pytest.mark.parametrize("wrap", [lambda f: f, ja.sparse], ids=["plain", "nested"])
@pytest.mark.parametrize("over", [jax.vmap, lambda f: partial(jax.lax.map, f)], ids=["vmap", "map"])
def test_the_states_of_several_models_may_be_stacked(over, wrap):
    def run(tx, wrap, state):
        both = jax.tree.map(lambda x, y: jnp.stack([x, y]), state, start(tx))
        read = wrap[0](over(wrap[1](lambda x: evaluate(x, BATCHES[0]))))
        step = wrap[0](over(wrap[1](lambda x: stepper(tx)(x, BATCHES[1])[0])))
        return jax.jit(read)(both), jax.vmap(ja.settle)(*jax.jit(step)(both))[0]

    behind, dense = states()
    close(run(TX, (ja.sparse, wrap), behind), run(ADAMW, [lambda f: f] * 2, dense), 1e-4)


@pytest.mark.parametrize("inside", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_a_decorated_loss_keeps_its_step_on_rows(inside):
    def step(tx, wrap, state, batches):
        own = inside(wrap(lambda params, state, ids: loss(params, ids)))

        def add(total, ids):
            return optax.tree.add(total, jax.grad(own)(state[0], state, ids)), None

        grads, _ = jax.lax.scan(add, optax.tree.zeros_like(state[0]), batches)
        return ja.apply_gradients(tx, grads, state[1], state[0])

    (behind, dense), nested = states(), partial(step, TX, ja.sparse)
    actual, _ = ja.settle(*jax.jit(strictly(nested))(behind, BATCHES[:2]))
    close(actual, step(ADAMW, lambda f: f, dense, BATCHES[:2])[0], 1e-4)
    assert_little_scratch(nested, behind, BATCHES[:2])
