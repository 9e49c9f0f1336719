"""Runs the sections of a step one after another, on arguments in the shapes that they came in."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..ledger.sharing import Ledgers
from ..schedule import Schedule, places_of
from ..stacks import Shape, as_rows, reshaped
from .results import settled
from .steps import Behind, StepResults, first_ledgers, run


def run_schedule(
    schedule: Schedule,
    arguments: Sequence[Any],
    result_shapes: Sequence[Shape],
    ledgers: Ledgers,
    behind: Mapping[int, Behind],
    devices: tuple[str, ...] = (),
) -> StepResults:
    """The results of a step, given a ledger for each of the schedule's `deferred_groups`.

    The `devices` are the axes of a `shard_map` along which ledgers must keep the same age.
    """
    groups, last = schedule.groups(), schedule.plans[-1]
    behind = {i: _with_rows(x) for i, x in behind.items()}
    if not schedule.defers:
        starts = [[arguments[i] for i in x.arguments] for x in groups]
        ledgers = first_ledgers(groups, starts, len(schedule.plans))

    # Each section has its own order of the groups, which are known by their first arrays.
    step, firsts = StepResults(list(arguments), ledgers, []), [x.arguments[0] for x in groups]
    for plan in schedule.plans:
        own = places_of(plan)
        given = _reordered(step.ledgers, [firsts.index(x.arguments[0]) for x in own])
        step = run(plan, step.results, given, behind, devices=devices)
        firsts = [x.results[0] for x in own]

    arrays = step.results
    if not schedule.defers:
        arrays = settled(arrays, last.groups[None], step.ledgers, step.seeds, last.platform)
    results = [reshaped(x, sizes) for x, sizes in zip(arrays, result_shapes, strict=True)]
    if not schedule.defers:
        return StepResults(results, Ledgers(), [])
    order = [firsts.index(x.results[0]) for x in groups]
    return StepResults(results, _reordered(step.ledgers, order), [step.seeds[i] for i in order])


def _reordered(ledgers: Ledgers, order: Sequence[int]) -> Ledgers:
    stamps, numbers = [ledgers.stamps[i] for i in order], tuple(ledgers.numbers[i] for i in order)
    return Ledgers(stamps, ledgers.histories, numbers)


def _with_rows(behind: Behind) -> Behind:
    height = behind.basis.classes.height
    return replace(behind, arrays=tuple(as_rows(x, height) for x in behind.arrays))
