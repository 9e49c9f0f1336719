"""Shows `_sparse` the dense step of an optimizer, whose gradients have a few rows each."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr

from .._core import checks
from .._core.indexing import by_columns, written
from .._core.types import Tree
from .._sparse import report
from .._sparse.decorator import traced
from .._sparse.graph import Graph
from .._sparse.lags import followed, moving
from .._sparse.layout import Layout, layout_of
from .._sparse.plan import Plan
from .._sparse.tall import Obstacle
from .._step import stepped


def spread(table: Array, ids: Array, rows: Array) -> Array:
    """The gradient of `table` that has `rows` at distinct `ids`, among which -1 is padding."""
    zeros = jnp.zeros_like(table, rows.dtype)
    ids = jnp.where(ids < 0, ~jnp.arange(ids.size, dtype=ids.dtype), ids)  # Now all differ.
    return written(zeros, (ids,), by_columns(rows, table), "add", unique_indices=True)


def graph_of(
    op: str, step: Callable[..., Any], both: Any, heights: Collection[int]
) -> tuple[Any, list[Any], Graph]:
    """The jaxpr, arguments and graph of a `step` from `(params, opt_state)` to the same.

    Its first arguments are the arrays among their leaves, and each result replaces one of those.
    """
    leaves, structure = jax.tree.flatten(both)
    places = [i for i, x in enumerate(leaves) if is_array(x)]

    def flat(*arrays: Array) -> list[Array]:
        given = dict(zip(places, arrays, strict=True))
        old = jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)])
        new = step(*old)
        if len(results := jax.tree.leaves(new)) != len(leaves):
            wanted = (
                "keep the structure of its state (`optax.monitor` adds to it; measure the gradient "
                "in your own step instead)"
            )
            found = f"{jax.tree.structure(old[1])} and then {jax.tree.structure(new[1])}"
            raise ValueError(checks.must(op, "tx", wanted, found))
        seen = {id(x): i for i, x in given.items()}
        for i, x in given.items():
            if x.ndim and len(x) in heights and results[i].dtype != x.dtype:
                results[i] = results[i].astype(x.dtype)
            if seen.setdefault(id(results[i]), i) != i:  # One value cannot replace two arrays.
                results[i] = jnp.copy(results[i])
        return [results[i] for i in places]

    jaxpr, arguments = traced(flat, [leaves[i] for i in places])
    return jaxpr, arguments, Graph(jaxpr, heights)


def is_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") or isinstance(leaf, (int, float, complex))


def refusal(op: str, wanted: str, path: Any, graph: Graph, obstacle: Obstacle) -> ValueError:
    wanted += " (give the table another optimizer with `optax.partition`, or clip first)"
    found = f"one in which, for `params{keystr(path)}`, {report.cause(graph, obstacle)[0]}"
    return ValueError(checks.must(op, "tx", wanted, found))


def layouts(tx: Any, params: Tree, state: Any) -> dict[int, Layout]:
    """The layout of each leaf that may be a large table and can catch up, by its position.

    A ledger costs time to compile, so other leaves have none and always step densely.
    """
    paths, leaves = [*zip(*jax.tree.leaves_with_path(params), strict=True)] or ((), ())
    floats = {i: x for i, x in enumerate(leaves) if _is(x, jnp.floating) and np.ndim(x) and x.size}
    tallest = sorted(floats, key=lambda i: -floats[i].shape[0])
    tables = [
        i for i in tallest if i == tallest[0] or _is_large(floats[i].shape[0], floats[i].size)
    ]
    if not tables:
        return {}

    def step(params: Tree, state: Any) -> Any:
        leaves, structure = jax.tree.flatten(params)
        grads: list[Any] = [jnp.ones_like(x) if _is(x, jnp.inexact) else None for x in leaves]
        for i in tables:
            grads[i] = spread(leaves[i], jnp.zeros(1, jnp.int32), grads[i][:1])
        try:
            return stepped(
                tx, jax.tree.unflatten(structure, grads), state, params, None, {"value": 0.0}
            )
        except TypeError as error:
            wanted = (
                "run with no extra argument but `value` (put such a transform before it in a chain)"
            )
            raise TypeError(
                checks.must("catch_up", "tx", wanted, f"the error '{error}'")
            ) from error

    def unplaced(x: Any) -> Any:
        return jax.ShapeDtypeStruct(x.shape, x.dtype) if hasattr(x, "dtype") else x

    both = jax.tree.map(unplaced, (params, state))
    *_, graph = graph_of("catch_up", step, both, {floats[i].shape[0] for i in tables})
    plan, top = Plan(graph, kept={}), graph.top
    places = [i for i, x in enumerate(jax.tree.leaves(both)) if is_array(x)]
    inputs = dict(zip(places, top.inputs, strict=False))
    # A table has the number 0, and the leaves of the state count from 1.
    numbers = {x: max(i - len(leaves) + 1, 0) for i, x in inputs.items()}
    found, errors = {}, []
    for i in tables:
        pairs = zip(top.inputs, top.outputs, strict=False)
        head = plan.head[inputs[i]]
        formulas = {x: plan.formulas[new] for x, new in pairs if plan.head.get(x) is head}
        arrays = moving(formulas, [inputs[i]])
        own = all(x is inputs[i] or numbers.get(x) for x in arrays)
        step_taken = own and followed(formulas, {x: numbers[x] for x in arrays})
        obstacle = plan.obstacle(head) or Obstacle("wanders", None)
        if obstacle.kind != "reads" and step_taken and (layout := layout_of(step_taken)):
            found[i] = layout
        else:
            errors.append(
                (paths[i], obstacle._replace(kind=obstacle.kind.replace("moves", "wanders")))
            )
    if not found:
        raise refusal("catch_up", "let unused rows catch up", errors[0][0], graph, errors[0][1])
    return dict(sorted(found.items()))


def _is(leaf: Any, kind: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, kind)


def _is_large(height: int, size: int) -> bool:
    return size >= 2**15 and height >= max(2048, 8 * size // height)
