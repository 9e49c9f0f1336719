"""Finds the repeats in a batch of indices, in time and memory that depend on the batch alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import _native
from .indexing import Index, vary_like

_GOLDEN, _MIXER = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)


@partial(jax.jit, static_argnums=1)
def distinct(ids: Array, room: int) -> tuple[Array, Array]:
    """The distinct ids in order of appearance, padded with -1 to `room`, and each id's place there.

    An id of -1 has the place -1. There must be room for all the ids, or for one more than are
    distinct. Both paths give the same order, since a derivative may mix them.
    """
    if not len(ids):
        return jnp.full(room, -1, jnp.int32), ids

    def plain(ids: Array) -> list[Array]:
        leader, positions = leaders((ids,)), jnp.arange(len(ids), dtype=jnp.int32)
        first = jnp.full_like(leader, len(ids)).at[leader].min(positions)[leader]
        counts = jnp.cumsum((first == positions) & (ids >= 0), dtype=jnp.int32)
        places = jnp.where(ids < 0, -1, counts[first] - 1)
        return [
            jnp.full(room, -1, jnp.int32).at[places].set(ids, wrap_negative_indices=False),
            places,
        ]

    origins, places = _native.distinct(plain, ids)
    return origins, places


def leaders(index: Index) -> Array:
    """For each entry of a non-empty `index`, the position of the one that stands for its equals."""
    if jax.export.is_symbolic_dim(index[0].size):
        return by_sorting(index)
    return jax.lax.platform_dependent(index, cpu=by_hashing, default=by_sorting)


def by_sorting(index: Index) -> Array:
    """For accelerators, which sort quickly and stall on a loop of unknown length."""
    size = index[0].size
    positions = jnp.arange(size, dtype=jnp.int32)
    *columns, order = jax.lax.sort((*index, positions), num_keys=len(index), is_stable=True)
    ends_run = jnp.stack([column != jnp.roll(column, -1) for column in columns]).any(0)
    run_end = jax.lax.cummin(jnp.where(ends_run, positions, size - 1), reverse=True)
    return jnp.zeros_like(order).at[order].set(order[run_end], unique_indices=True)


def by_hashing(index: Index) -> Array:
    """For the CPU, where XLA's sort is several times slower than this.

    Each round, open entries write their position to a bucket. Those equal to the entry that stays
    there are settled; the rest try another hash. Every bucket settles someone, so the loop ends.
    """
    size = len(index[0])
    bits = size.bit_length() + 1
    positions = jnp.arange(size, dtype=jnp.int32)

    def read(x: Array, where: Array) -> Array:
        return x.at[where].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def settle(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        leader, buckets, multiplier = carry
        code = jnp.zeros_like(leader, jnp.uint32)
        for column in index:
            code = (code + column.astype(jnp.uint32)) * multiplier
            code = (code ^ (code >> 15)) * _MIXER  # Without this, strided ids pile up.
        # Settled entries all write to one spare bucket, which stays in cache.
        bucket = jnp.where(leader < 0, (code >> (32 - bits)).astype(jnp.int32), 1 << bits)
        buckets = buckets.at[bucket].set(positions, wrap_negative_indices=False)
        winner = read(buckets, bucket)  # Just written, so older rounds need no clearing.
        settled = leader < 0
        for column in index:
            settled &= read(column, winner) == column
        return jnp.where(settled, winner, leader), buckets, multiplier * _GOLDEN

    buckets = vary_like(jnp.zeros((1 << bits) + 1, jnp.int32), *index)
    start = jnp.full_like(index[0], -1), buckets, jnp.array(_GOLDEN)
    return jax.lax.while_loop(lambda carry: (carry[0] < 0).any(), settle, start)[0]
