"""The ledgers of several tables, of which those that take the same steps share one history."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from .entries import History, Ledger


def numbered(keys: Iterable[Hashable]) -> tuple[int, ...]:
    """A number for each key, counting from 0 in order of appearance. Equal keys get the same."""
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(x, len(numbers)) for x in keys)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ledgers:
    """A ledger for each of some groups of arrays. A step records and sweeps once for each history.

    Attributes:
        stamps: Those of each group.
        histories: The distinct ones.
        numbers: For each group, the position of its history among those.
    """

    stamps: list[Any] = field(default_factory=list)
    histories: list[History] = field(default_factory=list)
    numbers: tuple[int, ...] = field(default=(), metadata={"static": True})

    @staticmethod
    def of(ledgers: Sequence[Ledger], numbers: tuple[int, ...]) -> "Ledgers":
        """These ledgers, where those with the same number have the same history."""
        firsts = (ledgers[numbers.index(x)] for x in range(len(set(numbers))))
        return Ledgers([x.stamps for x in ledgers], [x.history for x in firsts], numbers)

    def each(self) -> list[Ledger]:
        """The ledger of each group."""
        pairs = zip(self.stamps, self.numbers, strict=True)
        return [Ledger(stamps, *self.histories[number]) for stamps, number in pairs]

    def sharers(self, number: int) -> list[int]:
        """The positions of the groups that have this history."""
        return [i for i, own in enumerate(self.numbers) if own == number]
