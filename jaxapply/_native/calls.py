"""Turns a part of a graph into a call of a loop."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax

from . import loops
from .elementwise import Access, Operation, Program
from .graph import Equation, Graph, Var, dtype, has_rows, shape


def gathering(jaxpr: Any) -> Callable[..., Any] | None:
    """The rewrite of `(table, ids) -> rows`."""
    table, ids = jaxpr.jaxpr.invars
    if not has_rows(table, ids):
        return None
    copy = Program((("table", dtype(table)),), (), (0,))
    name = loops.rows(copy, _width(jaxpr.jaxpr.outvars[0]), "gather")
    return lambda table, ids: jax.ffi.ffi_call(name, jaxpr.out_avals)(ids, table)


def putting(jaxpr: Any) -> None:
    """Marks `(table, ids, rows, *readers) -> table`, which becomes a loop with what feeds it."""


def masking(jaxpr: Any) -> None:
    """Marks `(table, ids, rows) -> rows`, which becomes a loop in the same way."""


class LoopCall:
    """The loop that computes a `cone`, and writes each result over the value that it `replaced`."""

    def __init__(
        self, graph: Graph, replaced: Mapping[Var, Var | None], cone: Mapping[Var, bool]
    ) -> None:
        self.graph, self.results, self.replaced = graph, list(replaced), replaced
        self.ids = graph.ids(self.results[0], putting, masking)
        self.content = graph.content(self.results[0])
        # In the jaxpr's order, so that all the leaves of a model come to the same program.
        self.computed = sorted(filter(cone.get, cone), key=graph.position.__getitem__)
        self.sources = {x: self._source(x) for x in cone if not cone[x]}
        self.inputs = list(dict.fromkeys(self.sources.values()))
        # XLA gives a result the memory of an operand, and each result needs an operand of its own.
        self.aliases: dict[int, int] = {}
        readers: list[Var] = []
        for i, (result, old) in enumerate(replaced.items()):
            if self.ids:
                table, _, _, *earlier = graph.operands(result)
                position, readers = self._input("table", table), readers + earlier
            elif old is not None:
                position = self._input("array", old)
            if old is not None:
                self.aliases[position] = i
        self.reads = [*filter(None, [self.ids]), *(x for _, x in self.inputs), *readers]

    def _source(self, var: Var) -> tuple[Access, Var]:
        """How the loop reads a value that it does not compute, and from where."""
        if shape(var) != shape(self.content):
            return "row" if shape(var) else "scalar", var
        if self.ids and self.graph.ids(var, gathering) is self.ids:
            return "table", self.graph.operands(var)[0]
        return "array", var

    def _input(self, access: Access, var: Var) -> int:
        """The position of such an input that no result has taken, which is added if need be."""
        if (access, var) in self.inputs and self.inputs.index((access, var)) not in self.aliases:
            return self.inputs.index((access, var))
        self.inputs.append((access, var))
        return len(self.inputs) - 1

    def _program(self) -> Program:
        number = {x: self.inputs.index(source) for x, source in self.sources.items()}
        operations: list[Operation] = []
        for var in self.computed:
            operands = tuple(number[x] for x in self.graph.operands(var))
            if self.graph.operations[var] == "identity":
                number[var] = operands[0]
            else:
                number[var] = len(self.inputs) + len(operations)
                operations.append(Operation(self.graph.operations[var], dtype(var), operands))
        inputs = tuple((access, dtype(x)) for access, x in self.inputs)
        outputs = tuple(number[self.graph.content(x)] for x in self.results)
        return Program(inputs, tuple(operations), outputs)

    def equation(self, gathered: Sequence[Var], in_order: bool) -> Equation:
        """The custom call, which comes after XLA has `gathered` other rows from its tables."""
        program, width = self._program(), _width(self.content)
        if self.graph.ids(self.results[0], masking):
            name = loops.rows(program, width, "gather")
        elif self.ids:
            name = loops.rows(program, width, "in order" if in_order else "update")
        elif any(access == "row" for access, _ in self.inputs):
            name = loops.rows(program, width, "all")
        else:
            name = loops.dense(program)
        # Unless it can see from the operands that those reads come first, XLA copies the tables.
        earlier = [x for x in gathered if self.graph.operands(x)[0] in self.replaced.values()]
        operands: list[Any] = [*self.reads, *earlier]
        aliases = tuple((i + bool(self.ids), j) for i, j in self.aliases.items())
        avals = (tuple(x.aval for x in part) for part in (operands, self.results))
        return _custom_call(name, *avals, aliases).replace(invars=operands, outvars=self.results)


def _width(rows: Var) -> int:
    return math.prod(shape(rows)[1:])


@lru_cache(maxsize=1024)
def _custom_call(name: str, operands: Any, results: Any, aliases: Any) -> Equation:
    call = jax.ffi.ffi_call(name, results, input_output_aliases=dict(aliases))
    return jax.make_jaxpr(call)(*operands).eqns[-1]
