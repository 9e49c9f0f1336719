"""Enters one more step in a ledger.

When the ledger is full, or can no longer hold the steps accurately, all rows are *due* to catch up
and it starts again.
"""

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._native import fuse_anew
from .basis import (
    CONSTANT,
    LINEAR,
    MAXIMUM,
    QUOTIENT,
    SIGN,
    Feature,
    Recurrence,
    RecurrenceBasis,
    linear,
    maximum_in,
    scalars_inside,
)
from .coefficients import UNIT, ZERO, Coefficient
from .entries import (
    POLYNOMIAL_TERMS,
    Entries,
    History,
    Lost,
    Note,
    Share,
    blank_column,
    blank_entry,
    each_vector,
    first_stamps,
    length_of,
    notes_of,
    own_share,
)

_TOLERANCE = 1e-3  # For a polynomial's estimated error, as a share of its value.
# A share that overflowed would turn even the rows whose slots are zero into NaN.
_LARGEST_SHARE = 2.0**40

# Chebyshev's nodes, from 0 to 1.
_NODES = (1 - np.cos(np.pi * np.arange(POLYNOMIAL_TERMS) / (POLYNOMIAL_TERMS - 1))) / 2
# From what a function gains between z = 0 and each other node, the `p` of `z * p(2 * z - 1)`.
_FIT = np.linalg.inv(_NODES[1:, None] * np.vander(2 * _NODES[1:] - 1, increasing=True))

_Gains: TypeAlias = dict[tuple[int, Feature], Any]
"""For each array and feature, how much of the feature one step adds to the array."""
_Scalars: TypeAlias = dict[Feature, list[Any]]
"""For each quotient and maximum, the scalars inside it in one step, in the order of its notes."""


def recorded(
    basis: RecurrenceBasis,
    history: History,
    recurrence: Recurrence,
    evaluate: Callable[[Coefficient], Any],
    devices: tuple[str, ...] = (),
) -> tuple[History, Array]:
    """The history after one more step, and whether all rows must first catch up by the old one.

    `evaluate` gives a scalar, or else a value for each class of rows. Along the `devices`, which
    are axes of a `shard_map`, all ledgers start again together.
    """
    gains: dict[tuple[int, Feature], Coefficient] = {}
    scalars: dict[Feature, list[Coefficient]] = {}
    for array, terms in enumerate(recurrence):
        if not any(x.kind == MAXIMUM for x in terms):
            gains[array, linear(array)] = -UNIT
        for feature, (term, coefficient) in terms.items():
            if feature.kind != MAXIMUM:
                gains[array, feature] = gains.get((array, feature), ZERO) + coefficient
            if inside := scalars_inside(term):
                scalars[feature] = inside

    def for_each_entry(coefficient: Coefficient) -> Any:
        value = evaluate(coefficient)
        return jnp.repeat(value, length_of(basis, history)) if jnp.ndim(value) else value

    return _recorded(
        basis,
        devices,
        history,
        {key: for_each_entry(x) for key, x in gains.items() if x != ZERO},
        {key: [for_each_entry(x) for x in own] for key, own in scalars.items()},
    )


@partial(jax.jit, static_argnums=(0, 1))
def _recorded(
    basis: RecurrenceBasis,
    devices: tuple[str, ...],
    history: History,
    gains: _Gains,
    scalars: _Scalars,
) -> tuple[History, Array]:
    length, blank = length_of(basis, history), blank_entry(basis)

    def enter(vectors: Array) -> list[Array]:
        """The vectors after the step, and last, for each stamp whether its entry does not fit."""
        old = dict(zip(blank, each_vector(vectors), strict=True))
        new, unfit = _advanced(basis, old, gains, scalars)
        stamps = jnp.arange(vectors.shape[1], dtype=jnp.int32)
        in_use = stamps <= first_stamps(basis, history, lambda: stamps) + history.age
        return [*(jnp.where(in_use, new[x], blank[x]) for x in blank), in_use & unfit]

    *new, unfit = fuse_anew(enter, history.vectors)
    due = _for_any_item((history.age + 2 >= length) | unfit.any())
    due = lax.pmax(due, devices) if devices else due
    by_class = lax.concatenate(new, 0).reshape(len(blank), -1, length)
    # The entry of the last stamp holds this step alone, and is all that a new history needs.
    alone = lax.dynamic_index_in_dim(by_class, history.age, 2, allow_negative_indices=False)
    is_first = jnp.arange(length, dtype=jnp.int32).reshape(1, 1, length) == 0
    restarted = jnp.where(is_first, alone, blank_column(basis, by_class.dtype)[..., None])
    vectors = jnp.where(due, restarted, by_class).reshape(history.vectors.shape)
    return History(jnp.where(due, 0, history.age) + 1, vectors), due


@jax.custom_batching.custom_vmap
def _for_any_item(flag: Array) -> Array:
    """Under `vmap`, one flag for all items. A sweep that only some need would copy every table."""
    return flag


_for_any_item.def_vmap(lambda size, batched, flags: (_for_any_item(flags.any()), False))


def _advanced(
    basis: RecurrenceBasis, old: Entries, gains: _Gains, scalars: _Scalars
) -> tuple[Entries, Any]:
    """The entries after one more step, and which of them do not fit."""
    new = dict(old)
    unfit: Any = False
    # The terms of each feature of this step, as a multiple of the same feature at a stamp.
    values: dict[Feature, list[Any]] = {Feature(CONSTANT, ()): [1]}
    for feature in basis.of_kind(SIGN):
        values[feature] = [jnp.sign(old[own_share(feature.arrays[0])])]
    for feature in basis.of_kind(MAXIMUM):
        new[Note(feature)] = _largest_factor(old, feature, scalars[feature][0])
    for feature in basis.of_kind(QUOTIENT):
        notes, values[feature], fails = _quotient(basis, old, feature, gains, scalars[feature])
        new.update(zip(notes_of(feature), notes, strict=True))
        unfit |= fails

    for share in (x for x in old if isinstance(x, Share)):
        # A compensated sum, which stays exact over a whole ledger of steps that change little.
        gain = _gain(old, share, gains, values)
        new[share] = old[share] + gain
        new[Lost(share)] = gain - (new[share] - old[share])
        if share.term == 0:
            unfit |= jnp.abs(new[share]) > _LARGEST_SHARE
        if share.term == POLYNOMIAL_TERMS - 1:
            error = jnp.abs(new[share]) / 2**share.term  # Its last Chebyshev term.
            unfit |= error > _TOLERANCE * jnp.abs(new[Share(share.array, share.feature)])
    return new, unfit


def _gain(old: Entries, share: Share, gains: _Gains, values: dict[Feature, list[Any]]) -> Array:
    """What one step adds to a share, with what rounding has dropped from it so far."""
    total = old[Lost(share)]
    for (array, feature), gain in gains.items():
        if array == share.array and feature.kind == LINEAR:
            inherited = Share(feature.arrays[0], share.feature, share.term)
            if inherited in old:
                total += gain * old[Lost(inherited)] + gain * old[inherited]
        elif array == share.array and feature == share.feature:
            total += gain * values[feature][share.term]
    return total


def _largest_factor(old: Entries, maximum: Feature, factor: Any) -> Array:
    """The factor of a stamp's `v` in `max(u, factor * v)` of this step."""
    _, v = maximum.arrays
    return jnp.maximum(old[Note(maximum)], factor * old[own_share(v)])


def _quotient(
    basis: RecurrenceBasis, old: Entries, feature: Feature, gains: _Gains, scalars: list[Any]
) -> tuple[list[Array], list[Array], Array]:
    """A quotient's new notes, the polynomial of this step's, and where that does not fit."""
    m_kept, v_kept = (old[own_share(x)] for x in feature.arrays[:2])
    c, d, e, *factor = scalars
    if maximum := maximum_in(feature):
        now = [c, d, e, _largest_factor(old, maximum, factor[0])]
    else:
        now = [c * v_kept, d, e]
    users = [i for i, features in enumerate(basis.features) if feature in features]
    has_begun = _any(old[Share(i, feature)] != 0 for i in users)
    pairs = zip(notes_of(feature), now, strict=True)
    first = [jnp.where(has_begun, old[note], x) for note, x in pairs]
    polynomial, fits = _fitted(now, first, has_begun)
    adds = (m_kept != 0) & _any(x != 0 for (_, own), x in gains.items() if own == feature)
    return first, [jnp.where(adds, m_kept * x, 0) for x in polynomial], has_begun & adds & ~fits


def _any(flags: Iterable[Any]) -> Any:
    return reduce(operator.or_, flags, False)


def _fitted(now: list[Array], first: list[Array], has_begun: Array) -> tuple[list[Any], Array]:
    """The polynomial of the `first` divisor over the one of `now`, and whether there is one."""
    (c, d, e, *factor), (c0, d0, e0, *factor0) = now, first
    least, shrunk = jnp.sqrt(d0) + e0, c / c0
    unit = jnp.where(least == 0, 0, 1 / least)

    def ratio(z: float) -> Array:
        scale = z * unit
        inside = jnp.maximum(jnp.square(1 - scale * e0) - jnp.square(scale) * d0, 0)
        divisor = jnp.sqrt(shrunk * inside + scale * scale * d) + scale * e
        return jnp.where(has_begun, 1 / divisor, 1)

    start, *others = map(ratio, _NODES.tolist())
    rises = [x - start for x in others]
    polynomial = [start, *(sum(map(operator.mul, rises, row)) for row in _FIT.tolist())]
    fits = ~_any(x < 0 for x in (c, d, e, c0, d0, e0)) & ((least > 0) | ((d == 0) & (e == 0)))
    fits &= jnp.isfinite(polynomial[-1])
    if factor:  # A maximum that has risen is no longer a multiple of the first one.
        fits &= factor[0] <= factor0[0] * (1 + 1e-6)
    return polynomial, fits
