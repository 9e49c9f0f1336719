"""Steps the rows that a batch of indices names, where an index may come several times."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from .. import _native
from .indexing import Index, apart, put, take
from .numerics import wide
from .repeats import distinct, leaders, unsorted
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
    """The tables after `step(*settings, rows, operands)`, with `repeats` for equal indices.

    The last of the entries with one index is their leader, and only its new row counts.
    """
    plain = partial(visit_in_xla, step, repeats)
    return natively(plain, step, tables, index, operands, *settings, summed=repeats is on_the_sum)


def visit_in_xla(
    step: Callable[..., Any],
    repeats: Callable[..., Any],
    tables: Tables,
    index: Index,
    operands: Array,
    *settings: Any,
) -> Tables:
    """`visit` in plain JAX, for where no native loop runs."""
    rows = [take(table, index) for table in tables]
    ids = apart(index[0], jnp.stack(index).min(0) >= 0)  # Padding is not a repeat.
    leader = leaders((ids, *index[1:]))
    new = repeats(Partial(step, *settings), rows, operands, leader)
    write = partial(jax.lax.platform_dependent, cpu=_put_all, default=_put_leaders)
    return [write(x, (ids, *index[1:]), y, leader) for x, y in zip(tables, new, strict=True)]


def _put_all(table: Array, index: Index, rows: Array, leader: Array) -> Array:
    """Every entry writes its leader's row, since `checkify` would report one that is left out."""
    return put(table, index, rows[leader], "set")


def _put_leaders(table: Array, index: Index, rows: Array, leader: Array) -> Array:
    ids = apart(index[0], leader == jnp.arange(leader.size, dtype=leader.dtype))
    return put(table, (ids, *index[1:]), rows, "set", unique_indices=True)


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


def on_the_sum(step: RowStep, rows: list[Array], operands: Array, leader: Array) -> list[Array]:
    """The leaders' new `rows`, after one `step` on the sum of the operands that they lead."""
    operands = operands.astype(wide(operands.dtype))
    totals = jnp.zeros_like(operands).at[leader].add(operands, wrap_negative_indices=False)
    return list(step(rows, totals[leader]))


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
    return list(step(rows, totals[unsorted(positions, order)[leader]]))


def on_the_last(step: RowStep, rows: list[Array], operands: Array, leader: Array) -> list[Array]:
    """The leaders' new `rows`, after one `step` on their own operands."""
    return list(step(rows, operands))
