"""What a loop computes, in terms of neither a jaxpr nor LLVM. Equal programs share one loop."""

from typing import NamedTuple

import jax.numpy as jnp

INPUTS = "scalar", "array", "table", "row", "iota"
"""How a loop reads an operand: once, in order, at the ids, anew for each row, or by counting."""


class Node(NamedTuple):
    """One value of a program.

    Attributes:
        name: One of `INPUTS`, or the primitive that computes it.
        dtype: The name of its dtype.
        width: The elements in each of its rows. An operand with only one is repeated along a row.
        operands: Their positions in the program.
        column: Which one to take, if the name is "column".
        period: For an "iota" along a row, how long each value lasts and how many there are.
        ends: For an "iota" in a dense loop, whether its axis is the first, and whether the last.
        value: That of a "scalar" which is part of the program, as the count of a shift is.
    """

    name: str
    dtype: str
    width: int = 1
    operands: tuple[int, ...] = ()
    column: int = 0
    period: tuple[int, ...] = ()
    ends: tuple[bool, ...] = ()
    value: int | None = None

    @property
    def itemsize(self) -> int:
        return jnp.dtype(self.dtype).itemsize

    @property
    def stride(self) -> int:
        return self.width * self.itemsize


class Program(NamedTuple):
    """What a loop computes. The inputs come first, and every node after its operands."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> list[Node]:
        return [x for x in self.nodes if x.name in INPUTS]
