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
    name = loops.rows(
        Program((("table", dtype(table)),), (), (0,)), _width(jaxpr.jaxpr.outvars[0]), "gather"
    )
    return lambda table, ids: jax.ffi.ffi_call(name, jaxpr.out_avals)(ids, table)


def putting(jaxpr: Any) -> None:
    """Marks `(table, ids, rows, *readers) -> table`, which becomes a loop with what feeds it."""


def masking(jaxpr: Any) -> None:
    """Marks `(table, ids, rows) -> rows`, which becomes a loop in the same way."""


class Call:
    """The loop that computes `values`, and writes each result over the value that it `replaced`."""

    def __init__(
        self, graph: Graph, replaced: Mapping[Var, Var | None], values: Mapping[Var, bool]
    ) -> None:
        self.graph, self.results, self.replaced = graph, list(replaced), replaced
        self.ids = graph.ids(self.results[0], putting, masking)
        whole = shape(graph.content(self.results[0]))
        self.computed = sorted((x for x in values if values[x]), key=graph.position.__getitem__)
        self.sources: dict[Var, tuple[Access, Var]] = {}
        for x in values:
            if self.ids and graph.ids(x, gathering) is self.ids and shape(x) == whole:
                self.sources[x] = "table", graph.operands(x)[0]
            elif not values[x]:
                self.sources[x] = (
                    "array" if shape(x) == whole else "row" if shape(x) else "scalar",
                    x,
                )
        self.inputs = list(dict.fromkeys(self.sources.values()))
        self.masks = bool(graph.ids(self.results[0], masking))
        if (
            self.masks
            and (table := graph.operands(self.results[0])[0])
            and ("table", table) not in self.inputs
        ):
            self.inputs.append(("table", table))

        # XLA gives a result the memory of an operand, and each result needs an operand of its own.
        self.aliases: dict[int, int] = {}
        for i, old in enumerate(replaced.values()):
            if old is not None:
                source: tuple[Access, Var] = "table" if self.ids else "array", old
                if source not in self.inputs or self.inputs.index(source) in self.aliases:
                    self.inputs.append(source)
                    self.aliases[len(self.inputs) - 1] = i
                else:
                    self.aliases[self.inputs.index(source)] = i
        readers = (
            [x for result in self.results for x in graph.operands(result)[3:]] if self.ids else []
        )
        self.reads = [*([self.ids] if self.ids else []), *(x for _, x in self.inputs), *readers]

    def program(self) -> Program:
        number = {x: self.inputs.index(source) for x, source in self.sources.items()}
        operations: list[Operation] = []
        for var in self.computed:
            name, operands = (
                self.graph.operations[var],
                tuple(number[x] for x in self.graph.operands(var)),
            )
            if name == "identity":
                number[var] = operands[0]
            else:
                number[var] = len(self.inputs) + len(operations)
                operations.append(Operation(name, dtype(var), operands))
        inputs = tuple((access, dtype(x)) for access, x in self.inputs)
        return Program(
            inputs, tuple(operations), tuple(number[self.graph.content(x)] for x in self.results)
        )

    def equation(self, gathered: Sequence[Var], in_order: bool) -> Equation:
        """The custom call. It takes what XLA has `gathered` from its tables too, but only so that
        it comes later. If XLA could not see that, it would copy the tables.
        """
        program, operands = self.program(), list(self.reads)
        width = _width(self.graph.content(self.results[0]))
        if self.ids:
            name = loops.rows(
                program, width, "gather" if self.masks else "in order" if in_order else "update"
            )
            operands += [x for x in gathered if self.graph.operands(x)[0] in self.replaced.values()]
        elif any(access == "row" for access, _ in self.inputs):
            name = loops.rows(program, width, "all")
        else:
            name = loops.dense(program)
        aliases = tuple((i + bool(self.ids), j) for i, j in self.aliases.items())
        avals = (tuple(x.aval for x in part) for part in (operands, self.results))
        return _custom_call(name, *avals, aliases).replace(invars=operands, outvars=self.results)


def _width(rows: Var) -> int:
    return math.prod(shape(rows)[1:])


@lru_cache(maxsize=1024)
def _custom_call(name: str, operands: Any, results: Any, aliases: Any) -> Equation:
    call = jax.ffi.ffi_call(name, results, input_output_aliases=dict(aliases))
    return jax.make_jaxpr(call)(*operands).eqns[-1]
