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

from .._jaxpr import Equation, Var, dtype, reachable, shape
from .accumulation import running_totals
from .graph import Block, Carried, OpenedLoop, StepGraph
from .idle import IdleRowsOf, certainty_of
from .ledger import formulas
from .obstacles import Cause, Obstacle
from .rules import Access, access_of, rule_of
from .rules.accesses import Accumulated, Relocated
from .rules.bounds import UNBOUNDED
from .rules.rule import Certainty, IdleRows, is_numeric
from .sharding import is_explicit, is_split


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
        summands: For a gradient that is no more than a sum of whole rows, the writes that add them.
        relocations: The equations that give the rows of gradients other numbers.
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
    summands: Mapping[Var, tuple[Access, ...]]
    relocations: Mapping[Equation, Relocated]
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
        analyser.add_constant(var)
    analyser.visit(graph.top)
    for pair in ties:
        analyser.join(*pair)
    return analyser.result()


class _Analyser:
    """Collects the parts of a `RowAnalysis`, equation by equation."""

    def __init__(self, graph: StepGraph, keeps_idle_rows: bool) -> None:
        self._graph, self._keeps_idle_rows = graph, keeps_idle_rows
        # Its keys are the members of all families so far. Each maps to a member whose first axis
        # counts the table's rows, as its own does not if it has been flattened.
        self._unflattened: dict[Var, Var] = {}
        self._idle = IdleRowsOf(graph, self._unflattened, keeps_idle_rows)
        self._links: dict[Var, list[Var]] = defaultdict(list)
        self._derived: dict[Var, Access | Equation] = {}
        self._independent: set[Var] = set()
        self._writes: dict[Var, tuple[Access, ...]] = {}
        self._summands: dict[Var, tuple[Access, ...]] = {}
        self._relocations: dict[Equation, Relocated] = {}
        self._lookups: dict[Equation, Access] = {}
        self._repeats: dict[Equation, int] = {}
        self._reductions: set[Equation] = set()
        self._stored: list[tuple[Var, Equation]] = []
        self._obstacles: list[Obstacle] = []
        self._order: dict[Var, int] = {}
        self._loops: list[OpenedLoop] = []  # Those around the equation at hand.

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
            summands=self._summands,
            relocations=self._relocations,
            lookups=self._lookups,
            repeats=self._repeats,
            reductions=frozenset(self._reductions),
            stored=self._stored,
            obstacles=self._obstacles,
            order=self._order,
        )

    def _head(self, members: list[Var]) -> Var:
        """The largest member that is not flattened. Of equals, one on explicit axes comes first."""
        tables = [self._unflattened[x] for x in members]
        pairs = zip(members, tables, strict=True)
        split = [x for x, table in pairs if is_explicit(x) and shape(x) == shape(table)]
        return max([*split, *tables], key=lambda x: x.aval.size)

    def visit(self, block: Block) -> None:
        for var in block.inputs:
            if var not in self._idle:
                self._add_source(var)
        visits = self._visit_relocation, self._visit_access, self._visit_by_rows
        for equation in block.equations:
            self._order |= dict.fromkeys(equation.outvars, len(self._order))
            if loop := self._graph.loops.get(equation):
                self._visit_loop(loop)
            elif not any(visit(equation) for visit in visits):
                self._visit_whole(equation)

    def join(self, first: Var, *others: Var) -> None:
        self._links[first] += others
        for other in others:
            self._links[other].append(first)

    def add_constant(self, var: Var) -> None:
        if mask := self._idle.mask(var):
            self._independent.add(var)
            self._idle[var] = mask
        else:
            self._add_source(var)

    def _add_source(self, var: Var, idle: IdleRows | None = None) -> None:
        """Notes a value that is computed as it was written. `idle` may describe a small one."""
        if self._graph.is_tall(var):
            self._unflattened[var], self._writes[var] = var, ()
        self._idle[var] = self._idle.source(var, idle)

    def _add_derived(
        self, var: Var, how: Access | Equation, members: Sequence[Var], idle: IdleRows
    ) -> None:
        """Notes a value that is made by rows from these `members`, whose family it joins."""
        self._derived[var], self._idle[var] = how, idle
        self._unflattened[var] = self._unflattened[members[0]] if members else var
        own = [how] if isinstance(how, Access) else []
        inherited = (write for x in members for write in self._writes[x])
        self._writes[var] = tuple(dict.fromkeys([*inherited, *own]))
        self.join(var, *members)
        if idle.is_exactly_zero and (summands := self._summands_of(var, how)):
            self._summands[var] = summands

    def _summands_of(self, var: Var, how: Access | Equation) -> tuple[Access, ...] | None:
        """The writes whose whole rows add up to a gradient, or None if there is more to it."""
        if isinstance(how, Access):
            adds = how.takes_whole_rows
            parts, found = [how.source] if how.source else [], [how]
        else:
            adds = how.primitive.name in ("add", "add_any")
            parts, found = how.invars, []
        if not adds or not all(shape(x) == shape(var) for x in parts):
            return None
        for part in parts:
            is_nothing = part in self._independent and self._idle[part].is_exactly_zero
            if not is_nothing and part not in self._summands:
                return None
            found += self._summands.get(part, ())
        return tuple(found) if len(set(found)) == len(found) else None

    def _obstruct(self, variables: Iterable[Var], cause: Cause, equation: Equation) -> None:
        """Notes that the equation needs all the rows of those variables that are in a family."""
        tall = (x for x in variables if x in self._unflattened)
        self._obstacles += [Obstacle(x, cause, equation) for x in tall]

    def _visit_relocation(self, equation: Equation) -> bool:
        """Whether the equation adds up the rows of gradients under other numbers."""
        moves = [x for x in rule_of(equation).moves(equation) or () if self._is_gradient(x.operand)]
        others = set(equation.invars).difference(x.operand for x in moves)
        if not moves or any(
            self._writes.get(x) or not self._idle[x].is_exactly_zero for x in others
        ):
            return False
        (result,) = equation.outvars
        certainty = min(self._idle[x.operand].certainty for x in moves)
        is_tall = self._graph.is_tall(result)
        if certainty is Certainty.LOOSE and not is_tall:
            return False
        count = sum(x.copies * write.count for x in moves for write in self._writes[x.operand])
        self._relocations[equation] = write = Relocated(equation, moves, count)
        if is_tall:
            idle = self._idle[moves[0].operand]
            bounds = idle.bounds if len(moves) == 1 or certainty is Certainty.EXACT else UNBOUNDED
            self._add_derived(result, write, [], IdleRows({}, certainty, bounds))
        else:
            self._add_source(result)
        return True

    def _is_gradient(self, var: Var) -> bool:
        """Whether it is zero but for some written rows, each of which is one entry of it."""
        if not self._writes.get(var) or not self._idle[var].is_zero or is_split(var):
            return False
        is_unflattened = shape(self._unflattened[var])[0] == shape(var)[0]
        return is_unflattened and jnp.issubdtype(dtype(var), jnp.inexact)

    def _visit_access(self, equation: Equation) -> bool:
        """Whether the equation reads or writes a few rows of a tall value."""
        access = access_of(equation)
        if access is None or not self._graph.is_tall(access.table):
            return False
        start = access.source or access.fill
        assert start is not None
        members = [start] if start in self._unflattened else []
        if members and shape(self._unflattened[start])[0] != access.height:
            return False  # It names entries of a flattened table.
        if not members and not access.is_write:
            return False
        self._obstruct(access.operands, Cause.NO_RULE, equation)
        if access.is_write:
            self._add_derived(access.table, access, members, self._idle[start])
        else:
            around = (x.parts for x in self._loops if start in x.parts.constants)
            self._lookups[equation] = access
            self._repeats[equation] = int(np.prod([x.rounds or 1 for x in around]))
            self._add_source(equation.outvars[0])
        return True

    def _members_among(self, operands: Sequence[Var]) -> list[Var] | None:
        """Those of `operands` that are in a family, or None if they do not go row by row.

        They do if the others are independent, and the rows of all correspond.
        """
        tall = [x for x in operands if x not in self._independent]
        if not all(x in self._unflattened for x in tall):
            return None
        # An independent value has one entry for each row, unless all its entries are the same.
        varied = (x for x in operands if not self._idle[x].is_uniform)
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
        members = self._members_among(operands)
        if members == [] and all(shape(x)[0] == height for x in operands):
            self._independent.add(result)
            self._idle[result] = self._idle.independent(equation, positions)
        elif members and height % shape(self._unflattened[members[0]])[0] == 0:
            self._add_derived(result, equation, members, self._idle.result(equation, positions))
        else:
            return False
        others = (x for i, x in enumerate(equation.invars) if i not in positions)
        self._obstruct(others, Cause.NO_RULE, equation)
        return True

    def _visit_whole(self, equation: Equation) -> None:
        """Notes an equation whose results are computed as they were written."""
        name = equation.primitive.name
        if name == "swap":
            self._stored += [(x, equation) for x in equation.invars if x in self._unflattened]
        elif cause := self._visit_reduction(equation):
            self._obstruct(equation.invars, cause, equation)
        for var in equation.outvars:
            self._add_source(var, self._idle.small(equation))
        if name not in ("get", "swap") and self._keeps_idle_rows:
            self._obstruct(equation.outvars, Cause.NEW_ARRAY, equation)

    def _visit_reduction(self, equation: Equation) -> Cause | None:
        """Notes a reduction that needs only one idle row, or says why the equation is not one."""
        reduction = rule_of(equation).reduction
        if reduction is None or not reduction.applies(equation):
            return Cause.NO_RULE
        members = self._members_among(equation.invars)
        if not members:
            return Cause.NO_RULE
        operands = [self._idle[x] for x in equation.invars]
        if certainty_of(equation, operands) is Certainty.LOOSE:
            seems_constant = any(x.number is not None for x in operands)
            return Cause.MAY_BE_NAN if seems_constant else Cause.NO_RULE
        self._reductions.add(equation)
        self.join(*members)
        return None

    def _visit_loop(self, loop: OpenedLoop) -> None:
        equation, parts = loop.equation, loop.parts
        self._loops.append(loop)
        self.visit(loop.body)
        self._loops.pop()
        needed_whole = *parts.stacked, *parts.test_constants, *loop.tested
        self._obstruct(needed_whole, Cause.NO_RULE, equation)
        for var in loop.stacked_outputs:
            cause = Cause.RETURNS_GRADIENT if self._idle[var].is_zero else Cause.RETURNS_MORE
            self._obstruct([var], cause, equation)
        for var in equation.outvars[len(loop.carried) :]:
            self._add_source(var)
        for carried in loop.carried:
            self._visit_carried(loop, carried)

    def _visit_carried(self, loop: OpenedLoop, carried: Carried) -> None:
        """Notes a loop's result: as one write if it only adds up gradients, or else as a source."""
        start, rounds = self._idle[carried.start], loop.parts.rounds
        of_the_sum = self._certainty_of_a_sum(loop, carried) if start.is_zero else None
        if rounds and of_the_sum is not None:
            each = sum(x.count for x in self._writes[carried.new])
            total = Accumulated(loop.equation, carried.start, carried.result, rounds, each)
            members = [] if carried.start in self._independent else [carried.start]
            certainty = min(start.certainty, of_the_sum)
            self._add_derived(carried.result, total, members, replace(start, certainty=certainty))
            self.join(carried.result, carried.old)
            return
        self._add_source(carried.result)
        if carried.start in self._unflattened:
            self._stored.append((carried.start, loop.equation))
        if carried.old in self._unflattened and carried.new in self._unflattened:
            self.join(carried.old, carried.new)
        else:  # The loop carries it flattened, or makes it anew.
            self._obstruct([carried.new], Cause.NOT_A_SUM, loop.equation)

    def _certainty_of_a_sum(self, loop: OpenedLoop, carried: Carried) -> Certainty | None:
        """If the loop only adds gradients to a value, how well the idle rows of those are known."""
        totals, new = running_totals(loop, carried), carried.new
        if not totals or self._idle[new].formula != formulas.stored(carried.old):
            return None
        if not self._writes[new] or dtype(new) == np.bool_:
            return None
        operands = (x for total in totals for x in self._graph.operands(total))
        added = (self._idle[x] for x in operands if x not in totals and x in self._derived)
        return min((x.certainty for x in added if x.is_zero), default=Certainty.EXACT)
