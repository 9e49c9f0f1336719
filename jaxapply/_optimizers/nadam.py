"""Nadam (Dozat, 2016), as every generation of Keras computes it. It has no TensorFlow op."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from .._core.numerics import ema, sqrt
from .._core.rule import Rule
from .._core.transform import transform
from .._core.types import ScalarOrSchedule, Tree
from .adam import AdamState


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


_NADAM = Rule(_nadam, ("m", "v"), divisors=("v",))


class LegacyNadamState(NamedTuple):
    """Adam's moments, and the product of the momenta so far.

    It serves every generation of Keras, but saved states depend on this name.
    """

    count: Array  # type: ignore[assignment]
    m: Tree
    v: Tree
    m_cache: Array


def momentum_at(step: Any, b1: float, schedule_decay: float = 1.0) -> Any:
    """The momentum of a step, counted from 1. It warms up from half of `b1`."""
    return b1 * (1 - 0.5 * 0.96 ** (schedule_decay * step))


def nadam(
    learning_rate: ScalarOrSchedule, b1: float, b2: float, eps: float, schedule_decay: float = 1.0
) -> optax.GradientTransformation:
    """Nadam. Unlike that of `adam(nesterov=True)`, its momentum warms up, by `momentum_at`."""

    def moments(**weights: Any) -> optax.GradientTransformation:
        return transform(
            "nadam", _NADAM, AdamState, learning_rate, b1=b1, b2=b2, eps=eps, **weights
        )

    def init(params: Tree) -> LegacyNadamState:
        state: Any = moments().init(params)
        return LegacyNadamState(state.count, state.m, state.v, jnp.ones(()))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, LegacyNadamState]:
        step = state.count.astype(state.m_cache.dtype) + 1
        now, ahead = (momentum_at(t, b1, schedule_decay) for t in (step, step + 1))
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


def restore_product(state: LegacyNadamState, b1: float, **_: Any) -> LegacyNadamState:
    """Recomputes `m_cache` if it is still 1, since Keras 2 leaves it out of saved models."""
    if state.m_cache != 1:
        return state
    steps = np.arange(min(int(state.count), 100_000)) + 1  # The product is 0 long before that.
    return state._replace(m_cache=jnp.full_like(state.m_cache, momentum_at(steps, b1).prod()))
