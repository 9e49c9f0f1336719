"""Momentum (Polyak, 1964; Sutskever et al., 2013), in TensorFlow's two conventions."""

from typing import NamedTuple

import optax
from jax import Array

from .._core.checks import flag
from .._core.dense import dense
from .._core.rule import Rule
from .._core.sparse import sparse
from .._core.transform import transform
from .._core.types import DType, Duplicates, Scalar, ScalarOrSchedule, Tree, Value


def _momentum(
    grad: Array, accum: Array, *, lr: Array, momentum: Array, use_nesterov: bool
) -> tuple[Array, ...]:
    accum = accum * momentum + grad
    return -(grad * lr + accum * momentum * lr if use_nesterov else accum * lr), accum


def _keras_momentum(
    grad: Array, accum: Array, *, lr: Array, momentum: Array, use_nesterov: bool
) -> tuple[Array, ...]:
    accum = accum * momentum - grad * lr
    return accum * momentum - grad * lr if use_nesterov else accum, accum


MOMENTUM = Rule(_momentum, ("accum",), flags=("use_nesterov",), kinds="fc")
KERAS_MOMENTUM = Rule(_keras_momentum, ("accum",), flags=("use_nesterov",), kinds="fc")


def apply_momentum(
    var: Tree,
    accum: Tree,
    lr: Scalar,
    grad: Tree,
    momentum: Scalar,
    *,
    use_locking: bool = False,
    use_nesterov: bool = False,
) -> tuple[Tree, Tree]:
    """One step with momentum, whose slot sums gradients. Returns the new `(var, accum)`.

        accum = momentum * accum + grad
        var -= lr * accum                        # or, with use_nesterov:
        var -= lr * (grad + momentum * accum)

    Examples:
        >>> var, accum = ja.apply_momentum(var=[3.0], accum=[2.0], lr=0.5, grad=[1.0], momentum=0.5)
        >>> print(var, accum)
        [2.] [2.]
    """
    return dense(
        "apply_momentum",
        MOMENTUM,
        var,
        accum,
        lr=lr,
        grad=grad,
        momentum=momentum,
        use_nesterov=use_nesterov,
    )


def sparse_apply_momentum(
    var: Value,
    accum: Value,
    lr: Scalar,
    grad: Value,
    indices: Value,
    momentum: Scalar,
    *,
    use_locking: bool = False,
    use_nesterov: bool = False,
    duplicates: Duplicates = "sequential",
) -> tuple[Array, Array]:
    """Runs `apply_momentum` on the rows at `indices`. `grad` has a row for each index."""
    return sparse(
        "sparse_apply_momentum",
        MOMENTUM,
        var,
        accum,
        lr=lr,
        grad=grad,
        indices=indices,
        momentum=momentum,
        use_nesterov=use_nesterov,
        duplicates=duplicates,
    )


def apply_keras_momentum(
    var: Tree,
    accum: Tree,
    lr: Scalar,
    grad: Tree,
    momentum: Scalar,
    *,
    use_locking: bool = False,
    use_nesterov: bool = False,
) -> tuple[Tree, Tree]:
    """One step with momentum, whose slot sums steps. Returns the new `(var, accum)`.

        accum = momentum * accum - lr * grad
        var += accum                             # or, with use_nesterov:
        var += momentum * accum - lr * grad

    It moves like `apply_momentum` as long as `lr` is constant.

    Examples:
        >>> settings = dict(lr=0.5, momentum=0.5)
        >>> var, accum = ja.apply_keras_momentum(var=[3.0], accum=[-1.0], grad=[1.0], **settings)
        >>> print(var, accum)
        [2.] [-1.]
    """
    return dense(
        "apply_keras_momentum",
        KERAS_MOMENTUM,
        var,
        accum,
        lr=lr,
        grad=grad,
        momentum=momentum,
        use_nesterov=use_nesterov,
    )


def sparse_apply_keras_momentum(
    var: Value,
    accum: Value,
    lr: Scalar,
    grad: Value,
    indices: Value,
    momentum: Scalar,
    *,
    use_locking: bool = False,
    use_nesterov: bool = False,
    duplicates: Duplicates = "sequential",
) -> tuple[Array, Array]:
    """Runs `apply_keras_momentum` on the rows at `indices`. `grad` has a row for each index."""
    return sparse(
        "sparse_apply_keras_momentum",
        KERAS_MOMENTUM,
        var,
        accum,
        lr=lr,
        grad=grad,
        indices=indices,
        momentum=momentum,
        use_nesterov=use_nesterov,
        duplicates=duplicates,
    )


class MomentumState(NamedTuple):
    """The state of `momentum` and `keras_momentum`."""

    count: Array  # type: ignore[assignment]
    accum: Tree


def momentum(
    learning_rate: ScalarOrSchedule,
    momentum: Scalar = 0.9,
    *,
    nesterov: bool = False,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """Momentum, as in `tf.compat.v1.train.MomentumOptimizer`. See `apply_momentum` for the step.

    Args:
        learning_rate: A number or a schedule.
        momentum: The share of the slot that each step keeps.
        nesterov: Whether to use Nesterov momentum, which looks one step ahead.
        state_dtype: The dtype of the slots; by default the parameters', but at least float32.
    """
    return transform(
        "momentum",
        MOMENTUM,
        MomentumState,
        learning_rate,
        momentum=momentum,
        use_nesterov=flag("momentum", "nesterov", nesterov),
        state_dtype=state_dtype,
    )


def keras_momentum(
    learning_rate: ScalarOrSchedule,
    momentum: Scalar = 0.9,
    *,
    nesterov: bool = False,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """Momentum, as in Keras's `SGD`. See `apply_keras_momentum` for the step.

    It takes the same arguments as `momentum`.
    """
    return transform(
        "keras_momentum",
        KERAS_MOMENTUM,
        MomentumState,
        learning_rate,
        momentum=momentum,
        use_nesterov=flag("keras_momentum", "nesterov", nesterov),
        state_dtype=state_dtype,
    )
