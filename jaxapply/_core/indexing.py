"""Reads and writes rows of a table, on one device or sharded over many."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

Index: TypeAlias = tuple[Array, ...]
"""One int32 vector for each leading axis of a table. A negative entry addresses nothing."""


def narrow(ids: Array, height: int) -> Array:
    """Ids of any integer type as int32, with -1 for those outside `[0, height)`."""
    if ids.dtype.itemsize < 4:
        ids = ids.astype(jnp.int32)
    return jnp.where((ids >= 0) & (ids < height), ids.astype(jnp.int32), -1)


def apart(ids: Array, kept: Array) -> Array:
    """The `kept` ids, and a different negative one in place of each of the others.

    XLA may then be told that no id repeats, without which a GPU may write one row at a time.
    """
    return jnp.where(kept, ids, ~jnp.arange(ids.size, dtype=ids.dtype))


def replicate(x: Array, table: Array) -> Array:
    """Puts a batch-sized `x` whole on each device of `table`, so that the table never moves."""
    return _constrain(x, table, PartitionSpec(), PartitionSpec())


def by_columns(rows: Array, table: Array) -> Array:
    """Like `replicate` for a batch of rows, but each row stays split as those of `table` are."""
    free = [PartitionSpec.UNCONSTRAINED] * (rows.ndim - 1)
    return _constrain(rows, table, columns(table), PartitionSpec(None, *free))


def columns(table: Array) -> PartitionSpec:
    return PartitionSpec(None, *tuple(jax.typeof(table).sharding.spec)[1:])


def _constrain(x: Array, table: Array, explicit: PartitionSpec, automatic: PartitionSpec) -> Array:
    for mesh in jax.typeof(table).sharding.mesh, jax.typeof(x).sharding.mesh:
        if mesh.explicit_axes:
            return jax.sharding.reshard(x, NamedSharding(mesh, explicit))
        if mesh.auto_axes:
            return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, automatic))
    return x


def _out_sharding(table: Array, spec: PartitionSpec | None = None) -> NamedSharding | None:
    sharding = jax.typeof(table).sharding
    if not sharding.mesh.explicit_axes:
        return None
    return sharding if spec is None else sharding.update(spec=spec)


def shard_like(x: Array, model: Array) -> Array:
    """`x` split as `model` is, on a mesh with explicit axes. With automatic ones, XLA decides."""
    sharding = _out_sharding(model)
    return x if sharding is None else jax.sharding.reshard(x, sharding)


def vary_like(x: Array, *models: Array) -> Array:
    """`x`, typed under `shard_map` as differing between devices wherever one of `models` does."""
    own, *others = (jax.typeof(y).manual_axis_type.varying for y in (x, *models))
    return jax.lax.pcast(x, tuple(frozenset().union(*others) - own), to="varying")


def take(table: Array, index: Index) -> Array:
    """The rows at `index`, replicated. An entry that addresses nothing reads some row."""
    return replicate(read(table, index, PartitionSpec(), mode="clip"), table)


def put(table: Array, index: Index, rows: Array, how: str, **options: Any) -> Array:
    """The table with `rows` written at `index` by `how`, a method of `Array.at`."""
    return written(table, index, replicate(rows, table), how, **options)


def read(table: Array, index: Index, spec: PartitionSpec, **options: Any) -> Array:
    sharding = _out_sharding(table, spec)
    return table.at[index].get(wrap_negative_indices=False, out_sharding=sharding, **options)


def written(table: Array, index: Index, rows: Array, how: str, **options: Any) -> Array:
    def write(table: Array, index: Index, rows: Array) -> Array:
        method = getattr(table.at[index], how)
        return method(rows, mode="drop", wrap_negative_indices=False, **options)

    def in_halves(table: Array, index: Index, rows: Array) -> Array:
        real = write(table.real, index, rows.real)
        return jax.lax.complex(real, write(table.imag, index, rows.imag))

    chosen: Callable[..., Array] = write
    if table.dtype == jnp.complex128 and how == "set":  # A GPU would write one row at a time.
        chosen = partial(jax.lax.platform_dependent, cpu=write, default=in_halves)
    if sharding := _out_sharding(table):
        return jax.sharding.auto_axes(chosen, out_sharding=sharding)(table, index, rows)
    return chosen(table, index, rows)
