"""Takes the steps that rows owe to the `catch_up` of jaxapply 0.2.

That wrapper held one of jaxapply's own optimizers, and gave every parameter stamps. Its history has
the decay of each slot, under the slot's role and then its name. The slot that "pushes" is a
momentum, and the one that "divides" is under the root of Adam's quotient.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.numerics import along_rows, wide
from .._core.rounding import round_square
from .checkpoint import Arrays, Wrapper, mismatch, other_shape, tables_of


def take_owed_steps(wrapper: Wrapper, params: Arrays) -> tuple[Arrays, Arrays]:
    """Returns `params` and the wrapper's inner state, with every row up to date."""
    params, inner = dict(params), dict(wrapper.inner)
    slot_of_role = {role: name for role, name in wrapper.history}
    decays = {name: decay for (_, name), decay in wrapper.history.items()}
    tables, clocks = tables_of(wrapper, params), wrapper.clocks[()]
    if len(clocks) != len(tables):
        raise mismatch(f"{len(clocks)} clocks for {len(tables)} tables")

    for table, clock in zip(tables, clocks, strict=True):
        slots = {name: inner.get((name, *table), ()) for name in decays}
        if any(np.shape(slot) != np.shape(params[table]) for slot in slots.values()):
            raise other_shape(table)
        params[table], slots = _up_to_date(
            params[table],
            slots,
            wrapper.stamps[table],
            clock,
            decays,
            pushes=slot_of_role.get("pushes"),
            divides=slot_of_role.get("divides"),
        )
        inner.update({(name, *table): slot for name, slot in slots.items()})
    return params, inner


@jax.jit(static_argnames=("pushes", "divides"))
def _up_to_date(
    param: Array,
    slots: Mapping[str, Array],
    stamps: Array,
    clock: Array,
    decays: Mapping[str, Array],
    pushes: str | None,
    divides: str | None,
) -> tuple[Array, dict[str, Array]]:
    """One leaf and its slots after the steps that each row has missed, as 0.2 computed them.

    A stamp has eight numbers. The first four are the steps taken, the logarithm of the share that
    weight decay has kept, and the rounding errors of those two. The others say how far a row has
    `left` to coast on its momentum. A clock is the newest stamp, and then the last four numbers for
    the rows that were never stamped.
    """
    var = param.astype(wide(param.dtype))
    stamp = [along_rows(x, var) for x in jnp.unstack(stamps, axis=-1)]
    steps, log_kept = ((clock[i] - stamp[i]) + (clock[i + 2] - stamp[i + 2]) for i in (0, 1))
    old = {name: x.astype(var.dtype) for name, x in slots.items()}
    new = {
        name: x * jnp.exp(steps * jnp.where(steps > 0, jnp.log(decays[name]), 0))
        for name, x in old.items()
    }

    def left(slots: Any, tail: Any, epsilon: Any, bend: Any, slope: Any) -> Array:
        if divides is None:
            return tail * slots[pushes]
        size = jnp.sqrt(slots[divides]) + epsilon
        inverse = 1 / jnp.where(size == 0, 1, size)
        part = epsilon * inverse
        return tail * slots[pushes] * inverse * (1 - part * (1 - part) * (bend + slope * part))

    moved = jnp.expm1(log_kept) * var
    if pushes:
        then = (jnp.where(stamp[0] == 0, clock[i + 4], stamp[i]) for i in range(4, 8))
        moved += left(new, *clock[4:8]) - jnp.exp(log_kept) * left(old, *then)
    return (var + jnp.where(steps != 0, moved, 0)).astype(param.dtype), {
        name: round_square(x, slots[name].dtype) if name == divides else x.astype(slots[name].dtype)
        for name, x in new.items()
    }
