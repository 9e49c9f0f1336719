"""FTRL-Proximal (McMahan et al., 2013)."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from .._core.checks import NON_NEGATIVE, NON_POSITIVE, POSITIVE
from .._core.dense import dense
from .._core.numerics import divide, power, shrink
from .._core.rule import Limits, Rule
from .._core.sparse import sparse
from .._core.transform import number, transform
from .._core.types import DType, Duplicates, Scalar, ScalarOrSchedule, Tree, Value


def _limits(multiply_linear_by_lr: bool) -> Limits:
    rate = NON_NEGATIVE if multiply_linear_by_lr else POSITIVE
    penalties = dict.fromkeys(("l1", "l2", "l2_shrinkage", "beta"), NON_NEGATIVE)
    return {"lr": rate, "lr_power": NON_POSITIVE, **penalties}


def _ftrl(
    var: Array,
    grad: Array,
    accum: Array,
    linear: Array,
    *,
    lr: Array,
    l1: Array,
    l2: Array,
    lr_power: Array,
    l2_shrinkage: Array | None = None,
    beta: Array | int = 0,
    multiply_linear_by_lr: bool,
) -> tuple[Array, ...]:
    # The flag stores `linear` multiplied by the rate, and scales the other terms to match.
    scale, per_rate = (lr, 1) if multiply_linear_by_lr else (1, 1 / lr)
    shrunk = grad if l2_shrinkage is None else grad + 2 * l2_shrinkage * var
    before = power(accum, -lr_power)
    accum += grad**2
    after = power(accum, -lr_power)
    linear += shrunk * scale - (after - before) * per_rate * var
    quadratic = (after + beta) * per_rate + 2 * l2 * scale
    return divide(shrink(-linear, l1 * scale), quadratic), accum, linear


def _ftrl_or_rest(
    var: Array, grad: Array, *slots: Array, lr: Array, l2_shrinkage: Array, **settings: Any
) -> tuple[Array, ...]:
    resting = lr == 0  # As at the start of a warm-up. A zero gradient then keeps the slots.
    grad, l2_shrinkage = jnp.where(resting, 0, grad), jnp.where(resting, 0, l2_shrinkage)
    new, accum, linear = _ftrl(
        var, grad, *slots, lr=jnp.where(resting, 1, lr), l2_shrinkage=l2_shrinkage, **settings
    )
    return jnp.where(resting, var, new), accum, linear


FTRL = Rule(
    _ftrl,
    ("accum", "linear"),
    divisors=("accum",),
    flags=("multiply_linear_by_lr",),
    reads_var=True,
    limits=_limits,
)
_FTRL_OR_REST = replace(
    FTRL, apply=_ftrl_or_rest, entangled=True, limits=lambda **flags: _limits(True)
)


def apply_ftrl(
    var: Tree,
    accum: Tree,
    linear: Tree,
    grad: Tree,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    lr_power: Scalar,
    *,
    use_locking: bool = False,
    multiply_linear_by_lr: bool = False,
) -> tuple[Tree, Tree, Tree]:
    """One step of FTRL. Returns the new `(var, accum, linear)`.

        P(x) = x ** -lr_power
        linear += grad - (P(accum + grad**2) - P(accum)) / lr * var
        accum += grad**2
        var = -sign(linear) * max(|linear| - l1, 0) / (P(accum) / lr + 2 * l2)

    `var` is rebuilt from the slots, so a weight that has had only zero gradients becomes 0.

    Args:
        var: The weights.
        accum: The sum of squared gradients.
        linear: The sum of adjusted gradients.
        grad: The gradient.
        lr: The rate; positive, or 0 with `multiply_linear_by_lr`.
        l1: The strength of the L1 penalty, which sets weights to exactly 0; non-negative.
        l2: The strength of the L2 penalty; non-negative.
        lr_power: Usually -0.5, and 0 for a fixed rate; non-positive.
        use_locking: Does nothing.
        multiply_linear_by_lr: Whether to store `linear` multiplied by `lr`, so that each past
            gradient keeps the rate of its own step. `l1` and `l2` still use the current rate.

    Examples:
        >>> zeros = [0.0, 0.0]
        >>> settings = dict(lr=1.0, l1=1.0, l2=0.0, lr_power=-0.5)
        >>> var, accum, linear = ja.apply_ftrl(
        ...     var=zeros, accum=zeros, linear=zeros, grad=[4.0, 0.5], **settings
        ... )
        >>> print(var)
        [-0.75  0.  ]
    """
    return dense(
        "apply_ftrl",
        FTRL,
        var,
        accum,
        linear,
        grad=grad,
        lr=lr,
        l1=l1,
        l2=l2,
        lr_power=lr_power,
        multiply_linear_by_lr=multiply_linear_by_lr,
    )


def sparse_apply_ftrl(
    var: Value,
    accum: Value,
    linear: Value,
    grad: Value,
    indices: Value,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    lr_power: Scalar,
    *,
    use_locking: bool = False,
    multiply_linear_by_lr: bool = False,
    duplicates: Duplicates = "sequential",
) -> tuple[Array, Array, Array]:
    """Runs `apply_ftrl` on the rows at `indices`. `grad` has a row for each index."""
    return sparse(
        "sparse_apply_ftrl",
        FTRL,
        var,
        accum,
        linear,
        grad=grad,
        indices=indices,
        lr=lr,
        l1=l1,
        l2=l2,
        lr_power=lr_power,
        multiply_linear_by_lr=multiply_linear_by_lr,
        duplicates=duplicates,
    )


def apply_ftrl_v2(
    var: Tree,
    accum: Tree,
    linear: Tree,
    grad: Tree,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    l2_shrinkage: Scalar,
    lr_power: Scalar,
    *,
    use_locking: bool = False,
    multiply_linear_by_lr: bool = False,
) -> tuple[Tree, Tree, Tree]:
    """One step of FTRL with L2 shrinkage. Returns the new `(var, accum, linear)`.

    This is `apply_ftrl`, except that `2 * l2_shrinkage * var` is added to the gradient that goes
    into `linear`. `accum` still sums the plain gradient's squares. `l2_shrinkage` is non-negative.

    Examples:
        >>> settings = dict(lr=1.0, l1=0.0, l2=0.0, l2_shrinkage=0.5, lr_power=-0.5)
        >>> new = ja.apply_ftrl_v2(var=[1.0], accum=[0.0], linear=[0.0], grad=[2.0], **settings)
        >>> print(*new)
        [-0.5] [4.] [1.]
    """
    return dense(
        "apply_ftrl_v2",
        FTRL,
        var,
        accum,
        linear,
        grad=grad,
        lr=lr,
        l1=l1,
        l2=l2,
        l2_shrinkage=l2_shrinkage,
        lr_power=lr_power,
        multiply_linear_by_lr=multiply_linear_by_lr,
    )


def sparse_apply_ftrl_v2(
    var: Value,
    accum: Value,
    linear: Value,
    grad: Value,
    indices: Value,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    l2_shrinkage: Scalar,
    lr_power: Scalar,
    *,
    use_locking: bool = False,
    multiply_linear_by_lr: bool = False,
    duplicates: Duplicates = "sequential",
) -> tuple[Array, Array, Array]:
    """Runs `apply_ftrl_v2` on the rows at `indices`. `grad` has a row for each index."""
    return sparse(
        "sparse_apply_ftrl_v2",
        FTRL,
        var,
        accum,
        linear,
        grad=grad,
        indices=indices,
        lr=lr,
        l1=l1,
        l2=l2,
        l2_shrinkage=l2_shrinkage,
        lr_power=lr_power,
        multiply_linear_by_lr=multiply_linear_by_lr,
        duplicates=duplicates,
    )


class FtrlState(NamedTuple):
    """The state of `ftrl`."""

    count: Array  # type: ignore[assignment]
    accum: Tree
    linear: Tree


def ftrl(
    learning_rate: ScalarOrSchedule,
    lr_power: Scalar = -0.5,
    initial_accumulator_value: Scalar = 0.1,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
    l2_shrinkage: Scalar = 0.0,
    beta: Scalar = 0.0,
    *,
    multiply_linear_by_lr: bool = False,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """FTRL, as in `tf.compat.v1.train.FtrlOptimizer`. See `apply_ftrl_v2` for the step.

    Its `update` needs `params`, and it must come last in a chain. Without `l2_shrinkage`, its first
    step sets every weight whose gradient is zero to 0. Train an embedding table with `update_rows`,
    which leaves the rows outside the batch alone.

    Args:
        learning_rate: A non-negative number or a schedule. A step at 0 changes no weight or slot.
        lr_power: Usually -0.5, and 0 for a fixed rate; non-positive.
        initial_accumulator_value: The first value of `accum`; non-negative.
        l1: The strength of the L1 penalty, which sets weights to exactly 0; non-negative.
        l2: The strength of the L2 penalty that steadies the steps; non-negative.
        l2_shrinkage: The strength of an L2 penalty in the loss; non-negative.
        beta: The paper's beta, which adds `beta / (2 * learning_rate)` to `l2`; non-negative.
        multiply_linear_by_lr: See `apply_ftrl`.
        state_dtype: The dtype of the slots; by default the parameters', but at least float32.
    """
    start = number("ftrl", "initial_accumulator_value", initial_accumulator_value, NON_NEGATIVE)
    return transform(
        "ftrl",
        _FTRL_OR_REST,
        FtrlState,
        learning_rate,
        lr_power=lr_power,
        l1=l1,
        l2=l2,
        l2_shrinkage=l2_shrinkage,
        beta=beta,
        multiply_linear_by_lr=multiply_linear_by_lr,
        state_dtype=state_dtype,
        starts={"accum": start},
    )
