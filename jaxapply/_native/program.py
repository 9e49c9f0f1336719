"""What a loop computes, in terms of neither a jaxpr nor LLVM. Equal programs share one loop."""

from typing import NamedTuple

import jax.numpy as jnp

INPUTS = {
    "scalar": "once",
    "array": "in order",
    "table": "at the loop's ids",
    "lookup": "at the ids in another input, with zeros for one outside it",
    "row": "anew for each row",
    "iota": "by counting, with its period as the operand",
    "sum": "by adding up terms, which the operand lists for each row",
    "bag": "by adding up runs of terms, whose length and last term are the operand",
}
"""How a loop reads each kind of input."""


class Node(NamedTuple):
    """One value of a program.

    Attributes:
        name: One of `INPUTS`, or the primitive that computes it.
        dtype: The name of its dtype.
        width: The elements in each of its rows. An operand with only one is repeated along a row.
        operands: Their positions in the program.
        column: Which one to take, if the name is "column".
        period: How long each value lasts and how many there are, for an "iota" along a row. The
            same for the rows of an "array" that has fewer than the loop, where 0 is for no limit.
        ends: For an "iota" in a dense loop, whether its axis is the first, and whether the last.
        value: That of a "scalar" which is part of the program, as the count of a shift is.
        ids: For a "lookup", the position of the input that has them.
        part: For an "array" or a "lookup" that is one vector of a matrix, which and of how many.
        terms: For a "sum" or a "bag", the program that has a row for each term.
    """

    name: str
    dtype: str
    width: int = 1
    operands: tuple[int, ...] = ()
    column: int = 0
    period: tuple[int, ...] = ()
    ends: tuple[bool, ...] = ()
    value: int | None = None
    ids: int = 0
    part: tuple[int, int] = (0, 1)
    terms: "Program | None" = None

    @property
    def itemsize(self) -> int:
        return jnp.dtype(self.dtype).itemsize

    @property
    def stride(self) -> int:
        return self.width * self.itemsize


class Program(NamedTuple):
    """What a loop computes, with every node after its operands.

    The loop has an operand for each input, and after those for the inputs of each node's `terms`.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> dict[int, Node]:
        return {i: x for i, x in enumerate(self.nodes) if x.name in INPUTS}
