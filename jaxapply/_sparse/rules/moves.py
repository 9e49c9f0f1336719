"""The equations that give rows other numbers, and the sums over devices.

Each result is a sum of rows of the operands, so a gradient passes through as a list of ids and
rows. A lookup can go the other way through a `Placement`.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate, pairwise

import jax.numpy as jnp
from jax import Array, lax

from ..._core.indexing import vary_like
from ..._jaxpr import Equation, Var, bind, shape
from .rule import PrimitiveRule, has_fixed_sizes


@dataclass(frozen=True, eq=False)
class Move(ABC):
    """Where an equation puts the rows of one operand."""

    operand: Var

    @property
    def copies(self) -> int:
        """How many rows `moved` returns for each that it is given."""
        return 1

    @abstractmethod
    def moved(self, ids: Array, rows: Array) -> tuple[Array, Array]:
        """The ids and rows that some of the operand's add to the result. An id of -1 is padding."""


@dataclass(frozen=True, eq=False)
class Placement(Move):
    """The rows that are `taken` from the operand are `placed` in the result."""

    taken: range
    placed: range

    def moved(self, ids: Array, rows: Array) -> tuple[Array, Array]:
        return _renumbered(ids, self.taken, self.placed), rows

    def origins(self, ids: Array) -> Array:
        """For some rows of the result, the operand's row that each is, or -1."""
        return _renumbered(ids, self.placed, self.taken)


def _renumbered(ids: Array, old: range, new: range) -> Array:
    place, remainder = divmod(ids - old.start, old.step) if old.step > 1 else (ids - old.start, 0)
    is_among = (ids >= old.start) & (place < len(old)) & (remainder == 0)
    return jnp.where(is_among, new.start + place * new.step, -1)


def _keeps_rows_whole(equation: Equation) -> bool:
    operand, result = shape(equation.invars[0]), shape(equation.outvars[0])
    return has_fixed_sizes(equation) and operand[1:] == result[1:] and operand[:1] != result[:1]


def sliced_rows(equation: Equation) -> range:
    """The rows that a `slice` takes of its operand."""
    params = equation.params
    stride = (params["strides"] or (1,))[0]
    return range(params["start_indices"][0], params["limit_indices"][0], stride)


def of_slice(equation: Equation) -> list[Placement] | None:
    if not _keeps_rows_whole(equation):
        return None
    taken = sliced_rows(equation)
    return [Placement(equation.invars[0], taken, range(len(taken)))]


def of_pad(equation: Equation) -> list[Placement] | None:
    if not _keeps_rows_whole(equation):
        return None
    (low, _, gap), *within_rows = equation.params["padding_config"]
    operand, height = equation.invars[0], shape(equation.outvars[0])[0]
    if any(map(any, within_rows)):
        return None
    places = range(low, low + shape(operand)[0] * (gap + 1), gap + 1)
    kept = slice(bisect_left(places, 0), bisect_left(places, height))  # Negative padding crops.
    return [Placement(operand, range(len(places))[kept], places[kept])]


def of_concatenate(equation: Equation) -> list[Placement] | None:
    if not _keeps_rows_whole(equation):
        return None
    bounds = pairwise(accumulate((shape(x)[0] for x in equation.invars), initial=0))
    return [
        Placement(operand, range(end - start), range(start, end))
        for operand, (start, end) in zip(equation.invars, bounds, strict=True)
    ]


def placements_of(equation: Equation) -> list[Placement] | None:
    """Where an equation puts the rows of its operands, if it only joins, pads or slices them."""
    rules = {"slice": of_slice, "pad": of_pad, "concatenate": of_concatenate}
    return rules[equation.primitive.name](equation) if equation.primitive.name in rules else None


@dataclass(frozen=True, eq=False)
class _Exchange(Move):
    """A sum over devices, which gives each of them the ids and the rows of all.

    Each device fills its own part of an array of zeros, and the equation itself adds those up. So
    the groups and the types are those that the equation asks for.
    """

    psum: Equation

    @property
    def copies(self) -> int:
        return math.prod(map(lax.axis_size, self.psum.params["axes"]))

    def moved(self, ids: Array, rows: Array) -> tuple[Array, Array]:
        device = lax.axis_index(self.psum.params["axes"])

        def of_all(own: Array) -> Array:
            is_own = lax.broadcasted_iota(device.dtype, (self.copies, *own.shape), 0) == device
            parts = jnp.where(is_own, own[None], jnp.zeros((), own.dtype))
            return lax.collapse(bind(self.psum, vary_like(parts, device))[0], 0, 2)

        return of_all(ids + 1) - 1, of_all(rows)


def _of_psum(equation: Equation) -> list[Move] | None:
    are_named = not any(isinstance(x, int) for x in equation.params["axes"])
    fits = are_named and len(equation.invars) == 1 and has_fixed_sizes(equation)
    return [_Exchange(equation.invars[0], equation)] if fits else None


# `slice`, `pad` and `concatenate` also work within rows, so their rules are in `shapes`.
RULES = dict.fromkeys(("psum", "psum_invariant"), PrimitiveRule(moves=_of_psum))
