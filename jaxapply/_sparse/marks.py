"""Calls that tell `sparse` which of a step's arguments are behind, and by which book.

Each is a named `jit` from some arrays and their book to the same up to date. That is all they mean
to anything else, so they need no rules of their own.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from .._core.rounding import Seed
from .._jaxpr import Equation, Var, inner_jaxprs
from .layout import Layout
from .ledger import Book, current, emptied, swept

_UPDATE, _SETTLE = "jaxapply.catch_up ", "jaxapply.settle "


def for_update(layout: Layout, arrays: Sequence[Array], book: Book) -> tuple[list[Array], Book]:
    """The arrays up to date, as new values that a dense step can go on from."""
    return _named(_UPDATE, _computed, layout)(arrays, book)


def settled(
    layout: Layout, arrays: Sequence[Array], book: Book, seed: Seed | None = None
) -> tuple[list[Array], Book]:
    """The arrays up to date in place, rounded at random if given a `seed`."""
    return _named(_SETTLE, _in_place, layout)(arrays, book, seed)


@cache
def _named(prefix: str, function: Callable[..., Any], layout: Layout) -> Callable[..., Any]:
    named: Any = partial(function, layout)
    named.__name__ = prefix + str(layout)
    return jax.jit(named)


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
    """One of those calls, with a variable or None for each of its `arrays` and each part of `book`.

    Attributes:
        settles: Whether its caller keeps the results, and so expects all rows to be up to date.
    """

    layout: Layout
    arrays: list[Var]
    book: list[Var]
    settles: bool


def mark(equation: Equation, operands: Sequence[Var]) -> Mark | None:
    """What an equation with these operands marks, if it is one of those calls."""
    name = equation.params["name"] if equation.primitive.name == "jit" else ""
    if not name.startswith((_UPDATE, _SETTLE)):
        return None
    layout = Layout.parse(name.split(" ")[1])
    count, end = len(layout.rows), len(equation.outvars)
    return Mark(layout, [*operands[:count]], [*operands[count:end]], name.startswith(_SETTLE))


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
