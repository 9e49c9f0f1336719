"""Recognises a value that a loop carries only to add gradients to it."""

from .._jaxpr import Var
from .graph import Carried, OpenedLoop
from .idle import ADDITIONS
from .rules import rule_of


def running_totals(loop: OpenedLoop, carried: Carried) -> set[Var] | None:
    """A carried value and its running sums, or None if the loop does anything else with it."""
    totals = {carried.old}
    for equation in loop.body.equations:
        name, used = equation.primitive.name, [x in totals for x in equation.invars]
        if not any(used):
            continue
        keeps = name in ADDITIONS or rule_of(equation).is_copy or (name == "sub" and used[0])
        skips = name == "select_n" and all(used[1:]) and not used[0]
        if not (skips or (keeps and sum(used) == 1)):
            return None
        totals.update(equation.outvars)
    leaves_once = sum(x in totals for x in loop.body.outputs) == 1
    return totals if leaves_once else None
