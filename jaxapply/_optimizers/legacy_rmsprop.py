"""RMSprop as Keras's legacy optimizer computes it without momentum. It has no TensorFlow op."""

from typing import Any, NamedTuple

import optax
from jax import Array

from .._core.numerics import ema, sqrt
from .._core.rule import Rule
from .._core.transform import transform
from .._core.types import Tree


def _rmsprop(
    grad: Array, ms: Array, *mg: Array, lr: Array, decay: Array, eps: Array
) -> tuple[Array, ...]:
    ms = ema(ms, grad**2, decay)
    mg = tuple(ema(mean, grad, decay) for mean in mg)
    return -lr * grad / (sqrt(ms - mg[0] ** 2 if mg else ms) + eps), ms, *mg


_RMSPROP = Rule(_rmsprop, ("ms",), divisors=("ms",))
_CENTERED_RMSPROP = Rule(_rmsprop, ("ms", "mg"), divisors=("ms",))


class LegacyRMSpropState(NamedTuple):
    """The moving mean square and, if centered, the moving mean."""

    count: Array  # type: ignore[assignment]
    ms: Tree
    mg: Tree = None


def legacy_rmsprop(centered: bool, **arguments: Any) -> optax.GradientTransformation:
    """Unlike `rmsprop`, this has epsilon outside the root."""
    chosen = _CENTERED_RMSPROP if centered else _RMSPROP
    return transform("legacy_rmsprop", chosen, LegacyRMSpropState, **arguments)
