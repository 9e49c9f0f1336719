"""Keeps the rows of a step on the devices that own them, when a table is split by rows.

The batch's rows are dealt: each device gets a block with a place for all of them, in which those of
other devices are padding. So each real row is there once, and any optimizer takes the same step.
This needs explicit axes, since on automatic ones a traced function cannot see how a table is split.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec

from .._core.indexing import by_columns, narrow, put_distinct, take_or_zero


class Place:
    """Reads and writes the rows `origins` of a table, and of the state that follows its rows."""

    def __init__(self, origins: Array, tables: Sequence[Array], may_deal: bool = True) -> None:
        self.origins, self._table = origins, tables[0]
        axes = {_spec(x)[0] for x in tables}
        self._axes: Any = axes.pop() if may_deal and len(axes) == 1 else None
        if self._axes:
            self.origins = self._on_each(self._own, PartitionSpec(self._axes), origins, self._table)

    def _own(self, origins: Array, part: Array) -> Array:
        return narrow(origins - jax.lax.axis_index(self._axes) * len(part), len(part))

    def _on_each(self, function: Callable[..., Array], spec: Any, *arrays: Array) -> Array:
        mesh, specs = jax.typeof(self._table).sharding.mesh, tuple(map(_spec, arrays))
        options = {"mesh": mesh, "in_specs": specs, "out_specs": spec}
        return jax.jit(jax.shard_map(function, axis_names=set(mesh.explicit_axes), **options))(
            *arrays
        )

    def take(self, table: Array) -> Array:
        """The rows, and zeros for padding."""
        if self._axes:
            return self._on_each(take_or_zero, _spec(table), table, self.origins)
        return take_or_zero(table, self.origins)

    def put(self, table: Array, rows: Array, selected: Array) -> Array:
        """The table with new rows. `selected` is what `select_rows` took from it."""
        if self._axes:
            return self._on_each(put_distinct, _spec(table), table, self.origins, rows)
        return put_distinct(table, self.origins, rows, selected)

    def spread(self, rows: Array) -> Array:
        """A small table, such as a gradient, laid out like the rows from `take`."""
        rows = by_columns(rows, self._table)
        return self._on_each(lambda x: x, _spec(self._table), rows) if self._axes else rows

    def collect(self, rows: Array) -> Array:
        """The inverse of `spread`, for rows whose padding is zero."""
        if not self._axes:
            return rows
        spec = PartitionSpec(None, *tuple(_spec(rows))[1:])
        return self._on_each(lambda x: jax.lax.psum(x, self._axes), spec, rows)


def _spec(x: Array) -> PartitionSpec:
    return jax.typeof(x).sharding.spec


def is_split(x: Array) -> bool:
    """Whether `x` may be split over devices. Only explicit axes can rule that out."""
    return any(_spec(x)) or not jax.typeof(x).sharding.mesh.explicit_axes
