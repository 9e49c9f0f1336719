"""Finds the sums of rows in a graph, and how a loop can compute their terms without storing them.

A bag adds up a lookup along an axis. Its gradient is a broadcast, which `Sums` adds up by id. In
both, the terms are many times larger than all that they are computed from.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from .._jaxpr import Equation, Var, shape
from . import elementwise
from .graph import Graph
from .moves import Sums, Take
from .operations import WIDEST, dtype, known_name
from .program import Node, Program

Axes = tuple[int, ...]
"""Those axes of the terms along which a value varies. Its elements lie in their order."""

_REARRANGING = {"reshape", "squeeze", "broadcast_in_dim", "copy"}
# Nothing here compares, so it does not matter if XLA computes a term too and rounds it otherwise.
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "select_n", "convert_element_type"}
_DEEPEST = 16  # The equations to look through, in a row.
_NARROWEST = 8  # XLA adds up shorter rows as quickly.


class _Terms:
    """The program for a row of `values`, whose first `depth` axes count the terms.

    Attributes:
        fit: Whether a loop should add up such terms.
        reads: The variable for each input of the `program`.
    """

    def __init__(self, graph: Graph, values: Var, depth: int, looks_up: bool) -> None:
        self._graph, self._shape, self._depth, self._looks_up = (
            graph,
            shape(values),
            depth,
            looks_up,
        )
        self._all = tuple(i for i, n in enumerate(self._shape) if n > 1)
        self._nodes: list[Node] = []
        self._positions: dict[tuple[Var, Axes], int] = {}
        self.width, self.count = math.prod(self._shape[depth:]), math.prod(self._shape[:depth])
        self.fit = 0 < self.count < 2**31 and _NARROWEST <= self.width <= WIDEST
        self.reads: list[Var] = []
        output = self._position(values, self._all, _DEEPEST)
        self.program = Program(tuple(self._nodes), (output,))

    def _position(self, var: Var, axes: Axes, reach: int) -> int:
        if (var, axes) not in self._positions:
            self._positions[var, axes] = self._new(var, axes, reach)
        return self._positions[var, axes]

    def _new(self, var: Var, axes: Axes, reach: int) -> int:
        equation, whole = self._graph.maker.get(var), axes == self._all
        if equation and reach and (name := _operation(equation, whole)):
            views = [self._view(equation, x, axes) for x in equation.invars]
            pairs = [(x, y) for x, y in zip(equation.invars, views, strict=True) if y is not None]
            if len(pairs) == len(views):
                operands = tuple(self._position(*pair, reach - 1) for pair in pairs)
                if name in _REARRANGING:
                    return operands[0]
                return self._add(Node(name, dtype(var), self.width, operands))
        take = self._graph.move(var, Take)
        if take and whole and self._looks_up and shape(take.ids) == (self.count,):
            ids = self._add(Node("array", "int32"), take.ids)
            return self._add(Node("lookup", dtype(var), self.width, ids=ids), take.table)
        if not axes:
            return self._add(Node("scalar", dtype(var)), var)
        batch = [i for i in axes if i < self._depth]
        if not batch:
            return self._add(Node("row", dtype(var), self.width), var)
        run = math.prod(self._shape[batch[-1] + 1 : self._depth])
        length = math.prod(self._shape[i] for i in batch) if batch[0] != self._all[0] else 0
        width = self.width if len(batch) < len(axes) else 1
        return self._add(Node("array", dtype(var), width, period=(run, length)), var)

    def _add(self, node: Node, *read: Var) -> int:
        self._nodes.append(node)
        self.reads += read
        return len(self._nodes) - 1

    def _view(self, equation: Equation, operand: Var, axes: Axes) -> Axes | None:
        """The axes of an operand from those of the result, unless a loop could not read it."""
        result = shape(equation.outvars[0])
        if math.prod(shape(operand)) == math.prod(result):
            return axes
        places = equation.params.get("broadcast_dimensions", range(len(shape(operand))))
        lengths, rest = dict(zip(places, shape(operand), strict=True)), [*axes]
        kept: list[int] = []
        for place, length in enumerate(result):
            group: list[int] = []
            while rest and math.prod(self._shape[i] for i in group) < length:
                group.append(rest.pop(0))
            if math.prod(self._shape[i] for i in group) != length:
                return None
            kept += group if lengths.get(place, 1) > 1 else ()
        batch, row = ([i for i in kept if (i < self._depth) == side] for side in (True, False))
        unbroken = not batch or batch == [i for i in self._all if batch[0] <= i <= batch[-1]]
        whole_rows = math.prod(self._shape[i] for i in row) in (1, self.width)
        return tuple(kept) if unbroken and whole_rows else None


def _operation(equation: Equation, whole: bool) -> str | None:
    """XLA computes whatever is smaller than the terms, which a loop would do again and again."""
    name, result = known_name(equation), equation.outvars[0]
    if name in _REARRANGING:
        order: Sequence[int] = equation.params.get("broadcast_dimensions", ())
        transposes = name == "reshape" and equation.params["dimensions"] is not None
        return None if transposes or list(order) != sorted(order) else name
    known = name in _ARITHMETIC and elementwise.knows(
        name, [*map(dtype, equation.invars)], dtype(result)
    )
    return name if known and whole else None


class Total(NamedTuple):
    """A "sum" or a "bag": its input of a program, and the variables behind that.

    Attributes:
        operand: That of the input. For a sum, it is the lists that are made from the `places`.
        reads: The operands of its terms.
    """

    node: Node
    operand: Var
    reads: list[Var]
    places: Var | None = None


def totals(graph: Graph) -> dict[Var, Total]:
    """The variables that a loop can add up."""
    fit = [x for x in graph.maker if dtype(x) in ("float32", "float64") and 0 not in shape(x)]
    found = {x: _sum(graph, x) or _bag(graph, x) for x in fit}
    return {x: total for x, total in found.items() if total}


def _sum(graph: Graph, var: Var) -> Total | None:
    if not (move := graph.move(var, Sums)) or dtype(move.places) != "int32":
        return None
    terms = _Terms(graph, move.values, len(shape(move.places)), looks_up=False)
    lists = jax.core.ShapedArray((length := shape(var)[0] + terms.count + 2,), np.int32)
    if not terms.fit or length >= 2**31:
        return None
    node = Node("sum", dtype(var), terms.width, terms=terms.program)
    return Total(node, core.Var(lists), terms.reads, move.places)


def _bag(graph: Graph, var: Var) -> Total | None:
    equation = graph.maker[var]
    axes = sorted(equation.params["axes"]) if known_name(equation) == "reduce_sum" else []
    if not axes or axes[-1] - axes[0] >= len(axes):
        return None
    terms = _Terms(graph, equation.invars[0], axes[-1] + 1, looks_up=True)
    if not terms.fit or all(x.name != "lookup" for x in terms.program.nodes):
        return None
    length = terms.count * terms.width // math.prod(shape(var))
    if length > WIDEST:
        return None
    node = Node("bag", dtype(var), terms.width, terms=terms.program)
    return Total(node, graph.constant(np.array([length, terms.count - 1], np.int32)), terms.reads)
