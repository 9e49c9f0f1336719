"""One whole step of any Optax optimizer."""

import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ._core import checks
from ._core.numerics import round_randomly
from ._core.types import Tree
from ._native import fuse


def apply_gradients(
    tx: optax.GradientTransformation,
    grads: Tree,
    opt_state: optax.OptState,
    params: Tree,
    *,
    rounding_key: Array | None = None,
    **extra_args: Any,
) -> tuple[Tree, optax.OptState]:
    """Calls `tx.update` and `optax.apply_updates` as one step. Returns `(params, opt_state)`.

    On a CPU, inside a `jit` that donates `params` and `opt_state`, the elementwise part of the step
    makes one pass over memory. A parameter whose gradient is `None` stays as it is, and so do its
    slots. `tx.update` is traced as a separate function, so a transform that computes a metric must
    return it in its state. Storing it anywhere else would leak a tracer.

    Args:
        tx: Any Optax transform.
        grads: The gradient with respect to `params`.
        opt_state: The state from `tx.init(params)` or from the last step.
        params: Any pytree of parameters.
        rounding_key: A new random key for each step. With it, half-precision weights are rounded
            up or down at random, so that steps too small for their dtype still count on average.
        extra_args: Passed on to `tx.update`.

    Examples:
        >>> params, tx = jnp.array([1.0, 2.0]), optax.sgd(0.5)
        >>> params, opt_state = ja.apply_gradients(tx, jnp.ones(2), tx.init(params), params)
        >>> print(params)
        [0.5 1.5]
    """
    check_key("apply_gradients", rounding_key)

    def step(state: tuple[Tree, optax.OptState]) -> tuple[Tree, optax.OptState]:
        params, opt_state = state
        updates, opt_state = _skipping_none(
            partial(tx.update, **extra_args), grads, opt_state, params
        )
        return add_updates(updates, params, params, rounding_key), opt_state

    return fuse(step, (params, opt_state))


def _skipping_none(
    update: Callable[..., Any], grads: Tree, state: Any, params: Tree
) -> tuple[Tree, Any]:
    """Calls `update`, and leaves alone each parameter whose gradient is `None`, and its slots.

    Most of Optax's transforms fail on `None` or drop the parameter's slots. Those are called again
    with zeros, and the old slots are put back afterwards.
    """

    def where_none(function: Callable[[Any], Any], tree: Tree, others: Tree) -> Tree:
        return jax.tree.map(
            lambda grad, x, y: function(x) if grad is None else y,
            grads,
            tree,
            others,
            is_leaf=lambda x: x is None,
        )

    def has_slots(node: Any) -> bool:
        found: Any = jax.tree.structure(node, lambda x: isinstance(x, optax.MaskedNode))
        return found == jax.tree.structure(params)

    skips = len(jax.tree.leaves(grads)) < len(jax.tree.leaves(params))
    if not (skips and any(map(has_slots, jax.tree.leaves(state, has_slots)))):
        return update(grads, state, params)
    with contextlib.suppress(TypeError, ValueError):  # An unrelated error is raised again below.
        updates, new = update(grads, state, params)
        structure: Any = jax.tree.structure(new)
        if structure == jax.tree.structure(state):
            return updates, new
    updates, new = update(where_none(optax.tree.zeros_like, params, grads), state, params)
    kept = jax.tree.map(
        lambda old, x: where_none(lambda x: x, old, x) if has_slots(old) else x,
        state,
        new,
        is_leaf=has_slots,
    )
    return where_none(lambda x: None, params, updates), kept


def check_key(op: str, key: Any) -> None:
    """Refuses a `rounding_key` that is neither None nor one random key, typed or raw."""
    if key is None:
        return
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", ())
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == jnp.uint32 and len(shape) == 1):
        wanted = "be one random key, such as `jax.random.fold_in(key, step)`"
        found = repr(key) if dtype is None else f"{dtype}{list(shape)}"
        raise TypeError(checks.must(op, "rounding_key", wanted, found))


def add_updates(updates: Tree, params: Tree, stored: Tree, key: Array | None) -> Tree:
    """Returns `params + updates` in the dtypes of `stored`, rounded at random if given a `key`."""
    positions = itertools.count()

    def add(update: Any, param: Any, like: Any) -> Any:
        position = next(positions)
        if update is None or param is None:
            return param
        dtype = jnp.result_type(like)
        if key is None or checks.kind(dtype) != "f" or dtype.itemsize >= 4:
            return optax.apply_updates(param, update).astype(dtype)
        new = jnp.asarray(param, jnp.float32) + jnp.asarray(update, jnp.float32)
        return round_randomly(new, dtype, jax.random.fold_in(key, position))

    return jax.tree.map(add, updates, params, stored, is_leaf=lambda x: x is None)
