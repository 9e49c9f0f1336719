"""What is known of each value's idle rows, which the analysis learns equation by equation."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from .._jaxpr import Equation, Var, dtype, shape
from .graph import StepGraph
from .ledger import formulas
from .ledger.coefficients import Coefficient
from .rules import access_of, rule_of
from .rules.bounds import FINITE, NOT_NAN, PRESUMED_FINITE, UNBOUNDED, Bounds
from .rules.rule import Certainty, IdleRows, is_numeric

ADDITIONS = "add", "add_any", "scatter-add", "convert_element_type"
"""The primitives that keep all of each operand in their result. A cast is a sum of one."""
_PLAIN = *ADDITIONS, "sub", "broadcast_in_dim", "reshape", "squeeze"
_MOST_MASK_VALUES = 8

_SHARED = IdleRows(None, Certainty.ALIKE, PRESUMED_FINITE)
"""What is known of a value of which every row needs the whole."""


class IdleRowsOf(dict[Var, IdleRows]):
    """The idle rows of each variable so far, and the rules that give those of the next.

    Args:
        graph: The step.
        in_families: The tall values so far that are sources, or are made of one or of a write.
        keeps_idle_rows: If not, what the step computes for them is dropped, and so cannot be NaN.
    """

    def __init__(
        self, graph: StepGraph, in_families: Collection[Var], keeps_idle_rows: bool
    ) -> None:
        self._graph, self._in_families, self._keeps_idle_rows = graph, in_families, keeps_idle_rows
        accesses = list(filter(None, map(access_of, graph.equations())))
        self._tables = {graph.origin(x.table) for x in accesses if not x.is_write}
        projected = [x for x in self._tables if graph.made_by(x) == "dot_general"]
        self._tables |= {graph.origin(graph.operands(x)[0]) for x in projected}
        self._written = {graph.origin(x.source) for x in accesses if x.is_write and x.source}

    def source(self, var: Var, idle: IdleRows | None = None) -> IdleRows:
        """Those of a value that is computed as it was written. `idle` may describe a small one."""
        if self._graph.is_tall(var):
            return IdleRows(formulas.stored(var), Certainty.LOOSE, self._stored_bounds(var))
        if not shape(var) and (idle is None or formulas.constant(idle.formula) is None):
            return self._scalar(var)
        return idle or _SHARED

    def _stored_bounds(self, var: Var) -> Bounds:
        origin = self._graph.origin(var)
        if origin in self._tables or not jnp.issubdtype(dtype(var), jnp.inexact):
            return FINITE
        if self._is_a_slot(origin) or not self._keeps_idle_rows:
            return NOT_NAN.without(~FINITE.kinds)
        if var in self._graph.constants:
            return Bounds.of_values(self._graph.constants[var])
        return UNBOUNDED if origin in self._graph.maker and var is origin else NOT_NAN

    def _is_a_slot(self, var: Var) -> bool:
        """Whether the step renews all its arguments of this type, which is too wide to overflow."""
        top, kind = self._graph.top, (shape(var), dtype(var))
        arguments = [x for x in top.inputs if is_numeric(x) and (shape(x), dtype(x)) == kind]
        results = {x for x in top.outputs if is_numeric(x) and (shape(x), dtype(x)) == kind}
        is_renewed = len(results.difference(arguments)) >= len(arguments)
        return var in arguments and is_renewed and dtype(var).itemsize >= 4

    def _scalar(self, var: Var) -> IdleRows:
        if var in self._graph.constants and is_numeric(var):
            number = np.asarray(self._graph.constants[var], dtype(var)).item()
            formula = formulas.uniform(Coefficient(number))
            return IdleRows(formula, Certainty.EXACT, Bounds.of_values(number))
        return replace(_SHARED, formula=_itself(var))

    def mask(self, constant: Var) -> IdleRows | None:
        """Those of a constant that is no table, and has one of a few values in each row."""
        if not self._graph.is_tall(constant) or constant in self._tables | self._written:
            return None
        rows = np.asarray(self._graph.constants[constant]).reshape(shape(constant)[0], -1)
        for some in rows[:64], rows:  # The first few rule out most arrays without a pass.
            if not (some == some[:, :1]).all():
                return None
        if not 1 < len(np.unique(rows[:, 0])) <= _MOST_MASK_VALUES:
            return None
        return IdleRows(_itself(constant), Certainty.LOOSE, Bounds.of_values(rows[:, 0]))

    def independent(self, equation: Equation, by_rows: Sequence[int]) -> IdleRows:
        """Those of a result that depends on no source.

        If it has one element in each row, that is a coefficient, which may differ between rows.
        """
        idle, (result,) = self.result(equation, by_rows), equation.outvars
        is_a_column = result.aval.size == shape(result)[0]
        if is_a_column and idle.certainty is Certainty.LOOSE and idle.number is None:
            return replace(idle, formula=_itself(result))
        return idle

    def result(self, equation: Equation, by_rows: Sequence[int] = ()) -> IdleRows:
        """What the rule of an equation makes of its operands' idle rows."""
        rule, result = rule_of(equation), equation.outvars[0]
        operands = [
            self[x] if i in by_rows else self._shared(x) for i, x in enumerate(equation.invars)
        ]
        formula, bounds = rule.formula(equation, operands), rule.bounds(equation, operands)
        certainty = certainty_of(equation, operands)
        if bounds.is_presumed:  # As for `0 * (scalar * table)`, which is NaN if the scalar is.
            certainty = min(certainty, Certainty.ALIKE)
        if by_rows and (call := self._graph.rounding_of(result)):
            wide = self[call.invars[0]]
            formula = formulas.convert(wide.formula, dtype(call.invars[0]), dtype(result))
        if by_rows and not self._keeps_idle_rows and _tests_for_nan(equation):
            formula = formulas.uniform(Coefficient(equation.primitive.name == "is_finite"))
        number = formulas.number(formula)
        if number is None:
            return IdleRows(formula, min(certainty, Certainty.ALIKE), bounds)
        if certainty is Certainty.EXACT or not self._keeps_idle_rows:
            return IdleRows(formula, Certainty.EXACT, Bounds.of_values(number))
        return IdleRows(formula, certainty, bounds if certainty else UNBOUNDED)

    def _shared(self, var: Var) -> IdleRows:
        """Those of an operand that is the same for all rows.

        If its own rows differ, or some of them are written, its formula is not true of all of it.
        """
        is_uniform = self[var].certainty > Certainty.LOOSE and var not in self._in_families
        return self[var] if is_uniform else _SHARED

    def small(self, equation: Equation) -> IdleRows | None:
        """The formula of a light equation's result, where that says more than its variable does.

        A sum of scalars keeps its known part. Any other scalar is best taken as the step itself
        computes it.
        """
        rule = rule_of(equation)
        if not rule.is_light or not is_numeric(equation.outvars[0]):
            return None
        idle = self.result(equation)
        if idle.certainty is Certainty.EXACT:
            return idle
        is_plain = rule.is_copy or equation.primitive.name in _PLAIN
        if is_plain or idle.number is not None:
            return replace(idle, bounds=PRESUMED_FINITE)
        return None


def _itself(var: Var) -> formulas.Formula:
    """The formula that leaves the value of a scalar, or of a column, to the running step."""
    return formulas.uniform(Coefficient(0, var))


def certainty_of(equation: Equation, operands: Sequence[IdleRows]) -> Certainty:
    """How well the idle rows of a result are known, if the rule gives a number for them."""
    rule = rule_of(equation)
    if rule.tells_rows_apart(equation):
        return Certainty.LOOSE
    ignored = rule.ignores(equation, operands)
    return min(
        (x.certainty for i, x in enumerate(operands) if i not in ignored), default=Certainty.ALIKE
    )


def _tests_for_nan(equation: Equation) -> bool:
    """Whether it is `isfinite(x)` or `x != x`."""
    return equation.primitive.name in ("is_finite", "ne") and len(set(equation.invars)) == 1
