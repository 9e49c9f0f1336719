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
from ..ledger.entries import Ledger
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
    classes = group.basis.classes.repeated(mapped.parts(mapped.in_specs[group.arguments[0]]))
    return group._replace(basis=replace(group.basis, classes=classes))


def run_on_devices(
    mapped: PerDevice, schedule: Schedule, arguments: Sequence[Any], ledgers: Sequence[Ledger]
) -> StepResults:
    all_axes = [first_axes(mapped.in_specs[x.arguments[0]]) for x in schedule.groups()]
    ledger_specs = [_ledger_specs(x) for x in all_axes]
    shapes = [x.shape for x in mapped.jaxpr.out_avals]
    devices = tuple(dict.fromkeys(x for axes in all_axes for x in axes))

    def on_each(arguments: Sequence[Any], ledgers: Sequence[Ledger]) -> StepResults:
        own = [_shifted(x, axes, -1) for x, axes in zip(ledgers, all_axes, strict=True)]
        results, new, seeds = run_schedule(schedule, arguments, shapes, own, {}, devices)
        whole = [_shifted(x, axes, +1) for x, axes in zip(new, all_axes, strict=True)]
        return StepResults(results, whole, lax.pmax(seeds, devices) if devices else seeds)

    in_specs = list(mapped.in_specs), ledger_specs
    out_specs = StepResults(list(mapped.out_specs), ledger_specs, WHOLE)  # type: ignore[arg-type]
    results = mapped.on_each_device(on_each, in_specs, out_specs)(list(arguments), list(ledgers))
    ledgers = [x._replace(vectors=mapped.replicated(x.vectors)) for x in results.ledgers]
    return results._replace(ledgers=ledgers)


def _ledger_specs(axes: tuple[str, ...]) -> Any:
    split: Any = PartitionSpec(axes or None)
    return Ledger(stamps=split, age=WHOLE, vectors=split)  # type: ignore[arg-type]


def _shifted(ledger: Ledger, axes: tuple[str, ...], direction: int) -> Ledger:
    """A device's ledger, with stamps that count (+1) or do not count (-1) the others' entries."""
    if not axes:
        return ledger
    earlier = lax.axis_index(axes) * len(ledger.vectors[0])
    return ledger._replace(stamps=ledger.stamps + direction * earlier)
