"""Brings every row up to date in place, a block at a time, so that it needs little scratch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._core.indexing import vary_like
from ..._core.rounding import Seed, round_randomly, round_square
from ..._native import fuse
from ..selection import RowSelection
from ..sharding import side_by_side
from ..stacks import as_rows, reshaped
from .basis import RecurrenceBasis
from .catching_up import caught_up
from .entries import Ledger, first_stamps

_LARGEST_BLOCK = 2**13  # In rows.
_FEWEST_BLOCKS = 64


@partial(jax.jit, static_argnums=0)
def swept(
    basis: RecurrenceBasis,
    arrays: Sequence[Array],
    ledger: Ledger,
    due: Array,
    seed: Seed | None,
    first_row: Any = 0,
) -> tuple[list[Array], Array]:
    """If `due`, the arrays with every row up to date, and stamps that count from now.

    A row that has already taken a step past the ledger's last gets the stamp 1. Half precision is
    rounded at random if there is a `seed`, by bits that depend on a row's number in its table, in
    which the arrays start at `first_row`.
    """

    def sweep(offset: Any, parts: list[Array]) -> list[Array]:
        return _swept_part(basis, parts, ledger, due, seed, first_row + offset)

    rows = [as_rows(x, len(ledger.stamps)) for x in arrays]
    *rows, stamps = side_by_side(sweep, [*rows, ledger.stamps])
    return [reshaped(new, old.shape) for new, old in zip(rows, arrays, strict=True)], stamps


def _swept_part(
    basis: RecurrenceBasis,
    parts: list[Array],
    ledger: Ledger,
    due: Array,
    seed: Seed | None,
    first_row: Any,
) -> list[Array]:
    """Sweeps one device's rows of the arrays, and of the stamps, which come last in `parts`."""
    table = jax.typeof(parts[0])
    height = table.shape[0]
    size = min(_LARGEST_BLOCK, -(-height // _FEWEST_BLOCKS))

    def rounded(rows: Array, dtype: Any, ids: Array, number: int) -> Array:
        # Only an array that is made of itself alone can be a slot that a step divides by.
        is_slot = all(number in x.arrays[:1] or not x.arrays for x in basis.features[number])
        if seed is not None:
            return round_randomly(rows, dtype, seed, number, rows=ids, slot=is_slot)
        return round_square(rows, dtype) if is_slot else rows.astype(dtype)

    def sweep_block(block: Array, parts: list[Array]) -> list[Array]:
        ids = block * size + jnp.arange(size, dtype=jnp.int32)
        selection = RowSelection(table, jnp.where(ids < height, ids, -1))

        def visit(parts: list[Array]) -> list[Array]:
            *arrays, stamps = parts
            rows = caught_up(basis, arrays, ledger._replace(stamps=stamps), selection)
            rows = [rounded(x, arrays[i].dtype, first_row + ids, i) for i, x in enumerate(rows)]
            old = selection.take(stamps)
            first = first_stamps(basis, ledger, lambda: old)
            is_ahead = old > first + ledger.age
            return selection.put(parts, [*rows, first + is_ahead.astype(jnp.int32)], [])

        return fuse(visit, parts)

    blocks = jnp.where(due, -(-height // size), 0)
    return lax.fori_loop(0, blocks, sweep_block, [vary_like(x, due, *parts) for x in parts])
