"""The runner for `sparse_apply_*`: a rule on the listed rows alone."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import Array

from . import checks
from .indexing import Index, narrow, put, replicate, take
from .launch import caller, launch
from .numerics import wide
from .repeats import last_occurrence
from .rule import Flags, Rule
from .types import Duplicates

RowStep = Callable[[Sequence[Array], Array], Sequence[Array]]


def sparse(op: str, rule: Rule, arguments: Mapping[str, Any]) -> Any:
    """Runs `rule` on an op's `arguments`; returns the variable, or a tuple of it and the slots."""
    given = dict(arguments)
    del given["use_locking"]
    op = caller(op, given["var"])
    var = checks.table(op, "var", given.pop("var"), rule.kinds)
    slots = [checks.operand(op, name, given.pop(name), var.dtype, var.shape) for name in rule.slots]
    ids = checks.integers(op, "indices", given.pop("indices"))
    if ids.ndim != 1:
        raise ValueError(checks.must(op, "indices", "have rank 1", f"shape {ids.shape}"))
    ids = checks.indices(op, "indices", ids, var.shape[0])
    grad = checks.operand(op, "grad", given.pop("grad"), var.dtype, ids.shape + var.shape[1:])
    duplicates = given.pop("duplicates")
    checks.choice(op, "duplicates", duplicates, get_args(Duplicates))
    flags, hypers = rule.settings(op, given, checks.kind(var.dtype) == "c")
    new = launch(_kernel, (rule, flags, duplicates), (var, *slots), ids, grad, hypers)
    return new if slots else new[0]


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
    step = partial(rule.step, flags, hypers)
    return step_rows(step, tables, index, replicate(grad, tables[0]), duplicates)


def step_rows(
    step: RowStep,
    tables: Sequence[Array],
    index: Index,
    operands: Array,
    duplicates: Duplicates = "sequential",
) -> tuple[Array, ...]:
    """Replaces the rows at `index` in `tables` by the elementwise `step(rows, operands)`."""
    last = last_occurrence(index)
    rows = [take(table, index) for table in tables]

    def at_once(operands: Array) -> list[Array]:
        return list(step(rows, operands))

    def in_turn(operands: Array) -> list[Array]:
        def one(stacked: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
            where, operand = entry
            old = jax.lax.dynamic_index_in_dim(stacked, where, 0, False, **_UNWRAPPED)
            new = jnp.stack(step(list(old), operand))
            return jax.lax.dynamic_update_index_in_dim(stacked, new, where, 0, **_UNWRAPPED), None

        # As one array, the variable and slots are read and written once a turn, with no copy.
        stacked, _ = jax.lax.scan(one, jnp.stack(rows, axis=1), (last, operands))
        return list(jnp.unstack(stacked[last], axis=1))

    # Every occurrence ends up with its row's final value, so the order of the writes is free.
    if duplicates == "sum":
        operands = operands.astype(wide(operands.dtype))
        new = at_once(jnp.zeros_like(operands).at[last].add(operands)[last])
    else:
        repeats = (last != jnp.arange(len(last), dtype=last.dtype)).any()
        new = jax.lax.cond(repeats, in_turn, at_once, operands)
    return tuple(put(table, index, x) for table, x in zip(tables, new, strict=True))


_UNWRAPPED = {"allow_negative_indices": False}
