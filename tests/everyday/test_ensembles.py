"""`vmap` of a whole step or scan, inside the decorator or outside it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiled import allocated, scratch
from steps import BATCHES, HEIGHT, TABLE, close, in_calls, one_by_one, scanned, strictly

import jaxapply as ja

RATES = np.float32([0.01, 0.03, 0.002])
TABLES = np.stack([TABLE, -TABLE, TABLE[::-1]])
OWN_BATCHES = np.stack([BATCHES[:8], BATCHES[8:16], BATCHES[16:24]], 1)
OPTIMIZERS = {
    "adagrad": optax.adagrad,
    "adamw": lambda rate: optax.adamw(rate, eps=1e-3, weight_decay=1.0),
    "clipped": lambda rate: optax.chain(optax.clip_by_global_norm(4.0), optax.sgd(rate, 0.9)),
    "skipping": lambda rate: optax.apply_if_finite(optax.adam(rate, eps=1e-3), 9),
    "rowwise": ja.rowwise_adagrad,
}
SOME = [pytest.param(x, marks=[pytest.mark.slow] * (x != "adamw")) for x in OPTIMIZERS]


def member_step(optimizer):
    def step(state, ids):
        table, opt_state, rate = state
        scale = jnp.where(ids[0] % 4 == 0, jnp.nan, 1) if optimizer == "skipping" else 1
        value, grads = jax.value_and_grad(lambda x: scale * jnp.sin(x[ids]).sum())(table)
        updates, opt_state = OPTIMIZERS[optimizer](rate).update(grads, opt_state, table)
        return (table + updates, opt_state, rate), value

    return step


def first_state(optimizer, tables=TABLES):
    return tables, jax.vmap(OPTIMIZERS[optimizer](0.1).init)(tables), RATES


@pytest.mark.thorough
@pytest.mark.parametrize("optimizer", SOME)
@pytest.mark.parametrize("own_ids", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_ensemble_inside_the_decorator(optimizer, own_ids):
    step = jax.vmap(member_step(optimizer), (0, 0 if own_ids else None))
    state, batches = first_state(optimizer), OWN_BATCHES if own_ids else BATCHES[:8]
    expected = jax.jit(scanned(step))(state, batches)
    close(in_calls(step, state, batches), expected[0], 1e-4)
    close(jax.jit(strictly(scanned(step)))(state, batches), expected, 1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("optimizer", SOME)
def test_an_ensemble_outside_the_decorator(optimizer):
    run, state = scanned(member_step(optimizer)), first_state(optimizer)
    actual, expected = (
        jax.jit(jax.vmap(x, (0, 1)))(state, OWN_BATCHES) for x in (strictly(run), run)
    )
    close(actual, expected, 1e-4)


def test_members_that_have_taken_different_numbers_of_steps():
    step = jax.vmap(member_step("adamw"))
    tables, (adam, *others), rates = first_state("adamw")
    state = tables, (adam._replace(count=np.int32([0, 5, 400])), *others), rates
    close(in_calls(step, state, OWN_BATCHES), one_by_one(step, state, OWN_BATCHES), 1e-4)


@pytest.mark.thorough
def test_a_sweep_of_rates_from_one_start():
    def train(rate):
        state = TABLE, OPTIMIZERS["adamw"](rate).init(TABLE), rate
        return jax.lax.scan(member_step("adamw"), state, BATCHES[:8])

    close(ja.jit(jax.vmap(train), strict=True)(RATES), jax.jit(jax.vmap(train))(RATES), 1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("optimizer", ["adagrad", "adamw"])
def test_an_ensemble_needs_no_scratch_beside_its_stamps(optimizer):
    height, step = HEIGHT * 2**11, member_step(optimizer)
    tables = jax.ShapeDtypeStruct((len(RATES), height, 4), jnp.float32)
    state = jax.eval_shape(lambda x: first_state(optimizer, x), tables)
    little, stamps = height / 2, 4 * height * len(RATES) * (optimizer == "adamw")
    assert allocated(ja.jit(jax.vmap(step), donate_argnums=0), state, OWN_BATCHES[0]) < little
    for run in jax.vmap(strictly(scanned(step)), (0, 1)), strictly(jax.vmap(scanned(step), (0, 1))):
        assert scratch(run, state, OWN_BATCHES) < little + stamps
