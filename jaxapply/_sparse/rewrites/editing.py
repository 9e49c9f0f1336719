"""Builds a new graph from an old one, with other equations in place of some."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ..._jaxpr import Equation, Flat, Var, bind, body, jaxpr_of, live, new_var, shape
from ..graph import Block, Carried, OpenedLoop, StepGraph
from ..rules import blocks, rule_of
from ..sharding import on_the_mesh_of, typed_like
from ..stacks import Shape, reshaped


class Replacement(NamedTuple):
    """A `function` from the values of some of the old graph's variables to an equation's results.

    It is given each value in its new shape, and may return each result in any shape that keeps the
    order of the elements. If it returns None, the equation stays.
    """

    operands: Sequence[Var]
    function: Callable[[Mapping[Var, Array]], Sequence[Array] | None]


def edited(
    graph: StepGraph,
    replacement: Callable[[Equation], Replacement | None],
    new_shape: Callable[[Var], Shape] = shape,
) -> StepGraph:
    """The graph with the `replacement` of each equation, and each value in its `new_shape`."""
    replacements = {x: found for x in graph.equations() if (found := replacement(x))}
    variables = (*graph.top.inputs, *graph.constants, *graph.maker)
    if not replacements and all(new_shape(x) == shape(x) for x in variables):
        return graph
    return _Editor(graph, replacements, new_shape).graph()


class _Editor:
    """Collects the parts of the new graph, block by block."""

    def __init__(
        self,
        old: StepGraph,
        replacements: Mapping[Equation, Replacement],
        new_shape: Callable[[Var], Shape],
    ) -> None:
        self._old, self._replacements, self._new_shape = old, replacements, new_shape
        self._new: dict[Var, Var] = {}
        self._constants: dict[Var, Any] = {}
        self._callers: dict[Var, tuple[Equation, ...]] = {}
        self._loops: dict[Equation, OpenedLoop] = {}
        self._equations: list[Equation] = []  # Those of the block at hand.
        self._emitted: ChainMap[Any, Sequence[Var]] = ChainMap()
        self._renamed_call: Callable[..., Equation] = cache(self._renamed)

    def graph(self) -> StepGraph:
        for var, value in self._old.constants.items():
            new = self._declared(var)
            self._constants[new] = (
                value if new is var else np.reshape(np.asarray(value), shape(new))
            )
        inputs = [self._declared(x) for x in self._old.top.inputs]
        self._edit(self._old.top.equations)
        outputs = [self._new[x] for x in self._old.top.outputs]
        top = Block(inputs, live(self._equations, outputs), outputs)
        graph = StepGraph(top, self._loops, self._old.heights, self._constants, self._callers)
        return graph.with_top(top)

    def _declared(self, var: Var) -> Var:
        """The new variable for one that no replacement computes."""
        self._new[var] = var if self._keeps_its_shape(var) else _like(var, self._new_shape(var))
        return self._new[var]

    def _keeps_its_shape(self, var: Var) -> bool:
        return self._new_shape(var) == shape(var)

    def _renamed(self, equation: Equation) -> Equation:
        return equation.replace(invars=[self._new.get(x, x) for x in equation.invars])

    def _edit(self, equations: Sequence[Equation]) -> None:
        for equation in equations:
            if loop := self._old.loops.get(equation):
                self._edit_loop(loop)
            elif equation in self._replacements:
                self._replace(equation, self._replacements[equation])
            elif all(map(self._keeps_its_shape, (*equation.invars, *equation.outvars))):
                self._new.update(zip(equation.outvars, equation.outvars, strict=True))
                self._append(self._renamed(equation), equation)
            else:
                self._replace(equation, Replacement([], lambda _: None))

    def _append(self, equation: Equation, origin: Equation) -> None:
        calls = self._old.callers.get(origin.outvars[0], ()) if origin.outvars else ()
        self._callers |= dict.fromkeys(equation.outvars, tuple(map(self._renamed_call, calls)))
        self._equations.append(equation)

    def _replace(self, equation: Equation, replacement: Replacement) -> None:
        operands = list(dict.fromkeys([*replacement.operands, *equation.invars]))

        def as_written(values: Mapping[Var, Array]) -> list[Array]:
            return bind(equation, *(_in_shape(values[x], shape(x)) for x in equation.invars))

        def results(*arrays: Array) -> list[Array]:
            values = dict(zip(operands, arrays, strict=True))
            with equation.ctx.manager:
                new = replacement.function(values) or as_written(values)
            pairs = zip(new, equation.outvars, strict=True)
            return [typed_like(_in_shape(x, self._new_shape(var)), var) for x, var in pairs]

        new = self._emit(results, [self._new[x] for x in operands], equation)
        self._new.update(zip(equation.outvars, new, strict=True))

    def _emit(
        self, function: Callable[..., Any], operands: Sequence[Var], origin: Equation
    ) -> list[Var]:
        """Appends the equations of a function, which take the place and the line of `origin`.

        A light equation that was emitted before is not emitted again. So a lookup and its gradient
        still share their ids.
        """
        flat = Flat(jaxpr_of(function, operands), _opened_call, operands)
        same = {var: self._constant(var, value) for var, value in flat.constants.items()}
        for equation in flat.equations:
            invars = [same.get(x, x) for x in equation.invars]
            key = _key(equation, invars)
            if key not in self._emitted:
                self._emitted[key] = equation.outvars
                self._append(
                    equation.replace(invars=invars, source_info=origin.source_info), origin
                )
            same.update(zip(equation.outvars, self._emitted[key], strict=True))
        return [same.get(x, x) for x in flat.outputs]

    def _constant(self, var: Var, value: Any) -> Var:
        is_an_index = not shape(var) and np.issubdtype(var.aval.dtype, np.integer)
        (var,) = self._emitted.setdefault((var.aval, int(value)) if is_an_index else var, [var])
        self._constants[var] = value
        return var

    def _reshaped(self, var: Var, sizes: Shape, origin: Equation) -> Var:
        if shape(var) == sizes:
            return var
        return self._emit(lambda x: [_in_shape(x, sizes)], [var], origin)[0]

    def _edit_loop(self, loop: OpenedLoop) -> None:
        """What a loop carries takes its new shape. What it slices or stacks keeps the old one."""
        equation, parts, count = loop.equation, loop.parts, len(loop.carried)

        def as_written(variables: Sequence[Var]) -> list[Var]:
            return [self._reshaped(self._new[x], shape(x), equation) for x in variables]

        def rename(variables: Sequence[Var]) -> None:
            self._new |= {x: self._reshaped(x, self._new_shape(x), equation) for x in variables}

        stacked, test_constants = as_written(parts.stacked), as_written(parts.test_constants)
        outer = self._equations, self._emitted
        self._equations, self._emitted = [], self._emitted.new_child()
        olds = [self._declared(x.old) for x in loop.carried]
        rename(loop.slices)
        self._edit(loop.body.equations)
        news = [self._new[x.new] for x in loop.carried]
        outputs = [*news, *as_written(loop.stacked_outputs)]
        equations = live(self._equations, outputs)
        self._equations, self._emitted = outer

        own = {*olds, *loop.slices, *(x for inner in equations for x in inner.outvars)}
        read = dict.fromkeys([*(x for inner in equations for x in inner.invars), *outputs])
        constants = [x for x in read if x not in own]
        starts = [self._new[x] for x in parts.starts]
        results = [self._declared(x.result) for x in loop.carried]
        new = equation.replace(
            invars=[*test_constants, *constants, *starts, *stacked],
            outvars=[*results, *equation.outvars[count:]],
        )
        self._loops[new] = OpenedLoop(
            replace(
                parts,
                equation=new,
                constants=constants,
                starts=starts,
                stacked=stacked,
                test_constants=test_constants,
            ),
            Block([*constants, *olds, *loop.slices], equations, outputs),
            [Carried(*x) for x in zip(starts, olds, news, results, strict=True)],
            loop.slices,
            [self._new[x] for x in loop.tested],
        )
        self._append(new, equation)
        rename(equation.outvars[count:])


def _in_shape(x: Array, sizes: Shape) -> Array:
    with on_the_mesh_of(jax.typeof(x)):
        return reshaped(x, sizes)


def _like(var: Var, sizes: Shape) -> Var:
    sharding = var.aval.sharding.update(spec=jax.P(*[None] * len(sizes)))
    return new_var(var.aval.update(shape=sizes, sharding=sharding))


def _opened_call(equation: Equation) -> Any:
    return None if blocks.name_of(equation) else body(equation)


def _key(equation: Equation, operands: Sequence[Var]) -> Any:
    """Something that is equal for two equations only if they have the same results."""
    if not (rule_of(equation).is_light or equation.primitive.name == "slice"):
        return equation
    return equation.primitive, *operands, *sorted(equation.params.items())
