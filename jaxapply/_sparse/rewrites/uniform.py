"""Finds the arrays whose elements are all one scalar, which can therefore take any other shape."""

from collections.abc import Iterable, Mapping

from jax import Array

from ..._jaxpr import Var, reachable, shape
from ..graph import StepGraph
from ..rules import rule_of
from ..rules.rule import bind_unplaced, is_numeric
from ..stacks import reshaped


class Uniforms:
    """A graph's values that are made of scalars alone, by broadcasts and element by element."""

    def __init__(self, graph: StepGraph) -> None:
        self._graph, self._computed = graph, set[Var]()
        for equation in graph.equations_in_order():
            is_a_fill = equation.primitive.name == "broadcast_in_dim" and len(equation.invars) == 1
            keeps = is_a_fill or rule_of(equation).is_elementwise
            if keeps and all(x in self for x in equation.invars):
                self._computed.update(x for x in equation.outvars if not _is_single(x))

    def __contains__(self, var: Var) -> bool:
        return var in self._computed or _is_single(var)

    def sources(self, variables: Iterable[Var]) -> list[Var]:
        """All that `scalar` needs for any of these variables."""
        return reachable(
            variables, lambda x: self._graph.operands(x) if x in self._computed else ()
        )

    def scalar(self, var: Var, values: Mapping[Var, Array]) -> Array:
        """The one element of a uniform value, from the `values` of its `sources`."""
        if var not in self._computed:
            return reshaped(values[var], ())
        equation = self._graph.maker[var]
        operands, rule = [self.scalar(x, values) for x in equation.invars], rule_of(equation)
        keeps_its_value = rule.is_copy or not rule.is_elementwise
        return operands[0] if keeps_its_value else bind_unplaced(equation, operands)


def _is_single(var: Var) -> bool:
    return is_numeric(var) and all(isinstance(n, int) and n == 1 for n in shape(var))
