"""Steps in a Python loop, and tasks that take turns."""

import jax
import jax.numpy as jnp
import optax
import pytest
from behind import ADAMW, fresh, on_rows, passes
from compiled import allocated
from steps import BATCHES, TABLE, close, in_calls, one_by_one, start, stepper, strictly, taller

import jaxapply as ja
from jaxapply._jaxpr import nested

OPTIMIZERS = {"adagrad": optax.adagrad(0.1), "adamw": ADAMW}
optimizers = pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)


def unrolled(step):
    def steps(state, batches):
        values = []
        for ids in batches:
            state, value = step(state, ids)
            values.append(value)
        return state, values

    return steps


@pytest.mark.thorough
@optimizers
def test_steps_in_a_python_loop(tx):
    steps, batches = unrolled(stepper(tx)), BATCHES[:9].reshape(3, 3, -1)
    close(in_calls(steps, start(tx), batches), one_by_one(steps, start(tx), batches), 1e-4)
    close(*(jax.jit(x)(start(tx), batches[0]) for x in (strictly(steps), steps)), 1e-4)
    jitted = ja.jit(steps, donate_argnums=0)
    assert allocated(jitted, taller(start(tx), 2**24), batches[0]) < 2**21


def equations(function, *arguments):
    return len(list(nested(jax.make_jaxpr(strictly(function))(*arguments).jaxpr.eqns)))


@pytest.mark.thorough
@optimizers
def test_the_program_grows_in_proportion_to_its_steps(tx):
    few, many = (equations(unrolled(stepper(tx)), start(tx), BATCHES[:n]) for n in (2, 10))
    assert many <= 5.5 * few


def two_tasks(tx):
    def step_of(task):
        return stepper(tx, lambda tables, ids: jnp.sin(tables[task][ids]).sum())

    return [step_of(0), step_of(1)], fresh(tx, [TABLE, TABLE[::-1]])


@pytest.mark.thorough
@optimizers
def test_tasks_take_turns_without_a_pass(tx):
    def train(jit):
        steps, state = two_tasks(tx)
        steps = [jit(x, donate_argnums=0) for x in steps]
        for ids in BATCHES[:12]:
            state, _ = steps[ids[0] % 2](state, ids)
        return state

    with passes(0):
        actual = train(on_rows)
    close(actual, train(jax.jit), 1e-4)


@pytest.mark.thorough
def test_a_dense_layer_that_one_task_leaves_out_gives_no_warning():
    def losses(params, ids):
        return params["table"][ids].sum(), jnp.square(params["layer"].T @ params["layer"]).mean()

    def train(jit):
        steps = [
            jit(stepper(ADAMW, lambda *x, i=i: losses(*x)[i]), donate_argnums=0) for i in (0, 1)
        ]
        state = fresh(params={"table": TABLE, "layer": TABLE.reshape(-1, 8) / 99})
        for i, ids in enumerate(BATCHES[:24]):
            state, _ = steps[i % 2](state, ids)
        return state

    close(train(on_rows), train(jax.jit), 1e-3)
