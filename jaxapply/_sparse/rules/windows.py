"""Decodes the equations that read or write windows of an array at traced places."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..._jaxpr import Equation, Var, shape
from .rule import has_fixed_rows

_Mode = lax.GatherScatterMode

SCATTERS = "scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"
_DYNAMIC = "dynamic_slice", "dynamic_update_slice"


def has_windows(equation: Equation) -> bool:
    """Whether `Windows` can describe it: a gather, a scatter or a dynamic slice of some rows."""
    if equation.primitive.name not in ("gather", *SCATTERS, *_DYNAMIC):
        return False
    return has_fixed_rows(equation) and equation.params.get("mode") != _Mode.ONE_HOT


def applies_a_function(equation: Equation) -> bool:
    """Whether it is `table.at[ids].apply(f)`, which has the same primitive as `set`."""
    return equation.primitive.name == "scatter" and equation.params["update_jaxpr"] is not None


@dataclass(frozen=True)
class Windows:
    """A batch of windows into an equation's first operand.

    Attributes:
        sizes: The size of a window along each axis of that operand.
        batch: The shape of the batch.
        indices: The operands that say where the windows start.
        axes: The axes along which they say so.
        batched: For an axis along which a window starts at its own place in the batch, as under
            `vmap`, that axis of the batch.
        values: The result of a read, or the operand that is written.
        value_axes: Those axes of the `values` that lie within a window.
        clamps: Whether a window that sticks out is pushed in. Otherwise it is left out.
    """

    is_write: bool
    sizes: tuple[int, ...]
    batch: tuple[int, ...]
    indices: Sequence[Var]
    axes: tuple[int, ...]
    batched: Mapping[int, int]
    values: Var
    value_axes: tuple[int, ...]
    clamps: bool

    @staticmethod
    def of(equation: Equation) -> "Windows":
        name, params, (table, *others) = equation.primitive.name, equation.params, equation.invars
        is_write, every_axis = name not in ("gather", "dynamic_slice"), range(len(shape(table)))
        if name in _DYNAMIC:
            values, *starts = others if is_write else [*equation.outvars, *others]
            axes = tuple(every_axis)
            return Windows(
                is_write=is_write,
                sizes=shape(values),
                batch=(),
                indices=starts,
                axes=axes,
                batched={},
                values=values,
                value_axes=axes,
                clamps=True,
            )
        value_axes, dropped, axes, batched, batch_axes = params["dimension_numbers"]
        values = others[1] if is_write else equation.outvars[0]
        kept = iter(shape(values)[i] for i in value_axes)
        # Without a check of the bounds, XLA clamps an index to read and drops it to write.
        is_unchecked = params["mode"] == _Mode.PROMISE_IN_BOUNDS
        return Windows(
            is_write=is_write,
            sizes=tuple(1 if i in dropped + batched else next(kept) for i in every_axis),
            batch=shape(others[0])[:-1],
            indices=others[:1],
            axes=tuple(axes),
            batched=dict(zip(batched, batch_axes, strict=True)),
            values=values,
            value_axes=tuple(value_axes),
            clamps=params["mode"] == _Mode.CLIP or (is_unchecked and not is_write),
        )

    def depth(self, table: Sequence[int]) -> int:
        """How many leading axes of a table of this shape name a row, of which it takes all."""
        return max((i + 1 for i, size in enumerate(self.sizes) if size != table[i]), default=0)

    def rows(self, depth: int) -> int:
        """How many rows the windows have, with repeats, if so many leading axes name a row."""
        return math.prod(self.batch + self.sizes[:depth])

    def starts(self, indices: Sequence[Any]) -> list[Array]:
        """From the values of the `indices`, where each window starts along each axis."""
        given = [as_int32(jnp.asarray(x)) for x in indices]
        if shape(self.indices[0]):
            columns = range(len(self.axes))
            given = [lax.index_in_dim(given[0], i, axis=-1, keepdims=False) for i in columns]
        starts = dict(zip(self.axes, given, strict=True))
        for axis, batch_axis in self.batched.items():
            starts[axis] = lax.broadcasted_iota(jnp.int32, self.batch, batch_axis)
        zeros = jnp.zeros(self.batch, jnp.int32)
        return [starts.get(axis, zeros) for axis in range(len(self.sizes))]


def as_int32(indices: Array) -> Array:
    """Indices of any integer type. One too large for int32 stays out of every table's range."""
    limits, wanted = jnp.iinfo(indices.dtype), jnp.iinfo(jnp.int32)
    if limits.max > wanted.max:
        indices = jnp.clip(indices, max(limits.min, -1), wanted.max)
    return jnp.asarray(indices, jnp.int32)
