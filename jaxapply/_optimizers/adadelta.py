"""Adadelta (Zeiler, 2012)."""

from dataclasses import replace
from typing import NamedTuple

import optax
from jax import Array

from .._core.dense import dense
from .._core.numerics import Square, divide, ema, plain_square, sqrt
from .._core.rule import Rule
from .._core.sparse import sparse
from .._core.transform import hyper, transform
from .._core.types import DType, Duplicates, Scalar, ScalarOrSchedule, Tree, Value


def _adadelta(
    grad: Array,
    accum: Array,
    accum_update: Array,
    *,
    lr: Array,
    rho: Array,
    epsilon: Array,
    square: Square = plain_square,
) -> tuple[Array, ...]:
    accum = ema(accum, square(grad), rho)
    delta = sqrt(accum_update + epsilon) / sqrt(accum + epsilon) * grad
    return -lr * delta, accum, ema(accum_update, square(delta), rho)


def _from_new_slots(
    grad: Array, *slots: Array, lr: Array, rho: Array, epsilon: Array, square: Square = plain_square
) -> tuple[Array, ...]:
    # Optax adds the update after the slots have been overwritten. An update that read the old
    # `accum_update` would therefore need an array of its own, so this recovers the old
    # `accum_update + epsilon` from the new slots. That loses no digits, as every term is positive.
    _, accum, accum_update = _adadelta(grad, *slots, lr=lr, rho=rho, epsilon=epsilon, square=square)
    scaled = grad / sqrt(accum + epsilon)
    old = divide(accum_update + rho * epsilon, rho + (1 - rho) * square(scaled))
    return -lr * sqrt(old) * scaled, accum, accum_update


ADADELTA = Rule(_adadelta, ("accum", "accum_update"), divisors=("accum",), kinds="fc")
_FOR_OPTAX = replace(ADADELTA, apply=_from_new_slots, entangled=True)


def apply_adadelta(
    var: Tree,
    accum: Tree,
    accum_update: Tree,
    lr: Scalar,
    rho: Scalar,
    epsilon: Scalar,
    grad: Tree,
    *,
    use_locking: bool = False,
) -> tuple[Tree, Tree, Tree]:
    """One step of Adadelta. Returns the new `(var, accum, accum_update)`.

        accum = rho * accum + (1 - rho) * grad**2
        delta = sqrt(accum_update + epsilon) / sqrt(accum + epsilon) * grad
        var -= lr * delta
        accum_update = rho * accum_update + (1 - rho) * delta**2

    Examples:
        >>> settings = dict(lr=0.5, rho=0.5, epsilon=0.0)
        >>> var, accum, accum_update = ja.apply_adadelta(
        ...     var=[1.0], accum=[4.0], accum_update=[1.0], grad=[2.0], **settings
        ... )
        >>> print(var, accum, accum_update)
        [0.5] [4.] [1.]
    """
    return dense(
        "apply_adadelta",
        ADADELTA,
        var,
        accum,
        accum_update,
        lr=lr,
        rho=rho,
        epsilon=epsilon,
        grad=grad,
    )


def sparse_apply_adadelta(
    var: Value,
    accum: Value,
    accum_update: Value,
    lr: Scalar,
    rho: Scalar,
    epsilon: Scalar,
    grad: Value,
    indices: Value,
    *,
    use_locking: bool = False,
    duplicates: Duplicates = "sequential",
) -> tuple[Array, Array, Array]:
    """Runs `apply_adadelta` on the rows at `indices`. `grad` has a row for each index."""
    return sparse(
        "sparse_apply_adadelta",
        ADADELTA,
        var,
        accum,
        accum_update,
        lr=lr,
        rho=rho,
        epsilon=epsilon,
        grad=grad,
        indices=indices,
        duplicates=duplicates,
    )


class AdadeltaState(NamedTuple):
    """The state of `adadelta`."""

    count: Array  # type: ignore[assignment]
    accum: Tree
    accum_update: Tree


def adadelta(
    learning_rate: ScalarOrSchedule = 0.001,
    rho: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """Adadelta, as in `tf.compat.v1.train.AdadeltaOptimizer`. See `apply_adadelta` for the step.

    Args:
        learning_rate: A number or a schedule. A rate of 1 gives the method of the paper.
        rho: The decay of both averages.
        eps: Added inside both square roots.
        state_dtype: The dtype of the slots; by default the parameters', but at least float32.
    """
    return transform(
        "adadelta",
        _FOR_OPTAX,
        AdadeltaState,
        learning_rate,
        rho=rho,
        epsilon=hyper("adadelta", "eps", eps),
        state_dtype=state_dtype,
    )
