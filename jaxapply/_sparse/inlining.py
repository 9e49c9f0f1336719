"""Opens the calls, loops and branches of a jaxpr through which a table may pass."""

from collections.abc import Callable, Iterable, Sequence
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
    is_differentiated,
    jaxpr_of,
    loop_parts,
    nested,
    new_var,
    opened,
    shape,
)
from .graph import Block, Carried, OpenedLoop, StepGraph, is_tall
from .profit import is_long_vector
from .rules import rule_of


def inlined(
    jaxpr: Any, heights: Iterable[int], is_stack: Callable[[Var], bool] = lambda _: False
) -> StepGraph:
    """The graph of a step whose tables may have any of these heights.

    A value that `is_stack` will be tall once its leading axes are merged, and is treated as such.
    """
    inliner = _Inliner(frozenset(heights), is_stack)
    top = inliner.block(jaxpr)
    return StepGraph(top, inliner.loops, inliner.heights, inliner.constants, inliner.callers)


class _Inliner:
    """Collects the parts of a `StepGraph`, block by block."""

    def __init__(self, heights: frozenset[int], is_stack: Callable[[Var], bool]) -> None:
        self.heights, self._is_stack = heights, is_stack
        self.loops: dict[Equation, OpenedLoop] = {}
        self.constants: dict[Var, Any] = {}
        self.callers: dict[Var, tuple[Equation, ...]] = {}

    def block(self, jaxpr: Any, inputs: Sequence[Var] = ()) -> Block:
        flat = Flat(jaxpr, self._replacement, inputs)
        self.constants |= flat.constants
        self.callers |= flat.callers
        for equation in flat.equations:
            parts = loop_parts(equation, equation.invars)
            if parts and not parts.is_batched and self._any_is_tall(equation.invars):
                self.loops[equation] = self._opened(parts)
        return Block(flat.inputs, flat.equations, flat.outputs)

    def _is_tall(self, var: Var) -> bool:
        return is_tall(var, self.heights) or self._is_stack(var)

    def _any_is_tall(self, variables: Iterable[Var]) -> bool:
        return any(map(self._is_tall, variables))

    def _opened(self, parts: LoopParts[Var]) -> OpenedLoop:
        count = len(parts.starts)
        results = parts.equation.outvars[:count]
        olds = [new_var(x.aval) for x in results]
        slices = [
            new_var(x.aval) for x in opened(parts.body)[0].invars[len(parts.constants) + count :]
        ]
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
        if name in _SPELT_OUT and self._any_is_tall(touched):
            return jaxpr_of(partial(_SPELT_OUT[name], **params), operands)
        if name == "optimization_barrier" and self._any_is_tall(operands):
            return jaxpr_of(self._barrier, operands)
        if name == "cond":
            return _both_ways(equation) if self._hides_a_table(equation) else None
        inner = body(equation)
        if inner is None or params.get("kind", "fuse") != "fuse":
            return None
        if "prevent_cse" in params:
            return self._recomputed(equation) if self._any_is_tall(touched) else None
        # A flattened table has a multiple of its height.
        sizes = {n for x in touched for n in shape(x)[:1] if isinstance(n, int)}
        if any(n % height == 0 for n in sizes for height in self.heights):
            return inner
        if any(self._is_stack(x) or is_long_vector(x) for x in touched):
            return inner
        is_light = name == "jit" and all(rule_of(x).is_light for x in opened(inner)[0].eqns)
        return inner if is_light else None

    def _hides_a_table(self, cond: Equation) -> bool:
        """Whether a `cond` is worth computing both ways, for the sake of a table inside it."""
        if self._any_is_tall(cond.outvars):
            return True
        if not self._any_is_tall(cond.invars):
            return False
        inside = list(nested([cond]))
        looked_up = (x.invars[0] for x in inside if x.primitive.name in ("gather", "dynamic_slice"))
        # The `cond` of such a lookup's gradient has a tall result, and goes both ways in any case.
        trains_a_table = is_differentiated(cond) and self._any_is_tall(looked_up)
        return trains_a_table or all(map(_is_cheap, inside))

    def _barrier(self, *operands: Array) -> list[Array]:
        """An `optimization_barrier` that tall values go around, since they may never be built."""
        types = [jax.typeof(x) for x in operands]
        waits = [
            isinstance(x, jax.core.ShapedArray) and not self._is_tall(new_var(x)) for x in types
        ]
        late = iter(lax.optimization_barrier([x for i, x in enumerate(operands) if waits[i]]))
        return [next(late) if waits[i] else x for i, x in enumerate(operands)]

    def _recomputed(self, checkpoint: Equation) -> Any:
        """The body of a `checkpoint`, behind the barrier that makes XLA compute it again."""
        inner = body(checkpoint)
        if not (checkpoint.params["differentiated"] and checkpoint.params["prevent_cse"]):
            return inner
        return jaxpr_of(lambda *x: evaluate(inner, *self._barrier(*x)), checkpoint.invars)


def _tested(parts: LoopParts[Var], olds: list[Var]) -> list[Var]:
    """Those of the carried values that the condition of a `while_loop` reads."""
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


def _as_concatenation(*arrays: Array, axis: int) -> list[Array]:
    return [lax.concatenate([lax.expand_dims(x, [axis]) for x in arrays], axis)]


# Primitives that need no rule, because they can be spelt out in others.
_SPELT_OUT: dict[str, Callable[..., list[Array]]] = {
    "split": _as_slices,
    "unstack": _as_indices,
    "stack": _as_concatenation,
}
