"""Finds the tables of a `catch_up` whose state a step is given, but does not plainly update."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from .._core import checks
from .._jaxpr import Var
from .graph import Graph
from .layout import Layout
from .marks import Mark, Use, book_of, declare
from .state import accounts, ends_with, is_state, words


class _Claim(NamedTuple):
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


def _claims(arguments: Any) -> Iterator[_Claim]:
    """The arguments may hold arrays, or variables in their places."""
    leaves = jax.tree.leaves_with_path(arguments, is_state)
    for state in (x for _, x in leaves if is_state(x)):
        for path, layout, places, book in accounts("sparse", state):
            slots = [jax.tree.leaves(state.inner)[i] for i in places]
            parts = jax.tree.leaves(book)
            rows = _shape(parts[0])
            alike = [(at, x) for at, x in leaves if _shape(x)[: len(rows)] == rows]
            alike = [(at, x) for at, x in alike if all(_shape(x) == _shape(y) for y in slots)]
            named = [x for at, x in alike if ends_with(_unboxed(at), _unboxed(path))]
            yield _Claim(layout, slots, parts, [x for _, x in alike], named)


def given_heights(arguments: Any) -> set[int]:
    return {_shape(x.book[0])[0] for x in _claims(arguments)}


def declare_given(arguments: Any) -> None:
    """Tells an outer `sparse` of the states among `arguments`, since it may close over them."""
    for claim in _claims(arguments):
        for table in claim.named:
            declare(claim.layout, [table, *claim.slots], book_of(claim.book))


def mark_given(graph: Graph, arguments: Any, name: Callable[[Var], str]) -> None:
    """Adds a mark for each. `arguments` has the graph's inputs in place of its arrays."""
    claims = {x.book[0]: x for x in _claims(arguments)}
    for stamps, marks in graph.declared.items():
        (layout, (_, *slots), book, _), tables = marks[0], [*{x.arrays[0]: x for x in marks}]
        claims.setdefault(stamps, _Claim(layout, slots, book, tables, tables))
    marked = {x.arrays[0] for x in graph.marks.values()}
    for stamps, (layout, slots, book, alike, named) in claims.items():
        if stamps in graph.marks or _is_read_by_hand(graph, book):
            continue
        alike, named = ([x for x in part if hasattr(x, "aval")] for part in (alike, named))
        tables = [x for x in named if x not in marked] or named
        exported = () if stamps in graph.top.outputs else graph.top.outputs
        wanted = tables or set(alike) - marked
        if not graph.users(wanted) and set(wanted).isdisjoint(exported):
            continue
        if len(tables) != 1:
            names = " and ".join(f"`{name(x)}`" for x in tables) or "no argument"
            found = f"{names} with a path and a shape that match `{name(stamps)}`"
            raise unsettled("say which table a state belongs to", found)
        use = Use.SETTLE if graph.users(book) else Use.READ
        graph.marks[stamps] = Mark(layout, tables + slots, book, use)


def _is_read_by_hand(graph: Graph, book: list[Var]) -> bool:
    """Whether the step looks up stamps as `select_rows` does, and so catches up by itself."""
    if graph.is_disguised or book[0] in graph.declared or _shape(book[1]):
        return False
    kinds = (x.params.get("kind", x.primitive.name) for x in graph.users(book[:1]))
    return not {"gather", "move"}.isdisjoint(kinds)


def unsettled(purpose: str, found: str) -> ValueError:
    wanted = f"call `ja.settle(params, opt_state)` to {purpose}"
    return ValueError(checks.must("sparse", "step", wanted, found))


def _shape(x: Any) -> tuple[int, ...]:
    return getattr(getattr(x, "aval", x), "shape", ())


def _unboxed(path: Any) -> tuple[str, ...]:
    """A path without its last key, if that only opens a Flax variable."""
    return words(path[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else path)
