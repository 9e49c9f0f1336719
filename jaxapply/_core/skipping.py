"""Lets any Optax transform skip the parameters whose gradient is `None`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .numerics import is_inexact
from .types import Tree, is_none


def skipping_none(
    update: Callable[..., Any], grads: Tree, state: Any, params: Tree
) -> tuple[Tree, Any]:
    """Calls `update` once, and leaves alone each parameter whose gradient is `None`, and its slots.

    Our transforms do that themselves. Optax's fail on `None` or drop the slots, so they either do
    not see such a parameter or, if they hold slots for it, get a zero gradient. The old slots are
    then put back.
    """
    frozen = _frozen(grads, params)
    if not any(frozen):
        return update(grads, state, params)
    structure: Any = jax.tree.structure(params, _is_gap)
    sizes = [int(np.size(x)) for x in jax.tree.leaves(params)]

    def mirrors(node: Any) -> bool:
        return jax.tree.structure(node, _is_gap) == structure

    def is_flattened(node: Any) -> bool:
        """Whether this is a slot of `optax.flatten`, which joins all the parameters end to end."""
        return is_inexact(node) and np.shape(node) == (sum(sizes),)

    def where_frozen(tree: Tree, function: Callable[..., Any], *sources: Tree) -> Tree:
        def choose(grad: Any, x: Any, *parts: Any) -> Any:
            return function(*parts) if grad is None else x

        return jax.tree.map(choose, grads, tree, *sources, is_leaf=is_none)

    nodes = jax.tree.leaves(state, lambda x: _is_ours(x) or mirrors(x))
    slots = [x for x in nodes if not _is_ours(x) and mirrors(x)]
    if not slots and not any(map(is_flattened, jax.tree.leaves(state, mirrors))):
        return update(grads, state, where_frozen(params, lambda: None))

    def stand_in(old: Any) -> Any:
        return where_frozen(old, partial(jax.tree.map, _stand_in), old) if mirrors(old) else old

    def restored(old: Any, new: Any) -> Any:
        if mirrors(old):
            return where_frozen(new, lambda x: x, old)
        if not is_flattened(old):
            return new
        pieces = (jnp.split(x, np.cumsum(sizes[:-1], dtype=int)) for x in (old, new))
        return jnp.concatenate([x if f else y for f, x, y in zip(frozen, *pieces, strict=True)])

    seen = where_frozen(params, partial(jax.tree.map, _stand_in), params, *slots)
    zeros = where_frozen(grads, optax.tree.zeros_like, seen)
    given = jax.tree.map(stand_in, state, is_leaf=lambda x: _is_ours(x) or mirrors(x))
    updates, new = update(zeros, given, seen)
    return where_frozen(updates, lambda: None), jax.tree.map(restored, state, new, is_leaf=mirrors)


def _frozen(grads: Tree, params: Tree) -> list[bool]:
    """For each parameter, whether a `None` stands for its gradient, or for a subtree around it."""
    gaps = {path for path, x in jax.tree.leaves_with_path(grads, is_none) if x is None}
    paths = [path for path, _ in jax.tree.leaves_with_path(params)] if gaps else []
    return [any(path[:n] in gaps for n in range(len(path) + 1)) for path in paths]


def _stand_in(x: Any, *slots: Any) -> Any:
    """What a transform sees of a frozen leaf: floats, or nothing if it has no slot for it."""
    if any(slot is None for slot in slots) or (slots and all(map(_is_gap, slots))):
        return None
    return x if is_inexact(x) else jnp.zeros(np.shape(x))


def _is_ours(node: Any) -> bool:
    return type(node).__module__.split(".")[0] == "jaxapply"


def _is_gap(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)
