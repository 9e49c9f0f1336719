"""Arithmetic that rules share, guarded so that derivatives stay finite and NaN stays visible."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def wide(dtype: Any) -> np.dtype:
    """The dtype to compute in: float32 for the half types, otherwise the same."""
    return np.dtype(np.float32 if np.dtype(dtype).itemsize < 4 else dtype)


def is_inexact(leaf: Any) -> bool:
    """Whether a leaf can have a gradient. Functions, integers and random keys cannot."""
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact)


def scalar_dtype(arrays: Any) -> np.dtype:
    """The dtype for the scalars of a step on this tree: float64 if any leaf has that precision."""
    double = any(jnp.finfo(x.dtype).bits == 64 for x in jax.tree.leaves(arrays))
    return jax.dtypes.canonicalize_dtype(np.float64 if double else np.float32)


def along_rows(x: Array, table: Array) -> Array:
    """`x`, a scalar or one entry for each row of `table`, shaped to broadcast against it."""
    return jnp.expand_dims(x, range(1, table.ndim)) if x.ndim else x


Square = Callable[[Array], Array]
"""How a rule squares: `plain_square` or `squared_magnitude`. They agree on real numbers."""


def plain_square(x: Array) -> Array:
    """`x * x`, which TensorFlow takes even of a complex gradient, although it then diverges."""
    return x**2


def squared_magnitude(x: Array) -> Array:
    """`abs(x) ** 2`, in the dtype of `x`."""
    return (x.real**2 + x.imag**2).astype(x.dtype) if jnp.iscomplexobj(x) else x**2


def mix(average: Array, sample: Array, decay: Array) -> Array:
    """A moving average, rounded as TensorFlow's Adam and RMSProp round it."""
    return average + (sample - average) * (1 - decay)


def ema(average: Array, sample: Array, decay: Array) -> Array:
    """A moving average, rounded as TensorFlow's Adadelta and sign ops round it."""
    return average * decay + sample * (1 - decay)


def divide(x: Array, y: Array) -> Array:
    """`x / y`, except that 0 / 0 is 0."""
    return x / jnp.where((x == 0) & (y == 0), 1, y)


def running_max(slot: Array, sample: Array) -> Array:
    """Keeps the slot where the sample is NaN, as TensorFlow does."""
    return jnp.where(sample > slot, sample, slot)


@jax.custom_jvp
def sqrt(x: Array) -> Array:
    """The square root, with derivative 0 at 0, where a fresh accumulator sits."""
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return sqrt(x), dx * jnp.where(x == 0, 0, 0.5 / jnp.sqrt(jnp.where(x == 0, 1, x)))


@jax.custom_jvp
def power(x: Array, exponent: Array) -> Array:
    """`x ** exponent` with derivatives 0 at x = 0; a square root, which is much faster, at 0.5."""
    return jnp.where(exponent == 0.5, jnp.sqrt(x), x**exponent)


@power.defjvp
def _power_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, exponent = primals
    _, tangent = jax.jvp(jnp.power, (jnp.where(x == 0, 1, x), exponent), tangents)
    return power(x, exponent), jnp.where(x == 0, 0, tangent)


def shrink(x: Array, threshold: Array) -> Array:
    """Moves `x` towards 0 by `threshold` and stops there. A negative threshold does nothing."""
    threshold = jnp.where(threshold < 0, 0, threshold)
    return jnp.where(jnp.abs(x) < threshold, 0, x - jnp.sign(x) * threshold)
