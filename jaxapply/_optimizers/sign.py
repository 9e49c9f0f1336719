"""AddSign and PowerSign (Bello, Zoph, Vasudevan and Le, 2017)."""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from .._core.checks import POSITIVE
from .._core.dense import dense
from .._core.numerics import ema
from .._core.rule import Step, rule
from .._core.transform import transform
from .._core.types import DType, Scalar, ScalarOrSchedule, Tree


def _agreement(s: Step, beta: Array) -> Array:
    s.m = ema(s.m, s.grad, beta)
    return jnp.sign(s.grad) * jnp.sign(s.m)  # The sign of the product would underflow.


@rule("m")
def _add_sign(s: Step, lr: Array, alpha: Array, sign_decay: Array, beta: Array) -> None:
    s.descend(lr * (alpha + sign_decay * _agreement(s, beta)) * s.grad)


@rule("m")
def _power_sign(s: Step, lr: Array, logbase: Array, sign_decay: Array, beta: Array) -> None:
    s.descend(lr * jnp.exp(logbase * sign_decay * _agreement(s, beta)) * s.grad)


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
    """One step of AddSign, longer where the gradient agrees with its average. Returns `(var, m)`.

        m = beta * m + (1 - beta) * grad
        var -= lr * (alpha + sign_decay * sign(grad) * sign(m)) * grad

    Examples:
        >>> var, m = ja.apply_add_sign([1.0, 1.0], [1.0, -3.0], 0.25, 1.0, 1.0, 0.5, [1.0, 1.0])
        >>> print(var, m)
        [0.5 1. ] [ 1. -1.]
    """
    return dense("apply_add_sign", _add_sign, locals())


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
        >>> var, m = ja.apply_power_sign([4.0], [1.0], 1.0, 1.0, 1.0, 0.5, [1.0])
        >>> print(f"{var[0]:.3f}", m)
        1.282 [1.]
    """
    return dense("apply_power_sign", _power_sign, locals())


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
    """`apply_add_sign` as a transform.

    Args:
        learning_rate: A number or a schedule.
        alpha: The gradient's weight before the agreement of signs is added.
        beta: The decay of `m`.
        sign_decay: The agreement's weight: a number, or a schedule such as `linear_sign_decay`.
        state_dtype: The dtype of the slots; by default, the parameters'.
    """
    return transform("add_sign", _add_sign, SignState, locals())


def scale_by_add_sign(
    alpha: Scalar = 1.0,
    beta: Scalar = 0.9,
    sign_decay: ScalarOrSchedule = 1.0,
    *,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """`add_sign` without its rate and minus sign, to go before `optax.scale_by_learning_rate`."""
    return transform("scale_by_add_sign", _add_sign, SignState, dict(locals(), learning_rate=-1.0))


def _with_logbase(hypers: dict[str, Array], step: Array) -> dict[str, Array]:
    others = {name: value for name, value in hypers.items() if name != "base"}
    return {**others, "logbase": jnp.log(hypers["base"])}


_power_sign_transform = partial(transform, limits={"base": POSITIVE}, derive=_with_logbase)


def power_sign(
    learning_rate: ScalarOrSchedule = 0.1,
    base: Scalar = math.e,
    beta: Scalar = 0.9,
    sign_decay: ScalarOrSchedule = 1.0,
    *,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """`apply_power_sign` as a transform.

    Args:
        learning_rate: A number or a schedule.
        base: Multiplies the step where the signs agree and divides it where they differ; positive.
        beta: The decay of `m`.
        sign_decay: The agreement's weight: a number, or a schedule such as `linear_sign_decay`.
        state_dtype: The dtype of the slots; by default, the parameters'.
    """
    return _power_sign_transform("power_sign", _power_sign, SignState, locals())


def scale_by_power_sign(
    base: Scalar = math.e,
    beta: Scalar = 0.9,
    sign_decay: ScalarOrSchedule = 1.0,
    *,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """`power_sign` without its rate and minus sign, to go before `optax.scale_by_learning_rate`."""
    return _power_sign_transform(
        "scale_by_power_sign", _power_sign, SignState, dict(locals(), learning_rate=-1.0)
    )
