"""Records what the steps that really ran have done to an idle row, so that it can catch up.

A row's stamp is the step at which it was last up to date. For each stamp, the ledger has the
coefficient of every feature in every array, from that step to the present one.

A quotient adds `m / (sqrt(c * v + d) + e)` at each step, with other `c`, `d` and `e`. Let `r(v)` be
the first of those divisors after a stamp. Then they sum to `m / r(v)` times a smooth function of
`z = r(0) / r(v)`, of which the ledger keeps a polynomial that is exact at `z = 0`.

When the ledger is full, or a polynomial no longer fits, every row catches up and it starts again.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.indexing import vary_like
from .._core.numerics import along_rows, scalar_dtype
from .._core.rounding import Seed, round_randomly, round_square
from .._core.rows import take_or_zero
from .._core.transform import per_row
from .._native import fuse, fuse_with_extras
from .coefficients import UNIT, ZERO, Coefficient
from .devices import Picked, side_by_side
from .idle import Peak
from .layout import Feature, Layout, Step, array

_LENGTH = 1024  # The steps that a ledger holds.
_TERMS = 6  # Of a polynomial.
_TOLERANCE = 1e-3  # For a polynomial's estimated error, as a share of its value.
_BLOCK = 2**13  # The most rows that catch up at a time.

_NODES = (1 - np.cos(np.pi * np.arange(_TERMS) / (_TERMS - 1))) / 2  # Chebyshev's, from 0 to 1.
# From what a function gains between z = 0 and each other node, the `p` of `z * p(2 * z - 1)`.
_FIT = np.linalg.inv(_NODES[1:, None] * np.vander(2 * _NODES[1:] - 1, increasing=True))

Entries = dict[tuple[Any, ...], Array]
"""The vectors of a ledger, or their entries for some rows, by these names:

    "sum", i, feature, k    term `k` of the coefficient of a feature in the array `i`
    "lost", i, feature, k   what rounding has dropped from that
    "note", feature, k      of a quotient, the `c`, `d` and `e` of `r`, and the factor of `v` in its
                            peak; of a peak, the largest such factor
"""


class Book(NamedTuple):
    """How far behind the rows of a table are.

    Attributes:
        stamps: For each row, how many of the ledger's steps it has taken.
        age: How many steps the ledger holds.
        ledger: Vectors with an entry for each stamp, in the order of `_blank`.
    """

    stamps: Array
    age: Array
    ledger: tuple[Array, ...]


def _terms(feature: Feature) -> range:
    return range({"quotient": _TERMS, "peak": 0}.get(feature.kind, 1))


@cache
def _blank(layout: Layout) -> dict[Any, int]:
    """The entry of a row that is up to date."""
    sums = [(i, x, k) for i, features in layout.rows for x in features for k in _terms(x)]
    notes = [(x, k) for x in layout.of_kind("quotient") for k in range(len(x.arrays) + 1)]
    notes += [(x, 0) for x in layout.of_kind("peak")]
    zeros = [*(("lost", *x) for x in sums), *(("note", *x) for x in notes)]
    return {("sum", i, x, k): int(x == array(i)) for i, x, k in sums} | dict.fromkeys(zeros, 0)


def new_book(layout: Layout, arrays: Sequence[Any], steps: int | None = None) -> Book:
    """The book of `arrays` that are up to date, and that will take at most so many `steps`."""
    length = min((steps or _LENGTH) + 2, _LENGTH)
    ledger = (jnp.full(length, x, scalar_dtype(arrays)) for x in _blank(layout).values())
    return Book(per_row(arrays[0], 0, jnp.int32), jnp.zeros((), jnp.int32), (*ledger,))


def caught_up(layout: Layout, arrays: Sequence[Array], book: Book, picked: Picked) -> list[Array]:
    """The `picked` rows of `arrays` up to date, in at least float32."""

    def look_up(ledger: Any, stamps: Array) -> Any:
        return [take_or_zero(x, stamps) for x in ledger]

    entries = picked.each(look_up, book.ledger, picked.take(book.stamps))
    return current(layout, [*map(picked.take, arrays)], entries)


@partial(jax.jit, static_argnums=0)
def current(layout: Layout, rows: Sequence[Array], entries: Sequence[Array]) -> list[Array]:
    """The same for any rows, given the entry of each in each vector of the ledger."""
    old = {i: x.astype(entries[0].dtype) for i, x in zip(layout.features, rows, strict=True)}
    named = dict(zip(_blank(layout), entries, strict=True))

    def at(*name: Any) -> Array:
        return along_rows(named[name], rows[0])

    def part(i: int, feature: Feature) -> Array:
        first, *others = (at("sum", i, feature, k) for k in _terms(feature))
        if feature.kind != "quotient":
            x = old[feature.arrays[0]] if feature.arrays else 1
            return first * (jnp.sign(x) if feature.kind == "sign" else x)
        m, v, *u = (old[j] for j in feature.arrays)
        c, d, e = (at("note", feature, k) for k in range(3))
        divisor = jnp.sqrt(c * (jnp.maximum(u[0], at("note", feature, 3) * v) if u else v) + d) + e
        inverse = jnp.where(divisor > 0, 1 / divisor, 0)
        z = (jnp.sqrt(jnp.abs(d)) + e) * inverse
        y = 2 * z - 1
        return m * inverse * (first + z * reduce(lambda x, term: x * y + term, others[::-1]))

    def new(i: int, features: Sequence[Feature]) -> Array:
        for peak in (x for x in features if x.kind == "peak"):
            return jnp.maximum(old[i], at("note", peak, 0) * old[peak.arrays[1]])
        # Its share of itself comes in two parts, so that a tiny decay keeps its digits.
        share, lost = (at(x, i, array(i), 0) for x in ("sum", "lost"))
        whole = (share > 0.5).astype(share.dtype)
        others = (part(i, x) for x in features if x != array(i))
        return whole * old[i] + sum(others, (share - whole + lost) * old[i])

    # A weight of -inf, which bans an item, or a slot that has overflowed stays as it is.
    return [jnp.where(jnp.isfinite(old[i]), new(i, x), old[i]) for i, x in layout.rows]


def recorded(
    layout: Layout, book: Book, step: Step, evaluate: Callable[[Coefficient], Any]
) -> tuple[Book, Array]:
    """The book after `step`, and whether all rows must first catch up by the old one."""
    changes, notes = {}, {}
    for i, terms in step.items():
        if not any(x.kind == "peak" for x in terms):
            changes[i, array(i)] = -UNIT
        for feature, (term, coefficient) in terms.items():
            if feature.kind == "peak":
                notes[feature] = [term.scale]
                continue
            changes[i, feature] = changes.get((i, feature), ZERO) + coefficient
            if feature.kind == "quotient":
                factor = [term.root.v.scale] if isinstance(term.root.v, Peak) else []
                notes[feature] = [term.root.scale, term.root.inside, term.eps, *factor]
    changes = {key: evaluate(x) for key, x in changes.items() if x != ZERO}
    return _recorded(layout, book, changes, {key: [*map(evaluate, x)] for key, x in notes.items()})


@partial(jax.jit, static_argnums=0)
def _recorded(layout: Layout, book: Book, changes: Any, notes: Any) -> tuple[Book, Array]:
    length, blank = len(book.ledger[0]), _blank(layout)

    @jax.jit
    def entered(ledger: Any, age: Array, anew: Array) -> Any:
        def enter(ledger: Any) -> Any:
            old = {x: jnp.where(anew, blank[x], y) for x, y in zip(blank, ledger, strict=True)}
            new, unfit = _advanced(layout, old, changes, notes)
            held = jnp.arange(length, dtype=jnp.int32) <= age
            return tuple(jnp.where(held, new[x], blank[x]) for x in blank), held & unfit

        return fuse_with_extras(enter, ledger)

    due = book.age + 2 >= length
    if any(x.kind == "quotient" for x in notes):
        due |= entered(book.ledger, book.age, jnp.array(False))[1].any()
    age = jnp.where(due, 0, book.age)
    return Book(book.stamps, age + 1, entered(book.ledger, age, due)[0]), due


def _advanced(layout: Layout, old: Entries, changes: Any, notes: Any) -> tuple[Entries, Any]:
    """The entries once each array has gained `changes` times the features, and which do not fit."""
    new, unfit = dict(old), False
    kept = {i: old["sum", i, array(i), 0] for i in layout.features}  # Of one that only decays.
    # What each feature of this step is, in terms of the arrays at a stamp.
    values: dict[Feature, list[Any]] = {Feature("one", ()): [1]}
    values |= {x: [jnp.sign(kept[x.arrays[0]])] for x in layout.of_kind("sign")}
    for peak in layout.of_kind("peak"):
        factor = notes[peak][0] * kept[peak.arrays[1]]
        new["note", peak, 0] = jnp.maximum(old["note", peak, 0], factor)
    for feature in (x for x in notes if x.kind == "quotient"):
        (m, v, *u), (c, *now) = feature.arrays, notes[feature]
        if u:
            now[2] = jnp.maximum(old["note", Feature("peak", (*u, v)), 0], now[2] * kept[v])
        now = [c if u else c * kept[v], *now]
        users = [i for i, features in layout.rows if feature in features]
        begun = _any(old["sum", i, feature, 0] != 0 for i in users)
        first = [jnp.where(begun, old["note", feature, k], x) for k, x in enumerate(now)]
        new |= {("note", feature, k): x for k, x in enumerate(first)}
        polynomial, fits = _fitted(now, first, begun)
        adds = (kept[m] != 0) & _any(x != 0 for (_, y), x in changes.items() if y == feature)
        values[feature] = [jnp.where(adds, kept[m] * x, 0) for x in polynomial]
        unfit |= begun & adds & ~fits

    for _, i, feature, k in (x for x in old if x[0] == "sum"):
        # A compensated sum, which stays exact over a whole ledger of steps that change little.
        gain = old["lost", i, feature, k]
        for (target, source), change in changes.items():
            if target == i and source.kind != "x":
                gain += change * values[source][k] if source == feature else 0
            elif target == i and ("sum", *source.arrays, feature, k) in old:
                share, lost = (old[x, *source.arrays, feature, k] for x in ("sum", "lost"))
                gain += change * lost + change * share
        total = new["sum", i, feature, k] = old["sum", i, feature, k] + gain
        new["lost", i, feature, k] = gain - (total - old["sum", i, feature, k])
        if k == _TERMS - 1:
            error = jnp.abs(total) / 2**k  # Its last Chebyshev term.
            unfit |= error > _TOLERANCE * jnp.abs(new["sum", i, feature, 0])
    return new, unfit


def _any(flags: Any) -> Any:
    return reduce(operator.or_, flags, False)


def _fitted(now: list[Array], first: list[Array], begun: Array) -> tuple[list[Any], Array]:
    """The polynomial of the `first` divisor over the one of `now`, and whether there is one."""
    (c, d, e, *factor), (c0, d0, e0, *factor0) = now, first
    least, shrunk = jnp.sqrt(d0) + e0, c / c0
    unit = jnp.where(least == 0, 0, 1 / least)

    def ratio(z: float) -> Array:
        scale = z * unit
        inside = jnp.maximum(jnp.square(1 - scale * e0) - jnp.square(scale) * d0, 0)
        return jnp.where(begun, 1 / (jnp.sqrt(shrunk * inside + scale * scale * d) + scale * e), 1)

    start, *others = map(ratio, _NODES.tolist())
    gains = [x - start for x in others]
    polynomial = [start, *(sum(map(operator.mul, gains, row)) for row in _FIT.tolist())]
    fits = ~_any(x < 0 for x in (c, d, e, c0, d0, e0)) & ((least > 0) | ((d == 0) & (e == 0)))
    fits &= jnp.isfinite(polynomial[-1])
    return polynomial, fits & (factor[0] <= factor0[0] * (1 + 1e-6)) if factor else fits


@partial(jax.jit, static_argnums=0)
def swept(
    layout: Layout,
    arrays: Sequence[Array],
    book: Book,
    due: Array,
    seed: Seed | None,
    first_row: Any = 0,
) -> tuple[list[Array], Array]:
    """If `due`, brings every row up to date in place, a block at a time. Also returns the stamps.

    Those then count from now, so a row that has taken a step past the ledger's last has 1.
    """

    def sweep(first: Any, parts: list[Array]) -> list[Array]:
        return _swept(layout, book, due, seed, first_row + first, parts)

    *new, stamps = side_by_side(sweep, [*arrays, book.stamps])
    return new, stamps


def _swept(
    layout: Layout, book: Book, due: Array, seed: Seed | None, first: Any, parts: list[Array]
) -> list[Array]:
    table = jax.typeof(parts[0])
    height = table.shape[0]
    size = min(_BLOCK, -(-height // 64))

    def rounded(rows: Array, dtype: Any, ids: Array, number: int) -> Array:
        if seed is not None:
            return round_randomly(rows, dtype, seed, number, rows=ids, slot=number > 0)
        return round_square(rows, dtype) if number else rows.astype(dtype)

    def block(start: Array, state: list[Array]) -> list[Array]:
        ids = start * size + jnp.arange(size, dtype=jnp.int32)
        picked = Picked(table, jnp.where(ids < height, ids, -1))

        def step(state: list[Array]) -> list[Array]:
            *arrays, stamps = state
            rows = caught_up(layout, arrays, book._replace(stamps=stamps), picked)
            pairs = zip(rows, arrays, layout.features, strict=True)
            rows = [rounded(new, old.dtype, first + ids, i) for new, old, i in pairs]
            ahead = (picked.take(stamps) > book.age).astype(jnp.int32)
            return picked.put(state, [*rows, ahead], [])

        return fuse(step, state)

    start = [vary_like(x, due, *parts) for x in parts]
    return lax.fori_loop(0, jnp.where(due, -(-height // size), 0), block, start)
