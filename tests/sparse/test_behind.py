"""Other functions than the training step, given a table of `catch_up` whose rows are behind."""

from functools import cache

import jax
import jax.numpy as jnp
import optax
import pytest
from steps import BATCHES, IDS, TABLE, close, loss, one_by_one, start, stepper, strictly

import jaxapply as ja

ADAMW = optax.adamw(0.05, weight_decay=0.1)
TX = ja.catch_up(ADAMW)
pytestmark = pytest.mark.filterwarnings("ignore:sparse.* densely")


@cache
def states():
    """One that is behind, and the dense one that it stands for."""
    behind = one_by_one(strictly(stepper(TX)), start(TX), BATCHES[:10])
    return behind, one_by_one(stepper(ADAMW), start(ADAMW), BATCHES[:10])


def test_a_table_that_is_read_whole_comes_back_as_it_was():
    def step(params, opt_state):
        return params | {"head": params["table"].mean(0)}

    behind, dense = states()
    close(ja.settle(jax.jit(ja.sparse(step))(*behind), behind[1])[0], step(*dense), 1e-4)


def test_a_table_may_be_edited_if_its_state_is_returned_too():
    def edit(params, opt_state):
        return params | {"table": params["table"].at[0].set(1)}, opt_state

    behind, dense = states()
    close(ja.settle(*jax.jit(ja.sparse(edit))(*behind))[0], edit(*dense)[0], 1e-4)
    with pytest.raises(ValueError, match=r"`ja.settle.*changed `args\[0\]\['table'\]` without"):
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
    with pytest.raises(ValueError, match="which table a state belongs to, got 0 arguments"):
        ja.sparse(lambda table, _: table[IDS])(params["table"], opt_state)
    with pytest.raises(ValueError, match="which table a state belongs to, got 2 arguments"):
        ja.sparse(lambda x, *_: loss(x, IDS))(params, jax.tree.map(jnp.copy, params), opt_state)
    read = strictly(lambda x, _, opt_state: loss(ja.settle(x, opt_state)[0], BATCHES[0]))
    close(jax.jit(read)(params, params, opt_state), loss(dense[0], BATCHES[0]), 1e-4)
