"""Rows that were read from a table outlive a write to it, and no path copies the table for that."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import HEIGHT, LITTLE, cpu_only, scratch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxapply._core.rows import put_distinct, take_or_zero
from jaxapply._native import fuse

pytestmark = cpu_only
each = pytest.mark.parametrize


def step(table, looked_up, ids):
    looked = take_or_zero(table, looked_up)

    def update(table):
        return put_distinct([table], ids, [take_or_zero(table, ids) + 1], [looked])[0]

    return fuse(update, table), looked * 2, looked.sum()


def check(function, count, sharding=None):
    table = jax.device_put(jnp.arange(HEIGHT * 2.0).reshape(HEIGHT, 2), sharding)
    looked_up, ids = np.arange(count, dtype=np.int32) + 3, np.int32([4, -1, 3, -1, -7])
    assert scratch(function, table, looked_up, ids) < LITTLE
    new, twice, total = jax.jit(function)(table, looked_up, ids)
    old = np.asarray(table)
    np.testing.assert_array_equal(twice, 2 * old[looked_up])
    assert total == old[looked_up].sum()
    assert np.argwhere(np.asarray(new) != old).tolist() == [[3, 0], [3, 1], [4, 0], [4, 1]]


@pytest.mark.thorough
@each("count", [1, 8])
@each("native", ["0", "1"])
def test_one_device(monkeypatch, native, count):
    monkeypatch.setenv("JAXAPPLY_NATIVE", native)
    jax.clear_caches()
    check(step, count)
    jax.clear_caches()


@pytest.mark.thorough
@each("spec", [P(), P("x"), P(None, "x")], ids=["whole", "by rows", "by columns"])
@each("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_two_devices(kind, spec):
    check(step, 8, NamedSharding(jax.make_mesh((2,), ("x",), (kind,)), spec))


def test_each_device_reads_its_own_rows_of_a_shared_table():
    def on_each(*arguments):
        table, twice, total = step(*arguments)
        return table, twice, jax.lax.psum(total, "x")

    mesh, specs = jax.make_mesh((2,), ("x",), (AxisType.Auto,)), (P(), P("x"), P())
    mapped = jax.shard_map(on_each, mesh=mesh, in_specs=specs, out_specs=specs)
    check(mapped, 8, NamedSharding(mesh, P()))


def test_each_device_steps_its_own_table():
    def on_each(*arguments):
        table, twice, total = step(*arguments)
        return table, twice, total[None]

    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    mapped = jax.shard_map(on_each, mesh=mesh, in_specs=(P("x"), P(), P()), out_specs=P("x"))
    table, ids = jax.device_put(jnp.zeros(HEIGHT), NamedSharding(mesh, P("x"))), np.int32([4, -1])
    assert scratch(mapped, table, ids, ids) < LITTLE
    assert np.flatnonzero(np.asarray(mapped(table, ids, ids)[0])).tolist() == [4, HEIGHT // 2 + 4]
