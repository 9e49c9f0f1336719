"""Turns a part of a graph into a call of a loop."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from .._jaxpr import Equation, Var, new_var, opened, shape
from . import hashing, loops
from .graph import Graph
from .moves import Mask, Put, Sums, Take
from .operations import WIDEST, dtype, has_rows, width
from .program import Node, Program
from .readers import unordered_readers
from .terms import Total

_CACHED = 2**18  # The elements of a table whose rows a loop need not request ahead.


def gathering(jaxpr: Any) -> Callable[..., Any] | None:
    """The rewrite of a lone `Take`."""
    (table, ids), (rows,) = opened(jaxpr)[0].invars, opened(jaxpr)[0].outvars
    if not has_rows(table, ids):
        return None
    name = loops.rows(Program((Node("table", dtype(table), width(rows)),), (0,)), "gather")
    return lambda table, ids: jax.ffi.ffi_call(name, jaxpr.out_avals)(ids, table)


class LoopCall:
    """The loop that writes each of some results over the value that it `replaced`.

    Their `cone` is the values that they depend on, each with whether the loop computes or reads it.
    """

    def __init__(
        self,
        graph: Graph,
        replaced: Mapping[Var, Var | None],
        cone: Mapping[Var, bool],
        totals: Mapping[Var, Total],
    ) -> None:
        self.graph, self.results, self.replaced = graph, list(replaced), replaced
        self.visit = graph.visits.get(self.results[0])
        self.ids = self.visit.ids if self.visit else None
        # A dense loop has no rows, so it reads a total that another loop has stored.
        alone = self.results[0] in totals
        self.totals = {x: totals[x] for x in cone if x in totals and (alone or self._adds_up(x))}
        self.by_rows = bool(self.ids or self.totals) or len({shape(x) for x in cone} - {()}) > 1
        self.by_rows |= any(map(graph.repeats_a_row, cone))
        # In the jaxpr's order, so that all the leaves of a model come to the same program.
        self.computed = sorted(filter(cone.get, cone), key=graph.position.__getitem__)
        self.inputs: list[tuple[Node, Var]] = []
        # XLA gives a result the memory of an operand, and each result needs an operand of its own.
        self.aliases: dict[int, int] = {}
        self.sources = {x: self._input(*self._source(x)) for x in cone if not cone[x]}
        readers: list[Var] = []
        for i, (result, old) in enumerate(replaced.items()):
            if visit := graph.visits.get(result):
                node = self._node("table", visit.rows)._replace(dtype=dtype(visit.table))
                position = self._input(node, visit.table)
                readers += visit.readers if isinstance(visit, Put) else ()
            elif old is not None:
                position = self._input(self._node("array", old), old)
            if old is not None:
                self.aliases[position] = i
        self.operands = [*filter(None, [self.ids]), *(x for _, x in self.inputs)]
        self.operands += [x for total in self.totals.values() for x in total.reads] + readers
        self.reads = self.operands + [x.places for x in self.totals.values() if x.places]

    def _adds_up(self, var: Var) -> bool:
        sums = self.graph.move(var, Sums)
        return bool(sums and self.ids and shape(var)[0] == shape(self.ids)[0])

    def _looks_up(self, take: Take) -> bool:
        """Whether the ids of `take` lie in a table of this loop, and its own table is small."""
        ids = self.graph.move(take.ids, Take)
        small = math.prod(shape(take.table)) <= _CACHED and width(take.table) <= WIDEST
        return bool(ids and ids.ids is self.ids) and small

    def _node(self, name: str, var: Var, operands: tuple[int, ...] = (), column: int = 0) -> Node:
        # A dense loop has no use for widths, and without them it serves leaves of every shape.
        return Node(name, dtype(var), width(var) if self.by_rows else 1, operands, column)

    def _source(self, var: Var) -> tuple[Node, Var]:
        """How the loop reads a value that it does not compute, and from where."""
        if (take := self.graph.move(var, Take)) and take.ids is self.ids:
            return self._node("table", var), take.table
        if take and self._looks_up(take):
            ids = self._input(*self._source(take.ids))
            return self._in_its_matrix(self._node("lookup", var)._replace(ids=ids), take.table)
        if total := self.totals.get(var):
            return total.node, total.operand
        if shape(var) and shape(var)[0] != shape(self.graph.content(self.results[0]))[0]:
            return self._node("row", var), var
        if self.graph.repeats_a_row(var):
            return self._node("row", var), self.graph.operands(var)[0]
        if period := self.graph.period(var):
            axis, node = self.graph.maker[var].params["dimension"], self._node("iota", var)
            if self.by_rows:
                node = node._replace(period=period if axis else ())
            else:
                node = node._replace(ends=(axis == 0, axis == len(shape(var)) - 1))
            return node, self.graph.constant(np.array(period, np.int64).view(np.int32))
        if (count := self.graph.unsigned.get(var, 32)) < 32:  # A constant shift is quicker.
            return self._node("scalar", var)._replace(value=count), var
        return self._in_its_matrix(self._node("array" if shape(var) else "scalar", var), var)

    def _in_its_matrix(self, node: Node, var: Var) -> tuple[Node, Var]:
        """An input, which is read where it lies if it is one vector of a matrix."""
        matrix, position = self.graph.part(var) or (None, 0)
        overwritten = {x.aval.size for x in self.replaced.values() if x}  # In any shape.
        if matrix is None or matrix.aval.size in overwritten:
            return node, var
        return node._replace(part=(position, shape(matrix)[0])), matrix

    def _input(self, node: Node, var: Var) -> int:
        """The position of such an input that no result has taken, which is added if need be."""
        if (node, var) in self.inputs and self.inputs.index((node, var)) not in self.aliases:
            return self.inputs.index((node, var))
        self.inputs.append((node, var))
        return len(self.inputs) - 1

    def _program(self) -> Program:
        graph, nodes = self.graph, [node for node, _ in self.inputs]
        number = dict(self.sources)
        for var in self.computed:
            name = graph.operations.get(var) or graph.row_operations[var]
            column = graph.maker[var].params["start_indices"][1] if name == "column" else 0
            number[var] = len(nodes)
            nodes.append(
                self._node(name, var, tuple(number[x] for x in graph.operands(var)), column)
            )
        return Program(tuple(nodes), tuple(number[graph.content(x)] for x in self.results))

    def equations(self, earlier: Collection[Var], in_order: bool) -> list[Equation]:
        """The custom calls. XLA can see that the loop comes after the `earlier` values."""
        program = self._program()
        if isinstance(self.visit, Mask):
            name = loops.rows(program, "gather")
        elif self.ids:
            name = loops.rows(program, "in order" if in_order else "update")
        else:
            name = loops.rows(program, "all") if self.by_rows else loops.dense(program)
        aliases = tuple((i + bool(self.ids), j) for i, j in self.aliases.items())
        operands = [*self.operands, *earlier]
        if not self.ids:
            return [*self._listings(), _after_readers(name, operands, self.results, aliases)]
        return [*self._listings(), *self._in_place_call(name, operands, aliases)]

    def _listings(self) -> list[Equation]:
        """The calls that list the terms of each sum."""
        listed = [(x.places, x.operand) for x in self.totals.values() if x.places]
        return [_call(hashing.lists(), [places], [operand]) for places, operand in listed]

    def _in_place_call(self, name: str, operands: list[Var], aliases: Any) -> list[Equation]:
        """The call of a row loop, which writes a reshaped table in the shape that it had before.

        The elements lie in the same order, but XLA would copy a table between the two.
        """
        results, reshapes = list(self.results), []
        for position, result in aliases:
            reshape = self.graph.maker.get(operands[position])
            if (
                reshape
                and reshape.primitive is jax.lax.reshape_p
                and not reshape.params["dimensions"]
            ):
                operands[position] = reshape.invars[0]
                results[result] = new_var(reshape.invars[0].aval)
                ends = {"invars": [results[result]], "outvars": [self.results[result]]}
                reshapes.append(reshape.replace(**ends))
        return [_call(name, operands, results, aliases), *reshapes]


def _call(name: str, operands: list[Var], results: list[Var], aliases: Any = ()) -> Equation:
    avals = (tuple(x.aval for x in part) for part in (operands, results))
    return _custom_call(name, *avals, aliases).replace(invars=operands, outvars=results)


@lru_cache(maxsize=1024)
def _custom_call(name: str, operands: Any, results: Any, aliases: Any) -> Equation:
    call = jax.ffi.ffi_call(name, results, input_output_aliases=dict(aliases))
    return jax.make_jaxpr(call)(*operands).eqns[-1]


def _after_readers(name: str, operands: list[Var], results: list[Var], aliases: Any) -> Equation:
    """Like `_call`, and it waits for whatever else reads the operands that it overwrites."""
    params = {"name": name, "aliases": aliases, "types": tuple(x.aval for x in results)}
    return _call(name, operands, results, aliases).replace(primitive=_dense_loop_p, params=params)


def _lower_dense_loop(context: Any, *operands: Any, name: str, aliases: Any, types: Any) -> Any:
    overwritten = [operands[position] for position, _ in aliases]
    readers = unordered_readers(context.module_context, overwritten, operands)
    # Of an operand's type, the lowering needs only the rank, for its layout.
    stand_ins = [jax.core.ShapedArray(tuple(x.type.shape), np.float32) for x in readers]
    context = context.replace(avals_in=[*context.avals_in, *stand_ins])
    lower = jax.ffi.ffi_lowering(name, operand_output_aliases=dict(aliases))
    return lower(context, *operands, *readers)


_dense_loop_p = core.Primitive("dense_loop")
_dense_loop_p.multiple_results = True
_dense_loop_p.def_abstract_eval(lambda *_, types, **unused: types)
mlir.register_lowering(_dense_loop_p, _lower_dense_loop, cacheable=False)
