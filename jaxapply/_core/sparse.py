"""The runner for `sparse_apply_*`: a rule on the listed rows alone."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import checks
from .call import Call
from .indexing import narrow, put, replicate, take, vary_like
from .numerics import wide
from .repeats import leaders
from .rule import Flags, Rule
from .types import Duplicates

RowStep = Callable[[Sequence[Array], Array], Sequence[Array]]


def sparse(op: str, rule: Rule, *state: Any, **arguments: Any) -> Any:
    """Steps `state`, the variable and its slots. Returns a tuple of them, or the variable alone."""
    new = sparse_call(op, rule, *state, **arguments).run()
    return new if rule.slots else new[0]


def sparse_call(
    op: str,
    rule: Rule,
    *state: Any,
    grad: Any,
    indices: Any,
    duplicates: Duplicates = "sequential",
    **settings: Any,
) -> Call:
    """The checked step on the rows `indices` of one variable and its slots."""
    var = checks.table(op, "var", state[0], rule.kinds)
    named = zip(rule.slots, state[1:], strict=True)
    slots = [checks.operand(op, name, x, var.dtype, var.shape) for name, x in named]
    ids = checks.integers(op, "indices", indices)
    if ids.ndim != 1:
        raise ValueError(checks.must(op, "indices", "have rank 1", f"shape {ids.shape}"))
    ids = checks.indices(op, "indices", ids, var.shape[0])
    grad = checks.operand(op, "grad", grad, var.dtype, ids.shape + var.shape[1:])
    checks.choice(op, "duplicates", duplicates, tuple(_DUPLICATES))
    flags, hypers = rule.settings(op, settings, checks.kind(var.dtype) == "c")
    return Call(_kernel, (rule, flags, duplicates), (var, *slots), (ids, grad, hypers))


def _kernel(
    rule: Rule,
    flags: Flags,
    duplicates: Duplicates,
    tables: tuple[Array, ...],
    ids: Array,
    grad: Array,
    hypers: dict[str, Any],
) -> tuple[Array, ...]:
    if not (ids.size and tables[0].size):
        return tables
    index = (narrow(replicate(ids, tables[0]), len(tables[0])),)
    rows, grad = [take(table, index) for table in tables], replicate(grad, tables[0])
    new = _DUPLICATES[duplicates](partial(rule.step, flags, hypers), rows, grad, leaders(index))
    # Every occurrence has its row's final value, so the order of the writes is free.
    return tuple(put(table, index, x) for table, x in zip(tables, new, strict=True))


def on_the_sum(step: RowStep, rows: list[Array], operands: Array, leader: Array) -> list[Array]:
    """The new `rows`, after one `step` on the sum of the operands that share a `leader`."""
    operands = operands.astype(wide(operands.dtype))
    return list(step(rows, jnp.zeros_like(operands).at[leader].add(operands)[leader]))


def in_sequence(step: RowStep, rows: list[Array], operands: Array, leader: Array) -> list[Array]:
    """The new `rows`, after a `step` for each of the operands that share a `leader`, in order."""

    def one(stacked: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        where, operand = entry
        old = jax.lax.dynamic_index_in_dim(stacked, where, 0, False, **_UNWRAPPED)
        new = jnp.stack(step(list(old), operand))
        return jax.lax.dynamic_update_index_in_dim(stacked, new, where, 0, **_UNWRAPPED), None

    def in_turn() -> list[Array]:
        # As one array, the variable and slots are read and written once a turn, with no copy.
        stacked, _ = jax.lax.scan(one, jnp.stack(rows, axis=1), (leader, operands))
        return list(jnp.unstack(stacked[leader], axis=1))

    results = jax.eval_shape(step, rows, operands)
    rows = [vary_like(row, *results) for row in rows]
    repeats = (leader != jnp.arange(len(leader), dtype=leader.dtype)).any()
    return jax.lax.cond(repeats, in_turn, lambda: list(step(rows, operands)))


_DUPLICATES = {"sequential": in_sequence, "sum": on_the_sum}
_UNWRAPPED = {"allow_negative_indices": False}
