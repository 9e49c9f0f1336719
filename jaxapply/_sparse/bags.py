"""Finds the *bags*: lookups that are only added up, whose rows then need never be stored."""

import math

from .._jaxpr import Equation, shape
from .graph import StepGraph
from .rules import rule_of


def may_be_a_bag(equation: Equation) -> bool:
    """Whether a gather or its gradient has an axis to add along, and many long rows."""
    table, ids = equation.invars[:2]
    count, width = math.prod(shape(ids)[:-1]), math.prod(shape(table)[1:])
    return len(shape(ids)) > 2 and width >= 8 and count * width >= 2**16


def total_of(graph: StepGraph, lookup: Equation) -> Equation | None:
    """The sum that is the only use of a lookup's rows, if they are a bag."""
    if lookup.primitive.name != "gather" or not may_be_a_bag(lookup):
        return None
    block = next(x for x in graph.blocks() if lookup in x.equations)
    rows = lookup.outvars[0]
    while len(graph.users(rows)) == 1 and rows not in block.outputs:
        (user,) = graph.users(rows)
        if user not in block.equations:
            return None
        if user.primitive.name == "reduce_sum":
            is_within_examples = {0, len(shape(rows)) - 1}.isdisjoint(user.params["axes"])
            return user if is_within_examples else None
        if not rule_of(user).is_light:
            return None
        rows = user.outvars[0]
    return None
