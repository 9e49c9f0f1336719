"""`catch_up` and `settle`, under `sparse` and by hand, against dense runs of Optax."""

from functools import partial

import chex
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
    assert_little_scratch,
    close,
    one_by_one,
    start,
    stepper,
    strictly,
)

import jaxapply as ja

each, slow = pytest.mark.parametrize, pytest.mark.slow
ADAMW = optax.adamw(0.1, weight_decay=0.1)
TX = ja.catch_up(ADAMW)


def loss(params, ids, labels=None):
    labels = ids % 3 if labels is None else labels
    return jnp.square(params["table"][ids] @ params["head"] - labels).mean()


def by_hand(tx):
    def step(state, ids):
        rows = ja.select_rows(state[0], {"table": ids}, state[1])
        grads = jax.grad(loss)(rows.params, rows.ids["table"], ids % 3)
        return ja.update_rows(tx, grads, state[1], state[0], rows), None

    return step


def decorated(tx):
    return strictly(stepper(tx, loss))


both_ways = each("way", [decorated, pytest.param(by_hand, marks=slow)])


def settled(state):
    return jax.jit(ja.settle)(*state)[0]


def densely(tx, state=None, batches=BATCHES):
    return one_by_one(stepper(tx, loss), state or start(tx), batches)


@pytest.fixture(scope="module")
def behind():
    """A run of `TX` in which most rows still owe steps, and the dense run."""
    state, dense = one_by_one(by_hand(TX), start(TX), BATCHES), densely(ADAMW)
    assert np.abs(state[0]["table"] - dense[0]["table"]).max() > 0.1
    return state, dense


def test_settling_gives_the_dense_weights_and_slots_once(behind):
    params, state = both = jax.jit(ja.settle)(*behind[0])
    close((params, state.inner), behind[1], 1e-4)
    chex.assert_trees_all_equal(jax.jit(ja.settle)(*both), both)


@both_ways
def test_the_rate_and_the_decay_may_change_without_settling(behind, way):
    later = optax.adamw(0.001, weight_decay=1.0)
    state = one_by_one(way(ja.catch_up(later)), behind[0], BATCHES[:9])
    close(settled(state), densely(later, behind[1], BATCHES[:9])[0], 1e-4)


@slow
def test_the_start_of_a_steep_range_test():
    tx = optax.adam(optax.exponential_decay(1e-7, 100, 1e8))
    params = PARAMS | {"table": 0 * TABLE}  # So that rounding does not swallow the steps.
    state = one_by_one(decorated(ja.catch_up(tx)), start(ja.catch_up(tx), params), BATCHES[:20])
    actual, expected = settled(state), densely(tx, start(tx, params), BATCHES[:20])[0]
    assert np.linalg.norm(actual["table"] - expected["table"]) < 1e-5 * optax.tree.norm(
        expected["table"]
    )


def test_an_undecorated_step_first_takes_the_missed_ones(behind):
    def step(tx, state):
        return jax.jit(partial(ja.apply_gradients, tx))(PARAMS, state[1], state[0])[0]

    close(step(TX, behind[0]), step(ADAMW, behind[1]), 1e-4)


READS = {
    "some rows": lambda params: params["table"][BATCHES[3]],
    "the whole table": lambda params: params["table"] @ params["head"],
}


@each("name", READS)
def test_a_decorated_function_that_only_reads_sees_rows_up_to_date(behind, name):
    value, same = jax.jit(strictly(lambda state: (READS[name](state[0]), state)))(behind[0])
    close(value, READS[name](behind[1][0]), 1e-4)
    chex.assert_trees_all_equal(same, behind[0])


def test_reading_some_rows_makes_no_pass_over_the_table():
    assert_little_scratch(lambda state: (state, READS["some rows"](state[0])), start(TX))


def test_select_rows_reads_up_to_date(behind):
    rows = ja.select_rows(behind[0][0], {"table": BATCHES[3]}, behind[0][1])
    close(rows.params["table"][rows.ids["table"]], READS["some rows"](behind[1][0]), 1e-4)


def test_a_reader_must_say_which_of_two_tables_the_state_is_for(behind):
    read = ja.sparse(lambda a, b, state: a["table"][IDS] + b["table"][IDS])
    with pytest.raises(ValueError, match=r"sparse: `step` must call `ja.settle.*`a.*` and `b\["):
        read(PARAMS, *behind[0])


@slow
def test_an_average_of_the_weights_beside_it_is_right_and_dense():
    def averaging(tx):
        def step(state, ids):
            new, _ = stepper(tx, loss)(state[0], ids)
            return (new, optax.incremental_update(new[0], state[1], 0.1)), None

        return step

    with pytest.warns(UserWarning, match="sparse: .*steps densely"):
        _, actual = one_by_one(ja.sparse(averaging(TX)), (start(TX), PARAMS), BATCHES)
    close(actual, one_by_one(averaging(ADAMW), (start(ADAMW), PARAMS), BATCHES)[1], 1e-4)


@slow
def test_two_states_of_one_table():
    """Dense steps of (state, row) = (0, 0), (0, 1), (1, 0) leave 1.512 in row 0."""
    tx, table = ja.catch_up(ja.momentum(0.1)), jnp.zeros(2**15)

    @partial(jax.jit, static_argnums=(2, 3))
    @ja.sparse
    def step(table, states, which, row):
        grads = jax.grad(lambda x: (x[jnp.array([row])] - 3) @ (x[jnp.array([row])] - 3))(table)
        table, new = ja.apply_gradients(tx, grads, states[which], table)
        return table, [new if i == which else x for i, x in enumerate(states)]

    both = table, [tx.init(table), tx.init(table)]
    with pytest.raises(ValueError, match=r"settle: `opt_state` must have one `catch_up` for each"):
        ja.settle(*both)
    with pytest.warns(UserWarning, match="sparse: .*Give each table one state"):
        for which, row in (0, 0), (0, 1), (1, 0):
            both = step(*both, which, row)
    np.testing.assert_allclose(both[0][0], 1.512, 1e-6)


LABELS = {"table": "rows", "head": "dense"}
AROUND = {
    "clip": lambda tx: optax.chain(optax.clip_by_global_norm(0.1), tx),
    "partition": lambda tx: optax.partition({"rows": tx, "dense": optax.lamb(0.01)}, LABELS),
    "masked": lambda tx: optax.chain(optax.scale(0.1), optax.masked(tx, lambda _: True)),
    "finite": lambda tx: optax.apply_if_finite(optax.named_chain(("z", tx)), 1),
}


@slow
@both_ways
@each("name", AROUND)
def test_inside_other_transforms(name, way):
    tx = AROUND[name](TX)
    close(settled(one_by_one(way(tx), start(tx), BATCHES)), densely(AROUND[name](ADAMW))[0], 1e-4)


@slow
@both_ways
def test_weight_decay_of_our_own_optimizers_is_adamws(way):
    rate, decay = optax.cosine_decay_schedule(0.1, 40), optax.linear_schedule(0.5, 0, 40)
    adam = ja.adam(rate, eps=lambda count: 1e-8 * jnp.sqrt(1 - 0.999 ** (count + 1.0)))
    tx = ja.catch_up(adam, weight_decay=decay)
    actual = settled(one_by_one(way(tx), start(tx), BATCHES))
    close(actual, densely(optax.adamw(rate, weight_decay=decay))[0], 5e-4)


def test_goes_on_from_the_state_of_a_dense_run(behind):
    params, inner = behind[1]
    state = one_by_one(by_hand(TX), (params, TX.init(params, inner=inner)), BATCHES[:9])
    close(settled(state), densely(ADAMW, behind[1], BATCHES[:9])[0], 1e-4)


def test_goes_on_from_an_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model, tx = nnx.Embed(6, 2, rngs=nnx.Rngs(0)), ja.catch_up(ja.momentum(1.0, 0.5))
    first, grads = model.embedding[...], nnx.grad(lambda x: x.embedding[...].sum())(model)
    dense = nnx.Optimizer(model, ja.momentum(1.0, 0.5), wrt=nnx.Param)
    dense.update(model, grads)
    optimizer, params = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.as_pure(nnx.state(model))
    state = tx.init(params, inner=nnx.as_pure(dense.opt_state))
    nnx.update(optimizer.opt_state, nnx.state(state))

    @jax.jit
    def step(params, state):
        rows = ja.select_rows(params, {"embedding": [0]}, state)
        return ja.settle(
            *ja.update_rows(tx, optax.tree.ones_like(rows.params), state, params, rows)
        )

    end, _ = step(params, nnx.as_pure(optimizer.opt_state))
    np.testing.assert_allclose((first - end["embedding"])[:2, 0], [1 + 1.5, 1 + 0.5], rtol=1e-6)


@slow
@each(
    "frozen, hand, around",
    [
        ("table", False, None),
        ("table", True, "partition"),
        ("head", False, "partition"),
        ("head", True, None),
    ],
)
def test_a_leaf_without_a_gradient_neither_moves_nor_loses_what_it_owes(frozen, hand, around):
    def dense_step(tx, state, ids):
        grads = jax.grad(loss)(state[0], ids) | {frozen: None}
        return ja.apply_gradients(tx, grads, state[1], state[0]), None

    def row_step(tx, state, ids):
        rows = ja.select_rows(state[0], {"table": ids}, state[1])
        grads = jax.grad(loss)(rows.params, rows.ids["table"], ids % 3) | {frozen: None}
        return ja.update_rows(tx, grads, state[1], state[0], rows), None

    tx, peer = (AROUND[around](x) if around else x for x in (TX, ADAMW))
    state, dense = one_by_one(by_hand(tx), start(tx), BATCHES), densely(peer)
    step = partial(row_step, tx) if hand else strictly(partial(dense_step, tx))
    actual = settled(one_by_one(step, state, BATCHES[:5]))
    close(actual, one_by_one(partial(dense_step, peer), dense, BATCHES[:5])[0], 1e-4)
    close(actual[frozen], dense[0][frozen], 1e-4)


@slow
def test_a_small_table_and_one_that_is_not_selected_take_dense_steps():
    tx = ja.catch_up(ja.gradient_descent(0.5), weight_decay=1.0)
    params = {"large": jnp.ones(2**15), "small": jnp.ones(9)}
    rows = ja.select_rows(params, {"small": [1]}, state := tx.init(params))
    grads = optax.tree.ones_like(rows.params)
    new = settled(jax.jit(partial(ja.update_rows, tx))(grads, state, params, rows))
    assert new["small"][:3].tolist() == [0.5, 0, 0.5] and not new["large"].any()


def extend(old, fresh):
    return old if old.shape == fresh.shape else fresh.at[: len(old)].set(old)


def by_structure(old, fresh):
    return jax.tree.map(extend, old, fresh)


def by_path(old, fresh):
    """Also works if the table has become large enough to get a ledger beside a taller one."""
    old = dict(jax.tree.leaves_with_path(old))
    return jax.tree.map_with_path(lambda path, x: extend(old.get(path, x), x), fresh)


@slow
@each("merge, others", [(by_structure, {}), (by_path, {"taller": np.ones((HEIGHT + 1, 4), "f4")})])
def test_a_small_table_grows_large(merge, others):
    def train(tx, way):
        state = start(tx, PARAMS | others | {"table": TABLE[:50]})
        params, state = ja.settle(
            *one_by_one(by_hand(tx) if way else stepper(tx, loss), state, first)
        )
        params = params | {"table": jnp.concatenate([params["table"], TABLE[50:]])}
        state = params, merge(state, tx.init(params))
        return settled(one_by_one(way(tx) if way else stepper(tx, loss), state, BATCHES[:9]))

    first = BATCHES[:9] % 50
    close(train(TX, by_hand), train(ADAMW, None), 1e-4)


def test_dense_leaves_add_no_more_to_the_program_than_without_catch_up():
    def size(step, tx, leaves):
        params = PARAMS | {"layers": [np.ones((16, 8), np.float32)] * leaves}
        return jax.jit(step).lower(start(tx, params), IDS).as_text().count("\n")

    def growth(step, tx):
        return size(step, tx, 11) - size(step, tx, 1)

    dense = growth(stepper(ADAMW, loss), ADAMW)
    assert max(growth(way(TX), TX) for way in (decorated, by_hand)) < 1.5 * dense


@slow
@each("dtype", ["float32", "bfloat16"])
def test_under_strict_promotion(dtype):
    tx, params = ja.catch_up(ja.adam(0.01), 0.1), jnp.asarray(TABLE, dtype)

    def step(params, state):
        rows, key = ja.select_rows(params, IDS, state, dtype=jnp.float32), jax.random.key(0)
        new = ja.update_rows(tx, rows.params, state, params, rows, rounding_key=key)
        return ja.settle(*new, rounding_key=key)

    with jax.numpy_dtype_promotion("strict"):
        result = jax.eval_shape(step, params, state := tx.init(params))
    chex.assert_trees_all_equal_shapes_and_dtypes(result, (params, state))


def step_of(tx):
    return lambda: jax.eval_shape(by_hand(tx), start(tx), IDS)


CANNOT = r"`tx` cannot run on the rows of `params\['table'\]`, because "
REFUSALS = {
    "catch_up: " + CANNOT + ".*needs all of its rows.*`optax.partition`": lambda: start(
        ja.catch_up(optax.lamb(0.1))
    ),
    "catch_up: " + CANNOT + ".*cannot catch up on.*`ja.lazy`": lambda: start(
        ja.catch_up(ja.ftrl(0.1))
    ),
    "`tx` must need no extra argument": lambda: start(ja.catch_up(optax.lbfgs())),
    "`tx` must be wrapped only once": lambda: start(ja.catch_up(TX)),
    "`weight_decay` must be 0 unless.*`optax.adamw`": lambda: ja.catch_up(ADAMW, 0.1),
    "`weight_decay` must be non-negative": lambda: ja.catch_up(ja.adam(), -1),
    "`inner` must be the wrapped": lambda: TX.init(PARAMS, inner=ADAMW.init(TABLE)),
    "`params` must be passed": lambda: TX.update(PARAMS, TX.init(PARAMS)),
    "`state` must be the CatchUpState": lambda: TX.update(PARAMS, ADAMW.init(PARAMS), PARAMS),
    r"settle: `params\['table'\]` must be the whole": lambda: ja.settle(
        PARAMS | {"table": TABLE[:5]}, TX.init(PARAMS)
    ),
    "settle: `opt_state` must keep its types": lambda: ja.settle(PARAMS, TX.init(PARAMS)._asdict()),
    r"`rows` must come from `select_rows\(params, ids, opt_state\)`": lambda: ja.update_rows(
        TX, (x := ja.select_rows(PARAMS, {"table": IDS})).params, TX.init(PARAMS), PARAMS, x
    ),
    "update_rows: " + CANNOT + ".*inside `catch_up`": step_of(optax.chain(TX, optax.clip(0.01))),
}


@each("message", REFUSALS, ids=range(len(REFUSALS)))
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message]()


@slow
@each(
    "around",
    [
        lambda tx: optax.chain(tx, optax.scale(0.5)),
        lambda tx: optax.chain(optax.add_decayed_weights(0.1), tx),
        lambda tx: optax.chain(optax.trace(0.9), tx),
    ],
    ids=["scaled after", "decay before", "slots before"],
)
def test_neighbours_that_move_unused_rows_are_followed_or_refused(around):
    momentum = optax.sgd(0.01, 0.9)
    tx = around(ja.catch_up(momentum))
    try:
        actual = settled(one_by_one(by_hand(tx), start(tx), BATCHES))
    except ValueError as error:
        assert "Put all that changes the table inside `catch_up`" in str(error)
    else:
        close(actual, densely(around(momentum))[0], 1e-4)
