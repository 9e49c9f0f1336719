"""Turns the optimizer state of any release into today's."""

from typing import Any

import jax
import numpy as np
import optax

from .._core import checks
from .._core.paths import StringPath
from .._core.rounding import is_half
from .._core.types import Tree
from . import format_2, format_3
from .checkpoint import OP, Arrays, arrays_of, dotted, mismatch, read

# Under `catch_up=True`, a converted optimizer that excluded parameters from weight decay was an
# `optax.partition` of two wrappers, at these paths.
_CONVERTED_HALVES = [("inner_states", label, "inner_state") for label in ("decayed", "excluded")]


def upgrade(
    tx: optax.GradientTransformation, params: Tree, saved: Any
) -> tuple[Tree, optax.OptState]:
    """Returns the `(params, opt_state)` with which to go on from a checkpoint of any release.

    Rows that still owed steps to the `catch_up` of jaxapply 0.2 or 0.3 take them now, so train on
    from both results. The state is the plain one of `tx`. Half-precision slots become float32 where
    `tx.init` makes them so. A current state comes back unchanged.

    Args:
        tx: The optimizer of the saved run, without `catch_up`. Write `inner` for `catch_up(inner)`
            and `with_weight_decay(inner, decay)` for `catch_up(inner, decay)`, and call a converter
            without `catch_up=True`.
        params: The parameters that were saved together with the state, in the containers that the
            run had them in. Their order says which part of the state is for which table.
        saved: The state, from a pickle, or from Orbax restored without a target.

    Raises:
        ValueError: `saved` is not a state of `tx` for these parameters.

    Examples:
        >>> params, tx = jnp.ones(2), ja.momentum(0.1)
        >>> print(ja.upgrade(tx, params, {"count": jnp.int32(7), "accum": jnp.ones(2)})[1])
        MomentumState(count=Array(7, dtype=int32), accum=Array([1., 1.], dtype=float32))
    """
    fresh = checks.transform(OP, "tx", tx).init(params)
    wanted = arrays_of(fresh)
    weights = arrays_of(params)
    stored, wrappers = read(saved)

    for wrapper_path, wrapper in wrappers.items():
        home = _unwrapped_path(wrapper_path, wanted)
        in_order = wrapper._replace(inner=_ordered_like(wanted, home, wrapper.inner))
        reader = format_2 if wrapper.is_format_2 else format_3
        weights, inner = reader.take_owed_steps(in_order, weights)
        # The halves of a converted optimizer share only their step count, on which they agree.
        stored.update({home + path: array for path, array in inner.items()})

    for path in wanted:
        if path not in stored:
            raise mismatch(f"nothing for `{_in_state(path)}`")
    for path in stored:
        if path not in wanted:
            raise _too_many(path)
    state_leaves = [_fitted(path, stored[path], like) for path, like in wanted.items()]
    new_params = jax.tree.unflatten(jax.tree.structure(params), weights.values())
    return new_params, jax.tree.unflatten(jax.tree.structure(fresh), state_leaves)


def _unwrapped_path(wrapper_path: StringPath, wanted: Arrays) -> StringPath:
    """Where today's state has what the wrapper at this path held."""
    is_still_there = any(path[: len(wrapper_path)] == wrapper_path for path in wanted)
    if wrapper_path[-3:] in _CONVERTED_HALVES and not is_still_there:
        return wrapper_path[:-3]
    return wrapper_path


def _ordered_like(wanted: Arrays, home: StringPath, inner: Arrays) -> Arrays:
    """A wrapper's inner state in the order that it has at `home` in a state that has its types."""
    position = {path: index for index, path in enumerate(wanted)}
    for path in inner:
        if home + path not in position:
            raise _too_many(home + path)
    return {path: inner[path] for path in sorted(inner, key=lambda path: position[home + path])}


def _fitted(path: StringPath, array: Any, like: Any) -> Any:
    """A saved array for the place of `like` in a fresh state, and no narrower than that."""
    if np.shape(array) != np.shape(like):
        found = f"shape {np.shape(array)} for `{_in_state(path)}` of shape {np.shape(like)}"
        raise mismatch(found)
    return array.astype(like.dtype) if is_half(array) and not is_half(like) else array


def _too_many(path: StringPath) -> ValueError:
    return mismatch(f"an array too many, at `{_in_state(path)}`")


def _in_state(path: StringPath) -> str:
    return dotted(("opt_state", *path))
