"""From the ids that some accesses name, to a selection that has each of those rows once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.repeats import distinct
from ..rules import Access
from ..selection import RowSelection
from ..sharding import on_every_device


@dataclass(frozen=True)
class WantedRows:
    """The `ids` that each of some accesses names, in a table of this type.

    Attributes:
        automatic_axes: Those over which the table's rows are known to be split, if any.
    """

    table: Any
    ids: Mapping[Access, Array]
    automatic_axes: Any

    @property
    def count(self) -> int:
        return sum(x.size for x in self.ids.values())

    @property
    def room(self) -> int:
        """How many rows the selection has, with padding."""
        return min(self.count, self.table.shape[0] + 1)

    @property
    def may_repeat(self) -> bool:
        return len(self.ids) > 1 or not all(x.is_unique for x in self.ids)

    def flat(self) -> Array:
        return on_every_device(jnp.concatenate([x.ravel() for x in self.ids.values()]), self.table)

    def selection(self) -> RowSelection:
        if self.may_repeat:
            return self.among(*distinct(self.flat(), self.room))
        ids = next(iter(self.ids.values())).ravel() if self.ids else jnp.full(1, -1, jnp.int32)
        return RowSelection(self.table, ids, dict.fromkeys(self.ids), self.automatic_axes)

    def among(self, rows: Array, places: Array) -> RowSelection:
        """The selection of the distinct `rows`, where each of the `flat` ids has its place."""
        rows, places = (on_every_device(x, self.table) for x in (rows, places))
        pieces = jnp.split(places, np.cumsum([x.size for x in self.ids.values()])[:-1])
        pairs = zip(self.ids.items(), pieces, strict=True)
        by_access = {access: piece.reshape(x.shape) for (access, x), piece in pairs}
        return RowSelection(self.table, rows, by_access, self.automatic_axes)
