"""Finds the slots that an optimizer divides by, which must not be rounded to zero."""

from .._jaxpr import Equation, Var
from .dataflow import Dataflow

# A slot that reaches a divisor through one of these may have either sign. So it is with momentum in
# LAMB's norm, in AdaBelief's variance and in centered RMSProp's.
_FORGET_THE_SIGN = "abs", "sign", "square", "integer_pow", "dot_general"


def divides(flow: Dataflow, slot: Var) -> bool:
    """Whether a divisor grows with this input, as `sqrt(decay * slot + x) + eps` does."""
    growing = {slot}
    for equation in flow.equations:
        reads = [x in growing for x in equation.invars]
        if not any(reads):
            continue
        if _is_in_the_divisor(flow, equation, reads):
            return True
        if _passes_it_on(flow, equation, reads):
            growing.update(equation.outvars)
    return False


def _is_in_the_divisor(flow: Dataflow, equation: Equation, reads: list[bool]) -> bool:
    name = equation.primitive.name
    if name == "div":
        return reads[1]
    if name == "integer_pow":
        return equation.params["y"] < 0
    if name == "pow":
        return reads[0] and (flow.number(equation.invars[1]) or 0) < 0
    return name == "rsqrt"


def _passes_it_on(flow: Dataflow, equation: Equation, reads: list[bool]) -> bool:
    name = equation.primitive.name
    if name == "mul":
        return not all(reads)
    if name == "pow":
        return flow.number(equation.invars[1]) != 2
    is_a_test = name in ("eq", "ne", "lt", "le", "gt", "ge", "is_finite")
    return not is_a_test and name not in _FORGET_THE_SIGN
