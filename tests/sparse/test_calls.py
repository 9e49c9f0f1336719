"""A decorated step can be called in any way that the plain one can."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiled import jit_as_on_a_gpu, lowered
from steps import (
    BATCHES,
    HEIGHT,
    IDS,
    PARAMS,
    TABLE,
    assert_little_scratch,
    close,
    in_calls,
    scanned,
    start,
    stepper,
    strictly,
)

import jaxapply as ja

each = pytest.mark.parametrize
TX = ja.adagrad(0.1)
STEP = stepper(TX)


def descend(table, ids, rate=0.1):
    return table - rate * jax.grad(lambda x: jnp.sin(x[ids]).sum())(table)


@pytest.mark.thorough
def test_eagerly():
    close(strictly(STEP)(start(TX), IDS), STEP(start(TX), IDS))


@pytest.mark.thorough
def test_with_jit_disabled_and_nans_debugged():
    with jax.disable_jit(), jax.debug_nans():
        close(strictly(STEP)(start(TX), IDS), STEP(start(TX), IDS))


def test_what_is_not_an_array_passes_through():
    @strictly
    def step(table, *, ids, mode, function, count):
        assert mode == "train" and type(count) is int
        return {"table": function(table, ids), "rest": (mode, function, count, None)}

    result = step(TABLE, ids=IDS, mode="train", function=descend, count=3)
    assert result["rest"] == ("train", descend, 3, None)
    close(result["table"], descend(TABLE, IDS))


@pytest.mark.thorough
def test_tables_and_ids_may_be_closed_over():
    step = jax.jit(lambda table, ids: strictly(lambda: descend(table, ids))())
    with jax.check_tracer_leaks():
        close(step(TABLE, IDS), descend(TABLE, IDS))
    assert_little_scratch(lambda table: strictly(partial(descend, table, IDS))(), TABLE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class Trainer:
    table: jax.Array
    log: list
    extra: dict

    @strictly
    def step(self, ids):
        self.table = descend(self.table, ids)
        self.log.append(self.table[0].sum())
        self.extra["last"] = self.extra.pop("next")


def test_changes_made_in_place_reach_the_caller():
    log, extra = [], {"next": jnp.ones(()), "kept": (kept := jnp.ones(2))}
    trainer = Trainer(jnp.asarray(TABLE), log, extra)
    trainer.step(IDS)
    close(trainer.table, descend(TABLE, IDS))
    assert log == [trainer.table[0].sum()] and extra.keys() == {"last", "kept"}
    assert extra["kept"] is kept


def test_a_container_that_is_given_twice_is_one_container():
    @strictly
    def step(first, others):
        for box in first, *others:
            box["table"] = descend(box["table"], IDS)
            box["log"].append(box["table"][7])
        del first["log"][0], first["spare"]

    actual, expected = ({"table": jnp.asarray(TABLE), "log": [IDS], "spare": 0} for _ in range(2))
    step(actual, (actual,))
    step.__wrapped__(expected, (expected,))
    close(actual, expected)


def test_a_report_takes_such_a_container_for_two_as_jit_would():
    def step(online, target):
        return descend(online["table"], IDS), descend(target["table"], IDS)

    report = ja.explain(jax.jit(strictly(step)), PARAMS, PARAMS)
    assert [x.path for x in report.tables] == ["online['table']", "target['table']"]


def test_mutable_arrays_and_callbacks():
    def step(ref, ids):
        ref[...] = descend(ref[...], ids)
        jax.debug.callback(seen.append, ids[0])

    ref, seen = jax.new_ref(jnp.asarray(TABLE)), []
    jax.jit(strictly(step))(ref, IDS)
    close(ref[...], descend(TABLE, IDS))
    assert seen == [7]


def test_nested_it_is_the_outer_one_that_decides():
    tx = optax.adam(0.01)
    inner = jax.jit(strictly(stepper(tx)))
    actual = jax.jit(strictly(scanned(inner)))(start(tx), BATCHES)
    close(actual, scanned(stepper(tx))(start(tx), BATCHES), 1e-4)


def test_under_vmap():
    batched = (jax.vmap(x, (None, 0)) for x in (strictly(STEP), STEP))
    close(*(jax.jit(x)(start(TX), BATCHES[:2]) for x in batched))


@pytest.mark.thorough
@each("make", [ja.adagrad, ja.adam], ids=["adagrad", "adam"])
def test_derivatives_are_the_dense_steps(make):
    def train(rate, table):
        step = stepper(make(rate))
        return scanned(step)(start(make(rate), PARAMS | {"table": table}), BATCHES[:3])[0][0]

    def derivative(train):
        return jax.jit(jax.grad(lambda *x: jnp.sin(train(*x)["table"]).sum(), (0, 1)))(0.1, TABLE)

    actual = derivative(jax.jit(strictly(train)))
    assert np.isfinite(actual[0]) and actual[0] != 0
    close(actual, derivative(train), 1e-4)


def test_a_step_is_traced_once():
    traces = []
    step = jax.jit(strictly(lambda table, ids: traces.append(1) or descend(table, ids)))
    step(step(TABLE, IDS), IDS + 1)
    assert len(traces) == 1


def test_an_accelerator_writes_each_row_once():
    assert_unique_writes(lowered(strictly(STEP), start(TX), IDS))


@pytest.mark.thorough
def test_an_accelerator_writes_each_row_once_under_jit():
    tx = optax.adamw(0.1)
    with jit_as_on_a_gpu() as texts:
        in_calls(stepper(tx), start(tx), [IDS])
    assert_unique_writes(*texts)


def assert_unique_writes(text):
    scatters = [x.partition("}) : ") for x in text.split('"stablehlo.scatter"')[1:]]
    tall = [options for options, _, types in scatters if types.startswith(f"(tensor<{HEIGHT}x")]
    assert tall and all("unique_indices = true" in x for x in tall)
