"""The steps of Keras that are neither a TensorFlow op nor a stock Optax transform."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core import checks
from .._core.numerics import ema, sqrt
from .._core.rule import Rule
from .._core.transform import transform
from .._core.types import ScalarOrSchedule, Tree
from .._optimizers.adagrad import adagrad
from .._optimizers.adam import AdamState


def rate_at(learning_rate: ScalarOrSchedule, count: Array) -> Any:
    """The rate of the step that follows `count` finished ones."""
    return learning_rate(count) if callable(learning_rate) else learning_rate


def clip_by_leaf_norm(max_norm: float) -> optax.GradientTransformation:
    """Keras's `clipnorm`, which limits each variable's gradient on its own."""
    clip = optax.clip_by_global_norm(max_norm)
    return optax.stateless(
        lambda grads, _: jax.tree.map(lambda grad: clip.update(grad, clip.init(grad))[0], grads)
    )


def decay_before(
    inner: optax.GradientTransformation,
    learning_rate: ScalarOrSchedule,
    weight_decay: float,
    mask: Tree,
) -> optax.GradientTransformation:
    """Keras's `weight_decay`: shrinks the weights in `mask`, then lets `inner` step from there.

    `optax.add_decayed_weights` would be wrong for FTRL, whose step reads the shrunken weights.
    """

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        if params is None:
            wanted = "be passed to `update`, since this optimizer decays them"
            raise ValueError(checks.must("from_tensorflow", "params", wanted, None))
        share = weight_decay * rate_at(learning_rate, state.count)
        decayed = jax.tree.map(
            lambda x, decays: x - x * jnp.asarray(share, x.dtype) if decays else x, params, mask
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


def keras_adagrad(
    learning_rate: ScalarOrSchedule, initial_accumulator_value: float, eps: float
) -> optax.GradientTransformation:
    """Keras 3's Adagrad has epsilon inside the root, so the accumulator can hold it."""
    return adagrad(learning_rate, initial_accumulator_value + eps)


def _rmsprop(
    grad: Array, ms: Array, *mg: Array, lr: Array, decay: Array, eps: Array
) -> tuple[Array, ...]:
    ms = ema(ms, grad**2, decay)
    mg = tuple(ema(mean, grad, decay) for mean in mg)
    return -lr * grad / (sqrt(ms - mg[0] ** 2 if mg else ms) + eps), ms, *mg


_RMSPROP = Rule(_rmsprop, ("ms",), squares=("ms",))
_CENTERED_RMSPROP = Rule(_rmsprop, ("ms", "mg"), squares=("ms",))


class LegacyRMSpropState(NamedTuple):
    """The moving mean square and, if centered, the moving mean."""

    count: Array  # type: ignore[assignment]
    ms: Tree
    mg: Tree = None


def legacy_rmsprop(centered: bool, **arguments: Any) -> optax.GradientTransformation:
    """Legacy RMSprop without momentum calls no op, and has epsilon outside the root."""
    chosen = _CENTERED_RMSPROP if centered else _RMSPROP
    return transform("legacy_rmsprop", chosen, LegacyRMSpropState, **arguments)


def _nadam(
    grad: Array,
    m: Array,
    v: Array,
    *,
    lr: Array,
    b1: Array,
    b2: Array,
    eps: Array,
    **weights: Array,
) -> tuple[Array, ...]:
    m = ema(m, grad, b1)
    v = ema(v, grad**2, b2)
    direction = weights["of_grad"] * grad + weights["of_m"] * m
    return -lr * direction / (sqrt(weights["of_v"] * v) + eps), m, v


_NADAM = Rule(_nadam, ("m", "v"), squares=("v",))


class LegacyNadamState(NamedTuple):
    """Adam's moments, and the product of the momenta so far."""

    count: Array  # type: ignore[assignment]
    m: Tree
    v: Tree
    m_cache: Array


def legacy_nadam(
    learning_rate: ScalarOrSchedule, b1: float, b2: float, eps: float, schedule_decay: float
) -> optax.GradientTransformation:
    """Nadam with a warming momentum (Dozat, 2016), which `adam(nesterov=True)` lacks."""

    def moments(**weights: Any) -> optax.GradientTransformation:
        return transform(
            "legacy_nadam", _NADAM, AdamState, learning_rate, b1=b1, b2=b2, eps=eps, **weights
        )

    def init(params: Tree) -> LegacyNadamState:
        state: Any = moments().init(params)
        return LegacyNadamState(state.count, state.m, state.v, jnp.ones(()))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, LegacyNadamState]:
        step = state.count.astype(state.m_cache.dtype) + 1
        now, ahead = (b1 * (1 - 0.5 * 0.96 ** (schedule_decay * t)) for t in (step, step + 1))
        m_cache = state.m_cache * now
        inner = moments(
            of_grad=(1 - now) / (1 - m_cache),
            of_m=ahead / (1 - m_cache * ahead),
            of_v=1 / (1 - b2**step),
        )
        new: Any
        updates, new = inner.update(updates, AdamState(state.count, state.m, state.v), params)
        return updates, LegacyNadamState(new.count, new.m, new.v, m_cache)

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))
