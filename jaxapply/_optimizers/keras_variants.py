"""Keras's Adagrad and Adam, where they differ from TensorFlow's ops only in their epsilon."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core.types import ScalarOrSchedule
from .adagrad import AdagradState, adagrad
from .adam import adam


def keras_adagrad(
    learning_rate: ScalarOrSchedule, initial_accumulator_value: float, eps: float
) -> optax.GradientTransformation:
    """Keras adds epsilon inside the root, which is the same as adding it to the accumulator."""
    return adagrad(learning_rate, initial_accumulator_value + eps)


def add_epsilon(state: AdagradState, eps: float, **_: Any) -> AdagradState:
    """The state of `keras_adagrad`, from one that holds Keras's own accumulator."""
    return state._replace(accum=jax.tree.map(lambda accum: accum + eps, state.accum))


def keras2_adam(
    b2: float, eps: float, adaptive_eps: bool, **arguments: Any
) -> optax.GradientTransformation:
    """With `adaptive_eps`, epsilon acts as if it were added after the bias correction."""

    def corrected(count: Array) -> Array:
        return eps * jnp.sqrt(1 - b2 ** (count.astype(float) + 1))

    return adam(b2=b2, eps=corrected if adaptive_eps else eps, **arguments)
