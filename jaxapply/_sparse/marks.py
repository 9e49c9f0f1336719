"""Calls that tell `sparse` which of a step's arguments are behind, and by which book.

Each is a named `jit` from some arrays and their book to the same up to date, or to nothing. That is
all they mean to anything else, so they need no primitive of their own.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from .._core.numerics import wide
from .._core.rounding import Seed
from .._jaxpr import Equation, Var, inner_jaxprs, shape
from .layout import Layout
from .ledger import Book, book_size, current, emptied, swept


class Use(IntEnum):
    """Why a step wants its arrays up to date. Each use includes those before it."""

    READ = 0
    UPDATE = 1
    SETTLE = 2  # The caller keeps the results, and so expects all rows to be up to date.


_NAMES = {use: f"jaxapply.{use.name.lower()}" for use in Use}
_USES = {name: use for use, name in _NAMES.items()}


def declare(layout: Layout, arrays: Sequence[Array], book: Book) -> None:
    """Computes nothing, and leaves it to an outer `sparse` to read the arrays up to date."""
    _named(Use.READ, layout)(arrays, book)


def up_to_date(layout: Layout, arrays: Sequence[Array], book: Book) -> tuple[list[Array], Book]:
    """The arrays up to date, as new values that a dense step can go on from."""
    return _named(Use.UPDATE, layout)(arrays, book)


def settled(
    layout: Layout, arrays: Sequence[Array], book: Book, seed: Seed | None = None
) -> tuple[list[Array], Book]:
    """The arrays up to date in place, rounded at random if given a `seed`."""
    return _named(Use.SETTLE, layout)(arrays, book, seed)


def with_missed(step: Any, new: Any, old: Any) -> Any:
    """An update that also takes the `old` table to the `new` one, which is up to date."""
    if step is None or new is old:
        return step
    own, new, old = (jnp.asarray(x, wide(step.dtype)) for x in (step, new, old))
    return (own + jnp.where(new == old, 0, new - old)).astype(step.dtype)  # Also at infinity.


@cache
def _named(use: Use, layout: Layout) -> Callable[..., Any]:
    def named(arrays: Sequence[Array], book: Book, *seed: Any) -> Any:
        if use is Use.READ:
            return ()
        if book.age.ndim:  # The states of several models are stacked.
            return jax.vmap(lambda *x: named(*x, *seed))(arrays, book)
        return (_in_place if seed else _computed)(layout, arrays, book, *seed)

    def derivative(primals: Any, tangents: Any) -> Any:
        """Arrays that are behind stand for their values up to date, so it passes unchanged."""
        return (results := call(*primals)), tangents[: len(results)]

    named.__name__ = f"{_NAMES[use]} {layout}"
    call = jax.custom_jvp(jax.jit(named))
    call.defjvp(derivative)
    return call


def _computed(layout: Layout, arrays: Sequence[Array], book: Book) -> tuple[list[Array], Book]:
    sharding = jax.typeof(book.stamps).sharding
    options = {"out_sharding": sharding} if sharding.mesh.explicit_axes else {}
    entries = [x.at[book.stamps].get(mode="clip", **options) for x in book.ledger]
    pairs = zip(current(layout, arrays, entries), arrays, strict=True)
    new = [x.astype(old.dtype) for x, old in pairs]
    return new, emptied(layout, book, jnp.minimum(book.stamps, 0))


def _in_place(
    layout: Layout, arrays: Sequence[Array], book: Book, seed: Seed | None
) -> tuple[list[Array], Book]:
    new, stamps = swept(layout, arrays, book, book.age > 0, seed)
    return new, emptied(layout, book, stamps)


class Mark(NamedTuple):
    """One of those calls. It has a variable or None for each array and each part of the book."""

    layout: Layout
    arrays: list[Var]
    book: list[Var]
    use: Use


def mark(equation: Equation, operands: Sequence[Var]) -> Mark | None:
    """What an equation with these operands marks, if it is one of those calls."""
    name = equation.params["name"] if equation.primitive.name == "jit" else ""
    kind, _, text = name.partition(" ")
    if kind not in _USES:
        return None
    layout = Layout.parse(text)
    count, end = len(layout.rows), len(layout.rows) + book_size(layout)
    given, results = ([*map(shape, x)] for x in (equation.invars[:end], equation.outvars))
    if len(given) != end or results != given * (_USES[kind] is not Use.READ):
        operands = [None] * end  # JAX has split the call, or dropped parts of it.
    return Mark(layout, [*operands[:count]], [*operands[count:end]], _USES[kind])


def marks_in(equation: Equation, operands: Sequence[Var]) -> Iterator[Mark]:
    """The marks in an equation, at any depth. A body's arguments are its caller's last operands."""
    if found := mark(equation, operands):
        yield found
        return
    for jaxpr in inner_jaxprs(equation):
        names = dict(zip(jaxpr.invars[::-1], operands[::-1], strict=False))
        for inner in jaxpr.eqns:
            passed = [None if isinstance(x, core.Literal) else names.get(x) for x in inner.invars]
            yield from marks_in(inner, passed)


def book_of(parts: Sequence[Array]) -> Book:
    return Book(parts[0], parts[1], tuple(parts[2:]))
