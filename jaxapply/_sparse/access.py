"""The equations that read or write a few rows of a table: lookups, and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.indexing import narrow
from .._core.rows import sums
from .._jaxpr import Equation, Var, bind, shape
from .devices import Picked, whole

Mode = lax.GatherScatterMode
SCATTERS = {"scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}


class Access:
    """An equation that can run on just the rows that it names.

    Attributes:
        writes: Whether its result is as tall as the table.
        table: The variable whose rows it names.
        source: The tall value that it reads or starts from, if any.
        operands: Its other variables.
        count: How many it names, with repeats.
        unique: Whether it only adds to whole rows, and promises that they differ.
    """

    writes: bool
    source: Var
    operands: list[Any]
    table: Var
    count: int
    unique = whole_rows = False

    def __init__(self, equation: Equation) -> None:
        self.equation, self.params = equation, equation.params
        self.table = equation.outvars[0] if self.writes else equation.invars[0]
        self.height = shape(self.table)[0]
        self.source, *self.operands = equation.invars

    def ids(self, operands: Sequence[Any], table: Any) -> Array:
        """From the values of its `operands`, the rows that it names, or -1 for none."""
        raise NotImplementedError

    def covers(self, write: "Access") -> bool:
        """Whether this lookup names all the rows that `write` does, each by the same index."""
        return False

    def read(self, rows: Array, ids: Array, operands: Sequence[Any]) -> Array:
        """Its result, from one row for each of its ids."""
        raise NotImplementedError

    def write(self, rows: Array, places: Any, operands: Sequence[Any], picked: Picked) -> Array:
        """The `picked` rows of its result, from those of its source."""
        raise NotImplementedError


class _Indexed(Access):
    """A gather or a scatter, whose `window` moves along the axes that its indices name."""

    def __init__(self, equation: Equation) -> None:
        self.writes = equation.primitive.name != "gather"
        super().__init__(equation)
        numbers, indices = self.params["dimension_numbers"], shape(equation.invars[1])
        moved, dropped, self.axes, batched, _ = numbers
        if self.writes:
            sizes = iter(shape(equation.invars[2])[i] for i in moved)
            axes = range(len(shape(self.table)))
            window = tuple(1 if i in dropped + batched else next(sizes) for i in axes)
        else:
            window = tuple(self.params["slice_sizes"])
        self.count, self.batch = math.prod(indices[:-1]), indices[:-1]
        self.fits = 0 in self.axes and window[0] == 1 and self.params["mode"] != Mode.ONE_HOT
        trailing = all(i >= len(self.batch) for i in moved) and not batched
        self.whole_rows = trailing and window[1:] == shape(self.table)[1:]
        self.whole_rows &= equation.primitive.name in ("gather", "scatter-add")
        # Without a check of the bounds, XLA clamps an index to read and drops it to write.
        mode = self.params["mode"]
        self.clamps = mode == Mode.CLIP or (mode == Mode.PROMISE_IN_BOUNDS and not self.writes)
        promised = self.writes and self.params["unique_indices"]
        self.unique = promised and self.whole_rows and not self.clamps

    def ids(self, operands: Sequence[Any], table: Any) -> Array:
        columns = [*jnp.unstack(_as_int32(whole(operands[0], table)), axis=-1)]
        ids = columns.pop(self.axes.index(0))
        if self.clamps:
            return jnp.clip(ids, 0, self.height - 1)
        for column in columns if self.whole_rows else ():  # As under `vmap`, where they are zeros.
            ids = jnp.where(column == 0, ids, -1)
        return narrow(ids, self.height)

    def covers(self, write: Access) -> bool:
        if type(write) is not _Indexed or not (
            write.writes and write.whole_rows and self.whole_rows
        ):
            return False
        same = all(getattr(self, x) == getattr(write, x) for x in ("height", "axes"))
        return same and write.operands[0] is self.operands[0] and self.clamps >= write.clamps

    def _on(self, rows: Array, places: Array, indices: Array, *updates: Array) -> Array:
        indices = _as_int32(indices).at[..., self.axes.index(0)].set(places)
        promises = {"indices_are_sorted": False, "unique_indices": False}
        return bind(self.equation, rows, indices, *updates, **promises)[0]

    def read(self, rows: Array, ids: Array, operands: Sequence[Any]) -> Array:
        if not self.whole_rows:
            places = jnp.arange(self.count, dtype=jnp.int32).reshape(self.batch)
            return self._on(rows, jnp.where(ids < 0, -1, places), *operands)
        rows = rows.reshape(shape(self.equation.outvars[0]))
        if self.clamps or self.params["fill_value"] == 0:
            return rows
        missing = jnp.expand_dims(ids < 0, range(ids.ndim, rows.ndim))
        return jnp.where(missing, np.array(self.params["fill_value"], rows.dtype), rows)

    def write(self, rows: Array, places: Any, operands: Sequence[Any], picked: Picked) -> Array:
        if not self.whole_rows:
            return self._on(rows, places, *operands)
        added = self.added(places, operands, picked)
        return (rows.astype(added.dtype) + added).astype(rows.dtype)

    def added(self, places: Any, operands: Sequence[Any], picked: Picked) -> Array:
        """What a scatter of whole rows adds to each. `places` is None if those are its own ids."""
        values = whole(operands[1], picked.table, len(self.batch))
        batch = (self.count,) if places is None else places.shape
        values = jnp.reshape(values, batch + shape(self.table)[1:])
        values = values if places is None else sums(values, places, picked.room)
        return picked.fit(picked.spread(values), self.table.aval)


def _as_int32(indices: Array) -> Array:
    """An index too large for the type stays out of every table's range."""
    limits, wanted = jnp.iinfo(indices.dtype), jnp.iinfo(jnp.int32)
    if limits.max > wanted.max:
        indices = jnp.clip(indices, max(limits.min, -1), wanted.max)
    return jnp.asarray(indices, jnp.int32)


class _Dynamic(Access):
    """Consecutive rows from a traced start, as in `table[id]`."""

    def __init__(self, equation: Equation) -> None:
        self.writes = equation.primitive.name == "dynamic_update_slice"
        super().__init__(equation)
        self.count = shape(equation.invars[1] if self.writes else equation.outvars[0])[0]

    def ids(self, operands: Sequence[Any], table: Any) -> Array:
        start = _as_int32(jnp.asarray(operands[self.writes]))
        return jnp.clip(start, 0, self.height - self.count) + jnp.arange(
            self.count, dtype=jnp.int32
        )

    def read(self, rows: Array, ids: Array, operands: Sequence[Any]) -> Array:
        return bind(self.equation, rows, *operands)[0]  # The start clamps to the first row.

    def write(self, rows: Array, places: Any, operands: Sequence[Any], picked: Picked) -> Array:
        return rows.at[places].set(
            bind(self.equation, rows[places], *operands)[0], unique_indices=True
        )


class _Static(Access):
    """Evenly spaced rows, as in `table[3]`, whose gradient is a `pad` with no tall operand."""

    def __init__(self, equation: Equation) -> None:
        self.writes = equation.primitive.name == "pad"
        super().__init__(equation)
        if self.writes:
            self.source, self.operands = None, equation.invars
            low, high, gap = self.params["padding_config"][0]
            self.range = (
                range(low, self.height - high, gap + 1) if min(low, high) >= 0 else range(0)
            )
        else:
            step = (self.params["strides"] or (1,))[0]
            self.range = range(
                self.params["start_indices"][0], self.params["limit_indices"][0], step
            )
        self.count = len(self.range)

    def ids(self, operands: Sequence[Any], table: Any) -> Array:
        return jnp.arange(self.range.start, self.range.stop, self.range.step, jnp.int32)

    def read(self, rows: Array, ids: Array, operands: Sequence[Any]) -> Array:
        firsts = {"start_indices": 0, "limit_indices": self.count, "strides": 1}
        changes = {k: self.params[k] and (x, *self.params[k][1:]) for k, x in firsts.items()}
        return bind(self.equation, rows, **changes)[0]

    def write(self, rows: Array, places: Any, operands: Sequence[Any], picked: Picked) -> Array:
        columns = (0, 0, 0), *self.params["padding_config"][1:]
        rows = jnp.full((picked.room, *shape(self.table)[1:]), operands[1])
        return rows.at[places].set(lax.pad(operands[0], operands[1], columns), unique_indices=True)


class Stacked(_Indexed):
    """The sum of the gradients of a scan's rounds, whose ids and rows that scan stacks."""

    writes = whole_rows = True

    def __init__(self, source: Var, table: Var, rounds: int, count: int) -> None:
        self.source, self.table, self.operands = source, table, [(self, "ids"), (self, "rows")]
        self.count, self.batch = rounds * count, (rounds, count)

    def ids(self, operands: Sequence[Any], table: Any) -> Array:
        return operands[0]


_KINDS: dict[str, type[Access]] = {
    **dict.fromkeys(("gather", *SCATTERS), _Indexed),
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice"), _Dynamic),
    **dict.fromkeys(("slice", "pad"), _Static),
}


def access(equation: Equation) -> Access | None:
    """The equation as an access to rows, if it is one."""
    kind = _KINDS.get(equation.primitive.name)
    if kind is None or not shape(equation.invars[0]) or 0 in shape(equation.outvars[0]):
        return None
    if any(jax.export.is_symbolic_dim(n) for x in equation.invars for n in shape(x)):
        return None
    found = kind(equation)
    if isinstance(found, _Indexed) and (not found.fits or found.whole_rows):
        return found if found.fits and found.count else None
    few = found.count and (isinstance(found, _Indexed) or 2 * found.count <= found.height)
    return found if few else None
