"""Opens the calls, loops and branches of a jaxpr through which a table may pass."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import jax
from jax import Array, lax

from .._jaxpr import (
    Equation,
    Flat,
    LoopParts,
    Var,
    body,
    evaluate,
    jaxpr_of,
    loop_parts,
    nested,
    new_var,
    opened,
    shape,
)
from .graph import Block, Carried, OpenedLoop, StepGraph, is_tall
from .rules import rule_of


def inlined(jaxpr: Any, heights: Iterable[int]) -> StepGraph:
    """The graph of a step whose tables may have any of these heights."""
    inliner = _Inliner(frozenset(heights))
    top = inliner.block(jaxpr)
    return StepGraph(
        top, inliner.loops, inliner.heights, inliner.constants, inliner.callers, inliner.origins
    )


class _Inliner:
    """Collects the parts of a `StepGraph`, block by block."""

    def __init__(self, heights: frozenset[int]) -> None:
        self.heights = heights
        self.loops: dict[Equation, OpenedLoop] = {}
        self.constants: dict[Var, Any] = {}
        self.callers: dict[Var, tuple[Equation, ...]] = {}
        self.origins: dict[Var, Var] = {}

    def block(self, jaxpr: Any, inputs: Sequence[Var] = ()) -> Block:
        flat = Flat(jaxpr, self._replacement, inputs)
        self.constants |= flat.constants
        self.callers |= flat.callers
        for equation in flat.equations:
            parts = loop_parts(equation, equation.invars)
            if parts and not parts.is_batched and self._any_is_tall(equation.invars):
                self.loops[equation] = self._opened(parts)
            elif _keeps_its_operand(equation):
                self._follows(equation.invars[0], equation.outvars[0])
        return Block(flat.inputs, flat.equations, flat.outputs)

    def _follows(self, earlier: Var, later: Var) -> None:
        self.origins[later] = self.origins.get(earlier, earlier)

    def _any_is_tall(self, variables: Iterable[Var]) -> bool:
        return any(is_tall(x, self.heights) for x in variables)

    def _opened(self, parts: LoopParts[Var]) -> OpenedLoop:
        count = len(parts.starts)
        results = parts.equation.outvars[:count]
        olds = [new_var(x.aval) for x in results]
        slices = [
            new_var(x.aval) for x in opened(parts.body)[0].invars[len(parts.constants) + count :]
        ]
        for start, old, result in zip(parts.starts, olds, results, strict=True):
            self._follows(start, old)
            self._follows(start, result)
        block = self.block(parts.body, [*parts.constants, *olds, *slices])
        moments = zip(parts.starts, olds, block.outputs[:count], results, strict=True)
        return OpenedLoop(
            parts, block, [Carried(*x) for x in moments], slices, _tested(parts, olds)
        )

    def _replacement(self, equation: Equation) -> Any:
        """The jaxpr to put in place of an equation, or None to keep it."""
        name, operands, params = equation.primitive.name, equation.invars, equation.params
        touched = [*operands, *equation.outvars]
        if name == "select_n" and len(set(operands[1:])) == 1:
            return jaxpr_of(lambda _, case, *same: [case], operands)
        if name == "split" and params["axis"] and self._any_is_tall(operands):
            return jaxpr_of(partial(_as_slices, **params), operands)
        if name == "unstack" and params["axis"] and self._any_is_tall(operands):
            return jaxpr_of(partial(_as_indices, **params), operands)
        if name == "optimization_barrier" and self._any_is_tall(operands):
            return jaxpr_of(self._barrier, operands)
        if name == "cond":
            is_cheap = all(map(_is_cheap, nested([equation])))
            hides_a_table = self._any_is_tall(touched if is_cheap else equation.outvars)
            return _both_ways(equation) if hides_a_table else None
        inner = body(equation)
        if inner is None or params.get("kind", "fuse") != "fuse":
            return None
        if "prevent_cse" in params:
            return self._recomputed(equation) if self._any_is_tall(touched) else None
        # A flattened table has a multiple of its height.
        sizes = {n for x in touched for n in shape(x)[:1] if isinstance(n, int)}
        if any(n % height == 0 for n in sizes for height in self.heights):
            return inner
        is_light = name == "jit" and all(rule_of(x).is_light for x in opened(inner)[0].eqns)
        return inner if is_light else None

    def _barrier(self, *operands: Array) -> list[Array]:
        """An `optimization_barrier` that tall values go around, since they may never be built."""
        types = [jax.typeof(x) for x in operands]
        waits = [
            isinstance(x, jax.core.ShapedArray) and not is_tall(new_var(x), self.heights)
            for x in types
        ]
        late = iter(lax.optimization_barrier([x for i, x in enumerate(operands) if waits[i]]))
        return [next(late) if waits[i] else x for i, x in enumerate(operands)]

    def _recomputed(self, checkpoint: Equation) -> Any:
        """The body of a `checkpoint`, behind the barrier that makes XLA compute it again."""
        inner = body(checkpoint)
        if not (checkpoint.params["differentiated"] and checkpoint.params["prevent_cse"]):
            return inner
        return jaxpr_of(lambda *x: evaluate(inner, *self._barrier(*x)), checkpoint.invars)


def _keeps_its_operand(equation: Equation) -> bool:
    """Whether it is a copy or a cast, or fills an array with a scalar."""
    name = equation.primitive.name
    fills = name == "broadcast_in_dim" and not shape(equation.invars[0])
    return fills or name == "convert_element_type" or rule_of(equation).is_copy


def _tested(parts: LoopParts[Var], olds: list[Var]) -> list[Var]:
    if parts.test is None:
        return []
    test = opened(parts.test)[0]
    used = {id(x) for equation in test.eqns for x in equation.invars}
    pairs = zip(olds, test.invars[len(parts.test_constants) :], strict=True)
    return [old for old, x in pairs if id(x) in used]


def _is_cheap(equation: Equation) -> bool:
    """Whether it makes at most one pass over its operands, as the parts of a norm do."""
    return rule_of(equation).is_light or equation.primitive.name in ("cond", "jit", "reduce_sum")


def _both_ways(cond: Equation) -> Any:
    """A `cond` that computes all its branches and selects one, unless that could be noticed."""
    is_risky = any(x.primitive.name in ("while", "pure_callback") for x in nested([cond]))
    if is_risky or cond.effects or cond.params.get("branches_platforms"):
        return None

    def choose(index: Array, *operands: Array) -> Any:
        chosen, *others = (evaluate(x, *operands) for x in cond.params["branches"])
        for number, other in enumerate(others, 1):
            is_taken = index == number
            chosen = [lax.select(is_taken, *pair) for pair in zip(other, chosen, strict=True)]
        return chosen

    return jaxpr_of(choose, cond.invars)


def _as_slices(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    bounds = pairwise(accumulate(sizes, initial=0))
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in bounds]


def _as_indices(x: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]
