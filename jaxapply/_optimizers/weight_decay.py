"""Decoupled weight decay for any of jaxapply's optimizers."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core import checks
from .._core.numerics import wide
from .._core.transform import Transform, check_params, hyper, value_at
from .._core.types import ScalarOrSchedule, Tree, is_none

_OP = "with_weight_decay"


def with_weight_decay(
    tx: optax.GradientTransformation, weight_decay: ScalarOrSchedule
) -> optax.GradientTransformation:
    """Adds decoupled weight decay to one of jaxapply's optimizers, as AdamW does to Adam.

    Each update also subtracts `learning_rate * weight_decay` times the weight. The state is that
    of `tx`, so a run can start or stop decaying at any step. A parameter whose gradient is `None`
    does not decay.

    Args:
        tx: One of jaxapply's optimizers, such as `ja.adam(rate)`.
        weight_decay: A number that is at least 0, or a schedule of such numbers.

    Examples:
        >>> params, tx = jnp.array([2.0, 4.0]), ja.with_weight_decay(ja.gradient_descent(0.5), 0.25)
        >>> print(ja.apply_gradients(tx, jnp.array([1.0, 0.0]), tx.init(params), params)[0])
        [1.25 3.5 ]
    """
    inner = _with_known_rate(tx)
    decay = hyper(_OP, "weight_decay", weight_decay, checks.NON_NEGATIVE)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        check_params(_OP, params, "this optimizer decays them")
        steps, new_state = inner.update(updates, state, params, **extra)
        rate_now = value_at(inner.learning_rate, state.count)
        decay_now = value_at(decay, state.count)

        def decayed(step: Array | None, param: Any) -> Array | None:
            if step is None:
                return None
            dtype = wide(step.dtype)
            share = jnp.asarray(rate_now, dtype) * jnp.asarray(decay_now, dtype)
            return (step.astype(dtype) - share * jnp.asarray(param, dtype)).astype(step.dtype)

        return jax.tree.map(decayed, steps, params, is_leaf=is_none), new_state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _with_known_rate(tx: Any) -> Transform:
    """`tx`, if it is one of the optimizers that tell their learning rate."""
    checks.transform(_OP, "tx", tx)
    if not isinstance(tx, Transform):
        wanted = (
            "be one of jaxapply's optimizers, whose rate is known (wrap the optimizer before you "
            "chain it; with Optax's, use `optax.adamw` or `optax.add_decayed_weights`)"
        )
        raise TypeError(checks.must(_OP, "tx", wanted, "another transform"))
    return tx
