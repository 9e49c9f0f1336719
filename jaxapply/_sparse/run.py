"""Runs a planned step. Elementwise equations wait, so that the last of them join the writes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from .._core.indexing import vary_like
from .._core.rounding import Seed
from .._jaxpr import Equation, Flat, Var, bind
from .._native import fuse_with_extras
from . import ledger, rules
from .devices import typed
from .lags import Lag
from .layout import Layout
from .ledger import Book
from .loops import Loop
from .plan import Plan
from .results import finish, random_bits, seed, sweep
from .values import Values


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Behind:
    """What an argument that is only looked up needs to catch up: it is a `member` of `arrays`."""

    layout: Layout = field(metadata={"static": True})
    member: int = field(metadata={"static": True})
    arrays: list[Array]
    book: Book


def run(
    plan: Plan,
    arguments: Sequence[Any],
    books: Sequence[Book] = (),
    behind: Mapping[int, Behind] = {},
    readers: Iterable[tuple[Var, Array]] = (),
) -> tuple[list[Any], list[Book], list[Seed | None]]:
    """The results of the step, and the new book and the seed of each of its lags.

    `readers` were taken from its tall arguments beforehand.
    """
    top, lags = plan.graph.top, plan.lags[None]
    values = Values(plan, zip(top.inputs, arguments, strict=True))
    for var, reader in readers:
        values.readers[plan.head[var]] += (reader,)
    for lag, book in zip(lags, books, strict=True):
        values.fall_behind(lag, book)
    for position, own in behind.items():
        variables = [core.Var(jax.typeof(x)) for x in own.arrays]
        values.known.update(zip(variables, own.arrays, strict=True))
        variables[own.member] = top.inputs[position]
        values.fall_behind(Lag(own.layout, variables, [], None), own.book)
    _execute(values, top)
    results, books = finish(values, top.outputs, top.inputs, lags)
    seeds = [seed(values, lag, top.outputs) for lag in lags]
    return [typed(y, x.aval) for x, y in zip(top.outputs, results, strict=True)], books, seeds


def _execute(values: Values, scope: Flat) -> None:
    """Computes all the equations that cannot wait."""
    plan, summed = values.plan, set(values.plan.bags.values())
    for equation in (x for x in scope.equations if x not in summed):
        waits = any(x in plan.blanks or values.is_unbuilt(x) for x in equation.outvars)
        if loop := plan.graph.loops.get(equation):
            _loop(values, loop)
        elif lookup := plan.bags.get(equation):
            _bag(values, lookup, equation)
        elif equation in plan.reads and not plan.on_rows.isdisjoint(equation.invars):
            _look_up(values, equation)
        elif not waits and not rules.is_light(equation):
            results = bind(equation, *map(values.value, equation.invars))
            values.known.update(zip(equation.outvars, results, strict=True))


def _look_up(values: Values, equation: Equation) -> None:
    values.known[equation.outvars[0]] = typed(values.read(equation), equation.outvars[0].aval)


def _bag(values: Values, lookup: Equation, total: Equation) -> None:
    """A lookup and its `total` in one `fuse`. The total is then the table's reader."""

    def add_up(ids: Array) -> tuple[Array, Array]:
        inner = values.fork([(lookup.invars[1], ids)])
        _look_up(inner, lookup)
        return ids, bind(total, inner.value(total.invars[0]))[0]

    _, result = fuse_with_extras(add_up, values.value(lookup.invars[1]))
    values.known[total.outvars[0]] = result
    values.readers[values.head(lookup.invars)] += (result,)


def _loop(values: Values, loop: Loop) -> None:
    """Runs a loop. Of a gradient that it adds up, only the rows of each round are kept."""
    plan = values.plan
    for var in loop.constants:  # Once, and not in each round.
        if var not in plan.on_rows and var not in plan.blanks:
            values.value(var)
    sums = [i for i, x in enumerate(loop.results) if values.is_unbuilt(x)]
    results, added = _rounds(values, loop, sums)
    variables = [x for x in loop.equation.outvars if not values.is_unbuilt(x)]
    values.known.update(zip(variables, results, strict=True))
    for i, parts in zip(sums, added, strict=True):
        values.known.update(zip(plan.writes[loop.results[i]][-1].operands, parts, strict=True))
    small = [values.known[x] for x in variables if rules.is_numeric(x) and x not in plan.table]
    for head in {plan.head[x] for x in loop.constants if x in plan.on_rows}:
        values.readers[head] += tuple(small[:1])  # Any one result comes after the whole loop.


def _rounds(values: Values, loop: Loop, sums: list[int]) -> tuple[list[Any], list[Any]]:
    """The results of a loop apart from its `sums`, and what its rounds add to each of those."""
    own = [i for i in range(len(loop.results)) if i not in sums]
    carries, ends = [loop.carries[i] for i in own], [loop.ends[i] for i in own]
    lags = [x._replace(positions=[*map(own.index, x.positions)]) for x in values.plan.lags[loop]]
    starts = [typed(values.value(loop.starts[i]), loop.carries[i].aval) for i in own]

    def begin(lag: Lag) -> Any:
        arrays, zero = [starts[i] for i in lag.positions], jnp.zeros((), jnp.uint32)
        book = ledger.new_book(lag.layout, arrays, loop.length)
        no_seed = None if random_bits(values, lag, ends) is None else (zero, zero)
        return jax.tree.map(lambda x: vary_like(x, *arrays), (book, no_seed))

    def step(carry: Any, parts: Any) -> Any:
        inner = values.fork(zip([*carries, *loop.slices], [*carry[0], *parts], strict=True))
        inner.readers.clear()
        for lag, (book, _) in zip(lags, carry[1], strict=True):
            inner.fall_behind(lag, book)
        _execute(inner, loop.body)
        added = [inner.added(loop.carries[i], loop.ends[i]) for i in sums]
        new, books = finish(inner, [*ends, *loop.body.outputs[len(loop.ends) :]], carries, lags)
        carried = [typed(x, like.aval) for x, like in zip(new, carries, strict=False)]
        extras = [(book, seed(inner, lag, ends)) for lag, book in zip(lags, books, strict=True)]
        return (carried, extras), (new[len(own) :], added)

    start, others = (starts, [*map(begin, lags)]), [*map(values.value, loop.others)]
    (results, extras), stacks = loop.run(step, start, others)
    for lag, (book, last_seed) in zip(lags, extras, strict=True):
        sweep(results, lag, book, book.age > 0, last_seed)
    stacked, added = stacks or ([], [])
    return results + stacked, added
