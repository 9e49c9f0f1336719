"""Keras's `gradient_accumulation_steps`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core import checks
from .._core.numerics import is_inexact, wide
from .._core.transform import check_state
from .._core.types import Tree
from .transforms import by_gradient


class AccumulationState(NamedTuple):
    """The gradients that wait for a step. Pickles depend on this module's name.

    Attributes:
        pending: How many there are.
        total: Their sum, in at least float32.
        inner: The state of the optimizer, which counts whole cycles.
    """

    pending: Array
    total: Tree
    inner: optax.OptState


def accumulate(
    op: str, inner: optax.GradientTransformation, steps: int
) -> optax.GradientTransformation:
    """Lets `inner` step on the mean of each `steps` gradients. The other updates are zero.

    `optax.MultiSteps` would sum half-precision gradients in their own dtype, and fail on `None`.
    """

    def init(params: Tree) -> AccumulationState:
        def zeros(x: Any) -> Array | None:
            return jnp.zeros_like(x, wide(jnp.result_type(x))) if is_inexact(x) else None

        total = jax.tree.map(zeros, params)
        return AccumulationState(jnp.zeros((), jnp.int32), total, inner.init(params))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, AccumulationState]:
        def add(path: str, grad: Any, total: Any) -> Any:
            if grad is None:
                return total
            return total + checks.operand(op, "updates" + path, grad, total.dtype, total.shape)

        check_state(op, state, AccumulationState)
        structure, leaves = checks.aligned(op, "updates", updates, {"total": state.total})
        total = structure.unflatten(add(path, grad, x["total"]) for path, grad, x in leaves)
        means = by_gradient(lambda grad, x: None if grad is None else x / steps, updates, total)
        updates, stepped = inner.update(means, state.inner, params)

        due = state.pending + 1 >= steps
        return jax.tree.map(lambda x: jnp.where(due, x, 0), updates), AccumulationState(
            jnp.where(due, 0, state.pending + 1),
            jax.tree.map(lambda x: jnp.where(due, 0, x), total),
            optax.tree.where(due, stepped, state.inner),
        )

    return optax.GradientTransformation(init, update)
