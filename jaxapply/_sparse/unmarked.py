"""Marks the tables of a `catch_up` whose state a step is given, but does not plainly update."""

from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.extend import core

from .._jaxpr import Var, shape
from .claims import Claim, claims_in, untyped_stamps
from .graph import Graph
from .marks import Mark, Use
from .returned import Returned
from .state import unsettled, untyped


def mark_given(
    graph: Graph, arguments: Any, returned: Returned, name: Callable[[Var], str]
) -> list[Mark]:
    """Adds those marks. `arguments` has the graph's inputs in place of its arrays."""
    for stamps in filter(_is_var, untyped_stamps(arguments)):
        tall = [x for x in graph.top.inputs if shape(x)[:1] == shape(stamps)]
        if stamps not in graph.marks and not graph.users([stamps]) and graph.users(tall):
            raise untyped("sparse")
    claims = {x.book[0]: x for x in claims_in(arguments) if _is_var(x.book[0])}
    for stamps, marks in graph.declared.items():
        (layout, (_, *slots), book, _), tables = marks[0], [*{x.arrays[0]: x for x in marks}]
        claims.setdefault(stamps, Claim(layout, slots, book, tables, tables))
    marked, before = {x.arrays[0] for x in graph.marks.values()}, len(graph.marks)
    all_slots = {x for claim in claims.values() for x in claim.slots}
    for stamps, (layout, slots, parts, alike, named) in claims.items():
        book = [_as_var(graph, x) for x in parts]
        own = [*filter(_is_var, named)]  # The others are mutable, and cannot be followed.
        if mark := graph.marks.get(stamps):
            if mark.use is Use.UPDATE and own and marked.isdisjoint(own):
                found = f"one that steps `{name(mark.arrays[0])}` in place of `{name(own[0])}`"
                raise unsettled("replace a table of `catch_up`", found)
            continue
        if _is_read_by_hand(graph, book):
            continue
        tables = [x for x in own if x not in marked] or own
        possible = tables or set(filter(_is_var, alike)) - marked
        passes = _passes_on(graph.top.outputs, stamps, slots, possible, all_slots)
        if passes and stamps in graph.top.outputs:
            places = {x: returned.in_place_of(x, stamps) for x in tables}
            passes = all(x in found or not found for x, found in places.items())
        if passes and len(own) == len(named) and not graph.users([*possible, *slots]):
            continue
        if len(tables) != 1:
            names = " and ".join(f"`{name(x)}`" for x in tables) or "no array"
            found = f"{names} with a path and a shape that match `{name(stamps)}`"
            raise unsettled("say which table a state belongs to", found)
        use = Use.READ if passes and not graph.users(book) else Use.SETTLE
        graph.marks[stamps] = Mark(layout, tables + slots, book, use)
    return [*graph.marks.values()][before:]


def _passes_on(
    results: list[Var], stamps: Var, slots: list[Var], tables: Collection[Var], all_slots: set[Var]
) -> bool:
    """Whether a table and its slots come back with their book or not at all, and not replaced."""
    times, shapes = results.count(stamps), {*map(shape, tables)}
    if any(results.count(x) != times for x in slots):
        return False
    if all(results.count(x) == times for x in tables):
        return True
    return all(x in all_slots or shape(x) not in shapes for x in results)


def _is_read_by_hand(graph: Graph, book: list[Var]) -> bool:
    """Whether the step looks up stamps as `select_rows` does, and so catches up by itself."""
    if graph.is_disguised or book[0] in graph.declared or shape(book[1]):
        return False
    kinds = (x.params.get("kind", x.primitive.name) for x in graph.users(book[:1]))
    return not {"gather", "move"}.isdisjoint(kinds)


def _as_var(graph: Graph, x: Any) -> Var:
    """A NumPy scalar, as a checkpoint may have, is not traced and so is not an input."""
    if _is_var(x):
        return x
    graph.constants[var := core.Var(jax.typeof(x))] = x
    return var


def _is_var(x: Any) -> bool:
    return isinstance(x, core.Var)
