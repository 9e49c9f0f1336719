"""A traced step as plain equations, which is what the analysis reads."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._jaxpr import Equation, LoopParts, Var, shape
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
        origins: See `origin`.
    """

    top: Block
    loops: Mapping[Equation, OpenedLoop]
    heights: frozenset[int]
    constants: Mapping[Var, Any]
    callers: Mapping[Var, tuple[Equation, ...]]
    origins: Mapping[Var, Var]

    def is_tall(self, var: Var) -> bool:
        return is_tall(var, self.heights)

    def origin(self, var: Var) -> Var:
        """The variable of which `var` is a copy, a cast, or the value in or after a loop."""
        return self.origins.get(var, var)

    def blocks(self) -> list[Block]:
        return [self.top, *(x.body for x in self.loops.values())]

    def equations(self) -> Iterator[Equation]:
        """The equations of all the blocks."""
        return (x for block in self.blocks() for x in block.equations)

    @cached_property
    def maker(self) -> Mapping[Var, Equation]:
        """The equation that computes each variable that is not an input or a constant."""
        return {var: equation for equation in self.equations() for var in equation.outvars}

    def operands(self, var: Var) -> Sequence[Var]:
        return self.maker[var].invars if var in self.maker else ()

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


def is_tall(var: Var, heights: frozenset[int]) -> bool:
    return bool(shape(var)) and shape(var)[0] in heights and is_numeric(var)
