"""A traced step as plain equations, which is what the analysis reads."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._core import rounding
from .._jaxpr import Equation, LoopParts, Var, bind_anywhere, dtype, live, outside_all_traces, shape
from .rules import rule_of
from .rules.rule import is_numeric


@dataclass(frozen=True, eq=False)
class Block:
    """Equations in the order in which they run, with no literals and no dead code."""

    inputs: Sequence[Var]
    equations: Sequence[Equation]
    outputs: Sequence[Var]


@dataclass(frozen=True, eq=False)
class Carried:
    """One value that a loop carries, by its variable at each of four moments.

    Attributes:
        start, result: Before the loop and after it.
        old, new: At the start of a round and at its end.
    """

    start: Var
    old: Var
    new: Var
    result: Var


@dataclass(frozen=True, eq=False)
class OpenedLoop:
    """A loop whose body reads what is constant through the variables of the program around it.

    Attributes:
        slices: What a round of a `scan` gets of each stacked operand.
        tested: The values at the start of a round on which a `while_loop`'s condition depends.
    """

    parts: LoopParts[Var]
    body: Block
    carried: Sequence[Carried]
    slices: Sequence[Var]
    tested: Sequence[Var]

    @property
    def equation(self) -> Equation:
        return self.parts.equation

    @property
    def stacked_outputs(self) -> Sequence[Var]:
        """What each round of a `scan` adds to its stacked results."""
        return self.body.outputs[len(self.carried) :]


@dataclass(frozen=True, eq=False)
class StepGraph:
    """A step in which no call hides a *tall* value: one with as many rows as some table.

    Attributes:
        top: The equations outside all loops.
        loops: The loops that have a tall operand, by their equations.
        heights: The numbers of rows of the arrays that may be tables.
        constants: The value of each variable that stands for a literal or a constant.
        callers: For each computed variable, the opened calls that it lay in, innermost first.
    """

    top: Block
    loops: Mapping[Equation, OpenedLoop]
    heights: frozenset[int]
    constants: Mapping[Var, Any]
    callers: Mapping[Var, tuple[Equation, ...]]

    def is_tall(self, var: Var) -> bool:
        return is_tall(var, self.heights)

    def origin(self, var: Var) -> Var:
        """The variable of which `var` is a copy, a cast, or the value in or after a loop."""
        while var in self._earlier:
            var = self._earlier[var]
        return var

    @cached_property
    def _earlier(self) -> Mapping[Var, Var]:
        earlier = {x.outvars[0]: x.invars[0] for x in self.equations() if _keeps_its_operand(x)}
        for carried in (x for loop in self.loops.values() for x in loop.carried):
            earlier[carried.old] = earlier[carried.result] = carried.start
        return earlier

    def rounding_of(self, var: Var) -> Equation | None:
        """The call of our own rounding whose result is `var`, if there is one."""
        calls = self.callers.get(var, ()) if rounding.is_half(var.aval) else ()
        return next((x for x in calls if x.params.get("name") == rounding.NAME), None)

    def blocks(self) -> list[Block]:
        return [self.top, *(x.body for x in self.loops.values())]

    def equations(self) -> Iterator[Equation]:
        """The equations of all the blocks."""
        return (x for block in self.blocks() for x in block.equations)

    def equations_in_order(self, block: Block | None = None) -> Iterator[Equation]:
        """The equations of a block, by default the top one, with each loop's before the loop."""
        for equation in (block or self.top).equations:
            if equation in self.loops:
                yield from self.equations_in_order(self.loops[equation].body)
            yield equation

    def with_top(self, top: Block) -> "StepGraph":
        """The graph that has another top block, and only the loops and the constants of that."""
        equations = list(self.equations_in_order(top))
        loops = {x: self.loops[x] for x in equations if x in self.loops}
        used = {*top.outputs, *(x for equation in equations for x in equation.invars)}
        used |= {x for loop in loops.values() for x in loop.body.outputs}
        constants = {var: x for var, x in self.constants.items() if var in used}
        return replace(self, top=top, loops=loops, constants=constants)

    @cached_property
    def maker(self) -> Mapping[Var, Equation]:
        """The equation that computes each variable that is not an input or a constant."""
        return {var: equation for equation in self.equations() for var in equation.outvars}

    def operands(self, var: Var) -> Sequence[Var]:
        return self.maker[var].invars if var in self.maker else ()

    def made_by(self, var: Var) -> str | None:
        """The name of the primitive that computes a variable, if one does."""
        return self.maker[var].primitive.name if var in self.maker else None

    def is_static(self, var: Var) -> bool:
        """Whether it is computed from constants alone, and so is known before the step runs."""
        return var in self._static

    @cached_property
    def _static(self) -> set[Var]:
        static = set(self.constants)
        for equation in self.equations_in_order():
            is_plain = not equation.effects or rule_of(equation).is_copy
            if is_plain and equation not in self.loops and static.issuperset(equation.invars):
                static.update(equation.outvars)
        return static

    def static_value(self, var: Var) -> np.ndarray:
        """The value of a variable that `is_static`."""
        values = dict(self.constants)
        with outside_all_traces():
            for equation in live(list(self.equations_in_order()), [var], keeps_effects=False):
                operands = [values[x] for x in equation.invars]
                is_copy = rule_of(equation).is_copy
                results = operands if is_copy else bind_anywhere(equation, *operands)
                values.update(zip(equation.outvars, results, strict=False))
        return np.asarray(values[var], dtype(var))

    def first_equal(self, var: Var) -> Var:
        """The first scalar that is plainly computed as `var` is, as each leaf's rate may be."""
        return self._first_equal.get(var, var)

    @cached_property
    def _first_equal(self) -> Mapping[Var, Var]:
        by_recipe: dict[Any, Var] = {}
        first = {
            var: by_recipe.setdefault((var.aval, np.asarray(value).tobytes()), var)
            for var, value in self.constants.items()
            if is_numeric(var) and not shape(var)
        }
        for equation in filter(lambda x: rule_of(x).is_light, self.equations_in_order()):
            if not shape(result := equation.outvars[0]):
                operands = (first.get(x, x) for x in equation.invars)
                recipe = equation.primitive, *equation.params.items(), *operands
                first[result] = by_recipe.setdefault(recipe, result)
        return first

    def users(self, var: Var) -> Sequence[Equation]:
        """The equations that read a variable. Only its body can read a loop's constant."""
        return self._users.get(var, ())

    @cached_property
    def _users(self) -> Mapping[Var, list[Equation]]:
        users = defaultdict(list)
        for equation in self.equations():
            for var in dict.fromkeys(self._read_by(equation)):
                users[var].append(equation)
        return users

    def _read_by(self, equation: Equation) -> Iterable[Var]:
        if loop := self.loops.get(equation):
            parts = loop.parts
            return *parts.starts, *parts.stacked, *parts.test_constants, *loop.body.outputs
        return equation.invars


def _keeps_its_operand(equation: Equation) -> bool:
    """Whether it is a copy or a cast, or fills an array with a scalar."""
    name = equation.primitive.name
    fills = name == "broadcast_in_dim" and not shape(equation.invars[0])
    return fills or name == "convert_element_type" or rule_of(equation).is_copy


def is_tall(var: Var, heights: frozenset[int]) -> bool:
    return bool(shape(var)) and shape(var)[0] in heights and is_numeric(var)
