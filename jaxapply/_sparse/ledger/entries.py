"""The ledger, which holds what the steps that really ran have done to an idle row.

A row's *stamp* is the step at which it was last up to date. For each stamp, the ledger has an
*entry*: the coefficient of every feature in every array, from that step to the present one.

A quotient adds `m / (sqrt(c * v + d) + e)` at each step, with other `c`, `d` and `e`. Let `r(v)` be
the first of those divisors after a stamp. Then they sum to `m / r(v)` times a smooth function of
`z = r(0) / r(v)`, of which the entry keeps a polynomial that is exact at `z = 0`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.numerics import scalar_dtype
from ..._core.transform import per_row
from ..selection import RowSelection
from .basis import MAXIMUM, QUOTIENT, Feature, RecurrenceBasis, linear

LENGTH = 1024
"""The most steps that a ledger holds."""
POLYNOMIAL_TERMS = 6


@dataclass(frozen=True)
class Share:
    """Names the coefficient of a feature in an array. For a quotient, it names one `term` of it."""

    array: int
    feature: Feature
    term: int = 0


@dataclass(frozen=True)
class Lost:
    """Names what rounding has dropped from a share."""

    share: Share


@dataclass(frozen=True)
class Note:
    """Names one of the scalars inside a feature.

    A quotient has the `c`, `d` and `e` of its first divisor, and then the factor of `v` in any
    maximum under its root. A maximum has the largest such factor.
    """

    feature: Feature
    place: int = 0


Field: TypeAlias = Share | Lost | Note
Entries: TypeAlias = dict[Field, Array]
"""A vector for each field of an entry, with an element for each stamp or for each of some rows."""


class History(NamedTuple):
    """The steps that a ledger holds, which do not depend on its table.

    Attributes:
        age: How many there are.
        vectors: A matrix with a vector for each field of `blank_entry`: its value in the entry of
            each stamp, class after class. XLA runs a step on one array far sooner than on twenty.
    """

    age: Array
    vectors: Array


class Ledger(NamedTuple):
    """How far behind the rows of a table are.

    Attributes:
        stamps: For each row, how many of the ledger's steps it has taken, counted from the first
            stamp of its class.
        age, vectors: Its `history`.
    """

    stamps: Array
    age: Array
    vectors: Array

    @property
    def history(self) -> History:
        return History(self.age, self.vectors)


def shares_of(array: int, feature: Feature) -> list[Share]:
    """The fields that make up a feature's coefficient in an array."""
    count = {QUOTIENT: POLYNOMIAL_TERMS, MAXIMUM: 0}.get(feature.kind, 1)
    return [Share(array, feature, term) for term in range(count)]


def own_share(array: int) -> Share:
    """The field that says how much of itself an array has kept."""
    return Share(array, linear(array))


def notes_of(feature: Feature) -> list[Note]:
    """The fields for the scalars inside a feature."""
    count = {QUOTIENT: len(feature.arrays) + 1, MAXIMUM: 1}.get(feature.kind, 0)
    return [Note(feature, place) for place in range(count)]


@cache
def blank_entry(basis: RecurrenceBasis) -> dict[Field, int]:
    """The entry of a row that is up to date: each array is all of itself, and nothing else."""
    shares = [
        share
        for array, features in enumerate(basis.features)
        for feature in features
        for share in shares_of(array, feature)
    ]
    entry: dict[Field, int] = {x: int(x == own_share(x.array)) for x in shares}
    entry |= {Lost(x): 0 for x in shares}
    entry |= {note: 0 for x in basis.of_kind(QUOTIENT, MAXIMUM) for note in notes_of(x)}
    return entry


def blank_column(basis: RecurrenceBasis, dtype: Any) -> np.ndarray:
    """The `blank_entry` as a column of a history's matrix."""
    return np.array(list(blank_entry(basis).values()), dtype)[:, None]


def each_vector(vectors: Array) -> list[Array]:
    """The vectors of a history's matrix, each in the form that a native loop reads in place."""
    return [lax.index_in_dim(vectors, i, keepdims=False) for i in range(len(vectors))]


def new_ledger(basis: RecurrenceBasis, arrays: Sequence[Any], steps: int | None = None) -> Ledger:
    """The ledger of `arrays` that are up to date, and that will take at most so many `steps`."""
    length, classes = min((steps or LENGTH) + 2, LENGTH), basis.classes
    size, blank = length * classes.count, blank_column(basis, scalar_dtype(arrays))
    vectors = jnp.broadcast_to(blank, (len(blank), size))
    stamps = per_row(arrays[0], 0, jnp.int32)
    if classes.count > 1:
        stamps += classes.spread(np.arange(0, size, length, dtype=np.int32))
    return Ledger(stamps, jnp.zeros((), jnp.int32), vectors)


def length_of(basis: RecurrenceBasis, ledger: Ledger | History) -> int:
    """How many entries a ledger has for each class of rows."""
    return ledger.vectors.shape[1] // basis.classes.count


def first_stamps(
    basis: RecurrenceBasis, ledger: Ledger | History, stamps: Callable[[], Array]
) -> Any:
    """For some `stamps()`, the first stamp of each one's class. With one class, none is read."""
    length = length_of(basis, ledger)
    return 0 if basis.classes.count == 1 else lax.div(stamps(), np.int32(length)) * length


def next_stamps(basis: RecurrenceBasis, ledger: Ledger, selection: RowSelection) -> Array:
    """The stamps of the selected rows once they have taken the step that is being recorded."""
    first = first_stamps(basis, ledger, lambda: selection.take(ledger.stamps))
    return jnp.broadcast_to(first + ledger.age + 1, selection.ids.shape)
