"""Adagrad with dual averaging (Duchi, Hazan and Singer, 2011; Xiao, 2010)."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from .._core.checks import POSITIVE
from .._core.dense import dense
from .._core.numerics import shrink, sqrt
from .._core.rule import Rule
from .._core.sparse import sparse
from .._core.transform import number, transform
from .._core.types import DType, Duplicates, Scalar, ScalarOrSchedule, Tree, Value


def _adagrad_da(
    var: Array,
    grad: Array,
    total: Array,
    squares: Array,
    *,
    lr: Array,
    l1: Array,
    l2: Array,
    global_step: Array,
) -> tuple[Array, ...]:
    total += grad
    squares += grad**2
    divisor = l2 * global_step * lr + sqrt(squares)
    new = lr * shrink(-total, global_step * l1) / divisor
    # `jit` would drop an unused `var`, and its donated memory with it.
    return jnp.where(True, new, var), total, squares


_SLOTS = "gradient_accumulator", "gradient_squared_accumulator"
ADAGRAD_DA = Rule(_adagrad_da, _SLOTS, divisors=_SLOTS[1:], reads_var=True)


def apply_adagrad_da(
    var: Tree,
    gradient_accumulator: Tree,
    gradient_squared_accumulator: Tree,
    grad: Tree,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    global_step: Scalar,
    *,
    use_locking: bool = False,
) -> tuple[Tree, Tree, Tree]:
    """One step of AdagradDA. Returns the new `var` and the two accumulators, G and S.

        G += grad
        S += grad**2
        var = -lr * sign(G) * max(|G| - global_step * l1, 0) / (l2 * global_step * lr + sqrt(S))

    The old `var` does not affect the result. `global_step` numbers this step, counting from 1.

    Examples:
        >>> slots = dict(gradient_accumulator=[2.0], gradient_squared_accumulator=[3.0])
        >>> settings = dict(lr=0.5, l1=1.0, l2=0.0, global_step=1)
        >>> var, total, squares = ja.apply_adagrad_da(var=[9.0], grad=[1.0], **slots, **settings)
        >>> print(var, total, squares)
        [-0.5] [3.] [4.]
    """
    return dense(
        "apply_adagrad_da",
        ADAGRAD_DA,
        var,
        gradient_accumulator,
        gradient_squared_accumulator,
        grad=grad,
        lr=lr,
        l1=l1,
        l2=l2,
        global_step=global_step,
    )


def sparse_apply_adagrad_da(
    var: Value,
    gradient_accumulator: Value,
    gradient_squared_accumulator: Value,
    grad: Value,
    indices: Value,
    lr: Scalar,
    l1: Scalar,
    l2: Scalar,
    global_step: Scalar,
    *,
    use_locking: bool = False,
    duplicates: Duplicates = "sequential",
) -> tuple[Array, Array, Array]:
    """Runs `apply_adagrad_da` on the rows at `indices`. `grad` has a row for each index."""
    return sparse(
        "sparse_apply_adagrad_da",
        ADAGRAD_DA,
        var,
        gradient_accumulator,
        gradient_squared_accumulator,
        grad=grad,
        indices=indices,
        lr=lr,
        l1=l1,
        l2=l2,
        global_step=global_step,
        duplicates=duplicates,
    )


class AdagradDAState(NamedTuple):
    """The state of `adagrad_da`."""

    count: Array  # type: ignore[assignment]
    gradient_accumulator: Tree
    gradient_squared_accumulator: Tree


def _with_global_step(step: Array, **hypers: Array) -> dict[str, Array]:
    return {**hypers, "global_step": step}


def adagrad_da(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: Scalar = 0.1,
    l1: Scalar = 0.0,
    l2: Scalar = 0.0,
    *,
    state_dtype: DType = None,
) -> optax.GradientTransformation:
    """Adagrad with dual averaging. See `apply_adagrad_da` for the step.

    Its `update` needs `params`, and it must come last in a chain. Its first step discards the
    initial weights, which suits linear models and not deep ones.

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator_value: The first value of `gradient_squared_accumulator`; positive.
        l1: The strength of the L1 penalty, which sets weights to exactly 0.
        l2: The strength of the L2 penalty.
        state_dtype: The dtype of the slots; by default the parameters', but at least float32.
    """
    start = number("adagrad_da", "initial_accumulator_value", initial_accumulator_value, POSITIVE)
    return transform(
        "adagrad_da",
        ADAGRAD_DA,
        AdagradDAState,
        learning_rate,
        l1=l1,
        l2=l2,
        state_dtype=state_dtype,
        starts={"gradient_squared_accumulator": start},
        derive=_with_global_step,
    )
