"""The rules of the primitives that reduce along each row, or over all the rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._jaxpr import Equation, dtype
from ..ledger.formulas import Formula
from . import bounds
from .bounds import Bounds
from .elementwise import finite_factors_of_zero
from .rule import (
    IdleRows,
    PrimitiveRule,
    Reduction,
    keeps_a_constant,
    keeps_zero,
    shared_bounds,
    unless_along_rows,
)


def _is_over_rows(equation: Equation) -> bool:
    return 0 in equation.params["axes"]


def _is_a_test_over_rows(equation: Equation) -> bool:
    return _is_over_rows(equation) and dtype(equation.invars[0]) == jnp.bool_


def _sum_with_repeats(total: Array, row: Array, count: Array) -> Array:
    return total + row * count.astype(row.dtype)


def _idempotent(combine: Callable[[Array, Array], Array]) -> Any:
    return lambda total, row, _: combine(total, row)


def _extreme(is_largest: bool) -> Callable[[Any], Any]:
    """From a dtype, its largest or its smallest element."""

    def extreme(kind: Any) -> Any:
        if kind == jnp.bool_:
            return is_largest
        if jnp.issubdtype(kind, jnp.integer):
            return jnp.iinfo(kind).max if is_largest else jnp.iinfo(kind).min
        return math.inf if is_largest else -math.inf

    return extreme


def _picking(applies: Any, neutral: Any, combine: Any) -> PrimitiveRule:
    """The rule of a reduction that gives the same for one element as for many copies of it."""
    return PrimitiveRule(
        unless_along_rows("axes"),
        keeps_a_constant,
        bounds=shared_bounds,
        reduction=Reduction(applies, neutral, _idempotent(combine)),
    )


def _sum_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    return bounds.of_sum(operands[0].bounds, operands[0].bounds)


def _dot_by_rows(equation: Equation) -> list[int] | None:
    (summed, _), (left_batch, right_batch) = equation.params["dimension_numbers"]
    if not left_batch:
        return None if 0 in summed else [0]
    return [0, 1] if left_batch[0] == right_batch[0] == 0 else None


def _dot_formula(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    return {} if any(x.is_zero for x in operands) else None


def _dot_is_over_rows(equation: Equation) -> bool:
    summed, _ = equation.params["dimension_numbers"]
    return (0, 0) in zip(*summed, strict=True)


RULES: dict[str, PrimitiveRule] = {
    "reduce_sum": PrimitiveRule(
        unless_along_rows("axes"),
        keeps_zero,
        bounds=_sum_bounds,
        reduction=Reduction(_is_over_rows, lambda _: 0, _sum_with_repeats),
    ),
    "reduce_max": _picking(_is_over_rows, _extreme(is_largest=False), jnp.maximum),
    "reduce_min": _picking(_is_over_rows, _extreme(is_largest=True), jnp.minimum),
    "reduce_and": _picking(_is_a_test_over_rows, lambda _: True, jnp.logical_and),
    "reduce_or": _picking(_is_a_test_over_rows, lambda _: False, jnp.logical_or),
    "argmax": PrimitiveRule(unless_along_rows("axes")),
    "argmin": PrimitiveRule(unless_along_rows("axes")),
    "dot_general": PrimitiveRule(
        _dot_by_rows,
        _dot_formula,
        bounds=lambda _, operands: bounds.of_arithmetic(*(x.bounds for x in operands)),
        ignores=finite_factors_of_zero,
        reduction=Reduction(_dot_is_over_rows, lambda _: 0, _sum_with_repeats),
    ),
}
