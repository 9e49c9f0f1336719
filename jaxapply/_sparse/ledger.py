"""Records what the steps that really ran have done to an idle row, so that it can catch up.

A row's stamp is the step at which it was last up to date. For each stamp, the ledger has the
coefficient of every feature in every array, from that step to the present one.

A quotient adds `m / (sqrt(c * v + d) + e)` at each step, with other `c`, `d` and `e`. Let `r(v)` be
the first of those divisors after a stamp. Then they sum to `m / r(v)` times a smooth function of
`z = r(0) / r(v)`, of which the ledger keeps a polynomial that is exact at `z = 0`.

When the ledger is full, or a polynomial no longer fits, every row catches up and it starts again.
"""

from collections.abc import Callable, Sequence
from functools import partial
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
from .._native import fuse
from .coefficients import UNIT, ZERO, Coefficient
from .devices import Picked
from .idle import Peak
from .layout import Feature, Layout, Step, array

LENGTH = 1024
"""The steps that a ledger holds."""
_TERMS = 6  # Of a polynomial.
_TOLERANCE = 2e-4  # For a polynomial's estimated error, as a share of its value.
_BLOCK = 2**13  # The most rows that catch up at a time.

_NODES = (1 - np.cos(np.pi * np.arange(_TERMS) / (_TERMS - 1))) / 2  # Chebyshev's, from 0 to 1.
# From what a function gains between z = 0 and each other node, the `p` of `z * p(2 * z - 1)`.
_FIT = np.linalg.inv(_NODES[1:, None] * np.vander(2 * _NODES[1:] - 1, increasing=True))


class Book(NamedTuple):
    """How far behind the rows of a table are.

    Attributes:
        stamps: For each row, how many of the ledger's steps it has taken.
        age: How many steps the ledger holds.
        sums: By array, column of a feature and stamp, the coefficients.
        lost: What rounding has dropped from each of those.
        notes: For each quotient, by stamp, the `c`, `d` and `e` of `r`, and the factor of `v` in
            its peak. Then, for each peak, the largest such factor.
    """

    stamps: Array
    age: Array
    sums: Array
    lost: Array
    notes: tuple[Array, ...]


def _columns(layout: Layout) -> dict[Feature, range]:
    features = [*map(array, layout.features), *layout.of_kind("one", "sign", "quotient")]
    ends = np.cumsum([_TERMS if x.kind == "quotient" else 1 for x in features])
    return dict(zip(features, map(range, [0, *ends], ends), strict=False))


def _blank(layout: Layout, dtype: Any) -> list[np.ndarray]:
    """The sums, losses and notes of a row that is up to date."""
    sums = np.eye(len(layout.rows), sum(map(len, _columns(layout).values())), dtype=dtype)
    notes = [np.zeros(4, dtype) for _ in layout.of_kind("quotient")]
    notes += [np.zeros((), dtype) for _ in layout.of_kind("peak")]
    return [x[..., None] for x in (sums, 0 * sums, *notes)]


def new_book(layout: Layout, arrays: Sequence[Any], steps: int | None = None) -> Book:
    """The book of `arrays` that are up to date, and that will take at most so many `steps`."""
    length = min((steps or LENGTH) + 2, LENGTH)
    blank = _blank(layout, scalar_dtype(arrays))
    sums, lost, *notes = (jnp.broadcast_to(x, (*x.shape[:-1], length)) for x in blank)
    return Book(per_row(arrays[0], 0, jnp.int32), jnp.zeros((), jnp.int32), sums, lost, (*notes,))


def _reads(layout: Layout) -> list[Any]:
    """The names of the numbers in an entry, which is what a row needs to catch up."""
    columns = _columns(layout)
    pairs = [(i, x) for i, features in layout.rows for x in features if x in columns]
    names: list[Any] = [(i, column) for i, x in pairs for column in columns[x]]
    names += [(x, note) for x in layout.of_kind("quotient") for note in range(4)]
    return names + layout.of_kind("peak")


@partial(jax.jit, static_argnums=0)
def entries(layout: Layout, book: Book) -> Array:
    """The entry for each stamp.

    An array's share of itself comes in two parts, so that a tiny decay keeps its digits: 1 or 0,
    whichever is nearer, and the rest.
    """
    index = {i: k for k, i in enumerate(layout.features)}
    count, width, length = book.sums.shape
    near = (book.sums > 0.5) & np.eye(count, width, dtype=bool)[..., None]
    sums = jnp.where(near, book.sums - 1 + book.lost, book.sums).reshape(-1, length)
    pairs = [x for x in _reads(layout) if type(x[0]) is int]
    parts = [sums[np.array([index[i] * width + column for i, column in pairs])]]
    parts += [x.reshape(-1, length) for x in book.notes]
    parts += [jnp.stack([near[k, k] for k in range(count)]).astype(sums.dtype)]
    return jnp.concatenate(parts).T


@partial(jax.jit, static_argnums=0)
def current(layout: Layout, rows: Sequence[Array], entry: Array) -> list[Array]:
    """The rows of each array up to date, in at least float32, given the `entry` of each row."""
    names = [*_reads(layout), *layout.features]
    old = {i: x.astype(entry.dtype) for i, x in zip(layout.features, rows, strict=True)}
    columns = _columns(layout)

    def at(name: Any, like: Array) -> Array:
        return along_rows(lax.index_in_dim(entry, names.index(name), 1, keepdims=False), like)

    def part(i: int, feature: Feature) -> Array:
        kind, arrays = feature.kind, [old[j] for j in feature.arrays]
        first, *others = (at((i, column), old[i]) for column in columns[feature])
        if kind != "quotient":
            return first * (
                1 if kind == "one" else jnp.sign(*arrays) if kind == "sign" else arrays[0]
            )
        m, v, *u = arrays
        c, d, e, factor = (at((feature, note), v) for note in range(4))
        divisor = jnp.sqrt(c * (jnp.maximum(u[0], factor * v) if u else v) + d) + e
        inverse = 1 / jnp.where(divisor == 0, 1, divisor)
        z = (jnp.sqrt(jnp.abs(d)) + e) * inverse
        y, polynomial = 2 * z - 1, others.pop()
        for coefficient in reversed(others):
            polynomial = polynomial * y + coefficient
        return m * inverse * (first + z * polynomial)

    def new(i: int, features: Sequence[Feature]) -> Array:
        for peak in (x for x in features if x.kind == "peak"):
            return jnp.maximum(old[i], at(peak, old[i]) * old[peak.arrays[1]])
        first, *others = (part(i, x) for x in features)
        return at(i, old[i]) * old[i] + sum(others, first)

    return [new(*row) for row in layout.rows]


def caught_up(
    layout: Layout, arrays: Sequence[Array], stamps: Array, ledger: Array, picked: Picked
) -> list[Array]:
    """The `picked` rows of `arrays`, up to date by the entries in `ledger`."""
    entry = picked.each(take_or_zero, ledger, picked.take(stamps))
    return current(layout, [*map(picked.take, arrays)], entry)


def recorded(
    layout: Layout, book: Book, step: Step, evaluate: Callable[[Coefficient], Any]
) -> tuple[Book, Array]:
    """The book after `step`, and whether all rows must first catch up by the old one."""
    dtype, columns = book.sums.dtype, _columns(layout)

    def coefficient(i: int, feature: Feature) -> Coefficient:
        stays = feature == array(i) and any(x.kind == "peak" for x in step[i])
        own = UNIT if feature == array(i) and not stays else ZERO
        return step[i].get(feature, (None, ZERO))[1] + -own

    terms = {feature: term for row in step.values() for feature, (term, _) in row.items()}
    settings: list[list[Coefficient]] = []
    for term in map(terms.get, layout.of_kind("quotient")):
        factor = term.root.v.scale if term and isinstance(term.root.v, Peak) else ZERO
        settings.append(
            [term.root.scale, term.root.inside, term.eps, factor] if term else [ZERO] * 4
        )
    settings += [[terms[x].scale] for x in layout.of_kind("peak")]
    changes = [[coefficient(i, x) for x in columns] for i in layout.features]
    numbers = [[[*map(evaluate, row)] for row in part] for part in (changes, settings)]
    return _recorded(layout, book, jnp.array(numbers[0], dtype), numbers[1])


@partial(jax.jit, static_argnums=0)
def _recorded(layout: Layout, book: Book, changes: Array, settings: Any) -> tuple[Book, Array]:
    """Each array gains `changes` times the features, whose own numbers are the `settings`."""
    index, columns = {i: k for k, i in enumerate(layout.features)}, _columns(layout)
    quotients, peaks = layout.of_kind("quotient"), layout.of_kind("peak")
    notes = dict(zip(quotients + peaks, book.notes, strict=True))
    given = dict(zip(notes, settings, strict=True))
    count, _, length = book.sums.shape
    kept = {i: book.sums[k, k] for i, k in index.items()}  # Of an array that only decays.
    unfit = jnp.zeros(length, bool)

    gains = [jnp.zeros((count, count, length), changes.dtype)]
    for k, (feature, span) in list(enumerate(columns.items()))[count:]:
        amounts = changes[:, k, None, None]
        if feature.kind != "quotient":
            sign = (
                jnp.sign(kept[feature.arrays[0]])
                if feature.arrays
                else jnp.ones_like(unfit, changes.dtype)
            )
            gains.append(amounts * sign[None, None])
            continue
        (m, v, *u), (c, d, e, factor) = feature.arrays, given[feature]
        factor = jnp.maximum(notes[Feature("peak", (*u, v))], factor * kept[v]) if u else 0
        now = jnp.stack(jnp.broadcast_arrays(c * (1 if u else kept[v]), d, e, factor, kept[v])[:4])
        begun = (book.sums[:, span.start] != 0).any(0)
        notes[feature] = jnp.where(begun[None], notes[feature], now.astype(changes.dtype))
        polynomial, fits = _fitted(now, notes[feature], begun)
        adds = (amounts != 0) & (kept[m] != 0)[None, None]
        gains.append(jnp.where(adds, amounts * (kept[m][None] * polynomial)[None], 0))
        unfit |= begun & adds.any((0, 1)) & ~fits
    for peak in peaks:
        notes[peak] = jnp.maximum(notes[peak], given[peak][0] * kept[peak.arrays[1]])

    def changed(x: Array) -> Array:
        return sum((changes[:, j, None, None] * x[j, None] for j in range(count)), 0 * x[:1, :1])

    # A compensated sum, which stays exact over a whole ledger of steps that change little.
    gain = changed(book.sums) + (jnp.concatenate(gains, 1) + book.lost + changed(book.lost))
    sums = book.sums + gain
    for span in map(columns.__getitem__, quotients):
        error = jnp.abs(sums[:, span[-1]]) / 2 ** (_TERMS - 1)  # Its last Chebyshev term.
        unfit |= ~(error <= _TOLERANCE * jnp.abs(sums[:, span.start])).all(0)

    stamps = jnp.arange(length, dtype=jnp.int32)
    due = (unfit & (stamps < book.age)).any() | (book.age + 2 >= length)
    age = jnp.where(due, 0, book.age)

    def entered(new: Array, blank: np.ndarray) -> Array:
        newest = lax.dynamic_index_in_dim(new, book.age, -1, allow_negative_indices=False)
        held = lax.expand_dims(stamps <= age, range(new.ndim - 1))
        return jnp.where(held, jnp.where(due, newest, new), blank)

    parts = sums, gain - (sums - book.sums), *notes.values()
    sums, lost, *new = map(entered, parts, _blank(layout, sums.dtype))
    return Book(book.stamps, age + 1, sums, lost, (*new,)), due


def _fitted(now: Array, first: Array, begun: Array) -> tuple[Array, Array]:
    """The polynomial of the `first` divisor over the one of `now`, and whether there is one."""
    (c, d, e, factor), (c0, d0, e0, factor0) = now[:, None], first[:, None]
    least, z = jnp.sqrt(d0) + e0, np.asarray(_NODES[:, None], now.dtype)
    scale = z / jnp.where(least == 0, 1, least)
    inside = jnp.maximum(jnp.square(1 - scale * e0) - jnp.square(scale) * d0, 0)
    ratios = 1 / (jnp.sqrt(c / c0 * inside + jnp.square(scale) * d) + scale * e)
    ratios = jnp.where(begun[None], jnp.where(least == 0, ratios[:1], ratios), 1)
    fit, gained = np.asarray(_FIT, now.dtype), ratios[1:] - ratios[:1]
    polynomial = jnp.concatenate([ratios[:1], (fit[..., None] * gained[None]).sum(1)])
    signs = (jnp.minimum(now, first)[:3] >= 0).all(0) & ((least > 0) | ((d == 0) & (e == 0)))[0]
    return polynomial, signs & (factor <= factor0 * (1 + 1e-6))[0]


@partial(jax.jit, static_argnums=0)
def swept(
    layout: Layout, arrays: Sequence[Array], book: Book, due: Array, seed: Seed | None
) -> tuple[list[Array], Array]:
    """If `due`, brings every row up to date in place, a block at a time. Also returns the stamps.

    Those then count from now, so a row that has taken a step past the ledger's last has 1.
    """
    table, ledger = jax.typeof(arrays[0]), entries(layout, book)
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
            rows = caught_up(layout, arrays, stamps, ledger, picked)
            pairs = zip(rows, arrays, layout.features, strict=True)
            rows = [rounded(new, old.dtype, picked.ids, i) for new, old, i in pairs]
            ahead = (picked.take(stamps) > book.age).astype(jnp.int32)
            return picked.put(state, [*rows, ahead], [])

        return fuse(step, state)

    start = [vary_like(x, due, *arrays) for x in (*arrays, book.stamps)]
    *new, stamps = lax.fori_loop(0, jnp.where(due, -(-height // size), 0), block, start)
    return new, stamps


def emptied(layout: Layout, book: Book, stamps: Array) -> Book:
    """The book once every row is up to date, which leaves these `stamps`."""
    parts = zip((book.sums, book.lost, *book.notes), _blank(layout, book.sums.dtype), strict=True)
    sums, lost, *notes = (jnp.zeros_like(old) + blank for old, blank in parts)
    return Book(stamps, jnp.zeros_like(book.age), sums, lost, (*notes,))
