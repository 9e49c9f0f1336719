"""Names for what the public functions take."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

Tree: TypeAlias = Any
"""An array, or a pytree of arrays."""

Scalar: TypeAlias = complex | np.number | np.ndarray | jax.Array
"""One number: Python, NumPy or JAX."""

ScalarOrSchedule: TypeAlias = Scalar | Callable[[jax.Array], Any]
"""A number, or a function from the count of finished steps to a number."""

Value: TypeAlias = jax.typing.ArrayLike | Sequence[Any]
"""An array, a number or a nested list of numbers."""

DType: TypeAlias = jax.typing.DTypeLike | None

Duplicates: TypeAlias = Literal["sequential", "sum"]
"""Whether a repeated index takes a step each time, or one step on its summed gradient."""


def is_none(node: Any) -> bool:
    """The `is_leaf` that makes each `None` a leaf of a `Tree`."""
    return node is None
