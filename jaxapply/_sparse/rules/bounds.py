"""How far the idle rows of a value are from zero, infinity and NaN.

`0 * x` is zero only if `x` is finite, and `0 / x` only if `x` is neither zero nor NaN. Three things
are taken on trust, as the manual says: a table is finite in its idle rows, no stored array is NaN
there, and what lies under the root of a divisor is not negative. Overflow is not considered.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from ..._jaxpr import Var


class Floor(IntEnum):
    """The least that the elements can be, if they are not NaN."""

    NONE = 0
    NON_NEGATIVE = 1
    POSITIVE = 2


@dataclass(frozen=True)
class Bounds:
    """What holds for every idle element of a value.

    Attributes:
        is_number: It is not NaN.
        is_finite: It is neither NaN nor infinite.
        is_nonzero: It is not zero, whatever its floor.
        is_shifted: It is some value plus a positive one, as `v + eps` is.
        guard: For a test, a variable and the outcome at which that variable is not zero.
    """

    is_number: bool = False
    is_finite: bool = False
    floor: Floor = Floor.NONE
    is_nonzero: bool = False
    is_shifted: bool = False
    guard: tuple[Var, bool] | None = None

    @property
    def is_safe_divisor(self) -> bool:
        return self.is_number and (self.is_nonzero or self.floor is Floor.POSITIVE)

    @staticmethod
    def of_values(values: Any) -> "Bounds":
        """The bounds of a number or an array that is known before the step runs."""
        values = np.asarray(values)
        floor = Floor.NONE
        if values.dtype.kind != "c" and (values >= 0).all():
            floor = Floor.POSITIVE if values.all() else Floor.NON_NEGATIVE
        is_number, is_finite = not np.isnan(values).any(), bool(np.isfinite(values).all())
        return Bounds(is_number, is_finite, floor, is_nonzero=bool(values.all()))

    @staticmethod
    def of_any(several: Sequence["Bounds"]) -> "Bounds":
        """The bounds of an element that may come from any of these."""
        return Bounds(
            is_number=all(x.is_number for x in several),
            is_finite=all(x.is_finite for x in several),
            floor=min(x.floor for x in several),
            is_nonzero=all(x.is_nonzero or x.floor is Floor.POSITIVE for x in several),
            is_shifted=all(x.is_shifted for x in several),
        )


UNBOUNDED = Bounds()
NOT_NAN = Bounds(is_number=True)
FINITE = Bounds(is_number=True, is_finite=True)


def of_arithmetic(*operands: Bounds) -> Bounds:
    """The bounds of a result that is finite if its operands are, and may have any sign."""
    both = Bounds.of_any(operands)
    return Bounds(both.is_number, both.is_finite)


def of_sum(a: Bounds, b: Bounds) -> Bounds:
    floor = max(a.floor, b.floor) if a.floor and b.floor else Floor.NONE
    is_shifted = any(x.floor is Floor.POSITIVE or x.is_shifted for x in (a, b))
    return replace(of_arithmetic(a, b), floor=floor, is_shifted=is_shifted)


def of_product(a: Bounds, b: Bounds) -> Bounds:
    return replace(of_arithmetic(a, b), floor=min(a.floor, b.floor))


def of_quotient(a: Bounds, b: Bounds) -> Bounds:
    if not b.is_safe_divisor:
        return UNBOUNDED
    return Bounds(a.is_number, a.is_finite, min(a.floor, b.floor))


def of_maximum(a: Bounds, b: Bounds) -> Bounds:
    return replace(of_arithmetic(a, b), floor=max(a.floor, b.floor))


def of_size(a: Bounds) -> Bounds:
    """The bounds of `abs(a)` or of `a * a`."""
    return replace(of_arithmetic(a), floor=max(a.floor, Floor.NON_NEGATIVE))


def of_sqrt(a: Bounds) -> Bounds:
    floor = Floor.POSITIVE if a.is_shifted else max(a.floor, Floor.NON_NEGATIVE)
    return Bounds(a.is_number, a.is_finite and bool(a.floor), floor)


def of_rsqrt(a: Bounds) -> Bounds:
    return of_quotient(Bounds.of_values(1), of_sqrt(a))


def of_squashing(a: Bounds) -> Bounds:
    """The bounds of a function that is finite even at infinity, as `tanh` is."""
    return Bounds(a.is_number, a.is_number)
