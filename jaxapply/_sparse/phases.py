"""Tells in which part of a training step an equation lies, since a remedy depends on that.

These are guesses from the flow of data. A wrong one changes the advice, and never a number.
"""

from collections.abc import Iterable
from enum import Enum
from functools import cached_property

from .._jaxpr import Equation, Var, dtype, reachable, shape
from .analysis import Family, RowAnalysis
from .checking import Site
from .graph import StepGraph
from .ledger import formulas
from .rules import Access


class Phase(Enum):
    """A part of a training step, as one table sees it."""

    LOSS = "the loss, or its derivative"
    OPTIMIZER = "between the gradient and the new weights"
    CONSTRAINT = "changes the weights before the loss sees them, or after the update"
    LOGGING = "computes something that no weight depends on"


def site_of(graph: StepGraph, equation: Equation) -> Site:
    callers = graph.callers.get(equation.outvars[0], ()) if equation.outvars else ()
    return Site(equation, callers)


def computed_from(graph: StepGraph, variables: Iterable[Var]) -> list[Var]:
    """These values, and all that their block computes from them."""

    def results(var: Var) -> Iterable[Var]:
        return (x for user in graph.users(var) if var in user.invars for x in user.outvars)

    return reachable(variables, results)


class Phases:
    """The phases of the step of one family.

    Attributes:
        results: The family's members that the step, or a round of a loop, hands on or stores.
    """

    def __init__(self, analysis: RowAnalysis, family: Family) -> None:
        self._analysis, self._graph, self._family = analysis, analysis.graph, family
        self._outputs = [x for block in self._graph.blocks() for x in block.outputs]
        self._outputs += [x for x, taker in analysis.stored if taker.primitive.name == "swap"]
        self.results = [x for x in self._outputs if analysis.family.get(x) is family]

    def of(self, equation: Equation) -> Phase:
        if self._is_in_the_loss(equation):
            return Phase.LOSS
        if not self._trains(equation):
            return Phase.LOGGING
        updated = computed_from(self._graph, (x.outvars[0] for x in self.last_updates))
        is_after = not set(updated).isdisjoint(equation.invars)
        is_outside = is_after or self.comes_before_a_lookup(equation)
        return Phase.CONSTRAINT if is_outside else Phase.OPTIMIZER

    def comes_before_a_lookup(self, equation: Equation) -> bool:
        """Whether rows are looked up in something made of its results, such as a centred table."""
        writes = self._analysis.writes
        tables = {x.table for x in self._analysis.lookups.values() if not writes[x.table]}
        return not tables.isdisjoint(computed_from(self._graph, equation.outvars))

    def has_a_dense_gradient(self) -> bool:
        """Whether the loss gives a gradient to the rows that it does not look up."""
        analysis, makers = self._analysis, self._graph.maker
        sums = (x for x in self._family.members if analysis.writes[x] and x in makers)
        return any(not analysis.idle[x].is_zero and self._is_in_the_loss(makers[x]) for x in sums)

    @cached_property
    def last_updates(self) -> list[Equation]:
        """The additions of a change to the weights, after which no other such addition comes."""
        updates = [x for x in map(self._update_that_makes, self._family.members) if x]
        updated = {x.outvars[0] for x in updates}
        return [x for x in updates if updated.isdisjoint(computed_from(self._graph, x.outvars)[1:])]

    def _update_that_makes(self, var: Var) -> Equation | None:
        """The equation that makes `var`, if it adds something of a gradient to the weights."""
        how = self._analysis.derived.get(var)
        equation = how.equation if isinstance(how, Access) else how
        if equation is None or equation.primitive.name not in ("add", "sub", "scatter-add"):
            return None
        has_the_weights = any(map(self._is_mostly_the_table, equation.invars))
        return equation if has_the_weights and self._analysis.writes[var] else None

    def _is_mostly_the_table(self, var: Var) -> bool:
        """Whether its idle rows keep most of the table's, unlike those of a weight decay."""
        shares = formulas.linear_part(self._analysis.idle[var].formula)
        kept = (self._graph.origin(array) for array, share in shares.items() if share.known > 0.5)
        return not self._tables.isdisjoint(kept)

    @cached_property
    def _tables(self) -> set[Var]:
        """The arrays that are looked up, or the first argument if a linear loss left no lookup."""
        graph = self._graph
        looked_up = {graph.origin(x.table) for x in self._analysis.lookups_of(self._family)}
        if self._analysis.lookups:
            return looked_up
        origins = {graph.origin(x) for x in self._family.members}
        arguments = [x for x in graph.top.inputs if shape(x) == shape(self._family.head)]
        return origins.intersection(arguments[:1])

    def _is_in_the_loss(self, equation: Equation) -> bool:
        return site_of(self._graph, equation).is_differentiated

    def _trains(self, equation: Equation) -> bool:
        """Whether the table or one of its slots is computed from the equation's results."""
        later = set(computed_from(self._graph, equation.outvars))
        return self._has_state(later) or any(map(self._adapts_a_rate, later))

    def _has_state(self, variables: Iterable[Var]) -> bool:
        return any(map(self._is_state, set(self._outputs).intersection(variables)))

    def _adapts_a_rate(self, var: Var) -> bool:
        """Whether it is a new value for a scalar argument on which the table depends."""
        graph = self._graph
        inputs = {x for block in graph.blocks() for x in block.inputs}
        rates = (x for x in graph.operands(var) if x in inputs and x.aval == var.aval)
        return not shape(var) and self._has_state(computed_from(graph, rates))

    def _is_state(self, output: Var) -> bool:
        """Whether a result has a row for each of the table's, or is like one of its small slots."""
        if output in self._analysis.family:
            return shape(output)[0] == shape(self._family.head)[0]
        return any(_have_one_type(output, x) for x in self._small_slots)

    @cached_property
    def _small_slots(self) -> list[Var]:
        """The vectors that the optimizer reads, such as SM3's entry for each column."""

        def before(var: Var) -> Iterable[Var]:
            maker = self._graph.maker.get(var)
            return maker.invars if maker and not self._is_in_the_loss(maker) else ()

        inputs = {x for block in self._graph.blocks() for x in block.inputs}
        return [x for x in reachable(self.results, before) if x in inputs and shape(x)]


def _have_one_type(first: Var, second: Var) -> bool:
    return shape(first) == shape(second) and dtype(first) == dtype(second)
