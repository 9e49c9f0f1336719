"""The equations that work row by row, and those that reduce over all the rows."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.indexing import vary_like
from .._core.numerics import along_rows
from .._jaxpr import Equation, Var, dtype, shape
from . import idle
from .devices import Picked
from .idle import COPIES, ELEMENTWISE, Formula

REARRANGING = {"broadcast_in_dim", "reshape", "squeeze", "iota"}

# Each reduction, with the operation that it repeats.
_REDUCTIONS: dict[str, Any] = {
    **{"reduce_sum": jnp.add, "reduce_max": jnp.maximum, "reduce_min": jnp.minimum},
    **{"reduce_and": jnp.logical_and, "reduce_or": jnp.logical_or},
}


def is_light(equation: Equation) -> bool:
    return equation.primitive.name in ELEMENTWISE or equation.primitive.name in REARRANGING


def is_numeric(var: Var) -> bool:
    """Whether it is an array of numbers or booleans, unlike a random key or a mutable array."""
    plain = isinstance(var.aval, jax.core.ShapedArray)
    return plain and any(jnp.issubdtype(var.aval.dtype, x) for x in (jnp.number, jnp.bool_))


def by_rows(equation: Equation) -> list[int] | None:
    """The positions of the operands whose rows go one by one into those of the result.

    Each row needs all of any other operand. None if the equation does not work row by row.
    """
    name, params = equation.primitive.name, equation.params
    if len(equation.outvars) != 1 or not (result := shape(equation.outvars[0])):
        return None
    tall = [i for i, x in enumerate(equation.invars) if shape(x)[:1] == result[:1]]
    if name in ELEMENTWISE or name == "iota":
        return tall
    if name == "broadcast_in_dim":
        return tall if 0 in params["broadcast_dimensions"] else []
    if name == "reshape":
        return [0] if params["dimensions"] is None and shape(equation.invars[0]) else None
    if name == "dot_general":
        (summed, _), paired = params["dimension_numbers"]
        if not paired[0]:
            return None if 0 in summed else [0]
        return [0, 1] if paired[0][0] == paired[1][0] == 0 else None
    if name == "slice":
        return tall or None
    if name == "pad":
        return None if any(params["padding_config"][0]) else [0]
    if name == "transpose":
        return None if params["permutation"][0] else [0]
    if name == "concatenate":
        return tall if params["dimension"] else None
    if name in _REDUCTIONS or name in ("squeeze", "rev", "argmax", "argmin"):
        return None if 0 in params["axes" if "axes" in params else "dimensions"] else [0]
    return None


def formula(equation: Equation, operands: list[Formula]) -> Formula:
    """The idle rows of the result of an equation that works `by_rows`."""
    name = equation.primitive.name
    if name in ELEMENTWISE:
        return idle.elementwise(equation, operands)
    if name == "dot_general":
        return {} if {} in operands else None
    if name in ("iota", "argmax", "argmin") or any(x != operands[0] for x in operands):
        return None
    if name in REARRANGING and shape(equation.invars[0]) == shape(equation.outvars[0]):
        return operands[0]
    if idle.constant(operands[0]) is None or (name == "reduce_sum" and operands[0]):
        return None
    return operands[0]


def on_rows(equation: Equation, operands: Sequence[Any], picked: Picked) -> Array:
    """The `picked` rows of its result, from those of its operands."""
    name, params = equation.primitive.name, equation.params
    result: Any = equation.outvars[0].aval
    # A table that has been flattened has several entries for each of its rows.
    size = len(picked.ids) * (result.shape[0] // picked.table.shape[0]), *result.shape[1:]
    sharding, operands = picked.sharding(result), [*map(picked.admit, operands)]
    if name in COPIES:
        rows = operands[0]
    elif name == "iota" and params["dimension"] == 0:
        rows = lax.broadcast_in_dim(picked.ids.astype(result.dtype), size, (0,))
    elif name == "iota":
        rows = lax.broadcasted_iota(result.dtype, size, params["dimension"])
    elif name == "broadcast_in_dim":
        rows = lax.broadcast_in_dim(operands[0], size, params["broadcast_dimensions"])
    elif name == "reshape":
        rows = lax.reshape(operands[0], size, out_sharding=sharding)
    else:
        changes = {key: sharding for key in ("sharding", "out_sharding") if params.get(key)}
        if name == "slice":
            changes["limit_indices"] = size[0], *params["limit_indices"][1:]  # type: ignore[assignment]
        rows = _bind(equation, operands, **changes)
    return picked.fit(rows, result)


def _bind(equation: Equation, operands: Sequence[Any], **changes: Any) -> Array:
    if jax.sharding.get_abstract_mesh().manual_axes:
        operands = [vary_like(x, *operands) for x in operands]
    return equation.primitive.bind(*operands, **equation.params | changes)


def over_rows(equation: Equation, operands: list[Formula]) -> list[int] | None:
    """The positions of the operands whose rows it reduces, if the idle ones need not be read."""
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        summed = list(zip(*params["dimension_numbers"][0], strict=True))
        return [0, 1] if (0, 0) in summed and {} in operands else None
    if name in ("reduce_and", "reduce_or") and dtype(equation.invars[0]) != jnp.bool_:
        return None
    known = name in _REDUCTIONS and 0 in params["axes"] and idle.number(operands[0]) is not None
    return [0] if known else None


def reduced(equation: Equation, rows: Sequence[Array], picked: Picked, idle_value: Any) -> Array:
    """The result of a reduction `over_rows`, from the only rows that may not be idle."""
    name, kind, height = equation.primitive.name, rows[0].dtype, picked.table.shape[0]
    real = picked.ids >= 0
    if len(rows[0]) != len(real):  # The table has been flattened.
        real = jnp.broadcast_to(real[:, None], (len(real), len(rows[0]) // len(real)))
        real = lax.reshape(real, (real.size,), out_sharding=picked.sharding(jax.typeof(picked.ids)))
    neutral = _neutral(name, kind)
    masked = [jnp.where(along_rows(real, x), x, jnp.asarray(neutral, x.dtype)) for x in rows]
    result = _bind(equation, masked)
    if name == "dot_general" or idle_value == neutral:
        return result
    idle_rows, value = height - (picked.ids >= 0).sum(), jnp.asarray(idle_value, kind)
    if name == "reduce_sum":
        in_a_row = (
            math.prod(shape(equation.invars[0])[i] for i in equation.params["axes"]) // height
        )
        value *= idle_rows.astype(kind) * in_a_row
    return jnp.where(idle_rows > 0, _REDUCTIONS[name](result, value), result)


def _neutral(name: str, dtype: Any) -> Any:
    if name not in ("reduce_max", "reduce_min") or dtype == jnp.bool_:
        return name in ("reduce_and", "reduce_min")
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if name == "reduce_max" else jnp.iinfo(dtype).max
    return -math.inf if name == "reduce_max" else math.inf
