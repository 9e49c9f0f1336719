"""`explain` says how each table would be stepped, and runs nothing."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from advised import ADAM, SGD, descended
from behind import passes
from nnx_changes import import_nnx
from steps import BATCHES, HEIGHT, IDS, TABLE, WIDTH, in_calls, scanned, start, stepper

import jaxapply as ja

each = pytest.mark.parametrize
DECORATORS = each("decorate", [ja.jit, ja.sparse], ids=["jit", "sparse"])


def three_ways(plain, decayed, clipped, small, ids):
    clipped = jnp.clip(descended(clipped, ids[:2]), -1, 1)
    return descended(plain, ids), 0.9 * descended(decayed, ids), clipped, descended(small, ids % 9)


ARGUMENTS = TABLE, TABLE, TABLE, TABLE[:9], IDS
LINE = f"{__file__}:{inspect.getsourcelines(three_ways)[1] + 1}:"


def test_the_records():
    report = ja.explain(ja.jit(three_ways, donate_argnums=(1, 2)), *ARGUMENTS)
    plain, decayed, clipped = map(dataclasses.asdict, report.tables)
    on_rows = {"shape": (HEIGHT, WIDTH), "rows": 6, "on_rows": True}
    on_rows |= dict.fromkeys(("cause", "line", "remedy"))
    assert plain == on_rows | {"path": "plain", "catches_up": False, "donated": False}
    assert decayed == on_rows | {"path": "decayed", "catches_up": True, "donated": True}
    assert clipped.pop("line").startswith(LINE)
    assert clipped.pop("remedy").startswith("Do that to the batch's rows alone")
    assert clipped == {
        "path": "clipped",
        "shape": (HEIGHT, WIDTH),
        "rows": 2,
        "on_rows": False,
        "catches_up": False,
        "donated": True,
        "cause": "`max` changes all of its rows outside the optimizer",
    }


def test_the_printed_table():
    report = ja.explain(ja.jit(three_ways, donate_argnums=(1, 2)), *ARGUMENTS)
    table, notes = str(report).split("\n\n")
    assert table.splitlines() == [
        "table    shape      rows a step  runs                  donated",
        "plain    8,192 x 4  6            on rows               no",
        "decayed  8,192 x 4  6            on rows, catching up  yes",
        "clipped  8,192 x 4  2            densely               yes",
    ]
    assert notes.startswith("`clipped`\n  cause:  `max` changes all of its rows")
    assert f"\n  line:   {LINE}" in notes and "\n  remedy: Do that to" in notes
    assert repr(report) == str(report)


@DECORATORS
def test_a_step_with_no_table(decorate):
    report = ja.explain(decorate(descended), TABLE[:9], IDS % 9)
    assert report.tables == () and str(report) == "The step looks up no large array."


@each("outer", [lambda step: step, jax.jit], ids=["bare", "in jax.jit"])
def test_under_sparse_only_a_scan_catches_up_and_donation_is_unknown(outer):
    step, state = stepper(ADAM), start(ADAM)
    (alone,) = ja.explain(outer(ja.sparse(step)), state, IDS).tables
    (in_a_scan,) = ja.explain(outer(ja.sparse(scanned(step))), state, BATCHES).tables
    assert (alone.path, alone.on_rows, alone.donated) == ("state[0]['table']", False, None)
    assert (in_a_scan.on_rows, in_a_scan.catches_up, in_a_scan.rows) == (True, True, 6)


@DECORATORS
def test_structs_and_keywords_give_the_same_report(decorate):
    step = decorate(stepper(SGD))
    state, ids = jax.eval_shape(lambda: (start(SGD), IDS))
    expected = ja.explain(step, start(SGD), IDS)
    assert len(expected.tables) == 1
    assert ja.explain(step, state, ids) == ja.explain(step, state=state, batch=IDS) == expected


@DECORATORS
def test_a_method_and_a_keyword_named_step(decorate):
    class Trainer:
        @decorate
        def train(self, table, step):
            return descended(table, step)

    (table,) = ja.explain(Trainer().train, TABLE, step=IDS).tables
    assert table.path == "table" and table.on_rows


@DECORATORS
def test_a_table_that_is_closed_over_goes_by_its_type(decorate):
    (table,) = ja.explain(decorate(lambda ids: jnp.asarray(TABLE)[ids]), IDS).tables
    assert table.path == "float32[8192,4]" and table.on_rows


@DECORATORS
def test_the_rows_of_a_slice(decorate):
    step = decorate(lambda table, first: jax.lax.dynamic_slice_in_dim(table, first, 20))
    assert [x.rows for x in ja.explain(step, TABLE, np.int32(3)).tables] == [20]


def test_it_runs_nothing_and_donates_nothing_and_the_call_still_warns():
    calls, table = [], jnp.array(TABLE)

    @ja.jit(donate_argnums=0)
    def step(table, ids):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.tanh(descended(table, ids))

    assert not ja.explain(step, table, IDS).tables[0].on_rows
    jax.effects_barrier()
    assert not calls and not table.is_deleted()
    with pytest.warns(UserWarning, match="`table` steps densely"):
        step(table, IDS).block_until_ready()
    jax.effects_barrier()
    assert calls == [1] and table.is_deleted()


@DECORATORS
def test_a_strict_step_is_explained_and_not_refused(decorate):
    assert not ja.explain(decorate(three_ways, strict=True), *ARGUMENTS).tables[2].on_rows


@DECORATORS
def test_a_table_that_is_behind_stays_so(decorate):
    state = in_calls(stepper(ADAM), start(ADAM), BATCHES[:2])
    with passes(0):
        (table,) = ja.explain(decorate(scanned(stepper(ADAM))), state, BATCHES).tables
    assert table.catches_up
    with passes(1):
        np.asarray(state[0]["table"])


def test_a_ref_keeps_its_value():
    ref = ja.Ref(jnp.array(TABLE))

    def step(table, ids):
        table.assign(descended(table.value(), ids))

    (table,) = ja.explain(ja.function(ja.sparse(step)), ref, IDS).tables
    assert table.on_rows and table.shape == TABLE.shape
    np.testing.assert_array_equal(ref.numpy(), TABLE)


@DECORATORS
def test_nnx_objects_are_named_by_attribute_and_left_as_they_were(decorate):
    nnx = import_nnx()
    model = nnx.Embed(HEIGHT, WIDTH, rngs=nnx.Rngs(0))
    optimizer, before = nnx.Optimizer(model, SGD, wrt=nnx.Param), model.embedding[...]

    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(lambda model: model(ids).sum())(model))

    (table,) = ja.explain(decorate(step), model, optimizer, IDS).tables
    assert table.path.startswith("model") and "embedding" in table.path and table.on_rows
    assert optimizer.step[...] == 0
    np.testing.assert_array_equal(model.embedding[...], before)


@each("step", [descended, jax.jit(descended), None], ids=["plain", "jax.jit", "None"])
def test_what_is_not_decorated_is_refused(step):
    with pytest.raises(TypeError, match=r"explain: `step` must be a function from `ja.jit` or `ja"):
        ja.explain(step, TABLE, IDS)


@DECORATORS
def test_wrong_arguments_raise_as_in_a_call(decorate):
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'ids'"):
        ja.explain(decorate(descended), TABLE)
