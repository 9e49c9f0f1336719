"""Turns windows over the leading axes of a table into rows, each with one id."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.indexing import read, written
from ..._jaxpr import Equation, Var, dtype, shape
from ..rules.windows import Windows, applies_a_function
from ..sharding import on_every_device
from ..stacks import reshaped

# For each primitive that writes, the method of `Array.at` that does the same.
_METHODS = {
    "scatter": "set",
    "dynamic_update_slice": "set",
    "scatter-add": "add",
    "scatter-sub": "subtract",
    "scatter-mul": "multiply",
    "scatter-min": "min",
    "scatter-max": "max",
}


def by_flat_ids(equation: Equation, values: Mapping[Var, Array], depth: int) -> Array | None:
    """The result of a gather, a scatter or a dynamic slice, if `depth` axes name a row."""
    if applies_a_function(equation):
        return None
    windows, sizes = Windows.of(equation), shape(equation.invars[0])
    takes_whole_rows = windows.depth(sizes) <= depth
    if windows.is_write and not takes_whole_rows and equation.primitive.name != "scatter-add":
        return None
    table = reshaped(values[equation.invars[0]], (math.prod(sizes[:depth]), *sizes[depth:]))
    indices = [
        on_every_device(reshaped(values[x], shape(x)), jax.typeof(table)) for x in windows.indices
    ]
    starts = windows.starts(indices)
    ids, fits = _ids(windows, starts, sizes, depth)
    if not windows.is_write:
        rows = read(table, (ids,), jax.P(), mode="clip")
        if not takes_whole_rows:
            part = partial(lax.dynamic_slice, slice_sizes=windows.sizes[depth:])
            rows = _in_each_row(part, rows, ids, starts[depth:])
        if not windows.clamps:
            rows = _where(fits, rows, np.array(equation.params["fill_value"], rows.dtype))
        return _as_values(windows, rows)

    method = _METHODS[equation.primitive.name]
    rows = _as_rows(windows, values[windows.values], ids.shape + windows.sizes[depth:])
    if not takes_whole_rows:
        widened = partial(lax.dynamic_update_slice, jnp.zeros(sizes[depth:], rows.dtype))
        rows = _in_each_row(widened, rows, ids, starts[depth:])
    if method == "add":  # With the very ids of the lookup, so that the two can share their rows.
        rows = rows if windows.clamps else _where(fits, rows, np.zeros((), dtype(windows.values)))
    elif not windows.clamps:
        ids = _where(fits, ids, np.array(-1, np.int32))
    return written(table, (ids,), on_every_device(rows, jax.typeof(table), ids.ndim), method)


def _ids(
    windows: Windows, starts: Sequence[Array], sizes: Sequence[int], depth: int
) -> tuple[Array, Array]:
    """The id of each row of each window once that is pushed in, and which windows fit as they are.

    The ids have the shape of the batch, and then the sizes of a window that are not 1.
    """
    first, fits = jnp.zeros(windows.batch, jnp.int32), jnp.ones(windows.batch, bool)
    offsets = np.zeros((), np.int32)
    for axis, (start, window) in enumerate(zip(starts, windows.sizes, strict=True)):
        pushed_in = jnp.clip(start, 0, sizes[axis] - window)
        fits &= pushed_in == start
        if axis < depth:
            first = first * sizes[axis] + pushed_in
            offsets = np.add.outer(offsets * sizes[axis], np.arange(window, dtype=np.int32))
    offsets = offsets.squeeze()
    all_ids = windows.batch + offsets.shape
    firsts = lax.broadcast_in_dim(first, all_ids, range(first.ndim))
    return firsts + lax.broadcast(offsets, windows.batch) if offsets.ndim else first, fits


def _in_each_row(
    function: Callable[..., Array], rows: Array, ids: Array, starts: Sequence[Array]
) -> Array:
    """`function(row, start)` for the row of each id, and where its window starts within that."""
    starts = [
        lax.broadcast_in_dim(jnp.maximum(x, 0), ids.shape, range(x.ndim)).ravel() for x in starts
    ]
    results = jax.vmap(function)(rows.reshape(ids.size, *rows.shape[ids.ndim :]), starts)
    return results.reshape(ids.shape + results.shape[1:])


def _where(flags: Array, x: Array, other: np.ndarray) -> Array:
    """`x` where the `flags` of its leading axes are true, and `other` elsewhere."""
    return jnp.where(jnp.expand_dims(flags, range(flags.ndim, x.ndim)), x, other)


def _batch_first(windows: Windows) -> list[int]:
    """The order of the values' axes that has those of the batch before those of a window."""
    batch = [i for i in range(len(shape(windows.values))) if i not in windows.value_axes]
    return [*batch, *windows.value_axes]


def _as_values(windows: Windows, rows: Array) -> Array:
    order = _batch_first(windows)
    batch_first = reshaped(rows, [shape(windows.values)[i] for i in order])
    return lax.transpose(batch_first, np.argsort(order).tolist())


def _as_rows(windows: Windows, values: Array, sizes: Sequence[int]) -> Array:
    values = reshaped(values, shape(windows.values))
    return reshaped(lax.transpose(values, _batch_first(windows)), sizes)
