"""The moves of rows that a loop can make, by their operands: arrays, or a jaxpr's variables.

Ids are a vector. A row is any number of last axes, and an id counts through all the others.
"""

from typing import Any, NamedTuple, TypeVar


class Take(NamedTuple):
    """The rows of `table` at `ids`, and zeros for an id outside it."""

    table: Any
    ids: Any


class Put(NamedTuple):
    """`table`, with `rows` at those of the distinct `ids` that lie inside it.

    `readers` were taken from the table, which XLA would copy unless they came first.
    """

    table: Any
    ids: Any
    rows: Any
    readers: tuple[Any, ...] = ()


class Mask(NamedTuple):
    """`rows`, with zeros where the id lies outside `table`."""

    table: Any
    ids: Any
    rows: Any


class Sums(NamedTuple):
    """Rows that are each the sum of the `values` at its place. The result says how many.

    The shape of `values` starts with that of `places`, and a place outside the result is dropped.
    """

    values: Any
    places: Any


Move = Take | Put | Mask | Sums
SomeMove = TypeVar("SomeMove", bound=Move)
