"""Tables that take the same steps share a history, and each is still read and stepped alone."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from behind import ADAMW, fresh, on_rows, passes, train
from compiled import jit_as_on_a_gpu
from steps import BATCHES, HEIGHT, TABLE, close, scanned, stepper, strictly

from jaxapply._sparse import profit

PARAMS = {"items": TABLE, "users": np.tile(TABLE[::-1], (2, 1))[: HEIGHT + 77]}


def loss(params, ids):
    rows = [table[(ids * (2 * k + 1)) % HEIGHT] for k, table in enumerate(params.values())]
    return jnp.square(sum(rows).sum(1) - ids % 3).mean()


@cache
def steps(tx=ADAMW):
    """The step on rows, and the dense one."""
    return on_rows(stepper(tx, loss)), jax.jit(stepper(tx, loss))


def histories(state):
    return len({id(x.backlog.ledger.vectors) for x in state[0].values()})


@pytest.mark.thorough
def test_one_history_serves_both_tables_through_a_sweep():
    batches = np.resize(BATCHES, (1030, BATCHES.shape[1]))
    tx = optax.sgd(1e-3, momentum=0.9)
    with passes(0):
        actual, expected = (train(step, fresh(tx, PARAMS), batches) for step in steps(tx))
    assert histories(actual) == 1 and actual[0]["items"].backlog.ledger.age < 10
    close(actual, expected, 1e-4)


@pytest.mark.thorough
def test_a_table_that_was_read_joins_the_history_again():
    def run(step):
        params, opt_state = train(step, fresh(ADAMW, PARAMS))
        params["items"] = params["items"].at[:9].set(0)
        return train(step, (params, opt_state), BATCHES[12:20])

    with passes(1):
        actual, expected = map(run, steps())
    assert histories(actual) == 1
    close(actual, expected, 1e-4)


def test_tables_from_different_runs_go_on_with_no_pass():
    def run(step):
        short, long = (train(step, fresh(ADAMW, PARAMS), BATCHES[:n]) for n in (3, 9))
        mixed = jax.tree.map_with_path(
            lambda path, x, y: x if "users" in str(path) else y, short, long
        )
        # The tables that were left out are behind by the same histories as those that go on.
        return train(step, mixed, BATCHES[12:20]), short[0]["items"], long[0]["users"]

    with passes(0):
        actual, expected = map(run, steps())
    assert histories(actual[0]) == 2
    close(actual, expected, 1e-4)


def at_two_rates(second):
    rates = {"items": lambda count: 0.1 / (1 + count), "users": second}
    parts = {name: optax.sgd(rate, momentum=0.9) for name, rate in rates.items()}
    return optax.partition(parts, {name: name for name in PARAMS})


@pytest.mark.thorough
@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(0.05, eps=1e-3, weight_decay=0.1, mask={"items": True, "users": False}),
        at_two_rates(lambda count: 0.1 / (2 + count)),
    ],
    ids=["decay for one", "two schedules"],
)
def test_tables_that_take_other_steps_have_their_own_histories(tx):
    actual, expected = (train(step, fresh(tx, PARAMS)) for step in steps(tx))
    assert histories(actual) == 2
    close(actual, expected, 1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize(("slower", "count"), [(1.0, 1), (2.0, 2)])
def test_a_rate_that_is_computed_for_each_table(slower, count):
    def step(state, ids):
        (params, count), new = state, {}
        for name, grad in jax.grad(loss)(params, ids).items():
            rate = 0.1 / ((slower if name == "users" else 1.0) + count)
            new[name] = (1 - rate) * params[name] - rate * grad
        return (new, count + 1), None

    actual, expected = (
        train(jitted, (jax.tree.map(jnp.array, PARAMS), jnp.float32(1)))
        for jitted in (on_rows(step), jax.jit(step))
    )
    assert histories(actual) == count
    close(actual, expected, 1e-4)


def test_a_scan_of_steps():
    run, state = scanned(stepper(ADAMW, loss)), fresh(ADAMW, PARAMS)
    close(jax.jit(strictly(run))(state, BATCHES), jax.jit(run)(state, BATCHES), 1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("tx", [ADAMW, optax.adagrad(0.1)], ids=["AdamW", "Adagrad"])
def test_the_plan_for_an_accelerator_gives_the_same_numbers(tx, monkeypatch):
    """Its one sort for all the tables, and its few rounds in a sweep, run here as plain JAX."""
    monkeypatch.setattr("jaxapply._jit.placement.platform_of", lambda _: "gpu")
    monkeypatch.setattr(profit, "SMALLEST_ON_AN_ACCELERATOR", 0)
    with jit_as_on_a_gpu() as programs:
        actual = train(on_rows(stepper(tx, loss)), fresh(tx, PARAMS))
    assert [x.count('"stablehlo.sort"') for x in programs] == [1]
    close(actual, train(steps(tx)[1], fresh(tx, PARAMS)), 1e-4)
