"""RMSProp (Tieleman and Hinton, 2012) and its centered form (Graves, 2013)."""

from typing import NamedTuple

import optax
from jax import Array

from .._core.checks import flag
from .._core.dense import dense
from .._core.numerics import mix, sqrt
from .._core.rule import Step, rule
from .._core.sparse import sparse
from .._core.transform import transform
from .._core.types import DType, Duplicates, Scalar, ScalarOrSchedule, Tree, Value


def _scaled_step(s: Step, variance: Array, lr: Array, momentum: Array, epsilon: Array) -> None:
    s.mom = s.mom * momentum + s.grad * lr / sqrt(variance + epsilon)
    s.descend(s.mom)


@rule("ms", "mom", kinds="fc")
def _rms_prop(s: Step, lr: Array, rho: Array, momentum: Array, epsilon: Array) -> None:
    s.ms = mix(s.ms, s.grad**2, rho)
    _scaled_step(s, s.ms, lr, momentum, epsilon)


@rule("mg", "ms", "mom", kinds="fc")
def _centered_rms_prop(s: Step, lr: Array, rho: Array, momentum: Array, epsilon: Array) -> None:
    s.mg = mix(s.mg, s.grad, rho)
    s.ms = mix(s.ms, s.grad**2, rho)
    _scaled_step(s, s.ms - s.mg**2, lr, momentum, epsilon)


def apply_rms_prop(
    var: Tree,
    ms: Tree,
    mom: Tree,
    lr: Scalar,
    rho: Scalar,
    momentum: Scalar,
    epsilon: Scalar,
    grad: Tree,
    *,
    use_locking: bool = False,
) -> tuple[Tree, Tree, Tree]:
    """One step of RMSProp. Returns the new `(var, ms, mom)`.

        ms = rho * ms + (1 - rho) * grad**2
        mom = momentum * mom + lr * grad / sqrt(ms + epsilon)
        var -= mom

    Examples:
        >>> var, ms, mom = ja.apply_rms_prop([1.0], [4.0], [0.0], 0.5, 0.5, 0.9, 0.0, [2.0])
        >>> print(var, ms, mom)
        [0.5] [4.] [0.5]
    """
    return dense("apply_rms_prop", _rms_prop, locals())


def sparse_apply_rms_prop(
    var: Value,
    ms: Value,
    mom: Value,
    lr: Scalar,
    rho: Scalar,
    momentum: Scalar,
    epsilon: Scalar,
    grad: Value,
    indices: Value,
    *,
    use_locking: bool = False,
    duplicates: Duplicates = "sequential",
) -> tuple[Array, Array, Array]:
    """`apply_rms_prop` on the rows `indices`, with one row of `grad` for each."""
    return sparse("sparse_apply_rms_prop", _rms_prop, locals())


def apply_centered_rms_prop(
    var: Tree,
    mg: Tree,
    ms: Tree,
    mom: Tree,
    lr: Scalar,
    rho: Scalar,
    momentum: Scalar,
    epsilon: Scalar,
    grad: Tree,
    *,
    use_locking: bool = False,
) -> tuple[Tree, Tree, Tree, Tree]:
    """`apply_rms_prop` with `ms - mg**2` under the root. Returns the new `(var, mg, ms, mom)`.

        mg = rho * mg + (1 - rho) * grad

    As in TensorFlow, a negative variance is not clamped and gives NaN.

    Examples:
        >>> new = ja.apply_centered_rms_prop([1.0], [0.0], [6.0], [0.0], 0.5, 0.5, 0.9, 0.0, [2.0])
        >>> print(*new)
        [0.5] [1.] [5.] [0.5]
    """
    return dense("apply_centered_rms_prop", _centered_rms_prop, locals())


def sparse_apply_centered_rms_prop(
    var: Value,
    mg: Value,
    ms: Value,
    mom: Value,
    lr: Scalar,
    rho: Scalar,
    momentum: Scalar,
    epsilon: Scalar,
    grad: Value,
    indices: Value,
    *,
    use_locking: bool = False,
    duplicates: Duplicates = "sequential",
) -> tuple[Array, Array, Array, Array]:
    """`apply_centered_rms_prop` on the rows `indices`, with one row of `grad` for each."""
    return sparse("sparse_apply_centered_rms_prop", _centered_rms_prop, locals())


class RMSPropState(NamedTuple):
    """The state of `rmsprop`. `mg` is None unless it is centered."""

    count: Array  # type: ignore[assignment]
    ms: Tree
    mom: Tree
    mg: Tree = None


def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: Scalar = 0.9,
    momentum: Scalar = 0.0,
    eps: Scalar = 1e-10,
    *,
    centered: bool = False,
    initial_scale: Scalar = 1.0,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """`apply_rms_prop` as a transform, like `tf.compat.v1.train.RMSPropOptimizer`.

    Args:
        learning_rate: A number or a schedule.
        decay: The op's `rho`.
        momentum: The share of the last step that each step keeps.
        eps: Added inside the square root.
        centered: Whether to follow `apply_centered_rms_prop`.
        initial_scale: Where `ms` starts. Keras and Optax start it at 0.
        state_dtype: The dtype of the slots; by default, the parameters'.
    """
    arguments = dict(locals())
    chosen = (
        _centered_rms_prop if flag("rmsprop", "centered", arguments.pop("centered")) else _rms_prop
    )
    return transform("rmsprop", chosen, RMSPropState, arguments, starts={"ms": "initial_scale"})
