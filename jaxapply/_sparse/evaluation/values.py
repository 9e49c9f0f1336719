"""Computes the values of a plan on demand. Of a value on rows, only some rows are ever computed."""

import copy
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from ..._core.rows import take_or_zero
from ..._jaxpr import Equation, Var, bind, dtype, reachable, shape
from ..._native import fuse
from ..analysis import Family
from ..ledger.basis import RecurrenceBasis
from ..ledger.catching_up import caught_up
from ..ledger.entries import Ledger
from ..planning import RowPlan
from ..rules import Access, rule_of
from ..rules.accesses import with_sums
from ..selection import RowSelection
from ..sharding import is_explicit, on_every_device, spec_of
from ..stacks import reshaped
from .wanted import WantedRows

_MOST_SEPARATE_SUMS = 4


@dataclass(frozen=True)
class _Owed:
    """The arrays with which one is behind, and the ledger that says by how much."""

    basis: RecurrenceBasis
    arrays: Sequence[Var]
    ledger: Ledger


class Values:
    """What one trace has computed of a plan.

    Attributes:
        devices: The axes of a `shard_map` along which ledgers must keep the same age.
        known: The whole value of a variable.
        readers: What has been read from each family, and must be before its rows are overwritten.
    """

    def __init__(
        self, plan: RowPlan, given: Iterable[tuple[Var, Any]], devices: tuple[str, ...] = ()
    ) -> None:
        self.devices = devices
        self.plan, self.analysis, self.graph = plan, plan.analysis, plan.analysis.graph
        self.known: ChainMap[Var, Any] = ChainMap(dict(self.graph.constants))
        self._given: ChainMap[Var, Any] = ChainMap()
        self.give(given)
        self.readers: dict[Family, tuple[Array, ...]] = defaultdict(tuple)
        self._owed: dict[Var, _Owed] = {}
        self._selections: ChainMap[tuple[frozenset[Access], Family], RowSelection] = ChainMap()
        self._rows: ChainMap[tuple[Var, RowSelection], Array] = ChainMap()
        # The up-to-date rows of a group's arrays, by the first of those.
        self._caught_up: ChainMap[tuple[Var, RowSelection], list[Array]] = ChainMap()
        # In the selection of a lookup, the places of a gradient that shares its rows.
        self._shared_places: ChainMap[tuple[Access, RowSelection], Array] = ChainMap()

    def fork(self, given: Iterable[tuple[Var, Any]]) -> Self:
        """A copy with more values, for an inner trace, whose own values must not outlive it."""
        inner = copy.copy(self)
        inner.known, inner._given = self.known.new_child(), self._given.new_child()
        inner.give(given)
        inner.readers, inner._owed = self.readers.copy(), self._owed.copy()
        inner._selections, inner._rows = self._selections.new_child(), self._rows.new_child()
        inner._caught_up = self._caught_up.new_child()
        inner._shared_places = self._shared_places.new_child()
        return inner

    def give(self, given: Iterable[tuple[Var, Any]]) -> None:
        """Notes the whole values of some variables. A stack may be merged or not."""
        for var, x in given:
            self._given[var], self.known[var] = x, reshaped(x, shape(var))

    def fall_behind(self, basis: RecurrenceBasis, arrays: Sequence[Var], ledger: Ledger) -> None:
        """From now on, the rows of these arrays catch up by this ledger when they are read."""
        self._owed |= dict.fromkeys(arrays, _Owed(basis, arrays, ledger))

    def ledger_of(self, array: Var) -> Ledger:
        return self._owed[array].ledger

    def family_of(self, variables: Iterable[Var]) -> Family:
        """The family of the first of these that has one."""
        return next(self.analysis.family[x] for x in variables if x in self.analysis.family)

    def missing(
        self, var: Var, operands: Callable[[Var], Iterable[Var]], at: RowSelection | None = None
    ) -> list[Var]:
        """What is still to compute for `var`, by way of its `operands`, earliest first.

        That is the whole values that are unknown, or else those whose rows `at` a selection are.
        """

        def unknown(variables: Iterable[Var]) -> list[Var]:
            if at is None:
                return [x for x in variables if x not in self.known]
            return [x for x in variables if (x, at) not in self._rows]

        found = reachable(unknown([var]), lambda x: unknown(operands(x)))
        return sorted(found, key=lambda x: self.analysis.order.get(x, -1))

    def whole(self, var: Var) -> Any:
        """All of a value. One that is on rows is stored over its base."""

        def operands(x: Var) -> Sequence[Var]:
            return () if self.plan.is_unbuilt(x) else self.graph.maker[x].invars

        for x in self.missing(var, operands):
            if self.plan.is_unbuilt(x):
                self.give([(x, self._stored(x))])
            elif x not in self.known:  # An equation may have several results.
                maker = self.graph.maker[x]
                results = bind(maker, *(self.known[y] for y in maker.invars))
                self.known.update(zip(maker.outvars, results, strict=True))
        return self.known[var]

    def as_given(self, var: Var) -> Any:
        """All of a value, and a stack in the shape in which it was given."""
        whole = self.whole(var)
        return self._given.get(var, whole)

    def _stored(self, var: Var) -> Array:
        base = self.plan.bases[var]

        def write(table: Array) -> Array:
            inner = self.fork([(base, table)])
            return reshaped(inner.put([var], [inner.whole(base)])[0], table.shape)

        return fuse(write, self.as_given(base))

    def rows(self, var: Var, at: RowSelection) -> Array:
        """The selected rows of a tall value. They must include all that it has written."""

        def operands(x: Var) -> list[Var]:
            return [] if self._is_a_long_sum(x) else self.row_operands(x)

        for x in self.missing(var, operands, at):
            self._rows[x, at] = self._computed_rows(x, at)
        return self._rows[var, at]

    def _is_a_long_sum(self, var: Var) -> bool:
        """Whether it adds up so many writes that all their rows had better be added in one go."""
        return len(self.analysis.summands.get(var, ())) > _MOST_SEPARATE_SUMS

    def added_by(self, writes: Sequence[Access]) -> Array:
        """The rows that some `summands` add, one after another."""
        table = self.family_of(x.table for x in writes).head.aval

        def rows(write: Access) -> Array:
            values, row = self.whole(write.operands[1]), shape(write.table)[1:]
            return on_every_device(values, table).reshape(write.count, *row)

        return jnp.concatenate([rows(x) for x in writes])

    def derivation(self, var: Var) -> Access | Equation | None:
        """What makes each row of a value, or None if it is a source or a constant."""
        if var in self.analysis.independent:
            return self.graph.maker.get(var)
        return self.analysis.derived.get(var)

    def row_operands(self, var: Var) -> list[Var]:
        """The values from whose rows those of `var` are made."""
        how = self.derivation(var)
        if isinstance(how, Access):
            return [] if how.source is None else [how.source]
        return [] if how is None else [how.invars[i] for i in rule_of(how).by_rows(how) or ()]

    def by_rows(self, equation: Equation, rows: Callable[[Var], Array], at: RowSelection) -> Array:
        """The selected rows of an equation's result, given the `rows` of its operands."""
        rule, result = rule_of(equation), equation.outvars[0]
        positions = rule.by_rows(equation) or ()
        operands = [
            rows(x) if i in positions else self.whole(x) for i, x in enumerate(equation.invars)
        ]
        if rule.is_copy:
            return at.laid_out(at.on_explicit_axes(operands[0]), result.aval)
        new = rule.on_rows(equation, [at.on_explicit_axes(x) for x in operands], at)
        return at.laid_out(new, result.aval)

    def _computed_rows(self, var: Var, at: RowSelection) -> Array:
        how = self.derivation(var)
        if self._is_a_long_sum(var):
            writes = self.analysis.summands[var]
            places = jnp.concatenate([self._places(x, at).ravel() for x in writes])
            zeros = jnp.zeros((len(at.ids), *shape(var)[1:]), dtype(var))
            zeros = at.laid_out(zeros, var.aval)
            return with_sums(zeros, self.added_by(writes), places.shape, places, at, var)
        if isinstance(how, Access):
            old = None if how.source is None else self._rows[how.source, at]
            return how.write(old, self._places(how, at), [self.whole(x) for x in how.operands], at)
        # A half-precision row would lose its missed steps if it were rounded before it is widened.
        source = how.invars[0] if how and how.primitive.name == "convert_element_type" else var
        if source in self._owed:
            return self._caught_up_rows(source, at).astype(dtype(var))
        if how is None:
            return at.take(self.whole(var))
        return self.by_rows(how, lambda x: self._rows[x, at], at)

    def _places(self, write: Access, at: RowSelection) -> Any:
        return self._shared_places.get((write, at), at.places.get(write))

    def _caught_up_rows(self, var: Var, at: RowSelection) -> Array:
        owed = self._owed[var]
        key = owed.arrays[0], at
        if key not in self._caught_up:
            arrays = [self.whole(x) for x in owed.arrays]
            self._caught_up[key] = caught_up(owed.basis, arrays, owed.ledger, at)
        return self._caught_up[key][owed.arrays.index(var)]

    def _writes_of(self, variables: Iterable[Var]) -> list[Access]:
        return list(dict.fromkeys(x for var in variables for x in self.plan.writes.get(var, ())))

    def owners(self, variables: Iterable[Var], *lookups: Access) -> dict[Access, Access]:
        """For each write on the way to `variables`, and each lookup, the access that has its ids.

        A gradient takes the rows of its lookup, if those have just caught up.
        """
        catching_up = [x for x in self.analysis.lookups.values() if x.table in self._owed]
        return {
            access: next((x for x in catching_up if x.covers(access)), access)
            for access in (*self._writes_of(variables), *lookups)
        }

    def wanted(self, family: Family, ids: Mapping[Access, Array]) -> WantedRows:
        return WantedRows(family.head.aval, ids, self.plan.row_axes.get(family))

    def remember(self, family: Family, wanted: WantedRows, selection: RowSelection) -> None:
        self._selections[frozenset(wanted.ids), family] = selection

    def select(self, variables: Sequence[Var], *lookups: Access) -> RowSelection:
        """The distinct rows that were written on the way to `variables`, or that `lookups` name."""
        family, owners = self.family_of(variables), self.owners(variables, *lookups)

        def ids(access: Access) -> Array:
            return access.ids([self.whole(x) for x in access.operands], family.head.aval)

        key = frozenset(owners.values()), family
        if key not in self._selections:
            wanted = self.wanted(family, {x: ids(x) for x in owners.values()})
            self.remember(family, wanted, wanted.selection())
        selection = self._selections[key]
        for access, owner in owners.items():
            if access is not owner:
                places = jnp.where(ids(access) < 0, -1, selection.places[owner])
                self._shared_places[access, selection] = places
        return selection

    def look_up(self, lookup: Access) -> Array:
        """The result of a lookup in a value that is on rows."""
        var, family = lookup.table, self.family_of([lookup.table])
        operands = [self.whole(x) for x in lookup.operands]
        ids = lookup.ids(operands, family.head.aval)
        axes = self.plan.row_axes.get(family)
        # A repeated row catches up once. But if rows are dealt, each then goes to every device.
        is_shared = var in self._owed and not (axes or spec_of(family.head.aval)[0])
        if self.plan.writes[var] or is_shared:
            selection = self.select([var], lookup)
        else:
            selection = RowSelection(family.head.aval, ids.ravel(), automatic_axes=axes)
        rows = self._visited(var, selection)
        self.readers[family] += (rows,)
        if is_shared and not is_explicit(family.head):
            self._rows[var, selection] = rows
        if selection.places:
            rows = take_or_zero(rows, selection.places[lookup].ravel())
        return lookup.read(rows, ids, operands)

    def _visited(self, var: Var, at: RowSelection) -> Array:
        """The selected rows on every device, and zeros for padding, from one visit to each."""
        if var not in self.analysis.derived and var not in self._owed:
            return at.collected(at.take(self.whole(var)))
        made_of = reachable([var], self.row_operands)
        sources = [x for x in made_of if self.derivation(x) is None and shape(x) == shape(var)][:1]

        def visit(tables: list[Array]) -> Array:
            rows = self.fork(zip(sources, tables, strict=True)).rows(var, at)
            return at.collected(at.zeroed(rows, *tables))

        return fuse(lambda tables: [visit(tables)], [self.whole(x) for x in sources])[0]

    def added_to(self, old: Var, new: Var) -> tuple[Array, Array]:
        """The ids and the rows that were added to the source `old` to make `new`."""
        selection = self.select([new]).undealt()
        zeros = jnp.zeros((len(selection.ids), *shape(old)[1:]), dtype(old))
        self._rows[old, selection] = selection.laid_out(zeros, old.aval)
        return selection.ids, selection.zeroed(self.rows(new, selection))

    def put(
        self,
        variables: Sequence[Var],
        arrays: list[Array],
        stamps: Callable[[RowSelection], Array] | None = None,
    ) -> list[Array]:
        """`arrays` with the written rows of `variables`. One more array gets their `stamps`."""
        # Even a write of no rows makes XLA read the rows first, and so not copy them for a sweep.
        if not stamps and not self._writes_of(variables):
            return arrays
        selection = self.select(variables)
        rows = [self.rows(x, selection) for x in variables]
        rows += [stamps(selection)] if stamps else []
        return selection.put(arrays, rows, list(self.readers[self.family_of(variables)]))
