"""What each device sends and holds in a row step, read from the compiled program."""

import math
import re
from functools import cache, partial, reduce

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiled import as_for_users
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxapply as ja

each = pytest.mark.parametrize
pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
HEIGHT, WIDTH, BATCH = 2**12, 64, 128
LAYER = np.float32(np.random.RandomState(1).normal(size=(WIDTH, WIDTH)) / 8)
COLUMNS, ROWS = P(None, "x"), P("x")
ADAM, CLIPPED = optax.adam(0.1), optax.chain(ja.rmsprop(1.0), optax.clip_by_global_norm(0.1))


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


@cache
def on_one_device(tx, devices):
    """A start, three batches for that many devices, and the state after them."""
    random = np.random.RandomState(0)
    table = np.float32(random.normal(size=(HEIGHT, WIDTH)))
    batches = np.int32(random.zipf(1.2, (3, devices * BATCH)) * 977 % (HEIGHT + 1) - 1)
    start = table, jax.device_get(jax.jit(tx.init)(table))
    return start, batches, reduce(jax.jit(partial(step, tx)), batches, start)


def run(tx, kind, devices, spec):
    """Checks three steps against one device's, and returns a device's traffic and scratch."""
    mesh = jax.make_mesh((devices,), ("x",), (AxisType[kind],), devices=jax.devices()[:devices])
    start, batches, expected = on_one_device(tx, devices)

    def place(x):
        own = P() if x.shape[:1] != (HEIGHT,) else spec if x.shape[1:] == (WIDTH,) else P(spec[0])
        return jax.device_put(np.array(x), NamedSharding(mesh, own))

    actual, jitted = jax.tree.map(place, start), jax.jit(partial(step, tx), donate_argnums=0)
    with jax.set_mesh(mesh):
        compiled = as_for_users(jitted, actual, jax.device_put(batches[0], P("x")))
    for ids in batches:
        actual = jax.block_until_ready(
            compiled(actual, jax.device_put(ids, NamedSharding(mesh, P("x"))))
        )
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-4, atol=1e-5)
    assert actual[0].sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
    return traffic(compiled.as_text()), compiled.memory_analysis().temp_size_in_bytes


def traffic(program):
    """The numbers that the collectives leave on one device, in batches of rows of that device."""
    results = re.findall(r"= (.*?) (?:all-[a-z-]+|reduce-scatter|collective-permute)\(", program)
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(results))
    return sum(math.prod(map(int, filter(None, x.split(",")))) for x in shapes) / (BATCH * WIDTH)


@pytest.mark.slow
@each("kind", ["Auto", "Explicit"])
def test_split_by_columns_more_devices_cost_each_of_them_no_more(kind):
    few, many = (run(ADAM, kind, devices, COLUMNS) for devices in (2, 8))
    assert many[0] <= 1.5 * few[0] and many[1] <= 1.5 * few[1]


@cache
def traffic_without_slots():
    return run(optax.sgd(0.1), "Explicit", 4, ROWS)[0]


@pytest.mark.slow
@each(
    "tx",
    [optax.adam(0.1), ja.ftrl(0.1), ja.rowwise_adagrad(0.1), ja.catch_up(ja.adam(0.1), 0.1)],
    ids=["adam", "ftrl", "rowwise_adagrad", "catch_up"],
)
def test_split_by_rows_slots_never_cross_devices(tx):
    with_slots, without = run(tx, "Explicit", 4, ROWS)[0], traffic_without_slots()
    assert with_slots == without < 2.1 * 4  # The batch's weights, and their gradient.


@pytest.mark.filterwarnings("ignore:update_rows.*reduces weights")
@each("spec", [ROWS, COLUMNS])
def test_a_norm_over_slots_sees_every_device(spec):
    run(CLIPPED, "Explicit", 4, spec)


def on_a_grid(function, arguments, specs):
    """`function` gives one device's result on explicit axes. A spec of None leaves NumPy alone."""
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2, devices=jax.devices()[:4])
    expected = jax.jit(function)(*arguments)
    with jax.set_mesh(mesh):
        placed = (
            x if y is None else jax.device_put(x, y) for x, y in zip(arguments, specs, strict=True)
        )
        actual = jax.jit(function)(*placed)
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-5, atol=1e-6)


SMALL, IDS = LAYER[:16, :4], np.array([1, 3, 3, 12])


def in_batch_step(tx, table, opt_state):
    rows = ja.select_rows(table, IDS, opt_state)
    grads = jax.grad(lambda x: jnp.sin(x[rows.ids] @ x[rows.ids].T).sum())(rows.params)
    return ja.update_rows(tx, grads, opt_state, table, rows)


def test_ids_that_are_on_no_mesh_get_whole_rows():
    tx = ja.catch_up(ja.rowwise_adagrad(0.1), 0.1)
    on_a_grid(lambda table: in_batch_step(tx, table, tx.init(table)), [SMALL], [P("x", "y")])


@each("specs", [(P(None, "y"), P(None, "x")), (P("x", "y"), P("x"))], ids=str)
def test_slots_may_be_split_unlike_their_table(specs):
    on_a_grid(partial(in_batch_step, optax.trace(0.9)), [SMALL, optax.TraceState(SMALL)], specs)


@pytest.mark.filterwarnings("ignore:update_rows")
@each(
    "tx",
    [optax.clip_by_block_rms(0.01), optax.stateless(lambda x, _: x * LAYER[:5, :1])],
    ids=["a mean", "holds a factor for each selected row"],
)
def test_an_optimizer_that_sees_the_small_tables_height_sees_one_devices(tx):
    on_a_grid(lambda table: in_batch_step(tx, table, tx.init(table)), [SMALL], [ROWS])


def test_a_new_slot_need_not_be_split():
    tx = optax.GradientTransformation(jnp.zeros_like, lambda x, *_: (x, jnp.ones(x.shape)))
    on_a_grid(lambda table: in_batch_step(tx, table, tx.init(table)), [SMALL], [ROWS])
