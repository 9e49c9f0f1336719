"""Runs the sections of a step one after another, on arguments in the shapes that they came in."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..ledger.entries import Ledger
from ..schedule import Schedule, places_of
from ..stacks import Shape, as_rows, reshaped
from .results import sweep_among
from .steps import Behind, StepResults, first_ledger, run


def run_schedule(
    schedule: Schedule,
    arguments: Sequence[Any],
    result_shapes: Sequence[Shape],
    ledgers: Sequence[Ledger],
    behind: Mapping[int, Behind],
    devices: tuple[str, ...] = (),
) -> StepResults:
    """The results of a step, given a ledger for each of the schedule's `groups`.

    The `devices` are the axes of a `shard_map` along which ledgers must keep the same age.
    """
    first, last = schedule.plans[0], schedule.plans[-1]
    arrays = list(arguments)
    behind = {i: _with_rows(x) for i, x in behind.items()}
    if not schedule.defers:
        steps = len(schedule.plans)
        ledgers = [
            first_ledger(x.basis, [arrays[i] for i in x.arguments], steps) for x in places_of(first)
        ]

    # A group's ledger and seed are filed under the position of its first array.
    starts = [x.arguments[0] for x in places_of(first)]
    states: dict[int, Any] = {i: (x, None) for i, x in zip(starts, ledgers, strict=True)}
    for plan in schedule.plans:
        groups = places_of(plan)
        given = [states[x.arguments[0]][0] for x in groups]
        arrays, new_ledgers, seeds = run(plan, arrays, given, behind, devices=devices)
        new = zip(groups, new_ledgers, seeds, strict=True)
        states = {group.results[0]: (ledger, seed) for group, ledger, seed in new}

    if not schedule.defers:
        for group in last.groups[None]:
            ledger, seed = states[group.positions[0]]
            arrays, _ = sweep_among(arrays, group, ledger, ledger.age > 0, seed)
    results = [reshaped(x, sizes) for x, sizes in zip(arrays, result_shapes, strict=True)]
    ends = [states[x.results[0]] for x in schedule.groups()]
    return StepResults(results, [ledger for ledger, _ in ends], [seed for _, seed in ends])


def _with_rows(behind: Behind) -> Behind:
    height = behind.basis.classes.height
    return replace(behind, arrays=tuple(as_rows(x, height) for x in behind.arrays))
