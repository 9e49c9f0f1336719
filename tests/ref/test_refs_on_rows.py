"""Steps on `Ref`s under `function(sparse(step))`, against Optax's dense steps on arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiled import as_for_users
from jax import lax
from numpy.testing import assert_allclose

import jaxapply as ja

each = pytest.mark.parametrize
TABLE = np.float32(np.random.RandomState(0).randn(50_000, 8))
IDS = jnp.array([[3, 1, 3, -1], [7, 3, 0, 9]])
LOOPS = {
    "unrolled": lambda f, ids: [f(x) for x in ids],
    "jit": lambda f, ids: [jax.jit(f)(x) for x in ids],
    "scan": lambda f, ids: lax.scan(lambda _, x: (None, f(x)), None, ids)[1],
    "while": lambda f, ids: lax.while_loop(
        lambda i: i < len(ids), lambda i: (f(ids[i]), i + 1)[1], 0
    ),
    "cond": lambda f, ids: [lax.cond(x[0] > 0, f, lambda x: 0.0, x) for x in ids],
}


def gradient(table, ids):
    return jax.value_and_grad(lambda x: (x[ids] ** 2).sum())(table)


def dense(tx, calls):
    table, state = jnp.asarray(TABLE), tx.init(TABLE)
    for ids in [*IDS] * calls:
        updates, state = tx.update(gradient(table, ids)[1], state, table)
        table = table + updates
    return table


def check(step, table, tx, loop):
    compiled = ja.function(ja.sparse(lambda ids: LOOPS[loop](step, ids), strict=True))
    compiled(IDS), compiled(IDS)
    assert_allclose(table, dense(tx, 2), atol=1e-5)
    assert as_for_users(compiled, IDS).memory_analysis().temp_size_in_bytes < TABLE.nbytes / 2


@pytest.mark.thorough
@each("loop", LOOPS)
def test_a_raw_op_runs_on_rows(loop):
    var, accum, steps = ja.Ref(TABLE), ja.Ref(0 * TABLE + 0.1), ja.Ref(0)

    def step(ids):
        loss, grad = gradient(var.value(), ids)
        ja.raw_ops.ResourceApplyAdagrad(var=var, accum=accum, lr=0.1, grad=grad)
        return loss * steps.assign_add(1)

    check(step, var, optax.adagrad(0.1, 0.1, 0.0), loop)
    assert steps == 4


def adamw_on_refs(tx):
    table = ja.Ref(TABLE)
    leaves, structure = jax.tree.flatten(tx.init(table.value()))
    refs = [*map(ja.Ref, leaves)]

    def step(ids):
        old, state = table.value(), structure.unflatten(x.value() for x in refs)
        updates, state = tx.update(gradient(old, ids)[1], state, old)
        table.assign(optax.apply_updates(old, updates))
        for ref, x in zip(refs, jax.tree.leaves(state), strict=True):
            ref.assign(x)

    return step, table


@pytest.mark.thorough
def test_a_scan_of_adamw_runs_on_rows():
    step, table = adamw_on_refs(tx := optax.adamw(0.1))
    check(step, table, tx, "scan")


def test_one_step_of_adamw_is_right_and_dense():
    step, table = adamw_on_refs(tx := optax.adamw(0.1))
    compiled = ja.function(ja.sparse(step))
    with pytest.warns(UserWarning, match="sparse: .* steps densely"):
        for ids in [*IDS] * 2:
            compiled(ids)
    assert_allclose(table, dense(tx, 2), atol=1e-5)


def test_a_use_without_a_rule_stays_right():
    table, steps = ja.Ref(TABLE), ja.Ref(0)

    def step(ids):
        table.assign_sub(0.1 * gradient(table.value(), ids)[1])
        lax.while_loop(lambda _: steps.assign_add(1) % 3 > 0, lambda _: None, None)

    compiled = ja.function(ja.sparse(step))
    compiled(IDS[0]), compiled(IDS[1])
    assert_allclose(table, dense(optax.sgd(0.1), 1), atol=1e-6)
    assert steps == 6


def test_no_gradient_passes_through_an_update():
    total, scale = ja.Ref(0.0), ja.Ref(3.0)
    loss = ja.sparse(lambda x: scale * x * x + total.assign_add(x))
    assert (ja.function(jax.grad(loss))(2.0), total) == (12, 2)
