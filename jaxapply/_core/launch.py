"""Runs a kernel under `jit`, returning new arrays or writing them in place."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

# JAX's references lose writes when threads share them. With one lock for all of them, a call on
# several is atomic and cannot deadlock. It is held to dispatch the work, not until it finishes.
LOCK = threading.RLock()


class InPlace:
    """Stands for a variable or slot that the op must overwrite, on behalf of `caller`."""

    def __init__(self, caller: str, reference: jax.Ref) -> None:
        self.caller, self.reference = caller, reference
        self.shape, self.dtype = reference.shape, reference.dtype


def caller(op: str, variable: Any) -> str:
    """The name by which the user called `op`, for error messages."""
    return variable.caller if isinstance(variable, InPlace) else op


def launch(kernel: Callable[..., Any], static: tuple[Any, ...], state: Any, *operands: Any) -> Any:
    """Computes `kernel(*static, state, *operands)`, a new tree of the structure of `state`.

    A state of `InPlace` leaves is overwritten and returned.
    """
    leaves = jax.tree.leaves(state)
    if not (leaves and isinstance(leaves[0], InPlace)):
        return _pure(kernel, static, state, operands)
    with LOCK:
        _overwrite(kernel, static, jax.tree.map(lambda leaf: leaf.reference, state), operands)
    return state


@partial(jax.jit, static_argnums=(0, 1))
def _pure(kernel: Callable[..., Any], static: Any, state: Any, operands: Any) -> Any:
    return kernel(*static, state, *operands)


@partial(jax.jit, static_argnums=(0, 1))
def _overwrite(kernel: Callable[..., Any], static: Any, references: Any, operands: Any) -> None:
    new = kernel(*static, jax.tree.map(lambda reference: reference[...], references), *operands)
    for reference, value in zip(jax.tree.leaves(references), jax.tree.leaves(new), strict=True):
        reference[...] = value
