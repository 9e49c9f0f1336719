"""Shows `_sparse` the dense step of an optimizer, whose gradients have a few rows each."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from .._core import checks
from .._core.indexing import apart, by_columns, written
from .._core.types import Tree
from .._sparse import report
from .._sparse.decorator import traced
from .._sparse.graph import Graph
from .._sparse.tall import Obstacle


def spread(table: Array, ids: Array, rows: Array) -> Array:
    """The gradient of `table` that has `rows` at distinct `ids`, among which -1 is padding."""
    zeros = jnp.zeros_like(table, rows.dtype)
    index = (apart(ids, ids >= 0),)
    return written(zeros, index, by_columns(rows, table), "add", unique_indices=True)


def graph_of(
    op: str, step: Callable[..., Any], old: tuple[Tree, Any], heights: Collection[int]
) -> tuple[Any, list[Any], Graph]:
    """The jaxpr, arguments and graph of a `step` from the `old` parameters and state to the new.

    The leaves of `old` are its first arguments, and the result at each position replaces that leaf.
    Any arrays that the step returns after those two trees become further results.
    """

    def flat(*arrays: Array) -> list[Array]:
        params, state, *more = step(*with_arrays(old, arrays))
        if len(results := _arrays((params, state))) != len(arrays):
            wanted = "keep the structure of its state (move an `optax.monitor` into your own step)"
            found = f"{jax.tree.structure(old[1])} and then {jax.tree.structure(state)}"
            raise ValueError(checks.must(op, "tx", wanted, found))
        owners = {id(x): i for i, x in enumerate(arrays)}
        for i, x in enumerate(arrays):
            if x.ndim and len(x) in heights:
                results[i] = results[i].astype(x.dtype)
            if owners.setdefault(id(results[i]), i) != i:  # One value cannot replace two arrays.
                results[i] = jnp.copy(results[i])
        return results + more

    jaxpr, arguments = traced(flat, _arrays(old))
    return jaxpr, arguments, Graph(jaxpr, heights)


def _arrays(tree: Tree) -> list[Any]:
    """The leaves, with a stand-in for any that JAX cannot trace, such as Equinox's functions."""
    return [x if _is_array(x) else False for x in jax.tree.leaves(tree)]


def with_arrays(tree: Tree, arrays: Sequence[Array]) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, arrays, strict=True)
    return jax.tree.unflatten(structure, [new if _is_array(x) else x for x, new in pairs])


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") or isinstance(leaf, (int, float, complex))


def refusal(op: str, params: Tree, position: int, graph: Graph, obstacle: Obstacle) -> ValueError:
    """Says why the optimizer cannot run on the rows of the table at `position`, and what to do."""
    cause, remedy = report.cause(graph, obstacle)
    if obstacle.kind in ("reads", "makes", "hides"):  # Their usual remedies are for a loss.
        remedy = (
            "Give the table another optimizer with `optax.partition`. If the cause is clipping, "
            "move that to the start of the chain"
        )
    name = "params" + keystr(jax.tree.leaves_with_path(params)[position][0])
    return ValueError(f"{op}: `tx` cannot run on the rows of `{name}`, because {cause}. {remedy}.")
