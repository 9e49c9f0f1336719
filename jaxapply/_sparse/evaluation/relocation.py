"""Carries a gradient through a slice, a sum over devices or a loop, as a list of ids and rows."""

import jax.numpy as jnp
from jax import Array, lax

from ..._core.rows import sums
from ..._jaxpr import Var, dtype, shape
from ..graph import Carried
from ..rules.accesses import Relocated
from ..rules.rule import Certainty
from ..sharding import typed_like
from .reductions import one_idle_row
from .values import Values


def relocate(values: Values, write: Relocated) -> None:
    """Gives the write its operands. If its result is not on rows, builds that from them."""
    result = write.table
    moved = [move.moved(*_written_rows(values, move.operand)) for move in write.moves]
    ids, rows = (jnp.concatenate(parts) for parts in zip(*moved, strict=True))
    idle_row = _idle_row(values, write)
    if values.plan.is_unbuilt(result):
        values.known.update(zip(write.operands, (ids, rows, idle_row), strict=True))
    else:
        whole = sums(rows, ids, write.height) + lax.broadcast(idle_row, [write.height])
        values.known[result] = typed_like(whole.astype(dtype(result)), result)


def added_in_a_round(values: Values, total: Carried) -> tuple[Array, Array, Array]:
    """The ids and the rows that a round of a loop adds to a total, and what it adds to the rest."""
    idle_row = jnp.zeros(shape(total.old)[1:], dtype(total.old))
    if values.analysis.idle[total.result].certainty is Certainty.ALIKE:
        idle_row = one_idle_row(values, [total.new], values.select([total.new]), total.old)[0][0]
    return *values.added_to(total.old, total.new), idle_row


def _written_rows(values: Values, gradient: Var) -> tuple[Array, Array]:
    """Ids and rows whose sum is the gradient. An id may repeat, and -1 is padding."""
    if summands := values.analysis.summands.get(gradient):
        table = values.family_of([gradient]).head.aval
        ids = [x.ids([values.whole(y) for y in x.operands], table).ravel() for x in summands]
        return jnp.concatenate(ids), values.added_by(summands)
    selection = values.select([gradient])
    rows = selection.zeroed(values.rows(gradient, selection))
    values.readers[values.family_of([gradient])] += (rows,)
    return selection.ids, rows


def _idle_row(values: Values, write: Relocated) -> Array:
    """A row of zeros, unless a scalar has turned the idle rows of some operand into NaN."""
    total = jnp.zeros(shape(write.table)[1:], dtype(write.table))
    for move in write.moves:
        if values.analysis.idle[move.operand].certainty is Certainty.ALIKE:
            (row,) = one_idle_row(values, [move.operand], values.select([move.operand]))
            _, rows = move.moved(jnp.zeros(1, jnp.int32), row)
            total += rows.sum(0)
    return total
