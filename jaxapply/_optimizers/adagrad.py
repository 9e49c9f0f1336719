"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from .._core.checks import NON_NEGATIVE, POSITIVE, concrete
from .._core.dense import dense
from .._core.numerics import Square, along_rows, plain_square, sqrt
from .._core.rule import Rule
from .._core.sparse import sparse
from .._core.transform import hyper, number, transform
from .._core.types import DType, Duplicates, Scalar, ScalarOrSchedule, Tree, Value


def _adagrad(
    grad: Array,
    accum: Array,
    *,
    lr: Array,
    epsilon: Array | int = 0,
    update_slots: bool = True,
    square: Square = plain_square,
) -> tuple[Array, ...]:
    if update_slots:
        accum += square(grad)
    return -lr * grad / (sqrt(accum) + epsilon), accum


def _rowwise_adagrad(grad: Array, accum: Array, *, lr: Array, epsilon: Array) -> tuple[Array, ...]:
    if 0 not in grad.shape[1:]:  # An empty row has no mean.
        accum += jnp.mean(grad**2, tuple(range(1, grad.ndim)))
    return -along_rows(lr / (sqrt(accum) + epsilon), grad) * grad, accum


ADAGRAD = Rule(_adagrad, ("accum",), divisors=("accum",), flags=("update_slots",), kinds="fc")
ROWWISE_ADAGRAD = Rule(_rowwise_adagrad, ("accum",), rowwise=True)


def apply_adagrad(
    var: Tree,
    accum: Tree,
    lr: Scalar,
    grad: Tree,
    *,
    use_locking: bool = False,
    update_slots: bool = True,
) -> tuple[Tree, Tree]:
    """`apply_adagrad_v2` with an `epsilon` of 0, so a zero `accum` and gradient give NaN.

    Examples:
        >>> var, accum = ja.apply_adagrad(var=[1.0], accum=[3.0], lr=1.0, grad=[1.0])
        >>> print(var, accum)
        [0.5] [4.]
    """
    return dense("apply_adagrad", ADAGRAD, var, accum, lr=lr, grad=grad, update_slots=update_slots)


def sparse_apply_adagrad(
    var: Value,
    accum: Value,
    lr: Scalar,
    grad: Value,
    indices: Value,
    *,
    use_locking: bool = False,
    update_slots: bool = True,
    duplicates: Duplicates = "sequential",
) -> tuple[Array, Array]:
    """Runs `apply_adagrad` on the rows at `indices`. `grad` has a row for each index.

    Examples:
        >>> var, accum = [1.0, 1.0], [3.0, 3.0]
        >>> var, accum = ja.sparse_apply_adagrad(var, accum, lr=1.0, grad=[1.0], indices=[1])
        >>> print(var, accum)
        [1.  0.5] [3. 4.]
    """
    return sparse(
        "sparse_apply_adagrad",
        ADAGRAD,
        var,
        accum,
        lr=lr,
        grad=grad,
        indices=indices,
        update_slots=update_slots,
        duplicates=duplicates,
    )


def apply_adagrad_v2(
    var: Tree,
    accum: Tree,
    lr: Scalar,
    epsilon: Scalar,
    grad: Tree,
    *,
    use_locking: bool = False,
    update_slots: bool = True,
) -> tuple[Tree, Tree]:
    """One step of Adagrad. Returns the new `(var, accum)`.

        accum += grad**2                         # unless update_slots is False
        var -= lr * grad / (sqrt(accum) + epsilon)

    Examples:
        >>> var, accum = ja.apply_adagrad_v2(var=[1.0], accum=[3.0], lr=1, epsilon=2, grad=[1.0])
        >>> print(var, accum)
        [0.75] [4.]
    """
    return dense(
        "apply_adagrad_v2",
        ADAGRAD,
        var,
        accum,
        lr=lr,
        epsilon=epsilon,
        grad=grad,
        update_slots=update_slots,
    )


def sparse_apply_adagrad_v2(
    var: Value,
    accum: Value,
    lr: Scalar,
    epsilon: Scalar,
    grad: Value,
    indices: Value,
    *,
    use_locking: bool = False,
    update_slots: bool = True,
    duplicates: Duplicates = "sequential",
) -> tuple[Array, Array]:
    """Runs `apply_adagrad_v2` on the rows at `indices`. `grad` has a row for each index."""
    return sparse(
        "sparse_apply_adagrad_v2",
        ADAGRAD,
        var,
        accum,
        lr=lr,
        epsilon=epsilon,
        grad=grad,
        indices=indices,
        update_slots=update_slots,
        duplicates=duplicates,
    )


class AdagradState(NamedTuple):
    """The state of `adagrad`, `rowwise_adagrad` and `proximal_adagrad`."""

    count: Array  # type: ignore[assignment]
    accum: Tree


def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: Scalar = 0.1,
    eps: Scalar = 0.0,
    *,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """Adagrad, by default as in `tf.compat.v1.train.AdagradOptimizer`.

    See `apply_adagrad_v2` for the step.

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator_value: The first value of `accum`. It may be 0 only if `eps` is not.
        eps: Added outside the square root; Optax's `adagrad` adds it inside.
        state_dtype: The dtype of the slots; by default the parameters', but at least float32.
    """
    return _transform(
        "adagrad", ADAGRAD, learning_rate, initial_accumulator_value, eps, state_dtype
    )


def rowwise_adagrad(
    learning_rate: ScalarOrSchedule, initial_accumulator_value: Scalar = 0.0, eps: Scalar = 1e-8
) -> optax.GradientTransformation:
    """Adagrad with one accumulator for each row, like FBGEMM's `EXACT_ROWWISE_ADAGRAD`.

        accum[i] += mean(grad[i]**2)
        var[i] -= learning_rate * grad[i] / (sqrt(accum[i]) + eps)

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator_value: The first value of `accum`. It may be 0 only if `eps` is not.
        eps: Added outside the square root.

    Examples:
        >>> tx, grads = ja.rowwise_adagrad(5.0), jnp.array([[1.0, 7.0], [0.0, 0.0]])
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> print(updates[0], state.accum)
        [-1. -7.] [25.  0.]
    """
    return _transform(
        "rowwise_adagrad", ROWWISE_ADAGRAD, learning_rate, initial_accumulator_value, eps
    )


def _transform(
    op: str, rule: Rule, learning_rate: Any, start: Any, eps: Any, state_dtype: DType = None
) -> optax.GradientTransformation:
    limit = POSITIVE if np.all(concrete(eps) == 0) else NON_NEGATIVE
    start = number(op, "initial_accumulator_value", start, limit)
    return transform(
        op,
        rule,
        AdagradState,
        learning_rate,
        epsilon=hyper(op, "eps", eps),
        state_dtype=state_dtype,
        starts={"accum": start},
    )
