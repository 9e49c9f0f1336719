"""The rules of the primitives that combine the elements within each row, or over all the rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._jaxpr import Equation, dtype, shape
from ..ledger.formulas import Formula
from .bounds import FINITE, Bounds, of_function
from .elementwise import finite_factors_of_zero, tried
from .rule import (
    IdleRows,
    PrimitiveRule,
    Reduction,
    keeps_a_constant,
    keeps_zero,
    shared_bounds,
    unless_first_axis_in,
)


def _is_over_rows(equation: Equation) -> bool:
    return 0 in equation.params["axes"]


def _is_a_test_over_rows(equation: Equation) -> bool:
    return _is_over_rows(equation) and dtype(equation.invars[0]) == jnp.bool_


def _sum_with_repeats(total: Array, row: Array, count: Array) -> Array:
    is_half = jnp.issubdtype(row.dtype, jnp.floating) and row.dtype.itemsize < 4
    wide = jnp.float32 if is_half else row.dtype  # A count can be infinite in float16.
    return (total.astype(wide) + row.astype(wide) * count.astype(wide)).astype(total.dtype)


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
        unless_first_axis_in("axes"),
        keeps_a_constant,
        bounds=shared_bounds,
        reduction=Reduction(applies, neutral, _idempotent(combine)),
    )


def _sum_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    """A sum of many terms can be of the same kinds as a sum of two."""
    if 0 in shape(equation.invars[0]):
        return Bounds.of_values(0)
    result = dtype(equation.outvars[0])
    if not jnp.issubdtype(result, jnp.inexact):
        return FINITE
    return of_function(np.add, [operands[0].bounds] * 2, [result] * 2, result)


def _dot_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    products = replace(operands[0], bounds=tried(np.multiply)(equation, operands))
    return _sum_bounds(equation, [products])


def _dot_by_rows(equation: Equation) -> list[int] | None:
    (summed, _), (left_batch, right_batch) = equation.params["dimension_numbers"]
    if not left_batch:
        return None if 0 in summed else [0]
    return [0, 1] if left_batch[0] == right_batch[0] == 0 else None


def _dot_formula(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    is_plainly_nan = any(x.number is not None and not np.isfinite(x.number) for x in operands)
    return {} if any(x.is_zero for x in operands) and not is_plainly_nan else None


def _dot_is_over_rows(equation: Equation) -> bool:
    summed, _ = equation.params["dimension_numbers"]
    return (0, 0) in zip(*summed, strict=True)


RULES: dict[str, PrimitiveRule] = {
    "reduce_sum": PrimitiveRule(
        unless_first_axis_in("axes"),
        keeps_zero,
        bounds=_sum_bounds,
        reduction=Reduction(_is_over_rows, lambda _: 0, _sum_with_repeats),
    ),
    "reduce_max": _picking(_is_over_rows, _extreme(is_largest=False), jnp.maximum),
    "reduce_min": _picking(_is_over_rows, _extreme(is_largest=True), jnp.minimum),
    "reduce_and": _picking(_is_a_test_over_rows, lambda _: True, jnp.logical_and),
    "reduce_or": _picking(_is_a_test_over_rows, lambda _: False, jnp.logical_or),
    "argmax": PrimitiveRule(unless_first_axis_in("axes")),
    "argmin": PrimitiveRule(unless_first_axis_in("axes")),
    "dot_general": PrimitiveRule(
        _dot_by_rows,
        _dot_formula,
        bounds=_dot_bounds,
        ignores=finite_factors_of_zero,
        reduction=Reduction(_dot_is_over_rows, lambda _: 0, _sum_with_repeats),
    ),
}
