"""Takes a step for each entry of a batch, where the entries of one row must go in order."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from .indexing import vary_like
from .numerics import along_rows, wide
from .repeats import runs, unsorted

_WINDOW = 2**17  # About as many numbers as an accelerator steps in the time it takes to start.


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
    """`in_sequence` for an accelerator: the first entry of every row, then every second one, ..."""
    order, starts = runs((leader,))
    positions = jnp.arange(order.size, dtype=jnp.int32)
    rounds = positions - jax.lax.cummax(jnp.where(starts, positions, 0))
    rounds, entries, previous = jax.lax.sort((rounds, order, jnp.roll(order, 1)), num_keys=1)
    turn = unsorted(positions, entries)
    before = jnp.where(rounds == 0, positions, turn[previous])
    stacked = _chained(step, jnp.stack(rows, axis=1)[entries], operands[entries], before, rounds)
    return list(jnp.unstack(stacked[turn], axis=1))


def _follow(step: Partial, rows: Array, operands: Array, earlier: Array, rounds: Array) -> Array:
    """A step from `rows` for the entries of round 0, and from `earlier` for the others."""
    old = jnp.where(along_rows(rounds == 0, rows), rows, earlier)
    return jnp.stack(step(list(jnp.unstack(old, axis=1)), operands), axis=1)


@jax.custom_jvp
def _chained(step: Partial, rows: Array, operands: Array, before: Array, rounds: Array) -> Array:
    """Each entry's row after its step, which starts from the result of the entry `before` it.

    The entries are sorted by round. A window slides over them, so that a long run of one id does
    not cost the whole batch in each round. What it computes past its round is written again later.
    """
    size = rounds.size
    window = jax.core.min_dim(size, jax.core.max_dim(_WINDOW * size // operands.size, 1))
    positions = jnp.arange(size, dtype=jnp.int32)
    ends = jax.lax.cummin(jnp.where(rounds != jnp.roll(rounds, -1), positions + 1, size), 0, True)

    def slide(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, results = carry
        part = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=window)
        new = _follow(step, part(rows), part(operands), results[part(before)], part(rounds))
        results = jax.lax.dynamic_update_slice_in_dim(results, new, start, 0)
        return jnp.minimum(start + window, ends[start]), results

    start = vary_like(jnp.int32(0), rounds), vary_like(rows, rounds)
    return jax.lax.while_loop(lambda carry: carry[0] < size, slide, start)[1]


@_chained.defjvp
def _chained_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """JAX cannot reverse a loop of unknown length, but it can transpose a linear system.

    A result's tangent is its own step's, plus what the entry before it passes on. Each pass over
    the batch settles one more round, in either direction.
    """
    step, rows, operands, before, rounds = primals
    results = _chained(*primals)
    alone = partial(_follow, earlier=results[before], rounds=rounds)
    _, own = jax.jvp(alone, primals[:3], tangents[:3])
    _, passed = jax.linearize(lambda x: _follow(step, rows, operands, x[before], rounds), results)

    def solve(system: Any, given: Array) -> Array:
        return jax.lax.fori_loop(0, rounds[-1], lambda _, x: x + (given - system(x)), given)

    return results, jax.lax.custom_linear_solve(lambda x: x - passed(x), own, solve, solve)
