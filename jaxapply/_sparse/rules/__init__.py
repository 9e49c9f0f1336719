"""What each primitive does to rows: one `PrimitiveRule` for each, by the primitive's name.

rule          the record, the usual values of its fields, and what is known of idle rows
bounds        how far idle rows are from NaN, which says whether `0 * x` and `0 / x` are zero
elementwise   the primitives that work on each element alone
shapes        those that rearrange the elements within a row
reductions    those that combine the elements within a row, or over all the rows
accesses      those that read or write a few rows, with `windows`
moves         those that give rows other numbers, or add up the rows of several devices
blocks        our own calls, for a table that is several tables one after another

A primitive with no rule needs all the rows of its operands, and nothing is known of its results.
"""

from ..._jaxpr import Equation
from . import accesses, blocks, elementwise, moves, reductions, shapes
from .accesses import Access
from .rule import PrimitiveRule

RULES: dict[str, PrimitiveRule] = {}
for _module in accesses, blocks, elementwise, moves, reductions, shapes:
    assert RULES.keys().isdisjoint(_module.RULES), "a primitive has one rule"
    RULES |= _module.RULES

_NO_RULE = PrimitiveRule()


def rule_of(equation: Equation) -> PrimitiveRule:
    return RULES.get(blocks.name_of(equation) or equation.primitive.name, _NO_RULE)


def access_of(equation: Equation) -> Access | None:
    """The equation as a read or a write of a few rows, if it is one."""
    return rule_of(equation).access(equation)
