"""Formulas for idle rows: those to which no gradient of the step was added.

A formula is a sum of terms, each with a coefficient. A term is `ONE`, the variable of an array
that the step was given, or one of the classes below. None stands for a formula that is not known.
"""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from .._jaxpr import Equation, Var, dtype
from .coefficients import UNIT, ZERO, Coefficient, Later

Formula: TypeAlias = dict[Any, Coefficient] | None
ONE = "one"


@dataclass(frozen=True)
class Sign:
    """`sign(m)`"""

    m: Var


@dataclass(frozen=True)
class Peak:
    """`max(u, scale * v)`"""

    u: Var
    v: Var
    scale: Coefficient


@dataclass(frozen=True)
class Root:
    """`sqrt(scale * v + inside)`"""

    v: Var | Peak
    scale: Coefficient
    inside: Coefficient


@dataclass(frozen=True)
class Quotient:
    """`m / (root + eps)`"""

    m: Var | str
    root: Root
    eps: Coefficient


@dataclass(frozen=True, eq=False)
class Greater:
    """`a > b`, which is of use only to a `where` that picks the larger."""

    a: Formula
    b: Formula


# The elementwise primitives, each with NumPy's function of the same meaning on scalars, if any.
ELEMENTWISE: dict[str, Any] = {
    **dict.fromkeys(["erf", "erfc", "erf_inv", "logistic", "rem", "nextafter", "atan2"]),
    **dict.fromkeys(["shift_left", "shift_right_logical", "shift_right_arithmetic"]),
    **dict.fromkeys(["round", "reduce_precision"], lambda x: None if x else x),
    **{"bitcast_convert_type": None, "complex": lambda x, y: x + 1j * y},
    **{x: getattr(np, x) for x in ("add", "abs", "sign", "sqrt", "cbrt", "square", "exp", "exp2")},
    **{x: getattr(np, x) for x in ("expm1", "log", "log1p", "sin", "cos", "tan", "tanh", "pow")},
    **{x: getattr(np, x) for x in ("floor", "ceil", "real", "imag", "conj")},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "is_finite": np.isfinite, "eq": np.equal},
    **{"ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"xor": np.bitwise_xor, "integer_pow": np.power, "convert_element_type": np.asarray},
    "div": lambda x, y: x / y if jnp.issubdtype(x.dtype, jnp.inexact) else None,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select_n": lambda which, *cases: cases[int(which)],
}
COPIES = {"copy", "stop_gradient", "name", "reshard", "sharding_constraint", "pvary"}
ELEMENTWISE |= dict.fromkeys(COPIES, np.asarray)


def uniform(value: Coefficient) -> Formula:
    return _tidy({ONE: value})


def constant(formula: Formula) -> Coefficient | None:
    """The value, if every idle element has the same one."""
    return formula.get(ONE, ZERO) if formula is not None and formula.keys() <= {ONE} else None


def number(formula: Formula) -> Any:
    """That value, if it is known before the step runs."""
    value = constant(formula)
    return None if value is None or value.rest is not None else value.known


def unchanged(formula: Formula) -> Var | None:
    """The array whose idle rows these are, if there is one."""
    term, coefficient = _single(formula)
    return term if is_array(term) and coefficient == UNIT else None


def is_array(term: Any) -> bool:
    return hasattr(term, "aval")


def elementwise(equation: Equation, operands: list[Formula]) -> Formula:
    """The formula of an elementwise equation's result."""
    name, result_type = equation.primitive.name, dtype(equation.outvars[0])
    numbers, a = [*map(number, operands)], operands[0]
    if name in COPIES or (name == "integer_pow" and equation.params["y"] == 1):
        return a
    if None not in numbers:
        return _folded(equation, numbers)
    if (name in ("mul", "and") and {} in operands) or (name == "div" and a == {}):
        return {}
    constants = [x for x in map(constant, operands) if x is not None]
    if name in ("max", "min") and len(constants) == 2:  # As in a clip at a traced bound.
        result = uniform(
            Coefficient(0, Later(getattr(jnp, f"{name}imum"), *(x.whole for x in constants)))
        )
    elif name == "select_n":
        result = _selected(*operands)
    elif name == "convert_element_type":
        result = converted(a, dtype(equation.invars[0]), result_type)
    elif name in ("gt", "ge", "lt", "le"):
        return {Greater(*operands[:: 1 if name[0] == "g" else -1]): UNIT}
    else:
        result = (
            _ARITHMETIC[name](*operands) if name in _ARITHMETIC and None not in operands else None
        )
    # Integers wrap and truncate, so no arithmetic on them is followed.
    followed = jnp.issubdtype(result_type, jnp.floating) or result in operands
    return result if followed else None


def converted(formula: Formula, old: Any, new: Any) -> Formula:
    """A change of dtype is taken for rounding, but an array cannot lose digits and stay itself."""
    if old == new or (old == jnp.bool_ and constant(formula) is not None):
        return formula
    if not (jnp.issubdtype(old, jnp.floating) and jnp.issubdtype(new, jnp.floating)):
        return None
    if formula is None:
        return None
    lossy = {x for x in formula if is_array(x) and not np.can_cast(dtype(x), new)}
    return {term: replace(x, rough=True) if term in lossy else x for term, x in formula.items()}


def _folded(equation: Equation, numbers: list[Any]) -> Formula:
    function = ELEMENTWISE[equation.primitive.name]
    operands = [np.asarray(x, dtype(v)) for x, v in zip(numbers, equation.invars, strict=True)]
    exponent = [equation.params["y"]] if equation.primitive.name == "integer_pow" else []
    with np.errstate(all="ignore"):
        value = function and function(*operands, *exponent)
        if value is None:
            return None
        return uniform(Coefficient(np.asarray(value).astype(dtype(equation.outvars[0])).item()))


def _tidy(formula: dict[Any, Coefficient]) -> dict[Any, Coefficient]:
    return {term: x for term, x in formula.items() if x != ZERO}


def _single(formula: Formula, but: Any = None) -> tuple[Any, Coefficient]:
    """The only term, and its coefficient. The term is None if there is not exactly one."""
    items = [item for item in (formula or {}).items() if item[0] is not but]
    return items[0] if len(items) == 1 else (None, ZERO)


def _sum(a: Any, b: Any) -> Formula:
    return _tidy({term: a.get(term, ZERO) + b.get(term, ZERO) for term in a | b})


def _scaled(a: Any, by: Coefficient) -> Formula:
    return _tidy({term: x * by for term, x in a.items()})


def _product(a: Any, b: Any) -> Formula:
    for x, y in (a, b), (b, a):
        term, factor = _single(y)
        if term is ONE:
            return _scaled(x, factor)
        if isinstance(term, Quotient) and term.m is ONE and all(map(is_array, x)):
            return {replace(term, m=m): c * factor for m, c in x.items()}
    return None


def _inverse(a: Formula) -> Formula:
    if not a or constant(a) is not None:
        return {ONE: a[ONE].inverse()} if a else None
    root, factor = _single(a, but=ONE)
    if not isinstance(root, Root):
        return None
    sign = UNIT if factor == UNIT else factor.through(lambda x: jnp.where(x < 0, -1, 1))
    root = Root(root.v, root.scale * factor * factor, root.inside * factor * factor)
    return {Quotient(ONE, root, a.get(ONE, ZERO) * sign): sign}


def _sqrt(a: Any) -> Formula:
    v, scale = _single(a, but=ONE)
    return {Root(v, scale, a.get(ONE, ZERO)): UNIT} if is_array(v) or isinstance(v, Peak) else None


def _sign(a: Formula) -> Formula:
    m, scale = _single(a)
    return {Sign(m): scale.through(jnp.sign)} if is_array(m) else None


def _larger(a: Formula, b: Formula) -> Formula:
    for x, y in (a, b), (b, a):
        u, (v, scale) = unchanged(x), _single(y)
        if u is not None and is_array(v):
            return {Peak(u, v, scale): UNIT}
    return None


def _selected(which: Formula, *cases: Formula) -> Formula:
    if (known := number(which)) is not None:
        return cases[int(known)]
    if all(x == cases[0] for x in cases):
        return cases[0]
    if len(cases) != 2 or cases[0] is None or cases[1] is None:
        return None
    no, yes, (test, flag) = cases[0], cases[1], _single(which)
    if isinstance(test, Greater):
        return _larger(no, yes) if (test.a, test.b) == (yes, no) else None
    if test is not ONE:
        return None
    for x, y in (yes, no), (no, yes):
        peak, factor = _single(x)
        if isinstance(peak, Peak) and factor == UNIT and unchanged(y) is peak.u:
            scales = (peak.scale, ZERO) if x is yes else (ZERO, peak.scale)
            return {replace(peak, scale=flag.where(*scales)): UNIT}
    return {term: flag.where(yes.get(term, ZERO), no.get(term, ZERO)) for term in yes | no}


_ARITHMETIC: dict[str, Any] = {
    "add": _sum,
    "add_any": _sum,
    "sub": lambda a, b: _sum(a, _scaled(b, -UNIT)),
    "neg": lambda a: _scaled(a, -UNIT),
    "mul": _product,
    "div": lambda a, b: _product(a, inverse) if (inverse := _inverse(b)) else None,
    "sqrt": _sqrt,
    "rsqrt": lambda a: _inverse(_sqrt(a)),
    "sign": _sign,
    "max": _larger,
}
