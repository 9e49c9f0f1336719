"""Looks rows up in the arrays that a table was joined, padded or sliced from.

The table in between is then dead code. Its gradient needs no rewrite: see `rules.moves`.
"""

from collections.abc import Mapping
from functools import cache, partial

import jax.numpy as jnp
from jax import Array, lax

from ..._core.indexing import columns, read
from ..._core.numerics import along_rows
from ..._core.rows import zeroed
from ..._jaxpr import Equation, Var, dtype, reachable, shape
from ..graph import StepGraph
from ..rules import access_of, rule_of
from ..rules.moves import Placement, placements_of
from ..selection import RowSelection
from ..sharding import is_explicit, is_split, on_the_mesh_of
from .editing import Replacement, edited


def with_direct_lookups(graph: StepGraph) -> StepGraph:
    return edited(graph, partial(_replacement, graph, _renumbered_values(graph)))


def _renumbered_values(graph: StepGraph) -> set[Var]:
    """The values whose rows are those of others under new numbers, or are made of such rows."""
    found: set[Var] = set()
    for equation in graph.equations_in_order():
        results, operands = equation.outvars, equation.invars
        if len(results) != 1 or not shape(results[0]) or equation in graph.loops:
            continue
        if placements_of(equation) is not None:
            if not any(map(is_split, (*operands, *results))):
                found.add(results[0])
        elif not found.isdisjoint(operands):
            by_rows = [operands[i] for i in rule_of(equation).by_rows(equation) or ()]
            same_rows = all(shape(x)[0] == shape(results[0])[0] for x in by_rows)
            if same_rows and not found.isdisjoint(by_rows):
                found.add(results[0])
    return found


def _replacement(graph: StepGraph, renumbered: set[Var], equation: Equation) -> Replacement | None:
    lookup = access_of(equation)
    if lookup is None or lookup.is_write or equation.primitive.name == "slice":
        return None
    table = lookup.table
    if table not in renumbered or not graph.is_tall(table) or 2 * lookup.count > lookup.height:
        return None

    original = _before_reshards(graph, table)
    if not lookup.takes_whole_rows and is_explicit(original) != is_explicit(table):
        return None

    def result(values: Mapping[Var, Array]) -> list[Array]:
        operands = [values[x] for x in lookup.operands]
        with on_the_mesh_of(original.aval):
            ids = lookup.ids(operands, original.aval)
            rows = _Rows(graph, renumbered, values, ids.ravel()).of(original)
            return [lookup.read(zeroed(ids.ravel(), rows), ids, operands)]

    upstream = reachable([table], lambda x: graph.operands(x) if x in renumbered else ())
    return Replacement(upstream, result)


def _before_reshards(graph: StepGraph, var: Var) -> Var:
    """A renumbered value as it was before any `reshard`, which may have changed its mesh."""
    while graph.made_by(var) == "reshard":
        (var,) = graph.operands(var)
    return var


class _Rows:
    """Computes the rows at some `ids` of any value. What it gives for an id of -1 is not used."""

    def __init__(
        self, graph: StepGraph, renumbered: set[Var], values: Mapping[Var, Array], ids: Array
    ) -> None:
        self._graph, self._renumbered, self._values, self._ids = graph, renumbered, values, ids
        self.of = cache(self._of)

    def _of(self, var: Var) -> Array:
        if var not in self._renumbered:
            whole = self._values[var]
            return read(whole, (self._ids,), columns(whole), mode="fill", fill_value=0)
        equation = self._graph.maker[var]
        if (placements := placements_of(equation)) is not None:
            return self._placed(equation, placements)
        rule = rule_of(equation)
        by_rows = rule.by_rows(equation) or ()
        operands = [
            self.of(x) if i in by_rows else self._values[x] for i, x in enumerate(equation.invars)
        ]
        if rule.is_copy:
            return operands[0]
        return rule.on_rows(equation, operands, RowSelection(var.aval, self._ids))

    def _placed(self, equation: Equation, placements: list[Placement]) -> Array:
        (result,) = equation.outvars
        is_pad = equation.primitive.name == "pad"
        fill = self._values[equation.invars[1]] if is_pad else jnp.zeros((), dtype(result))
        rows = lax.broadcast(fill, (len(self._ids), *shape(result)[1:]))
        for placement in placements:
            origins = placement.origins(self._ids)
            own = _Rows(self._graph, self._renumbered, self._values, origins).of(placement.operand)
            rows = jnp.where(along_rows(origins >= 0, rows), own, rows)
        return rows
