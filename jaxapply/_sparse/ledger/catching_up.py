"""Brings rows up to date, by taking all the steps that they have missed at once."""

from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array

from ..._core.numerics import along_rows
from ..._core.rows import take_or_zero
from ..selection import RowSelection
from .basis import MAXIMUM, QUOTIENT, SIGN, Feature, RecurrenceBasis, linear
from .entries import (
    Field,
    Ledger,
    Lost,
    Note,
    Share,
    blank_entry,
    each_vector,
    notes_of,
    own_share,
    shares_of,
)


def caught_up(
    basis: RecurrenceBasis, arrays: Sequence[Array], ledger: Ledger, selection: RowSelection
) -> list[Array]:
    """The selected rows of `arrays` up to date, in at least float32."""

    def look_up(stamps: Array, vectors: Array) -> list[Array]:
        return [take_or_zero(x, stamps) for x in each_vector(vectors)]

    entries = selection.on_each_device(look_up, selection.take(ledger.stamps), ledger.vectors)
    return up_to_date(basis, [selection.take(x) for x in arrays], entries)


@partial(jax.jit, static_argnums=0)
def up_to_date(
    basis: RecurrenceBasis, rows: Sequence[Array], entries: Sequence[Array]
) -> list[Array]:
    """Any rows of a group's arrays up to date, given each row's element of each ledger vector."""
    old = [x.astype(entries[0].dtype) for x in rows]
    by_field = dict(zip(blank_entry(basis), entries, strict=True))

    def entry(field: Field) -> Array:
        return along_rows(by_field[field], rows[0])

    def quotient(array: int, feature: Feature) -> Array:
        m, v, *u = (old[i] for i in feature.arrays)
        c, d, e, *factor = map(entry, notes_of(feature))
        if u:
            v = jnp.maximum(u[0], factor[0] * v)
        divisor = jnp.sqrt(c * v + d) + e
        inverse = jnp.where(divisor > 0, 1 / divisor, 0)
        z = (jnp.sqrt(jnp.abs(d)) + e) * inverse
        y = 2 * z - 1
        at_zero, *terms = map(entry, shares_of(array, feature))
        return m * inverse * (at_zero + z * reduce(lambda x, term: x * y + term, terms[::-1]))

    def part(array: int, feature: Feature) -> Array:
        if feature.kind == QUOTIENT:
            return quotient(array, feature)
        x = old[feature.arrays[0]] if feature.arrays else 1
        return entry(Share(array, feature)) * (jnp.sign(x) if feature.kind == SIGN else x)

    def new(array: int) -> Array:
        features = basis.features[array]
        for maximum in (x for x in features if x.kind == MAXIMUM):
            return jnp.maximum(old[array], entry(Note(maximum)) * old[maximum.arrays[1]])
        # Its share of itself comes in two parts, so that a tiny decay keeps its digits.
        share, lost = entry(own_share(array)), entry(Lost(own_share(array)))
        whole = (share > 0.5).astype(share.dtype)
        others = (part(array, x) for x in features if x != linear(array))
        rest = sum(others, (share - whole + lost) * old[array])
        # This is `whole * old + rest`, but a frozen weight of -0.0 keeps its sign.
        return whole * old[array] - (0 - rest)

    # A weight of -inf, which bans an item, or a slot that has overflowed stays as it is.
    return [jnp.where(jnp.isfinite(x), new(i), x) for i, x in enumerate(old)]
