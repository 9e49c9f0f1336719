"""Orders the loops of one update so that XLA's CPU back end can run each in place.

That back end makes one loop per output. Where a loop needs an old value that another overwrites, or
two loops share an intermediate, it copies whole arrays, at several times the cost of the update.
"""

import jax
import jax.numpy as jnp
from jax import Array


def after(value: Array, earlier: Array) -> Array:
    """`value`, which on CPU cannot be used until `earlier` is computed, nor shared across it."""
    return jax.lax.platform_dependent(value, earlier, cpu=_depend, default=lambda value, _: value)


def _depend(value: Array, earlier: Array) -> Array:
    # XLA does not see that the condition is never true, so it keeps the dependency. LLVM does, so
    # the loop never loads `earlier`. Being elementwise, this is also free under vmap and sharding.
    never = (earlier.real < 0) & (earlier.real > 0)
    return jnp.where(never, jnp.zeros_like(value), value)
