"""The four moves of a step on rows. Under `fuse`, native loops do them with one visit to a row.

Ids are a vector of int32, in which -1 is padding.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from .. import _native
from .indexing import by_columns, columns, read, vary_like, written
from .numerics import along_rows, wide


@partial(jax.jit, static_argnums=2)
def take_or_zero(table: Array, ids: Array, depth: int = 1) -> Array:
    """The rows at `ids`, which count through the first `depth` axes, and zeros for padding."""

    def plain(table: Array, ids: Array) -> Array:
        if ids.shape == (1,):  # XLA would read a lone row anew for each use, even after a write.
            return plain(table, jnp.pad(ids, (0, 1), constant_values=-1))[:1]
        flat = jax.lax.collapse(table, 0, depth)
        return by_columns(read(flat, (ids,), columns(flat), mode="fill", fill_value=0), flat)

    return _native.take(plain, table, ids)


def zeroed(ids: Array, rows: Array) -> Array:
    """`rows`, with zeros for padding."""
    return jnp.where(along_rows(ids >= 0, rows), rows, jnp.zeros((), rows.dtype))


@jax.jit
def zero_padding(table: Array, ids: Array, rows: Array) -> Array:
    """The same as a move, for `rows` that were computed from those of `table` at `ids`."""
    return _native.mask(zeroed, table, ids, rows)


@partial(jax.jit, static_argnums=2)
def sums(values: Array, places: Array, room: int) -> Array:
    """`room` rows in at least float32, each the sum of the `values` that have its place.

    The shape of `values` starts with that of `places`, in which -1 adds to no row.
    """
    dtype = wide(values.dtype) if jnp.issubdtype(values.dtype, jnp.floating) else values.dtype

    def plain(values: Array, places: Array) -> Array:
        rows = jax.lax.collapse(values, 0, places.ndim)
        zeros = by_columns(jnp.zeros((room, *rows.shape[1:]), dtype), rows)
        return written(zeros, (places,), values, "add")

    return _native.sums(plain, values.astype(dtype), places)


@jax.jit
def put_distinct(
    tables: Sequence[Array], ids: Array, rows: Sequence[Array], readers: Sequence[Array] = ()
) -> list[Array]:
    """Each table with its `rows` at `ids`, which differ.

    `readers` were taken from the tables. Naming them saves XLA from copying the tables for them.
    """

    def plain(table: Array, ids: Array, rows: Array, readers: Sequence[Array]) -> Array:
        outside = ~jnp.arange(ids.size, dtype=ids.dtype)  # So that all the ids differ.
        for reader in readers:
            outside -= _after(reader, ids, table)
        flat = jax.lax.collapse(table, 0, table.ndim - rows.ndim + 1)
        index = (jnp.where(ids < 0, outside, ids),)
        new = written(flat, index, by_columns(rows, flat), "set", unique_indices=True)
        return new.reshape(table.shape)

    return [
        _native.put(plain, table, ids, new.astype(table.dtype), readers=readers)
        for table, new in zip(tables, rows, strict=True)
    ]


def _after(reader: Array, ids: Array, table: Array) -> Array:
    """0 or 1, which XLA on a CPU cannot know before it has all of `reader` in memory.

    It sees through an `optimization_barrier`, but not through a branch, even one that never runs.
    """
    zero = vary_like(jnp.int32(0), reader, ids)

    def read() -> Array:
        return zero + (reader != 0).any().astype(zero.dtype)

    bit = jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond((ids < -1).any(), read, lambda: zero), default=lambda: zero
    )
    own, *others = (jax.typeof(x).manual_axis_type.varying for x in (bit, ids, table))
    return jax.lax.pmax(bit, axes) if (axes := tuple(own.difference(*others))) else bit
