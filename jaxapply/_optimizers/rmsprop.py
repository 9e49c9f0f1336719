"""RMSProp (Tieleman and Hinton, 2012) and its centered form (Graves, 2013)."""

from typing import Any, NamedTuple

import optax
from jax import Array

from .._core.checks import data_type, flag, must
from .._core.dense import dense
from .._core.numerics import Square, mix, plain_square, sqrt
from .._core.rule import Rule
from .._core.sparse import sparse
from .._core.transform import hyper, number, transform
from .._core.types import DType, Duplicates, Scalar, ScalarOrSchedule, Tree, Value


def _rms_prop(
    grad: Array,
    ms: Array,
    mom: Array,
    mg: Array | None = None,
    *,
    lr: Array,
    rho: Array,
    momentum: Array,
    epsilon: Array,
    square: Square = plain_square,
) -> tuple[Array, ...]:
    ms = mix(ms, square(grad), rho)
    variance = ms if mg is None else ms - square(mg)
    mom = mom * momentum + grad * lr / sqrt(variance + epsilon)
    return -mom, ms, mom


def _centered_rms_prop(
    grad: Array, mg: Array, ms: Array, mom: Array, *, rho: Array, **hypers: Any
) -> tuple[Array, ...]:
    mg = mix(mg, grad, rho)
    update, ms, mom = _rms_prop(grad, ms, mom, mg, rho=rho, **hypers)
    return update, mg, ms, mom


RMS_PROP = Rule(_rms_prop, ("ms", "mom"), divisors=("ms",), kinds="fc")
CENTERED_RMS_PROP = Rule(_centered_rms_prop, ("mg", "ms", "mom"), divisors=("ms",), kinds="fc")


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
        >>> settings = dict(lr=0.5, rho=0.5, momentum=0.9, epsilon=0.0)
        >>> var, ms, mom = ja.apply_rms_prop(var=[1.0], ms=[4.0], mom=[0.0], grad=[2.0], **settings)
        >>> print(var, ms, mom)
        [0.5] [4.] [0.5]
    """
    return dense(
        "apply_rms_prop",
        RMS_PROP,
        var,
        ms,
        mom,
        lr=lr,
        rho=rho,
        momentum=momentum,
        epsilon=epsilon,
        grad=grad,
    )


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
    """Runs `apply_rms_prop` on the rows at `indices`. `grad` has a row for each index."""
    return sparse(
        "sparse_apply_rms_prop",
        RMS_PROP,
        var,
        ms,
        mom,
        lr=lr,
        rho=rho,
        momentum=momentum,
        epsilon=epsilon,
        grad=grad,
        indices=indices,
        duplicates=duplicates,
    )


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
    """One step of centered RMSProp. Returns the new `(var, mg, ms, mom)`.

    This is `apply_rms_prop` with the variance, `ms - mg**2`, in place of `ms` under the root:

        mg = rho * mg + (1 - rho) * grad

    As in TensorFlow, a negative variance is not clamped and gives NaN.

    Examples:
        >>> settings = dict(lr=0.5, rho=0.5, momentum=0.9, epsilon=0.0)
        >>> new = ja.apply_centered_rms_prop(
        ...     var=[1.0], mg=[0.0], ms=[6.0], mom=[0.0], grad=[2.0], **settings
        ... )
        >>> print(*new)
        [0.5] [1.] [5.] [0.5]
    """
    return dense(
        "apply_centered_rms_prop",
        CENTERED_RMS_PROP,
        var,
        mg,
        ms,
        mom,
        lr=lr,
        rho=rho,
        momentum=momentum,
        epsilon=epsilon,
        grad=grad,
    )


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
    """Runs `apply_centered_rms_prop` on the rows at `indices`. `grad` has a row for each index."""
    return sparse(
        "sparse_apply_centered_rms_prop",
        CENTERED_RMS_PROP,
        var,
        mg,
        ms,
        mom,
        lr=lr,
        rho=rho,
        momentum=momentum,
        epsilon=epsilon,
        grad=grad,
        indices=indices,
        duplicates=duplicates,
    )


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
    """RMSProp, as in `tf.compat.v1.train.RMSPropOptimizer`. See `apply_rms_prop` for the step.

    Args:
        learning_rate: A number or a schedule.
        decay: The decay of the mean square `ms`, which the op calls `rho`.
        momentum: The share of the last step that each step keeps.
        eps: Added inside the square root.
        centered: Whether to subtract the squared mean from `ms`, as `apply_centered_rms_prop` does.
        initial_scale: The first value of `ms`. Keras and Optax start it at 0.
        state_dtype: The dtype of the slots; by default the parameters', but at least float32.
            With `centered`, half precision is refused.
    """
    rule = CENTERED_RMS_PROP if flag("rmsprop", "centered", centered) else RMS_PROP
    tx = transform(
        "rmsprop",
        rule,
        RMSPropState,
        learning_rate,
        rho=hyper("rmsprop", "decay", decay),
        momentum=momentum,
        epsilon=hyper("rmsprop", "eps", eps),
        state_dtype=state_dtype,
        starts={"ms": number("rmsprop", "initial_scale", initial_scale)},
    )
    dtype = data_type("rmsprop", "state_dtype", "float32" if state_dtype is None else state_dtype)
    if centered and dtype.itemsize < 4:
        wanted = "be at least float32 with `centered`, or the variance would round to below 0"
        raise TypeError(must("rmsprop", "state_dtype", wanted, dtype))
    return tx
