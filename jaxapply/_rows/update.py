"""Runs an Optax optimizer on the selected rows and writes them back."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from .._core import checks
from .._core.types import Tree
from .._native import fuse
from .._step import add_updates, check_key
from .devices import Place
from .idle import lags
from .mixing import warn_if_rows_mix
from .probes import check_around_catch_up
from .select import CaughtUpHeights, Rows, unless_padding
from .state import owners, sized_by_height

_OP = "update_rows"


def update_rows(
    tx: optax.GradientTransformation,
    grads: Tree,
    opt_state: optax.OptState,
    params: Tree,
    rows: Rows,
    *,
    rounding_key: Array | None = None,
    **extra_args: Any,
) -> tuple[Tree, optax.OptState]:
    """One step of `tx` on the selected rows and the dense leaves. Returns `(params, opt_state)`.

    Other rows and their state stay bit for bit. Call it in a `jit` that donates `params` and
    `opt_state`; then its cost depends on the batch and not on the tables.

    Args:
        tx: An optimizer that treats each row of a table on its own.
        grads: The gradient with respect to `rows.params`.
        opt_state: The ordinary, full-size state from `tx.init(params)`.
        params: The full parameters. The step starts from these, and not from the copy in `rows`.
        rows: The result of `select_rows`.
        rounding_key: A new random key for each step, to round half-precision weights at random,
            as in `apply_gradients`.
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
    check_key(_OP, rounding_key)
    origins = _origins(params, rows)
    leaves = jax.tree.leaves(params)
    tables = {key: leaves[key] for key in origins}
    owner = owners(lambda tables: tx.init(_replace(params, tables)), tables, opt_state)
    catches_up = bool(lags(_OP, params, opt_state).keys() & tables)
    if catches_up and not isinstance(rows.heights, CaughtUpHeights):
        wanted = "come from `select_rows(params, ids, opt_state)` when `tx` uses `catch_up`"
        raise ValueError(checks.must(_OP, "rows", wanted, "stale rows, selected without the state"))
    heights = {key: len(table) for key, table in tables.items()}
    warn_if_rows_mix(tx, grads, rows.params, heights, extra_args)
    update = partial(tx.update, **extra_args)
    # Any other argument may be shaped like the small tables, or be a function of them.
    may_deal = not any(callable(x) or np.ndim(x) for x in jax.tree.leaves(extra_args))

    def step(both: tuple[Tree, optax.OptState]) -> tuple[Tree, optax.OptState]:
        params, opt_state = both
        leaves, selected = jax.tree.leaves(params), jax.tree.leaves(rows.params)
        state, structure = jax.tree.flatten(opt_state)
        places = {
            key: Place(
                x,
                [leaves[key], *(y for y, k in zip(state, owner, strict=True) if k == key)],
                may_deal,
            )
            for key, x in origins.items()
        }
        small = _replace(
            params, {key: _widened(x.take(leaves[key]), selected[key]) for key, x in places.items()}
        )

        # Padding has a zero weight, a zero gradient and a fresh state, so it takes no step.
        fresh_structure: Any
        fresh, fresh_structure = jax.tree.flatten(tx.init(small))
        if fresh_structure != structure:
            raise sized_by_height()
        small_state = [
            x if key is None else unless_padding(places[key].origins, places[key].take(x), padding)
            for x, key, padding in zip(state, owner, fresh, strict=True)
        ]
        keys = _replace(params, dict(enumerate(range(len(leaves)))))

        def laid_out(grad: Any, key: int, small: Any) -> Any:
            if grad is None:
                return None
            if (
                getattr(grad, "dtype", None)
                == jnp.result_type(selected[key])
                != jnp.result_type(small)
            ):
                grad = grad.astype(jnp.result_type(small))  # The loss saw a cast of the parameters.
            place = places.get(key)
            return unless_padding(place.origins, place.spread(grad), 0) if place else grad

        def written(old: Any, key: int | None, new: Any) -> Any:
            return places[key].put(old, new, selected[key]) if key in places else new

        small_grads = _map(laid_out, grads, keys, small)
        inputs = small_grads, jax.tree.unflatten(structure, small_state), small
        updates, new_state = update(*inputs)
        _check_structure(opt_state, new_state)
        if catches_up:
            on_rows = [i for i, key in enumerate(owner) if key is not None]
            check_around_catch_up(update, *inputs, on_rows + [len(owner) + key for key in tables])

        state = list(map(written, state, owner, jax.tree.leaves(new_state)))
        stepped = add_updates(updates, small, params, rounding_key)
        params = _map(
            lambda update, *x: x[0] if update is None else written(*x),
            updates,
            params,
            keys,
            stepped,
        )
        return params, jax.tree.unflatten(structure, state)

    return fuse(step, (params, opt_state))


def _check_structure(state: Any, new_state: Any) -> None:
    if len(jax.tree.leaves(new_state)) != len(jax.tree.leaves(state)):
        wanted = (
            "keep the structure of its state (`optax.monitor` adds to it; measure the gradient "
            "in your own step instead)"
        )
        found = f"{jax.tree.structure(state)} and then {jax.tree.structure(new_state)}"
        raise ValueError(checks.must(_OP, "tx", wanted, found))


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


def _replace(tree: Tree, new: Mapping[int, Any]) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [new.get(key, x) for key, x in enumerate(leaves)])


def _map(function: Any, *trees: Tree) -> Tree:
    return jax.tree.map(function, *trees, is_leaf=lambda x: x is None)


def _widened(rows: Array, selected: Array) -> Array:
    """`rows` in the wider of their own dtype and the one that the loss saw."""
    return rows.astype(selected.dtype) if selected.dtype.itemsize > rows.dtype.itemsize else rows
