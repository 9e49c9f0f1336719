"""What Keras does around an optimizer's step: clipping before it, and weight decay."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core.types import ScalarOrSchedule, Tree
from .._optimizers.legacy_rmsprop import LegacyRMSpropState
from .._optimizers.nadam import LegacyNadamState
from .refusal import refusal

# Pickles name these two states by this module.
LegacyRMSpropState.__module__ = LegacyNadamState.__module__ = __name__


def rate_at(learning_rate: ScalarOrSchedule, count: Array) -> Any:
    """The rate of the step that follows `count` finished ones."""
    return learning_rate(count) if callable(learning_rate) else learning_rate


def clip_by_leaf_norm(max_norm: float) -> optax.GradientTransformation:
    """Keras's `clipnorm`, which limits each variable's gradient on its own."""
    clip = optax.clip_by_global_norm(max_norm)
    return optax.stateless(
        lambda grads, _: jax.tree.map(lambda grad: clip.update(grad, clip.init(grad))[0], grads)
    )


def mask_for(op: str, params: Tree, decays: Mapping[str, bool]) -> Tree:
    """Whether each parameter decays. It goes by path, since `optax.partition` hides leaves."""
    everywhere = all(decays.values())

    def look_up(path: Any, _: Any) -> bool:
        key = jax.tree_util.keystr(path)
        if not everywhere and key not in decays:
            wanted = "be a converted variable, since some are excluded from weight decay"
            remedy = "Convert the variables in the tree structure that you train"
            raise ValueError(refusal(op, "params" + key, wanted, "another path", remedy))
        return everywhere or decays[key]

    return jax.tree.map_with_path(look_up, params)


def decay_before(
    op: str,
    inner: optax.GradientTransformation,
    learning_rate: ScalarOrSchedule,
    weight_decay: float,
    decays: Mapping[str, bool],
) -> optax.GradientTransformation:
    """Keras's `weight_decay`: shrinks the weights, then lets `inner` step from there.

    `optax.add_decayed_weights` would be wrong for FTRL, whose step reads the shrunken weights.
    """

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        if params is None:
            wanted = "be passed to `update`, since this optimizer decays them"
            remedy = "Call `tx.update(grads, opt_state, params)`"
            raise ValueError(refusal(op, "params", wanted, None, remedy))
        share = weight_decay * rate_at(learning_rate, state.count)
        decayed = jax.tree.map(
            lambda x, chosen: x - x * jnp.asarray(share, x.dtype) if chosen else x,
            params,
            mask_for(op, params, decays),
        )
        updates, state = inner.update(updates, state, decayed)
        return jax.tree.map(
            lambda step, start, x: None if step is None else step + (start - x),
            updates,
            decayed,
            params,
            is_leaf=lambda step: step is None,
        ), state

    return optax.with_extra_args_support(optax.GradientTransformation(inner.init, update))
