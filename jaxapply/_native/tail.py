"""Finds the elementwise end of a whole step, such as its optimizer, and puts that in a `fuse`.

The tail is what computes each new array from the donated one that it replaces. Apart from those
results, no value of the tail has a user outside it. So nothing is computed both by a loop and by
XLA, which may round it otherwise, and nothing more is stored than the step stored as written.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from .._jaxpr import Equation, Flat, Var, bind, body, opened, reachable, shape
from . import fuse
from .operations import dtype, operation
from .primitive import may_serve

SMALLEST = 2**14
"""The elements of the smallest array that a loop writes more quickly than XLA does."""


class FusedStep(NamedTuple):
    """A step whose tail is in a `fuse`.

    Attributes:
        in_place: For each result that a loop writes over an argument, by position, that argument's.
    """

    jaxpr: Any
    in_place: dict[int, int]


def with_fused_tail(jaxpr: Any, donated: Collection[int]) -> FusedStep | None:
    """The same step with native loops, or None if it would gain nothing from them."""
    types = jaxpr.in_avals
    if opened(jaxpr)[0].is_high or not may_serve(types):
        return None
    large = [i for i in sorted(donated) if types[i].size >= SMALLEST]
    if len(large) < 2:
        return None
    step = _Step(jaxpr, large)
    parts = step.parts()
    if not parts.replaces:
        return None
    with jax.disable_jit(False):
        fused = jax.make_jaxpr(lambda *arrays: step.run(parts, arrays))(*types)
    in_place = {step.outputs.index(x): step.inputs.index(y) for x, y in parts.replaces.items()}
    return FusedStep(fused, in_place)


class _Parts(NamedTuple):
    """The equations of a step in the order in which they run, and what its tail overwrites."""

    before: list[Equation]
    tail: list[Equation]
    after: list[Equation]
    replaces: dict[Var, Var]


class _Step(Flat):
    """A step in which the arguments at some positions are large and may be overwritten."""

    def __init__(self, jaxpr: Any, positions: Sequence[int]) -> None:
        self._shapes = {jaxpr.in_avals[i].shape for i in positions}
        super().__init__(jaxpr, self._opened)
        self._donated = {self.inputs[i] for i in positions}
        self._elementwise = {
            x for x, maker in self.maker.items() if shape(x) in self._shapes and operation(maker)
        }
        self._users: dict[Var, list[Equation]] = defaultdict(list)
        for equation in self.equations:
            for operand in equation.invars:
                self._users[operand].append(equation)

    def _opened(self, equation: Equation) -> Any:
        """The jaxpr of a plain nested `jit` that may be part of the tail, as in `jnp.where`."""
        if equation.primitive.name != "jit" or equation.effects:
            return None
        params = equation.params
        shardings = *params["in_shardings"], *params["out_shardings"]
        layouts = *params["in_layouts"], *params["out_layouts"]
        if any(layouts) or any(isinstance(x, jax.sharding.Sharding) for x in shardings):
            return None
        return body(equation) if any(shape(x) in self._shapes for x in equation.outvars) else None

    def parts(self) -> _Parts:
        """The largest tail that can run all at once, when all that it reads is ready."""
        replaces, allowed, outputs = self._pairs(), self._elementwise, set(self.outputs)
        while True:
            tail = self._private(replaces, allowed)
            before, after = self._around(tail)
            late = {x for equation in after for x in equation.outvars}
            # XLA would have to copy an array that is still needed once the tail has run.
            needed = outputs.union(*(equation.invars for equation in after))
            kept = {x: old for x, old in replaces.items() if x not in late and old not in needed}
            kept = self._in_company(kept, tail)
            if kept == replaces:
                equations = [self.maker[x] for x in self.maker if x in tail]
                return _Parts(before, equations, after, replaces)
            replaces, allowed = kept, allowed - late

    def _cone(self, result: Var, inside: Collection[Var]) -> list[Var]:
        """A result, and the arrays of its shape that it is computed from by way of `inside`."""
        found = reachable([result], lambda x: self.operands(x) if x in inside else ())
        return [x for x in found if shape(x) == shape(result)]

    def _pairs(self) -> dict[Var, Var]:
        """For each result that can have one, a donated array like it that it is computed from.

        A weight is computed from its slots too, so the results with the least choice go first.
        """
        choices = {}
        for result, count in Counter(self.outputs).items():
            if result in self._elementwise and count == 1:
                cone = self._cone(result, self._elementwise)
                choices[result] = [
                    x for x in cone if x in self._donated and dtype(x) == dtype(result)
                ]
        demand = Counter(x for own in choices.values() for x in own)
        pairs: dict[Var, Var] = {}
        for result in sorted(choices, key=lambda x: len(choices[x])):
            if free := [x for x in choices[result] if x in demand]:
                pairs[result] = min(free, key=demand.__getitem__)
                del demand[pairs[result]]
        return pairs

    def _private(self, results: Iterable[Var], allowed: Collection[Var]) -> set[Var]:
        """The `results`, and the `allowed` values that serve only to compute them."""
        found, outputs = set(results), set(self.outputs)
        for var in reversed(self.maker):
            if var in allowed and var not in outputs:
                users = [x.outvars for x in self._users[var]]
                if all(len(x) == 1 and x[0] in found for x in users):
                    found.add(var)
        return found

    def _around(self, tail: set[Var]) -> tuple[list[Equation], list[Equation]]:
        """The equations that can run before a tail, and those that must wait until it is over.

        The second list has those of the tail itself that need something from that list.
        """
        before, after = [], []
        late: set[Var] = set()
        is_effect_late = False  # Effects keep their order.
        for equation in self.equations:
            is_inside = not tail.isdisjoint(equation.outvars)
            waits = any(x in late or (x in tail and not is_inside) for x in equation.invars)
            if waits or (is_effect_late and equation.effects):
                after.append(equation)
                late.update(equation.outvars)
                is_effect_late |= bool(equation.effects)
            elif not is_inside:
                before.append(equation)
        return before, after

    def _in_company(self, replaces: Mapping[Var, Var], tail: set[Var]) -> dict[Var, Var]:
        """Those results that share an array with another. XLA makes one pass for a lone one too."""
        cones = {x: self._cone(x, tail) for x in replaces}
        shares = Counter(x for cone in cones.values() for x in cone)
        return {x: old for x, old in replaces.items() if any(shares[y] > 1 for y in cones[x])}

    def run(self, parts: _Parts, arrays: Sequence[Any]) -> list[Any]:
        values = self.constants | dict(zip(self.inputs, arrays, strict=True))
        _evaluate(parts.before, values)

        def tail(old: list[Any]) -> list[Any]:
            inside = values | dict(zip(parts.replaces.values(), old, strict=True))
            _evaluate(parts.tail, inside)
            return [inside[x] for x in parts.replaces]

        new = fuse(tail, [values[x] for x in parts.replaces.values()])
        values.update(zip(parts.replaces, new, strict=True))
        _evaluate(parts.after, values)
        return [values[x] for x in self.outputs]


def _evaluate(equations: Iterable[Equation], values: dict[Var, Any]) -> None:
    """Adds the results of the equations to the `values`."""
    for equation in equations:
        results = bind(equation, *(values[x] for x in equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
