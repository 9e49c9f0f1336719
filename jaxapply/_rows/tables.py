"""Chooses the parameters to which `catch_up` gives a ledger, and learns its layout."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp

from .._core import checks
from .._core.types import Tree
from .._sparse.lags import followed, moving
from .._sparse.layout import Layout, layout_of
from .._sparse.plan import Plan
from .._sparse.tall import Obstacle
from .._step import stepped
from .tracing import graph_of, refusal, spread


def layouts(tx: Any, params: Tree, state: Any) -> dict[int, Layout]:
    """The layout of each table that can catch up, by its position. Raises if none of them can."""
    if not (heights := _tables(params)):
        return {}

    def step(params: Tree, state: Any) -> Any:
        leaves, structure = jax.tree.flatten(params)
        grads: list[Any] = [jnp.ones_like(x) if _is(x, jnp.inexact) else None for x in leaves]
        for i in heights:
            grads[i] = spread(leaves[i], jnp.zeros(1, jnp.int32), grads[i][:1])
        grads = jax.tree.unflatten(structure, grads)
        with contextlib.suppress(TypeError):
            return stepped(tx, grads, state, params, None, {})
        try:  # A plateau schedule needs the loss.
            return stepped(tx, grads, state, params, None, {"value": 0.0})
        except TypeError as error:
            wanted = "need no extra argument but `value` (put such a transform earlier in a chain)"
            raise TypeError(checks.must("catch_up", "tx", wanted, f"the error: {error}")) from error

    def unplaced(x: Any) -> Any:
        return jax.ShapeDtypeStruct(x.shape, x.dtype) if hasattr(x, "dtype") else x

    old = jax.tree.map(unplaced, (params, state))
    plan = Plan(graph_of("catch_up", step, old, {*heights.values()})[2], kept={})
    found = {i: _layout(plan, i, len(jax.tree.leaves(params))) for i in heights}
    if usable := {i: x for i, x in found.items() if isinstance(x, Layout)}:
        return usable
    tallest = max(heights, key=heights.__getitem__)
    raise refusal("catch_up", params, tallest, plan.graph, found[tallest])


def _tables(params: Tree) -> dict[int, int]:
    """The height of the tallest leaf and of any other that is large and narrow, by its position.

    A ledger takes time to compile, so the other leaves have none and always step densely.
    """
    leaves = enumerate(jax.tree.leaves(params))
    arrays = {i: x for i, x in leaves if _is(x, jnp.floating) and x.ndim and x.size}
    tallest = max(arrays, key=lambda i: arrays[i].shape[0], default=None)
    narrow = (i for i, x in arrays.items() if x.shape[0] >= max(2048, 8 * x.size // x.shape[0]))
    large = {i for i in narrow if arrays[i].size >= 2**15}
    return {i: x.shape[0] for i, x in arrays.items() if i == tallest or i in large}


def _layout(plan: Plan, position: int, first_slot: int) -> Any:
    """The layout of the table at this position among the step's arguments, or else an obstacle."""
    inputs, outputs = plan.graph.top.inputs, plan.graph.top.outputs
    head = plan.head[table := inputs[position]]
    obstacle = plan.obstacle(head) or Obstacle("wanders", None)
    pairs = zip(inputs, outputs, strict=False)
    formulas = {old: plan.formulas[new] for old, new in pairs if plan.head.get(old) is head}
    numbers = {table: 0} | {x: i for i, x in enumerate(inputs[first_slot:], 1)}
    arrays = moving(formulas, [table])
    if obstacle.kind != "reads" and numbers.keys() >= set(arrays):
        step = followed(formulas, {x: numbers[x] for x in arrays})
        if step and (layout := layout_of(step)):
            return layout
    return obstacle._replace(kind="wanders") if obstacle.kind == "moves" else obstacle


def _is(leaf: Any, kind: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, kind)
