"""One whole step of any Optax optimizer."""

from typing import Any

import jax
import optax

from ._core.types import Tree
from ._native import fuse


def apply_gradients(
    tx: optax.GradientTransformation,
    grads: Tree,
    opt_state: optax.OptState,
    params: Tree,
    **extra_args: Any,
) -> tuple[Tree, optax.OptState]:
    """`tx.update` and `optax.apply_updates` in one call. Returns `(params, opt_state)`.

    On the CPU, inside a `jit` that donates `params` and `opt_state`, the elementwise part of the
    step makes one pass over memory. A parameter whose gradient is `None` stays as it is.

    Args:
        tx: Any Optax transform.
        grads: The gradient with respect to `params`.
        opt_state: The state from `tx.init(params)` or from the last step.
        params: Any pytree of parameters.
        extra_args: Passed on to `tx.update`.

    Examples:
        >>> import jax.numpy as jnp
        >>> params, tx = jnp.array([1.0, 2.0]), optax.sgd(0.5)
        >>> params, opt_state = ja.apply_gradients(tx, jnp.ones(2), tx.init(params), params)
        >>> print(params)
        [0.5 1.5]
    """

    def step(state: tuple[Tree, optax.OptState]) -> tuple[Tree, optax.OptState]:
        params, opt_state = state
        updates, opt_state = tx.update(grads, opt_state, params, **extra_args)
        return jax.tree.map(_apply, updates, params, is_leaf=lambda x: x is None), opt_state

    return fuse(step, (params, opt_state))


def _apply(update: Any, param: Any) -> Any:
    return param if update is None else optax.apply_updates(param, update)
