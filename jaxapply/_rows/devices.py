"""Keeps the rows of a step on the devices that own them, when a table is split by rows.

Each device is dealt an array as tall as the small table, in which the rows of other devices are
padding. So each real row is there once, and an optimizer that is right on rows takes the same step.
This needs explicit axes, since on automatic ones a traced function cannot see how a table is split.
"""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.sharding import PartitionSpec

from .._core.indexing import by_columns, narrow, shard_like
from .._core.rows import put_distinct, take_or_zero


class Place:
    """Reads and writes the rows `origins` of a table, and of the state that follows its rows.

    `readers` were taken from those arrays earlier, and must be read before they are overwritten.
    """

    def __init__(
        self,
        origins: Array,
        tables: Sequence[Array],
        readers: Sequence[Array] = (),
        may_deal: bool = True,
    ) -> None:
        self.origins, self._table, self._readers = origins, tables[0], readers
        axes = {_spec(x)[0] for x in tables}
        alike = len(axes) == 1 and not any(map(self._differs, tables))
        self._dealt = may_deal and alike and bool(axes.pop())
        if self._dealt:
            self.origins = _own(self._table, origins)

    def _differs(self, slot: Array) -> bool:
        return slot.shape == self._table.shape and _spec(slot) != _spec(self._table)

    def take(self, table: Array) -> Array:
        """The rows, and zeros for padding."""
        if self._dealt:
            return _take(table, self.origins)
        rows = take_or_zero(table, self.origins)
        return by_columns(rows, self._table) if self._differs(table) else rows

    def put(self, table: Array, rows: Array) -> Array:
        """The table with new rows."""
        if self._dealt:
            return _put(table, self.origins, rows)
        return put_distinct([table], self.origins, [rows], self._readers)[0]

    def spread(self, rows: Array) -> Array:
        """A small table, such as a gradient, laid out like the rows from `take`."""
        rows = by_columns(rows, self._table)
        return _spread(self._table, rows) if self._dealt else rows

    def collect(self, rows: Array) -> Array:
        """The inverse of `spread`, for rows whose padding is zero."""
        return _collect(rows) if self._dealt else rows


def _on_each(function: Callable[..., Array], spec: PartitionSpec, *arrays: Array) -> Array:
    mesh, specs = jax.typeof(arrays[0]).sharding.mesh, tuple(map(_spec, arrays))
    return jax.shard_map(
        function, mesh=mesh, in_specs=specs, out_specs=spec, axis_names=set(mesh.explicit_axes)
    )(*arrays)


@jax.jit
def _own(table: Array, origins: Array) -> Array:
    axes = _spec(table)[0]

    def own(part: Array, origins: Array) -> Array:
        return narrow(origins - jax.lax.axis_index(axes) * len(part), len(part))

    return _on_each(own, PartitionSpec(axes), table, origins)


@jax.jit
def _take(table: Array, origins: Array) -> Array:
    return _on_each(take_or_zero, _spec(table), table, origins)


@jax.jit
def _put(table: Array, origins: Array, rows: Array) -> Array:
    return _on_each(
        lambda t, i, r: put_distinct([t], i, [r])[0],
        _spec(table),
        table,
        origins,
        shard_like(rows, table),
    )


@jax.jit
def _spread(table: Array, rows: Array) -> Array:
    return _on_each(lambda _, x: x, _spec(table), table, rows)


@jax.jit
def _collect(rows: Array) -> Array:
    axes, *columns = _spec(rows)
    return _on_each(lambda x: jax.lax.psum(x, axes), PartitionSpec(None, *columns), rows)


def _spec(x: Array) -> PartitionSpec:
    return jax.typeof(x).sharding.spec


def is_split(ids: Array, table: Array) -> bool:
    """Whether `ids` may be split over the table's devices. Only explicit axes can rule that out."""
    return any(_spec(ids)) or not jax.typeof(table).sharding.mesh.explicit_axes
