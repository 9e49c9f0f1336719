"""Lion (Chen et al., 2023), as Keras computes it. It has no TensorFlow op."""

import jax.numpy as jnp
import optax
from jax import Array

from .._core.numerics import ema
from .._core.rule import Rule
from .._core.transform import transform
from .._core.types import ScalarOrSchedule
from .sign import SignState


def _lion(grad: Array, m: Array, *, lr: Array, b1: Array, b2: Array) -> tuple[Array, ...]:
    return -lr * jnp.sign(ema(m, grad, b1)), ema(m, grad, b2)


_LION = Rule(_lion, ("m",))


def lion(learning_rate: ScalarOrSchedule, b1: float, b2: float) -> optax.GradientTransformation:
    """Steps by the sign of an average that decays by `b1`, and stores one that decays by `b2`."""
    return transform("lion", _LION, SignState, learning_rate, b1=b1, b2=b2)
