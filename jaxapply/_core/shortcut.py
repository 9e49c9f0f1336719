"""The common eager call, without checking shapes again.

Checking takes as long as the rest of a small call. So `jit` runs an op's checks, once, as it
traces. Only those that need values, which it cannot see, run for each call.
"""

import struct
from collections.abc import Callable, Collection, Sequence
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax import Array

from .._native import eager
from . import checks
from .call import Call, Step

_TENSORS = {"grad", "delta", "value", "updates"}
_WIDE = {np.dtype(np.float64), np.dtype(np.complex128)}
_jitted = cache(jax.jit)


def run(
    op: str, check: Callable[..., Call], how: Any, state: Sequence[Any], operands: dict[str, Any]
) -> list[Array]:
    """The leaves of `check(op, how, *state, **operands).run()`."""
    arrays = all([isinstance(x, Array) for x in state])
    if arrays and (found := find(op, check, how, state[0], operands)):
        return _jitted(found[0])(state, *found[1])
    return jax.tree.leaves(check(op, how, *state, **operands).run())


def find(
    op: str, check: Callable[..., Call], how: Any, var: Any, operands: dict[str, Any]
) -> tuple[Step, list[Any]] | None:
    """The step that does what `check` would, and its operands, or None to leave all to `check`.

    The only values that `check` may need are those of row ids, tensors and a rule's settings.
    """
    if not eager():
        return None
    static: tuple[Any, ...] = ()
    traced, settings = {}, {}
    try:
        for name, x in operands.items():
            if name in _TENSORS:
                traced[name] = x if type(x) is float else checks.operand(op, name, x, var.dtype)
            elif name == "indices":
                traced[name] = checks.indices(op, name, checks.integers(op, name, x), var.shape[0])
            elif name == "duplicates":
                static = ((name, str(x)),)
            else:
                settings[name] = x
        if not settings:
            return _step(op, check, how, static, (), *traced), [*traced.values()]
        flags, hypers = how.settings(op, settings, False)
    except (TypeError, ValueError, IndexError):
        return None  # `check` names the first argument that is wrong.
    packed: tuple[str, ...] = ()
    if set(map(type, hypers.values())) == {float}:
        packed, hypers = tuple(hypers), {"": _pack(hypers.values(), var.dtype in _WIDE)}
    traced |= hypers
    return _step(op, check, how, static + flags, packed, *traced), [*traced.values()]


def _pack(numbers: Collection[float], wide: bool) -> Any:
    """One operand for all hyperparameters, since sending each costs half as much as a small call.

    Those that keep coming back stay on the device.
    """
    use = _use(struct.pack(f"{len(numbers)}d", *numbers), wide, jax.enable_x64.value)
    if use.kept is None:
        first, *more = numbers
        value = np.array([first, *more], np.float64 if wide else np.float32) if more else first
        use.count += 1
        if use.count < 32:
            return value
        use.kept = jax.device_put(value)
    return use.kept


@lru_cache(256)
def _use(*key: Any) -> SimpleNamespace:
    return SimpleNamespace(count=0, kept=None)


@cache
def _step(op: str, check: Any, how: Any, static: Any, packed: Any, *names: str) -> Step:
    def step(state: Sequence[Array], *operands: Any) -> list[Array]:
        named = dict(zip(names, operands, strict=True), **dict(static))
        numbers = named.pop("", ())
        named.update(zip(packed, [numbers] if len(packed) == 1 else numbers, strict=True))
        return jax.tree.leaves(check(op, how, *state, **named).run())

    return step
