"""The common eager call, without running most of the checks again.

Checking takes as long as the rest of a small call. When the operands need no conversion, `jit` can
check shapes and dtypes once, as it traces. That leaves the checks of values, which it cannot see.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import Tracer

from .._core import checks
from .._core.call import Call
from .._core.dense import dense_call
from .._core.rule import Rule
from .._core.sparse import sparse_call
from .._native import eager
from .._state_ops import assign_call, scatter_call
from .atomic import Atomic
from .cell import Cell, debugging

_CHECKS = {dense_call, sparse_call, assign_call, scatter_call}
_TENSORS = {"grad", "delta", "indices"}


def shortcut(
    op: str, check: Callable[..., Call], how: Any, cells: list[Cell], operands: dict[str, Any]
) -> bool:
    """Runs `check(op, how, *cells, **operands)` in place if it can. Returns whether it did."""
    if check not in _CHECKS or how == "div" or not cells[0].plain or not eager() or debugging():
        return False
    rule = how if type(how) is Rule else None
    flags = {}
    numbers: dict[str, Any] = {}
    for name, x in operands.items():
        if type(x) is float:
            numbers[name] = x
        elif type(x) is bool:
            flags[name] = x
        elif rule and name in rule.flags:
            return False
        elif isinstance(x, Array) and not isinstance(x, Tracer) and not _may_overflow(x, cells[0]):
            numbers[name] = x
        elif rule and isinstance(x, (int, np.floating)) and name not in _TENSORS:
            numbers[name] = float(x)  # So that the type of a hyperparameter never forces a retrace.
        elif type(x) is np.ndarray and x.dtype == cells[0].dtype:
            numbers[name] = x.copy()  # The caller may refill it before JAX has read it.
        else:
            return False
    if rule and not _within_limits(rule, operands | numbers):
        return False
    if "indices" in numbers and not _are_rows(numbers["indices"], cells[0].shape):
        return False
    with Atomic(cells):
        arrays = [cell.content for cell in cells if cell.plain]
        if len(arrays) < len(cells):
            return False
        arrays = _run((op, check, how, *flags.items()), arrays, numbers)
        for cell, array in zip(cells, arrays, strict=True):
            cell.content = array
    return True


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _run(what: tuple[Any, ...], arrays: list[Array], numbers: dict[str, Any]) -> list[Array]:
    op, check, how, *flags = what
    return jax.tree.leaves(check(op, how, *arrays, **numbers, **dict(flags)).run())


def _may_overflow(x: Any, cell: Cell) -> bool:
    return x.weak_type and x.dtype != cell.dtype and checks.kind(cell.dtype) == "i"


def _within_limits(rule: Rule, operands: dict[str, Any]) -> bool:
    for name, limit in rule.limits(**{x: operands.get(x) is True for x in rule.flags}).items():
        if name in operands and not (type(x := operands[name]) is float and limit.holds(x)):
            return False
    return True


def _are_rows(indices: Any, shape: tuple[int, ...]) -> bool:
    ids = checks.concrete(indices)
    return ids is not None and bool(shape) and checks.all_below(ids, shape[0])
