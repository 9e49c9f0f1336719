"""The four moves of a step on rows. Under `fuse`, native loops do them with one visit to a row.

Ids are a vector of int32, in which -1 is padding.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from .. import _native
from .indexing import by_columns, columns, read, written
from .numerics import along_rows, wide


@partial(jax.jit, static_argnums=2)
def take_or_zero(table: Array, ids: Array, depth: int = 1) -> Array:
    """The rows at `ids`, which count through the first `depth` axes, and zeros for padding."""

    def plain(table: Array, ids: Array) -> Array:
        flat = jax.lax.collapse(table, 0, depth)
        return by_columns(read(flat, (ids,), columns(flat), mode="fill", fill_value=0), flat)

    return _native.take(plain, table, ids)


@jax.jit
def zero_padding(table: Array, ids: Array, rows: Array) -> Array:
    """`rows`, which were computed from those of `table` at `ids`, with zeros for padding."""

    def plain(ids: Array, rows: Array) -> Array:
        return jnp.where(along_rows(ids >= 0, rows), rows, jnp.zeros((), rows.dtype))

    return _native.mask(plain, table, ids, rows)


@partial(jax.jit, static_argnums=2)
def sums(values: Array, places: Array, room: int) -> Array:
    """`room` rows in at least float32, each the sum of the `values` that have its place.

    The shape of `values` starts with that of `places`, in which -1 adds to no row.
    """
    dtype = wide(values.dtype) if jnp.issubdtype(values.dtype, jnp.floating) else values.dtype
    zeros = jnp.zeros((room, *values.shape[places.ndim :]), dtype)
    return written(by_columns(zeros, values), (places,), values.astype(dtype), "add")


@jax.jit
def put_distinct(
    tables: Sequence[Array], ids: Array, rows: Sequence[Array], readers: Sequence[Array] = ()
) -> list[Array]:
    """Each table with its `rows` at `ids`, which differ. `readers` were taken from the tables."""

    def plain(table: Array, ids: Array, rows: Array) -> Array:
        ids = jnp.where(ids < 0, ~jnp.arange(ids.size, dtype=ids.dtype), ids)  # Now all differ.
        flat = jax.lax.collapse(table, 0, table.ndim - rows.ndim + 1)
        new = written(flat, (ids,), by_columns(rows, flat), "set", unique_indices=True)
        return new.reshape(table.shape)

    return [
        _native.put(plain, table, ids, new.astype(table.dtype), *readers)
        for table, new in zip(tables, rows, strict=True)
    ]
