"""One pass over a graph, which learns how each tall value is made and what needs it whole.

A tall value is a *source*, which exists as a whole array, or it is *derived* from others row by
row. Those that meet in an equation are a *family*. A value that is computed row by row from no
source, such as an array of zeros, is *independent*, and belongs to no family.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from .._core import rounding
from .._jaxpr import Equation, Var, dtype, reachable, shape
from .graph import Block, Carried, OpenedLoop, StepGraph
from .ledger import formulas
from .ledger.coefficients import Coefficient
from .obstacles import Cause, Obstacle
from .rules import Access, access_of, rule_of
from .rules.accesses import Accumulated
from .rules.bounds import FINITE, NOT_NAN, PRESUMED_FINITE, UNBOUNDED, Bounds
from .rules.rule import Certainty, IdleRows, is_numeric
from .sharding import is_explicit

_ADDITIONS = "add", "add_any", "scatter-add", "convert_element_type"


@dataclass(frozen=True, eq=False)
class Family:
    """Tall values that are all on rows or all dense.

    Attributes:
        head: The largest member, whose sharding deals the rows of all.
    """

    head: Var
    members: Sequence[Var]


@dataclass(frozen=True, eq=False)
class RowAnalysis:
    """What is known of the tall values of a graph.

    Attributes:
        idle: The idle rows of each variable.
        family: The family of each tall value.
        derived: The write or the equation that makes each tall value that is not a source.
        independent: The values that are computed row by row from no tall value.
        writes: For each tall value, the writes outside whose rows it is idle.
        lookups: The equations that read a few rows of a tall value.
        repeats: For each of those, how many rounds of loops it is repeated in on the same value.
        reductions: The equations that reduce over all the rows, and need only one idle row.
        stored: The tall values that must become whole arrays, with the equation that takes each.
        obstacles: What needs all the rows of a tall value, in the order of the program.
        order: The order in which the variables are computed.
    """

    graph: StepGraph
    idle: Mapping[Var, IdleRows]
    family: Mapping[Var, Family]
    derived: Mapping[Var, Access | Equation]
    independent: frozenset[Var]
    writes: Mapping[Var, tuple[Access, ...]]
    lookups: Mapping[Equation, Access]
    repeats: Mapping[Equation, int]
    reductions: frozenset[Equation]
    stored: Sequence[tuple[Var, Equation]]
    obstacles: Sequence[Obstacle]
    order: Mapping[Var, int]

    def families(self) -> list[Family]:
        return list(dict.fromkeys(self.family.values()))

    def base(self, var: Var) -> Var | None:
        """The source that `var` equals, but for the rows that were written."""
        base = formulas.unchanged(self.idle[var].formula)
        is_alike = base is not None and (shape(base), dtype(base)) == (shape(var), dtype(var))
        return base if is_alike else None

    def gradients(self, family: Family) -> list[Access]:
        """A family's writes whose idle rows are zero, as those of a lookup's gradient are."""
        made = (self.derived.get(x) for x in family.members if self.idle[x].is_zero)
        return [x for x in made if isinstance(x, Access)]

    def lookups_of(self, family: Family) -> list[Access]:
        return [x for x in self.lookups.values() if self.family[x.table] is family]


def analysed(
    graph: StepGraph, ties: Iterable[tuple[Var, Var]] = (), keeps_idle_rows: bool = True
) -> RowAnalysis:
    """The analysis of a graph, in which each pair of `ties` is one family even if they never meet.

    Unless the step `keeps_idle_rows`, what it computes for them is dropped, and so cannot be NaN.
    """
    analyser = _Analyser(graph, keeps_idle_rows)
    for var in graph.constants:
        analyser.add_source(var)
    analyser.visit(graph.top)
    for pair in ties:
        analyser.join(*pair)
    return analyser.result()


def rounding_of(graph: StepGraph, var: Var) -> Equation | None:
    """The call of our own rounding whose result is `var`, if there is one."""
    calls = graph.callers.get(var, ()) if rounding.is_half(var.aval) else ()
    return next((x for x in calls if x.params.get("name") == rounding.NAME), None)


class _Analyser:
    """Collects the parts of a `RowAnalysis`, equation by equation."""

    def __init__(self, graph: StepGraph, keeps_idle_rows: bool) -> None:
        self._graph, self._keeps_idle_rows = graph, keeps_idle_rows
        self._idle: dict[Var, IdleRows] = {}
        self._unflattened: dict[Var, Var] = {}  # For each tall value, one with an entry a row.
        self._links: dict[Var, list[Var]] = defaultdict(list)
        self._derived: dict[Var, Access | Equation] = {}
        self._independent: set[Var] = set()
        self._writes: dict[Var, tuple[Access, ...]] = {}
        self._lookups: dict[Equation, Access] = {}
        self._repeats: dict[Equation, int] = {}
        self._reductions: set[Equation] = set()
        self._stored: list[tuple[Var, Equation]] = []
        self._obstacles: list[Obstacle] = []
        self._order: dict[Var, int] = {}
        self._loops: list[OpenedLoop] = []  # Those around the equation at hand.
        accesses = filter(None, map(access_of, graph.equations()))
        self._tables = {graph.origin(x.table) for x in accesses if not x.is_write}

    def result(self) -> RowAnalysis:
        family: dict[Var, Family] = {}
        for var in self._unflattened:
            if var not in family:
                members = reachable([var], self._links.__getitem__)
                family |= dict.fromkeys(members, Family(self._head(members), members))
        return RowAnalysis(
            graph=self._graph,
            idle=self._idle,
            family=family,
            derived=self._derived,
            independent=frozenset(self._independent),
            writes=self._writes,
            lookups=self._lookups,
            repeats=self._repeats,
            reductions=frozenset(self._reductions),
            stored=self._stored,
            obstacles=self._obstacles,
            order=self._order,
        )

    def _head(self, members: list[Var]) -> Var:
        tables = [self._unflattened[x] for x in members]
        pairs = zip(members, tables, strict=True)
        split = [x for x, table in pairs if is_explicit(x) and shape(x) == shape(table)]
        return max([*split, *tables], key=lambda x: x.aval.size)

    def visit(self, block: Block) -> None:
        for var in block.inputs:
            if var not in self._idle:
                self.add_source(var)
        for equation in block.equations:
            self._order |= dict.fromkeys(equation.outvars, len(self._order))
            if loop := self._graph.loops.get(equation):
                self._visit_loop(loop)
            elif not (self._visit_access(equation) or self._visit_by_rows(equation)):
                self._visit_whole(equation)

    def join(self, first: Var, *others: Var) -> None:
        self._links[first] += others
        for other in others:
            self._links[other].append(first)

    def add_source(self, var: Var, idle: IdleRows | None = None) -> None:
        """Notes a value that is computed as it was written. `idle` may describe a small one."""
        if self._graph.is_tall(var):
            self._unflattened[var], self._writes[var] = var, ()
            idle = IdleRows(formulas.stored(var), Certainty.LOOSE, self._stored_bounds(var))
        elif not shape(var) and (idle is None or formulas.constant(idle.formula) is None):
            idle = self._scalar(var)
        self._idle[var] = idle or IdleRows(None, Certainty.ALIKE, PRESUMED_FINITE)

    def _stored_bounds(self, var: Var) -> Bounds:
        origin = self._graph.origin(var)
        if origin in self._tables or not jnp.issubdtype(dtype(var), jnp.inexact):
            return FINITE
        if var in self._graph.constants:
            return Bounds.of_values(self._graph.constants[var])
        return UNBOUNDED if origin in self._graph.maker and var is origin else NOT_NAN

    def _scalar(self, var: Var) -> IdleRows:
        if var in self._graph.constants and is_numeric(var):
            number = np.asarray(self._graph.constants[var], dtype(var)).item()
            formula = formulas.uniform(Coefficient(number))
            return IdleRows(formula, Certainty.EXACT, Bounds.of_values(number))
        return IdleRows(formulas.uniform(Coefficient(0, var)), Certainty.ALIKE, PRESUMED_FINITE)

    def _add_derived(
        self, var: Var, how: Access | Equation, sources: Sequence[Var], idle: IdleRows
    ) -> None:
        self._derived[var], self._idle[var] = how, idle
        self._unflattened[var] = self._unflattened[sources[0]] if sources else var
        own = [how] if isinstance(how, Access) else []
        inherited = (write for x in sources for write in self._writes[x])
        self._writes[var] = tuple(dict.fromkeys([*inherited, *own]))
        self.join(var, *sources)

    def _block(self, variables: Iterable[Var], cause: Cause, equation: Equation) -> None:
        tall = (x for x in variables if x in self._unflattened)
        self._obstacles += [Obstacle(x, cause, equation) for x in tall]

    def _visit_access(self, equation: Equation) -> bool:
        """Whether the equation reads or writes a few rows of a tall value."""
        access = access_of(equation)
        if access is None or not self._graph.is_tall(access.table):
            return False
        start = access.source or access.fill
        assert start is not None
        sources = [start] if start in self._unflattened else []
        if sources and shape(self._unflattened[start])[0] != access.height:
            return False  # It names entries of a flattened table.
        if not sources and not access.is_write:
            return False
        self._block(access.operands, Cause.NO_RULE, equation)
        if access.is_write:
            self._add_derived(access.table, access, sources, self._idle[start])
        else:
            around = (x.parts for x in self._loops if start in x.parts.constants)
            self._lookups[equation] = access
            self._repeats[equation] = int(np.prod([x.rounds or 1 for x in around]))
            self.add_source(equation.outvars[0])
        return True

    def _sources(self, operands: Sequence[Var]) -> list[Var] | None:
        """Those of `operands` that are not independent, if the rows of all correspond."""
        tall = [x for x in operands if x not in self._independent]
        if not all(x in self._unflattened for x in tall):
            return None
        # An independent value has one entry for each row, unless all its entries are the same.
        varied = (x for x in operands if formulas.constant(self._idle[x].formula) is None)
        heights = {shape(self._unflattened.get(x, x))[0] for x in (*tall, *varied)}
        return tall if len(heights) <= 1 else None

    def _visit_by_rows(self, equation: Equation) -> bool:
        """Whether the equation makes each row of its result from the same row of its operands."""
        if len(equation.outvars) != 1:
            return False
        (result,) = equation.outvars
        if not shape(result) or not is_numeric(result) or not isinstance(shape(result)[0], int):
            return False
        positions = rule_of(equation).by_rows(equation)
        if positions is None:
            return False
        operands, height = [equation.invars[i] for i in positions], shape(result)[0]
        sources = self._sources(operands)
        if sources == [] and all(shape(x)[0] == height for x in operands):
            self._independent.add(result)
            self._idle[result] = self._idle_result(equation, positions)
        elif sources and height % shape(self._unflattened[sources[0]])[0] == 0:
            self._add_derived(result, equation, sources, self._idle_result(equation, positions))
        else:
            return False
        others = (x for i, x in enumerate(equation.invars) if i not in positions)
        self._block(others, Cause.NO_RULE, equation)
        return True

    def _idle_operands(self, equation: Equation, by_rows: Sequence[int]) -> list[IdleRows]:
        """The idle rows of each operand. One that does not go `by_rows` is the same for all."""

        def shared(var: Var) -> IdleRows:
            if var in self._unflattened:  # Its formula says nothing about the whole of it.
                return IdleRows(None, Certainty.ALIKE, PRESUMED_FINITE)
            idle = self._idle[var]
            return replace(idle, certainty=max(idle.certainty, Certainty.ALIKE))

        operands = enumerate(equation.invars)
        return [self._idle[x] if i in by_rows else shared(x) for i, x in operands]

    def _idle_result(self, equation: Equation, by_rows: Sequence[int] = ()) -> IdleRows:
        """What the rule of an equation makes of its operands' idle rows."""
        rule, result = rule_of(equation), equation.outvars[0]
        operands = self._idle_operands(equation, by_rows)
        formula, bounds = rule.formula(equation, operands), rule.bounds(equation, operands)
        certainty = _certainty(equation, operands)
        if bounds.is_presumed:  # As for `0 * (scalar * table)`, which is NaN if the scalar is.
            certainty = min(certainty, Certainty.ALIKE)
        if by_rows and (call := rounding_of(self._graph, result)):
            wide = self._idle[call.invars[0]]
            formula = formulas.convert(wide.formula, dtype(call.invars[0]), dtype(result))
        if by_rows and not self._keeps_idle_rows and _tests_for_nan(equation):
            formula = formulas.uniform(Coefficient(equation.primitive.name == "is_finite"))
        number = formulas.number(formula)
        if number is None:
            return IdleRows(formula, min(certainty, Certainty.ALIKE), bounds)
        if certainty is Certainty.EXACT or not self._keeps_idle_rows:
            return IdleRows(formula, Certainty.EXACT, Bounds.of_values(number))
        return IdleRows(formula, certainty, bounds if certainty else UNBOUNDED)

    def _visit_whole(self, equation: Equation) -> None:
        """Notes an equation whose results are computed as they were written."""
        name = equation.primitive.name
        if name == "swap":
            self._stored += [(x, equation) for x in equation.invars if x in self._unflattened]
        elif cause := self._visit_reduction(equation):
            self._block(equation.invars, cause, equation)
        for var in equation.outvars:
            self.add_source(var, self._idle_if_small(equation))
        if name not in ("get", "swap") and self._keeps_idle_rows:
            self._block(equation.outvars, Cause.NEW_ARRAY, equation)

    def _visit_reduction(self, equation: Equation) -> Cause | None:
        """Notes a reduction that needs only one idle row, or says why the equation is not one."""
        reduction = rule_of(equation).reduction
        if reduction is None or not reduction.applies(equation):
            return Cause.NO_RULE
        sources = self._sources(equation.invars)
        if not sources:
            return Cause.NO_RULE
        operands = [self._idle[x] for x in equation.invars]
        if _certainty(equation, operands) is Certainty.LOOSE:
            seems_constant = any(formulas.constant(x.formula) is not None for x in operands)
            return Cause.MAY_BE_NAN if seems_constant else Cause.NO_RULE
        self._reductions.add(equation)
        self.join(*sources)
        return None

    def _idle_if_small(self, equation: Equation) -> IdleRows | None:
        """The formula of a light equation's result, where that says more than its variable does.

        A sum of scalars keeps its known part. Any other scalar is best taken as the step itself
        computes it.
        """
        rule, name = rule_of(equation), equation.primitive.name
        if not rule.is_light or not is_numeric(equation.outvars[0]):
            return None
        idle = self._idle_result(equation)
        is_plain = rule.is_copy or name in (
            *_ADDITIONS,
            "sub",
            "broadcast_in_dim",
            "reshape",
            "squeeze",
        )
        if idle.certainty is Certainty.EXACT:
            return idle
        return (
            replace(idle, bounds=PRESUMED_FINITE) if is_plain or idle.number is not None else None
        )

    def _visit_loop(self, loop: OpenedLoop) -> None:
        equation, parts = loop.equation, loop.parts
        self._loops.append(loop)
        self.visit(loop.body)
        self._loops.pop()
        self._block([*parts.stacked, *parts.test_constants, *loop.tested], Cause.NO_RULE, equation)
        for var in loop.stacked_outputs:
            cause = Cause.RETURNS_GRADIENT if self._idle[var].is_zero else Cause.RETURNS_MORE
            self._block([var], cause, equation)
        for var in equation.outvars[len(loop.carried) :]:
            self.add_source(var)
        for carried in loop.carried:
            self._visit_carried(loop, carried)

    def _visit_carried(self, loop: OpenedLoop, carried: Carried) -> None:
        start, rounds = self._idle[carried.start], loop.parts.rounds
        if rounds and start.is_zero and self._only_adds_gradients(loop, carried):
            each = sum(x.count for x in self._writes[carried.new])
            total = Accumulated(loop.equation, carried.start, carried.result, rounds, each)
            sources = [] if carried.start in self._independent else [carried.start]
            certainty = min(start.certainty, self._certainty_of_additions(loop, carried))
            self._add_derived(carried.result, total, sources, replace(start, certainty=certainty))
            self.join(carried.result, carried.old)
            return
        self.add_source(carried.result)
        if carried.start in self._unflattened:
            self._stored.append((carried.start, loop.equation))
        if carried.old in self._unflattened and carried.new in self._unflattened:
            self.join(carried.old, carried.new)
        else:  # The loop carries it flattened, or makes it anew.
            self._block([carried.new], Cause.NOT_A_SUM, loop.equation)

    def _totals(self, loop: OpenedLoop, carried: Carried) -> set[Var] | None:
        """A carried value and its running sums, or None if the body does anything else with it."""
        totals = {carried.old}
        for equation in loop.body.equations:
            name, used = equation.primitive.name, [x in totals for x in equation.invars]
            if not any(used):
                continue
            keeps = name in _ADDITIONS or rule_of(equation).is_copy or (name == "sub" and used[0])
            skips = name == "select_n" and all(used[1:]) and not used[0]
            if not (skips or (keeps and sum(used) == 1)):
                return None
            totals.update(equation.outvars)
        return totals

    def _only_adds_gradients(self, loop: OpenedLoop, carried: Carried) -> bool:
        if self._idle[carried.new].formula != formulas.stored(carried.old):
            return False
        totals = self._totals(loop, carried) or set()
        leaves_once = sum(x in totals for x in loop.body.outputs) == 1
        return leaves_once and bool(self._writes[carried.new]) and dtype(carried.old) != np.bool_

    def _certainty_of_additions(self, loop: OpenedLoop, carried: Carried) -> Certainty:
        """`LOOSE` if the idle rows of something that the loop adds to a total may be NaN."""
        totals = self._totals(loop, carried) or set()
        operands = (x for total in totals for x in self._graph.operands(total))
        added = (self._idle[x] for x in operands if x not in totals and x in self._derived)
        is_loose = any(x.is_zero and x.certainty is Certainty.LOOSE for x in added)
        return Certainty.LOOSE if is_loose else Certainty.EXACT


def _certainty(equation: Equation, operands: Sequence[IdleRows]) -> Certainty:
    """How well the idle rows of a result are known, if the rule gives a number for them."""
    rule = rule_of(equation)
    if rule.tells_rows_apart(equation):
        return Certainty.LOOSE
    ignored = rule.ignores(equation, operands)
    return min(
        (x.certainty for i, x in enumerate(operands) if i not in ignored), default=Certainty.ALIKE
    )


def _tests_for_nan(equation: Equation) -> bool:
    return equation.primitive.name in ("is_finite", "ne") and len(set(equation.invars)) == 1
