"""Stores the results of a step, or of a round of a loop, over the arrays that they replace."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._core.rounding import Seed
from ..._jaxpr import Var, shape
from ..._native import fuse_with_extras
from ..groups import DeferredGroup
from ..ledger.coefficients import evaluator
from ..ledger.entries import next_stamps
from ..ledger.recording import recorded
from ..ledger.sharing import Ledgers
from ..ledger.sweep import Stamped, swept
from ..selection import RowSelection, with_rows_unsplit
from ..sharding import on_every_device
from ..stacks import reshaped
from .values import Values


def finish(
    values: Values,
    inputs: Sequence[Var],
    outputs: Sequence[Var],
    groups: Sequence[DeferredGroup],
    ledgers: Ledgers,
) -> tuple[list[Any], Ledgers]:
    """The values of the `outputs`, and the groups' ledgers once they have recorded the step."""
    results, stamps = _written(values, inputs, outputs, groups)
    seeds = [seed_of(values, x, outputs) for x in groups]
    written, histories, dues = replace(ledgers, stamps=stamps), [], []
    for number, old in enumerate(ledgers.histories):
        group = groups[ledgers.numbers.index(number)]
        evaluate = evaluator(partial(_coefficient, values, group), old.vectors.dtype)
        new, due = recorded(group.basis, old, group.recurrence, evaluate, values.devices)
        histories.append(new)
        dues.append(due)
    results, stamps = _swept_among(results, groups, written, seeds, dues, values.plan.platform)
    return results, Ledgers(stamps, histories, ledgers.numbers)


def settled(
    results: list[Any],
    groups: Sequence[DeferredGroup],
    ledgers: Ledgers,
    seeds: Sequence[Seed | None],
    platform: str,
) -> list[Any]:
    """The `results`, in which the arrays of all the groups are up to date."""
    dues = [x.age > 0 for x in ledgers.histories]
    return _swept_among(results, groups, ledgers, seeds, dues, platform)[0]


def _coefficient(values: Values, group: DeferredGroup, var: Var) -> Array:
    """The value of a scalar, or that of a column in each class of a group's rows."""
    if not shape(var):
        return values.whole(var)
    table = with_rows_unsplit(values.family_of(group.arrays).head.aval)
    examples = RowSelection(table, jnp.asarray(group.basis.classes.examples))
    return values.rows(var, examples).reshape(len(examples.ids), -1)[:, 0]


def _swept_among(
    results: list[Any],
    groups: Sequence[DeferredGroup],
    ledgers: Ledgers,
    seeds: Sequence[Seed | None],
    dues: Sequence[Array],
    platform: str,
) -> tuple[list[Any], list[Array]]:
    """The `results` and the groups' stamps, after a sweep for each history that is due."""
    results, stamps = list(results), list(ledgers.stamps)
    for number, (history, due) in enumerate(zip(ledgers.histories, dues, strict=True)):
        sharers = ledgers.sharers(number)
        tables = [
            Stamped(groups[k].basis, [results[i] for i in groups[k].positions], stamps[k], seeds[k])
            for k in sharers
        ]
        for k, table in zip(sharers, swept(tables, history, due, platform), strict=True):
            stamps[k] = table.stamps
            for i, array in zip(groups[k].positions, table.arrays, strict=True):
                results[i] = array
    return results, stamps


def _written(
    values: Values, inputs: Sequence[Var], outputs: Sequence[Var], groups: Sequence[DeferredGroup]
) -> tuple[list[Any], list[Array]]:
    """The values of the `outputs` and the new stamps of each group, from one `fuse`.

    A stack goes in and comes out as it was given, so that a native loop can write it in place.
    Each dictionary here has the positions of outputs as its keys.
    """
    plan = values.plan
    deferred = {i: x for g in groups for i, x in zip(g.positions, g.arrays, strict=True)}
    others = {i: x for i, x in enumerate(outputs) if i not in deferred}
    ready = {i: values.known[x] for i, x in others.items() if x in values.known}
    on_rows = {i: x for i, x in others.items() if i not in ready and plan.is_unbuilt(x)}
    dense = {i: x for i, x in others.items() if i not in ready and i not in on_rows}
    replaced = deferred | {i: plan.bases[x] for i, x in on_rows.items()}
    replaced |= _dense_predecessors(values, dense, inputs)
    written_together = defaultdict(list)
    for i, var in on_rows.items():
        written_together[frozenset(plan.writes[var]), values.analysis.family[var]].append(i)
    ledgers = [values.ledger_of(x.arrays[0]) for x in groups]

    def write(state: tuple[dict[int, Array], list[Array]]) -> Any:
        arrays, all_stamps = {i: reshaped(x, shape(replaced[i])) for i, x in state[0].items()}, []
        inner = values.fork((replaced[i], x) for i, x in arrays.items())
        for group, ledger, stamps in zip(groups, ledgers, state[1], strict=True):
            inner.fall_behind(group.basis, group.arrays, ledger._replace(stamps=stamps))
        for group, ledger, stamps in zip(groups, ledgers, state[1], strict=True):
            old = [*(arrays[i] for i in group.positions), stamps]
            stamped = partial(next_stamps, group.basis, ledger._replace(stamps=stamps))
            *new, stamps = inner.put([outputs[i] for i in group.positions], old, stamped)
            arrays.update(zip(group.positions, new, strict=True))
            all_stamps.append(stamps)
        for positions in written_together.values():
            new = inner.put([outputs[i] for i in positions], [arrays[i] for i in positions])
            arrays.update(zip(positions, new, strict=True))
        arrays |= {i: inner.whole(x) for i, x in dense.items()}
        in_place = {i: reshaped(arrays.pop(i), jnp.shape(x)) for i, x in state[0].items()}
        return (in_place, all_stamps), arrays

    start = {i: values.as_given(x) for i, x in replaced.items()}, [x.stamps for x in ledgers]
    (in_place, all_stamps), fresh = fuse_with_extras(write, start)
    results = ready | in_place | fresh
    return [results[i] for i in range(len(outputs))], all_stamps


def _dense_predecessors(
    values: Values, outputs: Mapping[int, Var], inputs: Sequence[Var]
) -> dict[int, Var]:
    """For each dense output, the first input like it that it is about to be computed from."""
    free = {x: i for i, x in enumerate(inputs) if not values.plan.is_on_rows(x)}

    def operands(var: Var) -> Sequence[Var]:
        return values.graph.operands(var) if shape(var) else ()

    found = {}
    for position, output in outputs.items():
        read = (x for var in values.missing(output, operands) for x in operands(var))
        alike = [x for x in read if x in free and x.aval == output.aval]
        if alike:
            found[position] = min(alike, key=free.__getitem__)
            del free[found[position]]
    return found


def random_bits(values: Values, group: DeferredGroup, outputs: Sequence[Var]) -> Var | None:
    """The bits by which the step rounds one of a group's arrays at random, if it does."""
    calls = filter(None, (values.graph.rounding_of(outputs[i]) for i in group.positions))
    return next((bits for call in calls for bits in call.invars[1:]), None)


def seed_of(values: Values, group: DeferredGroup, outputs: Sequence[Var]) -> Seed | None:
    """Two words of a step's `random_bits`, so that a sweep rounds at random too."""
    bits = random_bits(values, group, outputs)
    if bits is None:
        return None
    table = values.family_of(outputs[i] for i in group.positions).head.aval
    two_rows = RowSelection(table, jnp.arange(2, dtype=jnp.int32))
    words = on_every_device(two_rows.collected(two_rows.zeroed(values.rows(bits, two_rows))), table)
    return words[0].ravel()[0], words[1].ravel()[0] | 1
