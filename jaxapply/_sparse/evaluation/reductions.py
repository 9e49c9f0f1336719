"""Reduces over all the rows of a value, from its written rows and one that stands for the rest."""

from functools import cache

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._core.numerics import along_rows
from ..._jaxpr import Equation, Var, dtype, shape
from ..rules import Access, rule_of
from ..rules.rule import Certainty, bind_on_rows
from ..selection import RowSelection
from .values import Values


def reduced(values: Values, equation: Equation) -> Array:
    """The result of one of the analysis's `reductions`."""
    reduction, operands = rule_of(equation).reduction, equation.invars
    assert reduction is not None
    selection = values.select(operands)
    neutral = reduction.neutral(dtype(operands[0]))
    written = [_with_padding(values.rows(x, selection), neutral, selection) for x in operands]
    total = bind_on_rows(equation, written)

    idle = [values.analysis.idle[x] for x in operands]
    if not all(x.certainty is Certainty.EXACT and x.number == neutral for x in idle):
        row = bind_on_rows(equation, one_idle_row(values, operands, selection))
        count = selection.table.shape[0] - (selection.ids >= 0).sum()
        total = jnp.where(count > 0, reduction.with_repeats(total, row, count), total)
    values.readers[values.family_of(operands)] += (total,)
    return total


def _with_padding(rows: Array, value: float, selection: RowSelection) -> Array:
    """The selected `rows`, with this value in those that are padding."""
    is_real = selection.ids >= 0
    if len(rows) != len(is_real):  # The table has been flattened.
        each = jnp.broadcast_to(is_real[:, None], (len(is_real), len(rows) // len(is_real)))
        sharding = selection.sharding_for(jax.typeof(selection.ids))
        is_real = lax.reshape(each, (each.size,), out_sharding=sharding)
    return jnp.where(along_rows(is_real, rows), rows, jnp.asarray(value, rows.dtype))


def one_idle_row(
    values: Values, variables: list[Var], selection: RowSelection, zero: Var | None = None
) -> list[Array]:
    """One idle row of each variable: its first row, as if the step had written to none.

    Where rows differ, the analysis has shown that it does not matter which one is taken. The
    source `zero`, if there is one, counts as zeros.
    """
    first_row = RowSelection(selection.table, jnp.zeros(1, jnp.int32))
    one_row = first_row.undealt()

    @cache
    def idle_row(var: Var) -> Array:
        idle, how = values.analysis.idle[var], values.derivation(var)
        if var is zero or idle.certainty is Certainty.EXACT:
            return filled(var, idle.number or 0)
        if how is None:
            row = first_row.collected(first_row.zeroed(values.rows(var, first_row)))
            return one_row.laid_out(row, var.aval)
        if not isinstance(how, Access):
            return values.by_rows(how, idle_row, one_row)
        parts = [filled(var, values.whole(how.fill))] if how.fill else []
        return sum(parts, idle_row(how.source)) if how.source else parts[0]

    def filled(var: Var, value: float | Array) -> Array:
        size = shape(var)[0] // selection.table.shape[0], *shape(var)[1:]
        return one_row.laid_out(jnp.broadcast_to(jnp.asarray(value, dtype(var)), size), var.aval)

    return [idle_row(x) for x in variables]
