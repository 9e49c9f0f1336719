"""Traces an optimizer on stand-ins, to refuse the uses that would go wrong without a sign."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._core import checks
from .._core.types import Tree
from .catch_up import Echo
from .idle import is_state
from .state import resized, sized_by_height

_OP = "update_rows"
_PASS_THROUGH = optax.PartitionState, optax.MaskedState, optax.ApplyIfFiniteState, dict

Update = Callable[[Tree, Any, Tree], tuple[Tree, Any]]
Inputs = tuple[Tree, Any, Tree]
"""The gradient, state and parameters that `tx.update` takes."""


def check_any_height(
    update: Update, inputs: Inputs, owners: list[int | None], heights: Mapping[int, int]
) -> None:
    """Refuses an `update` that takes another course on the full tables than on the small ones.

    A label or mask that goes by size leaves no other mark when its branches have no state.
    `owners` gives the table that each leaf of `inputs` follows, and `heights` the full heights.
    """
    leaves, structure = jax.tree.flatten(inputs)

    def course(height: Callable[[Any, int], int]) -> list[Any]:
        def run(tables: dict[int, Any]) -> Any:
            return update(
                *jax.tree.unflatten(structure, [tables.get(*x) for x in enumerate(leaves)])
            )

        # JAX leaves out some operations on an axis of length 1.
        tables = {
            i: resized(leaves[i], max(height(leaves[i], key), 2))
            for i, key in enumerate(owners)
            if key is not None
        }
        return list(_outline(jax.make_jaxpr(run)(tables)))

    try:
        small, full = course(lambda x, _: len(x)), course(lambda _, key: heights[key])
        taller = small if small == full else course(lambda x, _: max(len(x), 2) + 1)
    except (TypeError, ValueError):
        return  # An extra argument is tied to the small tables, or the real step will fail too.
    # What changes with every height is arithmetic on it, such as a mean, and not a choice.
    if len(small) != len(full) or any(a == b != c for a, b, c in zip(small, taller, full)):  # noqa: B905
        raise sized_by_height()


def _outline(closed: Any) -> Iterator[Any]:
    """The operations of a jaxpr, how they connect and their scalar constants, but no shapes."""
    jaxpr = getattr(closed, "jaxpr", closed)
    names: dict[Any, Any] = {var: i for i, var in enumerate(jaxpr.invars)}

    def constant(value: Any) -> str | None:
        known = checks.concrete(value) if getattr(value, "shape", ()) == () else None
        return None if known is None else repr(known.item())

    def name(var: Any) -> Any:
        return constant(var.val) if hasattr(var, "val") else names.get(var)

    for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False):
        names[var] = constant(value) if isinstance(value.dtype, np.dtype) else None
    for i, eqn in enumerate(jaxpr.eqns):
        yield eqn.primitive.name, *map(name, eqn.invars)
        names |= {var: (i, j) for j, var in enumerate(eqn.outvars)}
        if eqn.params.get("name") != "_kernel":  # Our own rules choose their loops by size.
            for value in jax.tree.leaves(list(eqn.params.values())):
                if hasattr(value, "eqns"):
                    yield from _outline(value)
    yield tuple(map(name, jaxpr.outvars))


def check_around_catch_up(update: Update, inputs: Inputs, owners: list[int | None]) -> None:
    """Refuses the transforms around a `catch_up` that would also act on the rows left out."""
    grads, state, _ = inputs
    if is_state(state):
        return
    _check_nothing_follows(state)

    # A value is batched exactly if it depends on something batched, even through a `cond`.
    leaves, structure = jax.tree.flatten(inputs)
    stored = range(len(jax.tree.leaves(grads)), len(leaves))
    batch = {i: jnp.zeros_like(leaves[i])[None] for i in stored if owners[i] is not None}

    def heard(batch: dict[int, Any]) -> list[Echo]:
        grads, state, params = jax.tree.unflatten(
            structure, [batch.get(*x) for x in enumerate(leaves)]
        )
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
