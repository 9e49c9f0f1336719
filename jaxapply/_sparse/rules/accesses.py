"""The equations that read or write a few rows of a table: lookups, and their gradients."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._core.indexing import narrow
from ..._core.rows import sums
from ..._jaxpr import Equation, Var, bind, new_var, shape
from ..selection import RowSelection
from ..sharding import on_every_device
from .moves import Move, sliced_rows
from .rule import PrimitiveRule, has_fixed_rows
from .windows import SCATTERS, Windows, as_int32, has_windows


class Access(ABC):
    """An equation that can run on just the rows that it names.

    Attributes:
        is_write: Whether its result is as tall as the table. Otherwise it is a lookup.
        table: The variable whose rows it names: the operand of a lookup, or the result of a write.
        source: The tall value that it reads or starts from. Without one, it starts from `fill`.
        operands: Its other variables.
        count: How many rows it names, with repeats.
        takes_whole_rows: Whether it reads or adds to all of each row.
        is_unique: Whether it only adds to whole rows, and promises that they differ.
        index: The first of its `operands`, if its `ids` need no other.
    """

    count: int
    fill: Var | None = None
    index: Var | None = None
    takes_whole_rows = is_unique = False

    def __init__(self, equation: Equation, is_write: bool) -> None:
        self.equation, self.is_write = equation, is_write
        self.table = equation.outvars[0] if is_write else equation.invars[0]
        self.source: Var | None = equation.invars[0]
        self.operands = equation.invars[1:]

    @property
    def height(self) -> int:
        return shape(self.table)[0]

    @abstractmethod
    def ids(self, operands: Sequence[Any], table: Any) -> Array:
        """From the values of its `operands`, the rows that it names, or -1 for none."""

    @abstractmethod
    def read(self, rows: Array, ids: Array, operands: Sequence[Any]) -> Array:
        """A lookup's result, from one row for each of its ids."""

    @abstractmethod
    def write(self, rows: Any, places: Any, operands: Sequence[Any], at: RowSelection) -> Array:
        """The selected rows of a write's result, from those of its source.

        `places` says where its ids lie among the selected rows, or is None if they are the same.
        """

    def covers(self, write: "Access") -> bool:
        """Whether this lookup names all the rows that `write` does, each by the same index."""
        return False


class _Indexed(Access):
    """A gather or a scatter, whose `window` moves along the `axes` that its indices name."""

    def __init__(self, equation: Equation) -> None:
        windows = Windows.of(equation)
        super().__init__(equation, windows.is_write)
        self.window, self.axes, self.batch = windows.sizes, windows.axes, windows.batch
        self.count, self.clamps = math.prod(self.batch), windows.clamps
        self.index = self.operands[0]
        self.takes_whole_rows = (
            equation.primitive.name in ("gather", "scatter-add")
            and self.window[1:] == shape(self.table)[1:]
            and all(i >= len(self.batch) for i in windows.value_axes)
            and not windows.batched
        )
        is_promised = self.is_write and equation.params["unique_indices"]
        self.is_unique = is_promised and self.takes_whole_rows and not self.clamps

    def ids(self, operands: Sequence[Any], table: Any) -> Array:
        columns = list(jnp.unstack(as_int32(on_every_device(operands[0], table)), axis=-1))
        ids = columns.pop(self.axes.index(0))
        if self.clamps:
            return jnp.clip(ids, 0, self.height - 1)
        if self.takes_whole_rows:  # It starts each at 0, as under `vmap`, or else misses the table.
            for column in columns:
                ids = jnp.where(column == 0, ids, -1)
        return narrow(ids, self.height)

    def covers(self, write: Access) -> bool:
        return (
            isinstance(write, _Indexed)
            and write.is_write
            and write.takes_whole_rows
            and self.takes_whole_rows
            and (self.height, self.axes) == (write.height, write.axes)
            and write.operands[0] is self.operands[0]
            and (self.clamps or not write.clamps)
        )

    def read(self, rows: Array, ids: Array, operands: Sequence[Any]) -> Array:
        if not self.takes_whole_rows:
            places = jnp.arange(self.count, dtype=jnp.int32).reshape(self.batch)
            return self._at_places(rows, jnp.where(ids < 0, -1, places), *operands)
        rows = rows.reshape(shape(self.equation.outvars[0]))
        fill_value = self.equation.params["fill_value"]
        if self.clamps or fill_value == 0:
            return rows
        is_missing = jnp.expand_dims(ids < 0, range(ids.ndim, rows.ndim))
        return jnp.where(is_missing, np.array(fill_value, rows.dtype), rows)

    def write(self, rows: Any, places: Any, operands: Sequence[Any], at: RowSelection) -> Array:
        if self.takes_whole_rows:
            return with_sums(rows, operands[1], self.batch, places, at, self.table)
        return self._at_places(rows, places, *operands)

    def _at_places(self, rows: Array, places: Array, indices: Array, *updates: Array) -> Array:
        """The equation on `rows` in place of the table, and on `places` in place of its ids."""
        indices = as_int32(indices).at[..., self.axes.index(0)].set(places)
        promises = {"indices_are_sorted": False, "unique_indices": False}
        return bind(self.equation, rows, indices, *updates, **promises)[0]


def with_sums(
    rows: Array, values: Array, batch: tuple[int, ...], places: Any, at: RowSelection, table: Var
) -> Array:
    """The selected `rows` of a table, with each of a batch of `values` added at its place."""
    values = on_every_device(values, at.table, len(batch))
    if places is None:
        added = jnp.reshape(values, (math.prod(batch), *shape(table)[1:]))
    else:
        added = sums(jnp.reshape(values, places.shape + shape(table)[1:]), places, at.room)
    added = at.laid_out(at.dealt(added), table.aval)
    return (rows.astype(added.dtype) + added).astype(rows.dtype)


class _Dynamic(Access):
    """Consecutive rows from a traced start, as in `table[id]`."""

    def __init__(self, equation: Equation) -> None:
        super().__init__(equation, is_write=equation.primitive.name == "dynamic_update_slice")
        self.count = shape(equation.invars[1] if self.is_write else equation.outvars[0])[0]

    def ids(self, operands: Sequence[Any], table: Any) -> Array:
        start = as_int32(jnp.asarray(operands[1 if self.is_write else 0]))
        start = jnp.clip(start, 0, self.height - self.count)
        return start + jnp.arange(self.count, dtype=jnp.int32)

    def read(self, rows: Array, ids: Array, operands: Sequence[Any]) -> Array:
        return bind(self.equation, rows, *operands)[0]  # The start clamps to the first row.

    def write(self, rows: Any, places: Any, operands: Sequence[Any], at: RowSelection) -> Array:
        (written,) = bind(self.equation, rows[places], *operands)
        return rows.at[places].set(written, unique_indices=True)


class _Spaced(Access):
    """Evenly spaced rows, as in `table[3]`, whose gradient is a `pad` with no tall operand."""

    def __init__(self, equation: Equation) -> None:
        super().__init__(equation, is_write=equation.primitive.name == "pad")
        if self.is_write:
            self.source, self.operands, self.fill = None, equation.invars, equation.invars[1]
            low, high, gap = equation.params["padding_config"][0]
            crops = min(low, high) < 0
            self.range = range(0) if crops else range(low, self.height - high, gap + 1)
        else:
            self.range = sliced_rows(equation)
        self.count = len(self.range)

    def ids(self, operands: Sequence[Any], table: Any) -> Array:
        return jnp.arange(self.range.start, self.range.stop, self.range.step, jnp.int32)

    def read(self, rows: Array, ids: Array, operands: Sequence[Any]) -> Array:
        params = self.equation.params
        every_row = {"start_indices": 0, "limit_indices": self.count, "strides": 1}
        changes = {key: (x, *params[key][1:]) for key, x in every_row.items() if params[key]}
        return bind(self.equation, rows, **changes)[0]

    def write(self, rows: Any, places: Any, operands: Sequence[Any], at: RowSelection) -> Array:
        values, fill = operands
        within_rows = (0, 0, 0), *self.equation.params["padding_config"][1:]
        rows = jnp.full((at.room, *shape(self.table)[1:]), fill)
        return rows.at[places].set(lax.pad(values, fill, within_rows), unique_indices=True)


class AddedRows(Access):
    """A write whose `operands` stand for what another part of the step computes.

    They are some ids, a row for each, and the `fill`: a row that it adds to all the others too.
    That is zero, unless a scalar has turned the idle rows of a gradient into NaN.
    """

    takes_whole_rows = True

    def __init__(self, equation: Equation, result: Var, count: int) -> None:
        self.equation, self.is_write, self.table, self.count = equation, True, result, count
        self.operands = [new_var(result.aval) for _ in range(3)]  # Only their names are used.
        self.fill = self.operands[2]

    def ids(self, operands: Sequence[Any], table: Any) -> Array:
        return operands[0]

    def read(self, rows: Array, ids: Array, operands: Sequence[Any]) -> Array:
        raise TypeError("a sum of rows is not a lookup")

    def write(self, rows: Any, places: Any, operands: Sequence[Any], at: RowSelection) -> Array:
        ids, values, fill = operands
        filled = at.laid_out(lax.broadcast(fill, at.ids.shape), self.table.aval)
        rows = filled if rows is None else rows + filled
        return with_sums(rows, values, ids.shape, places, at, self.table)


class Accumulated(AddedRows):
    """The sum of the gradients of a scan's rounds, each of which has `each` rows."""

    def __init__(self, scan: Equation, source: Var, total: Var, rounds: int, each: int) -> None:
        super().__init__(scan, total, rounds * each)
        self.source = source


class Relocated(AddedRows):
    """The written rows of gradients, after their `moves`."""

    def __init__(self, equation: Equation, moves: Sequence[Move], count: int) -> None:
        super().__init__(equation, equation.outvars[0], count)
        self.moves, self.source = moves, None


def _if_few(access: Access) -> Access | None:
    """A slice that has most of the rows is a pass over them, and not an access."""
    return access if 0 < 2 * access.count <= access.height else None


def indexed_access(equation: Equation) -> Access | None:
    if not has_windows(equation):
        return None
    access = _Indexed(equation)
    names_single_rows = 0 in access.axes and access.window[0] == 1
    return access if names_single_rows and access.count else None


def dynamic_access(equation: Equation) -> Access | None:
    return _if_few(_Dynamic(equation)) if has_windows(equation) else None


def static_access(equation: Equation) -> Access | None:
    return _if_few(_Spaced(equation)) if has_fixed_rows(equation) else None


# `slice` and `pad` also work within rows, so their rules are in `shapes`.
RULES: dict[str, PrimitiveRule] = {
    **dict.fromkeys(("gather", *SCATTERS), PrimitiveRule(access=indexed_access)),
    "dynamic_slice": PrimitiveRule(access=dynamic_access),
    "dynamic_update_slice": PrimitiveRule(access=dynamic_access),
}
