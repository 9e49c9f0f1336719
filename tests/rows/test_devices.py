"""What each device sends and holds in a row step, read from the compiled program."""

import math
import re
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxapply as ja

each = pytest.mark.parametrize
pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
HEIGHT, WIDTH, BATCH = 2**14, 64, 128
LAYER = np.float32(np.random.RandomState(1).normal(size=(WIDTH, WIDTH)) / 8)
COLUMNS, ROWS = P(None, "x"), P("x")


def step(tx, state, ids):
    def loss(table, ids):
        mesh = jax.typeof(ids).sharding.mesh
        rows = table.at[ids].get(out_sharding=P("x") if mesh.explicit_axes else None)
        if mesh.auto_axes:
            rows = jax.lax.with_sharding_constraint(rows, P("x"))
        return jnp.sin(rows @ LAYER).sum() / 100

    params, opt_state = state
    rows = ja.select_rows(params, ids, opt_state)
    return ja.update_rows(tx, jax.grad(loss)(rows.params, rows.ids), opt_state, params, rows)


def run(tx, kind, devices, spec):
    """Checks three steps against one device's, and returns a device's traffic and scratch."""
    mesh = jax.make_mesh((devices,), ("x",), (AxisType[kind],), devices=jax.devices()[:devices])
    random = np.random.RandomState(0)
    table = np.float32(random.normal(size=(HEIGHT, WIDTH)))
    batches = np.int32(random.zipf(1.2, (3, devices * BATCH)) * 977 % (HEIGHT + 1) - 1)

    def place(x):
        own = spec if x.shape == table.shape else P(spec[0]) if x.shape[:1] == (HEIGHT,) else P()
        return jax.device_put(np.array(x), NamedSharding(mesh, own))

    expected = table, tx.init(table)
    actual, jitted = jax.tree.map(place, expected), jax.jit(partial(step, tx), donate_argnums=0)
    with jax.set_mesh(mesh):
        compiled = jitted.lower(actual, jax.device_put(batches[0], P("x"))).compile()
    for ids in batches:
        actual = jax.block_until_ready(
            compiled(actual, jax.device_put(ids, NamedSharding(mesh, P("x"))))
        )
    for ids in batches:
        expected = jitted(jax.tree.map(jnp.copy, expected), ids)
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-4, atol=1e-5)
    assert actual[0].sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
    return traffic(compiled.as_text()), compiled.memory_analysis().temp_size_in_bytes


def traffic(program):
    """The numbers that the collectives leave on one device, in batches of rows of that device."""
    results = re.findall(r"= (.*?) (?:all-[a-z-]+|reduce-scatter|collective-permute)\(", program)
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(results))
    return sum(math.prod(map(int, filter(None, x.split(",")))) for x in shapes) / (BATCH * WIDTH)


@each("kind", ["Auto", "Explicit"])
def test_split_by_columns_more_devices_cost_each_of_them_no_more(kind):
    few, many = (run(optax.adam(0.1), kind, devices, COLUMNS) for devices in (2, 8))
    assert many[0] <= 1.5 * few[0] and many[1] <= 1.5 * few[1]


@each(
    "tx",
    [optax.adam(0.1), ja.ftrl(0.1), ja.rowwise_adagrad(0.1), ja.catch_up(ja.adam(0.1), 0.1)],
    ids=["adam", "ftrl", "rowwise_adagrad", "catch_up"],
)
def test_split_by_rows_slots_never_cross_devices(tx):
    with_slots, without = (run(x, "Explicit", 4, ROWS)[0] for x in (tx, optax.sgd(0.1)))
    assert with_slots == without < 2.1 * 4  # The batch's weights, and their gradient.


@pytest.mark.filterwarnings("ignore:update_rows.*reduces weights")
@each("spec", [ROWS, COLUMNS])
def test_a_norm_over_slots_sees_every_device(spec):
    run(optax.chain(ja.rmsprop(1.0), optax.clip_by_global_norm(0.1)), "Explicit", 4, spec)
