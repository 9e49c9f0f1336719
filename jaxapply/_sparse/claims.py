"""Finds the states of `catch_up` among a step's arguments, and the tables they could be for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from .layout import Layout
from .marks import book_of, declare
from .state import accounts, ends_with, is_state, is_untyped, words


class Claim(NamedTuple):
    """One book of a state, and the arrays beside that state which could be its table.

    Attributes:
        alike: Those that have the table's shape.
        named: Those of them whose path also ends like the table's.
    """

    layout: Layout
    slots: list[Any]
    book: list[Any]
    alike: list[Any]
    named: list[Any]


def claims_in(arguments: Any) -> list[Claim]:
    """The arguments may hold arrays, or variables in their places."""
    leaves = jax.tree.leaves_with_path(arguments, is_state)
    claims, homes, rivals = [], [], []
    for home, state in (pair for pair in leaves if is_state(pair[1])):
        inner = jax.tree.leaves(state.inner)
        for path, layout, places, book in accounts("sparse", state):
            slots = [inner[i] for i in places]
            parts = jax.tree.leaves(book)
            rows = _shape(parts[0])
            alike = {at: x for at, x in leaves if _shape(x)[: len(rows)] == rows}
            alike = {at: x for at, x in alike.items() if all(_shape(x) == _shape(y) for y in slots)}
            named = [at for at in alike if ends_with(_unboxed(at), _unboxed(path))]
            claims.append(Claim(layout, slots, parts, [*alike.values()], [*map(alike.get, named)]))
            homes.append(home)
            rivals.append(named)
    nearest = [*map(_nearest, homes, rivals)]
    for i, named in enumerate(rivals):
        # Each table lies nearest to a state of its own, as with several models.
        if nearest[i] and all(nearest.count(at) == 1 for at in named):
            claims[i] = claims[i]._replace(named=[dict(leaves)[nearest[i]]])
    return claims


def _nearest(home: Any, paths: list[Any]) -> Any:
    """The one of `paths` that shares a smaller container with `home` than the others, if any."""
    near = ([x for x in paths if x[:depth] == home[:depth]] for depth in range(len(home)))
    return next((found[0] for found in near if len(found) == 1), None)


def given_heights(arguments: Any) -> set[int]:
    return {_shape(x.book[0])[0] for x in claims_in(arguments)}


def declare_given(arguments: Any) -> None:
    """Tells an outer `sparse` of the states among `arguments`, since it may close over them."""
    for claim in claims_in(arguments):
        for table in claim.named:
            declare(claim.layout, [table, *claim.slots], book_of(claim.book))


def untyped_stamps(arguments: Any) -> list[Any]:
    """The stamps of the states that have become mappings, as in a checkpoint or in `nnx.split`."""
    states: list[Mapping[str, Any]] = [*filter(is_untyped, jax.tree.leaves(arguments, is_untyped))]
    return jax.tree.leaves([x["stamps"] for x in states])


def _shape(x: Any) -> tuple[int, ...]:
    return getattr(getattr(x, "aval", x), "shape", ())


def _unboxed(path: Any) -> tuple[str, ...]:
    """A path without its last key, if that only opens a Flax variable."""
    return words(path[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else path)
