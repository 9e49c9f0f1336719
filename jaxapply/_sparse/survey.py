"""Finds, from types alone, which shapes may be those of tables and what a row of each is.

A table's rows are usually named by its first axis. In a *stack*, such as a hash grid or the tables
of an ensemble, several leading axes name a row, and `rewrites` merges them into one.

This only chooses where to look. A wrong guess costs time, and changes no number.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp

from .._jaxpr import Equation, Var, dtype, literal, loop_parts, nested, opened, reachable, shape
from .bags import may_be_a_bag
from .profit import FEWEST_UNUSED_ROWS, SMALLEST_TABLE, is_profitable
from .rules import access_of
from .rules.rule import has_fixed_sizes, is_numeric
from .rules.windows import Windows, has_windows
from .sharding import is_split
from .stacks import Shape, depth_of, with_height

_LONGEST_PLAIN_ROW = 2**10
"""A lookup that takes only part of a longer row makes its table a stack."""
_LONGEST_UNDIVIDED_ROW = 2**5
"""Such a row is visited whole, even by a lookup that takes only part of it."""
_RESHAPES = "reshape", "squeeze", "broadcast_in_dim"
_REGROUPINGS = "slice", "pad", "concatenate", "split"


@dataclass(frozen=True)
class TableShapes:
    """The shapes of a step that may be those of tables, of their slots or of their gradients.

    Attributes:
        heights: Their numbers of rows.
        stacks: The number of rows of each shape whose leading axes are to be merged.
    """

    heights: frozenset[int]
    stacks: Mapping[Shape, int] = field(default_factory=dict)

    def is_stack(self, var: Var) -> bool:
        return self.merged(var) != shape(var)

    def merged(self, var: Var) -> Shape:
        """The shape of a value with one row for each entry along its first axis."""
        own = shape(var)
        if not self.stacks or not is_numeric(var) or is_split(var) or not _is_fixed(own):
            return own
        if own in self.stacks:
            return with_height(own, self.stacks[own])
        for stack, height in self.stacks.items():  # Its rows may have another shape.
            depth = depth_of(stack, height)
            if depth and own[:depth] == stack[:depth]:
                return with_height(own, height)
        return own

    def without_stacks_of(self, heights: Collection[int]) -> "TableShapes":
        return replace(self, stacks={x: n for x, n in self.stacks.items() if n not in heights})

    def including(self, sizes: Shape, height: int) -> "TableShapes":
        """The shapes with one more, which is known to be that of a table with so many rows."""
        stack = {} if sizes[0] == height else {sizes: height}
        return TableShapes(self.heights | {height}, {**stack, **self.stacks})


class _Visited(NamedTuple):
    """A shape of which an equation visits a few rows, and whether that alone is worth it."""

    shape: Shape
    height: int
    is_worthwhile: bool


def surveyed(jaxpr: Any) -> TableShapes:
    """The shapes of those arrays, given or carried, of which a step may use just a few rows."""
    top = opened(jaxpr)[0]
    equations = list(nested(top.eqns))
    given = {shape(x) for x in (*top.constvars, *top.invars)}
    for loop in filter(None, (loop_parts(x, x.invars) for x in equations)):
        given |= {shape(x) for x in (*loop.constants, *loop.starts)}
    given = set(filter(_is_fixed, given))
    equations = list(filter(has_fixed_sizes, equations))
    links = _links(equations)

    heights = {x[0] for x in _given_zero_gradients(equations, given)}
    stacks: dict[Shape, int] = {}
    for visited in dict.fromkeys(_visited(equations)):
        related = _related(visited, links)
        is_given = any(x in given and math.prod(x) >= SMALLEST_TABLE for x in related)
        has_a_given_height = any(x[:1] == (visited.height,) for x in given)
        # One table of a stack may be too small to be worth it, while the stack is not.
        is_part_of_a_table = is_given and visited.shape not in given
        if is_part_of_a_table or (visited.is_worthwhile and (is_given or has_a_given_height)):
            heights |= set(related.values())
            for sizes, height in related.items():
                if sizes[0] % height and height < 2**31:
                    stacks[sizes] = max(height, stacks.get(sizes, 0))
    return TableShapes(frozenset(heights), stacks)


def _is_fixed(sizes: Shape) -> bool:
    return all(isinstance(n, int) for n in sizes)


def _visited(equations: Sequence[Equation]) -> Iterator[_Visited]:
    for equation in equations:
        name, access = equation.primitive.name, access_of(equation)
        if has_windows(equation):
            table, windows = equation.invars[0], Windows.of(equation)
            depth = _depth(table, windows)
            height, count = math.prod(shape(table)[:depth]), windows.rows(depth)
        elif access and access.is_write:
            table, height, count = access.table, access.height, access.count
        else:
            continue
        is_bag = name == "scatter-add" and access is not None and may_be_a_bag(equation)
        if is_bag and height == shape(table)[0]:
            yield _Visited(shape(table), height, True)
        elif 0 < 2 * count <= height and jnp.issubdtype(dtype(table), jnp.inexact):
            yield _Visited(shape(table), height, is_profitable(table.aval.size, height, count))


def _depth(table: Var, windows: Windows) -> int:
    """How many leading axes of a table had best name a row, for these windows."""
    size, height = table.aval.size, shape(table)[0]
    has_short_rows = size <= _LONGEST_PLAIN_ROW * height
    if has_short_rows and is_profitable(size, height, windows.rows(1)):
        return 1
    whole_rows = max(windows.depth(shape(table)), 1)
    is_short = (math.prod(shape(table)[k:]) <= _LONGEST_UNDIVIDED_ROW for k in range(1, whole_rows))
    return next((k for k, fits in enumerate(is_short, 1) if fits), whole_rows)


def _links(equations: Iterable[Equation]) -> Mapping[Shape, list[Shape]]:
    """For each shape, those of the values that have its rows, under the same numbers or others."""
    links = defaultdict(list)
    for equation in equations:
        for first, second in _linked(equation):
            links[first].append(second)
            links[second].append(first)
    return links


def _linked(equation: Equation) -> list[tuple[Shape, Shape]]:
    name = equation.primitive.name
    pairs = [(shape(x), shape(y)) for x in equation.invars for y in equation.outvars]
    if name in _RESHAPES:
        return [(x, y) for x, y in pairs if math.prod(x) == math.prod(y)]
    if name in _REGROUPINGS:
        return [(x, y) for x, y in pairs if x[1:] == y[1:]]
    if name in ("stack", "unstack"):  # `inlining` spells them out by way of a stack of one.
        wholes_and_parts = (sorted(pair, key=len, reverse=True) for pair in pairs)
        parts = [(whole, part) for whole, part in wholes_and_parts if whole[1:] == part]
        return [(x, (1, *part)) for whole, part in parts for x in (whole, part)]
    if has_windows(equation) and not Windows.of(equation).batch:  # As in `table.at[1:].set(rest)`.
        table, window = shape(equation.invars[0]), shape(Windows.of(equation).values)
        return [(table, window)] if table[1:] == window[1:] else []
    if name in ("reduce_sum", "dot_general"):  # The sum of each example's gradient.
        return [(x, y) for x, y in pairs if x[1:] == y]
    if name == "shard_map":  # Its operands have other shapes inside.
        inputs = opened(equation.params["jaxpr"])[0].invars
        return [(shape(x), shape(y)) for x, y in zip(equation.invars, inputs, strict=True)]
    return []


def _related(visited: _Visited, links: Mapping[Shape, list[Shape]]) -> dict[Shape, int]:
    """The number of rows of a visited shape, and of each large one that is linked to it."""
    size = math.prod(visited.shape)
    row, smallest = size // visited.height, min(size, SMALLEST_TABLE)

    def has_such_rows(sizes: Shape) -> bool:
        elements = math.prod(sizes)
        if elements < smallest or elements % row:
            return False
        return elements // row % sizes[0] == 0 or elements == size

    shapes = reachable([visited.shape], lambda x: filter(has_such_rows, links.get(x, ())))
    return {x: math.prod(x) // row for x in shapes}


def _given_zero_gradients(equations: Iterable[Equation], given: Collection[Shape]) -> set[Shape]:
    """The given shapes that the step fills with zeros, as `grad` does for an unused table."""
    fills = (x for x in equations if x.primitive.name == "broadcast_in_dim")
    shapes = {shape(x.outvars[0]) for x in fills if literal(x.invars[0]) == 0}
    large = (x for x in shapes if x in given and math.prod(x) >= SMALLEST_TABLE)
    return {x for x in large if x[0] >= FEWEST_UNUSED_ROWS}
