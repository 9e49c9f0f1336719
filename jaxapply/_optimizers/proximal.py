"""Proximal gradient descent and proximal Adagrad (FOBOS: Duchi and Singer, 2009)."""

import jax.numpy as jnp
import optax
from jax import Array

from .._core.checks import NON_NEGATIVE, POSITIVE
from .._core.dense import dense
from .._core.numerics import shrink, sqrt
from .._core.rule import Step, rule
from .._core.sparse import sparse
from .._core.transform import transform
from .._core.types import DType, Duplicates, Scalar, ScalarOrSchedule, Tree, Value
from .adagrad import AdagradState
from .gradient_descent import GradientDescentState, rate_as_alpha


def _proximal_step(s: Step, rate: Array, l1: Array, l2: Array) -> None:
    s.var = shrink(s.var - s.grad * rate, rate * jnp.where(l1 < 0, 0, l1)) / (1 + rate * l2)


@rule(reads_var=True)
def _proximal_gradient_descent(s: Step, alpha: Array, l1: Array, l2: Array) -> None:
    _proximal_step(s, alpha, l1, l2)


@rule(
    "accum", reads_var=True, limits=lambda: {"lr": POSITIVE, "l1": NON_NEGATIVE, "l2": NON_NEGATIVE}
)
def _proximal_adagrad(s: Step, lr: Array, l1: Array, l2: Array) -> None:
    s.accum += s.grad**2
    _proximal_step(s, lr / sqrt(s.accum), l1, l2)


def apply_proximal_gradient_descent(
    var: Tree, alpha: Scalar, l1: Scalar, l2: Scalar, delta: Tree, *, use_locking: bool = False
) -> Tree:
    """A gradient step at the rate `alpha`, then L1 and L2 shrinkage. Returns the new `var`.

        moved = var - alpha * delta
        var = sign(moved) * max(|moved| - alpha * l1, 0) / (1 + alpha * l2)

    As in TensorFlow, a negative `l1` acts as 0.

    Examples:
        >>> ja.apply_proximal_gradient_descent([2.0, 0.75], 0.5, 1.0, 0.0, [1.0, 1.0])
        Array([1., 0.], dtype=float32)
    """
    return dense(
        "apply_proximal_gradient_descent", _proximal_gradient_descent, locals(), gradient="delta"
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
    """`apply_proximal_gradient_descent` on the rows `indices`, with one row of `grad` for each."""
    return sparse("sparse_apply_proximal_gradient_descent", _proximal_gradient_descent, locals())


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
    """`apply_proximal_gradient_descent` at Adagrad's rate. Returns the new `(var, accum)`.

        accum += grad**2
        alpha = lr / sqrt(accum)

    `lr` must be positive, and `l1` and `l2` non-negative.

    Examples:
        >>> var, accum = ja.apply_proximal_adagrad([2.0], [3.0], 1.0, 1.0, 0.0, [1.0])
        >>> print(var, accum)
        [1.] [4.]
    """
    return dense("apply_proximal_adagrad", _proximal_adagrad, locals())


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
    """`apply_proximal_adagrad` on the rows `indices`, with one row of `grad` for each."""
    return sparse("sparse_apply_proximal_adagrad", _proximal_adagrad, locals())


def proximal_gradient_descent(
    learning_rate: ScalarOrSchedule, l1: Scalar = 0.0, l2: Scalar = 0.0
) -> optax.GradientTransformation:
    """`apply_proximal_gradient_descent` as a transform. It needs `params` and goes last in a chain.

    Args:
        learning_rate: A number or a schedule.
        l1: The strength of the L1 penalty, which sets weights to exactly 0.
        l2: The strength of the L2 penalty.
    """
    return transform(
        "proximal_gradient_descent",
        _proximal_gradient_descent,
        GradientDescentState,
        locals(),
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
    """`apply_proximal_adagrad` as a transform. It needs `params` and goes last in a chain.

    Args:
        learning_rate: A non-negative number or a schedule.
        initial_accumulator_value: Where `accum` starts; positive.
        l1: The strength of the L1 penalty, which sets weights to exactly 0; non-negative.
        l2: The strength of the L2 penalty; non-negative.
        state_dtype: The dtype of the slots; by default, the parameters'.
    """
    return transform(
        "proximal_adagrad",
        _proximal_adagrad,
        AdagradState,
        locals(),
        starts={"accum": "initial_accumulator_value"},
        limits={
            **_proximal_adagrad.limits(),
            "learning_rate": NON_NEGATIVE,
            "initial_accumulator_value": POSITIVE,
        },
    )
