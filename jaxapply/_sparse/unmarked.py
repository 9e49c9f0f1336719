"""Finds the tables of a `catch_up` whose state a step is given, but does not plainly update."""

from typing import Any

import jax
from jax.extend import core
from jax.tree_util import keystr

from .._core import checks
from .._jaxpr import shape
from .graph import Graph
from .marks import Mark, Use
from .state import accounts, ends_with, is_state, words


def given_heights(arguments: Any) -> set[int]:
    states = filter(is_state, jax.tree.leaves(arguments, is_state))
    return {len(x.book.stamps) for state in states for x in accounts("sparse", state)}


def mark_given(graph: Graph, arguments: Any) -> None:
    """Adds a mark for each. `arguments` has the graph's inputs in place of its arrays."""
    leaves = jax.tree.leaves_with_path(arguments, is_state)
    arrays = {x: _unboxed(path) for path, x in leaves if isinstance(x, core.Var)}
    used = {x for equation in graph.top.equations for x in equation.invars}
    marked = {x.arrays[0] for x in graph.marks.values()}
    for state in (x for _, x in leaves if is_state(x)):
        for path, layout, places, book in accounts("sparse", state):
            parts, slots = jax.tree.leaves(book), [jax.tree.leaves(state.inner)[i] for i in places]
            # A step that reads the book is written by hand, unless its update is in disguise.
            reads = not used.isdisjoint(parts)
            if book.stamps in graph.marks or shape(book.age) or (reads and not graph.is_disguised):
                continue
            alike = [x for x in arrays if shape(x)[:1] == shape(book.stamps)]
            alike = [x for x in alike if all(shape(x) == shape(slot) for slot in slots)]
            named = [x for x in alike if ends_with(arrays[x], _unboxed(path))]
            tables = [x for x in named if x not in marked] or named
            if used.isdisjoint(tables or set(alike) - marked):
                continue
            if len(tables) != 1:
                found = f"{len(tables)} arguments that could be `params{keystr(path)}`"
                raise unsettled("say which table a state belongs to", found)
            use = Use.SETTLE if reads else Use.READ
            graph.marks[book.stamps] = Mark(layout, tables + slots, parts, use)


def unsettled(purpose: str, found: str) -> ValueError:
    wanted = f"call `ja.settle(params, opt_state)` to {purpose}"
    return ValueError(checks.must("sparse", "step", wanted, found))


def _unboxed(path: Any) -> tuple[str, ...]:
    """A path without its last key, if that only opens a Flax variable."""
    return words(path[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else path)
