"""Computes the values of a plan on demand. One that is on rows is only ever computed at some."""

import copy
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.repeats import distinct
from .._core.rows import take_or_zero
from .._jaxpr import Equation, Var, bind, dtype, reachable, shape
from .._native import fuse
from . import idle, ledger, rules
from .access import Access
from .devices import Picked, is_explicit, whole
from .lags import Lag
from .ledger import Book
from .plan import Plan


class Values:
    """What one trace has computed of a plan.

    Attributes:
        known: The whole value of a variable.
        at_rows: The rows of a variable at a `Picked`.
        caught_up: At a `Picked`, the up-to-date rows of a lag's arrays, by the first of those.
        picks: The `Picked` of a set of accesses to a table.
        shared: At the `Picked` of a lookup, the places of a gradient that shares its rows.
        behind: For an array that catches up when it is read, its lag and its book.
        readers: What has been read from each family, and must be before its rows are overwritten.
    """

    def __init__(self, plan: Plan, values: Iterable[tuple[Var, Any]]) -> None:
        self.plan, self.maker = plan, plan.graph.maker
        self.known: ChainMap[Var, Any] = ChainMap(plan.graph.constants | dict(values))
        self.at_rows: ChainMap[tuple[Var, Picked], Array] = ChainMap()
        self.caught_up: ChainMap[tuple[Var, Picked], list[Array]] = ChainMap()
        self.picks: ChainMap[tuple[frozenset[Access], Any], Picked] = ChainMap()
        self.shared: ChainMap[tuple[Access, Picked], Array] = ChainMap()
        self.behind: dict[Var, tuple[Lag, Book]] = {}
        self.readers: dict[Var, tuple[Array, ...]] = defaultdict(tuple)

    def fork(self, values: Iterable[tuple[Var, Any]]) -> Self:
        """The same for an inner trace, whose values must not outlive that."""
        inner = copy.copy(self)
        inner.known = self.known.new_child(dict(values))
        inner.at_rows, inner.caught_up = self.at_rows.new_child(), self.caught_up.new_child()
        inner.picks, inner.shared = self.picks.new_child(), self.shared.new_child()
        inner.behind, inner.readers = self.behind.copy(), self.readers.copy()
        return inner

    def is_unbuilt(self, var: Var) -> bool:
        return var in self.plan.on_rows and var in self.plan.derived

    def missing(self, var: Var, operands: Callable[[Var], Any], at: Any = None) -> list[Var]:
        """What is not yet known of `var` and the `operands` behind it, earliest first."""

        def new(variables: Iterable[Var]) -> list[Var]:
            if at is None:
                return [x for x in variables if x not in self.known]
            return [x for x in variables if (x, at) not in self.at_rows]

        found = reachable(new([var]), lambda x: new(operands(x)))
        return sorted(found, key=lambda x: self.plan.position.get(x, -1))

    def value(self, var: Var) -> Any:
        """The whole of `var`."""
        for x in self.missing(var, lambda x: () if self.is_unbuilt(x) else self.maker[x].invars):
            if self.is_unbuilt(x):
                self.known[x] = self._stored(x)
            else:
                self.known[x] = bind(self.maker[x], *map(self.known.get, self.maker[x].invars))[0]
        return self.known[var]

    def _stored(self, var: Var) -> Array:
        base = self.plan.base(var)
        return fuse(lambda x: self.fork([(base, x)]).put([var], [x])[0], self.value(base))

    def rows(self, var: Var, picked: Picked) -> Array:
        """The `picked` rows of a tall value. They must include all that it has written."""
        for x in self.missing(var, self._row_operands, picked):
            self.at_rows[x, picked] = self._rows(x, picked)
        return self.at_rows[var, picked]

    def _how(self, var: Var) -> Any:
        return self.maker[var] if var in self.plan.blanks else self.plan.derived.get(var)

    def _row_operands(self, var: Var) -> list[Var]:
        if isinstance(how := self._how(var), Access):
            return [] if how.source is None else [how.source]
        return [] if how is None else [how.invars[i] for i in rules.by_rows(how) or ()]

    def _rows(self, var: Var, picked: Picked) -> Array:
        how = self._how(var)
        if isinstance(how, Access):
            old = how.source and self.at_rows[how.source, picked]
            places = self.shared.get((how, picked), picked.places.get(how))
            return how.write(old, places, [*map(self.value, how.operands)], picked)
        # A half-precision row would lose its missed steps if it were rounded before it is widened.
        source = how.invars[0] if how and how.primitive.name == "convert_element_type" else var
        if source in self.behind:
            return self._caught_up(source, picked).astype(dtype(var))
        if how is None:
            return picked.take(self.value(var))
        tall, operands = rules.by_rows(how) or (), [*how.invars]
        operands = [
            self.at_rows[x, picked] if i in tall else self.value(x) for i, x in enumerate(operands)
        ]
        return rules.on_rows(how, operands, picked)

    def fall_behind(self, lag: Lag, book: Book) -> None:
        self.behind |= dict.fromkeys(lag.arrays, (lag, book))

    def book(self, lag: Lag) -> Book:
        return self.behind[lag.arrays[0]][1]

    def _caught_up(self, var: Var, picked: Picked) -> Array:
        lag, book = self.behind[var]
        if (key := (lag.arrays[0], picked)) not in self.caught_up:
            arrays = [*map(self.value, lag.arrays)]
            self.caught_up[key] = ledger.caught_up(lag.layout, arrays, book, picked)
        return self.caught_up[key][lag.arrays.index(var)]

    def head(self, variables: Iterable[Var]) -> Var:
        return next(self.plan.head[x] for x in variables if x in self.plan.head)

    def pick(self, variables: Sequence[Var], *others: Access) -> Picked:
        """The distinct rows that were written on the way to `variables`, or that `others` name."""
        accesses, table = (*self.plan.written(variables), *others), self.head(variables).aval
        # A gradient takes the rows of its lookup, if those have just caught up.
        lookups = [x for x in self.plan.reads.values() if x and x.source in self.behind]
        owners = {x: next((y for y in lookups if y.covers(x)), x) for x in accesses}

        def ids(x: Access) -> Array:
            return x.ids([*map(self.value, x.operands)], table)

        if (key := (frozenset(owners.values()), table)) not in self.picks:
            self.picks[key] = _picked(table, {x: ids(x) for x in owners.values()})
        picked = self.picks[key]
        for x, owner in owners.items():
            if x is not owner:
                self.shared[x, picked] = jnp.where(ids(x) < 0, -1, picked.places[owner])
        return picked

    def read(self, equation: Equation) -> Array:
        """The result of a lookup, or of a reduction over all the rows."""
        var, lookup = equation.invars[0], self.plan.reads[equation]
        if lookup is None:
            picked = self.pick(equation.invars)
            operands = [self.rows(x, picked) for x in equation.invars]
            result = rules.reduced(equation, operands, picked, idle.number(self.plan.formulas[var]))
            self.readers[self.head(equation.invars)] += (result,)
            return result
        operands, head = [*map(self.value, lookup.operands)], self.head([var])
        ids = lookup.ids(operands, head.aval)
        once = self.plan.writes[var] or var in self.behind  # A repeated row catches up once.
        picked = self.pick([var], lookup) if once else Picked(head.aval, ids.ravel())
        rows = self._visited(var, picked)
        self.readers[head] += (rows,)
        if var in self.behind and not is_explicit(head):
            self.at_rows[var, picked] = rows
        if picked.places:
            rows = take_or_zero(rows, picked.places[lookup].ravel())
        return lookup.read(rows, ids, operands)

    def _visited(self, var: Var, picked: Picked) -> Array:
        """The `picked` rows, and zeros for padding, from one visit to each."""
        if var not in self.plan.derived and var not in self.behind:
            return picked.collect(picked.take(self.value(var)))
        behind = reachable([var], self._row_operands)
        sources = (x for x in behind if self._how(x) is None and shape(x) == shape(var))
        source: Var = next(sources, None)

        def visit(table: Any) -> Array:
            rows = self.fork([(source, table)]).rows(var, picked)
            return picked.collect(picked.zeroed(rows, table))

        return fuse(visit, source and self.value(source))

    def added(self, total: Var, new: Var) -> tuple[Array, Array]:
        """The ids and the rows that one round of a loop adds to a `total`."""
        picked = self.pick([new]).undealt()
        zeros = jnp.zeros((len(picked.ids), *shape(total)[1:]), dtype(total))
        self.at_rows[total, picked] = picked.fit(zeros, total.aval)
        return picked.ids, picked.zeroed(self.rows(new, picked))

    def put(self, variables: Sequence[Var], arrays: list[Array], *more: Array) -> list[Array]:
        """`arrays`, with the written rows of `variables`, and then with `more` in each such row."""
        if not more and not self.plan.written(variables):
            return arrays
        picked = self.pick(variables)
        rows = [self.rows(x, picked) for x in variables]
        rows += [jnp.broadcast_to(x, picked.ids.shape) for x in more]
        return picked.put(arrays, rows, [*self.readers[self.head(variables)]])


def _picked(table: Any, ids: dict[Access, Array]) -> Picked:
    if len(ids) == 1 and all(x.unique for x in ids):
        return Picked(table, next(iter(ids.values())).ravel(), dict.fromkeys(ids))
    if not ids:
        return Picked(table, jnp.full(1, -1, jnp.int32))
    flat = whole(jnp.concatenate([x.ravel() for x in ids.values()]), table)
    room = min(len(flat), table.shape[0] + 1)
    rows, places = (whole(x, table) for x in distinct(flat, room))
    pieces = jnp.split(places, np.cumsum([x.size for x in ids.values()])[:-1])
    pairs = zip(ids.items(), pieces, strict=True)
    return Picked(table, rows, {key: piece.reshape(x.shape) for (key, x), piece in pairs})
