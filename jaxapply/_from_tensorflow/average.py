"""Keras's `use_ema`: a moving average of the weights, which may overwrite them now and then."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._core.numerics import ema, is_inexact, wide
from .._core.transform import check_state
from .._core.types import Tree
from .transforms import by_gradient, need_params


class AverageState(NamedTuple):
    """The state of an optimizer that averages the weights. Pickles depend on this module's name.

    Attributes:
        count: The number of updates so far, even of those that only accumulated a gradient.
        average: A tree like the parameters', in at least float32.
        inner: The state of the optimizer.
    """

    count: Array  # type: ignore[assignment]
    average: Tree
    inner: optax.OptState


def keep_average(
    op: str,
    inner: optax.GradientTransformation,
    *,
    momentum: float,
    overwrite_every: int | None,
    cycle: int,
    keras_3: bool,
) -> optax.GradientTransformation:
    """Averages the weights after each update of `inner`. One without a gradient is left alone.

    Args:
        momentum: The share of the average that an update keeps.
        overwrite_every: After how many cycles the average replaces the weights, if ever.
        cycle: How many updates make one step of `inner`. Keras averages after each of them, and
            also overwrites after each update of a cycle that is due.
        keras_3: Whether the average starts from the weights after the first step. In Keras 2 it
            starts from the initial weights.
    """

    def init(params: Tree) -> AverageState:
        def copy(x: Any) -> Array:
            return jnp.array(x, wide(jnp.result_type(x)) if is_inexact(x) else None)

        average = jax.tree.map(copy, params)
        return AverageState(jnp.zeros((), jnp.int32), average, inner.init(params))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, AverageState]:
        need_params(op, params, "averages")
        check_state(op, state, AverageState)
        updates, stepped = inner.update(updates, state.inner, params)
        cycles = state.count // cycle
        kept = jnp.where(cycles == 0, 0.0, momentum) if keras_3 else jnp.asarray(momentum)

        def mix_in(step: Array | None, average: Any, x: Any) -> Any:
            return average if step is None else ema(average, x + step, kept).astype(average.dtype)

        average = by_gradient(mix_in, updates, state.average, params)
        if overwrite_every:
            due = (cycles + 1) % overwrite_every == 0

            def overwrite(step: Array | None, average: Any, x: Any) -> Array | None:
                return None if step is None else jnp.where(due, average - x, step)

            updates = by_gradient(overwrite, updates, average, params)
        count = jnp.asarray(optax.safe_increment(state.count))
        return updates, AverageState(count, average, stepped)

    return optax.GradientTransformation(init, update)
