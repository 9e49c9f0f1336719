"""Schedules for the `sign_decay` of AddSign and PowerSign (Bello et al., 2017)."""

from collections.abc import Callable

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from .._core import checks


def _decay(
    op: str,
    curve: Callable[[Array], Array],
    decay_steps: int,
    num_periods: float = 1.0,
    zero_after: float | None = None,
) -> optax.Schedule:
    """A schedule that is `curve` of the periods so far, and is constant after `decay_steps`."""
    steps = checks.scalar(op, "decay_steps", decay_steps, checks.POSITIVE)
    total = checks.scalar(op, "num_periods", num_periods)
    end = jnp.inf if zero_after is None else checks.scalar(op, "zero_after", zero_after)

    def schedule(count: ArrayLike) -> Array:
        # XLA divides by a constant through its reciprocal, which can fall short of a whole period.
        whole, rest = jnp.divmod(total * jnp.minimum(jnp.asarray(count, float), steps), steps)
        periods = whole + rest / steps
        return jnp.where(periods < end, curve(periods), 0)

    return schedule


def linear_sign_decay(decay_steps: int) -> optax.Schedule:
    """A schedule that falls in a straight line from 1 to 0 at `decay_steps`, and stays there.

    Examples:
        >>> print(ja.linear_sign_decay(100)(25))
        0.75
    """
    return _decay("linear_sign_decay", lambda periods: 1 - periods, decay_steps)


def cosine_sign_decay(
    decay_steps: int, num_periods: float = 0.5, zero_after: float | None = None
) -> optax.Schedule:
    """A schedule that swings between 1 and 0 along a cosine. By default, it falls once to 0.

    Args:
        decay_steps: The step after which the value no longer changes; positive.
        num_periods: How many full swings fit in `decay_steps`.
        zero_after: If given, the value is 0 once this many periods have passed.
    """
    return _decay(
        "cosine_sign_decay",
        lambda periods: (1 + jnp.cos(2 * jnp.pi * periods)) / 2,
        decay_steps,
        num_periods,
        zero_after,
    )


def restart_sign_decay(
    decay_steps: int, num_periods: float = 1, zero_after: float | None = None
) -> optax.Schedule:
    """A schedule that falls from 1 to 0 along a cosine and jumps back to 1, `num_periods` times.

    If `num_periods` is a whole number, the value stays at 1 after `decay_steps`, as in TensorFlow.
    Set `zero_after=num_periods` to end at 0. The arguments are those of `cosine_sign_decay`.
    """
    return _decay(
        "restart_sign_decay",
        lambda periods: (1 + jnp.cos(jnp.pi * (periods % 1))) / 2,
        decay_steps,
        num_periods,
        zero_after,
    )
