"""Gradient descent."""

from typing import NamedTuple

import optax
from jax import Array

from .._core.dense import dense
from .._core.rule import Step, rule
from .._core.transform import transform
from .._core.types import Scalar, ScalarOrSchedule, Tree


@rule(kinds="fc")
def _gradient_descent(s: Step, alpha: Array) -> None:
    s.descend(s.grad * alpha)


def apply_gradient_descent(
    var: Tree, alpha: Scalar, delta: Tree, *, use_locking: bool = False
) -> Tree:
    """One step of gradient descent at the rate `alpha`. Returns the new `var`.

        var -= alpha * delta

    Examples:
        >>> ja.apply_gradient_descent([1.0, 2.0], 0.5, [1.0, -1.0])
        Array([0.5, 2.5], dtype=float32)
    """
    return dense("apply_gradient_descent", _gradient_descent, locals(), gradient="delta")


class GradientDescentState(NamedTuple):
    """The state of `gradient_descent` and `proximal_gradient_descent`."""

    count: Array  # type: ignore[assignment]


def rate_as_alpha(hypers: dict[str, Array], step: Array) -> dict[str, Array]:
    """The gradient descent ops, unlike the others, call their rate `alpha`."""
    return {"alpha" if name == "lr" else name: value for name, value in hypers.items()}


def gradient_descent(learning_rate: ScalarOrSchedule) -> optax.GradientTransformation:
    """`apply_gradient_descent` as a transform, like `tf.compat.v1.train.GradientDescentOptimizer`.

    Args:
        learning_rate: A number or a schedule.
    """
    return transform(
        "gradient_descent", _gradient_descent, GradientDescentState, locals(), derive=rate_as_alpha
    )
