"""Sees that a table of `catch_up` and its state leave a step as a pair that fits.

Either both are as they were given, or both have caught up. With one of each, the caller would lose
the missed steps or take them twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from .._core import checks
from .._jaxpr import Var, dtype, reachable, shape
from .arguments import Call
from .claims import claims_in
from .graph import Graph
from .lags import keeps
from .marks import Mark, Use
from .plan import Plan
from .state import unsettled


@dataclass
class _Result:
    position: int
    shape: tuple[int, ...]


class Returned:
    """Tells which results the caller will take for a table, by where they lie beside its state."""

    def __init__(self, graph: Graph, call: Call) -> None:
        self._graph, self._call = graph, call

    def in_place_of(self, table: Var, stamps: Var) -> list[Var]:
        """Those with its path, on the same side of the state as it was. Failing that, itself."""
        inputs, outputs = self._graph.top.inputs, self._graph.top.outputs
        if stamps not in self._named:  # The state is not returned as such.
            return outputs
        home, named = self._named[stamps]
        before = inputs.index(table) < inputs.index(stamps)
        same_side = [outputs[i] for i in named if (i < home) == before]
        return same_side or [outputs[i] for i in named if outputs[i] is table]

    @cached_property
    def _named(self) -> dict[Var, tuple[int, list[int]]]:
        """For each state's stamps, their position and those of the results that fit them."""
        outputs, found = self._graph.top.outputs, {}
        outcome = self._call.outcome([_Result(i, shape(x)) for i, x in enumerate(outputs)])
        for claim in claims_in(outcome):
            if isinstance(stamps := claim.book[0], _Result):
                named = [x.position for x in claim.named if isinstance(x, _Result)]
                found[self._graph.origin(outputs[stamps.position])] = stamps.position, named
        return found


def check_pairs(
    plan: Plan, unmarked: list[Mark], returned: Returned, name: Callable[[Var], str]
) -> None:
    graph, results = plan.graph, plan.graph.top.outputs
    for mark in graph.marks.values():
        table, stamps, new = mark.arrays[0], mark.book[0], _new_tables(plan, mark)
        if stamps not in map(graph.origin, results):
            exports = new or not set(mark.arrays).isdisjoint(results)
            if exports and mark in unmarked and not graph.users(mark.book):
                found = f"one that returns `{name(table)}` or a slot without the state it came with"
                raise unsettled("change or export a table of `catch_up`", found)
        elif mark.use is Use.UPDATE:
            if new and not _is_stepped(plan, table, new) and not handed_back(graph, mark):
                found = f"one that returns a new state without `{name(table)}`"
                wanted = "apply the updates of `catch_up`, and return the table with its state"
                raise ValueError(checks.must("sparse", "step", wanted, found))
        elif mark in unmarked and (new or mark.use is Use.SETTLE):
            candidates = returned.in_place_of(table, stamps)
            if not any(_is_edit(plan, x, table) for x in candidates):
                found = f"one that returns the state without `{name(table)}` in its place"
                raise unsettled("part a table of `catch_up` from its state", found)


def passed_on(plan: Plan) -> dict[int, int]:
    """For each result that is an argument as it was given, the position of that."""
    top = plan.graph.top
    marks = (x for x in plan.graph.marks.values() if x.use is Use.SETTLE or _new_tables(plan, x))
    changed = {x for mark in marks for x in mark.arrays + mark.book}
    given = {x: i for i, x in enumerate(top.inputs) if x not in changed}
    return {i: given[x] for i, x in enumerate(top.outputs) if x in given}


def handed_back(graph: Graph, mark: Mark) -> list[int]:
    """Which results are a table's updates from `catch_up`, if the caller is to apply them."""
    table, results = mark.arrays[0], graph.top.outputs

    def is_update(var: Var) -> bool:
        """It is what `with_missed` computes, whose `new` and `old` are both the table here."""
        for primitive, position in ("add", 1), ("select_n", 0), ("eq", 0):
            equation = graph.maker.get(graph.origin(var))
            if equation is None or equation.primitive.name != primitive:
                return False
            var = equation.invars[position]
        return graph.origin(var) is table

    updates = [x for x in results if is_update(x)]
    applied = any(_results_of(graph, graph.origin(x)) - {*updates} for x in updates)
    if applied or table in results or mark.book[0] not in results:
        return []
    return [i for i, x in enumerate(results) if x in updates]


def _new_tables(plan: Plan, mark: Mark) -> list[Var]:
    """The results that may be new values of a marked table or of its slots."""
    top, head = plan.graph.top, plan.head[mark.arrays[0]]
    new = (x for x in top.outputs if x not in top.inputs and shape(x) == shape(mark.arrays[0]))
    return [x for x in new if head in (plan.head.get(x), plan.head.get(plan.graph.origin(x)))]


def _is_stepped(plan: Plan, table: Var, new: list[Var]) -> bool:
    """Whether the table is among the results, as it was or with something added."""
    graph = plan.graph
    sums = (x for x in graph.maker.values() if x.primitive.name in ("add", "sub"))
    steps = (x for x in sums if [*map(graph.origin, x.invars)].count(table) == 1)
    added = any(_results_of(graph, x.outvars[0]) for x in steps)
    kept = any(x not in plan.derived or keeps(plan.formulas[x], table) for x in new)
    return added or kept or table in graph.top.outputs


def _is_edit(plan: Plan, result: Var, table: Var) -> bool:
    """Whether it has the table's type and comes from it, and is not a lookup's gradient."""
    alike = result in _results_of(plan.graph, table) and dtype(result) == dtype(table)
    return alike and plan.formulas.get(result) != {}


def _results_of(graph: Graph, var: Var) -> set[Var]:
    """The results of the same shape that are `var`, or are computed from it."""
    alike = (x for x in graph.top.outputs if shape(x) == shape(var))
    return {x for x in alike if var in reachable([x], graph.top.operands)}
