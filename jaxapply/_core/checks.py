"""Turns what users pass into arrays and scalars, or says what is wrong with it.

Everything here runs before `jit`, where values are still concrete and not yet narrowed to 32 bits.
"""

import reprlib
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_KINDS = {"b": "bool", "i": "integer", "f": "floating", "c": "complex"}
_NUMBER = (int, float, complex, np.generic)


class Limit(NamedTuple):
    """The range of a hyperparameter. NaN is outside every range."""

    wording: str
    holds: Callable[[Any], bool]


POSITIVE = Limit("positive", lambda x: x > 0)
NON_NEGATIVE = Limit("non-negative", lambda x: x >= 0)
NON_POSITIVE = Limit("non-positive", lambda x: x <= 0)


class InPlace:
    """Stands for a variable that a call will overwrite, so that checking it reads nothing."""

    shape: tuple[int, ...]
    dtype: np.dtype


def must(op: str, name: str, requirement: str, received: Any) -> str:
    """The one shape of an error message."""
    return f"{op}: `{name}` must {requirement}, got {received}"


@cache
def kind(dtype: np.dtype) -> str:
    """The key of `_KINDS` for a dtype, or "?". NumPy's own `kind` does not know bfloat16."""
    parents: dict[str, Any] = {
        "b": jnp.bool_,
        "i": jnp.integer,
        "f": jnp.floating,
        "c": jnp.complexfloating,
    }
    return next((key for key, parent in parents.items() if jnp.issubdtype(dtype, parent)), "?")


def concrete(value: Any) -> np.ndarray | None:
    """The value in NumPy, or None if it is traced or partly held by another process."""
    if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
        return None
    return np.asarray(value)


def is_literal(value: Any) -> bool:
    """Whether this is a nested list of numbers: one array, although it is also a pytree."""
    return type(value) in (list, tuple) and all(
        isinstance(item, _NUMBER) or is_literal(item) for item in value
    )


def _numeric(op: str, name: str, value: Any) -> Any:
    """A JAX array as it is; anything else that holds numbers as an array of our own."""
    if isinstance(value, (jax.Array, InPlace)):
        return value
    if type(value) is np.ndarray and kind(value.dtype) != "?":
        return value.copy()  # The caller may refill it before JAX has read it.
    if hasattr(value, "read_value"):
        remedy = "a mutable variable: pass its `read_value()`, or update a `Ref` with `raw_ops`"
        raise TypeError(must(op, name, "be an array", remedy))
    items = jax.tree.leaves(value, lambda x: type(x) not in (list, tuple))
    if all(isinstance(x, (*_NUMBER, range)) or hasattr(x, "__array__") for x in items):
        traced = any(isinstance(x, jax.core.Tracer) for x in items)
        try:
            result = jnp.asarray(value) if traced else np.asarray(value).copy()
        except (TypeError, ValueError):
            raise ValueError(must(op, name, "be rectangular", reprlib.repr(value))) from None
        if kind(result.dtype) != "?":
            return result
    raise TypeError(must(op, name, "be an array of numbers", reprlib.repr(value)))


def _convert(op: str, name: str, value: Any, dtype: np.dtype) -> Any:
    known = concrete(value) if kind(dtype) == "i" else None
    if known is not None and known.size:
        limits = np.iinfo(dtype)
        for extreme in int(known.min()), int(known.max()):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(must(op, name, f"fit in {dtype}", extreme))
    return value.astype(dtype)


def array(op: str, name: str, value: Any, kinds: str = "bifc") -> Any:
    """A variable: an array whose dtype is of one of `kinds`."""
    value = _of_kind(op, name, _numeric(op, name, value), kinds)
    if isinstance(value, np.ndarray):
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        return value if dtype == value.dtype else _convert(op, name, value, dtype)
    return value


def template(op: str, name: str, value: Any, kinds: str) -> Any:
    """A variable, or anything that has its shape and dtype, such as a `ShapeDtypeStruct`."""
    if isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape"):
        return _of_kind(op, name, value, kinds)
    return array(op, name, value, kinds)


def _of_kind(op: str, name: str, value: Any, kinds: str) -> Any:
    if kind(value.dtype) not in kinds:
        allowed = " or ".join(_KINDS[key] for key in kinds)
        raise TypeError(must(op, name, f"have a dtype that is {allowed}", value.dtype))
    return value


def operand(op: str, name: str, value: Any, dtype: np.dtype, *shapes: tuple[int, ...]) -> Any:
    """An array that goes with a variable: of its `dtype`, and of one of `shapes` if any is given.

    Only values with a default dtype are converted: Python's numbers and NumPy's 64-bit types.
    """
    result = value if isinstance(value, jax.Array) else _numeric(op, name, value)
    if shapes and result.shape not in shapes:
        allowed = " or ".join(map(str, shapes))
        raise ValueError(must(op, name, f"have shape {allowed}", f"shape {result.shape}"))
    if result.dtype == dtype:
        return result
    if isinstance(result, np.ndarray):
        unchosen = result.dtype in (np.int64, np.float64, np.complex128) or is_literal(value)
    else:  # A Python number that has passed through the caller's `jit`.
        unchosen = result.shape == () and getattr(result, "weak_type", False)
    order = "ifc"
    widens = 0 <= order.find(kind(result.dtype)) <= order.find(kind(dtype))
    if not (unchosen and (widens or result.size == 0)):
        raise TypeError(must(op, name, f"have the variable's dtype {dtype}", result.dtype))
    return _convert(op, name, result, dtype)


def scalar(
    op: str, name: str, value: Any, limit: Limit | None = None, *, allow_complex: bool = False
) -> Any:
    """A hyperparameter. Host numbers all become Python's, so their type never forces a retrace."""
    if type(value) is not float:
        wanted = "be a scalar" if allow_complex else "be a real scalar"
        if value is None or callable(value) or isinstance(value, str):
            raise TypeError(must(op, name, wanted, reprlib.repr(value)))
        value = _numeric(op, name, value)
        if value.shape != ():
            raise ValueError(must(op, name, wanted, f"shape {value.shape}"))
        if kind(value.dtype) not in ("ifc" if allow_complex else "if"):
            raise TypeError(must(op, name, wanted, value.dtype))
        if isinstance(value, np.ndarray):
            value = complex(value) if kind(value.dtype) == "c" else float(value)
    if limit:
        known = value if type(value) is float else concrete(value)
        if known is not None and not limit.holds(known.real):
            raise ValueError(must(op, name, f"be {limit.wording}", known))
    return value


def flag(op: str, name: str, value: Any) -> bool:
    """An attr that chooses a formula, and so cannot be traced."""
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(must(op, name, "be True or False (static under `jit`)", repr(value)))
    return bool(value)


def transform(op: str, name: str, value: Any) -> Any:
    if not (callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))):
        found = type(value).__name__
        raise TypeError(must(op, name, "be an Optax transform, such as `optax.adam(0.1)`", found))
    return value


def data_type(op: str, name: str, value: Any) -> np.dtype:
    """A dtype in any spelling. TensorFlow's have `as_numpy_dtype`."""
    try:
        return np.dtype(getattr(value, "as_numpy_dtype", value))
    except (TypeError, ValueError):
        raise TypeError(must(op, name, "be a dtype", repr(value))) from None


def choice(op: str, name: str, value: Any, options: tuple[str, ...]) -> None:
    """An attr that names one of a few behaviours."""
    if value not in options:
        raise ValueError(must(op, name, f"be one of {options}", repr(value)))


def integers(op: str, name: str, value: Any) -> Any:
    """Indices of any integer type, not yet narrowed."""
    value = _numeric(op, name, value)
    if 0 in value.shape:  # An empty list has no dtype of its own.
        return np.zeros(value.shape, np.int32)
    if kind(value.dtype) != "i":
        raise TypeError(must(op, name, "have an integer dtype", value.dtype))
    return value


def all_below(ids: np.ndarray, bounds: Any) -> bool:
    """Whether `ids` are integers in `[0, bounds)`. Unsigned, a negative one is too large."""
    return kind(ids.dtype) == "i" and not np.count_nonzero(ids.astype(np.uint64) >= bounds)


def indices(
    op: str, name: str, value: Any, bounds: Any, *, skip: bool = False, padding: bool = False
) -> Any:
    """Checks concrete `integers` against `bounds`, one height or one for each last-axis entry.

    Those out of range pass as -1 with `skip`, and negative ones with `padding`.
    """
    if (bounds.max() if isinstance(bounds, np.ndarray) else bounds) >= 2**31:
        raise ValueError(must(op, name, "address an axis shorter than 2**31", bounds))
    known = concrete(value)
    if known is None:
        return value
    if all_below(known, bounds):
        return value.astype(np.int32) if isinstance(value, np.ndarray) else value
    outside = (known < 0) | (known >= bounds)
    refused = known >= bounds if padding else outside
    if refused.any() and not skip:
        where = tuple(np.argwhere(refused)[0].tolist())
        bound = np.broadcast_to(bounds, known.shape)[where]
        raise ValueError(must(op, name, f"be in [0, {bound})", f"{known[where]} at {list(where)}"))
    if isinstance(value, np.ndarray):
        return np.where(outside, np.int32(-1), known.astype(np.int32))
    return value


def table(op: str, name: str, value: Any, kinds: str = "bifc") -> Any:
    """A variable that has rows."""
    value = array(op, name, value, kinds)
    if not value.shape:
        raise ValueError(must(op, name, "have rank 1 or more", "a scalar"))
    return value


def aligned(
    op: str, name: str, gradients: Any, trees: Mapping[str, Any], *, literals: bool = False
) -> tuple[Any, list[tuple[str, Any, dict[str, Any]]]]:
    """Walks `trees` beside `gradients`, whose `None`s may stand for whole subtrees.

    Returns the structure and, for each leaf, its path, its gradient and its part of each tree.
    """
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(
        gradients, lambda x: x is None or (literals and bool(is_literal(x) and x))
    )
    parts = {}
    for key, tree in trees.items():
        try:
            parts[key] = structure.flatten_up_to(tree)
        except (TypeError, ValueError):
            wanted = f"have the tree structure of `{key}`, {jax.tree.structure(tree)}"
            raise ValueError(must(op, name, wanted, structure)) from None
    return structure, [
        (jax.tree_util.keystr(path), leaf, {key: part[i] for key, part in parts.items()})
        for i, (path, leaf) in enumerate(leaves)
    ]
