"""A bag's looked-up rows and their gradient are never stored, however small its table is."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiled import PLAIN, scratch

import jaxapply as ja

RANDOM = np.random.RandomState(0)
IDS = np.int32(RANDOM.randint(-3, 10, (2, 200, 20)))
BAGS = {
    "product": lambda table, ids: (table[ids] * (ids >= 0)[..., None]).sum(1),
    "mean": lambda table, ids: jnp.where(ids[..., None] < 0, 0, jnp.take(table, ids, 0)).mean(1),
}


@pytest.mark.thorough
@pytest.mark.parametrize("height", [10, 500])
@pytest.mark.parametrize("name, tx", [("product", optax.adagrad(0.1)), ("mean", optax.adamw(0.1))])
def test_a_scan_of_bags(name, tx, height):
    def step(state, ids):
        table, slots = state
        loss, grad = jax.value_and_grad(lambda x: jnp.square(BAGS[name](x, ids) - 1).mean())(table)
        updates, slots = tx.update(grad, slots, table)
        return (table + updates, slots), loss

    def train(state, batches):
        return jax.lax.scan(step, state, batches)

    table = np.float32(RANDOM.normal(size=(height, 64)))
    arguments, on_rows = ((table, tx.init(table)), IDS), ja.sparse(train, strict=True)
    expected = jax.jit(train)(*arguments)
    chex.assert_trees_all_close(jax.jit(on_rows)(*arguments), expected, rtol=1e-4, atol=1e-5)
    assert PLAIN or scratch(on_rows, *arguments) < IDS[0].size * table[0].nbytes / 2


def total(table, ids):
    return jnp.sin(BAGS["product"](table, ids)).sum()


def test_gradients_of_bags_added_up_by_a_scan():
    def step(table, batches):
        def add(grads, ids):
            return grads + jax.grad(total)(table, ids), None

        return table - 1e-3 * jax.lax.scan(add, jnp.zeros_like(table), batches)[0]

    table = np.float32(RANDOM.normal(size=(10, 64)))
    results = (jax.jit(x)(table, IDS) for x in (ja.sparse(step), step))
    chex.assert_trees_all_close(*results, rtol=1e-4, atol=1e-5)


def test_a_small_table_of_bags_steps_densely_without_a_word():
    def step(table, ids):
        return 0.9 * table - jax.grad(total)(table, ids)

    assert jax.eval_shape(ja.sparse(step, strict=True), np.ones((10, 64)), IDS[0]).shape == (10, 64)
