"""Each warning names the right cause and the user's line, and its remedy works as it is written."""

import linecache
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from advised import ADAM, CASES, SGD, accumulating, descended, full_softmax, gradient
from keras_process import run_python
from steps import (
    BATCHES,
    HEIGHT,
    IDS,
    PARAMS,
    TABLE,
    close,
    in_calls,
    one_by_one,
    scanned,
    start,
    stepper,
    strictly,
)

import jaxapply as ja
from jaxapply._jit.advice import Adviser, PassCounter
from jaxapply._sparse import profit
from jaxapply._sparse.obstacles import Cause

each = pytest.mark.parametrize
FEW = BATCHES[:3]
TESTED = {case.cause for case in CASES.values()}


def covers(cause):
    """Marks the test of a cause that does not fit among the `CASES`."""
    TESTED.add(cause)
    return lambda test: test


def assert_advised(provoke, cause, blamed):
    """`provoke()` gives one warning, of this cause, at a line that has the text `blamed`."""
    with pytest.warns(UserWarning) as caught:
        provoke()
    (message,) = (str(x.message) for x in caught)
    text = re.escape(cause.text).replace(re.escape("{}"), r"`[\w-]+` at (\S+?):(\d+):.*")
    found = re.fullmatch(
        rf".* steps densely, because {text}\. {re.escape(cause.remedy)}\.", message
    )
    assert found, message
    if blamed is not None:
        assert blamed in linecache.getline(found[1], int(found[2])), message
        assert Path(found[1]).is_relative_to(Path(__file__).parents[1]), message


def test_every_cause_has_a_test():
    assert TESTED | {Cause.FAILED} == set(Cause)  # `test_safety_net.py` is about that one.


@each("name", CASES)
def test_the_warning_names_the_cause_and_the_line(name):
    case = CASES[name]
    step = ja.jit(case.dense.step, donate_argnums=0)
    assert_advised(lambda: step.lower(case.dense.state, IDS), case.cause, case.blamed)


@pytest.mark.thorough
@each("name", CASES)
def test_the_remedy_works(name):
    dense, mended = CASES[name].dense, CASES[name].mended
    (table,) = ja.explain(ja.jit(mended.step), mended.state, IDS).tables
    assert table.on_rows, table
    actual = in_calls(mended.step, mended.state, FEW)
    peer = dense if CASES[name].is_the_same else mended
    close(actual[0], one_by_one(peer.step, peer.state, FEW)[0], 1e-4)


def test_a_scan_of_micro_batches_trains_as_multi_steps_does():
    tx = optax.MultiSteps(ADAM, 2)
    expected = one_by_one(stepper(tx), start(tx), FEW.reshape(6, -1))
    close(in_calls(accumulating, start(ADAM), FEW)[0], expected[0], 1e-4)


@pytest.mark.thorough
@covers(Cause.MOVES_BETWEEN_CALLS)
@each("decorate", [ja.sparse, ja.jit], ids=["sparse", "jit inside jax.jit"])
def test_adam_whose_results_cannot_stay_behind(decorate):
    step, state = stepper(ADAM), start(ADAM)
    provoke = jax.jit(decorate(step)).trace
    assert_advised(lambda: provoke(state, IDS), Cause.MOVES_BETWEEN_CALLS, ".update(")
    expected = one_by_one(step, state, FEW)
    close(in_calls(step, state, FEW), expected, 1e-4)
    close(jax.jit(strictly(scanned(step)))(state, FEW)[0], expected, 1e-4)


@covers(Cause.SYMBOLIC)
def test_a_symbolic_batch():
    def loss(params, ids):
        rows = params["table"][ids]
        return jnp.sin(rows @ params["head"]).sum(where=ids >= 0)

    step, state = stepper(SGD, loss), start(SGD)
    export = jax.export.export(jax.jit(ja.sparse(step)))
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch"), jnp.int32)
    assert_advised(lambda: export(state, any_batch), Cause.SYMBOLIC, "rows =")
    padded = np.int32([*IDS, -1, -1])
    fixed = jax.export.export(jax.jit(strictly(step)))(state, padded)
    close(fixed.call(state, padded), jax.jit(step)(state, IDS))


def assert_nothing_needs_to_change(function, cause, *arguments):
    function = ja.jit(function, strict=True)
    (table,) = ja.explain(function, *arguments).tables
    assert not table.on_rows and table.remedy == "Nothing needs to change"
    assert table.cause.startswith(cause.text.split("{}")[0])
    function.lower(*arguments)


@covers(Cause.SMALL)
def test_a_table_that_is_small_for_an_accelerator(monkeypatch):
    monkeypatch.setattr("jaxapply._jit.placement.platform_of", lambda _: "gpu")
    monkeypatch.setattr(profit, "SMALLEST_ON_AN_ACCELERATOR", 2 * TABLE.size)
    assert_nothing_needs_to_change(stepper(ADAM), Cause.SMALL, start(ADAM), IDS)


@covers(Cause.COVERED)
def test_a_batch_that_covers_the_table_needs_no_remedy():
    assert_nothing_needs_to_change(stepper(ADAM), Cause.COVERED, start(ADAM), np.arange(HEIGHT))


@covers(Cause.ONLY_READ)
def test_scoring_every_row_outside_training_needs_no_remedy():
    assert_nothing_needs_to_change(full_softmax, Cause.ONLY_READ, PARAMS, IDS)


def test_many_tables_with_one_cause_make_one_short_message():
    def step(tables, ids):
        return [jnp.clip(descended(x, ids), -1, 1) for x in tables]

    with pytest.warns(UserWarning) as caught:
        jax.eval_shape(ja.sparse(step), [TABLE] * 26, IDS)
    (message,) = (str(x.message) for x in caught)
    assert message.startswith("sparse: `tables[0]`, `tables[1]`, `tables[2]` and 23 more step dens")
    assert message.count(Cause.TRANSFORMED.remedy) == message.count("because") == 1


def test_tables_with_different_causes_each_get_their_own_remedy():
    def step(first, second, ids):
        return jnp.clip(descended(first, ids), -1, 1), descended(second, ids), second.std()

    first, second = (re.escape(x.remedy) for x in (Cause.TRANSFORMED, Cause.LOGGED))
    with pytest.raises(ValueError, match=f"`first` steps .*{first}. `second` steps .*{second}"):
        jax.eval_shape(strictly(step), TABLE, TABLE, IDS)


def test_a_linear_loss_leaves_no_lookup_and_gets_the_same_advice():
    def step(table, ids):
        return jnp.tanh(table - jax.grad(lambda x: x[ids].sum())(table))

    assert_advised(lambda: jax.eval_shape(ja.sparse(step), TABLE, IDS), Cause.TRANSFORMED, "tanh")


def test_a_table_in_a_mutable_array_gets_the_same_advice():
    stored = jax.new_ref(jnp.array(TABLE))

    def step(stored, ids):
        table = stored[...]
        stored[...] = table - gradient(table, ids) * table.max()

    provoke = jax.jit(ja.sparse(step)).trace
    assert_advised(lambda: provoke(stored, IDS), Cause.WEIGHT_STATISTIC, "max")


def test_a_slot_is_not_named_as_a_table():
    def step(table, momentum, ids):
        momentum = 0.9 * momentum + gradient(table, ids)
        return table - momentum.cumsum(0), momentum

    (table,) = ja.explain(ja.jit(step), TABLE, TABLE, IDS).tables
    assert (table.path, table.remedy) == ("table", Cause.NO_RULE.remedy)


def test_a_line_of_a_jitted_function_is_that_of_this_call():
    """JAX traces `jnp.clip` once for all its callers."""

    def first(table, ids):
        return jnp.clip(descended(table, ids), -1, 1)

    def second(table, ids):
        return jnp.clip(descended(table, ids), -1, 1)

    for step in first, second:
        (table,) = ja.explain(ja.sparse(step), TABLE, IDS).tables
        assert table.line.startswith(f"{__file__}:{step.__code__.co_firstlineno + 1}:")


def test_slots_that_are_split_apart_have_their_own_remedy():
    counter = PassCounter("table", Adviser(strict=True))
    for _ in range(10):
        counter.count_step()
        counter.count_pass(is_read=False, is_scattered=True)
    with pytest.raises(ValueError, match=r"split differently.* same sharding as the table"):
        counter.advise()  # Before the next step, which has then donated nothing.


@pytest.mark.slow
def test_keras():
    run_python(Path(__file__).parents[1] / "helpers" / "keras_advice.py", JAX_PLATFORMS="cpu")
