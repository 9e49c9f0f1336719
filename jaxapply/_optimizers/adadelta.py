"""Adadelta (Zeiler, 2012)."""

from typing import NamedTuple

import optax
from jax import Array

from .._core.dense import dense
from .._core.numerics import divide, ema, sqrt
from .._core.rule import Step, rule
from .._core.sparse import sparse
from .._core.transform import transform
from .._core.types import DType, Duplicates, Scalar, ScalarOrSchedule, Tree, Value


@rule("accum", "accum_update", kinds="fc", staged=True)
def _adadelta(s: Step, lr: Array, rho: Array, epsilon: Array) -> None:
    def share() -> Array:  # Computing it twice is faster than storing it.
        return s.grad**2 / (s.accum + epsilon)

    s.accum = ema(s.accum, s.grad**2, rho)
    s.accum_update = ema(s.accum_update, (s.accum_update + epsilon) * share(), rho)
    # The step needs the old `accum_update + epsilon`. Solving the line above for it spares a copy
    # of the slot, and loses no digits, since every term is positive.
    old = divide(s.accum_update + rho * epsilon, rho + (1 - rho) * share())
    s.descend(sqrt(old) / sqrt(s.accum + epsilon) * s.grad * lr)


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
        >>> var, accum, accum_update = ja.apply_adadelta([1.0], [4.0], [1.0], 0.5, 0.5, 0.0, [2.0])
        >>> print(var, accum, accum_update)
        [0.5] [4.] [1.]
    """
    return dense("apply_adadelta", _adadelta, locals())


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
    """`apply_adadelta` on the rows `indices`, with one row of `grad` for each."""
    return sparse("sparse_apply_adadelta", _adadelta, locals())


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
    """`apply_adadelta` as a transform, like `tf.compat.v1.train.AdadeltaOptimizer`.

    Args:
        learning_rate: A number or a schedule. The paper's method is a rate of 1.
        rho: The decay of both averages.
        eps: Added inside both square roots.
        state_dtype: The dtype of the slots; by default, the parameters'.
    """
    return transform("adadelta", _adadelta, AdadeltaState, locals())
