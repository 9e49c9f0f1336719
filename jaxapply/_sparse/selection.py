"""Some rows of a table, which stay on the devices that own them.

When a table is known to be split by rows, each device is *dealt* all the ids, with padding
in place of those that other devices own. So each real row is there once, and no slot travels.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from .._core.indexing import narrow, shard_like
from .._core.rows import put_distinct, take_or_zero, zero_padding, zeroed
from .sharding import on_every_device, spec_of


class RowSelection:
    """Some rows of a table, and of every value whose rows correspond to that table's.

    Attributes:
        table: The type of the table.
        ids: The number of each row, or -1 for padding. They are split as the table's rows are.
        room: How many ids there were before they were dealt.
        places: For each access that the rows were selected for, where its ids lie among them, or
            None if they are the very same.
        row_axes: The axes over which they are dealt, or None. Explicit ones are in the table's
            type, and automatic ones must be given.
    """

    def __init__(
        self,
        table: Any,
        ids: Array,
        places: Mapping[Any, Any] | None = None,
        automatic_axes: Any = None,
    ) -> None:
        self.table, self.places, self.room = table, places or {}, len(ids)
        self._mesh, self.row_axes = table.sharding.mesh, automatic_axes or spec_of(table)[0]
        self._is_automatic = bool(automatic_axes)
        self.ids = self._local_ids = self._given_ids = ids
        if self.row_axes:
            by_rows = PartitionSpec(self.row_axes)
            self._local_ids, self.ids = self._mapped(self._deal, by_rows, shared=[ids])

    def _deal(self, ids: Array) -> tuple[Array, Array]:
        """The ids that this device owns: counted from its first row, and from the table's."""
        part = self.table.shape[0] // jax.lax.axis_size(self.row_axes)
        local = narrow(ids - jax.lax.axis_index(self.row_axes) * part, part)
        return local, jnp.where(local < 0, -1, ids)

    def _mapped(
        self,
        function: Callable[..., Any],
        result_specs: Any,
        own: Sequence[Any] = (),
        shared: Sequence[Any] = (),
    ) -> Any:
        """`function(*own, *shared)` on each device, which has only its `own` rows."""
        of_shared = (lambda _: PartitionSpec()) if self._is_automatic else spec_of
        axes = jax.tree.leaves(self.row_axes) if self._is_automatic else self._mesh.explicit_axes
        return jax.shard_map(
            function,
            mesh=self._mesh,
            in_specs=(*jax.tree.map(self._by_rows, own), *jax.tree.map(of_shared, shared)),
            out_specs=result_specs,
            axis_names=set(axes),
        )(*own, *shared)

    def _by_rows(self, like: Any) -> PartitionSpec:
        return PartitionSpec(self.row_axes, *spec_of(like)[1:])

    def _are_dealt_like(self, arrays: Sequence[Array]) -> bool:
        if self._is_automatic:
            return all(len(x) == self.table.shape[0] for x in arrays)
        return bool(self.row_axes) and all(spec_of(x)[0] == self.row_axes for x in arrays)

    def undealt(self) -> "RowSelection":
        """The same rows, with all of them on every device."""
        if not self.row_axes:
            return self
        return RowSelection(with_rows_unsplit(self.table), self._given_ids, self.places)

    def sharding_for(self, like: Any) -> NamedSharding | None:
        """How the selected rows of an array of this type are split, if the axes are explicit."""
        if not self._mesh.explicit_axes:
            return None
        like = self.table if like.shape == self.table.shape else like
        return NamedSharding(self._mesh, self._by_rows(like))

    def laid_out(self, rows: Array, like: Any) -> Array:
        """The selected `rows` of an array of this type, split by `sharding_for`."""
        sharding = self.sharding_for(like)
        return rows if sharding is None else jax.sharding.reshard(rows, sharding)

    def on_explicit_axes(self, x: Array) -> Array:
        """`x` on the table's explicit axes, if it was computed under `auto_axes`."""
        hidden = set(jax.typeof(x).sharding.mesh.auto_axes) & set(self._mesh.explicit_axes)
        return on_every_device(x, self.table) if hidden else x

    def take(self, array: Array) -> Array:
        """The selected rows of `array`, and zeros for padding."""
        if self._are_dealt_like([array]):
            rows = self._mapped(take_or_zero, self._by_rows(array), [array, self._local_ids])
        else:
            rows = take_or_zero(array, on_every_device(self.ids, self.table))
        return self.laid_out(rows, jax.typeof(array))

    def put(self, arrays: list[Array], rows: list[Array], readers: list[Array]) -> list[Array]:
        """The arrays with new `rows`. The `readers` must be read from them before that."""
        rows = [self.laid_out(x, jax.typeof(array)) for x, array in zip(rows, arrays, strict=True)]
        if not self._are_dealt_like(arrays):
            return put_distinct(arrays, on_every_device(self.ids, self.table), rows, readers)
        rows = [shard_like(x, array) for x, array in zip(rows, arrays, strict=True)]
        specs = [self._by_rows(x) for x in arrays]
        return self._mapped(put_distinct, specs, [arrays, self._local_ids, rows], [readers])

    def on_each_device(
        self, function: Callable[[Array, Any], Any], rows: Array, shared: Any
    ) -> Any:
        """`function(rows, shared)`, with each device computing its own rows."""
        if self.row_axes:
            return self._mapped(function, PartitionSpec(self.row_axes), [rows], [shared])
        return function(rows, jax.tree.map(lambda x: on_every_device(x, self.table), shared))

    def dealt(self, rows: Array) -> Array:
        """One row for each of the given ids, laid out like those from `take`."""
        if not self.row_axes:
            return rows
        return self._mapped(lambda x: x, self._by_rows(rows), shared=[rows])

    def collected(self, rows: Array) -> Array:
        """The inverse of `dealt`, for rows whose padding is zero."""
        if not self.row_axes:  # Left free, XLA would send on every slot that they were made from.
            return on_every_device(rows, self.table, 1)
        spec = PartitionSpec(None, *spec_of(rows)[1:])
        return self._mapped(lambda x: jax.lax.psum(x, self.row_axes), spec, [rows])

    def zeroed(self, rows: Array, table: Array | None = None) -> Array:
        """`rows` with zeros for padding. Given the `table` they come from, a loop can skip that."""
        return zeroed(self.ids, rows) if table is None else zero_padding(table, self.ids, rows)


def with_rows_unsplit(table: Any) -> Any:
    """The type of a table of which every device has all the rows."""
    if not spec_of(table)[0]:
        return table
    spec = PartitionSpec(None, *spec_of(table)[1:])
    return table.update(sharding=NamedSharding(table.sharding.mesh, spec))
