"""Takes a traced step through all the stages, and hands back a program and what was found."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import PartitionSpec

from .._core.numerics import scalar_dtype
from .._jaxpr import evaluate, without_hijax
from .analysis import analysed
from .checking import passes_in, visits_in
from .evaluation import Behind, StepResults, run
from .findings import Finding, findings_of
from .inlining import inlined
from .ledger.basis import RecurrenceBasis
from .ledger.entries import LENGTH, Ledger, blank_entry
from .obstacles import Cause
from .planning import Goal, RowPlan, planned
from .profit import table_heights

T = TypeVar("T")


class GroupPlaces(NamedTuple):
    """A group that stays behind, by the positions of its arguments and of their successors."""

    basis: RecurrenceBasis
    arguments: list[int]
    results: list[int]


@dataclass(frozen=True)
class Interpretation:
    """A step as it will run.

    Attributes:
        jaxpr: From the arguments, the ledgers and what is read behind, to `StepResults`, all flat.
        structure: The structure of those results, or None if the step runs as it was written.
        findings: How each large array that it looks up is stepped.
        groups: The arrays that it leaves behind.
        in_place: For each result that is written over an argument, by position, that argument's.
        failure: The error that kept it from being interpreted, if one did.
    """

    jaxpr: Any
    structure: Any = None
    findings: Sequence[Finding] = ()
    groups: Sequence[GroupPlaces] = ()
    in_place: Mapping[int, int] = field(default_factory=dict)
    failure: Exception | None = None

    def run(
        self,
        arguments: Sequence[Any],
        ledgers: Sequence[Ledger] = (),
        behind: Mapping[int, Behind] | None = None,
    ) -> StepResults:
        if self.structure is None:
            return StepResults(evaluate(self.jaxpr, *arguments), [], [])
        operands = [*arguments, *jax.tree.leaves((ledgers, behind))]
        return self.structure.unflatten(evaluate(self.jaxpr, *operands))


def interpret(
    jaxpr: Any, goal: Goal | None = None, behind: Mapping[int, Behind] | None = None
) -> Interpretation:
    """The step of a jaxpr, with as many of its tables as possible on rows.

    `behind` has the types of what it needs to look up the goal's arguments that are behind. Those
    must be the ones that `only_looked_up` gave.
    """
    return _with_safety_net(
        lambda: _interpreted(without_hijax(jaxpr), goal or Goal(), behind or {}),
        lambda error: _as_written(jaxpr, error),
    )


def only_looked_up(jaxpr: Any, goal: Goal) -> frozenset[int]:
    """Those of the goal's arguments that a step can take while they are behind."""

    def narrowed(goal: Goal) -> frozenset[int]:
        behind = _plan(without_hijax(jaxpr), goal).read_behind
        # With fewer such arguments, fewer calls are opened, and the plan may differ.
        return behind if behind == goal.behind else narrowed(replace(goal, behind=behind))

    return _with_safety_net(lambda: narrowed(goal), lambda _: frozenset())


def _with_safety_net(attempt: Callable[[], T], fallback: Callable[[Exception], T]) -> T:
    """`attempt()`, or else `fallback(error)`, since a fault of ours must not stop a valid step."""
    try:
        return attempt()
    except Exception as error:
        if os.environ.get("JAXAPPLY_SAFETY_NET") == "0":
            raise
        return fallback(error)


def _plan(jaxpr: Any, goal: Goal) -> RowPlan:
    heights = table_heights(jaxpr) | {jaxpr.in_avals[i].shape[0] for i in goal.behind}
    return planned(analysed(inlined(jaxpr, heights)), goal)


def _interpreted(jaxpr: Any, goal: Goal, behind: Mapping[int, Behind]) -> Interpretation:
    count, visited = len(jaxpr.in_avals), visits_in(jaxpr)
    if not (visited or goal.behind or table_heights(jaxpr)):
        return Interpretation(jaxpr)
    plan = _plan(jaxpr, goal)
    if not plan.on_rows:
        return Interpretation(jaxpr, findings=findings_of(visited, passes_in(jaxpr, count), plan))

    inputs = list(plan.analysis.graph.top.inputs)
    groups = [
        GroupPlaces(x.basis, [inputs.index(array) for array in x.arrays], list(x.positions))
        for x in plan.groups[None]
    ]
    ledgers = [_ledger_type(x.basis, [jaxpr.in_avals[i] for i in x.arguments]) for x in groups]
    structures = []

    def on_rows(*operands: Any) -> list[Any]:
        results, structure = jax.tree.flatten(run(plan, *operands))
        structures.append(structure)
        return results

    with jax.disable_jit(False):
        built = jax.make_jaxpr(on_rows)(jaxpr.in_avals, ledgers, behind)
    findings = findings_of(visited, passes_in(without_hijax(built), count), plan)
    return Interpretation(built, structures[0], findings, groups, plan.in_place())


def _as_written(jaxpr: Any, error: Exception) -> Interpretation:
    def tables() -> list[Finding]:
        return [Finding(table, None, cause=Cause.FAILED) for table in visits_in(jaxpr)]

    return Interpretation(jaxpr, findings=_with_safety_net(tables, lambda _: []), failure=error)


def _ledger_type(basis: RecurrenceBasis, arrays: Sequence[Any]) -> Ledger:
    """The type of the ledger of arrays of these types."""
    table = arrays[0]

    def beside_the_table(shape: tuple[int, ...], dtype: Any, *spec: Any) -> Any:
        sharding = table.sharding.update(spec=PartitionSpec(*spec))
        return table.update(shape=shape, dtype=np.dtype(dtype), weak_type=False, sharding=sharding)

    stamps = beside_the_table(table.shape[:1], np.int32, table.sharding.spec[0])
    vector = beside_the_table((LENGTH,), scalar_dtype(arrays), None)
    return Ledger(stamps, beside_the_table((), np.int32), (vector,) * len(blank_entry(basis)))
