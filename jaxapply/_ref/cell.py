"""Where the value of a `Ref` lives, and how a checked call overwrites it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.tree_util import tree_flatten, tree_leaves

from .._core import checks
from .._core.call import Call
from .atomic import Atomic, Lockable

_CAPTURED: WeakValueDictionary[int, "Cell"] = WeakValueDictionary()
"""The cell of each `jax.Ref`, by its `id`, so that a `Ref` rebuilt from a pytree has one lock."""


class Cell(Lockable, checks.InPlace):
    """Holds a value as a plain array, which each update donates, until JAX needs a `jax.Ref`.

    An eager call on a `jax.Ref` takes JAX's slow path, but only a `jax.Ref` can be updated by a
    compiled function. The cell never goes back to an array, since that function may run again.
    """

    def __init__(self, content: Any, *, plain: bool = False) -> None:
        super().__init__()
        self.content, self.plain = content, plain
        # `content` may be any object, since pytree functions replace leaves with placeholders.
        self.shape = getattr(content, "shape", ())
        self.dtype = getattr(content, "dtype", np.dtype(object))

    @classmethod
    def of(cls, value: Array | np.ndarray) -> "Cell":
        """A new cell with a copy of `value`."""
        with _without_nan_checks():
            # Naming the dtype drops JAX's weak typing, which a variable must not have.
            value = jnp.array(value, value.dtype)
            # XLA may change the sharding of a donated array, but keeps that of a `jax.Ref`.
            if _traced(value) or len(value.sharding.device_set) > 1:
                return cls.from_leaf(jax.new_ref(value))
        return cls(value, plain=True)

    @classmethod
    def from_leaf(cls, leaf: Any) -> "Cell":
        """The cell behind a `jax.Ref`, a new one for an array, or a holder for anything else."""
        if isinstance(leaf, jax.Ref):
            return _CAPTURED.setdefault(id(leaf), cls(leaf))
        if isinstance(leaf, (Array, np.ndarray)) and checks.kind(leaf.dtype) != "?":
            return cls.of(checks.array("Ref", "value", leaf))
        return cls(leaf)

    @property
    def readable(self) -> bool:
        """Whether there is a value here, and not a placeholder."""
        return self.plain or isinstance(self.content, jax.Ref)

    def reference(self) -> Any:
        """The `jax.Ref`, which is made on first use and outlives any trace in progress."""
        with Atomic([self]):
            if self.plain:
                with jax.core.eval_context(), _without_nan_checks():
                    self.content, self.plain = jax.new_ref(self.content), False
                _CAPTURED[id(self.content)] = self
            return self.content

    def read(self, index: tuple[Any, ...] = ()) -> Array:
        """A copy of the value at `index`."""
        with Atomic([self]), _without_nan_checks():
            if self.plain and not _traced(self.content):
                part = self.content[index] if index else self.content
                return _copy(part) if part is self.content else part
            # A `jax.Ref` lacks much of NumPy's indexing, but reads rows without copying the table.
            if len(index) == 1 and np.issubdtype(getattr(index[0], "dtype", bool), np.integer):
                return self.reference()[index]
            return self.reference()[...][index]

    def numpy(self) -> np.ndarray:
        """A copy of the value on the host."""
        with Atomic([self]):
            return np.array(
                self.content if self.plain and not _traced(self.content) else self.read()
            )


def overwrite(call: Call) -> None:
    """Runs a call whose state is made of cells, in place. The caller holds an `Atomic` of them."""
    structure: Any
    cells, structure = tree_flatten(call.state)
    if debugging():  # Run on copies first, so that a NaN raises before any array is donated.
        call._replace(state=structure.unflatten([cell.read() for cell in cells])).run()
        with _without_nan_checks():
            return overwrite(call)
    plain = all([cell.plain for cell in cells])
    if plain and not _traced(cells[0].content, *tree_leaves(call.operands)):
        state = structure.unflatten([cell.content for cell in cells])
        new = _on_arrays(call.kernel, call.static, state, call.operands)
        for cell, array in zip(cells, new, strict=True):
            cell.content = array
    else:
        state = structure.unflatten([cell.reference() for cell in cells])
        _on_references(call.kernel, call.static, state, call.operands)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _on_arrays(kernel: Callable[..., Any], static: Any, state: Any, operands: Any) -> list[Array]:
    return tree_leaves(kernel(*static, state, *operands))


@partial(jax.jit, static_argnums=(0, 1))
def _on_references(kernel: Callable[..., Any], static: Any, state: Any, operands: Any) -> None:
    new = kernel(*static, jax.tree.map(lambda reference: reference[...], state), *operands)
    for reference, value in zip(tree_leaves(state), tree_leaves(new), strict=True):
        reference[...] = value


_copy = jax.jit(jnp.copy)  # Several times quicker than calling it eagerly.


def _traced(array: Array, *others: Any) -> bool:
    """Whether work on these would be traced. Under `jit` all work is, even on a constant."""
    return any([isinstance(x, Tracer) for x in (jax.lax.stage(array), *others)])


def debugging() -> bool:
    """Whether JAX is checking results for NaNs or infinities."""
    return jax.debug_nans.value or jax.debug_infs.value


def _without_nan_checks() -> ExitStack:
    """Turns off JAX's NaN checks, which raise between deleting a value and storing the new one."""
    stack = ExitStack()
    if debugging():
        stack.enter_context(jax.debug_nans(False))
        stack.enter_context(jax.debug_infs(False))
    return stack
