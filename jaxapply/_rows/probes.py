"""Refuses the transforms around a `catch_up` that would make it go wrong without a sign."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from .._core import checks
from .._core.types import Tree
from .catch_up import Echo
from .idle import is_state

_OP = "update_rows"
_PASS_THROUGH = optax.PartitionState, optax.MaskedState, optax.ApplyIfFiniteState, dict


def check_around_catch_up(
    update: Callable[..., Any], grads: Tree, both: tuple[Any, Tree], places: tuple[Any, Tree]
) -> None:
    """Refuses the transforms around a `catch_up` that would also act on the rows left out.

    `both` is the state and the parameters. `places` has None for their leaves that follow no table.
    """
    if is_state(both[0]):
        return
    _check_nothing_follows(both[0])

    # A value is batched exactly if it depends on something batched, even through a `cond`.
    structure: Any
    leaves, structure = jax.tree.flatten(both)
    on_rows = [i for i, x in enumerate(structure.flatten_up_to(places)) if x is not None]
    batch = {i: jax.eval_shape(lambda x: x[None], leaves[i]) for i in on_rows}

    def heard(batch: dict[int, Any]) -> list[Echo]:
        state, params = jax.tree.unflatten(structure, [batch.get(*x) for x in enumerate(leaves)])
        state = jax.tree.map(
            lambda x: Echo(jnp.zeros_like(x.clocks, shape=())) if is_state(x) else x,
            state,
            is_leaf=is_state,
        )
        nodes = jax.tree.leaves(update(grads, state, params)[1], lambda x: isinstance(x, Echo))
        return [x for x in nodes if isinstance(x, Echo)]

    try:
        jax.eval_shape(jax.vmap(heard, out_axes=None), batch)
    except ValueError:
        jax.eval_shape(jax.vmap(heard), batch)  # Any other fault speaks for itself.
        wanted = (
            "give `catch_up` a zero gradient for the rows outside the batch (pass `weight_decay` "
            "to `catch_up`, and put only transforms such as clipping before it)"
        )
        found = "an earlier transform that reads a table's weights or keeps state for its rows"
        raise ValueError(checks.must(_OP, "tx", wanted, found)) from None


def _check_nothing_follows(node: Any) -> None:
    def holds(node: Any) -> bool:
        return any(map(is_state, jax.tree.leaves(node, is_state)))

    if is_state(node) or not holds(node):
        return
    children = jax.tree.leaves(node, lambda x: x is not node)
    chain = type(node) in (tuple, OrderedDict)
    if any(map(holds, children[:-1])) if chain else not isinstance(node, _PASS_THROUGH):
        wanted = (
            "apply the updates of `catch_up` unchanged (put it last in a chain, scale its rate "
            "with a schedule, and use `optax.partition` for other leaves)"
        )
        found = "a transform after it" if chain else f"{type(node).__name__} around it"
        raise ValueError(checks.must(_OP, "tx", wanted, found))
    for child in children:
        _check_nothing_follows(child)
