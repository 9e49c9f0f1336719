"""The shapes of a *stack*: a table in which several leading axes name a row."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from jax import Array, lax

Shape: TypeAlias = tuple[int, ...]


def depth_of(sizes: Shape, height: int) -> int | None:
    """The fewest leading axes that have so many entries, if any have."""
    return next((k for k in range(1, len(sizes) + 1) if math.prod(sizes[:k]) == height), None)


def with_height(sizes: Shape, height: int) -> Shape:
    """The shape that has the same elements in so many rows, and keeps the last axes as they are."""
    depth = next(k for k in range(1, len(sizes) + 1) if math.prod(sizes[:k]) % height == 0)
    rest = math.prod(sizes[:depth]) // height
    row = (rest, *sizes[depth:]) if rest > 1 else sizes[depth:]
    return height, *row


def reshaped(x: Array, sizes: Sequence[int]) -> Array:
    """`x` in another shape, or else itself, as a token or a mutable array must stay."""
    return x if getattr(x, "shape", ()) == tuple(sizes) else lax.reshape(x, sizes)


def as_rows(x: Array, height: int) -> Array:
    """A table or a stack as so many rows. This moves no data."""
    return reshaped(x, with_height(x.shape, height))
