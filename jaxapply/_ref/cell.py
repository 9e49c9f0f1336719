"""Where the value of a `Ref` lives, and how it is read."""

import os
from collections.abc import Callable
from threading import RLock
from typing import Any
from weakref import WeakSet

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from .._calls.atomic import Atomic
from .._core import checks
from .._jaxpr import current_trace
from .._native import eager

# The `Scope` being traced. It is part of JAX's cache keys, so `scan` and `jit` never reuse a body
# that closes over the references of another scope.
SCOPE = jax.make_user_context(None)

_UNDER_JIT = (
    "Ref: `jax.jit`, `scan`, `checkpoint` and the like would freeze the value of a `Ref` that they "
    "close over, and lose its updates; put `jaxapply.function` (`ja.function`) around the "
    "outermost function, in place of `jax.jit`"
)
COPIED = (
    "Ref: this one is JAX's copy of an argument or was made inside a transformation, so its update "
    "would be lost; compile with `jaxapply.function` (`ja.function`) in place of `jax.jit`, and "
    "let inner functions, a `custom_jvp` or `custom_vjp` included, close over the `Ref`"
)
ESCAPED = (
    "Ref: one that is made inside `jaxapply.function` lasts for one call, and cannot be kept; "
    "make it before the call, or return it"
)


class Cell(checks.InPlace):
    """Holds a plain array. Updates donate it, so it is never handed out.

    Attributes:
        turn: Held throughout each call that uses the cell.
        lock: Held to read the array or to replace it. It comes after every `turn`.
        sharding: What updates must keep, or None on one device.
        owner: A weak reference to the `Ref`.
        identify: Called when code asks which `Ref` this is. A trace's stand-in raises there.
        lender: For a copy that JAX made of an argument, what gives None once that call has ended.
    """

    owner: Callable[[], Any]
    type: Any
    identify: Callable[[], Any] = tuple
    lender: Callable[[], Any] = type(None)

    def __init__(self, array: Any) -> None:
        self.array = array
        self.snapshot: Any = None
        self.shape, self.dtype, self.type = array.shape, array.dtype, jax.typeof(array)
        self.sharding = array.sharding if len(array.sharding.device_set) > 1 else None
        self.turn, self.lock = RLock(), RLock()
        _CELLS.add(self)

    def read(self, index: tuple[Any, ...] = ()) -> Array:
        """A copy of the value at `index`."""
        if staged():
            return self._reference()[...][index]
        # A value that holds a NaN must stay readable, so that it can be repaired.
        with Atomic([self.lock]), jax.debug_nans(False), jax.debug_infs(False):
            part = self.array[index] if index else self.array
            return _copy(part) if part is self.array else part

    def numpy(self) -> np.ndarray:
        """A copy of the value on the host."""
        with Atomic([self.lock]):
            return np.array(self.array if type(self) is Cell and not staged() else self.leaf())

    def leaf(self) -> Any:
        """A copy that all readers share until the next update. One of them may even donate it."""
        if staged():
            return self.read()
        with Atomic([self.lock]):
            if self.snapshot is None or self.snapshot.is_deleted():
                with jax.core.eval_context():
                    self.snapshot = self.read()
            return self.snapshot

    def write(self, value: Array) -> None:
        """Stages an update."""
        self._reference()[...] = value
        SCOPE.value.written.add(self)

    def _reference(self) -> Any:
        if SCOPE.value is None:
            raise TypeError(_UNDER_JIT)
        return SCOPE.value.reference(self)


class Traced(Cell):
    """The cell of a `Ref` that JAX rebuilds from a leaf that is no value, or that a trace makes.

    `array` is that leaf, and None once a scope holds the value. Only an update in the trace `home`
    can make that change, since any other may be meant for the `Ref` that JAX copied.
    """

    def __init__(self, leaf: Any, home: Any = None) -> None:
        self.array, self.home, self.sharding = leaf, home, None
        self.shape = getattr(leaf, "shape", ())
        self.dtype = getattr(leaf, "dtype", np.dtype(object))
        self.type = jax.typeof(leaf) if isinstance(leaf, Array) else None
        self.turn = self.lock = RLock()

    def read(self, index: tuple[Any, ...] = ()) -> Array:
        return jnp.copy(self.leaf()[index])

    def leaf(self) -> Any:
        if self.array is None and self.type:
            return self._reference()[...]
        if self.home != current_trace():  # An inner trace would not see a later update.
            self.home = None
        return self.array

    def write(self, value: Array) -> None:
        if self.array is None:
            super().write(value)
        elif SCOPE.value and self.home == current_trace():
            SCOPE.value.adopt(self, value)
            self.array = None
        else:
            raise TypeError(COPIED)

    def _reference(self) -> Any:
        if SCOPE.value is None:
            raise TypeError(ESCAPED)
        return super()._reference()


def owned(value: Any) -> Array:
    """A copy of `value`, without JAX's weak typing, which a variable must not have."""
    with jax.debug_nans(False), jax.debug_infs(False):
        return jnp.array(value, value.dtype)


def staged() -> bool:
    """Whether work is being compiled. `grad` and `vmap` alone run it at once."""
    return not eager() and (SCOPE.value is not None or isinstance(jax.lax.stage(0), Tracer))


def _renew_locks() -> None:
    """In a forked child, the threads that held locks are gone."""
    for cell in _CELLS:
        cell.turn, cell.lock = RLock(), RLock()


_copy = jax.jit(jnp.copy)  # Several times quicker than calling it eagerly.
_CELLS: WeakSet[Cell] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
