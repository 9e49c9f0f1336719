"""Finds the tables of a `catch_up` whose state a step is given, but does not update or settle."""

from typing import Any

import jax
from jax.extend import core
from jax.tree_util import keystr

from .._core import checks
from .._jaxpr import shape
from .graph import Graph
from .marks import Mark
from .state import accounts, ends_with, is_state, words


def given_heights(arguments: Any) -> set[int]:
    states = filter(is_state, jax.tree.leaves(arguments, is_state))
    return {len(x.book.stamps) for state in states for x in accounts("sparse", state)}


def mark_given(graph: Graph, arguments: Any) -> None:
    """Adds a mark for each. `arguments` has the graph's inputs in place of its arrays."""
    leaves = jax.tree.leaves_with_path(arguments, is_state)
    arrays = {x: words(path) for path, x in leaves if isinstance(x, core.Var)}
    used = {x for equation in graph.top.equations for x in equation.invars}
    marked = {x.arrays[0] for x in graph.marks.values()}
    for state in (x for _, x in leaves if is_state(x)):
        slots = jax.tree.leaves(state.inner)
        for path, layout, places, book in accounts("sparse", state):
            parts, ending = jax.tree.leaves(book), words(path)
            if book.stamps in graph.marks or shape(book.age) or not used.isdisjoint(parts):
                continue
            fitting = [
                x
                for x, own in arrays.items()
                if ends_with(own, ending)
                and shape(x)[:1] == shape(book.stamps)
                and all(shape(slots[i]) == shape(x) for i in places)
            ]
            tables = [x for x in fitting if x not in marked] or fitting
            if used.isdisjoint(tables):
                continue
            if len(tables) > 1:
                wanted = "call `ja.settle(params, opt_state)` to say which table a state belongs to"
                found = f"{len(tables)} arguments that could be `params{keystr(path)}`"
                raise ValueError(checks.must("sparse", "step", wanted, found))
            arrays_of = [*tables, *(slots[i] for i in places)]
            graph.marks[book.stamps] = Mark(layout, arrays_of, parts, settles=False)
