"""If the interpreter itself fails, the step runs as it was written, with a warning."""

import jax
import jax.numpy as jnp
import pytest
from advised import ADAM, SGD, descended
from steps import BATCHES, IDS, TABLE, close, in_calls, one_by_one, start, stepper, strictly

import jaxapply as ja
from jaxapply._sparse import interpreter, schedule

each = pytest.mark.parametrize
STAGES = dict.fromkeys(("surveyed", "inlined", "rewritten", "analysed", "planned"), schedule)
STAGES |= dict.fromkeys(("visits_in", "run_schedule", "passes_in", "findings_of"), interpreter)
FAILED = r"jaxapply failed to interpret the step \(KeyError: 'broken'\).*JAXAPPLY_SAFETY_NET=0"


@pytest.fixture
def break_stage(monkeypatch):
    """Puts the net up, as it is by default, and gives a function that makes one stage fail."""

    def fail(*args, **kwargs):
        raise KeyError("broken")

    monkeypatch.delenv("JAXAPPLY_SAFETY_NET")
    return lambda name: monkeypatch.setattr(STAGES[name], name, fail)


@pytest.mark.thorough
@each("stage", STAGES)
def test_sparse_gives_the_dense_results(stage, break_stage):
    break_stage(stage)
    step = stepper(SGD)
    with pytest.warns(UserWarning, match=f"^sparse: {FAILED}") as caught:
        actual = jax.jit(ja.sparse(step))(start(SGD), IDS)
    assert [x.filename for x in caught] == [__file__]
    close(actual, jax.jit(step)(start(SGD), IDS))


def test_jit_warns_once_and_takes_a_table_that_is_behind(break_stage):
    state = in_calls(stepper(ADAM), start(ADAM), BATCHES[:2])
    break_stage("planned")
    step = ja.jit(stepper(ADAM), donate_argnums=0)
    with pytest.warns(UserWarning, match=f"^jit: {FAILED}") as caught:
        for ids in BATCHES[2:4]:
            state, _ = step(state, ids)
    assert len(caught) == 1
    close(state, one_by_one(stepper(ADAM), start(ADAM), BATCHES[:4]), 1e-4)


def test_a_strict_step_raises_before_it_donates(break_stage):
    break_stage("run_schedule")
    table = jnp.array(TABLE)
    with pytest.raises(ValueError, match=FAILED):
        ja.jit(descended, donate_argnums=0, strict=True)(table, IDS)
    with pytest.raises(ValueError, match=FAILED):
        strictly(descended)(table, IDS)
    assert not table.is_deleted()


@each("stage", ["run_schedule", "visits_in"])
def test_explain_says_so(stage, break_stage):
    break_stage(stage)
    report = ja.explain(ja.jit(descended), TABLE, IDS)
    assert not any(x.on_rows for x in report.tables)
    assert "failed to interpret the step (KeyError: 'broken')" in " ".join(str(report).split())


def test_the_environment_lets_the_error_through(break_stage, monkeypatch):
    break_stage("run_schedule")
    monkeypatch.setenv("JAXAPPLY_SAFETY_NET", "0")
    with pytest.raises(KeyError, match="broken"):
        ja.sparse(descended)(TABLE, IDS)


@each("decorate", [ja.jit, ja.sparse], ids=["jit", "sparse"])
def test_an_error_of_the_step_itself_is_not_caught(decorate, break_stage):
    with pytest.raises(ZeroDivisionError):
        decorate(lambda table, ids: descended(table, ids) * (1 / 0))(TABLE, IDS)
