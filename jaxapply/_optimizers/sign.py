"""AddSign and PowerSign (Bello, Zoph, Vasudevan and Le, 2017)."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from .._core.checks import POSITIVE
from .._core.dense import dense
from .._core.numerics import ema
from .._core.rule import Rule
from .._core.transform import hyper, transform
from .._core.types import DType, Scalar, ScalarOrSchedule, Tree


def _agreement(grad: Array, m: Array) -> Array:
    return jnp.sign(grad) * jnp.sign(m)  # The product of the two could underflow to 0.


def _add_sign(
    grad: Array, m: Array, *, lr: Array, alpha: Array, sign_decay: Array, beta: Array
) -> tuple[Array, ...]:
    m = ema(m, grad, beta)
    return -lr * (alpha + sign_decay * _agreement(grad, m)) * grad, m


def _power_sign(
    grad: Array, m: Array, *, lr: Array, logbase: Array, sign_decay: Array, beta: Array
) -> tuple[Array, ...]:
    m = ema(m, grad, beta)
    # The agreement is 1, -1, 0 or NaN, so two scalar `exp`s replace one for each element.
    agreement, log = _agreement(grad, m), logbase * sign_decay
    factor = jnp.where(agreement < 0, jnp.exp(-log), 1 + log * agreement)
    return -lr * jnp.where(agreement > 0, jnp.exp(log), factor) * grad, m


ADD_SIGN = Rule(_add_sign, ("m",))
POWER_SIGN = Rule(_power_sign, ("m",))


def apply_add_sign(
    var: Tree,
    m: Tree,
    lr: Scalar,
    alpha: Scalar,
    sign_decay: Scalar,
    beta: Scalar,
    grad: Tree,
    *,
    use_locking: bool = False,
) -> tuple[Tree, Tree]:
    """One step of AddSign. Returns the new `(var, m)`.

        m = beta * m + (1 - beta) * grad
        var -= lr * (alpha + sign_decay * sign(grad) * sign(m)) * grad

    Examples:
        >>> settings = dict(lr=0.25, alpha=1.0, sign_decay=1.0, beta=0.5)
        >>> var, m = ja.apply_add_sign(var=[1.0, 1.0], m=[1.0, -3.0], grad=[1.0, 1.0], **settings)
        >>> print(var, m)
        [0.5 1. ] [ 1. -1.]
    """
    return dense(
        "apply_add_sign",
        ADD_SIGN,
        var,
        m,
        lr=lr,
        alpha=alpha,
        sign_decay=sign_decay,
        beta=beta,
        grad=grad,
    )


def apply_power_sign(
    var: Tree,
    m: Tree,
    lr: Scalar,
    logbase: Scalar,
    sign_decay: Scalar,
    beta: Scalar,
    grad: Tree,
    *,
    use_locking: bool = False,
) -> tuple[Tree, Tree]:
    """One step of PowerSign, with `m` as in `apply_add_sign`. Returns the new `(var, m)`.

        var -= lr * exp(logbase * sign_decay * sign(grad) * sign(m)) * grad

    Examples:
        >>> settings = dict(lr=1.0, logbase=1.0, sign_decay=1.0, beta=0.5)
        >>> var, m = ja.apply_power_sign(var=[4.0], m=[1.0], grad=[1.0], **settings)
        >>> print(f"{var[0]:.3f}", m)
        1.282 [1.]
    """
    return dense(
        "apply_power_sign",
        POWER_SIGN,
        var,
        m,
        lr=lr,
        logbase=logbase,
        sign_decay=sign_decay,
        beta=beta,
        grad=grad,
    )


class SignState(NamedTuple):
    """The state of `add_sign`, `power_sign` and their `scale_by_*` forms."""

    count: Array  # type: ignore[assignment]
    m: Tree


def add_sign(
    learning_rate: ScalarOrSchedule = 0.1,
    alpha: Scalar = 1.0,
    beta: Scalar = 0.9,
    sign_decay: ScalarOrSchedule = 1.0,
    *,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """AddSign, which takes longer steps where the gradient has the sign of its moving average.

    See `apply_add_sign` for the step.

    Args:
        learning_rate: A number or a schedule.
        alpha: The factor on the gradient, before `sign_decay` is added or subtracted.
        beta: The decay of the moving average `m`.
        sign_decay: What is added to `alpha` where the signs agree, and subtracted where they
            differ. It is a number, or a schedule such as `linear_sign_decay`.
        state_dtype: The dtype of the slots; by default the parameters', but at least float32.
    """
    return transform(
        "add_sign",
        ADD_SIGN,
        SignState,
        learning_rate,
        alpha=alpha,
        beta=beta,
        sign_decay=sign_decay,
        state_dtype=state_dtype,
    )


def scale_by_add_sign(
    alpha: Scalar = 1.0,
    beta: Scalar = 0.9,
    sign_decay: ScalarOrSchedule = 1.0,
    *,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """`add_sign` without its rate and minus sign, to go before `optax.scale_by_learning_rate`."""
    return transform(
        "scale_by_add_sign",
        ADD_SIGN,
        SignState,
        -1.0,
        alpha=alpha,
        beta=beta,
        sign_decay=sign_decay,
        state_dtype=state_dtype,
    )


def _with_logbase(step: Array, *, base: Array, **hypers: Array) -> dict[str, Array]:
    return {**hypers, "logbase": jnp.log(base)}


def power_sign(
    learning_rate: ScalarOrSchedule = 0.1,
    base: Scalar = math.e,
    beta: Scalar = 0.9,
    sign_decay: ScalarOrSchedule = 1.0,
    *,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """PowerSign, which takes longer steps where the gradient has the sign of its moving average.

    See `apply_power_sign` for the step.

    Args:
        learning_rate: A number or a schedule.
        base: Multiplies the step where the signs agree and divides it where they differ; positive.
        beta: The decay of the moving average `m`.
        sign_decay: The exponent of `base`: a number, or a schedule such as `linear_sign_decay`.
        state_dtype: The dtype of the slots; by default the parameters', but at least float32.
    """
    return transform(
        "power_sign",
        POWER_SIGN,
        SignState,
        learning_rate,
        base=hyper("power_sign", "base", base, POSITIVE),
        beta=beta,
        sign_decay=sign_decay,
        state_dtype=state_dtype,
        derive=_with_logbase,
    )


def scale_by_power_sign(
    base: Scalar = math.e,
    beta: Scalar = 0.9,
    sign_decay: ScalarOrSchedule = 1.0,
    *,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """`power_sign` without its rate and minus sign, to go before `optax.scale_by_learning_rate`."""
    return transform(
        "scale_by_power_sign",
        POWER_SIGN,
        SignState,
        -1.0,
        base=hyper("scale_by_power_sign", "base", base, POSITIVE),
        beta=beta,
        sign_decay=sign_decay,
        state_dtype=state_dtype,
        derive=_with_logbase,
    )
