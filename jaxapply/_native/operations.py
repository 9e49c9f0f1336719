"""Which equations a loop can compute. Whatever is not listed here stays in XLA."""

import math
from functools import cache

from jax import lax
from jax.extend.core import primitives

from .._jaxpr import Equation, Var, shape
from . import elementwise

# The parameters that are understood, or make no difference. Any other must be None.
_PARAMETERS = {"y", "axes", "dimensions", "start_indices", "limit_indices", "strides", "shape"}
_PARAMETERS |= {"broadcast_dimensions", "new_dtype", "weak_type", "sharding", "out_sharding"}
_PARAMETERS |= {"out_dtype", "dtype", "dimension", "new_sizes"}
WIDEST = 4096  # A loop's running sums would lose accuracy on a longer row or bag.
_name = cache(str)  # NumPy is slow to name a dtype.


def dtype(var: Var) -> str:
    """The name of its dtype. A token has none."""
    return _name(getattr(var.aval, "dtype", None))


def width(var: Var) -> int:
    return math.prod(shape(var)[1:])


def has_rows(table: Var, ids: Var) -> bool:
    """Whether a loop can visit rows of this table at these ids."""
    fit = elementwise.holds(dtype(table)) and dtype(ids) == "int32" and len(shape(ids)) == 1
    return fit and 0 not in shape(table) + shape(ids)


def known_name(equation: Equation) -> str | None:
    """The name of a primitive of JAX's own, if no unknown parameter may change its meaning."""
    primitive, name = equation.primitive, equation.primitive.name
    own = primitive in (getattr(lax, f"{name}_p", None), primitives.add_jaxvals_p)
    usual = all(key in _PARAMETERS or x is None for key, x in equation.params.items())
    if not usual or not (own or name == "stop_gradient"):
        return None
    return "add" if name == "add_any" else name


def operation(equation: Equation) -> str | None:
    """The name by which a loop knows an equation on arrays, if it does. Scalars stay in XLA."""
    name, result = known_name(equation), equation.outvars[0]
    if name is None or not shape(result) or 0 in shape(result):
        return None
    column = shape(result)[0], *(1 for _ in shape(result)[1:])
    shapes = [(), column, (1, *shape(result)[1:]), (1,) * len(column), shape(result)]
    if name == "broadcast_in_dim":
        axes = equation.params["broadcast_dimensions"]
        shapes = [*shapes, column[:1]] if axes == tuple(range(len(axes))) else []
    if any(shape(x) not in shapes for x in equation.invars):
        return None
    if name == "integer_pow":
        name = {1: "copy", 2: "square"}.get(equation.params["y"], name)
    if name in ("broadcast_in_dim", "copy", "stop_gradient"):
        return "identity" if elementwise.holds(dtype(result)) else None
    known = equation.invars and elementwise.knows(
        name, [*map(dtype, equation.invars)], dtype(result)
    )
    return name if known else None


def row_operation(equation: Equation) -> str | None:
    """The same for an equation that makes one value of each row, which only a loop at ids knows."""
    name = known_name(equation)
    if name not in ("reduce_sum", "reduce_or", "reduce_and", "slice", "squeeze"):
        return None
    (x,), (result,) = equation.invars, equation.outvars
    keeps_rows = shape(result) and shape(x)[0] == shape(result)[0]
    if not keeps_rows or 0 in equation.params.get("axes", ()) or width(result) != 1:
        return None
    kinds = ("bool",) if name in ("reduce_or", "reduce_and") else ("float32", "float64")
    if dtype(x) not in kinds or not 0 < width(x) <= WIDEST:
        return None
    if name == "slice":
        return "column" if len(shape(x)) == 2 else None
    return "identity" if width(x) == 1 else name
