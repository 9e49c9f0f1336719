"""LAMB (You et al., 2020), as Keras computes it. It has no TensorFlow op."""

import jax.numpy as jnp
import optax
from jax import Array

from .._core.numerics import mix, sqrt
from .._core.rule import Rule
from .._core.transform import transform
from .._core.types import ScalarOrSchedule
from .adam import AdamState


def _lamb(
    var: Array,
    grad: Array,
    m: Array,
    v: Array,
    *,
    step: Array,
    lr: Array,
    b1: Array,
    b2: Array,
    eps: Array,
) -> tuple[Array, ...]:
    m = mix(m, grad, b1)
    v = mix(v, grad**2, b2)
    direction = m / (1 - b1**step) / (sqrt(v / (1 - b2**step)) + eps)
    size, length = (sqrt(jnp.sum(x**2)) for x in (var, direction))
    trusted = (size > 0) & (length > 0)
    ratio = jnp.where(trusted, size, 1) / jnp.where(trusted, length, 1)
    return var - ratio * lr * direction, m, v


_LAMB = Rule(_lamb, ("m", "v"), divisors=("v",), reads_var=True)


def _with_step(step: Array, **hypers: Array) -> dict[str, Array]:
    return {**hypers, "step": step}


def lamb(
    learning_rate: ScalarOrSchedule, b1: float, b2: float, eps: float
) -> optax.GradientTransformation:
    """Steps in Adam's direction, by the learning rate times the norm of each variable.

    Unlike in `optax.lamb`, weight decay is no part of that direction. Keras applies it beforehand.
    """
    return transform(
        "lamb", _LAMB, AdamState, learning_rate, derive=_with_step, b1=b1, b2=b2, eps=eps
    )
