"""The arithmetic on formulas of idle rows and on their coefficients, against pencil."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxapply._jaxpr import new_var
from jaxapply._sparse.ledger import formulas as f
from jaxapply._sparse.ledger.coefficients import UNIT, ZERO, Coefficient, evaluator

each = pytest.mark.parametrize
M, V, U = (new_var(jax.core.ShapedArray((9,), np.float32)) for _ in range(3))
RATE, YES, NO = (new_var(jax.core.ShapedArray((), np.float32)) for _ in range(3))
VALUES = {M: -6.0, V: 16.0, U: 25.0, RATE: 0.25, YES: 1.0, NO: 0.0}
m, v, u = map(f.stored, (M, V, U))
rate, yes, no = (f.uniform(Coefficient(0, x)) for x in (RATE, YES, NO))


def number(x):
    return f.uniform(Coefficient(x))


def times(x, formula):
    return f.multiply(number(x), formula)


def scalar(coefficient):
    return float(evaluator(VALUES.get, np.float32)(coefficient))


def value_of(formula):
    """What a formula comes to for `VALUES`, by what the docstring of each term says."""

    def term(x):
        match x:
            case f.One():
                return 1
            case f.Stored(array):
                return VALUES[array]
            case f.Sign(array):
                return np.sign(VALUES[array])
            case f.RunningMax(first, second, scale):
                return max(VALUES[first], scalar(scale) * VALUES[second])
            case f.Root(under, scale, inside):
                return np.sqrt(scalar(scale) * term(under) + scalar(inside))
            case f.Quotient(above, root, eps):
                return term(above) / (term(root) + scalar(eps))

    return sum(scalar(share) * term(x) for x, share in formula.items())


def peak(scale):
    return f.maximum(u, times(scale, v))


KNOWN = {
    "m / 2 + v": (f.add(f.divide(m, number(2)), v), 13),
    "v - rate * m": (f.subtract(v, f.multiply(rate, m)), 17.5),
    "m / rate": (f.divide(m, rate), -24),
    "(1 - rate) * (v + 4)": (f.multiply(f.subtract(number(1), rate), f.add(v, number(4))), 15),
    "sqrt(v / 2 + 1)": (f.sqrt(f.add(times(0.5, v), number(1))), 3),
    "m / (sqrt(v) + 2)": (f.divide(m, f.add(f.sqrt(v), number(2))), -1),
    "m * rsqrt(v + 9)": (f.multiply(m, f.rsqrt(f.add(v, number(9)))), -1.2),
    "(m + u) / sqrt(v)": (f.divide(f.add(m, u), f.sqrt(v)), 4.75),
    "m / (2 - 3 * sqrt(v))": (f.divide(m, f.add(times(-3, f.sqrt(v)), number(2))), 0.6),
    "m / (rate * sqrt(v + 9))": (f.divide(m, f.multiply(rate, f.sqrt(f.add(v, number(9))))), -4.8),
    "sign(-2 * m)": (f.sign(times(-2, m)), 1),
    "sign(no * m)": (f.sign(f.multiply(no, m)), 0),
    "max(u, v)": (peak(1), 25),
    "m / sqrt(max(u, 4 * v))": (f.divide(m, f.sqrt(peak(4))), -0.75),
    "max(rate, 1)": (f.maximum(rate, number(1)), 1),
    "min(rate, 1)": (f.minimum(rate, number(1)), 0.25),
    "where(4 * v > u, 4 * v, u)": (f.select(f.greater(times(4, v), u), u, times(4, v)), 64),
    "where(yes, m, v + 1)": (f.select(yes, f.add(v, number(1)), m), -6),
    "where(no, m, v + 1)": (f.select(no, f.add(v, number(1)), m), 17),
    "where(yes, max(u, 4 * v), u)": (f.select(yes, u, peak(4)), 64),
    "where(no, max(u, 4 * v), u)": (f.select(no, u, peak(4)), 25),
    "where(no, u, max(u, 4 * v))": (f.select(no, peak(4), u), 64),
    "the third of three": (f.select(number(2), None, m, v), 16),
}
UNKNOWN = {
    "m * v": f.multiply(m, v),
    "m / v": f.divide(m, v),
    "m / 0": f.divide(m, {}),
    "(m + 1) / sqrt(v)": f.divide(f.add(m, number(1)), f.sqrt(v)),
    "m / (sqrt(v) + u)": f.divide(m, f.add(f.sqrt(v), u)),
    "sqrt(u + v)": f.sqrt(f.add(u, v)),
    "sqrt(sqrt(v))": f.sqrt(f.sqrt(v)),
    "sign(m + 1)": f.sign(f.add(m, number(1))),
    "max(m, 0)": f.maximum(m, {}),
    "max(2 * u, 2 * v)": f.maximum(times(2, u), times(2, v)),
    "min(u, v)": f.minimum(u, v),
    "where(v > u, u, v)": f.select(f.greater(v, u), v, u),
    "where(m, u, v)": f.select(m, v, u),
    "where(yes, unknown, v)": f.select(yes, v, None),
    "one of three by a scalar": f.select(rate, m, u, v),
    "int(m)": f.convert(m, jnp.dtype("float32"), jnp.dtype("int32")),
}


@each("name", KNOWN)
def test_a_formula_has_the_value_of_its_expression(name):
    formula, expected = KNOWN[name]
    assert value_of(formula) == pytest.approx(expected)


@each("name", UNKNOWN)
def test_an_expression_that_no_ledger_could_follow_has_no_formula(name):
    assert UNKNOWN[name] is None


def test_terms_that_cancel_are_gone():
    assert f.subtract(m, m) == number(0) == {}
    assert f.unchanged(f.subtract(f.add(m, v), v)) is M
    assert f.unchanged(times(0.5, times(2, m))) is M
    assert f.unchanged(times(2, m)) is None


def test_a_number_is_a_constant_that_is_not_traced():
    assert [f.number(x) for x in ({}, number(3), rate, m, None)] == [0, 3, None, None, None]
    assert [f.constant(x) for x in ({}, rate, m)] == [ZERO, Coefficient(0, RATE), None]


def test_an_array_that_has_lost_digits_is_no_longer_itself():
    single, half, double = map(jnp.dtype, ("float32", "bfloat16", "float64"))
    assert f.unchanged(f.convert(f.convert(m, single, double), double, single)) is M
    rounded = f.convert(f.convert(m, single, half), half, single)
    assert f.unchanged(rounded) is None and value_of(rounded) == -6


def test_a_tiny_decay_keeps_its_digits():
    """In float32, `1 - 2**-32` is 1."""
    kept = UNIT + -(Coefficient(0, RATE) * Coefficient(2**-30))
    assert scalar(kept + -UNIT) == -(2**-32)
    assert scalar(Coefficient(0, YES).chooses(kept, UNIT) + -UNIT) == -(2**-32)
    assert scalar(Coefficient(0, NO).chooses(kept, UNIT) + -UNIT) == 0
