"""Opens the optimizer state that an earlier release saved."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from ._core import checks
from ._core.numerics import along_rows, wide
from ._core.paths import leaves_by_path, path_strings
from ._core.rounding import is_half, round_square
from ._core.types import Tree

_OP = "upgrade"
Stored = dict[tuple[str, ...], Any]
"""The saved arrays by their paths, which are the same whether or not the containers kept types."""


def upgrade(
    tx: optax.GradientTransformation, params: Tree, saved: Any
) -> tuple[Tree, optax.OptState]:
    """Returns the `(params, opt_state)` with which to go on from a checkpoint of any release.

    Rows that still owed steps to the `catch_up` of jaxapply 0.2 take them now, so train on from
    both results. Half-precision slots become float32 where `tx.init` makes them so. A current state
    comes back unchanged.

    Args:
        tx: The optimizer of the saved run.
        params: The parameters that were saved together with the state.
        saved: The state, from a pickle, or from Orbax restored without a target.

    Examples:
        >>> params, tx = jnp.ones(2), ja.momentum(0.1)
        >>> print(ja.upgrade(tx, params, {"count": jnp.int32(7), "accum": jnp.ones(2)})[1])
        MomentumState(count=Array(7, dtype=int32), accum=Array([1., 1.], dtype=float32))
    """
    fresh = checks.transform(_OP, "tx", tx).init(params)
    stored = leaves_by_path(saved)
    for path, state in jax.tree.leaves_with_path(fresh, _is_state):
        if _is_state(state):
            params = _upgrade_catch_up(params, state, stored, path_strings(path))

    def filled(path: Any, like: Any) -> Any:
        x = stored.pop(path_strings(path), None)
        if x is None or np.shape(x) != np.shape(like):
            found = "nothing" if x is None else f"shape {np.shape(x)}"
            raise _mismatch(f"{found} for `{keystr(path)}` of shape {np.shape(like)}")
        return x.astype(like.dtype) if is_half(x) and not is_half(like) else x

    opt_state = jax.tree.map_with_path(filled, fresh)
    if stored:
        raise _mismatch(f"an array too many, at `{'.'.join(min(stored))}`")
    return params, opt_state


def _is_state(node: Any) -> bool:
    return type(node).__name__ == "CatchUpState"


def _mismatch(found: str) -> ValueError:
    wanted = "be the state of `tx` for `params` (build `tx` as the saved run did)"
    return ValueError(checks.must(_OP, "saved", wanted, found))


def _upgrade_catch_up(params: Tree, fresh: Any, stored: Stored, at: tuple[str, ...]) -> Tree:
    """Settles a state of 0.2 that is stored `at` this path, and gives it the `fresh` ledgers."""
    # A pickle puts the old fields into today's class, which has other names for the last two.
    names = ("ages", "ledgers") if (*at, "ages") in stored else ("clocks", "decays")
    if (clocks := stored.pop((*at, names[0]), None)) is None:
        return params
    found = [path for path in stored if path[:-2] == (*at, names[1])]
    roles, decays = {path[-2]: path[-1] for path in found}, {x[-1]: stored.pop(x) for x in found}
    clock_of_each_leaf = iter(clocks)

    def settled(path: Any, param: Any) -> Any:
        if (stamps := stored.pop((*at, "stamps", *path_strings(path)), None)) is None:
            return param
        places = {name: (*at, "inner", name, *path_strings(path)) for name in decays}
        slots = {name: stored.get(place, ()) for name, place in places.items()}
        alike = all(np.shape(x) == np.shape(param) for x in slots.values())
        if not alike or np.shape(stamps)[:-1] != np.shape(param)[:1]:
            raise _mismatch(f"the state of another shape than `params{keystr(path)}`")
        pushes, divides = roles.get("pushes"), roles.get("divides")
        param, slots = _settle(
            param, slots, stamps, next(clock_of_each_leaf), decays, pushes, divides
        )
        stored.update({places[name]: x for name, x in slots.items()})
        return param

    params = jax.tree.map_with_path(settled, params)
    stored.update({at + path: x for path, x in leaves_by_path(fresh._replace(inner=None)).items()})
    return params


@jax.jit(static_argnames=("pushes", "divides"))
def _settle(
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
        name: x.astype(slots[name].dtype) if name == pushes else round_square(x, slots[name].dtype)
        for name, x in new.items()
    }
