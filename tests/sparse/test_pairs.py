"""A table of `catch_up` and its state leave a function as a pair that fits, or it is refused."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from behind import ADAMW, TX, evaluate, states
from steps import BATCHES, TABLE, close, loss, stepper

import jaxapply as ja

pytestmark = pytest.mark.filterwarnings("ignore:sparse.* densely")
BATCH = BATCHES[0]


def each(**cases):
    return pytest.mark.parametrize("function", cases.values(), ids=cases)


def with_table(params, table):
    return params | {"table": table}


def moment(opt_state):
    return optax.tree.get(opt_state, "mu")


def update(tx, params, opt_state):
    return tx.update(jax.grad(loss)(params, BATCH), opt_state, params)


def tried(params, opt_state):
    updates, opt_state = update(TX, params, opt_state)
    return opt_state, loss(optax.apply_updates(params, updates), BATCH)


@each(
    clip=lambda _, x, state: (with_table(x, x["table"].clip(-1, 1)), state),
    halve=lambda _, x, state: (with_table(x, x["table"] / 2), state),
    reset=lambda _, x, state: (x, optax.tree.set(state, mu=optax.tree.zeros_like(x))),
    log=lambda _, x, state: (x, state, optax.tree.norm(moment(state))),
    twice=lambda _, x, state: (x, state, x["table"]),
    unapplied=lambda tx, x, state: (x, update(tx, x, state)[1]),
)
def test_both_come_back_up_to_date(function):
    behind, dense = states()
    params, opt_state, *rest = jax.jit(ja.sparse(partial(function, TX)))(*behind)
    params, opt_state = ja.settle(params, opt_state)
    close((params, opt_state.inner, *rest), function(ADAMW, *dense), 1e-4)


@each(
    table=lambda x, state: (x, optax.tree.get(state, "count")),
    slot=lambda x, state: moment(state),
    replaced=lambda x, state: (with_table(x, jnp.ones_like(TABLE)), state),
    reset=lambda x, state: optax.tree.set(state, mu=optax.tree.zeros_like(x)),
    gradient=lambda x, state: (jax.grad(loss)(x, BATCH), state),
    stepped=lambda x, state: update(TX, x, state)[1],
    tried=tried,
    readout=lambda x, state: (x["table"] / 2, state),
    readout_after=lambda x, state: (state, with_table(x, x["table"] / 2)),
    cast=lambda x, state: (optax.tree.cast(x, jnp.float16), state),
    set_aside=lambda x, state: (with_table(x, jnp.ones_like(TABLE)), state, x["table"]),
)
def test_one_without_the_other_is_refused(function):
    with pytest.raises(ValueError, match=r"sparse: `step` must .* got one that returns .*without"):
        ja.sparse(function)(*states()[0])


@pytest.mark.filterwarnings("ignore:sparse.* donated")
def test_another_table_is_stepped_only_after_settling():
    def swap(tx, before, state, table):
        params, opt_state = before(*state)
        return stepper(tx)((with_table(params, table), opt_state), BATCH)[0]

    behind, dense = states()
    with pytest.raises(ValueError, match=r"settle.* steps `table` in place of `state\[0\]"):
        ja.sparse(swap)(TX, lambda *x: x, behind, -TABLE)
    params, _ = ja.settle(*ja.sparse(swap)(TX, ja.settle, behind, -TABLE))
    close(params, swap(ADAMW, lambda *x: x, dense, -TABLE)[0], 1e-4)


def test_the_variables_of_an_nnx_model_come_back_up_to_date():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(lambda model: model(ids).sum())(model))

    def exported(wrap, tx):
        model, jitted = nnx.Embed(*TABLE.shape, rngs=nnx.Rngs(0)), nnx.jit(wrap(step))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for ids in BATCHES[:3]:
            jitted(model, optimizer, ids)
        before = nnx.as_pure(wrap(lambda model, _: nnx.state(model))(model, optimizer))
        jitted(model, optimizer, BATCH)
        return before, ja.settle(*nnx.as_pure((nnx.state(model), optimizer.opt_state)))[0]

    close(exported(ja.sparse, TX), exported(lambda x: x, ADAMW), 1e-4)


def test_a_step_that_returns_its_updates_reads_up_to_date():
    def step(tx, params, opt_state):
        return loss(params, BATCH), *update(tx, params, opt_state)

    behind, dense = states()
    value, updates, opt_state = jax.jit(ja.sparse(partial(step, TX)))(*behind)
    params, _ = ja.settle(optax.apply_updates(behind[0], updates), opt_state)
    (expected, _), its_value = stepper(ADAMW)(dense, BATCH)
    close((params, value), (expected, its_value), 1e-4)


def test_each_of_two_models_goes_with_the_state_beside_it():
    def both(first, second):
        return evaluate(first, BATCH), evaluate(second, BATCH)

    behind, dense = states()
    other = jax.tree.map(jnp.negative, dense[0])
    actual = jax.jit(ja.sparse(both))((other, TX.init(other)), behind)
    close(actual, both((other, None), dense), 1e-4)


def test_two_tables_may_not_change_places():
    tables = {"a": TABLE, "b": -TABLE}
    exchange = ja.sparse(lambda x, state: ({"a": x["b"], "b": x["a"]}, state))
    with pytest.raises(ValueError, match=r"settle.* without `x\['a'\]` in its place"):
        exchange(tables, TX.init(tables))


@pytest.mark.filterwarnings("ignore:sparse.* donated")
def test_a_table_that_is_only_read_may_come_back_after_its_state():
    behind, dense = states()
    opt_state, params, half = ja.sparse(lambda x, state: (state, x, x["table"] / 2))(*behind)
    close((ja.settle(params, opt_state)[0], half), (dense[0], dense[0]["table"] / 2), 1e-4)


def test_a_state_may_hold_numpy_scalars():
    behind, dense = states()
    restored = jax.tree.map(lambda x: np.asarray(x)[()], behind)
    close(ja.sparse(evaluate)(restored, BATCH), evaluate(dense, BATCH), 1e-4)


def test_a_state_that_has_become_a_dict_is_refused():
    (params, opt_state), _ = states()
    with pytest.raises(TypeError, match="sparse: `opt_state` must keep its types"):
        ja.sparse(evaluate)((params, opt_state._asdict()), BATCH)
