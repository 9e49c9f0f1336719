"""Which kinds of number the idle rows of a value may hold: zero, infinity, NaN, or either sign.

`0 * x` is zero only if `x` is finite, and `0 / x` only if `x` is neither zero nor NaN. The kinds of
a result are found by trying its function on some numbers of each kind that its operands may hold.

These are taken on trust, as the manual says:

- A table and its slots are finite in their idle rows. No other stored array is NaN there.
- An array that is not looked up is not negative if the step takes a root of it.
- Arithmetic on stored arrays does not overflow or underflow, unless it is in float16 or narrower.
- Nothing depends on the sign of a zero.

Bounds also *presume* that what is the same for all rows, such as a traced scalar, is finite, and is
not zero if it divides. That is not trusted: one idle row is computed when the step runs, to see.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import cache, reduce
from operator import or_
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._jaxpr import Var


class Kind(Flag):
    """A set of kinds of number. A complex number that is not zero counts as having both signs."""

    MINUS_INFINITY = auto()
    NEGATIVE = auto()
    ZERO = auto()
    POSITIVE = auto()
    INFINITY = auto()
    NAN = auto()


_FINITE = Kind.NEGATIVE | Kind.ZERO | Kind.POSITIVE
_BELOW_ZERO = Kind.MINUS_INFINITY | Kind.NEGATIVE


@dataclass(frozen=True)
class Bounds:
    """What the idle elements of a value may be.

    Attributes:
        kinds: Each element is of one of these kinds.
        under_a_root: The kinds that are left if no slot is negative.
        is_presumed: They hold only if some value that is the same for all rows is finite.
        guard: For a test, a variable and the outcome at which that variable is not zero.
    """

    kinds: Kind
    under_a_root: Kind
    is_presumed: bool = False
    guard: tuple[Var, bool] | None = None

    @property
    def is_zero(self) -> bool:
        return self.kinds is Kind.ZERO

    @property
    def is_finite(self) -> bool:
        return self.kinds in _FINITE

    @property
    def is_safe_divisor(self) -> bool:
        return not self.kinds & (Kind.ZERO | Kind.NAN)

    def without(self, kinds: Kind) -> "Bounds":
        return replace(self, kinds=self.kinds & ~kinds, under_a_root=self.under_a_root & ~kinds)

    @staticmethod
    def of_kinds(kinds: Kind) -> "Bounds":
        return Bounds(kinds, kinds)

    @staticmethod
    def of_values(values: Any) -> "Bounds":
        """The bounds of a number or an array that is known before the step runs."""
        return Bounds.of_kinds(_kinds_in(np.asarray(values)))

    @staticmethod
    def of_any(several: Sequence["Bounds"]) -> "Bounds":
        """The bounds of an element that may come from any of these."""
        kinds = reduce(or_, (x.kinds for x in several))
        under_a_root = reduce(or_, (x.under_a_root for x in several))
        return Bounds(kinds, under_a_root, any(x.is_presumed for x in several))


UNBOUNDED = Bounds.of_kinds(~Kind(0))
FINITE = Bounds.of_kinds(_FINITE)
PRESUMED_FINITE = replace(FINITE, is_presumed=True)
"""The bounds of a traced scalar, or of any other traced value that is the same for all rows."""
TRUE_OR_FALSE = Bounds.of_kinds(Kind.ZERO | Kind.POSITIVE)
NOT_NAN = Bounds(~Kind.NAN, under_a_root=~Kind.NAN & ~_BELOW_ZERO)
"""The bounds of a stored array that is neither looked up nor renewed by the step."""


def of_function(
    function: Callable[..., Any], operands: Sequence[Bounds], types: Sequence[Any], result: Any
) -> Bounds:
    """The bounds of a NumPy function of operands of these `types`, with a `result` of that type.

    It must show each kind of result on operands that are 0, 1/2, 1 or 2 in size, or are not finite.
    """

    def tried_on(kinds: Sequence[Kind]) -> Kind:
        return _tried(function, tuple(kinds), tuple(types), result)

    kinds = tried_on([x.kinds for x in operands])
    under_a_root = tried_on([x.under_a_root for x in operands])
    return Bounds(kinds, under_a_root, any(x.is_presumed for x in operands))


def as_a_radicand(given: Bounds) -> Bounds:
    """The bounds of a value whose root is taken, and in which no slot is therefore negative."""
    return given.without((_BELOW_ZERO | Kind.ZERO) & ~given.under_a_root)


@cache
def _tried(
    function: Callable[..., Any], kinds: tuple[Kind, ...], types: tuple[Any, ...], result: Any
) -> Kind:
    """The kinds of result that a function gives for all combinations of samples."""
    is_float = jnp.issubdtype(result, jnp.floating)
    is_narrow = is_float and jnp.finfo(result).maxexp < jnp.finfo(jnp.float32).maxexp
    samples = [_samples(*operand, is_narrow) for operand in zip(kinds, types, strict=True)]
    with np.errstate(all="ignore"):
        values = np.asarray(function(*np.meshgrid(*samples)))
        if jnp.issubdtype(result, jnp.complexfloating):
            return _kinds_in(values.astype(complex))
        return _kinds_in(values.astype(result) if is_narrow else values)


def _samples(kinds: Kind, dtype: Any, with_extremes: bool) -> np.ndarray:
    """Some numbers of each of these kinds. The extremes of a dtype show where it overflows."""
    sizes = [0.5, 1.0, 2.0]
    if with_extremes and jnp.issubdtype(dtype, jnp.inexact):
        sizes += [float(jnp.finfo(dtype).smallest_subnormal), float(jnp.finfo(dtype).max)]
    elif with_extremes and jnp.issubdtype(dtype, jnp.integer):
        sizes += [float(jnp.iinfo(dtype).max)]
    by_kind = {
        Kind.MINUS_INFINITY: [-np.inf],
        Kind.NEGATIVE: [-x for x in sizes],
        Kind.ZERO: [0.0],
        Kind.POSITIVE: sizes,
        Kind.INFINITY: [np.inf],
        Kind.NAN: [np.nan],
    }
    samples = np.array([x for kind in kinds for x in by_kind[kind]])
    if jnp.issubdtype(dtype, jnp.complexfloating) and Kind.NEGATIVE in kinds:
        return np.concatenate([samples, 1j * samples[np.isfinite(samples)]])
    return samples


def _kinds_in(values: np.ndarray) -> Kind:
    if values.dtype.kind == "c":
        sizes = np.abs(values[np.isfinite(values)])
        others = Kind(0) if sizes.size == values.size else ~_FINITE
        return _kinds_in(np.concatenate([sizes, -sizes])) | others
    with np.errstate(invalid="ignore"):
        is_finite = np.isfinite(values)
        values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
        is_there = {
            Kind.MINUS_INFINITY: values == -np.inf,
            Kind.NEGATIVE: is_finite & (values < 0),
            Kind.ZERO: np.abs(values) < np.finfo(np.float32).tiny,  # XLA may flush these to zero.
            Kind.POSITIVE: is_finite & (values > 0),
            Kind.INFINITY: values == np.inf,
            Kind.NAN: np.isnan(values),
        }
    return reduce(or_, (kind for kind, flags in is_there.items() if flags.any()), Kind(0))
