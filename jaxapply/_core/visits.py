"""Steps the rows that a batch of indices names, where an index may come several times."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import _native
from .indexing import Index, put, take, vary_like
from .numerics import wide
from .repeats import distinct, leaders
from .rows import put_distinct, sums, take_or_zero

RowStep = Callable[[Sequence[Array], Array], Sequence[Array]]
"""From rows of each table and an operand for each row, the new rows."""

Tables = Sequence[Array]


def visit(
    step: Callable[..., Any],
    repeats: Callable[..., Any],
    tables: Tables,
    index: Index,
    operands: Array,
    *settings: Any,
) -> Tables:
    """The tables after `step(*settings, rows, operands)`, with `repeats` for equal indices."""

    def plain(tables: Tables, index: Index, operands: Array, *settings: Any) -> Tables:
        rows = [take(table, index) for table in tables]
        new = repeats(partial(step, *settings), rows, operands, leaders(index))
        # Every occurrence has its row's final value, so the order of the writes is free.
        return [put(table, index, x) for table, x in zip(tables, new, strict=True)]

    return natively(plain, step, tables, index, operands, *settings, summed=repeats is on_the_sum)


def natively(
    plain: Callable[..., Any],
    step: Callable[..., Any],
    tables: Tables,
    index: Index,
    *others: Any,
    summed: bool = False,
) -> Tables:
    """`plain(tables, index, operands, *settings)`, or on one CPU a loop with a visit per id."""
    shape, depth = tables[0].shape, len(index)

    def once(tables: Tables, index: Index, operands: Array, *settings: Any) -> Tables:
        ids = index[0]
        for column, length in zip(index[1:], shape[1:], strict=False):
            ids = jnp.where((ids < 0) | (column < 0), -1, ids * length + column)
        if summed:
            ids, places = distinct(ids, len(ids))
            operands = sums(operands, places, len(ids))
        new = step(*settings, [take_or_zero(table, ids, depth) for table in tables], operands)
        return put_distinct(tables, ids, new)

    if depth > 1 and math.prod(shape[:depth]) >= 2**31:
        return plain(tables, index, *others)
    return _native.in_order(plain, once, tables, index, *others)


def _sums(operands: Array, places: Array) -> Array:
    operands = operands.astype(wide(operands.dtype))
    return jnp.zeros_like(operands).at[places].add(operands, wrap_negative_indices=False)


def on_the_sum(step: RowStep, rows: list[Array], operands: Array, leader: Array) -> list[Array]:
    """The new `rows`, after one `step` on the sum of the operands that share a `leader`."""
    return list(step(rows, _sums(operands, leader)[leader]))


def on_the_total(
    combine: Callable[[Array, Array], Array],
    step: RowStep,
    rows: list[Array],
    operands: Array,
    leader: Array,
) -> list[Array]:
    """Like `on_the_sum`, for any associative way to `combine` the operands."""

    def within_runs(
        earlier: tuple[Array, Array], later: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        same = jnp.expand_dims(earlier[0] == later[0], range(1, operands.ndim))
        return later[0], jnp.where(same, combine(earlier[1], later[1]), later[1])

    if jnp.issubdtype(operands.dtype, jnp.floating):
        operands = operands.astype(wide(operands.dtype))
    positions = jnp.arange(len(leader), dtype=leader.dtype)
    runs, order = jax.lax.sort((leader, positions))
    _, totals = jax.lax.associative_scan(within_runs, (runs, operands[order]))
    return list(step(rows, totals[jnp.zeros_like(leader).at[runs].max(positions)[leader]]))


def on_the_last(step: RowStep, rows: list[Array], operands: Array, leader: Array) -> list[Array]:
    """The new `rows`, after one `step` on the last of the operands that share a `leader`."""
    last = jnp.zeros_like(leader).at[leader].max(jnp.arange(leader.size, dtype=leader.dtype))
    return list(step(rows, operands[last[leader]]))


def in_sequence(step: RowStep, rows: list[Array], operands: Array, leader: Array) -> list[Array]:
    """The new `rows`, after a `step` for each of the operands that share a `leader`, in order."""

    def one(stacked: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        where, operand = entry
        old = jax.lax.dynamic_index_in_dim(stacked, where, 0, False, allow_negative_indices=False)
        new = jnp.stack(step(list(old), operand))
        return jax.lax.dynamic_update_index_in_dim(
            stacked, new, where, 0, allow_negative_indices=False
        ), None

    def in_turn() -> list[Array]:
        # As one array, the variable and slots are read and written once per id, with no copy.
        stacked, _ = jax.lax.scan(one, jnp.stack(rows, axis=1), (leader, operands))
        return list(jnp.unstack(stacked[leader], axis=1))

    results = jax.eval_shape(step, rows, operands)
    rows = [vary_like(row, *results) for row in rows]
    repeats = (leader != jnp.arange(leader.size, dtype=leader.dtype)).any()
    return jax.lax.cond(repeats, in_turn, lambda: list(step(rows, operands)))
