"""A table and its slots while their idle rows are behind, and the pass that settles them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from threading import RLock
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from .._calls.atomic import Atomic
from .._core.rounding import Seed
from .._jaxpr import outside_all_traces
from .._sparse.ledger.basis import RecurrenceBasis
from .._sparse.ledger.entries import History, Ledger, new_ledger
from .._sparse.ledger.sweep import Stamped, swept
from .advice import PassCounter
from .placement import platform_of

T = TypeVar("T")


@dataclass(eq=False)
class Holder:
    """Where one array of a backlog is kept. It outlives the others once all are settled.

    Attributes:
        stored: The array that a step would be given, whose rows may be behind.
        settled: The same up to date, once something has read it.
    """

    stored: Array
    settled: Any = None


class Backlog:
    """Arrays that fall behind together. Nothing else holds their buffers until they are settled.

    Attributes:
        basis: Which terms their missed steps are made of.
        ledger: How far behind each row is, or None once they have been settled in place.
        lock: Held to use the stored arrays or to replace them.
    """

    def __init__(
        self,
        basis: RecurrenceBasis,
        arrays: Sequence[Array],
        ledger: Ledger,
        seed: Seed | None,
        counter: PassCounter,
    ) -> None:
        self.basis, self.holders = basis, [Holder(x) for x in arrays]
        self.ledger: Ledger | None = _split_like(arrays[0], ledger)
        self.lock = RLock()
        self._seed, self._counter = seed, counter

    def settle_if_scattered(self) -> None:
        """Settles now, while all processes are here, if one could not do so alone later."""
        arrays, ledger = self.arrays(), self.ledger
        if ledger and not arrays[0].is_fully_addressable and not _are_split_alike(arrays, ledger):
            self._settle_in_place(ledger)
            self._counter.count_pass(is_read=False, is_scattered=True)

    def guard(self) -> Atomic:
        """A block in which no other thread and no signal handler settles the arrays."""
        return Atomic([self.lock])

    def arrays(self) -> list[Array]:
        """The arrays as they are stored. Use them inside the `guard`."""
        return [x.stored for x in self.holders]

    def block_until_ready(self, holder: Holder) -> None:
        """Waits for an array outside the guard, so that Ctrl-C need not wait with it."""
        while True:
            array = holder.stored
            try:
                array.block_until_ready()
                return
            except RuntimeError:
                with self.guard():
                    if holder.stored is array:  # Otherwise a reader has just overwritten it.
                        raise

    def settle(self, is_read: bool) -> None:
        """Gives every holder its `settled` array, in one pass, unless that has been done."""
        with self.guard():
            if self.ledger is None or self.holders[0].settled is not None:
                return
            if self.holders[0].stored.is_fully_addressable:
                self._settle_in_place(self.ledger)
            else:
                self._settle_own_shards(self.ledger)
        self._counter.count_pass(is_read)

    def _settle_in_place(self, ledger: Ledger) -> None:
        arrays = self.arrays()
        overwritten = [*arrays, ledger.stamps]
        shardings = tuple(x.sharding if x.committed else None for x in overwritten)
        settle = _in_place(self.basis, self._platform(), shardings)
        operands = overwritten, ledger.history, self._seed
        *settled, _ = _apart_from_the_reader(ledger, settle, *operands)
        for holder, array in zip(self.holders, settled, strict=True):
            holder.stored = holder.settled = array
        self.ledger, self.holders = None, []

    def _platform(self) -> str:
        return platform_of(self.holders[0].stored.sharding) or jax.default_backend()

    def _settle_own_shards(self, ledger: Ledger) -> None:
        """Settles copies, device by device, and leaves the backlog as it is.

        One process may read its shards alone, as a checkpointer does. It must not wait for the
        others, and its next step must start from the same state as theirs.
        """
        arrays, settled_shards = self.arrays(), []
        for shard in arrays[0].addressable_shards:
            whole = Stamped(self.basis, arrays, ledger.stamps, self._seed, None), ledger.history
            part, history = jax.tree.map(partial(_shard_on, shard.device), whole)
            each = len(ledger.stamps) // len(arrays[0])  # A stack has many rows in each entry.
            part = replace(part, first_row=np.int32((shard.index[0].start or 0) * each))
            own = _apart_from_the_reader(ledger, _settled, part, history, self._platform())
            settled_shards.append(own.arrays)
        for holder, *shards in zip(self.holders, *settled_shards, strict=True):
            like = holder.stored
            holder.settled = jax.make_array_from_single_device_arrays(
                like.shape, like.sharding, shards
            )


def _split_like(table: Array, ledger: Ledger) -> Ledger:
    """The ledger, with its stamps split as the table's rows are if each device had them all.

    That is so after a step that splits a table, as `in_shardings` does with one from the host.
    """
    sharding = table.sharding
    if sharding.is_fully_replicated or not ledger.stamps.is_fully_replicated:
        return ledger
    by_rows, _ = _ledger_shardings(sharding)
    if by_rows.is_fully_replicated:
        return ledger
    return ledger._replace(stamps=jax.device_put(ledger.stamps, by_rows))


def _shard_on(device: Any, array: Array) -> Array:
    return next(x.data for x in array.addressable_shards if x.device == device)


def _are_split_alike(arrays: Sequence[Array], ledger: Ledger) -> bool:
    """Whether each device has all that it needs to settle its own part of the arrays."""
    table, stamps = arrays[0], ledger.stamps
    return (
        all(x.sharding.is_equivalent_to(table.sharding, table.ndim) for x in arrays)
        and _have_the_same_rows(table.sharding, stamps.sharding, table.shape)
        and ledger.vectors.is_fully_replicated
    )


@lru_cache(256)  # Every step asks, and the answer takes a look at every device.
def _have_the_same_rows(of_table: Any, of_stamps: Any, shape: tuple[int, ...]) -> bool:
    """Whether these shardings give each device the stamps of its rows of a table, and no others."""
    parts, rows = of_table.devices_indices_map(shape), of_stamps.devices_indices_map(shape[:1])
    return all(part[0] == rows[device][0] for device, part in parts.items())


def _apart_from_the_reader(ledger: Ledger, function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, whatever trace, mesh and settings the reader of an array has."""
    is_double = ledger.vectors.dtype == np.float64
    with outside_all_traces(), jax.enable_x64(is_double), jax.disable_jit(False):
        try:
            no_mesh = jax.set_mesh(None)
        except ValueError:  # Only another thread can leave the named axes of a `shard_map`.
            again: Callable[..., T] = _apart_from_the_reader
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(again, ledger, function, *arguments).result()
        with no_mesh:
            return function(*arguments)


@partial(jax.jit, static_argnames="platform")
def _settled(table: Stamped, history: History, platform: str) -> Stamped:
    return swept([table], history, history.age > 0, platform)[0]


@lru_cache(256)
def _in_place(basis: RecurrenceBasis, platform: str, shardings: tuple[Any, ...]) -> Any:
    """The pass that overwrites the arrays and, last among them, the stamps that it would copy."""

    def settle(overwritten: list[Array], history: History, seed: Any) -> list[Array]:
        *arrays, stamps = overwritten
        table = _settled(Stamped(basis, arrays, stamps, seed), history, platform)
        return [*table.arrays, table.stamps]

    return jax.jit(settle, donate_argnums=0, out_shardings=list(shardings))


def placed_ledger(
    basis: RecurrenceBasis, table: Any, joined: History | None, is_abstract: bool
) -> Ledger:
    """The ledger of a `table` that is up to date, placed as a step would return it.

    The step then runs the same compiled program whether or not its tables are behind. The stamps
    say that its rows have taken all the steps of a history that it has `joined`.
    """
    like = jax.ShapeDtypeStruct(table.shape, jax.typeof(table).dtype)
    sharding = getattr(table, "sharding", None) if getattr(table, "committed", True) else None
    make = _ledger_maker(basis, like, *_ledger_shardings(sharding))
    age = joined.age if joined else None
    ledger = make.eval_shape(age) if is_abstract else make(age)
    return Ledger(ledger.stamps, *joined) if joined else ledger


def _ledger_shardings(of_table: Any) -> tuple[Any, Any]:
    """The sharding of a table's stamps, and that of the rest of its ledger."""
    if not isinstance(of_table, NamedSharding):
        return of_table, of_table
    row_axes = of_table.spec[0] if of_table.spec else None
    by_rows = PartitionSpec(row_axes) if row_axes else PartitionSpec()
    return of_table.update(spec=by_rows), of_table.update(spec=PartitionSpec())


@lru_cache(256)
def _ledger_maker(
    basis: RecurrenceBasis, table: jax.ShapeDtypeStruct, by_rows: Any, everywhere: Any
) -> Any:
    shardings = Ledger(by_rows, everywhere, everywhere)
    rows = table.update(shape=(basis.classes.height,))

    def make(age: Array | None) -> Ledger:
        ledger = new_ledger(basis, [rows])
        return ledger if age is None else ledger._replace(stamps=ledger.stamps + age)

    return jax.jit(make, out_shardings=shardings)
