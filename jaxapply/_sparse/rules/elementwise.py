"""The rules of the primitives that work on each element alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._jaxpr import Equation, Var, dtype, outside_all_traces
from ..ledger import formulas
from ..ledger.coefficients import Coefficient
from ..ledger.formulas import Formula
from . import bounds
from .bounds import FINITE, TRUE_OR_FALSE, UNBOUNDED, Bounds, Kind
from .rule import Certainty, IdleRows, PrimitiveRule, as_tall_as_the_result

_Fold = Callable[..., Any]
"""From an equation and a NumPy scalar for each operand, its result."""
_FormulaRule = Callable[[Equation, Sequence[IdleRows]], Formula | None]
_BoundsRule = Callable[[Equation, Sequence[IdleRows]], Bounds]


def _by_jax(equation: Equation, *scalars: np.ndarray) -> Any:
    """Folds any primitive, at the price of compiling it."""
    with outside_all_traces():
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

    def bounds_in_its_dtype(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
        found = bounds(equation, operands)
        return found if _is_inexact(equation.outvars[0]) else found.without(~FINITE.kinds)

    return PrimitiveRule(
        as_tall_as_the_result,
        formula_or_number,
        bounds=bounds_in_its_dtype,
        is_elementwise=True,
        is_light=True,
        **others,
    )


def _is_inexact(var: Var) -> bool:
    return jnp.issubdtype(dtype(var), jnp.inexact)


def _is_exactly(operand: IdleRows, number: Any) -> bool:
    """Whether it is that number even if some scalar is not finite, which a formula presumes."""
    return operand.certainty is Certainty.EXACT and operand.number == number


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


def tried(function: Callable[..., Any], wraps: bool = True) -> _BoundsRule:
    """For `bounds`: what a NumPy function gives for numbers like the operands'.

    If it `wraps` around on integers, as arithmetic does, nothing is claimed for those.
    """

    def rule(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
        result, types = equation.outvars[0], [dtype(x) for x in equation.invars]
        if wraps and not _is_inexact(result):
            return FINITE
        given = [x.bounds for x in operands]
        return bounds.of_function(function, given, types[: len(given)], dtype(result))

    return rule


def _of_a_root(function: Callable[..., Any]) -> _BoundsRule:
    def rule(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
        radicand = replace(operands[0], bounds=bounds.as_a_radicand(operands[0].bounds))
        return tried(function)(equation, [radicand])

    return rule


def _of_a_wave(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    """For `bounds`: it is finite at every finite real number, as `sin` is."""
    is_real = jnp.issubdtype(dtype(equation.outvars[0]), jnp.floating)
    given = operands[0].bounds
    return Bounds.of_any([given, FINITE]) if is_real and given.is_finite else UNBOUNDED


def _of_a_test(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    return TRUE_OR_FALSE


def _unchanged(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    return operands[0].formula


def _same_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    return operands[0].bounds


def _product(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    if any(x.is_zero for x in operands):
        return {}
    return _on_floats(formulas.multiply)(equation, operands)


def _product_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    if equation.invars[0] is equation.invars[1]:
        return tried(np.square)(equation, operands[:1])
    return tried(np.multiply)(equation, operands)


def _is_zero_or_nan(operand: IdleRows) -> bool:
    """Whether its idle rows are all zero or all NaN, unlike those of `isnan(0 * scalar)`."""
    return operand.is_zero and operand.certainty >= Certainty.ALIKE and operand.bounds.is_zero


def finite_factors_of_zero(equation: Equation, operands: Sequence[IdleRows]) -> list[int]:
    """For `ignores`: a factor that differs between rows does not matter beside one of zero."""
    if not any(map(_is_zero_or_nan, operands)):
        return []
    loose = (i for i, x in enumerate(operands) if x.certainty is Certainty.LOOSE)
    return [i for i in loose if operands[i].bounds.is_finite]


def _divided(equation: Equation, a: np.ndarray, b: np.ndarray) -> Any:
    return a / b if jnp.issubdtype(a.dtype, jnp.inexact) else _by_jax(equation, a, b)


def _quotient(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    a, b = operands
    # For integers, XLA makes -1 of 0 / 0.
    if a.is_zero and (_is_inexact(equation.outvars[0]) or b.bounds.is_safe_divisor):
        return {}
    return None if a.is_zero else _on_floats(formulas.divide)(equation, operands)


def _quotient_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    a, b = operands
    if b.certainty is Certainty.ALIKE and not b.bounds.is_zero:
        b = replace(b, bounds=replace(b.bounds.without(Kind.ZERO), is_presumed=True))
    return tried(np.divide)(equation, [a, b])


def _safe_divisor_of_zero(equation: Equation, operands: Sequence[IdleRows]) -> list[int]:
    a, b = operands
    is_ignored = _is_zero_or_nan(a) and b.certainty is Certainty.LOOSE and b.bounds.is_safe_divisor
    return [1] if is_ignored else []


def _power(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    return operands[0].formula if equation.params["y"] == 1 else None


@cache
def _to_the(exponent: int) -> Callable[..., Any]:
    return lambda x: np.power(x, exponent)


def _power_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    return tried(_to_the(equation.params["y"]))(equation, operands)


def _cast(equation: Equation, x: np.ndarray) -> Any:
    """Folds a conversion. Where NumPy would wrap a float around, XLA stops at the last integer."""
    new = dtype(equation.outvars[0])
    is_plain = jnp.issubdtype(new, jnp.floating) and x.dtype.kind != "c"
    return x if is_plain or np.can_cast(x.dtype, new) else _by_jax(equation, x)


def _converted(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    old, new = dtype(equation.invars[0]), dtype(equation.outvars[0])
    given = operands[0].formula
    return _if_followed(equation, formulas.convert(given, old, new), [given])


def _converted_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    old, new = dtype(equation.invars[0]), dtype(equation.outvars[0])
    if np.can_cast(old, new) and new.kind != "c":
        return operands[0].bounds
    return tried(np.asarray if new.kind == "c" else np.real)(equation, operands)


def _selected(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    given = [x.formula for x in operands]
    return _if_followed(equation, formulas.select(*given), given)


def _unselected(equation: Equation, operands: Sequence[IdleRows]) -> list[int]:
    which, *cases = operands
    if which.certainty is Certainty.EXACT:
        return [i + 1 for i in range(len(cases)) if i != which.number]
    return [0] if all(_is_exactly(x, cases[0].number) for x in cases) else []


def _selected_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    which, *cases = operands
    if which.certainty is Certainty.EXACT:
        return cases[int(which.number)].bounds
    own = [x.bounds for x in cases]
    if which.bounds.guard:  # As in `where(x == 0, 1, x)`.
        guarded, outcome = which.bounds.guard
        if equation.invars[1 + outcome] is guarded:
            own[outcome] = own[outcome].without(Kind.ZERO)
    return Bounds.of_any(own)


def _guard(nonzero_if: bool) -> _BoundsRule:
    """The bounds of a comparison whose first operand is not zero at this outcome against zero."""

    def guard(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
        if not _is_exactly(operands[1], 0):
            return TRUE_OR_FALSE
        return replace(TRUE_OR_FALSE, guard=(equation.invars[0], nonzero_if))

    return guard


def _greater(equation: Equation, operands: Sequence[IdleRows]) -> Formula:
    return formulas.greater(operands[0].formula, operands[1].formula)


def _less(equation: Equation, operands: Sequence[IdleRows]) -> Formula:
    return formulas.greater(operands[1].formula, operands[0].formula)


def _both(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    return {} if any(x.is_zero for x in operands) else None


def _beside_false(equation: Equation, operands: Sequence[IdleRows]) -> list[int]:
    a, b = operands
    return [1] if _is_exactly(a, 0) else [0] if _is_exactly(b, 0) else []


def _beside_true(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    """`True & test` is that test."""
    others = [x.bounds for x in operands if not _is_exactly(x, True)]
    is_a_test = dtype(equation.outvars[0]) == jnp.bool_
    return others[0] if is_a_test and len(others) == 1 else FINITE


def _numpy(function: Callable[..., Any], *rules: Any, **others: Any) -> PrimitiveRule:
    """An elementwise rule that folds with NumPy, as the primitives in most optimizers do."""
    return _elementwise(_by_numpy(function), *rules, **others)


def _arithmetic(function: Callable[..., Any], *formula: Any, wraps: bool = True) -> PrimitiveRule:
    """An elementwise rule that folds with a NumPy function, and finds its bounds by trying that."""
    return _numpy(function, *formula, bounds=tried(function, wraps))


def _shaped_like(function: Callable[..., Any]) -> PrimitiveRule:
    """The rule of a primitive whose results are of the same kinds as those of a NumPy function."""
    return _elementwise(bounds=tried(function))


def _rsqrt(x: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(x)


def _clamp(low: np.ndarray, x: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(x, low), high)


_add = _arithmetic(np.add, _on_floats(formulas.add))
_copy = _numpy(np.asarray, _unchanged, _same_bounds, is_copy=True)

RULES: dict[str, PrimitiveRule] = {
    "add": _add,
    "add_any": _add,
    "sub": _arithmetic(np.subtract, _on_floats(formulas.subtract)),
    "neg": _arithmetic(np.negative, _on_floats(formulas.negate)),
    "mul": _numpy(np.multiply, _product, _product_bounds, ignores=finite_factors_of_zero),
    "div": _elementwise(_divided, _quotient, _quotient_bounds, ignores=_safe_divisor_of_zero),
    "sqrt": _numpy(np.sqrt, _on_floats(formulas.sqrt), _of_a_root(np.sqrt)),
    "rsqrt": _numpy(_rsqrt, _on_floats(formulas.rsqrt), _of_a_root(_rsqrt)),
    "sign": _arithmetic(np.sign, _on_floats(formulas.sign), wraps=False),
    "max": _arithmetic(np.maximum, _on_floats(formulas.maximum), wraps=False),
    "min": _arithmetic(np.minimum, _on_floats(formulas.minimum), wraps=False),
    "clamp": _arithmetic(_clamp, wraps=False),
    "integer_pow": _elementwise(
        lambda equation, x: np.power(x, equation.params["y"]), _power, _power_bounds
    ),
    "pow": _numpy(np.power),
    "exp": _numpy(np.exp),  # It overflows for ordinary numbers, so it has no bounds.
    "convert_element_type": _elementwise(_cast, _converted, _converted_bounds),
    "select_n": _numpy(
        lambda which, *cases: cases[int(which)], _selected, _selected_bounds, ignores=_unselected
    ),
    "eq": _numpy(np.equal, bounds=_guard(nonzero_if=False)),
    "ne": _numpy(np.not_equal, bounds=_guard(nonzero_if=True)),
    "gt": _numpy(np.greater, _greater, _guard(nonzero_if=True)),
    "ge": _numpy(np.greater_equal, _greater, _of_a_test),
    "lt": _numpy(np.less, _less, _guard(nonzero_if=True)),
    "le": _numpy(np.less_equal, _less, _of_a_test),
    "is_finite": _numpy(np.isfinite, bounds=_of_a_test),
    "and": _numpy(np.bitwise_and, _both, _beside_true, ignores=_beside_false),
    "or": _numpy(np.bitwise_or),
    "xor": _numpy(np.bitwise_xor),
    "not": _numpy(np.invert),
    # These two are positive, until they underflow on one side.
    "logistic": _shaped_like(lambda x: 1 + np.tanh(20 * x)),
    "erfc": _shaped_like(lambda x: 1 - np.tanh(20 * x)),
    "one_minus_square": _shaped_like(lambda x: 1 - x * x),
    "complex": _shaped_like(lambda x, y: x + 1j * y),
    "round": _shaped_like(np.trunc),
}

# The primitives that need only their name here: those that return their operand, those whose
# namesake in NumPy gives their constants and bounds, and those of whose bounds nothing is claimed.
_COPIES = "copy stop_gradient name reshard sharding_constraint pvary"
_IN_NUMPY = "abs square real imag conj floor ceil log log1p"
_OTHERS = """
    acos acosh acospi asin asinpi atan2 atan2pi atanh bessel_i0e bessel_i1e clz cosh digamma eq_to
    erf_inv exp2 exp2m1 expm1 igamma igamma_grad_a igammac le_to lgamma log2 log2p1 lt_to
    mulhi nextafter polygamma polynomial population_count reduce_precision
    regularized_incomplete_beta rem shift_left shift_right_arithmetic shift_right_logical sinh tan
    tanpi zeta
"""
RULES |= dict.fromkeys(_COPIES.split(), _copy)
RULES |= {name: _arithmetic(getattr(np, name)) for name in _IN_NUMPY.split()}
RULES |= dict.fromkeys(("sin", "cos", "sinpi", "cospi"), _elementwise(bounds=_of_a_wave))
RULES |= dict.fromkeys(("tanh", "erf", "atan", "atanpi"), _shaped_like(np.tanh))
RULES |= dict.fromkeys(("asinh", "cbrt"), _shaped_like(np.arcsinh))
RULES |= dict.fromkeys(("fma", "fmuladd"), _shaped_like(lambda x, y, z: x * y + z))
RULES |= dict.fromkeys(_OTHERS.split(), _elementwise())
# It may add or drop a last axis, so a scalar would not stand for its operand.
RULES["bitcast_convert_type"] = PrimitiveRule(as_tall_as_the_result, is_light=True)
