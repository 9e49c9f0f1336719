"""Finds the lookups that are only added up, whose rows then need never be stored."""

import math
from collections import defaultdict

from .._jaxpr import Equation, Flat, Var, shape
from .rules import is_light


def may_be_a_bag(table: Var, ids: Var) -> bool:
    """Whether a gather or scatter has an axis to add along, and many rows that are not short."""
    count, width = math.prod(shape(ids)[:-1]), math.prod(shape(table)[1:])
    fixed = isinstance(count * width, int)
    return fixed and len(shape(ids)) > 2 and width >= 8 and count * width >= 2**16


def bags_in(scope: Flat) -> dict[Equation, Equation]:
    """For each sum that is the only use of a gather's result, that gather."""
    users: dict[Var, list[Equation]] = defaultdict(list)
    for equation in scope.equations:
        for var in set(equation.invars):
            users[var].append(equation)
    found: dict[Equation, Equation] = {}
    for lookup in scope.equations:
        if lookup.primitive.name == "gather" and may_be_a_bag(*lookup.invars):
            var = lookup.outvars[0]
            while len(users[var]) == 1 and var not in scope.outputs:
                (user,) = users[var]
                if user.primitive.name == "reduce_sum":
                    inner = {*user.params["axes"]}.isdisjoint({0, len(shape(var)) - 1})
                    found |= {user: lookup} if inner else {}
                if not is_light(user):
                    break
                var = user.outvars[0]
    return found
