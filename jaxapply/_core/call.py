"""An op whose arguments have been checked, ready to run under `jit`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Call(NamedTuple):
    """`kernel(*static, state, *operands)` computes the new `state`, a tree of the same structure.

    A pure op returns that. A `Ref` stores it, and lets the kernel overwrite the old one.
    """

    kernel: Callable[..., Any]
    static: tuple[Any, ...]
    state: Any
    operands: tuple[Any, ...]

    def run(self) -> Any:
        """The new state, in new arrays."""
        return _run(*self)


@partial(jax.jit, static_argnums=(0, 1))
def _run(kernel: Callable[..., Any], static: Any, state: Any, operands: Any) -> Any:
    state = jax.tree.map(jnp.asarray, state)  # With `jit` disabled, it may still be NumPy's.
    return kernel(*static, state, *operands)
