"""Runs a pure function on the values of cells, and stores all of its results or none.

Such a function takes `(written, *read, *operands)`. It returns one list, of the new `written` and
then its other results.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from operator import attrgetter
from typing import Any

import jax
from jax import Array
from jax.core import Tracer

from .._calls.atomic import Atomic
from .._core.call import Step
from .._native import eager
from .cell import COPIED, Cell, Traced, staged

_array, _turn, _lock = map(attrgetter, ("array", "turn", "lock"))


def turn_of(cells: Iterable[Cell]) -> Atomic:
    """The block around a call on `cells`. Locks that are taken in one order cannot deadlock."""
    return Atomic(sorted(map(_turn, cells), key=id))


def donating(jitted: Step, written: list[Cell], read: list[Cell], operands: Any) -> list[Array]:
    """Lets `jitted` overwrite the arrays. Returns all of its results."""
    for cell in written:
        if cell.lender() is not None:
            raise TypeError(COPIED)
    for x in operands if written else ():
        if hasattr(x, "block_until_ready"):  # If computing it fails, it would spoil the new values.
            x.block_until_ready()
    with Atomic([*sorted(map(_turn, written + read), key=id), *map(_lock, written)]):
        results = jitted([*map(_array, written)], *map(_array, read), *operands)
        for i, cell in enumerate(written):
            cell.array, cell.snapshot = results[i], None
    return results


def on_copies(jitted: Step, written: list[Cell], read: list[Cell], operands: Any) -> list[Array]:
    """Leaves the cells as they are, and open to readers, until the call has succeeded."""
    with turn_of(written + read):
        # A transformation may keep its inputs, or return them.
        inputs = [x.array if eager() and type(x) is Cell else x.leaf() for x in read]
        results = jitted([x.read() for x in written], *inputs, *operands)
        if staged() or Traced in map(type, written):
            for i, cell in enumerate(written):
                cell.write(results[i])
        elif any(isinstance(x, Tracer) for x in results[: len(written)]):
            raise TypeError("Ref: it holds one value, so `vmap` cannot update it with a batch")
        elif written:
            jax.block_until_ready(results)
            donating(lambda _: results, written, [], ())
    return results


def debugging() -> bool:
    """Whether JAX checks for NaNs or infinities. It then uses a call's inputs a second time."""
    return jax.debug_nans.value or jax.debug_infs.value


def overwrite(cells: list[Cell], step: Step, operands: list[Any], is_eager: bool) -> None:
    """Runs `step` in place."""
    shardings, donate = [], is_eager and not debugging()
    for cell in cells:
        shardings.append(cell.sharding)
        donate = donate and type(cell) is Cell
    (donating if donate else on_copies)(_jitted(step, donate, *shardings), cells, [], operands)


@lru_cache(4096)
def _jitted(step: Step, donate: bool, *shardings: Any) -> Callable[..., Any]:
    def update(state: list[Array], *operands: Any) -> list[Array]:
        return step(state, *jax.lax.stop_gradient(operands))

    # Left to itself, XLA may change the sharding of a donated array.
    # Inside a whole step, a native loop must see what else reads the variable, so it is inlined.
    donated = 0 if donate else ()
    return jax.jit(update, donate_argnums=donated, out_shardings=[*shardings], inline=True)
