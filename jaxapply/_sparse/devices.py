"""Keeps the rows of a step on the devices that own them.

When a table is split by rows, each device is dealt all the ids, with padding in place of those that
other devices own. So each real row is there once, and no slot travels. This needs explicit axes,
since on automatic ones a traced function cannot see how a table is split.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from .._core.indexing import narrow, shard_like
from .._core.rows import put_distinct, take_or_zero, zero_padding, zeroed
from .._jaxpr import Var


class Picked:
    """Some rows of a table, and of all that follows its rows.

    Attributes:
        table: The type of the table.
        ids: The number of each row, or -1 for padding. They are split as the table's rows are.
        places: For each write that the rows were picked for, where its ids lie among them.
    """

    def __init__(self, table: Any, ids: Array, places: dict[Any, Any] | None = None) -> None:
        self.table, self.places, self.room = table, places or {}, len(ids)
        self._mesh, self._axes = table.sharding.mesh, _spec(table)[0]
        self.ids = self._local = self._given = ids
        if self._axes:
            self._local, self.ids = self._on_each(self._deal, PartitionSpec(self._axes), ids)

    def _deal(self, ids: Array) -> tuple[Array, Array]:
        part = self.table.shape[0] // jax.lax.axis_size(self._axes)
        local = narrow(ids - jax.lax.axis_index(self._axes) * part, part)
        return local, jnp.where(local < 0, -1, ids)

    def undealt(self) -> "Picked":
        """The same rows, with all of them on every device."""
        spec = PartitionSpec(None, *_spec(self.table)[1:])
        table = self.table.update(sharding=NamedSharding(self._mesh, spec))
        return Picked(table, self._given, self.places) if self._axes else self

    def _on_each(self, function: Callable[..., Any], specs: Any, *arrays: Any) -> Any:
        given = jax.tree.map(lambda x: _spec(jax.typeof(x)), arrays)
        names = set(self._mesh.explicit_axes)
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=given, out_specs=specs, axis_names=names
        )(*arrays)

    def sharding(self, like: Any) -> NamedSharding | None:
        """How the rows of an array of this type are split, if the axes are explicit."""
        if not self._mesh.explicit_axes:
            return None
        like = self.table if like.shape == self.table.shape else like
        return NamedSharding(self._mesh, PartitionSpec(self._axes, *_spec(like)[1:]))

    def fit(self, rows: Array, like: Any) -> Array:
        sharding = self.sharding(like)
        return rows if sharding is None else jax.sharding.reshard(rows, sharding)

    def admit(self, x: Array) -> Array:
        """`x` on the table's explicit axes, if it was computed under `auto_axes`."""
        hidden = set(jax.typeof(x).sharding.mesh.auto_axes) & set(self._mesh.explicit_axes)
        return whole(x, self.table) if hidden else x

    def _owns(self, arrays: Sequence[Array]) -> bool:
        return bool(self._axes) and all(_spec(jax.typeof(x))[0] == self._axes for x in arrays)

    def take(self, array: Array) -> Array:
        """The rows of `array`, and zeros for padding."""
        like = jax.typeof(array)
        if self._owns([array]):
            return self.fit(self._on_each(take_or_zero, _spec(like), array, self._local), like)
        return self.fit(take_or_zero(array, whole(self.ids, self.table)), like)

    def each(self, function: Callable[[Any, Array], Any], shared: Any, rows: Array) -> Any:
        """`function(shared, rows)`, with each device computing its own rows."""
        if self._axes:
            return self._on_each(function, PartitionSpec(self._axes), shared, rows)
        return function(jax.tree.map(lambda x: whole(x, self.table), shared), rows)

    def put(self, arrays: list[Array], rows: list[Array], readers: list[Array]) -> list[Array]:
        """The arrays with new rows. `readers` must be read from them before that."""
        rows = [self.fit(x, jax.typeof(array)) for x, array in zip(rows, arrays, strict=True)]
        if not self._owns(arrays):
            return put_distinct(arrays, whole(self.ids, self.table), rows, readers)
        specs, rows = [_spec(jax.typeof(x)) for x in arrays], [*map(shard_like, rows, arrays)]
        return self._on_each(put_distinct, specs, arrays, self._local, rows, readers)

    def spread(self, rows: Array) -> Array:
        """One row for each id, laid out like those from `take`."""
        spec = PartitionSpec(self._axes, *_spec(jax.typeof(rows))[1:])
        return self._on_each(lambda x: x, spec, rows) if self._axes else rows

    def zeroed(self, rows: Array, table: Array | None = None) -> Array:
        """With zeros for padding. Given the `table` that they come from, a loop can skip that."""
        return zeroed(self.ids, rows) if table is None else zero_padding(table, self.ids, rows)

    def collect(self, rows: Array) -> Array:
        """The inverse of `spread`, for rows whose padding is zero."""
        if not self._axes:  # Left free, XLA would send on every slot that they were made from.
            return whole(rows, self.table, 1)
        spec = PartitionSpec(None, *_spec(jax.typeof(rows))[1:])
        return self._on_each(lambda x: jax.lax.psum(x, self._axes), spec, rows)


def side_by_side(function: Callable[..., list[Array]], arrays: list[Array]) -> list[Array]:
    """The arrays after `function(first row, parts)`, for parts whose rows lie on one device.

    A split of the rows divides both their number and the mesh, so this needs no sight of it.
    """
    like = jax.typeof(arrays[0])
    mesh, height = like.sharding.mesh, like.shape[0]
    axes = (*mesh.auto_axes, *jax.tree.leaves(_spec(like)[0]))
    count = math.gcd(height, math.prod(mesh.shape[x] for x in axes))
    if count == 1:
        return function(0, arrays)

    def reshaped(x: Array, start: tuple[int, ...], dropped: int) -> Array:
        spec = _spec(like)[0], *[None] * (len(start) - 1), *_spec(jax.typeof(x))[dropped:]
        sharding = NamedSharding(mesh, PartitionSpec(*spec)) if mesh.explicit_axes else None
        return jax.lax.reshape(x, start + x.shape[dropped:], out_sharding=sharding)

    with jax.sharding.use_abstract_mesh(mesh):
        firsts = reshaped(jnp.arange(0, height, height // count, jnp.int32), (count,), 1)
        parts = [reshaped(x, (count, height // count), 1) for x in arrays]
        parts = jax.vmap(function)(firsts, parts)
        return [*map(shard_like, (reshaped(x, (height,), 2) for x in parts), arrays)]


def is_explicit(var: Var) -> bool:
    return bool(var.aval.sharding.mesh.explicit_axes)


def _spec(like: Any) -> PartitionSpec:
    return like.sharding.spec


def whole(x: Array, table: Any, batch_axes: int | None = None) -> Array:
    """All of a batch on each device of `table`. Axes after `batch_axes` split as its rows do."""
    mesh, start = table.sharding.mesh, (None,) * (x.ndim if batch_axes is None else batch_axes)
    mesh = jax.typeof(x).sharding.mesh if mesh.empty else mesh
    if mesh.explicit_axes:
        columns = _spec(table)[1:] if x.shape[len(start) :] == table.shape[1:] else ()
        return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*start, *columns)))
    if mesh.auto_axes:
        free = [PartitionSpec.UNCONSTRAINED] * (x.ndim - len(start))
        return jax.lax.with_sharding_constraint(
            x, NamedSharding(mesh, PartitionSpec(*start, *free))
        )
    return x


def typed(x: Array, like: Any) -> Array:
    """`x`, with the weak type and the explicit sharding of the value that it stands for."""
    if jax.typeof(x).weak_type and not like.weak_type:
        x = jax.lax.convert_element_type(x, like.dtype)
    if jax.typeof(x).sharding.mesh.explicit_axes and not like.sharding.mesh.empty:
        with jax.sharding.use_abstract_mesh(like.sharding.mesh):
            return jax.sharding.reshard(x, like.sharding)
    return x
