"""When a visit to some rows is quicker than a pass over their table, as was measured on a CPU."""

from typing import Any

import jax.numpy as jnp

from .._jaxpr import dtype, loop_parts, nested, opened, shape
from .bags import may_be_a_bag
from .rules import access_of

SMALLEST_TABLE = 2**15
"""A smaller array, in elements, is not worth looking at."""


def cost_of_visits(places: int, elements: int) -> int:
    """What it costs to visit so many elements in so many places, where a pass costs 1 for each."""
    return 32 * places + 2 * elements


def is_profitable(table: Any, count: int) -> bool:
    """Whether a visit to so many rows of a table of this type is quicker than a pass over it."""
    cost = cost_of_visits(count, count * (table.size // table.shape[0]))
    return table.size >= max(SMALLEST_TABLE, cost)


def table_heights(jaxpr: Any) -> set[int]:
    """The heights of those arrays, given or carried, of which a step may use just a few rows."""
    top = opened(jaxpr)[0]
    given, heights = [*top.constvars, *top.invars], set()
    for equation in nested(top.eqns):
        name = equation.primitive.name
        if loop := loop_parts(equation, equation.invars):
            given += [*loop.constants, *loop.starts]
        access = access_of(equation)
        if access is None:
            continue
        is_lookup = name != "slice" and jnp.issubdtype(dtype(access.table), jnp.inexact)
        is_few = is_profitable(access.table.aval, access.count)
        is_bag = name == "scatter-add" and may_be_a_bag(equation)
        if is_bag or (is_few and (access.is_write or is_lookup)):
            heights.add(access.height)
    return heights & {n for x in given for n in shape(x)[:1]}
