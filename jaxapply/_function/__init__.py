"""`jax.jit` for functions that use `Ref`s."""

from .calls import function

__all__ = ["function"]
