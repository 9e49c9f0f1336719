"""The runner for `sparse_apply_*`: a rule on the listed rows alone."""

from functools import partial
from typing import Any

from jax import Array

from . import checks, shortcut
from .call import Call
from .indexing import narrow, replicate
from .rule import Flags, Rule
from .sequence import in_sequence
from .types import Duplicates
from .visits import on_the_sum, visit

_DUPLICATES: dict[str, Any] = {"sequential": in_sequence, "sum": on_the_sum}


def sparse(op: str, rule: Rule, *state: Any, **arguments: Any) -> Any:
    """Steps `state`, the variable and its slots. Returns a tuple of them, or the variable alone."""
    new = tuple(shortcut.run(op, sparse_call, rule, state, arguments))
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
    if 0 in ids.shape + tables[0].shape:
        return tables
    index = (narrow(replicate(ids, tables[0]), len(tables[0])),)
    step, grad = partial(rule.step, flags), replicate(grad, tables[0])
    return tuple(visit(step, _DUPLICATES[duplicates], tables, index, grad, hypers))
