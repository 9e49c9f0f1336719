"""Takes a step for each entry of a batch, where the entries of one row must go in order."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from .indexing import apart, vary_like, written
from .numerics import along_rows, wide
from .repeats import runs, unsorted

_WINDOW = 2**17  # About as many numbers as an accelerator steps in the time it takes to start.
_STRETCH = 20  # The steps of a row in one round. More would save waits, but compile more slowly.


def in_sequence(step: Partial, rows: list[Array], operands: Array, leader: Array) -> list[Array]:
    """The leaders' new `rows`, after a `step` for each of the operands that they lead, in order."""
    results = jax.eval_shape(step, rows, operands)
    rows = [vary_like(row, *results) for row in rows]
    with_repeats = partial(jax.lax.platform_dependent, cpu=one_by_one, default=in_rounds)
    return jax.lax.cond(
        (leader != jnp.arange(leader.size, dtype=leader.dtype)).any(),
        lambda: with_repeats(step, rows, operands, leader),
        lambda: list(step(rows, operands)),
    )


def one_by_one(step: Partial, rows: list[Array], operands: Array, leader: Array) -> list[Array]:
    """`in_sequence` for a CPU, where a turn of a loop costs next to nothing."""
    dtype = rows[0].dtype
    # To read or write one row of a bfloat16 array, XLA would convert all of it, in every turn.
    carried = wide(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype

    def one(stacked: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        where, operand = entry
        old = jax.lax.dynamic_index_in_dim(stacked, where, 0, False, allow_negative_indices=False)
        new = jnp.stack(step(list(old.astype(dtype)), operand.astype(dtype))).astype(carried)
        return jax.lax.dynamic_update_index_in_dim(
            stacked, new, where, 0, allow_negative_indices=False
        ), None

    # As one array, the variable and slots are read and written once per id, with no copy.
    stacked = jnp.stack(rows, axis=1).astype(carried)
    stacked, _ = jax.lax.scan(one, stacked, (leader, operands.astype(carried)))
    return list(jnp.unstack(stacked.astype(dtype), axis=1))


def in_rounds(step: Partial, rows: list[Array], operands: Array, leader: Array) -> list[Array]:
    """`in_sequence` for an accelerator, where the host waits for each turn of a loop.

    The entries of each row are cut into stretches. A round takes the next stretch of every row that
    has one left, with its steps written out, so that XLA can fuse them.
    """
    order, starts = runs((leader,))
    positions = jnp.arange(order.size, dtype=jnp.int32)
    ranks = positions - jax.lax.cummax(jnp.where(starts, positions, 0))
    stretch = _STRETCH if jax.export.is_symbolic_dim(order.size) else min(_STRETCH, order.size)
    stacked = _chained(stretch, step, jnp.stack(rows, axis=1), operands, order, ranks)
    return list(jnp.unstack(stacked, axis=1))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _chained(
    stretch: int, step: Partial, rows: Array, operands: Array, order: Array, ranks: Array
) -> Array:
    """`rows`, in which the last entry of each stretch has its row as that stretch leaves it.

    A window slides over the stretches in the order of their rounds, so that a long run of one id
    does not cost the whole batch in each round.

    Args:
        stretch: The most entries that a stretch has.
        rows: For each entry, its row of the variable and of each slot, stacked on axis 1.
        order: The entries, sorted so that those of one row are together and in their own order.
        ranks: For each position in `order`, how many entries of its row come before it.
    """
    size = order.size
    window = jax.core.min_dim(size, jax.core.max_dim(_WINDOW * size // operands.size, 1))
    starts_stretch = ranks % stretch == 0
    stretch_count = starts_stretch.sum(dtype=jnp.int32)
    rounds = jnp.where(starts_stretch, ranks // stretch, size)
    rounds, firsts = jax.lax.sort((rounds, jnp.arange(size, dtype=jnp.int32)), num_keys=1)

    def after_stretches(results: Array, first: Array) -> tuple[Array, Array]:
        """The last entries and the new rows of the stretches that start at `first` in `order`."""
        rank = _at(ranks, first)
        offsets = jnp.arange(stretch, dtype=jnp.int32)[:, None]
        positions = first[None] + offsets
        belongs = _at(ranks, positions) == rank[None] + offsets
        last = first + belongs.sum(0, dtype=jnp.int32) - 1
        old = _at(results, _at(order, jnp.where(rank == 0, first, first - 1)))
        new = _written_out(step, old, _at(operands, _at(order, positions)), belongs)
        return _at(order, last), new

    def slide(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        done, results = carry
        in_window = done + jnp.arange(window, dtype=jnp.int32)
        is_due = (in_window < stretch_count) & (_at(rounds, in_window) == _at(rounds, done))
        entries, new = after_stretches(results, _at(firsts, in_window))
        results = written(results, (apart(entries, is_due),), new, "set", unique_indices=True)
        return done + is_due.sum(dtype=jnp.int32), results

    start = vary_like(jnp.int32(0), ranks), vary_like(rows, ranks)
    return jax.lax.while_loop(lambda carry: carry[0] < stretch_count, slide, start)[1]


def _written_out(step: Partial, rows: Array, operands: Array, is_taken: Array) -> Array:
    """The stacked `rows` after a step on each `operands[k]` where `is_taken[k]`, with no loop."""

    def one(old: list[Array], entry: tuple[Array, Array]) -> tuple[list[Array], None]:
        operand, is_taken = entry
        pairs = zip(step(old, operand), old, strict=True)
        return [jnp.where(along_rows(is_taken, x), x, y) for x, y in pairs], None

    new, _ = jax.lax.scan(one, list(jnp.unstack(rows, axis=1)), (operands, is_taken), unroll=True)
    return jnp.stack(new, axis=1)


def _at(x: Array, where: Array) -> Array:
    """`x[where]`, with the nearest end of `x` for a position outside it."""
    return jnp.asarray(x).at[where].get(mode="clip", wrap_negative_indices=False)


@_chained.defjvp
def _chained_jvp(stretch: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """JAX cannot reverse a loop of unknown length, but it can transpose a linear system.

    A result's tangent is its own step's, plus what the entry before it passes on. Each pass over
    the batch settles one more entry of every row, in either direction. That takes the result of
    every entry, so here a stretch has only one.
    """
    step, rows, operands, order, ranks = primals
    results = _chained(1, *primals)
    before, is_first = unsorted(jnp.roll(order, 1), order), unsorted(ranks == 0, order)

    def follow(step: Partial, rows: Array, operands: Array, results: Array) -> Array:
        old = jnp.where(along_rows(is_first, rows), rows, results[before])
        return jnp.stack(step(list(jnp.unstack(old, axis=1)), operands), axis=1)

    _, own = jax.jvp(partial(follow, results=results), primals[:3], tangents[:3])
    _, passed = jax.linearize(partial(follow, step, rows, operands), results)

    def solve(system: Any, given: Array) -> Array:
        return jax.lax.fori_loop(0, ranks.max(), lambda _, x: x + (given - system(x)), given)

    return results, jax.lax.custom_linear_solve(lambda x: x - passed(x), own, solve, solve)
