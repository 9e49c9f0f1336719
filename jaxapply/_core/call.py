"""An op whose arguments have been checked, ready to run under `jit`."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

Step = Callable[..., list[Array]]
"""From `(state, *operands)`, the new state. All are flat, and like calls share one function."""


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

    def flat(self) -> tuple[Step, list[Any]]:
        """The call as a step on the leaves of its state, and the operands of that."""
        operands, structure = jax.tree.flatten(self.operands)
        return _step(self.kernel, self.static, jax.tree.structure(self.state), structure), operands


@lru_cache(4096)
def _step(kernel: Callable[..., Any], static: Any, state: Any, operands: Any) -> Step:
    def step(arrays: list[Array], *leaves: Any) -> list[Array]:
        return jax.tree.leaves(
            kernel(*static, state.unflatten(arrays), *operands.unflatten(leaves))
        )

    return step


# Inside a whole step, a native loop must see what else reads the variable, so this leaves no call.
@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run(kernel: Callable[..., Any], static: Any, state: Any, operands: Any) -> Any:
    state = jax.tree.map(jnp.asarray, state)  # With `jit` disabled, it may still be NumPy's.
    return kernel(*static, state, *operands)
