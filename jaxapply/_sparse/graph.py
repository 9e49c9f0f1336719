"""A traced step as plain equations, with the calls and branches that hide a table opened."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import jax
from jax import Array, lax

from .._jaxpr import Equation, Flat, Var, body, evaluate, nested, opened, shape
from .idle import COPIES
from .loops import Loop
from .rules import is_light, is_numeric


class Graph:
    """A step whose tables may have any of these `heights`.

    Attributes:
        top: The equations outside all loops.
        loops: The loops that have a tall operand. Their bodies share the dictionaries of `top`.
    """

    def __init__(self, jaxpr: Any, heights: Collection[int]) -> None:
        self.heights = heights
        self.loops: dict[Equation, Loop] = {}
        self._origins: dict[Var, Var] = {}
        self.top = Flat(jaxpr, self._expand)
        self.maker, self.callers = self.top.maker, self.top.callers
        self.constants = self.top.constants
        for loop in self.loops.values():
            self.maker |= loop.body.maker
            self.callers |= loop.body.callers
            self.constants |= loop.body.constants

    def is_tall(self, var: Var) -> bool:
        return bool(shape(var)) and shape(var)[0] in self.heights and is_numeric(var)

    def origin(self, var: Var) -> Var:
        """The variable of which `var` is a copy, a cast, or the value in or after a loop."""
        return self._origins.get(var, var)

    def users(self, variables: Iterable[Var]) -> list[Equation]:
        """The equations that read any of these. Only its body can read a loop's constant."""
        wanted, found = set(variables), []
        for scope in self.top, *(x.body for x in self.loops.values()):
            for equation in scope.equations:
                loop = self.loops.get(equation)
                read = [*loop.starts, *loop.others, *loop.body.outputs] if loop else equation.invars
                found += [] if wanted.isdisjoint(read) else [equation]
        return found

    def _expand(self, equation: Equation) -> Any:
        name, operands, results = equation.primitive.name, equation.invars, equation.outvars
        if name == "select_n" and len(set(operands[1:])) == 1:
            return _traced(lambda *x: x[1:2], operands)
        if name == "split" and equation.params["axis"] and self.is_tall(operands[0]):
            return _traced(partial(_sliced, **equation.params), operands)
        if (inner := self._inside(equation)) is not None:
            return inner
        if name in ("scan", "while") and any(map(self.is_tall, operands)):
            self.loops[equation] = loop = Loop(equation)
            for start, *later in zip(loop.starts, loop.carries, loop.results, strict=True):
                self._origins |= dict.fromkeys(later, self.origin(start))
            loop.flatten(self._expand)
            return None
        fills = name == "broadcast_in_dim" and not shape(operands[0])
        if fills or name in COPIES or name == "convert_element_type":
            self._origins[results[0]] = self.origin(operands[0])
        return None

    def _inside(self, equation: Equation) -> Any:
        """The jaxpr to put in place of a call or a choice, if a table may pass through it."""
        params, inner = equation.params, body(equation)
        touched = [*equation.invars, *equation.outvars]
        if equation.primitive.name == "cond":
            seen = touched if all(map(_is_cheap, nested([equation]))) else equation.outvars
            return _both_ways(equation) if any(map(self.is_tall, seen)) else None
        if inner is None or params.get("kind", "fuse") != "fuse":
            return None
        if "prevent_cse" in params:
            return self._recomputed(equation) if any(map(self.is_tall, touched)) else None
        # A flattened table has a multiple of its height.
        sizes = {n for x in touched for n in shape(x)[:1] if isinstance(n, int)}
        if any(n % height == 0 for n in sizes for height in self.heights):
            return inner
        light = equation.primitive.name == "jit" and all(map(is_light, opened(inner)[0].eqns))
        return inner if light else None

    def _recomputed(self, equation: Equation) -> Any:
        """The body of a `checkpoint`, behind the barrier that makes XLA compute it again."""
        if not (equation.params["differentiated"] and equation.params["prevent_cse"]):
            return body(equation)
        held = [
            isinstance(x.aval, jax.core.ShapedArray) and not self.is_tall(x)
            for x in equation.invars
        ]

        def recompute(*operands: Array) -> Any:
            pairs = list(zip(operands, held, strict=True))
            late = iter(lax.optimization_barrier([x for x, waits in pairs if waits]))
            arguments = [next(late) if waits else x for x, waits in pairs]
            return evaluate(body(equation), *arguments)

        return _traced(recompute, equation.invars)


def _is_cheap(equation: Equation) -> bool:
    """Whether it makes at most one pass over its operands, as the parts of a norm do."""
    return is_light(equation) or equation.primitive.name in ("cond", "jit", "reduce_sum")


def _both_ways(equation: Equation) -> Any:
    """A `cond` that computes all its branches and selects one, unless that could be noticed."""
    risky = any(x.primitive.name in ("while", "pure_callback") for x in nested([equation]))
    if risky or equation.effects or equation.params.get("branches_platforms"):
        return None

    def choose(index: Array, *operands: Array) -> Any:
        branches = equation.params["branches"]
        chosen, *others = (evaluate(x, *operands) for x in branches)
        for number, other in enumerate(others, 1):
            taken = index == number
            chosen = [lax.select(taken, *pair) for pair in zip(other, chosen, strict=True)]
        return chosen

    return _traced(choose, equation.invars)


def _sliced(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    bounds = pairwise(accumulate(sizes, initial=0))
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in bounds]


def _traced(function: Callable[..., Any], operands: Sequence[Var]) -> Any:
    return jax.make_jaxpr(function)(*(x.aval for x in operands))
