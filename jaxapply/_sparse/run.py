"""Runs a planned step. Elementwise equations wait, so that the last of them join the writes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._core.indexing import vary_like
from .._core.rounding import Seed
from .._jaxpr import Equation, Flat, Var, bind, dtype, shape
from .._native import fuse_with_extras
from . import ledger, rules
from .coefficients import evaluator
from .devices import Picked, typed, whole
from .lags import Lag
from .ledger import Book
from .loops import Loop
from .marks import book_of, settled
from .plan import Plan
from .values import Values


def run(
    plan: Plan, arguments: Sequence[Any], readers: Iterable[tuple[Var, Array]] = ()
) -> list[Any]:
    """The results of the step. `readers` were taken from its tall arguments beforehand."""
    top, lags = plan.graph.top, {x.arrays[0]: x for x in plan.lags[None]}
    values = _Run(plan, zip(top.inputs, arguments, strict=True))
    replaced: dict[Var, Any] = {}
    stepping: dict[Var, Lag] = {}
    for var, reader in readers:
        values.readers[plan.head[var]] += (reader,)
    for mark in plan.graph.marks.values():
        arrays, book = [*map(values.value, mark.arrays)], [*map(values.value, mark.book)]
        if lag := lags.get(mark.arrays[0]):
            values.fall_behind(lag, book_of(book))
            stepping |= {mark.book[0]: lag} if lag.step else {}
            continue
        new = jax.tree.leaves(settled(mark.layout, arrays, book_of(book)))
        values.known.update(zip(mark.arrays + mark.book, new, strict=True))
    values.execute(top)
    results, books = values.finish(top.outputs, top.inputs, [*stepping.values()])
    for stamps, new_book in zip(stepping, books, strict=True):
        replaced.update(zip(plan.graph.marks[stamps].book, jax.tree.leaves(new_book), strict=True))
    return [typed(replaced.get(x, y), x.aval) for x, y in zip(top.outputs, results, strict=True)]


class _Run(Values):
    def execute(self, scope: Flat) -> None:
        """Computes all the equations that cannot wait."""
        plan, summed = self.plan, set(self.plan.bags.values())
        for equation in (x for x in scope.equations if x not in summed):
            waits = any(x in plan.blanks or self.is_unbuilt(x) for x in equation.outvars)
            if loop := plan.graph.loops.get(equation):
                self._loop(loop)
            elif lookup := plan.bags.get(equation):
                self._bag(lookup, equation)
            elif equation in plan.reads and not plan.on_rows.isdisjoint(equation.invars):
                self.look_up(equation)
            elif not waits and not rules.is_light(equation):
                results = bind(equation, *map(self.value, equation.invars))
                self.known.update(zip(equation.outvars, results, strict=True))

    def look_up(self, equation: Equation) -> None:
        self.known[equation.outvars[0]] = typed(self.read(equation), equation.outvars[0].aval)

    def _bag(self, lookup: Equation, total: Equation) -> None:
        """A lookup and its `total` in one `fuse`. The total is then the table's reader."""

        def add_up(ids: Array) -> tuple[Array, Array]:
            inner = self.fork([(lookup.invars[1], ids)])
            inner.look_up(lookup)
            return ids, bind(total, inner.value(total.invars[0]))[0]

        _, result = fuse_with_extras(add_up, self.value(lookup.invars[1]))
        self.known[total.outvars[0]] = result
        self.readers[self.head(lookup.invars)] += (result,)

    def finish(
        self, outputs: Sequence[Var], inputs: Sequence[Var], lags: Sequence[Lag]
    ) -> tuple[list[Any], list[Book]]:
        """The `outputs`, written over the `inputs` that they replace, and the book of each lag."""
        plan, behind = self.plan, [self.behind[x.arrays[0]] for x in lags]
        olds = {i: x for lag in lags for i, x in zip(lag.positions, lag.arrays, strict=True)}
        ready = {
            i: self.known[x] for i, x in enumerate(outputs) if x in self.known and i not in olds
        }
        rest = {i: x for i, x in enumerate(outputs) if i not in olds and i not in ready}
        groups, dense = defaultdict(list), {}
        for i, x in rest.items():
            if self.is_unbuilt(x):
                olds[i] = plan.base(x)
                groups[frozenset(plan.writes[x]), plan.head[x]].append(i)
            else:
                dense[i] = x
        olds |= self._replaced(dense, inputs)

        def step(state: tuple[dict[int, Array], list[Array]]) -> Any:
            arrays, stamps = dict(state[0]), [*state[1]]
            inner = self.fork((olds[i], x) for i, x in arrays.items())
            for (lag, book), own in zip(behind, stamps, strict=True):
                inner.fall_behind(lag, book._replace(stamps=own))
            for k, (lag, book) in enumerate(behind):
                old = [*(arrays[i] for i in lag.positions), stamps[k]]
                *new, stamps[k] = inner.put([outputs[i] for i in lag.positions], old, book.age + 1)
                arrays.update(zip(lag.positions, new, strict=True))
            for group in groups.values():
                new = inner.put([outputs[i] for i in group], [arrays[i] for i in group])
                arrays.update(zip(group, new, strict=True))
            arrays |= {i: inner.value(x) for i, x in dense.items()}
            return ({i: arrays[i] for i in olds}, stamps), {
                i: arrays[i] for i in rest if i not in olds
            }

        start = {i: self.value(x) for i, x in olds.items()}, [book.stamps for _, book in behind]
        (results, stamps), others = fuse_with_extras(step, start)
        results, books = ready | results | others, []
        for (lag, book), own in zip(behind, stamps, strict=True):
            evaluate = evaluator(self.value, book.ledger[0].dtype)
            new, due = ledger.recorded(lag.layout, book, lag.step or {}, evaluate)
            own = _sweep(results, lag, book._replace(stamps=own), due, self._seed(lag, outputs))
            books.append(new._replace(stamps=own))
        return [results[i] for i in range(len(outputs))], books

    def _replaced(self, outputs: dict[int, Var], inputs: Sequence[Var]) -> dict[int, Var]:
        """For each dense output, the first input like it that it is about to be computed from."""
        free, found = {x: i for i, x in enumerate(inputs) if x not in self.plan.on_rows}, {}
        for i, var in outputs.items():
            behind = self.missing(var, lambda x: self.maker[x].invars if shape(x) else ())
            read = (y for x in behind if shape(x) for y in self.maker[x].invars)
            if alike := [x for x in read if x in free and x.aval == var.aval]:
                found[i] = min(alike, key=free.__getitem__)
                del free[found[i]]
        return found

    def _bits(self, lag: Lag, outputs: Sequence[Var]) -> Var | None:
        """The random bits by which the step rounds one of these arrays, if it does."""
        calls = filter(None, (self.plan.rounding(outputs[i]) for i in lag.positions))
        return next((bits for call in calls for bits in call.invars[1:]), None)

    def _seed(self, lag: Lag, outputs: Sequence[Var]) -> Seed | None:
        """Two words of those, so that the rows that catch up are rounded at random too."""
        if (bits := self._bits(lag, outputs)) is None:
            return None
        picked = Picked(self.head(lag.arrays).aval, jnp.arange(2, dtype=jnp.int32))
        words = whole(picked.collect(picked.zeroed(self.rows(bits, picked))), picked.table)
        return words[0].ravel()[0], words[1].ravel()[0] | 1

    def _loop(self, loop: Loop) -> None:
        """Runs a loop. Of a gradient that it adds up, only the rows of each round are kept."""
        plan, inputs = self.plan, loop.body.inputs[len(loop.constants) + len(loop.carries) :]
        sums = [i for i, x in enumerate(loop.results) if self.is_unbuilt(x)]
        own = [i for i in range(len(loop.results)) if i not in sums]
        carries, ends = [loop.carries[i] for i in own], [loop.ends[i] for i in own]
        lags = [x._replace(positions=[*map(own.index, x.positions)]) for x in plan.lags[loop]]
        for var in loop.constants:
            if var not in plan.on_rows and var not in plan.blanks:
                self.value(var)

        def step(carry: Any, parts: Any) -> Any:
            inner = self.fork(zip([*carries, *inputs], [*carry[0], *parts], strict=True))
            inner.readers.clear()
            for lag, (book, _) in zip(lags, carry[1], strict=True):
                inner.fall_behind(lag, book)
            inner.execute(loop.body)
            added = [inner._added(loop.carries[i], loop.ends[i]) for i in sums]
            new, books = inner.finish([*ends, *loop.body.outputs[len(loop.ends) :]], carries, lags)
            values = [typed(x, like.aval) for x, like in zip(new, carries, strict=False)]
            extras = [(book, inner._seed(lag, ends)) for lag, book in zip(lags, books, strict=True)]
            return (values, extras), (new[len(own) :], added)

        def begin(lag: Lag) -> Any:
            arrays, zero = [starts[i] for i in lag.positions], jnp.zeros((), jnp.uint32)
            book = ledger.new_book(lag.layout, arrays, loop.length)
            seed = None if self._bits(lag, ends) is None else (zero, zero)
            return jax.tree.map(lambda x: vary_like(x, *arrays), (book, seed))

        starts = [typed(self.value(loop.starts[i]), loop.carries[i].aval) for i in own]
        start, others = (starts, [*map(begin, lags)]), [*map(self.value, loop.others)]
        (results, extras), stacks = loop.run(step, start, others)
        for lag, (book, seed) in zip(lags, extras, strict=True):
            _sweep(results, lag, book, book.age > 0, seed)
        stacked, added = stacks or ([], [])
        variables = [x for x in loop.equation.outvars if not self.is_unbuilt(x)]
        self.known.update(zip(variables, results + stacked, strict=True))
        for i, parts in zip(sums, added, strict=True):
            self.known.update(zip(plan.writes[loop.results[i]][-1].operands, parts, strict=True))
        small = [self.known[x] for x in variables if rules.is_numeric(x) and x not in plan.table]
        for head in {plan.head[x] for x in loop.constants if x in plan.on_rows}:
            self.readers[head] += tuple(small[:1])  # Any one result comes after the whole loop.

    def _added(self, total: Var, new: Var) -> tuple[Array, Array]:
        """The ids and the rows that one round of a loop adds to a `total`."""
        picked = self.pick([new]).undealt()
        zeros = jnp.zeros((len(picked.ids), *shape(total)[1:]), dtype(total))
        self.known[total, picked] = picked.fit(zeros, total.aval)
        return picked.ids, picked.zeroed(self.rows(new, picked))


def _sweep(results: Any, lag: Lag, book: Book, due: Array, seed: Seed | None) -> Array:
    """If `due`, brings the arrays of `lag` among the `results` up to date. Returns the stamps."""
    arrays, stamps = ledger.swept(lag.layout, [results[i] for i in lag.positions], book, due, seed)
    for i, x in zip(lag.positions, arrays, strict=True):
        results[i] = x
    return stamps
