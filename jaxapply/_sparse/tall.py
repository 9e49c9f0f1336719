"""One pass over a graph, which learns how each tall value is made and what needs it whole."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core import rounding
from .._jaxpr import Equation, Flat, Var, dtype, shape
from . import idle, rules
from .access import Access, Stacked, access
from .coefficients import UNIT, Coefficient
from .graph import Graph
from .idle import Formula
from .loops import Loop

_SUMS = {"add", "add_any", "scatter-add", "convert_element_type", *idle.COPIES}


class Obstacle(NamedTuple):
    """Why a value must be dense: a key of the texts in `report`, and the equation to blame."""

    kind: str
    equation: Equation | None


class Talls:
    """What is known of each tall value of a graph.

    With `kept`, which pairs each result with the argument that it replaces, the step is to change
    only the rows that it writes, and to run on rows whatever their number.

    Attributes:
        formulas: The idle rows of each variable.
        table: For each tall value, one that has its rows and has not been flattened.
        derived: The access or the equation that makes each tall value that is not a source.
        blanks: The values that are computed row by row from no tall value, such as zeros.
        writes: For each tall value, the accesses outside whose rows it is idle.
        reads: Each lookup's access, and None for each reduction that can skip the idle rows.
        stored: The values that must become whole arrays, each with the equation that takes it.
        links: The tall values that each one meets.
        position: The order in which the variables are computed.
    """

    def __init__(self, graph: Graph, kept: dict[Var, Var] | None) -> None:
        self.graph, self.kept = graph, kept
        self.formulas: dict[Var, Formula] = {}
        self.table: dict[Var, Var] = {}
        self.derived: dict[Var, Access | Equation] = {}
        self.blanks: set[Var] = set()
        self.writes: dict[Var, tuple[Access, ...]] = defaultdict(tuple)
        self.reads: dict[Equation, Access | None] = {}
        self.stored: list[tuple[Var, Equation | None]] = []
        self.obstacles: dict[Var, Obstacle] = {}
        self.links: dict[Var, list[Var]] = defaultdict(list)
        self.position: dict[Var, int] = {}
        self.loops: list[Loop] = []
        self._visit(graph.top)

    def written(self, variables: Iterable[Var]) -> tuple[Access, ...]:
        return tuple(dict.fromkeys(x for var in variables for x in self.writes[var]))

    def base(self, var: Var) -> Var | None:
        """The source that `var` equals, but for the rows that were written."""
        if self.kept and var in self.kept:
            return self.kept[var]
        base = idle.unchanged(self.formulas[var])
        same = base is not None and (shape(base), dtype(base)) == (shape(var), dtype(var))
        return base if same else None

    def moves(self, var: Var) -> bool:
        return var in self.derived and self.base(var) is None

    def rounding(self, var: Var) -> Equation | None:
        """The call of our own rounding whose result is `var`, if there is one."""
        calls = self.graph.callers.get(var, ()) if rounding.is_half(var.aval) else ()
        return next((x for x in calls if x.params.get("name") == rounding.NAME), None)

    def block(self, variables: Iterable[Var], kind: str, equation: Equation | None) -> None:
        for var in filter(self.table.__contains__, variables):
            self.obstacles.setdefault(var, Obstacle(kind, equation))

    def store(self, variables: Iterable[Var], taker: Equation | None, kind: str = "moves") -> None:
        """These must become whole arrays, for no more than the cost of writing a few rows."""
        for var in filter(self.table.__contains__, variables):
            self.stored.append((var, taker))
            if self.moves(var):
                self.block(
                    [var], "returns" if self.formulas[var] == {} else kind, self._culprit(var)
                )

    def _culprit(self, var: Var) -> Equation:
        """The first equation on the way to `var` that changes idle rows, or loses track of them."""

        def trouble(x: Var) -> int:
            formula = self.formulas[x]
            harmless = idle.constant(formula) is not None or idle.unchanged(formula)
            return 0 if harmless or x not in self.derived else 1 + (formula is None)

        while trouble(worst := max(self.graph.maker[var].invars, key=trouble)) >= (
            trouble(var) or 1
        ):
            var = worst
        return self.graph.maker[var]

    def _visit(self, scope: Flat) -> None:
        for var in [*scope.inputs, *scope.constants]:
            if var not in self.formulas:
                self._source(var)
        for equation in scope.equations:
            self.position |= dict.fromkeys(equation.outvars, len(self.position))
            if loop := self.graph.loops.get(equation):
                self._loop(loop)
            elif not (self._access(equation) or self._by_rows(equation)):
                self._opaque(equation)

    def _source(self, var: Var, formula: Formula = None) -> None:
        if self.graph.is_tall(var):
            self.table[var], formula = var, {var: UNIT}
        elif not shape(var) and idle.constant(formula) is None:
            known = var in self.graph.constants and rules.is_numeric(var)
            number = np.asarray(self.graph.constants[var], dtype(var)).item() if known else 0
            formula = idle.uniform(Coefficient(number, None if known else var))
        self.formulas[var] = formula

    def _derive(self, var: Var, how: Any, operands: Sequence[Var], formula: Formula) -> None:
        self.derived[var], self.formulas[var] = how, formula
        self.table[var] = self.table[operands[0]] if operands else var
        self.writes[var] = self.written(operands) + ((how,) if isinstance(how, Access) else ())
        self._join(var, *operands)

    def _join(self, first: Var, *others: Var) -> None:
        self.links[first] += others
        for other in others:
            self.links[other].append(first)

    def _access(self, equation: Equation) -> bool:
        found = access(equation)
        if found is None or not self.graph.is_tall(found.table):
            return False
        source, blank = found.source, found.source is None or found.source in self.blanks
        if not (found.writes if blank else found.height == shape(self.table[source])[0]):
            return False
        self.block(found.operands, "reads", equation)
        if found.writes:
            formula = self.formulas[source or equation.invars[1]]
            self._derive(found.table, found, [] if blank else [source], formula)
        else:
            self.reads[equation] = found
            self._source(equation.outvars[0])
        return True

    def _tall(self, operands: Sequence[Var]) -> list[Var] | None:
        """Those of `operands` that are not blank, if the rows of all correspond."""
        tall = [x for x in operands if x not in self.blanks]
        if not all(x in self.table for x in tall):
            return None
        # A blank has one entry for each row, unless all its entries are the same.
        rows = [x for x in operands if x in tall or idle.constant(self.formulas[x]) is None]
        return tall if len({shape(self.table.get(x, x))[0] for x in rows}) <= 1 else None

    def _by_rows(self, equation: Equation) -> bool:
        positions = rules.by_rows(equation)
        if positions is None or not rules.is_numeric(result := equation.outvars[0]):
            return False
        operands = [equation.invars[i] for i in positions]
        tall = self._tall(operands)
        if tall == [] and all(shape(x)[0] == shape(result)[0] for x in operands):
            self.blanks.add(result)
            self.formulas[result] = self._formula(equation, positions)
        elif tall and shape(result)[0] % shape(self.table[tall[0]])[0] == 0:
            self._derive(result, equation, tall, self._formula(equation, positions))
        else:
            return False
        others = (x for i, x in enumerate(equation.invars) if i not in positions)
        self.block(others, "reads", equation)
        return True

    def _formula(self, equation: Equation, by_rows: Sequence[int] = ()) -> Formula:
        result = equation.outvars[0]
        if by_rows and (call := self.rounding(result)):
            old = call.invars[0]
            return idle.converted(self.formulas[old], dtype(old), dtype(result))
        name, alone = equation.primitive.name, len(set(equation.invars)) == 1
        if self.kept and by_rows and alone and name in ("is_finite", "ne"):
            return idle.uniform(Coefficient(name == "is_finite"))  # Only what is kept is checked.
        # A tall value's formula says nothing about the whole of it.
        operands = enumerate(equation.invars)
        known = [
            self.formulas[x] if i in by_rows or x not in self.table else None for i, x in operands
        ]
        return rules.formula(equation, known)

    def _opaque(self, equation: Equation) -> None:
        operands, name = equation.invars, equation.primitive.name
        positions = rules.over_rows(equation, [self.formulas[x] for x in operands])
        if positions and (tall := self._tall([operands[i] for i in positions])):
            self.reads[equation] = None
            self._join(*tall)
        elif name == "swap":
            self.store(operands, equation)
        else:
            self.block(operands, "reads", equation)
        formula = self._formula(equation) if rules.is_light(equation) else None
        # Any other scalar is best taken as the step itself computes it.
        simple = name in _SUMS or name in rules.REARRANGING or name == "sub"
        for var in equation.outvars:
            self._source(var, formula if simple or idle.number(formula) is not None else None)
        if name not in ("get", "swap") and self.kept is None:
            self.block(equation.outvars, "makes", equation)

    def _loop(self, loop: Loop) -> None:
        self.loops.append(loop)
        self._visit(loop.body)
        self.block([*loop.others, *loop.tested()], "reads", loop.equation)
        self.block(loop.body.outputs[len(loop.ends) :], "returns", loop.equation)
        for var in loop.equation.outvars:
            self._source(var)
        parts = loop.starts, loop.carries, loop.ends, loop.results
        for start, carry, end, result in zip(*parts, strict=True):
            if loop.length and self.formulas[start] == {} and self._only_adds(loop, carry, end):
                count = sum(x.count for x in self.writes[end])
                tall = [] if start in self.blanks else [start]
                self._derive(result, Stacked(start, result, loop.length, count), tall, {})
                self._join(result, carry)
            else:
                self.store([start], loop.equation)
                if carry in self.table and end in self.table:
                    self._join(carry, end)

    def _only_adds(self, loop: Loop, carry: Var, end: Var) -> bool:
        """Whether all that the loop does with this value is to add gradients to it."""
        if self.formulas[end] != {carry: UNIT} or not self.writes[end]:
            return False
        totals = {carry}
        for equation in loop.body.equations:
            name, used = equation.primitive.name, [x in totals for x in equation.invars]
            if any(used):
                adds = sum(used) == 1 and (name in _SUMS or (name == "sub" and used[0]))
                if not adds and not (name == "select_n" and all(used[1:]) and not used[0]):
                    return False
                totals.update(equation.outvars)
        return sum(x in totals for x in loop.body.outputs) == 1 and dtype(carry) != np.bool_
