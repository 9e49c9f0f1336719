"""NumPy's indexing, checked, for `ref[index]` and `ref[index] = value`."""

import operator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import Tracer

from .._core import checks
from .._core.call import Call

Index = tuple[Any, ...]


def checked(index: Any, shape: tuple[int, ...]) -> tuple[Index, tuple[int, ...]]:
    """The index with its concrete numbers in NumPy arrays, and the shape that it selects."""
    index = tuple(map(_part, index if isinstance(index, tuple) else [index]))
    # JAX would clamp a bad index, so NumPy checks it first, on an array that takes no memory.
    known = tuple(np.zeros(x.shape, x.dtype) if isinstance(x, Tracer) else x for x in index)
    try:
        return index, np.broadcast_to(False, shape)[known].shape
    except IndexError as error:
        raise IndexError(f"Ref[index]: {error}") from None


def _part(part: Any) -> Any:
    if isinstance(part, slice):
        bounds = part.start, part.stop, part.step
        return slice(*(x if x is None else operator.index(x) for x in bounds))
    numbers = type(part) in (int, list, tuple) or hasattr(part, "__array__")
    if isinstance(part, Tracer) or not numbers:
        return part
    return np.array(part) if np.size(part) else np.zeros(np.shape(part), int)


def set_call(op: str, index: Any, ref: Any, value: Any) -> Call:
    """The checked call that writes `value`, broadcast, at `index`."""
    index, shape = checked(index, ref.shape)
    value = checks.operand(op, "value", value, ref.dtype)
    sizes = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        wanted = f"broadcast to shape {shape}"
        raise ValueError(checks.must(op, "value", wanted, f"shape {value.shape}"))
    parts = [x for part in index for x in (part.nonzero() if _is_mask(part) else [part])]
    # Arrays are traced, so that a loop over rows compiles once. Slices must be static, and become
    # tuples because Python 3.11 cannot hash them.
    arrays = {i: x for i, x in enumerate(parts) if hasattr(x, "shape")}
    fixed = [(x.start, x.stop, x.step) if isinstance(x, slice) else x for x in parts]
    pattern = tuple(None if i in arrays else x for i, x in enumerate(fixed))
    return Call(_set, (pattern,), ref, (arrays, value))


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == bool and part.ndim > 0


def _set(pattern: Index, old: Array, arrays: dict[int, Array], value: Array) -> Array:
    index = (slice(*x) if type(x) is tuple else arrays.get(i, x) for i, x in enumerate(pattern))
    sharding = jax.typeof(old).sharding
    explicit = sharding if sharding.mesh.explicit_axes else None
    return old.at[tuple(index)].set(value, mode="drop", out_sharding=explicit)
