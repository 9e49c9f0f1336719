"""Steers XLA's CPU back end to fast code. On other platforms, nothing here leaves a trace."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .indexing import vary_like


def after(value: Array, earlier: Array) -> Array:
    """`value`, which on CPU cannot be used until `earlier` is computed, nor shared across it.

    XLA makes one loop per output. Where a loop needs an old value that another overwrites, or two
    loops share an intermediate, it copies whole arrays, at several times the cost of the update.
    """
    return jax.lax.platform_dependent(value, earlier, cpu=_depend, default=vary_like)


def _depend(value: Array, earlier: Array) -> Array:
    # XLA does not see that the condition is never true, so it keeps the dependency. LLVM does, so
    # the loop never loads `earlier`. Being elementwise, this is also free under vmap and sharding.
    never = (earlier.real < 0) & (earlier.real > 0)
    return jnp.where(never, jnp.zeros_like(value), value)


def specialise(
    function: Callable[[Any], Any], hypers: Mapping[str, Any], usual: Mapping[str, float]
) -> Any:
    """`function(hypers)`, which on CPU is compiled once more with the `usual` values as constants.

    Only in a short loop does LLVM skip the side of a `where` that a traced scalar rules out.
    """

    def branch() -> Any:
        holds = jnp.stack([hypers[key] == x for key, x in usual.items()]).all()
        return jax.lax.cond(holds, special, general)

    def special() -> Any:
        pinned = {key: _pin(hypers[key], jnp.full_like(hypers[key], x)) for key, x in usual.items()}
        return function({**hypers, **pinned})

    def general() -> Any:
        return function(hypers)

    return jax.lax.platform_dependent(cpu=branch, default=general) if usual else general()


@jax.custom_jvp
def _pin(traced: Array, constant: Array) -> Array:
    return constant


_pin.defjvps(lambda tangent, *_: tangent, None)
