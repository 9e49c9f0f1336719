"""The common eager call, without running most of the checks again.

Checking takes as long as the rest of a small call. When the operands need no conversion, `jit` can
check shapes and dtypes once, as it traces. That leaves the checks of values, which it cannot see.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from .._native import eager
from . import checks
from .call import Call
from .rule import Rule

_TENSORS = {"grad", "delta", "indices"}


def run(
    op: str, check: Callable[..., Call], how: Any, state: Sequence[Any], operands: dict[str, Any]
) -> list[Array]:
    """The leaves of `check(op, how, *state, **operands).run()`."""
    if all([isinstance(x, Array) for x in state]) and (parts := split(how, state[0], operands)):
        return _run((op, check, how, *parts[0]), state, parts[1])
    return jax.tree.leaves(check(op, how, *state, **operands).run())


def check_and_run(
    what: tuple[Any, ...], state: Sequence[Array], numbers: dict[str, Any]
) -> list[Array]:
    """What to jit. `what` is the op, its check, how it works and its static operands."""
    op, check, how, *flags = what
    return jax.tree.leaves(check(op, how, *state, **numbers, **dict(flags)).run())


_run = jax.jit(check_and_run, static_argnums=0)


def split(how: Any, var: Any, operands: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """The static and the traced operands, if none needs converting and their values are valid."""
    if how == "div" or not eager():
        return None
    rule = how if type(how) is Rule else None
    flags = {}
    numbers: dict[str, Any] = {}
    for name, x in operands.items():
        if type(x) is float:
            numbers[name] = x
        elif type(x) in (bool, str):
            flags[name] = x
        elif rule and name in rule.flags:
            return None
        elif isinstance(x, Array) and not _may_overflow(x, var):
            numbers[name] = x
        elif rule and isinstance(x, (int, np.floating)) and name not in _TENSORS:
            numbers[name] = float(x)  # So that the type of a hyperparameter never forces a retrace.
        elif type(x) is np.ndarray and x.dtype == var.dtype:
            numbers[name] = x.copy()  # The caller may refill it before JAX has read it.
        else:
            return None
    if rule and not _within_limits(rule, operands | numbers):
        return None
    if "indices" in numbers and not _are_rows(numbers["indices"], var.shape):
        return None
    return flags.items(), numbers


def _may_overflow(x: Any, var: Any) -> bool:
    return x.weak_type and x.dtype != var.dtype and checks.kind(var.dtype) == "i"


def _within_limits(rule: Rule, operands: dict[str, Any]) -> bool:
    for name, limit in rule.limits(**{x: operands.get(x) is True for x in rule.flags}).items():
        if name in operands and not (type(x := operands[name]) is float and limit.holds(x)):
            return False
    return True


def _are_rows(indices: Any, shape: tuple[int, ...]) -> bool:
    ids = checks.concrete(indices)
    return ids is not None and bool(shape) and checks.all_below(ids, shape[0])
