"""The rules of the primitives that rearrange the elements within each row, or make them up."""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from ..._jaxpr import Equation, dtype, shape
from ..ledger.formulas import Formula
from ..selection import RowSelection
from . import moves
from .accesses import static_access
from .rule import (
    IdleRows,
    PrimitiveRule,
    as_tall_as_the_result,
    bind_on_selection,
    keeps_a_constant,
    selected_shape,
    shared_bounds,
    unless_first_axis_in,
)


def _rearranging(by_rows: Any, formula: Any = keeps_a_constant, **others: Any) -> PrimitiveRule:
    """The rule of a primitive each of whose elements is one of its operands'."""
    return PrimitiveRule(by_rows, formula, bounds=shared_bounds, **others)


def _kept_if_in_place(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    """Any formula survives a reshape or a broadcast that moves no element."""
    (operand,), (result,) = equation.invars, equation.outvars
    axes = list(equation.params.get("broadcast_dimensions", ()))
    if shape(operand) == shape(result) and axes == sorted(axes):
        return operands[0].formula
    return keeps_a_constant(equation, operands)


def _broadcast_by_rows(equation: Equation) -> list[int] | None:
    axes = tuple(equation.params["broadcast_dimensions"])
    if len(equation.invars) > 1:  # The others are sizes that are not known yet.
        return None
    height = shape(equation.outvars[0])[0]
    if 0 not in axes or shape(equation.invars[0])[axes.index(0)] != height:
        return []
    return [0] if axes[0] == 0 else None


def _broadcast_on_rows(equation: Equation, operands: Sequence[Any], rows: RowSelection) -> Array:
    axes = equation.params["broadcast_dimensions"]
    return lax.broadcast_in_dim(operands[0], selected_shape(equation, rows), axes)


def _reshape_by_rows(equation: Equation) -> list[int] | None:
    keeps_the_order = equation.params["dimensions"] is None
    return [0] if keeps_the_order and shape(equation.invars[0]) else None


def _reshape_on_rows(equation: Equation, operands: Sequence[Any], rows: RowSelection) -> Array:
    sharding = rows.sharding_for(equation.outvars[0].aval)
    return lax.reshape(operands[0], selected_shape(equation, rows), out_sharding=sharding)


def _counts_rows(equation: Equation) -> bool:
    return equation.params["dimension"] == 0


def _iota_on_rows(equation: Equation, _: Sequence[Any], rows: RowSelection) -> Array:
    size, result_type = selected_shape(equation, rows), dtype(equation.outvars[0])
    if _counts_rows(equation):
        return lax.broadcast_in_dim(rows.ids.astype(result_type), size, (0,))
    return lax.broadcasted_iota(result_type, size, equation.params["dimension"])


def _slice_on_rows(equation: Equation, operands: Sequence[Any], rows: RowSelection) -> Array:
    limits = selected_shape(equation, rows)[0], *equation.params["limit_indices"][1:]
    return bind_on_selection(equation, operands, rows, limit_indices=limits)


def _pad_by_rows(equation: Equation) -> list[int] | None:
    return None if any(equation.params["padding_config"][0]) else [0]


def _transpose_by_rows(equation: Equation) -> list[int] | None:
    return [0] if equation.params["permutation"][0] == 0 else None


RULES: dict[str, PrimitiveRule] = {
    "broadcast_in_dim": _rearranging(
        _broadcast_by_rows, _kept_if_in_place, on_rows=_broadcast_on_rows, is_light=True
    ),
    "reshape": _rearranging(
        _reshape_by_rows, _kept_if_in_place, on_rows=_reshape_on_rows, is_light=True
    ),
    "squeeze": _rearranging(unless_first_axis_in("dimensions"), is_light=True),
    "rev": _rearranging(unless_first_axis_in("dimensions")),
    "concatenate": _rearranging(unless_first_axis_in("dimension"), moves=moves.of_concatenate),
    "transpose": _rearranging(_transpose_by_rows),
    "slice": _rearranging(
        lambda x: as_tall_as_the_result(x) or None,
        on_rows=_slice_on_rows,
        access=static_access,
        moves=moves.of_slice,
    ),
    "pad": _rearranging(_pad_by_rows, access=static_access, moves=moves.of_pad),
    "iota": PrimitiveRule(
        lambda _: [], on_rows=_iota_on_rows, tells_rows_apart=_counts_rows, is_light=True
    ),
}
