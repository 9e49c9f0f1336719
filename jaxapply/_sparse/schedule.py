"""Takes a jaxpr through the stages that decide how it will run, up to a plan for each section."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from .._jaxpr import Var, shape
from .analysis import RowAnalysis, analysed
from .inlining import inlined
from .ledger.basis import RecurrenceBasis
from .planning import Goal, RowPlan, planned
from .rewrites import rewritten
from .sections import sections_of
from .stacks import with_height
from .survey import TableShapes, surveyed


class GroupPlaces(NamedTuple):
    """A group that stays behind, by the positions of its arguments and of their successors.

    Attributes:
        is_visited: Whether the step writes any of its rows.
        step_key: Equal for groups whose ledgers can share a history.
    """

    basis: RecurrenceBasis
    arguments: list[int]
    results: list[int]
    is_visited: bool
    step_key: Hashable


@dataclass(frozen=True)
class Schedule:
    """How a step will run.

    Attributes:
        plans: One for each section. Each group of one goes on in the next, with the same ledger.
        defers: Whether the groups of the last one stay behind. Otherwise they are swept.
        is_rewritten: Whether the plans are of another graph than the one that was traced.
        for_advice: The plan that got furthest, and so says best what keeps a table dense.
    """

    plans: Sequence[RowPlan]
    defers: bool
    is_rewritten: bool
    for_advice: RowPlan

    @property
    def has_rows(self) -> bool:
        return any(x.on_rows for x in self.plans)

    def groups(self) -> list[GroupPlaces]:
        """The groups that go through all the sections."""
        groups = places_of(self.plans[0])
        for plan in self.plans[1:]:
            later = {tuple(x.arguments): x for x in places_of(plan)}
            pairs = ((x, later[tuple(x.results)]) for x in groups)
            groups = [
                x._replace(results=then.results, step_key=(x.step_key, then.step_key))
                for x, then in pairs
            ]
        return groups

    def deferred_groups(self) -> list[GroupPlaces]:
        """The groups that the whole step takes with a ledger, and leaves behind."""
        return self.groups() if self.defers else []

    def in_place(self) -> Mapping[int, int]:
        """For each result that is written over an argument, by position, that argument's."""
        found = self.plans[0].in_place()
        for plan in self.plans[1:]:
            found = {result: found[i] for result, i in plan.in_place().items() if i in found}
        return found


def places_of(plan: RowPlan) -> list[GroupPlaces]:
    """The groups that one section leaves behind."""
    inputs, outputs = list(plan.analysis.graph.top.inputs), plan.analysis.graph.top.outputs
    return [
        GroupPlaces(
            group.basis,
            [inputs.index(x) for x in group.arrays],
            list(group.positions),
            is_visited=any(plan.writes[outputs[i]] for i in group.positions),
            step_key=group.step_key,
        )
        for group in plan.groups[None]
    ]


def shapes_for(jaxpr: Any, goal: Goal) -> TableShapes:
    shapes = surveyed(jaxpr)
    for position, height in goal.behind.items():
        shapes = shapes.including(jaxpr.in_avals[position].shape, height)
    for position, split in goal.splits.items():
        sizes = jaxpr.in_avals[position].shape
        if sizes in shapes.stacks:
            height = shapes.stacks[sizes]
            merged = len(sizes) - len(with_height(sizes, height)) + 1
            if any(split[1:merged]):  # To merge its axes would put all of it on every device.
                shapes = shapes.without_stacks_of([height])
    return shapes


def scheduled(jaxpr: Any, shapes: TableShapes, goal: Goal) -> Schedule:
    """The schedule with as many tables on rows as possible, and the rest as they were written."""
    as_traced = inlined(jaxpr, shapes.heights, shapes.is_stack)

    def attempt(shapes: TableShapes) -> Schedule:
        graph = rewritten(as_traced, shapes)
        analysis = analysed(graph)
        plans = _plans_of_sections(analysis, goal) or [planned(analysis, goal)]
        return Schedule(plans, goal.may_defer, graph is not as_traced, plans[0])

    first = attempt(shapes)
    on_rows = {shape(x.head)[0] for plan in first.plans for x in plan.on_rows}
    dense = {shape(x.head)[0] for plan in first.plans for x in plan.obstacles} - on_rows
    if dense.isdisjoint(shapes.stacks.values()):
        return first
    return replace(attempt(shapes.without_stacks_of(dense)), for_advice=first.for_advice)


def _plans_of_sections(analysis: RowAnalysis, goal: Goal) -> list[RowPlan]:
    """A plan for each section, or none if the step has only one, or is best left whole."""
    sections = [] if goal.behind else sections_of(analysis)
    if len(sections) < 2:
        return []
    splits = {analysis.graph.top.inputs[i]: x for i, x in goal.splits.items()}
    plans = []
    for graph in sections:
        forwarded = goal.forwarded if graph is sections[-1] else frozenset()
        own_splits = _splits_among(graph.top.inputs, analysis, splits)
        own = replace(goal, may_defer=True, forwarded=forwarded, splits=own_splits)
        plans.append(planned(analysed(graph), own))
    for earlier, later in pairwise(map(places_of, plans)):
        left = {(x.basis, *x.results) for x in earlier}
        if left != {(x.basis, *x.arguments) for x in later}:
            return []
    return plans


def _splits_among(
    inputs: Sequence[Var], analysis: RowAnalysis, of_arguments: Mapping[Var, Any]
) -> dict[int, Any]:
    """For the inputs of a section, the split of an argument in the same family."""
    by_family = {
        analysis.family[x]: split for x, split in of_arguments.items() if x in analysis.family
    }
    families = enumerate(map(analysis.family.get, inputs))
    return {i: by_family[family] for i, family in families if family in by_family}
