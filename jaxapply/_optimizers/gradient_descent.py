"""Gradient descent."""

from typing import NamedTuple

import optax
from jax import Array

from .._core.dense import dense
from .._core.rule import Rule
from .._core.transform import transform
from .._core.types import Scalar, ScalarOrSchedule, Tree


def _gradient_descent(grad: Array, *, alpha: Array) -> tuple[Array, ...]:
    return (-alpha * grad,)


GRADIENT_DESCENT = Rule(_gradient_descent, kinds="fc")


def apply_gradient_descent(
    var: Tree, alpha: Scalar, delta: Tree, *, use_locking: bool = False
) -> Tree:
    """One step of gradient descent at the rate `alpha`. Returns the new `var`.

        var -= alpha * delta

    Examples:
        >>> ja.apply_gradient_descent(var=[1.0, 2.0], alpha=0.5, delta=[1.0, -1.0])
        Array([0.5, 2.5], dtype=float32)
    """
    return dense("apply_gradient_descent", GRADIENT_DESCENT, var, alpha=alpha, delta=delta)


class GradientDescentState(NamedTuple):
    """The state of `gradient_descent` and `proximal_gradient_descent`."""

    count: Array  # type: ignore[assignment]


def rate_as_alpha(step: Array, *, lr: Array, **hypers: Array) -> dict[str, Array]:
    """The gradient descent ops, unlike the others, call their rate `alpha`."""
    return {**hypers, "alpha": lr}


def gradient_descent(learning_rate: ScalarOrSchedule) -> optax.GradientTransformation:
    """Plain gradient descent, as in `tf.compat.v1.train.GradientDescentOptimizer`.

    Args:
        learning_rate: A number or a schedule.
    """
    return transform(
        "gradient_descent",
        GRADIENT_DESCENT,
        GradientDescentState,
        learning_rate,
        derive=rate_as_alpha,
    )
