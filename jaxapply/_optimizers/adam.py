"""Adam and AdaMax (Kingma and Ba, 2015), and AMSGrad (Reddi, Kale and Kumar, 2018)."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from .._core.checks import flag
from .._core.dense import dense
from .._core.numerics import Square, mix, plain_square, running_max, sqrt
from .._core.rule import Rule
from .._core.transform import hyper, transform
from .._core.types import DType, Scalar, ScalarOrSchedule, Tree


def _adam(
    grad: Array,
    m: Array,
    v: Array,
    *vhat: Array,
    beta1_power: Array,
    beta2_power: Array,
    lr: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    use_nesterov: bool = False,
    square: Square = plain_square,
) -> tuple[Array, ...]:
    m = mix(m, grad, beta1)
    v = mix(v, square(grad), beta2)
    vhat = tuple(running_max(largest, v) for largest in vhat)  # AMSGrad alone has this slot.
    direction = grad * (1 - beta1) + beta1 * m if use_nesterov else m
    rate = lr * sqrt(1 - beta2_power) / (1 - beta1_power)
    return -rate * direction / (sqrt(vhat[0] if vhat else v) + epsilon), m, v, *vhat


def _ada_max(
    grad: Array,
    m: Array,
    v: Array,
    *,
    beta1_power: Array,
    lr: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
) -> tuple[Array, ...]:
    m = mix(m, grad, beta1)
    v = running_max(beta2 * v, jnp.abs(grad))
    return -lr / (1 - beta1_power) * (m / (v + epsilon)), m, v


ADAM = Rule(_adam, ("m", "v"), divisors=("v",), flags=("use_nesterov",), kinds="fc")
AMSGRAD = Rule(_adam, ("m", "v", "vhat"), divisors=("v", "vhat"), flags=ADAM.flags)
ADA_MAX = Rule(_ada_max, ("m", "v"))


def apply_adam(
    var: Tree,
    m: Tree,
    v: Tree,
    beta1_power: Scalar,
    beta2_power: Scalar,
    lr: Scalar,
    beta1: Scalar,
    beta2: Scalar,
    epsilon: Scalar,
    grad: Tree,
    *,
    use_locking: bool = False,
    use_nesterov: bool = False,
) -> tuple[Tree, Tree, Tree]:
    """One step of Adam. Returns the new `(var, m, v)`.

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad**2
        var -= lr * sqrt(1 - beta2_power) / (1 - beta1_power) * m / (sqrt(v) + epsilon)

    On step t, counting from 1, pass `beta1**t` and `beta2**t` as the powers. With `use_nesterov`,
    the last line uses `beta1 * m + (1 - beta1) * grad` in place of `m`.

    Examples:
        >>> powers = dict(beta1_power=0.5, beta2_power=0.75)
        >>> settings = dict(lr=0.25, beta1=0.5, beta2=0.75, epsilon=0.0, **powers)
        >>> var, m, v = ja.apply_adam(var=[1.0], m=[0.0], v=[0.0], grad=[2.0], **settings)
        >>> print(var, m, v)
        [0.75] [1.] [1.]
    """
    return dense(
        "apply_adam",
        ADAM,
        var,
        m,
        v,
        beta1_power=beta1_power,
        beta2_power=beta2_power,
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        epsilon=epsilon,
        grad=grad,
        use_nesterov=use_nesterov,
    )


def apply_adam_with_amsgrad(
    var: Tree,
    m: Tree,
    v: Tree,
    vhat: Tree,
    beta1_power: Scalar,
    beta2_power: Scalar,
    lr: Scalar,
    beta1: Scalar,
    beta2: Scalar,
    epsilon: Scalar,
    grad: Tree,
    *,
    use_locking: bool = False,
) -> tuple[Tree, Tree, Tree, Tree]:
    """One step of AMSGrad. Returns the new `(var, m, v, vhat)`.

    This is `apply_adam`, except that it divides by the root of `vhat` and not of `v`:

        vhat = max(vhat, v)

    Examples:
        >>> powers = dict(beta1_power=0.5, beta2_power=0.75)
        >>> settings = dict(lr=1.0, beta1=0.5, beta2=0.75, epsilon=0.0, **powers)
        >>> new = ja.apply_adam_with_amsgrad(
        ...     var=[1.0], m=[0.0], v=[0.0], vhat=[4.0], grad=[2.0], **settings
        ... )
        >>> print(*new)
        [0.5] [1.] [1.] [4.]
    """
    return dense(
        "apply_adam_with_amsgrad",
        AMSGRAD,
        var,
        m,
        v,
        vhat,
        beta1_power=beta1_power,
        beta2_power=beta2_power,
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        epsilon=epsilon,
        grad=grad,
    )


def apply_ada_max(
    var: Tree,
    m: Tree,
    v: Tree,
    beta1_power: Scalar,
    lr: Scalar,
    beta1: Scalar,
    beta2: Scalar,
    epsilon: Scalar,
    grad: Tree,
    *,
    use_locking: bool = False,
) -> tuple[Tree, Tree, Tree]:
    """One step of AdaMax. Returns the new `(var, m, v)`.

        m = beta1 * m + (1 - beta1) * grad
        v = max(beta2 * v, |grad|)
        var -= lr / (1 - beta1_power) * m / (v + epsilon)

    Examples:
        >>> settings = dict(beta1_power=0.5, lr=0.25, beta1=0.5, beta2=0.75, epsilon=0.0)
        >>> var, m, v = ja.apply_ada_max(var=[1.0], m=[0.0], v=[0.0], grad=[2.0], **settings)
        >>> print(var, m, v)
        [0.75] [1.] [2.]
    """
    return dense(
        "apply_ada_max",
        ADA_MAX,
        var,
        m,
        v,
        beta1_power=beta1_power,
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        epsilon=epsilon,
        grad=grad,
    )


class AdamState(NamedTuple):
    """The state of `adam` and `adamax`. `vhat` is None without `amsgrad`."""

    count: Array  # type: ignore[assignment]
    m: Tree
    v: Tree
    vhat: Tree = None


def _with_first_power(step: Array, **hypers: Array) -> dict[str, Array]:
    return {**hypers, "beta1_power": hypers["beta1"] ** step}


def _with_both_powers(step: Array, **hypers: Array) -> dict[str, Array]:
    return {**_with_first_power(step, **hypers), "beta2_power": hypers["beta2"] ** step}


def adam(
    learning_rate: ScalarOrSchedule = 0.001,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    *,
    nesterov: bool = False,
    amsgrad: bool = False,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """Adam, as in `tf.compat.v1.train.AdamOptimizer`. See `apply_adam` for the step.

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of `m`.
        b2: The decay of `v`.
        eps: Added to `sqrt(v)` before bias correction; Optax's `adam` adds it after.
        nesterov: Whether to use Nesterov momentum, as the op's `use_nesterov` does. This is not the
            same as Nadam.
        amsgrad: Whether to divide by the largest `v` so far, as `apply_adam_with_amsgrad` does.
        state_dtype: The dtype of the slots; by default the parameters', but at least float32.
    """
    rule = AMSGRAD if flag("adam", "amsgrad", amsgrad) else ADAM
    return transform(
        "adam",
        rule,
        AdamState,
        learning_rate,
        beta1=hyper("adam", "b1", b1),
        beta2=hyper("adam", "b2", b2),
        epsilon=hyper("adam", "eps", eps),
        use_nesterov=flag("adam", "nesterov", nesterov),
        state_dtype=state_dtype,
        derive=_with_both_powers,
    )


def adamax(
    learning_rate: ScalarOrSchedule = 0.001,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """AdaMax, which is Adam with a maximum in place of the mean square. See `apply_ada_max`.

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of `m`.
        b2: The decay of `v`.
        eps: Added to `v` in the divisor.
        state_dtype: The dtype of the slots; by default the parameters', but at least float32.
    """
    return transform(
        "adamax",
        ADA_MAX,
        AdamState,
        learning_rate,
        beta1=hyper("adamax", "b1", b1),
        beta2=hyper("adamax", "b2", b2),
        epsilon=hyper("adamax", "eps", eps),
        state_dtype=state_dtype,
        derive=_with_first_power,
    )
