"""Keras's learning-rate schedules. The keywords and their defaults are those of Keras's configs.

Each takes the count of finished steps, and computes in float32 as Keras does.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _float(x: Array | float) -> Array:
    return jnp.asarray(x).astype(jnp.float32)


def _quotient(x: Array, y: Array | float) -> Array:
    """`x / y`, and exactly a whole number where it should be one.

    Plain division can fall short of that, and a stair would then end a step late. XLA multiplies by
    the inverse of a constant, and does not round its quotients correctly on every device.
    """
    whole, rest = jnp.divmod(x, y)
    up = rest > y - rest  # From the nearest whole number, a small rest cannot spoil the rounding.
    return _float(whole) + _float(up) + _float(jnp.where(up, rest - y, rest)) / _float(y)


def _periods(count: Array, length: float, staircase: bool = False) -> Array:
    whole = length % 1 == 0 and length < 2**31
    periods = _quotient(count, int(length)) if whole else _quotient(_float(count), length)
    return jnp.floor(periods) if staircase else periods


def _cosine(fraction: Array, alpha: float, peak: Array | float = 1.0) -> Array:
    return (1 - alpha) * peak * 0.5 * (1 + jnp.cos(math.pi * fraction)) + alpha


def _exponential(
    count: Array,
    *,
    initial_learning_rate: float,
    decay_steps: float,
    decay_rate: float,
    staircase: bool = False,
) -> Array:
    return initial_learning_rate * decay_rate ** _periods(count, decay_steps, staircase)


def _inverse_time(
    count: Array,
    *,
    initial_learning_rate: float,
    decay_steps: float,
    decay_rate: float,
    staircase: bool = False,
) -> Array:
    return initial_learning_rate / (1 + decay_rate * _periods(count, decay_steps, staircase))


def _piecewise_constant(
    count: Array, *, boundaries: Sequence[float], values: Sequence[float]
) -> Array:
    # The step at a boundary still has the earlier value.
    edges = np.clip(boundaries, -1, 2**31 - 1).astype(np.int32)
    return jnp.asarray(values, jnp.float32)[jnp.searchsorted(edges, count, method="compare_all")]


def _polynomial(
    count: Array,
    *,
    initial_learning_rate: float,
    decay_steps: float,
    end_learning_rate: float = 0.0001,
    power: float = 1.0,
    cycle: bool = False,
) -> Array:
    cycles = jnp.maximum(jnp.ceil(_periods(count, decay_steps)), 1) if cycle else 1
    span = cycles * decay_steps
    left = jnp.maximum(span - _float(count), 0) / span
    return (initial_learning_rate - end_learning_rate) * left**power + end_learning_rate


def _cosine_decay(
    count: Array,
    *,
    initial_learning_rate: float,
    decay_steps: float,
    alpha: float = 0.0,
    warmup_target: float | None = None,
    warmup_steps: float = 0,
) -> Array:
    if warmup_target is None:
        warmup_target, warmup_steps = initial_learning_rate, 0
    step = _float(count)
    rise = (warmup_target - initial_learning_rate) * step / (warmup_steps or 1)
    fall = _cosine(jnp.minimum(step - warmup_steps, decay_steps) / decay_steps, alpha)
    return jnp.where(step < warmup_steps, initial_learning_rate + rise, warmup_target * fall)


def _cosine_restarts(
    count: Array,
    *,
    initial_learning_rate: float,
    first_decay_steps: float,
    t_mul: float = 2.0,
    m_mul: float = 1.0,
    alpha: float = 0.0,
) -> Array:
    periods = _periods(count, first_decay_steps)
    if t_mul == 1:
        restarts, fraction = jnp.divmod(periods, 1)
    else:
        # XLA would take the logarithm of a constant by another method than that of the periods.
        growth = lax.optimization_barrier(t_mul + 0 * periods)
        restarts = jnp.floor(_quotient(jnp.log(1 - periods * (1 - growth)), jnp.log(growth)))
        length = growth**restarts
        fraction = (periods - (1 - length) / (1 - growth)) / length
    return initial_learning_rate * _cosine(fraction, alpha, m_mul**restarts)


SCHEDULES: dict[str, Callable[..., Array]] = {
    "ExponentialDecay": _exponential,
    "InverseTimeDecay": _inverse_time,
    "PiecewiseConstantDecay": _piecewise_constant,
    "PolynomialDecay": _polynomial,
    "CosineDecay": _cosine_decay,
    "CosineDecayRestarts": _cosine_restarts,
}
