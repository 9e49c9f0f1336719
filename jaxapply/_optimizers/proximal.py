"""Proximal gradient descent and proximal Adagrad (FOBOS: Duchi and Singer, 2009)."""

from dataclasses import replace

import jax.numpy as jnp
import optax
from jax import Array

from .._core.checks import NON_NEGATIVE, POSITIVE
from .._core.dense import dense
from .._core.numerics import shrink, sqrt
from .._core.rule import Rule
from .._core.sparse import sparse
from .._core.transform import number, transform
from .._core.types import DType, Duplicates, Scalar, ScalarOrSchedule, Tree, Value
from .adagrad import AdagradState
from .gradient_descent import GradientDescentState, rate_as_alpha


def _proximal_gradient_descent(
    var: Array, grad: Array, *, alpha: Array, l1: Array, l2: Array
) -> tuple[Array, ...]:
    return (shrink(var - grad * alpha, alpha * jnp.where(l1 < 0, 0, l1)) / (1 + alpha * l2),)


def _proximal_adagrad(
    var: Array, grad: Array, accum: Array, *, lr: Array, l1: Array, l2: Array
) -> tuple[Array, ...]:
    accum += grad**2
    return *_proximal_gradient_descent(var, grad, alpha=lr / sqrt(accum), l1=l1, l2=l2), accum


_LIMITS = {"lr": POSITIVE, "l1": NON_NEGATIVE, "l2": NON_NEGATIVE}
PROXIMAL_GRADIENT_DESCENT = Rule(_proximal_gradient_descent, reads_var=True)
PROXIMAL_ADAGRAD = Rule(
    _proximal_adagrad, ("accum",), divisors=("accum",), reads_var=True, limits=lambda: _LIMITS
)
_WITH_WARM_UP = replace(PROXIMAL_ADAGRAD, limits=lambda: _LIMITS | {"lr": NON_NEGATIVE})


def apply_proximal_gradient_descent(
    var: Tree, alpha: Scalar, l1: Scalar, l2: Scalar, delta: Tree, *, use_locking: bool = False
) -> Tree:
    """A gradient step at the rate `alpha`, then L1 and L2 shrinkage. Returns the new `var`.

        moved = var - alpha * delta
        var = sign(moved) * max(|moved| - alpha * l1, 0) / (1 + alpha * l2)

    As in TensorFlow, a negative `l1` acts as 0.

    Examples:
        >>> settings = dict(alpha=0.5, l1=1.0, l2=0.0)
        >>> ja.apply_proximal_gradient_descent(var=[2.0, 0.75], delta=[1.0, 1.0], **settings)
        Array([1., 0.], dtype=float32)
    """
    return dense(
        "apply_proximal_gradient_descent",
        PROXIMAL_GRADIENT_DESCENT,
        var,
        alpha=alpha,
        l1=l1,
        l2=l2,
        delta=delta,
    )


def sparse_apply_proximal_gradient_descent(
    var: Value,
    alpha: Scalar,
    l1: Scalar,
    l2: Scalar,
    grad: Value,
    indices: Value,
    *,
    use_locking: bool = False,
    duplicates: Duplicates = "sequential",
) -> Array:
    """Runs `apply_proximal_gradient_descent` on the rows at `indices`.

    `grad` has a row for each index.
    """
    return sparse(
        "sparse_apply_proximal_gradient_descent",
        PROXIMAL_GRADIENT_DESCENT,
        var,
        alpha=alpha,
        l1=l1,
        l2=l2,
        grad=grad,
        indices=indices,
        duplicates=duplicates,
    )


def apply_proximal_adagrad(
    var: Tree,
    accum: Tree,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    grad: Tree,
    *,
    use_locking: bool = False,
) -> tuple[Tree, Tree]:
    """One step of proximal Adagrad. Returns the new `(var, accum)`.

    This is `apply_proximal_gradient_descent` with Adagrad's rate as its `alpha`:

        accum += grad**2
        alpha = lr / sqrt(accum)

    `lr` must be positive, and `l1` and `l2` non-negative.

    Examples:
        >>> settings = dict(lr=1.0, l1=1.0, l2=0.0)
        >>> var, accum = ja.apply_proximal_adagrad(var=[2.0], accum=[3.0], grad=[1.0], **settings)
        >>> print(var, accum)
        [1.] [4.]
    """
    return dense(
        "apply_proximal_adagrad", PROXIMAL_ADAGRAD, var, accum, lr=lr, l1=l1, l2=l2, grad=grad
    )


def sparse_apply_proximal_adagrad(
    var: Value,
    accum: Value,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    grad: Value,
    indices: Value,
    *,
    use_locking: bool = False,
    duplicates: Duplicates = "sequential",
) -> tuple[Array, Array]:
    """Runs `apply_proximal_adagrad` on the rows at `indices`. `grad` has a row for each index."""
    return sparse(
        "sparse_apply_proximal_adagrad",
        PROXIMAL_ADAGRAD,
        var,
        accum,
        lr=lr,
        l1=l1,
        l2=l2,
        grad=grad,
        indices=indices,
        duplicates=duplicates,
    )


def proximal_gradient_descent(
    learning_rate: ScalarOrSchedule, l1: Scalar = 0.0, l2: Scalar = 0.0
) -> optax.GradientTransformation:
    """Gradient descent with L1 and L2 penalties. See `apply_proximal_gradient_descent`.

    Its `update` needs `params`, and it must come last in a chain.

    Args:
        learning_rate: A number or a schedule.
        l1: The strength of the L1 penalty, which sets weights to exactly 0.
        l2: The strength of the L2 penalty.
    """
    return transform(
        "proximal_gradient_descent",
        PROXIMAL_GRADIENT_DESCENT,
        GradientDescentState,
        learning_rate,
        l1=l1,
        l2=l2,
        derive=rate_as_alpha,
    )


def proximal_adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: Scalar = 0.1,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
    *,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """Adagrad with L1 and L2 penalties. See `apply_proximal_adagrad` for the step.

    Its `update` needs `params`, and it must come last in a chain.

    Args:
        learning_rate: A non-negative number or a schedule.
        initial_accumulator_value: The first value of `accum`; positive.
        l1: The strength of the L1 penalty, which sets weights to exactly 0; non-negative.
        l2: The strength of the L2 penalty; non-negative.
        state_dtype: The dtype of the slots; by default the parameters', but at least float32.
    """
    op = "proximal_adagrad"
    start = number(op, "initial_accumulator_value", initial_accumulator_value, POSITIVE)
    return transform(
        op,
        _WITH_WARM_UP,
        AdagradState,
        learning_rate,
        l1=l1,
        l2=l2,
        state_dtype=state_dtype,
        starts={"accum": start},
    )
