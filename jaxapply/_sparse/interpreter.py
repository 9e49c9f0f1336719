"""Takes a traced step through all the stages, and hands back a program and what was found."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import PartitionSpec

from .._core.numerics import scalar_dtype
from .._jaxpr import evaluate, opened, shape, without_hijax
from .checking import Table, Visit, passes_in, visits_in
from .devices import PerDevice, per_device
from .evaluation import Behind, StepResults
from .evaluation.on_devices import can_stay_behind, run_on_devices, whole_group
from .evaluation.schedules import run_schedule
from .findings import Finding, findings_of
from .ledger.basis import RecurrenceBasis
from .ledger.entries import LENGTH, Ledger, blank_entry
from .ledger.sharing import Ledgers, numbered
from .obstacles import Cause
from .planning import Goal
from .schedule import GroupPlaces, Schedule, scheduled, shapes_for
from .sharding import typed_like

T = TypeVar("T")
_Visits = Mapping[Table, Sequence[Visit]]


@dataclass(frozen=True)
class Interpretation:
    """A step as it will run.

    Attributes:
        jaxpr: From the arguments, the ledgers and what is read behind, to `StepResults`, all flat.
        structure: The structure of those results, or None if the step runs as it was written.
        findings: How each large array that it looks up is stepped.
        groups: The arrays that it leaves behind.
        history_numbers: For each of those groups, the `Ledgers.numbers` that it takes and returns.
        in_place: For each result that is written over an argument, by position, that argument's.
        failure: The error that kept it from being interpreted, if one did.
    """

    jaxpr: Any
    structure: Any = None
    findings: Sequence[Finding] = ()
    groups: Sequence[GroupPlaces] = ()
    history_numbers: tuple[int, ...] = ()
    in_place: Mapping[int, int] = field(default_factory=dict)
    failure: Exception | None = None

    @property
    def needless_passes(self) -> int:
        """How many tables cost a pass that they need not."""
        return sum(x.is_needlessly_dense for x in self.findings)

    def run(
        self,
        arguments: Sequence[Any],
        ledgers: Ledgers | None = None,
        behind: Mapping[int, Behind] | None = None,
    ) -> StepResults:
        if self.structure is None:
            return StepResults(evaluate(self.jaxpr, *arguments), Ledgers(), [])
        operands = [*arguments, *jax.tree.leaves((ledgers, behind))]
        return self.structure.unflatten(evaluate(self.jaxpr, *operands))


def interpret(
    jaxpr: Any, goal: Goal | None = None, behind: Mapping[int, Behind] | None = None
) -> Interpretation:
    """The step of a jaxpr, with as many of its tables as possible on rows.

    `behind` has the types of what it needs to look up the goal's arguments that are behind. Those
    must be the ones that `only_looked_up` gave.
    """
    return with_safety_net(
        lambda: _interpreted(without_hijax(jaxpr), goal or Goal(), behind or {}),
        lambda error: _as_written(jaxpr, error),
    )


def only_looked_up(jaxpr: Any, goal: Goal) -> frozenset[int]:
    """Those of the goal's arguments that a step can take while they are behind."""

    def narrowed(goal: Goal) -> frozenset[int]:
        plain = without_hijax(jaxpr)
        (plan,) = scheduled(plain, shapes_for(plain, goal), goal).plans
        behind = {i: goal.behind[i] for i in plan.read_behind}
        # With fewer such arguments, fewer calls are opened, and the plan may differ.
        if behind and behind != goal.behind:
            return narrowed(replace(goal, behind=behind))
        return plan.read_behind

    return with_safety_net(lambda: narrowed(goal), lambda _: frozenset())


def with_safety_net(attempt: Callable[[], T], fallback: Callable[[Exception], T]) -> T:
    """`attempt()`, or else `fallback(error)`, since a fault of ours must not stop a valid step."""
    try:
        return attempt()
    except Exception as error:
        if os.environ.get("JAXAPPLY_SAFETY_NET") == "0":
            raise
        return fallback(error)


def _interpreted(jaxpr: Any, goal: Goal, behind: Mapping[int, Behind]) -> Interpretation:
    visited, shapes = visits_in(jaxpr), shapes_for(jaxpr, goal)
    if not (visited or shapes.heights):
        return Interpretation(jaxpr)
    schedule = scheduled(jaxpr, shapes, goal)
    result_shapes = [shape(x) for x in opened(jaxpr)[0].outvars]

    def run(arguments: Any, ledgers: Any, behind: Any) -> StepResults:
        return run_schedule(schedule, arguments, result_shapes, ledgers, behind)

    step = _built(jaxpr, visited, goal, schedule, schedule.deferred_groups(), run, behind)
    if not step.needless_passes or goal.behind or not (mapped := per_device(jaxpr)):
        return step
    on_devices = _interpreted_on_devices(jaxpr, visited, goal, mapped)
    is_better = on_devices.needless_passes < step.needless_passes
    # If both run as they were written, the one that sees inside the `shard_map` says better why.
    return on_devices if is_better or step.structure is on_devices.structure is None else step


def _interpreted_on_devices(
    jaxpr: Any, visited: _Visits, goal: Goal, mapped: PerDevice
) -> Interpretation:
    def schedule_for(goal: Goal) -> Schedule:
        own = mapped.jaxpr
        return mapped.inside(lambda *_: scheduled(own, shapes_for(own, goal), goal))

    schedule = schedule_for(goal)
    if not all(can_stay_behind(mapped, x) for x in schedule.deferred_groups()):
        schedule = schedule_for(replace(goal, may_defer=False))

    def run(arguments: Any, ledgers: Any, _: Any) -> StepResults:
        step = run_on_devices(mapped, schedule, arguments, ledgers)
        pairs = zip(step.results, opened(jaxpr)[0].outvars, strict=True)
        return step._replace(results=[typed_like(x, var) for x, var in pairs])

    groups = [whole_group(mapped, x) for x in schedule.deferred_groups()]
    return _built(jaxpr, visited, goal, schedule, groups, run, {})


def _built(
    jaxpr: Any,
    visited: _Visits,
    goal: Goal,
    schedule: Schedule,
    groups: Sequence[GroupPlaces],
    run: Callable[..., StepResults],
    behind: Mapping[int, Behind],
) -> Interpretation:
    """The program that `run` traces, or the step as it was written if that is no slower."""
    types = jaxpr.in_avals

    def findings(program: Any) -> list[Finding]:
        passes = passes_in(without_hijax(program), len(types))
        return findings_of(visited, passes, schedule.for_advice, types)

    # With nothing on rows, a new program can gain only by a rewrite that spares a pass.
    as_written = None if schedule.has_rows else Interpretation(jaxpr, findings=findings(jaxpr))
    if as_written and not (schedule.is_rewritten and as_written.needless_passes):
        return as_written
    structures = []

    def flat(*operands: Any) -> list[Any]:
        results, structure = jax.tree.flatten(run(*operands))
        structures.append(structure)
        return results

    ledgers = [_ledger_type(x.basis, [types[i] for i in x.arguments]) for x in groups]
    numbers = numbered(x.step_key if goal.shares_histories else i for i, x in enumerate(groups))
    with jax.disable_jit(False):
        program = jax.make_jaxpr(flat)(types, Ledgers.of(ledgers, numbers), behind)
    built = Interpretation(
        program, structures[0], findings(program), groups, numbers, schedule.in_place()
    )
    return (
        as_written if as_written and built.needless_passes >= as_written.needless_passes else built
    )


def _as_written(jaxpr: Any, error: Exception) -> Interpretation:
    def tables() -> list[Finding]:
        return [Finding(table, None, cause=Cause.FAILED) for table in visits_in(jaxpr)]

    return Interpretation(jaxpr, findings=with_safety_net(tables, lambda _: []), failure=error)


def _ledger_type(basis: RecurrenceBasis, arrays: Sequence[Any]) -> Ledger:
    """The type of the ledger of arrays of these types."""
    table = arrays[0]

    def beside_the_table(shape: tuple[int, ...], dtype: Any, *spec: Any) -> Any:
        sharding = table.sharding.update(spec=PartitionSpec(*spec))
        return table.update(shape=shape, dtype=np.dtype(dtype), weak_type=False, sharding=sharding)

    stamps = beside_the_table((basis.classes.height,), np.int32, table.sharding.spec[0])
    sizes = len(blank_entry(basis)), LENGTH * basis.classes.count
    vectors = beside_the_table(sizes, scalar_dtype(arrays), None, None)
    return Ledger(stamps, beside_the_table((), np.int32), vectors)
