"""Scalars that a step computes, which can be combined before the step runs."""

import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array

from ..._jaxpr import Var, reachable


@dataclass(frozen=True, eq=False)
class ScalarExpr:
    """`function(*operands)`, which is computed when the step runs."""

    function: Callable[..., Any]
    operands: "tuple[Scalar, ...]"


Traced: TypeAlias = ScalarExpr | Var
Scalar: TypeAlias = Traced | float


@dataclass(frozen=True)
class Coefficient:
    """The sum of a `known` number and of a `traced` part that only the running step has, if any.

    They are kept apart so that `1 - rate * decay` keeps the digits of its difference from 1.

    Attributes:
        is_rounded: Whether the term that it multiplies has passed through too narrow a dtype.
    """

    known: Any = 0
    traced: Traced | None = None
    is_rounded: bool = False

    def __add__(self, other: "Coefficient") -> "Coefficient":
        traced = _sum(self.traced, other.traced)
        return Coefficient(self.known + other.known, traced, self.is_rounded or other.is_rounded)

    def __mul__(self, other: "Coefficient") -> "Coefficient":
        traced = _sum(_product(self.traced, other.total), _product(other.traced, self.known))
        return Coefficient(self.known * other.known, traced, self.is_rounded or other.is_rounded)

    def __neg__(self) -> "Coefficient":
        return self * Coefficient(-1)

    @property
    def total(self) -> Scalar:
        """Both parts as one scalar."""
        if self.traced is None:
            return self.known
        return ScalarExpr(operator.add, (self.known, self.traced)) if self.known else self.traced

    def variables(self) -> list[Var]:
        """The variables that it is computed from."""

        def operands(x: Any) -> Iterable[Any]:
            return x.operands if isinstance(x, ScalarExpr) else ()

        parts: list[Any] = reachable([self.traced], operands)
        return [x for x in parts if hasattr(x, "aval")]

    def spelt(self, name: Callable[[Var], Hashable]) -> Hashable:
        """Something that is equal for coefficients that are computed alike from equal variables."""

        def spelling(x: Scalar) -> Hashable:
            if isinstance(x, ScalarExpr):
                return x.function, *map(spelling, x.operands)
            return x if isinstance(x, int | float) else name(x)

        return spelling(self.total)

    def inverse(self) -> "Coefficient":
        if self.traced is None and self.known:
            return Coefficient(1 / self.known)
        return computed(jnp.reciprocal, self)

    def chooses(self, yes: "Coefficient", no: "Coefficient") -> "Coefficient":
        """`yes` if this coefficient is not zero, and otherwise `no`."""
        if yes == no:
            return yes
        are_close = abs(yes.known - no.known) <= abs(no.known) / 2
        shared = no.known if are_close else 0
        choice = computed(jnp.where, self, yes + Coefficient(-shared), no + Coefficient(-shared))
        return Coefficient(shared, choice.traced, yes.is_rounded or no.is_rounded)


ZERO, UNIT = Coefficient(0), Coefficient(1)


def computed(function: Callable[..., Any], *operands: Coefficient) -> Coefficient:
    """The coefficient that `function` computes from the values of `operands`."""
    return Coefficient(0, ScalarExpr(function, tuple(x.total for x in operands)))


def _sum(a: Traced | None, b: Traced | None) -> Traced | None:
    if a is None:
        return b
    return a if b is None else ScalarExpr(operator.add, (a, b))


def _product(traced: Traced | None, factor: Scalar) -> Traced | None:
    if traced is None or factor == 0:
        return None
    return traced if factor == 1 else ScalarExpr(operator.mul, (traced, factor))


def evaluator(read: Callable[[Var], Array], dtype: Any) -> Callable[[Coefficient], Any]:
    """A function that computes coefficients in `dtype`, given a way to `read` the variables."""
    done: dict[ScalarExpr, Array] = {}

    def evaluate(x: Scalar) -> Any:
        if isinstance(x, int | float):
            return float(x)
        if not isinstance(x, ScalarExpr):
            return jnp.asarray(read(x), dtype)
        if x not in done:
            done[x] = jnp.asarray(x.function(*map(evaluate, x.operands)), dtype)
        return done[x]

    return lambda coefficient: evaluate(coefficient.total)
