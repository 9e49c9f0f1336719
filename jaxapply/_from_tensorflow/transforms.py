"""What Keras does around an optimizer's step without any state: clipping and weight decay."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core import checks
from .._core.numerics import sqrt
from .._core.rounding import is_half, widened
from .._core.transform import value_at
from .._core.types import ScalarOrSchedule, Tree, is_none
from .._optimizers.legacy_rmsprop import LegacyRMSpropState
from .._optimizers.nadam import LegacyNadamState
from .refusal import refusal

# Pickles name these two states by this module.
LegacyRMSpropState.__module__ = LegacyNadamState.__module__ = __name__


def by_gradient(function: Callable[..., Any], updates: Tree, *trees: Tree) -> Tree:
    """`jax.tree.map`, which also passes each `None` in `updates`, with what it stands for."""
    return jax.tree.map(function, updates, *trees, is_leaf=is_none)


def need_params(op: str, params: Tree, verb: str) -> None:
    """Refuses a call of `update` without the parameters."""
    if params is None:
        wanted = f"be passed to `update`, since this optimizer {verb} them"
        remedy = "Call `tx.update(grads, opt_state, params)`"
        raise ValueError(refusal(op, "params", wanted, None, remedy))


def in_float32(op: str, inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Gives `inner` half-precision values in float32, and rounds only the finished update."""
    inner = optax.with_extra_args_support(inner)

    def narrow(grad: Any, update: Any, param: Any) -> Any:
        return update.astype(grad.dtype) if is_half(grad) and is_half(param) else update

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        if params is not None:
            checks.aligned(op, "updates", updates, {"params": params})
        new, state = inner.update(widened(updates), state, widened(params), **extra)
        return by_gradient(narrow, updates, new, updates if params is None else params), state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _norm(grads: Tree) -> Array:
    return sqrt(jnp.asarray(sum(jnp.sum(x * jnp.conj(x)).real for x in jax.tree.leaves(grads))))


def clip_by_leaf_norm(max_norm: float) -> optax.GradientTransformation:
    """Keras's `clipnorm`, which limits each variable's gradient on its own."""

    def clip(grad: Array) -> Array:
        return grad / jnp.maximum(_norm(grad) / max_norm, 1)

    return optax.stateless(lambda grads, _: jax.tree.map(clip, grads))


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Keras's `global_clipnorm`. If the norm is not finite, every gradient becomes NaN."""

    def clip(grads: Tree, _: Tree) -> Tree:
        norm = _norm(grads)
        scale = jnp.where(norm < jnp.inf, 1 / jnp.maximum(norm / max_norm, 1), jnp.nan)
        return jax.tree.map(lambda grad: grad * scale.astype(jnp.result_type(grad)), grads)

    return optax.stateless(clip)


def decay_before(
    op: str,
    inner: optax.GradientTransformation,
    learning_rate: ScalarOrSchedule,
    weight_decay: float,
    mask: Callable[[Tree], Tree],
) -> optax.GradientTransformation:
    """Keras's `weight_decay`: shrinks the weights, then lets `inner` step from there.

    `optax.add_decayed_weights` would be wrong for FTRL, LAMB and Adafactor, whose steps read the
    shrunken weights. `mask` says for each gradient whether its variable decays.
    """

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        need_params(op, params, "decays")
        share = weight_decay * value_at(learning_rate, state.count)

        def shrink(decays: bool | None, x: Any) -> Any:
            return x - x * jnp.asarray(share, jnp.result_type(x)) if decays else x

        def add_decay(step: Array | None, start: Any, x: Any) -> Array | None:
            return step if step is None or start is x else step + (start - x)

        decayed = by_gradient(shrink, mask(updates), params)
        updates, state = inner.update(updates, state, decayed)
        return by_gradient(add_decay, updates, decayed, params), state

    return optax.GradientTransformation(inner.init, update)
