"""Runs one device's schedule under its `shard_map`, with ledgers that are those of whole tables.

If each device has its own rows of a table, as under `pmap`, it also has its own entries. In the
whole table's ledger, the devices' rows are then so many classes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax import lax
from jax.sharding import PartitionSpec

from ..devices import WHOLE, PerDevice, first_axes
from ..ledger.entries import History, Ledger
from ..ledger.sharing import Ledgers
from ..schedule import GroupPlaces, Schedule
from .schedules import run_schedule
from .steps import StepResults


def can_stay_behind(mapped: PerDevice, group: GroupPlaces) -> bool:
    """Whether all of a group's arrays are split alike, and by their first axis if at all."""
    specs = [
        *(mapped.in_specs[i] for i in group.arguments),
        *(mapped.out_specs[i] for i in group.results),
    ]
    return len(set(map(first_axes, specs))) == 1 and not any(any(tuple(x)[1:]) for x in specs)


def whole_group(mapped: PerDevice, group: GroupPlaces) -> GroupPlaces:
    """One device's group as that of the whole table."""
    spec = mapped.in_specs[group.arguments[0]]
    basis = replace(group.basis, classes=group.basis.classes.repeated(mapped.parts(spec)))
    return group._replace(basis=basis, step_key=(group.step_key, first_axes(spec)))


def run_on_devices(
    mapped: PerDevice, schedule: Schedule, arguments: Sequence[Any], ledgers: Ledgers
) -> StepResults:
    all_axes = [first_axes(mapped.in_specs[x.arguments[0]]) for x in schedule.deferred_groups()]
    ledger_specs = _ledger_specs(all_axes, ledgers.numbers)
    shapes = [x.shape for x in mapped.jaxpr.out_avals]
    devices = tuple(dict.fromkeys(x for axes in all_axes for x in axes))

    def on_each(arguments: Sequence[Any], ledgers: Ledgers) -> StepResults:
        own = _shifted(ledgers, all_axes, -1)
        results, new, seeds = run_schedule(schedule, arguments, shapes, own, {}, devices)
        whole = _shifted(new, all_axes, +1)
        return StepResults(results, whole, lax.pmax(seeds, devices) if devices else seeds)

    in_specs = list(mapped.in_specs), ledger_specs
    out_specs = StepResults(list(mapped.out_specs), ledger_specs, WHOLE)  # type: ignore[arg-type]
    step = mapped.on_each_device(on_each, in_specs, out_specs)(list(arguments), ledgers)
    histories = [History(x.age, mapped.replicated(x.vectors)) for x in step.ledgers.histories]
    return step._replace(ledgers=replace(step.ledgers, histories=histories))


def _ledger_specs(all_axes: Sequence[tuple[str, ...]], numbers: tuple[int, ...]) -> Ledgers:
    def specs(axes: tuple[str, ...] | None) -> Any:
        return PartitionSpec(axes), WHOLE, PartitionSpec(None, axes)

    return Ledgers.of([Ledger(*specs(axes or None)) for axes in all_axes], numbers)


def _shifted(ledgers: Ledgers, all_axes: Sequence[tuple[str, ...]], direction: int) -> Ledgers:
    """A device's ledgers, with stamps that count (+1) or do not count (-1) the others' entries."""
    stamps = [
        x.stamps + direction * lax.axis_index(axes) * x.vectors.shape[1] if axes else x.stamps
        for x, axes in zip(ledgers.each(), all_axes, strict=True)
    ]
    return replace(ledgers, stamps=stamps)
