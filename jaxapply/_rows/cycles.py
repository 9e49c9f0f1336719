"""Finds the parameters for which an optimizer spreads one step over several calls.

Such an optimizer has a counter that goes round. In some calls of each round, a gradient enters a
slot and not the update, and a later call reads that slot. A row that is stepped only in the calls
that use it would miss that later call. This is read from the traced step, so it holds for a user's
own accumulator as it does for `optax.MultiSteps`, however either is wrapped.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr

from .._core import checks
from .._core.dataflow import Dataflow, TreeTrace, operation
from .._core.paths import ends_with, leaves_by_path, path_strings
from .._core.types import Tree
from .._jaxpr import Equation, Var, dtype, reachable, shape

_JITTED_DIVISIONS = "remainder", "floor_divide"
_COPIES = {"copy", "stop_gradient", "convert_element_type", "pvary", "reshard"}
_COPIES |= {"broadcast_in_dim", "reshape", "squeeze"}
_ARITHMETIC: Mapping[str, Callable[..., Any]] = {
    "not": operator.not_,
    "neg": operator.neg,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "clamp": lambda low, x, high: min(max(x, low), high),
}

# SAM applies each gradient at once, and takes that move back in a later call.
_UNDOING_STATES = ("SAMState",)
_ACCUMULATING_STATES = "MultiStepsState", "ApplyEvery", "AccumulationState"


def spread_over_calls(
    update: Callable[[Tree, Any], tuple[Tree, Any]], grads: Tree, state: Any
) -> list[KeyPath]:
    """The paths of the gradients with rows whose step `update(grads, state)` may leave open."""
    try:
        held = _Step(TreeTrace.of(lambda both: update(*both), (grads, state))).held_back()
    except (TypeError, ValueError, IndexError):  # It needs values, so only its state can tell.
        held = _with_a_slot_in(_ACCUMULATING_STATES, grads, state)
    return held + _with_a_slot_in(_UNDOING_STATES, grads, state)


def refusal(op: str, path: KeyPath, remedy: str) -> ValueError:
    """The error for a path from `spread_over_calls`. Its `remedy` leads up to that of a scan."""
    wanted = (
        f"finish each step in one call, since the next batch has other rows ({remedy} add up the "
        "gradients of the micro-batches in a `lax.scan` inside one step)"
    )
    found = f"one that takes several calls for `params{keystr(path)}`"
    return ValueError(checks.must(op, "tx", wanted, found))


def _with_a_slot_in(names: tuple[str, ...], grads: Tree, state: Any) -> list[KeyPath]:
    """The paths of the gradients that have a slot in a part of `state` of one of these types."""

    def is_named(node: Any) -> bool:
        return type(node).__name__ in names

    parts = [x for x in jax.tree.leaves(state, is_named) if is_named(x)]
    parts = [getattr(x, "cache", x) for x in parts]  # SAM in one call keeps no weights there.
    slots = leaves_by_path(parts).items()
    return [
        path
        for (path, grad), (own, slot) in product(jax.tree.leaves_with_path(grads), slots)
        if np.ndim(grad) and ends_with(own, path_strings(path)) and np.shape(slot) == np.shape(grad)
    ]


class _Value(NamedTuple):
    """What is known of a variable.

    Attributes:
        number: The value of all its elements, or None.
        sources: The gradients and slots from which it is computed, other than through a scalar.
    """

    number: Any = None
    sources: frozenset[Var] = frozenset()


class _Step:
    """The trace of a function from `(grads, state)` to `(updates, state)`."""

    def __init__(self, trace: TreeTrace) -> None:
        self._flow = flow = Dataflow(trace.jaxpr, _JITTED_DIVISIONS)
        inputs = dict(zip(trace.argument.paths(), flow.inputs, strict=True))
        outputs = dict(zip(trace.result.paths(), flow.outputs, strict=True))
        pairs = [(path, old, outputs[path]) for path, old in inputs.items() if path in outputs]
        self._updates = {path[1:]: (old, new) for path, old, new in pairs if path[0].idx == 0}
        self._successors = {old: new for path, old, new in pairs if path[0].idx == 1}

    def held_back(self) -> list[KeyPath]:
        """The paths of the gradients that some call of a round keeps for a later one."""
        tests = self._tests_of_the_round()
        if not tests:
            return []
        usual, held = self._values({}), []
        for test, answer in product(tests, (False, True)):
            values = self._values({test: answer})
            for path, (grad, update) in self._updates.items():
                read = usual[update].sources
                slots = (self._successors[x] for x in read if x in self._successors)
                is_left_out = grad in read and grad not in values[update].sources
                if is_left_out and any(grad in values[x].sources for x in slots):
                    held.append(path)
        return held

    def _tests_of_the_round(self) -> list[Var]:
        """The booleans that tell where a counter that goes round is, and read no array."""
        flow = self._flow
        arrays = [x for x in flow.inputs if shape(x)]
        from_arrays = set(reachable(arrays, self._results_from))
        counters = {new: old for old, new in self._successors.items() if not shape(old)}

        def now_or_in_the_next_call(var: Var) -> list[Var]:
            return [*self._scalars_from(var), *([counters[var]] if var in counters else [])]

        wrapped = [y for x in flow.equations if self._wraps_around(x) for y in self._phases(x)]
        resets = [x for new, old in counters.items() for x in self._tests_between(old, new)]
        starts = [x for x in wrapped + resets if x not in from_arrays and not shape(x)]
        periodic = reachable(starts, now_or_in_the_next_call)
        return [x for x in periodic if dtype(x) == jnp.bool_ and x not in from_arrays]

    def _wraps_around(self, equation: Equation) -> bool:
        """Whether this is `count % k`, `count // k` or `count & k`, where a round has two calls."""
        name = operation(equation)
        if name in ("rem", *_JITTED_DIVISIONS):
            return self._flow.number(equation.invars[1]) != 1
        return name in ("and", "div") and jnp.issubdtype(dtype(equation.outvars[0]), jnp.integer)

    def _phases(self, equation: Equation) -> list[Var]:
        """What goes round after it. A quotient only grows, until it meets the count again."""
        if operation(equation) not in ("div", "floor_divide"):
            return [equation.outvars[0]]
        flow = self._flow
        varying = set(reachable(flow.inputs, self._results_from))
        later = reachable([equation.outvars[0]], self._scalars_from)
        return [x for x in later if len(varying.intersection(flow.operands(x))) > 1]

    def _tests_between(self, counter: Var, successor: Var) -> Iterator[Var]:
        """The tests of a counter that decide its own next value, as one that resets it does."""
        needed = set(reachable([successor], self._flow.operands))
        for var in reachable([counter], self._scalars_from):
            if var in needed and dtype(var) == jnp.bool_ and not self._guards_overflow(var):
                yield var

    def _guards_overflow(self, test: Var) -> bool:
        """Whether it compares with the largest integer, as `optax.safe_increment` does."""
        integers = (x for x in self._flow.operands(test) if jnp.issubdtype(dtype(x), jnp.integer))
        return any(self._flow.number(x) == jnp.iinfo(dtype(x)).max for x in integers)

    def _results_from(self, var: Var) -> list[Var]:
        return [x for equation in self._flow.readers[var] for x in equation.outvars]

    def _scalars_from(self, var: Var) -> list[Var]:
        return [x for x in self._results_from(var) if not shape(x)]

    def _values(self, answers: Mapping[Var, bool]) -> dict[Var, _Value]:
        """What is known of each variable in a call whose tests give these answers."""
        flow = self._flow
        values = {x: _Value(flow.number(x)) for x in flow.constants}
        values |= {x: _Value(None, frozenset([x] if shape(x) else [])) for x in flow.inputs}
        values |= {x: _Value(answer) for x, answer in answers.items()}
        for equation in flow.equations:
            value = _result(equation, [values[x] for x in equation.invars])
            for var in equation.outvars:
                values.setdefault(var, value if shape(var) else _Value(value.number))
        return values


def _result(equation: Equation, operands: list[_Value]) -> _Value:
    """What is known of an equation's results."""
    name, numbers = equation.primitive.name, [x.number for x in operands]
    if name == "select_n" and numbers[0] is not None:
        return operands[1:][int(numbers[0])]
    if name in ("mul", "and") and 0 in numbers:
        return _Value(0)
    if name == "div" and numbers[0] == 0:
        return _Value(0)
    if name == "or" and any(x is True for x in numbers):
        return _Value(True)
    if name in _COPIES:
        return operands[0]
    if name in _ARITHMETIC and all(x is not None and math.isfinite(x) for x in numbers):
        return _Value(_ARITHMETIC[name](*numbers))
    return _Value(None, frozenset().union(*(x.sources for x in operands)))
