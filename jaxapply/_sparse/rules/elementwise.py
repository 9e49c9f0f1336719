"""The rules of the primitives that work on each element alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._jaxpr import Equation, dtype
from ..ledger import formulas
from ..ledger.coefficients import Coefficient
from ..ledger.formulas import Formula
from . import bounds
from .bounds import FINITE, UNBOUNDED, Bounds
from .rule import Certainty, IdleRows, PrimitiveRule, as_tall_as_the_result

_Fold = Callable[..., Any]
"""From an equation and a NumPy scalar for each operand, its result."""
_FormulaRule = Callable[[Equation, Sequence[IdleRows]], Formula | None]
_BoundsRule = Callable[[Equation, Sequence[IdleRows]], Bounds]


def _by_jax(equation: Equation, *scalars: np.ndarray) -> Any:
    """Folds any primitive, at the price of compiling it."""
    with jax.core.eval_context(), jax.set_mesh(None), jax.debug_nans(False), jax.debug_infs(False):
        return equation.primitive.bind(*scalars, **equation.params)


def _by_numpy(function: Callable[..., Any]) -> _Fold:
    return lambda _, *scalars: function(*scalars)


def _elementwise(
    fold: _Fold = _by_jax,
    formula: _FormulaRule = lambda *_: None,
    bounds: _BoundsRule = lambda *_: UNBOUNDED,
    **others: Any,
) -> PrimitiveRule:
    """The rule of a primitive that has this `formula` unless all its operands can be folded."""

    def formula_or_number(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
        if all(x.number is not None for x in operands):
            return _folded(fold, equation, operands)
        return formula(equation, operands)

    return PrimitiveRule(
        as_tall_as_the_result, formula_or_number, bounds=bounds, is_light=True, **others
    )


def _folded(fold: _Fold, equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    """The constant that an equation makes of constants.

    Some rows of a loose operand may be NaN instead. If those would give another number, as in a
    test for NaN, there is no formula.
    """
    types = [dtype(x) for x in equation.invars]

    def result_for(numbers: Sequence[Any]) -> Any:
        with np.errstate(all="ignore"):
            value = fold(equation, *map(np.asarray, numbers, types))
            return np.asarray(value).astype(dtype(equation.outvars[0])).item()

    result = result_for([x.number for x in operands])
    for position, operand in enumerate(operands):
        if operand.certainty is Certainty.LOOSE and jnp.issubdtype(types[position], jnp.inexact):
            numbers = [np.nan if i == position else x.number for i, x in enumerate(operands)]
            otherwise = result_for(numbers)
            if otherwise != result and not np.isnan(otherwise):
                return None
    return formulas.uniform(Coefficient(result))


def _on_floats(function: Callable[..., Formula | None]) -> _FormulaRule:
    """Arithmetic on known formulas. Integers wrap and truncate, so none on them is followed."""

    def formula(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
        given = [x.formula for x in operands]
        result = None if None in given else function(*given)
        return _if_followed(equation, result, given)

    return formula


def _if_followed(
    equation: Equation, result: Formula | None, operands: Sequence[Formula | None]
) -> Formula | None:
    is_float = jnp.issubdtype(dtype(equation.outvars[0]), jnp.floating)
    return result if is_float or result in operands else None


def _bounded(function: Callable[..., Bounds]) -> _BoundsRule:
    return lambda _, operands: function(*(x.bounds for x in operands))


_ARITHMETIC = _bounded(bounds.of_arithmetic)
_SQUASHING = _bounded(bounds.of_squashing)


def _unchanged(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    return operands[0].formula


def _same_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    return operands[0].bounds


def _product(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    if any(x.is_zero for x in operands):
        return {}
    return _on_floats(formulas.multiply)(equation, operands)


def finite_factors_of_zero(equation: Equation, operands: Sequence[IdleRows]) -> list[int]:
    """For `ignores`: a factor that differs between rows does not matter beside one of zero."""
    if not any(x.is_zero and x.certainty >= Certainty.ALIKE for x in operands):
        return []
    loose = (i for i, x in enumerate(operands) if x.certainty is Certainty.LOOSE)
    return [i for i in loose if operands[i].bounds.is_finite]


def _divided(equation: Equation, a: np.ndarray, b: np.ndarray) -> Any:
    return a / b if jnp.issubdtype(a.dtype, jnp.inexact) else _by_jax(equation, a, b)


def _quotient(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    return {} if operands[0].is_zero else _on_floats(formulas.divide)(equation, operands)


def _quotient_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    a, b = operands
    if b.certainty is Certainty.ALIKE:  # Should it be zero, the batch's own rows show that too.
        return bounds.of_arithmetic(a.bounds, b.bounds)
    return bounds.of_quotient(a.bounds, b.bounds)


def _safe_divisor_of_zero(equation: Equation, operands: Sequence[IdleRows]) -> list[int]:
    a, b = operands
    is_ignored = a.is_zero and b.certainty is Certainty.LOOSE and b.bounds.is_safe_divisor
    return [1] if is_ignored else []


def _power(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    return operands[0].formula if equation.params["y"] == 1 else None


def _power_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    exponent, base = equation.params["y"], operands[0].bounds
    if exponent < 0:
        return UNBOUNDED
    return bounds.of_arithmetic(base) if exponent % 2 else bounds.of_size(base)


def _converted(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    old, new = dtype(equation.invars[0]), dtype(equation.outvars[0])
    given = operands[0].formula
    return _if_followed(equation, formulas.convert(given, old, new), [given])


def _converted_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    old, new = dtype(equation.invars[0]), dtype(equation.outvars[0])
    given = operands[0].bounds
    # A narrower type may turn a small number into zero.
    return (
        given
        if np.can_cast(old, new, "same_kind") and new.itemsize >= 4
        else bounds.of_arithmetic(given)
    )


def _selected(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    given = [x.formula for x in operands]
    return _if_followed(equation, formulas.select(*given), given)


def _unselected(equation: Equation, operands: Sequence[IdleRows]) -> list[int]:
    which, *cases = operands
    if which.number is not None:
        return [i + 1 for i in range(len(cases)) if i != which.number]
    are_the_same = all(
        x.certainty is Certainty.EXACT and x.number == cases[0].number for x in cases
    )
    return [0] if are_the_same else []


def _selected_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    which, *cases = operands
    if which.number is not None:
        return cases[int(which.number)].bounds
    own = [x.bounds for x in cases]
    if which.bounds.guard:  # As in `where(x == 0, 1, x)`.
        guarded, outcome = which.bounds.guard
        if equation.invars[1 + outcome] is guarded:
            own[outcome] = replace(own[outcome], is_nonzero=True)
    return Bounds.of_any(own)


def _guard(nonzero_if: bool) -> _BoundsRule:
    """The bounds of a comparison whose first operand is not zero at this outcome against zero."""

    def guard(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
        is_against_zero = operands[1].is_zero and operands[1].certainty is Certainty.EXACT
        return replace(FINITE, guard=(equation.invars[0], nonzero_if) if is_against_zero else None)

    return guard


def _greater(equation: Equation, operands: Sequence[IdleRows]) -> Formula:
    return formulas.greater(operands[0].formula, operands[1].formula)


def _less(equation: Equation, operands: Sequence[IdleRows]) -> Formula:
    return formulas.greater(operands[1].formula, operands[0].formula)


def _both(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    return {} if any(x.is_zero for x in operands) else None


def _beside_false(equation: Equation, operands: Sequence[IdleRows]) -> list[int]:
    a, b = operands
    return [1] if a.is_zero else [0] if b.is_zero else []


def _beside_true(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    """`True & test` is that test."""
    others = [x.bounds for x in operands if x.number is not True]
    return others[0] if len(others) == 1 else FINITE


def _numpy(function: Callable[..., Any], *rules: Any, **others: Any) -> PrimitiveRule:
    """An elementwise rule that folds with NumPy, as the primitives in most optimizers do."""
    return _elementwise(_by_numpy(function), *rules, **others)


_add = _numpy(np.add, _on_floats(formulas.add), _bounded(bounds.of_sum))
_copy = partial(_numpy, np.asarray, _unchanged, _same_bounds, is_copy=True)

RULES: dict[str, PrimitiveRule] = {
    "add": _add,
    "add_any": _add,
    "sub": _numpy(np.subtract, _on_floats(formulas.subtract), _ARITHMETIC),
    "neg": _numpy(np.negative, _on_floats(formulas.negate), _ARITHMETIC),
    "mul": _numpy(
        np.multiply, _product, _bounded(bounds.of_product), ignores=finite_factors_of_zero
    ),
    "div": _elementwise(_divided, _quotient, _quotient_bounds, ignores=_safe_divisor_of_zero),
    "sqrt": _numpy(np.sqrt, _on_floats(formulas.sqrt), _bounded(bounds.of_sqrt)),
    "rsqrt": _numpy(
        lambda x: 1 / np.sqrt(x), _on_floats(formulas.rsqrt), _bounded(bounds.of_rsqrt)
    ),
    "sign": _numpy(np.sign, _on_floats(formulas.sign), _SQUASHING),
    "max": _numpy(np.maximum, _on_floats(formulas.maximum), _bounded(bounds.of_maximum)),
    "min": _numpy(np.minimum, _on_floats(formulas.minimum), _ARITHMETIC),
    "clamp": _numpy(lambda low, x, high: np.minimum(np.maximum(x, low), high), bounds=_ARITHMETIC),
    "abs": _numpy(np.abs, bounds=_bounded(bounds.of_size)),
    "square": _numpy(np.square, bounds=_bounded(bounds.of_size)),
    "integer_pow": _elementwise(
        lambda equation, x: np.power(x, equation.params["y"]), _power, _power_bounds
    ),
    "pow": _numpy(np.power),
    "convert_element_type": _numpy(np.asarray, _converted, _converted_bounds),
    "select_n": _numpy(
        lambda which, *cases: cases[int(which)], _selected, _selected_bounds, ignores=_unselected
    ),
    "eq": _numpy(np.equal, bounds=_guard(nonzero_if=False)),
    "ne": _numpy(np.not_equal, bounds=_guard(nonzero_if=True)),
    "gt": _numpy(np.greater, _greater, _guard(nonzero_if=True)),
    "ge": _numpy(np.greater_equal, _greater),
    "lt": _numpy(np.less, _less),
    "le": _numpy(np.less_equal, _less),
    "is_finite": _numpy(np.isfinite),
    "and": _numpy(np.bitwise_and, _both, _beside_true, ignores=_beside_false),
    "or": _numpy(np.bitwise_or),
    "xor": _numpy(np.bitwise_xor),
    "not": _numpy(np.invert),
    **{name: _numpy(getattr(np, name), bounds=_ARITHMETIC) for name in ("real", "imag", "conj")},
    **{name: _numpy(getattr(np, name)) for name in ("exp", "log", "floor")},
}

_COPIES = "copy stop_gradient name reshard sharding_constraint pvary"
# These are finite wherever their operands are.
_FINITE = "sin cos sinpi cospi asinh cbrt ceil round one_minus_square fma fmuladd complex"
_SQUASHED = "tanh logistic erf erfc atan atanpi"
_OTHERS = """
    acos acosh acospi asin asinpi atan2 atan2pi atanh bessel_i0e bessel_i1e clz cosh digamma eq_to
    erf_inv exp2 exp2m1 expm1 igamma igamma_grad_a igammac le_to lgamma log1p log2 log2p1 lt_to
    mulhi nextafter polygamma polynomial population_count reduce_precision
    regularized_incomplete_beta rem shift_left shift_right_arithmetic shift_right_logical sinh tan
    tanpi zeta
"""
RULES |= {name: _copy() for name in _COPIES.split()}
RULES |= dict.fromkeys(_FINITE.split(), _elementwise(bounds=_ARITHMETIC))
RULES |= dict.fromkeys(_SQUASHED.split(), _elementwise(bounds=_SQUASHING))
RULES |= dict.fromkeys(_OTHERS.split(), _elementwise())
# It may add or drop a last axis, so a scalar would not stand for its operand.
RULES["bitcast_convert_type"] = PrimitiveRule(as_tall_as_the_result, is_light=True)
