"""Runs an Optax optimizer on the selected rows and writes them back."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from .._core import checks
from .._core.indexing import put, replicate, take
from .._core.types import Tree
from .select import Rows, unless_padding
from .state import owners

_OP = "update_rows"


def update_rows(
    tx: optax.GradientTransformation,
    grads: Tree,
    opt_state: optax.OptState,
    params: Tree,
    rows: Rows,
    **extra_args: Any,
) -> tuple[Tree, optax.OptState]:
    """One step of `tx` on the selected rows and the dense leaves. Returns `(params, opt_state)`.

    Other rows and their state stay bit for bit. Call it in a `jit` that donates `params` and
    `opt_state`; then its cost depends on the batch and not on the tables.

    Args:
        tx: An optimizer that treats each element of a table on its own.
        grads: The gradient with respect to `rows.params`.
        opt_state: The ordinary, full-size state from `tx.init(params)`.
        params: The parameters that `rows` was selected from.
        rows: The result of `select_rows`.
        extra_args: Passed on to `tx.update`.

    Examples:
        >>> import jax.numpy as jnp
        >>> params, tx = {"table": jnp.zeros(5)}, optax.sgd(1.0)
        >>> rows = ja.select_rows(params, {"table": [3, 1, 3]})
        >>> grads = jax.grad(lambda small: small["table"][rows.ids["table"]].sum())(rows.params)
        >>> params, opt_state = ja.update_rows(tx, grads, tx.init(params), params, rows)
        >>> print(params["table"])
        [ 0. -1.  0. -2.  0.]
    """
    if not isinstance(rows, Rows):
        raise TypeError(checks.must(_OP, "rows", "come from `select_rows`", type(rows).__name__))
    _check_gradients(grads, rows.params)
    origins = _origins(params, rows)
    leaves, structure = jax.tree.flatten(params)

    def with_tables(tables: Mapping[int, Any]) -> Tree:
        return jax.tree.unflatten(structure, [tables.get(key, x) for key, x in enumerate(leaves)])

    tables = {key: leaves[key] for key in origins}
    owner = owners(lambda tables: tx.init(with_tables(tables)), tables, opt_state)
    selected = jax.tree.leaves(rows.params)
    small = with_tables({key: selected[key] for key in tables})

    # Padding has a zero weight, a zero gradient and a fresh state, so it takes no step.
    state, state_structure = jax.tree.flatten(opt_state)
    small_state = [
        x if key is None else _gather(x, origins[key], fresh)
        for x, key, fresh in zip(state, owner, jax.tree.leaves(tx.init(small)), strict=True)
    ]
    grads = _map(_silence, grads, rows.origins, params)
    updates, new_state = tx.update(
        grads, jax.tree.unflatten(state_structure, small_state), small, **extra_args
    )

    state = [
        new if key is None else _scatter(x, origins[key], new)
        for x, key, new in zip(state, owner, jax.tree.leaves(new_state), strict=True)
    ]
    params = _map(_apply, updates, rows.origins, small, params)
    return params, jax.tree.unflatten(state_structure, state)


def _origins(params: Tree, rows: Rows) -> dict[int, Array]:
    """The origins of each table, keyed by its position among the leaves of `params`."""
    _, parts = checks.aligned(_OP, "params", params, {"rows.origins": rows.origins})
    origins, heights = {}, iter(rows.heights)
    for key, (path, leaf, part) in enumerate(x for x in parts if x[1] is not None):
        if (origin := part["rows.origins"]) is not None:
            if len(leaf) != (height := next(heights)):
                wanted = f"be the full table that `rows` was selected from, with {height} rows"
                raise ValueError(checks.must(_OP, "params" + path, wanted, f"{len(leaf)} rows"))
            origins[key] = origin
    return origins


def _check_gradients(grads: Tree, small: Tree) -> None:
    for path, grad, part in checks.aligned(_OP, "grads", grads, {"rows.params": small})[1]:
        if grad is not None and np.shape(grad) != (shape := np.shape(part["rows.params"])):
            wanted = f"be the gradient with respect to `rows.params`, of shape {shape}"
            raise ValueError(checks.must(_OP, "grads" + path, wanted, f"shape {np.shape(grad)}"))


def _map(function: Any, *trees: Tree) -> Tree:
    return jax.tree.map(function, *trees, is_leaf=lambda x: x is None)


def _silence(grad: Array | None, origins: Array | None, table: Array) -> Array | None:
    if grad is None or origins is None:
        return grad
    return unless_padding(origins, replicate(grad, table), 0)


def _apply(update: Array | None, origins: Array | None, small: Array, param: Array) -> Array:
    if update is None:
        return param
    new = optax.apply_updates(small, update)
    return new if origins is None else _scatter(param, origins, new)


@jax.jit
def _gather(table: Array, origins: Array, padding: Array) -> Array:
    return unless_padding(origins, take(table, (origins,)), padding)


@jax.jit
def _scatter(table: Array, origins: Array, rows: Array) -> Array:
    return put(table, (origins,), rows.astype(table.dtype))
