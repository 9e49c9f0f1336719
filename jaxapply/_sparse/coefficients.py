"""Scalars that a step computes, which can be combined before the step runs."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._jaxpr import Var


class Later:
    """`function(*operands)`, for operands that are numbers, variables or other `Later`s."""

    def __init__(self, function: Callable[..., Any], *operands: Any) -> None:
        self.function, self.operands = function, operands


@dataclass(frozen=True)
class Coefficient:
    """The sum of a `known` number and of a `rest` that only the running step has, if any.

    They are kept apart so that `1 - rate * decay` keeps the digits of its difference from 1.

    Attributes:
        rough: Whether its term has passed through a dtype too narrow for it.
    """

    known: Any = 0
    rest: Later | Var | None = None
    rough: bool = False

    def __add__(self, other: "Coefficient") -> "Coefficient":
        rough = self.rough or other.rough
        return Coefficient(self.known + other.known, _sum(self.rest, other.rest), rough)

    def __mul__(self, other: "Coefficient") -> "Coefficient":
        rests = _product(self.rest, other.whole), _product(other.rest, self.known)
        return Coefficient(self.known * other.known, _sum(*rests), self.rough or other.rough)

    def __neg__(self) -> "Coefficient":
        return self * Coefficient(-1)

    @property
    def whole(self) -> Any:
        return self.known if self.rest is None else _sum(self.known or None, self.rest)

    def through(self, function: Callable[[Array], Array]) -> "Coefficient":
        return Coefficient(0, Later(function, self.whole))

    def inverse(self) -> "Coefficient":
        known = self.rest is None and self.known
        return Coefficient(1 / known) if known else self.through(jnp.reciprocal)

    def where(self, yes: "Coefficient", no: "Coefficient") -> "Coefficient":
        """`yes` if this is not zero, and otherwise `no`."""
        if yes == no:
            return yes
        shared = no.known if abs(yes.known - no.known) <= abs(no.known) / 2 else 0
        yes, no = (x + Coefficient(-shared) for x in (yes, no))
        return Coefficient(
            shared, Later(jnp.where, self.whole, yes.whole, no.whole), yes.rough or no.rough
        )


ZERO, UNIT = Coefficient(0), Coefficient(1)


def _sum(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else Later(operator.add, a, b)


def _product(rest: Any, factor: Any) -> Any:
    if rest is None or factor == 0:
        return None
    return rest if factor == 1 else Later(operator.mul, rest, factor)


def evaluator(read: Callable[[Var], Array], dtype: Any) -> Callable[[Coefficient], Any]:
    """A function that computes coefficients in `dtype`, given a way to `read` the variables."""
    done: dict[Later, Array] = {}

    def evaluate(x: Any) -> Any:
        if not isinstance(x, Later):
            return float(x) if isinstance(x, (int, float)) else jnp.asarray(read(x), dtype)
        if x not in done:
            done[x] = jnp.asarray(x.function(*map(evaluate, x.operands)), dtype)
        return done[x]

    return lambda coefficient: evaluate(coefficient.whole)
