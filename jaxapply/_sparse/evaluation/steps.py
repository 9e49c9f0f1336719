"""Runs a planned step. Light equations wait, so that the last of them join the writes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..._core.indexing import vary_like
from ..._core.rounding import Seed
from ..._jaxpr import Equation, Var, bind, evaluate, new_var, opened, shape
from ..._native import fuse_with_extras
from ..graph import Block, OpenedLoop
from ..groups import DeferredGroup
from ..ledger.basis import RecurrenceBasis
from ..ledger.entries import Ledger, new_ledger
from ..ledger.sharing import Ledgers, numbered
from ..planning import RowPlan
from ..rules import rule_of
from ..rules.accesses import Accumulated
from ..rules.rule import is_numeric
from ..schedule import GroupPlaces
from ..sharding import typed_like
from ..stacks import as_rows, reshaped
from .reductions import reduced
from .relocation import added_in_a_round, relocate
from .results import finish, random_bits, seed_of, settled
from .together import select_together
from .values import Values


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Behind:
    """What an argument that is only looked up needs to catch up: it is a `member` of `arrays`."""

    basis: RecurrenceBasis = field(metadata={"static": True})
    member: int = field(metadata={"static": True})
    arrays: tuple[Array, ...]
    ledger: Ledger


class StepResults(NamedTuple):
    """A step's results, and for each group that stays behind, its ledger and its rounding seed."""

    results: list[Any]
    ledgers: Ledgers
    seeds: list[Seed | None]


def run(
    plan: RowPlan,
    arguments: Sequence[Any],
    ledgers: Ledgers | None = None,
    behind: Mapping[int, Behind] | None = None,
    readers: Iterable[tuple[int, Array]] = (),
    devices: tuple[str, ...] = (),
) -> StepResults:
    """Runs a step on rows.

    Args:
        plan: The step.
        arguments: Its arguments. A stack may be merged or not, and so may one among the results.
        ledgers: For each of its groups, how far behind those arguments are.
        behind: The same for each position that it only looks up.
        readers: Arrays that were read beforehand from the argument at some position.
        devices: The axes of a `shard_map` along which ledgers must keep the same age.
    """
    top, groups, ledgers = plan.analysis.graph.top, plan.groups[None], ledgers or Ledgers()
    values = Values(plan, zip(top.inputs, arguments, strict=True), devices)
    for position, reader in readers:
        values.readers[plan.analysis.family[top.inputs[position]]] += (reader,)
    for group, ledger in zip(groups, ledgers.each(), strict=True):
        values.fall_behind(group.basis, group.arrays, ledger)
    for position, own in (behind or {}).items():
        variables = [new_var(jax.typeof(x)) for x in own.arrays]
        values.known.update(zip(variables, own.arrays, strict=True))
        variables[own.member] = top.inputs[position]
        values.fall_behind(own.basis, variables, own.ledger)
    _execute(values, top)
    results, new_ledgers = finish(values, top.inputs, top.outputs, groups, ledgers)
    results = [typed_like(x, var) for x, var in zip(results, top.outputs, strict=True)]
    return StepResults(results, new_ledgers, [seed_of(values, x, top.outputs) for x in groups])


def _execute(values: Values, block: Block) -> None:
    """Computes all the equations of a block that cannot wait."""
    plan, analysis = values.plan, values.analysis
    in_bags = set(plan.bags.values())
    if plan.platform != "cpu":
        select_together(values, block)
    for equation in block.equations:
        results, reads_rows = equation.outvars, any(map(plan.is_on_rows, equation.invars))
        if loop := values.graph.loops.get(equation):
            _run_loop(values, loop)
        elif reads_rows and equation in analysis.relocations:
            relocate(values, analysis.relocations[equation])
        elif equation in plan.bags:
            _add_up_bag(values, plan.bags[equation], equation)
        elif equation in in_bags:
            continue
        elif reads_rows and equation in analysis.lookups:
            _look_up(values, equation)
        elif reads_rows and equation in analysis.reductions:
            values.known[results[0]] = typed_like(reduced(values, equation), results[0])
        elif any(
            x in analysis.independent or plan.is_unbuilt(x) or x in values.known for x in results
        ):
            continue
        elif not rule_of(equation).is_light:
            operands = [values.whole(x) for x in equation.invars]
            values.known.update(zip(results, bind(equation, *operands), strict=True))


def _look_up(values: Values, lookup: Equation) -> None:
    (result,) = lookup.outvars
    values.known[result] = typed_like(values.look_up(values.analysis.lookups[lookup]), result)


def _add_up_bag(values: Values, lookup: Equation, total: Equation) -> None:
    """A lookup and its `total` in one `fuse`. The total is then the table's reader."""

    def add_up(ids: Array) -> tuple[Array, Array]:
        inner = values.fork([(lookup.invars[1], ids)])
        _look_up(inner, lookup)
        return ids, bind(total, inner.whole(total.invars[0]))[0]

    _, result = fuse_with_extras(add_up, values.whole(lookup.invars[1]))
    values.known[total.outvars[0]] = result
    values.readers[values.family_of(lookup.invars)] += (result,)


class _RoundState(NamedTuple):
    """What a loop on rows carries: its own values, and each group's ledger and last seed."""

    own: list[Any]
    ledgers: Ledgers
    seeds: list[Seed | None]


def _run_loop(values: Values, loop: OpenedLoop) -> None:
    """Runs a loop. Of a gradient that it adds up, only the rows of each round are kept."""
    plan, analysis, parts = values.plan, values.analysis, loop.parts
    for var in parts.constants:  # Once, and not in each round.
        if not plan.is_on_rows(var) and var not in analysis.independent:
            values.whole(var)
    totals = [x for x in loop.carried if plan.is_unbuilt(x.result)]
    carried = [x for x in loop.carried if x not in totals]
    olds, news = [x.old for x in carried], [x.new for x in carried]
    groups = [replace(x, positions=[olds.index(y) for y in x.arrays]) for x in plan.groups[loop]]

    def one_round(state: _RoundState, slices: list[Any]) -> tuple[_RoundState, Any]:
        inner = values.fork(zip([*olds, *loop.slices], [*state.own, *slices], strict=True))
        inner.readers.clear()
        for group, ledger in zip(groups, state.ledgers.each(), strict=True):
            inner.fall_behind(group.basis, group.arrays, ledger)
        _execute(inner, loop.body)
        added = [added_in_a_round(inner, x) for x in totals]
        outputs = [*news, *loop.stacked_outputs]
        results, ledgers = finish(inner, olds, outputs, groups, state.ledgers)
        own = [
            reshaped(x, getattr(old, "shape", ()))
            for x, old in zip(results, state.own, strict=False)
        ]
        own = [typed_like(x, old) for x, old in zip(own, olds, strict=True)]
        seeds = [seed_of(inner, group, news) for group in groups]
        return _RoundState(own, ledgers, seeds), (results[len(olds) :], added)

    def goes_on(state: _RoundState) -> Array:
        pairs = zip([*test_constants, *state.own], opened(parts.test)[0].invars, strict=True)
        return evaluate(parts.test, *(reshaped(x, shape(var)) for x, var in pairs))[0]

    test_constants = [values.whole(x) for x in parts.test_constants]
    starts = [typed_like(values.as_given(x.start), x.old) for x in carried]
    end, stacks = parts.run(
        one_round,
        _first_state(values, starts, groups, news, parts.rounds),
        [values.whole(x) for x in parts.stacked],
        goes_on=goes_on,
    )
    stacked, added = stacks or ([], [])
    results = settled(end.own, groups, end.ledgers, end.seeds, plan.platform)

    variables = [*(x.result for x in carried), *loop.equation.outvars[len(loop.carried) :]]
    values.give(zip(variables, [*results, *stacked], strict=True))
    for total, (ids, rows, idle_rows) in zip(totals, added, strict=True):
        write = analysis.derived[total.result]
        assert isinstance(write, Accumulated)
        values.known.update(
            zip(write.operands, (ids, rows, idle_rows.sum(0, dtype=idle_rows.dtype)), strict=True)
        )
    # Any one small result comes after the whole loop, and so after all that it has looked up.
    small = [values.known[x] for x in variables if is_numeric(x) and x not in analysis.family]
    for family in {analysis.family[x] for x in parts.constants if plan.is_on_rows(x)}:
        values.readers[family] += tuple(small[:1])


def _first_state(
    values: Values,
    starts: list[Any],
    groups: Sequence[DeferredGroup],
    news: Sequence[Var],
    rounds: int | None,
) -> _RoundState:
    """What a loop starts from, with every row up to date."""
    all_arrays = [[starts[i] for i in group.positions] for group in groups]
    seeds: list[Seed | None] = []
    for group, arrays in zip(groups, all_arrays, strict=True):
        zero = vary_like(jnp.zeros((), jnp.uint32), *arrays)
        seeds.append(None if random_bits(values, group, news) is None else (zero, zero))
    return _RoundState(starts, first_ledgers(groups, all_arrays, rounds), seeds)


def first_ledgers(
    groups: Sequence[DeferredGroup | GroupPlaces],
    all_arrays: Sequence[Sequence[Array]],
    steps: int | None,
) -> Ledgers:
    """New ledgers. Under `shard_map`, each may differ between devices wherever its arrays do."""

    def new(basis: RecurrenceBasis, arrays: Sequence[Array]) -> Ledger:
        rows = [as_rows(x, basis.classes.height) for x in arrays]
        return jax.tree.map(lambda x: vary_like(x, *arrays), new_ledger(basis, rows, steps))

    ledgers = [new(group.basis, x) for group, x in zip(groups, all_arrays, strict=True)]
    return Ledgers.of(ledgers, numbered(x.step_key for x in groups))
