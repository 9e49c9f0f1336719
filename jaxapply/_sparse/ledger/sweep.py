"""Brings every row up to date in place, a block at a time, so that it needs little scratch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._core.indexing import vary_like
from ..._core.rounding import Seed, round_randomly, round_square
from ..._native import fuse
from ..profit import rounds_of_a_sweep
from ..selection import RowSelection
from ..sharding import SideBySide
from ..stacks import as_rows, reshaped
from .basis import RecurrenceBasis
from .catching_up import caught_up
from .entries import History, Ledger, first_stamps


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stamped:
    """A table and its slots, with the stamps of their rows.

    Half precision is rounded at random if there is a `seed`, by bits that depend on a row's number
    in its table, in which the arrays start at `first_row`.
    """

    basis: RecurrenceBasis = field(metadata={"static": True})
    arrays: Sequence[Array]
    stamps: Array
    seed: Seed | None
    first_row: Any = 0


@partial(jax.jit, static_argnames="platform")
def swept(tables: Sequence[Stamped], history: History, due: Array, platform: str) -> list[Stamped]:
    """If `due`, the tables with every row up to date, and stamps that count from now.

    A row that has already taken a step past the history's last gets the stamp 1. One loop serves
    all the tables, since the host must wait for an accelerator at each loop.
    """
    rows = [[*(as_rows(y, len(x.stamps)) for y in x.arrays), x.stamps] for x in tables]
    splits = [SideBySide(jax.typeof(x[0])) for x in rows]
    rounds = rounds_of_a_sweep(max(x.part_height for x in splits), platform)

    def sweep_a_block(table: Stamped, split: SideBySide, block: Array, parts: list[Array]) -> Any:
        def of_one_part(offset: Any, own: list[Array]) -> list[Array]:
            part = Stamped(table.basis, own[:-1], own[-1], table.seed, table.first_row + offset)
            return _with_a_block_swept(part, history, block, -(-split.part_height // rounds))

        return split.map(of_one_part, parts)

    def one_round(block: Array, all_parts: list[list[Array]]) -> list[list[Array]]:
        each = zip(tables, splits, all_parts, strict=True)
        return [sweep_a_block(table, split, block, parts) for table, split, parts in each]

    starts = [
        split.parts([vary_like(x, due, *own) for x in own])
        for split, own in zip(splits, rows, strict=True)
    ]
    ends = lax.fori_loop(0, jnp.where(due, rounds, 0), one_round, starts)
    results = []
    for table, split, parts, old in zip(tables, splits, ends, rows, strict=True):
        *new, stamps = split.joined(parts, old)
        arrays = [reshaped(x, like.shape) for x, like in zip(new, table.arrays, strict=True)]
        results.append(replace(table, arrays=arrays, stamps=stamps))
    return results


@partial(jax.jit, static_argnames="size")
def _with_a_block_swept(table: Stamped, history: History, block: Array, size: int) -> list[Array]:
    """The table's arrays and then its stamps, with one block of so many rows up to date."""
    basis, kind = table.basis, jax.typeof(table.arrays[0])
    ids = block.astype(jnp.int32) * size + jnp.arange(size, dtype=jnp.int32)
    selection = RowSelection(kind, jnp.where(ids < kind.shape[0], ids, -1))

    def rounded(rows: Array, number: int) -> Array:
        dtype, row_numbers = table.arrays[number].dtype, table.first_row + ids
        divides = basis.divides_by(number)
        if table.seed is not None:
            return round_randomly(
                rows, dtype, table.seed, number, rows=row_numbers, divides=divides
            )
        return round_square(rows, dtype) if divides else rows.astype(dtype)

    def visit(parts: list[Array]) -> list[Array]:
        *arrays, stamps = parts
        ledger = Ledger(stamps, *history)
        rows = [rounded(x, i) for i, x in enumerate(caught_up(basis, arrays, ledger, selection))]
        old = selection.take(stamps)
        first = first_stamps(basis, ledger, lambda: old)
        is_ahead = old > first + ledger.age
        return selection.put(parts, [*rows, first + is_ahead.astype(jnp.int32)], [])

    return fuse(visit, [*table.arrays, table.stamps])
