"""Three calls of our own, for a table whose rows are some *blocks* of equal height.

Such a table is a stack of tables whose leading axes have been merged. A block is one member of an
ensemble, or one example's gradient. Each call has a name, by which it finds its rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._jaxpr import Equation, dtype, shape
from ..selection import RowSelection
from .bounds import FINITE, UNBOUNDED, Bounds
from .moves import Move
from .rule import IdleRows, PrimitiveRule, keeps_a_constant

REPEAT, _SUM_WITHIN, _SUM_ACROSS = "jaxapply.repeat", "jaxapply.within", "jaxapply.across"


def name_of(equation: Equation) -> str | None:
    """The name of its rule, if an equation is one of these calls."""
    name = equation.params.get("name") if equation.primitive.name == "jit" else None
    return name if name in RULES else None


def _call(name: str, function: Callable[[Array], Array], operand: Array) -> Array:
    function.__name__ = name
    return jax.jit(function)(operand)


def _in_blocks(x: Array, blocks: int) -> Array:
    return x.reshape(blocks, len(x) // blocks, *x.shape[1:])


def repeat(rows: Array, height: int) -> Array:
    """A table of this height, in which all of a block is one of these rows."""
    return _call(REPEAT, lambda x: jnp.repeat(x, height // len(x), 0), rows)


def sum_within(table: Array, blocks: int) -> Array:
    """For each block, the sum of its rows."""
    return _call(_SUM_WITHIN, lambda x: lax.reduce_sum(_in_blocks(x, blocks), [1]), table)


def sum_across(table: Array, blocks: int) -> Array:
    """The sum of the blocks."""
    return _call(_SUM_ACROSS, lambda x: lax.reduce_sum(_in_blocks(x, blocks), [0]), table)


def _repeat_on_rows(equation: Equation, operands: Sequence[Any], at: RowSelection) -> Array:
    block = shape(equation.outvars[0])[0] // len(operands[0])
    return jnp.asarray(operands[0]).at[jnp.maximum(at.ids, 0) // block].get(mode="clip")


def _repeated_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    """Nothing may be presumed of a value that differs between blocks: no one row could show it."""
    if not operands[0].bounds.is_presumed:
        return operands[0].bounds
    return UNBOUNDED if jnp.issubdtype(dtype(equation.invars[0]), jnp.inexact) else FINITE


@dataclass(frozen=True, eq=False)
class _Fold(Move):
    """Adds each row to the one that has the `number` of its id."""

    number: Callable[[Array], Array]

    def moved(self, ids: Array, rows: Array) -> tuple[Array, Array]:
        return jnp.where(ids < 0, -1, self.number(ids)), rows


def _moves_within(equation: Equation) -> list[Move]:
    block = shape(equation.invars[0])[0] // shape(equation.outvars[0])[0]
    return [_Fold(equation.invars[0], lambda ids: ids // block)]


def _moves_across(equation: Equation) -> list[Move]:
    return [_Fold(equation.invars[0], lambda ids: ids % shape(equation.outvars[0])[0])]


RULES: dict[str, PrimitiveRule] = {
    REPEAT: PrimitiveRule(
        lambda _: [],
        keeps_a_constant,
        _repeat_on_rows,
        _repeated_bounds,
        tells_rows_apart=lambda _: True,
        is_light=True,
    ),
    _SUM_WITHIN: PrimitiveRule(moves=_moves_within),
    _SUM_ACROSS: PrimitiveRule(moves=_moves_across),
}
