"""Sorts a table's rows into classes, each of which has its own entries in the ledger.

Frozen rows are one class and trained rows another. So is each member of an ensemble, which has its
own rate and its own count of steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

_MOST_FILLS = 2**8
"""More runs than this go into a program as one constant."""


class Runs(NamedTuple):
    """A value for each row: from each of the `starts` to the next, one of the `values`."""

    starts: np.ndarray
    values: np.ndarray

    @staticmethod
    def of(column: np.ndarray) -> "Runs":
        starts = np.flatnonzero(np.append(True, column[1:] != column[:-1]))
        return Runs(starts, column[starts])

    def at(self, ids: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.starts, ids, side="right") - 1]


@dataclass(frozen=True, repr=False)
class RowClasses:
    """The class of each of `height` rows, as the bytes of two vectors of `Runs` in int32."""

    height: int
    starts: bytes
    labels: bytes

    @staticmethod
    def by(keys: Sequence[Runs], height: int) -> "RowClasses":
        """The classes of rows that agree in all the `keys`, numbered in order of appearance."""
        starts = np.unique(np.concatenate([[0], *(x.starts for x in keys)]))
        labels = np.zeros(len(starts), np.int64)
        for key in keys:
            _, own = np.unique(key.at(starts), return_inverse=True)
            pairs = labels * len(starts) + own
            _, first, labels = np.unique(pairs, return_index=True, return_inverse=True)
            by_appearance = np.argsort(np.argsort(first))
            labels = by_appearance[labels]
        return RowClasses(height, *(x.astype(np.int32).tobytes() for x in (starts, labels)))

    def repeated(self, times: int) -> "RowClasses":
        """The classes of so many such tables one after another, no two of which share a class."""
        starts, labels = (
            np.add.outer(each * np.arange(times), x).ravel()
            for x, each in zip(self._runs, (self.height, self.count), strict=True)
        )
        return RowClasses.by([Runs(starts, labels)], self.height * times)

    @cached_property
    def _runs(self) -> Runs:
        return Runs(np.frombuffer(self.starts, np.int32), np.frombuffer(self.labels, np.int32))

    @cached_property
    def examples(self) -> np.ndarray:
        """The first row of each class."""
        return self._runs.starts[np.unique(self._runs.values, return_index=True)[1]]

    @property
    def count(self) -> int:
        return len(self.examples)

    def spread(self, values: np.ndarray) -> Array:
        """For each row, the one of these values that is its class's."""
        of_runs, lengths = values[self._runs.values], np.diff(self._runs.starts, append=self.height)
        if len(lengths) > _MOST_FILLS:
            return jnp.asarray(np.repeat(of_runs, lengths))
        return jnp.concatenate([jnp.full(n, x) for n, x in zip(lengths, of_runs, strict=True)])

    def __repr__(self) -> str:
        return f"{self.height} rows in {self.count} classes"
