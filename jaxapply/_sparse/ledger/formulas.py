"""Formulas for idle rows, and the arithmetic on them that a ledger can follow.

A formula is a sum of terms, each with a coefficient. The idle rows of a gradient are `{}`, which is
zero. Those of Adam's new momentum are `{Stored(mu): 0.9}`. None stands for an unknown formula, and
each function here returns it for a result that has no formula of these terms.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from ..._jaxpr import Var, dtype
from .coefficients import UNIT, ZERO, Coefficient, computed


@dataclass(frozen=True)
class One:
    """The number 1, whose coefficient is a formula's constant part."""


@dataclass(frozen=True)
class Stored:
    """An array that exists whole, such as a table or a slot that the step was given."""

    array: Var


@dataclass(frozen=True)
class Sign:
    """`sign(m)`, as in Lion."""

    m: Var


@dataclass(frozen=True)
class RunningMax:
    """`max(u, scale * v)`, as in AMSGrad."""

    u: Var
    v: Var
    scale: Coefficient


@dataclass(frozen=True)
class Root:
    """`sqrt(scale * v + inside)`"""

    v: Stored | RunningMax
    scale: Coefficient
    inside: Coefficient


@dataclass(frozen=True)
class Quotient:
    """`m / (root + eps)`, as in Adam."""

    m: Stored | One
    root: Root
    eps: Coefficient


@dataclass(frozen=True, eq=False)
class Greater:
    """`a > b`, which is of use only to a `where` that picks the larger."""

    a: "Formula | None"
    b: "Formula | None"


Term: TypeAlias = One | Stored | Sign | RunningMax | Root | Quotient | Greater
Formula: TypeAlias = Mapping[Term, Coefficient]
ONE = One()


def uniform(value: Coefficient) -> Formula:
    """The formula of idle rows whose elements all have this value."""
    return _tidy({ONE: value})


def stored(array: Var) -> Formula:
    """The formula of idle rows that are those of `array`."""
    return {Stored(array): UNIT}


def constant(formula: Formula | None) -> Coefficient | None:
    """The value of every idle element, if they all have the same one."""
    if formula is None or not formula.keys() <= {ONE}:
        return None
    return formula.get(ONE, ZERO)


def number(formula: Formula | None) -> Any:
    """The value of every idle element, if that is known before the step runs. Otherwise None."""
    value = constant(formula)
    return None if value is None or value.traced is not None else value.known


def unchanged(formula: Formula | None) -> Var | None:
    """The stored array whose idle rows these are, if there is one."""
    term, coefficient = _only_term(formula)
    return term.array if isinstance(term, Stored) and coefficient == UNIT else None


def linear_part(formula: Formula | None) -> dict[Var, Coefficient]:
    """The coefficient of each stored array that is itself a term."""
    return {term.array: x for term, x in (formula or {}).items() if isinstance(term, Stored)}


def add(a: Formula, b: Formula) -> Formula:
    return _tidy({term: a.get(term, ZERO) + b.get(term, ZERO) for term in {**a, **b}})


def negate(a: Formula) -> Formula:
    return _scaled(a, -UNIT)


def subtract(a: Formula, b: Formula) -> Formula:
    return add(a, negate(b))


def multiply(a: Formula, b: Formula) -> Formula | None:
    """A product with a constant, or of stored arrays with `1 / (root + eps)`."""
    for x, y in (a, b), (b, a):
        term, factor = _only_term(y)
        if term == ONE:
            return _scaled(x, factor)
        arrays = linear_part(x)
        if isinstance(term, Quotient) and term.m == ONE and len(arrays) == len(x):
            return {replace(term, m=Stored(m)): share * factor for m, share in arrays.items()}
    return None


def divide(a: Formula, b: Formula) -> Formula | None:
    inverse = _inverse(b)
    return multiply(a, inverse) if inverse else None


def sqrt(a: Formula) -> Formula | None:
    v, scale = _only_term(a, apart_from=ONE)
    if not isinstance(v, Stored | RunningMax):
        return None
    return {Root(v, scale, a.get(ONE, ZERO)): UNIT}


def rsqrt(a: Formula) -> Formula | None:
    return _inverse(sqrt(a))


def sign(a: Formula) -> Formula | None:
    m, scale = _only_term(a)
    return {Sign(m.array): computed(jnp.sign, scale)} if isinstance(m, Stored) else None


def maximum(a: Formula, b: Formula) -> Formula | None:
    """The larger of two constants, as in a clip, or of a stored array and a multiple of another."""
    for x, y in (a, b), (b, a):
        u, (v, scale) = unchanged(x), _only_term(y)
        if u is not None and isinstance(v, Stored):
            return {RunningMax(u, v.array, scale): UNIT}
    return _of_constants(jnp.maximum, a, b)


def minimum(a: Formula, b: Formula) -> Formula | None:
    return _of_constants(jnp.minimum, a, b)


def greater(a: Formula | None, b: Formula | None) -> Formula:
    return {Greater(a, b): UNIT}


def select(which: Formula | None, *cases: Formula | None) -> Formula | None:
    """The case that `which` picks, as in `lax.select_n`."""
    if number(which) is not None:
        return cases[int(number(which))]
    if all(x == cases[0] for x in cases):
        return cases[0]
    no, yes, *others = cases
    if others or no is None or yes is None:
        return None
    test, flag = _only_term(which)
    if isinstance(test, Greater):
        return maximum(no, yes) if (test.a, test.b) == (yes, no) else None
    return _chosen_by_a_scalar(flag, yes, no) if test == ONE else None


def _chosen_by_a_scalar(flag: Coefficient, yes: Formula, no: Formula) -> Formula:
    # To skip `max(u, scale * v)` and keep `u` is to take it with a scale of zero.
    for taken, skipped in (yes, no), (no, yes):
        term, factor = _only_term(taken)
        if isinstance(term, RunningMax) and factor == UNIT and unchanged(skipped) is term.u:
            scales = (term.scale, ZERO) if taken is yes else (ZERO, term.scale)
            return {replace(term, scale=flag.chooses(*scales)): UNIT}
    return {term: flag.chooses(yes.get(term, ZERO), no.get(term, ZERO)) for term in {**yes, **no}}


def convert(formula: Formula | None, old: Any, new: Any) -> Formula | None:
    """A change of dtype is taken for rounding, but an array cannot lose digits and stay itself."""
    if old == new or (old == jnp.bool_ and constant(formula) is not None):
        return formula
    if formula is None or not all(jnp.issubdtype(x, jnp.floating) for x in (old, new)):
        return None
    narrowed = {Stored(x) for x in linear_part(formula) if not np.can_cast(dtype(x), new)}
    return {
        term: replace(x, is_rounded=True) if term in narrowed else x for term, x in formula.items()
    }


def _of_constants(function: Any, a: Formula, b: Formula) -> Formula | None:
    x, y = constant(a), constant(b)
    return None if x is None or y is None else uniform(computed(function, x, y))


def _tidy(formula: Formula) -> Formula:
    return {term: x for term, x in formula.items() if x != ZERO}


def _scaled(formula: Formula, factor: Coefficient) -> Formula:
    return _tidy({term: x * factor for term, x in formula.items()})


def _only_term(
    formula: Formula | None, apart_from: Term | None = None
) -> tuple[Term | None, Coefficient]:
    """The only term and its coefficient. The term is None if there is not exactly one."""
    items = [(term, x) for term, x in (formula or {}).items() if term != apart_from]
    return items[0] if len(items) == 1 else (None, ZERO)


def _inverse(formula: Formula | None) -> Formula | None:
    """The inverse of a constant that is not plainly zero, or of `factor * root + eps`."""
    if not formula:
        return None
    if constant(formula) is not None:
        return {ONE: formula[ONE].inverse()}
    root, factor = _only_term(formula, apart_from=ONE)
    if not isinstance(root, Root):
        return None
    # The size of the factor moves under the root, and its sign to the front.
    front = UNIT if factor == UNIT else computed(_one_with_the_sign_of, factor)
    root = Root(root.v, root.scale * factor * factor, root.inside * factor * factor)
    return {Quotient(ONE, root, formula.get(ONE, ZERO) * front): front}


def _one_with_the_sign_of(x: Any) -> Any:
    return jnp.where(x < 0, -1, 1)
