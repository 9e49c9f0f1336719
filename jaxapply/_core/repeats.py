"""Finds the repeats in a batch of indices, in time and memory that depend on the batch alone.

A CPU hashes, since XLA's sort is several times slower there. An accelerator sorts, since it does
that quickly and stalls on a loop of unknown length.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import _native
from .indexing import Index, apart, vary_like

_GOLDEN, _MIXER = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)
_UNIQUE: dict[str, Any] = {"unique_indices": True, "wrap_negative_indices": False}


@partial(jax.jit, static_argnums=1)
def distinct(ids: Array, room: int) -> tuple[Array, Array]:
    """The distinct ids, padded with -1 to `room`, and each id's place there.

    An id of -1 has the place -1. There must be room for all the ids, or for one more than are
    distinct. An accelerator lists them in ascending order. A CPU lists them in order of appearance,
    with or without the native loop, since a derivative may mix the two.
    """
    if not len(ids):
        return jnp.full(room, -1, jnp.int32), ids

    def listed(ids: Array, places: Array, is_new: Array) -> Array:
        return jnp.full(room, -1, jnp.int32).at[apart(places, is_new)].set(ids, **_UNIQUE)

    def as_they_appear(ids: Array) -> list[Array]:
        first = len(ids) - 1 - by_hashing((ids[::-1],))[::-1]
        is_new = (first == jnp.arange(len(ids), dtype=jnp.int32)) & (ids >= 0)
        places = jnp.where(ids < 0, -1, jnp.cumsum(is_new, dtype=jnp.int32)[first] - 1)
        return [listed(ids, places, is_new), places]

    def ascending(ids: Array) -> list[Array]:
        order, starts = runs((ids,))
        is_new = starts & (ids[order] >= 0)
        places = jnp.cumsum(is_new, dtype=jnp.int32) - 1
        return [listed(ids[order], places, is_new), unsorted(places, order)]

    plain = partial(jax.lax.platform_dependent, cpu=as_they_appear, default=ascending)
    origins, places = _native.distinct(plain, ids)
    return origins, places


def leaders(index: Index) -> Array:
    """For each entry of a non-empty `index`, the position of the last of its equals."""
    if jax.export.is_symbolic_dim(index[0].size):
        return by_sorting(index)
    return jax.lax.platform_dependent(index, cpu=by_hashing, default=by_sorting)


def runs(index: Index) -> tuple[Array, Array]:
    """The positions that sort `index`, keeping equals in order, and which of them start a run."""
    positions = jnp.arange(index[0].size, dtype=jnp.int32)
    *columns, order = jax.lax.sort((*index, positions), num_keys=len(index), is_stable=True)
    differs = jnp.stack([column != jnp.roll(column, 1) for column in columns]).any(0)
    return order, differs | (positions == 0)


def unsorted(x: Array, order: Array) -> Array:
    """The array of which `x` is the part at `order`, a permutation."""
    return jnp.zeros_like(x).at[order].set(x, **_UNIQUE)


def by_sorting(index: Index) -> Array:
    order, starts = runs(index)
    positions = jnp.arange(order.size, dtype=jnp.int32)
    ends = jax.lax.cummin(jnp.where(jnp.roll(starts, -1), positions, order.size - 1), reverse=True)
    return unsorted(order[ends], order)


def by_hashing(index: Index) -> Array:
    """In each round, a bucket keeps the last open entry that falls into it.

    The entries equal to that one are settled, and the rest try another hash. Every bucket settles
    someone, so the loop ends.
    """
    size = len(index[0])
    bits = size.bit_length() + 1
    positions = jnp.arange(size, dtype=jnp.int32)

    def read(x: Array, where: Array) -> Array:
        return x.at[where].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def settle(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        leader, multiplier = carry
        code = jnp.zeros_like(leader, jnp.uint32)
        for column in index:
            code = (code + column.astype(jnp.uint32)) * multiplier
            code = (code ^ (code >> 15)) * _MIXER  # Without this, strided ids pile up.
        # Settled entries all write to one spare bucket, which stays in cache.
        bucket = jnp.where(leader < 0, (code >> (32 - bits)).astype(jnp.int32), 1 << bits)
        buckets = jnp.zeros((1 << bits) + 1, jnp.int32)
        winner = read(buckets.at[bucket].max(positions, wrap_negative_indices=False), bucket)
        settled = leader < 0
        for column in index:
            settled &= read(column, winner) == column
        return jnp.where(settled, winner, leader), multiplier * _GOLDEN

    start = vary_like(jnp.full_like(index[0], -1), *index), jnp.array(_GOLDEN)
    return jax.lax.while_loop(lambda carry: (carry[0] < 0).any(), settle, start)[0]
