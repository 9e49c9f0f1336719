"""One step a call runs on rows, makes no pass, and gives what `jax.jit` gives."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from behind import (
    ADAMW,
    DENSE_STEP,
    ROW_STEP,
    both_runs,
    fresh,
    on_rows,
    passes,
    table_of,
    train,
)
from compiled import as_for_users
from steps import BATCHES, IDS, PARAMS, TABLE, close, loss, scanned, stepper, taller

import jaxapply as ja

each, slow = pytest.mark.parametrize, pytest.mark.slow
MOMENTUM = optax.sgd(0.05, 0.9)


def assert_like_jax_jit(step, make_state, tolerance=1e-4):
    """It also needs nothing as tall as the table."""
    jitted = on_rows(step)
    with passes(0):
        actual = train(jitted, make_state())
    close(actual, train(jax.jit(step), make_state()), tolerance)
    memory = as_for_users(jitted, taller(make_state(), 2**26), IDS).memory_analysis()
    copied = memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert memory.temp_size_in_bytes + copied < 2**23


OPTIMIZERS = {
    "adamw": ADAMW,
    "adagrad": optax.adagrad(0.1),
    "decay before momentum": optax.chain(optax.add_decayed_weights(0.1), MOMENTUM),
    "no momentum in adam": optax.adam(0.01, b1=0, eps=1e-3),
    "plateau": optax.chain(ADAMW, optax.contrib.reduce_on_plateau(0.5, 2)),
    "injected": optax.inject_hyperparams(optax.adamw)(0.05, eps=1e-3),
    "injected clip": optax.inject_hyperparams(lambda x: optax.chain(optax.clip(x), MOMENTUM))(0.1),
    "finite": optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(0.1), ADAMW), 1),
    "with_weight_decay": ja.with_weight_decay(ja.rowwise_adagrad(0.1), 0.1),
    "average of updates": optax.chain(MOMENTUM, optax.ema(0.5)),
}


@each("name", [pytest.param(x, marks=[slow] * (i > 3)) for i, x in enumerate(OPTIMIZERS)])
def test_an_optimizer_as_it_is(name):
    assert_like_jax_jit(stepper(OPTIMIZERS[name]), lambda: fresh(OPTIMIZERS[name]))


@pytest.mark.thorough
@each("share", [0.05, 0.95])
def test_an_average_of_the_weights_and_the_weights_before(share):
    def step(state, ids):
        _, average, *rest = state
        (params, opt_state), value = stepper(ADAMW)(rest, ids)
        return (rest[0], optax.incremental_update(params, average, share), params, opt_state), value

    assert_like_jax_jit(step, lambda: (fresh()[0], fresh()[0], *fresh()))


@pytest.mark.thorough
def test_two_optimizers_on_one_table():
    def step(state, ids):
        (params, one), _ = stepper(MOMENTUM)(state[:2], ids)
        (params, other), value = stepper(ADAMW)((params, state[2]), ids[:3] + 1)
        return (params, one, other), value

    assert_like_jax_jit(step, lambda: (*fresh(MOMENTUM), ADAMW.init(PARAMS)))


@pytest.mark.thorough
def test_two_tables_of_one_shape():
    def two(params, ids):
        return jnp.sin(params["users"][ids] * params["items"][ids[::-1] // 2]).sum()

    tables = {"users": TABLE, "items": -TABLE}
    assert_like_jax_jit(stepper(ADAMW, two), lambda: fresh(ADAMW, tables))


@each("name", ["adamw", "adagrad", "decay before momentum"])
def test_results_in_another_order_are_written_in_place(name):
    tx = OPTIMIZERS[name]
    jitted = on_rows(lambda *state: stepper(tx)(state, IDS)[0][::-1], donate_argnums=(0, 1))
    params, opt_state = fresh(tx)
    address = params["table"].unsafe_buffer_pointer()
    with passes(0):
        for _ in range(3):
            opt_state, params = jitted(params, opt_state)
    assert params["table"].unsafe_buffer_pointer() == address
    close((params, opt_state), train(jax.jit(stepper(tx)), fresh(tx), [IDS] * 3), 1e-4)


@pytest.mark.thorough
def test_a_weakly_typed_table():
    def state():
        params = {"table": jnp.full(TABLE.shape, 0.5), "head": jnp.ones(4)}
        return params, ADAMW.init(params)

    with passes(0):
        actual = train(ROW_STEP, state())
    close(actual, train(DENSE_STEP, state()), 1e-4)


@pytest.mark.thorough
def test_another_batch_size_and_another_step_go_on_from_the_same_backlog():
    later = stepper(optax.adamw(0.001, eps=1e-3, weight_decay=1.0))
    behind, dense = both_runs()
    with passes(0):
        behind = train(on_rows(later), train(ROW_STEP, behind, BATCHES[:3, :2]))
    close(behind, train(jax.jit(later), train(DENSE_STEP, dense, BATCHES[:3, :2])), 1e-4)


def test_a_scan_goes_on_from_rows_that_are_behind():
    behind, dense = both_runs()
    steps = scanned(stepper(ADAMW))
    close(on_rows(steps)(behind, BATCHES), steps(dense, BATCHES), 1e-4)


def test_the_step_is_traced_and_compiled_once_whether_or_not_its_table_was_read():
    traces, compiles = [], []
    step = on_rows(lambda *x: traces.append(1) or stepper(ADAMW)(*x))
    state = train(step)
    np.array(table_of(state))

    def listen(event, *_, **__):
        compiles.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        np.array(table_of(train(step, state)))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert (traces, compiles) == ([1], [])


def test_half_precision_rows_are_settled_at_random_if_the_step_rounds_so():
    """An idle weight of 1 decays by 0.1% in all, which is a quarter of its last digit."""
    tx = optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(1.0))

    @on_rows
    def step(table, number):
        grads = jax.grad(lambda x: x[0].sum())(table)
        key = jax.random.key(number)
        return ja.apply_gradients(tx, grads, tx.init(table), table, rounding_key=key)[0], None

    table = train(step, jnp.ones(TABLE.shape, jnp.bfloat16), range(10))
    np.testing.assert_allclose(1 - np.float64(table[1:]).mean(), 1e-3, 0.05)


@pytest.mark.thorough
def test_double_precision_is_kept_by_a_read_outside_its_context():
    with jax.enable_x64():
        params = jax.tree.map(np.float64, PARAMS)
        behind, dense = (train(x, fresh(ADAMW, params)) for x in (ROW_STEP, DENSE_STEP))
    close(np.array(table_of(behind)), np.array(table_of(dense)), 1e-5)


@pytest.mark.thorough
@each("donated, option", [((), r"\(0, 1\)"), (0, r"\(0, 1\)"), (1, r"\(0, 1\)")], ids=str)
def test_what_is_not_donated_stays_readable_and_gets_one_warning(donated, option):
    def step(params, opt_state, ids):
        return stepper(ADAMW)((params, opt_state), ids)

    behind, dense = both_runs()
    jitted = ja.jit(step, donate_argnums=donated)
    with pytest.warns(UserWarning, match=rf"copies `.*'table'.*`donate_argnums={option}`") as got:
        new, _ = jitted(*behind, IDS)
        jitted(*fresh(), IDS[:2])
    assert [x.filename for x in got] == [__file__]
    kept = [i for i in (0, 1) if i != donated]
    close([behind[i] for i in kept], [dense[i] for i in kept], 1e-4)
    close(new, step(*dense, IDS)[0], 1e-4)


def test_a_table_given_by_keyword_is_told_to_be_donated_by_name():
    with pytest.raises(ValueError, match=r"`state\[0\]\['table'\]`.*donate_argnames=\('state',\)"):
        ja.jit(stepper(optax.sgd(0.1)), strict=True)(state=fresh(optax.sgd(0.1)), batch=IDS)


def test_a_read_after_every_step_gets_one_warning_with_its_line():
    step, state = ja.jit(stepper(ADAMW), donate_argnums=0), fresh()
    with pytest.warns(UserWarning) as caught:
        for ids in BATCHES:
            state, _ = step(state, ids)
            _, line = jnp.linalg.norm(table_of(state)), inspect.currentframe().f_lineno
    (warning,) = caught
    assert f"after nearly every step, which costs a pass over all its rows, because {__file__}:{line} reads" in str(warning.message)  # fmt: skip # noqa: E501
    close(state, train(DENSE_STEP, batches=BATCHES), 1e-4)


def test_a_read_after_every_third_step_gets_no_warning():
    step, state = on_rows(stepper(ADAMW)), fresh()
    for batches in BATCHES.reshape(10, 3, -1):
        state = train(step, state, batches)
        assert np.isfinite(table_of(state)).all()


@pytest.mark.thorough
def test_a_table_that_steps_densely_gets_one_warning():
    tx = optax.lamb(0.1)
    step = ja.jit(stepper(tx), donate_argnums=0)
    with pytest.warns(UserWarning, match=r"^jit: `state\[0\]\['table'\]` steps densely") as caught:
        actual = train(step, train(step, fresh(tx)), BATCHES[:1, :2])
    assert len(caught) == 1
    dense = jax.jit(stepper(tx))
    close(actual, train(dense, train(dense, fresh(tx)), BATCHES[:1, :2]))
    state = fresh(tx)
    with pytest.raises(ValueError, match="steps densely"):
        on_rows(stepper(tx))(state, IDS)
    close(state, fresh(tx))  # Nothing was donated.


@each(
    "wrap", [lambda x: jax.jit(ja.jit(x)), lambda x: jax.jit(ja.sparse(x))], ids=["jit", "sparse"]
)
def test_inside_another_trace_adam_is_dense_and_is_told_why(wrap):
    with pytest.warns(UserWarning, match="`ja.jit` outermost"):
        close(wrap(stepper(ADAMW))(fresh(), IDS), DENSE_STEP(fresh(), IDS))


def test_inside_another_trace_it_is_sparse():
    tx = optax.adagrad(0.1)
    outer = jax.jit(ja.jit(stepper(tx), strict=True), donate_argnums=0)
    close(outer(fresh(tx), IDS), stepper(tx)(fresh(tx), IDS))
    memory = as_for_users(outer, taller(fresh(tx), 2**26), IDS).memory_analysis()
    assert memory.temp_size_in_bytes < 2**23


@pytest.mark.thorough
@each("inner", [ja.jit, ja.sparse, jax.jit])
def test_the_outermost_decorator_decides(inner):
    with warnings.catch_warnings(action="error"), passes(0):
        actual = train(on_rows(inner(stepper(ADAMW))))
    close(actual, train(DENSE_STEP), 1e-4)


def test_a_frozen_table_that_is_behind_stays_so_while_another_trains():
    def step(state, frozen, ids):
        return stepper(ADAMW, lambda x, ids: loss(x, ids) * frozen[ids].sum())(state, ids)

    behind, dense = both_runs()
    with passes(0):
        actual = on_rows(step)(fresh(), table_of(behind), BATCHES[1])
    close(actual, step(fresh(), table_of(dense), BATCHES[1]), 1e-4)
