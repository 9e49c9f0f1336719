"""Says how values are split over devices, so that a step on rows never moves a table.

On explicit axes a value's type says how it is split. On automatic ones a traced function cannot
see that, and unless `jit` tells it, can only constrain what is as small as the batch.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from .._core.indexing import shard_like
from .._jaxpr import Var


def is_explicit(var: Var) -> bool:
    return bool(var.aval.sharding.mesh.explicit_axes)


def is_split(var: Var) -> bool:
    """Whether its type says that it is split over devices."""
    return isinstance(var.aval, jax.core.ShapedArray) and any(spec_of(var.aval))


def spec_of(x: Any) -> PartitionSpec:
    """How an array, or a value of this type, is split over explicit axes."""
    return (x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)).sharding.spec


def on_the_mesh_of(kind: Any) -> AbstractContextManager[Any]:
    """A block that can compute with a value of this type.

    Under `auto_axes`, which JAX 0.10 also uses for `out_sharding`, its mesh is not the step's.
    """
    if not isinstance(kind, jax.core.ShapedArray) or kind.sharding.mesh.empty:
        return nullcontext()
    return jax.sharding.use_abstract_mesh(kind.sharding.mesh)


def on_every_device(x: Array, table: Any, batch_axes: int | None = None) -> Array:
    """All of a batch on each device of a table of this type.

    The axes of `x` after its `batch_axes`, if it has any, are split as a row of the table is.
    """
    mesh = jax.typeof(x).sharding.mesh if table.sharding.mesh.empty else table.sharding.mesh
    batch = [None] * (x.ndim if batch_axes is None else batch_axes)
    if mesh.explicit_axes:
        has_rows = x.shape[len(batch) :] == table.shape[1:]
        columns = spec_of(table)[1:] if has_rows else ()
        return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*batch, *columns)))
    if mesh.auto_axes:
        free = [PartitionSpec.UNCONSTRAINED] * (x.ndim - len(batch))
        sharding = NamedSharding(mesh, PartitionSpec(*batch, *free))
        return jax.lax.with_sharding_constraint(x, sharding)
    return x


def typed_like(x: Array, var: Var) -> Array:
    """`x`, with the weak type and the sharding of the variable that it stands for."""
    like = var.aval
    if not isinstance(like, jax.core.ShapedArray):
        return x
    if jax.typeof(x).weak_type and not like.weak_type:
        x = jax.lax.convert_element_type(x, like.dtype)
    if varying := like.manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying:
        x = jax.lax.pcast(x, tuple(varying), to="varying")
    can_reshard = jax.typeof(x).sharding.mesh.explicit_axes and not like.sharding.mesh.empty
    if can_reshard and x.shape == like.shape:
        with jax.sharding.use_abstract_mesh(like.sharding.mesh):
            return jax.sharding.reshard(x, like.sharding)
    return x


class SideBySide:
    """Cuts arrays like a table of this type into parts, each of whose rows lie on one device.

    A split of the rows divides both their number and the mesh, so this needs no sight of it.
    """

    def __init__(self, table: Any) -> None:
        self._mesh, self._height = table.sharding.mesh, table.shape[0]
        self._row_axes = spec_of(table)[0]
        axes = (*self._mesh.auto_axes, *jax.tree.leaves(self._row_axes))
        self._count = math.gcd(self._height, math.prod(self._mesh.shape[x] for x in axes))
        self.part_height = self._height // self._count

    def parts(self, arrays: list[Array]) -> list[Array]:
        if self._count == 1:
            return arrays
        with jax.sharding.use_abstract_mesh(self._mesh):
            return [self._with_leading(x, (self._count, self.part_height), 1) for x in arrays]

    def map(self, function: Callable[..., list[Array]], parts: list[Array]) -> list[Array]:
        """The `parts` after `function(first row, arrays)` for each."""
        if self._count == 1:
            return function(0, parts)
        with jax.sharding.use_abstract_mesh(self._mesh):
            firsts = jnp.arange(0, self._height, self.part_height, jnp.int32)
            new = jax.vmap(function)(self._with_leading(firsts, (self._count,), 1), parts)
            return [shard_like(x, old) for x, old in zip(new, parts, strict=True)]

    def joined(self, parts: list[Array], arrays: list[Array]) -> list[Array]:
        """The `parts` as whole arrays again, split as the `arrays` that they were cut from."""
        if self._count == 1:
            return parts
        with jax.sharding.use_abstract_mesh(self._mesh):
            whole = [self._with_leading(x, (self._height,), 2) for x in parts]
            return [shard_like(x, old) for x, old in zip(whole, arrays, strict=True)]

    def _with_leading(self, x: Array, leading: tuple[int, ...], replaced: int) -> Array:
        """`x`, with the `leading` sizes in place of so many of its first axes."""
        spec = PartitionSpec(self._row_axes, *[None] * (len(leading) - 1), *spec_of(x)[replaced:])
        sharding = NamedSharding(self._mesh, spec) if self._mesh.explicit_axes else None
        return jax.lax.reshape(x, leading + x.shape[replaced:], out_sharding=sharding)
