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
from .._core.rounding import check_key, seed_of
from .._core.types import Tree
from .._native import fuse
from .._step import add_updates
from .devices import Place
from .idle import lags
from .mixing import warn_if_rows_mix
from .probes import check_around_catch_up
from .select import CaughtUpHeights, Rows, unless_padding
from .state import like, owners, sized_by_height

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
    """One step of `tx` on the selected rows. Returns the new `(params, opt_state)`.

    Other rows and their state do not change at all, and parameters that are not tables take an
    ordinary step. Call it in a `jit` that donates `params` and `opt_state`. Its cost then depends
    on the batch and not on the tables.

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
    tables = {key: x for key, x in enumerate(jax.tree.leaves(params)) if key in origins}
    owner = owners(lambda tables: tx.init(_replace(params, tables)), tables, opt_state)
    catches_up = bool(lags(_OP, params, opt_state).keys() & tables)
    if catches_up and not isinstance(rows.heights, CaughtUpHeights):
        wanted = "come from `select_rows(params, ids, opt_state)` when `tx` uses `catch_up`"
        raise ValueError(checks.must(_OP, "rows", wanted, "stale rows, selected without the state"))
    heights = {key: len(table) for key, table in tables.items()}
    right_on_rows = warn_if_rows_mix(tx, grads, rows.params, heights, extra_args)

    selected, state = jax.tree.leaves(rows.params), jax.tree.leaves(opt_state)
    slots = {key: [x for x, k in zip(state, owner, strict=True) if k == key] for key in tables}
    places = {
        key: Place(origins[key], [table, *slots[key]], [selected[key]], may_deal=right_on_rows)
        for key, table in tables.items()
    }
    # Each leaf has the place of the table whose rows it follows, or None.
    param_places = like(params, map(places.get, range(len(selected))))
    state_places = like(opt_state, (None if key is None else places[key] for key in owner))
    update = partial(tx.update, **extra_args)

    def step(both: tuple[Tree, optax.OptState]) -> tuple[Tree, optax.OptState]:
        params, opt_state = both
        # Padding has a zero weight, a zero gradient and a fresh state, so it takes no step.
        small = jax.tree.map(_take_weights, params, param_places, rows.params)
        small_state = jax.tree.map(
            _take_state, opt_state, state_places, _fresh(tx, small, opt_state)
        )
        small_grads = _map(_take_gradient, grads, param_places, rows.params, small)

        updates, new_state = update(small_grads, small_state, small)
        new_state = _same_structure(opt_state, new_state)
        if catches_up:
            check_around_catch_up(
                update, small_grads, (small_state, small), (state_places, param_places)
            )
        seed = None if rounding_key is None else seed_of(rounding_key)
        stepped = add_updates(updates, small, params, seed)
        return (
            _map(_put_weights, updates, params, param_places, stepped),
            jax.tree.map(_put, opt_state, state_places, new_state),
        )

    return fuse(step, (params, opt_state))


def _take_weights(param: Any, place: Place | None, selected: Any) -> Any:
    """A table's rows, in the wider of their own dtype and the one that the loss saw."""
    if place is None:
        return param
    rows = place.take(param)
    return rows.astype(selected.dtype) if selected.dtype.itemsize > rows.dtype.itemsize else rows


def _take_state(leaf: Any, place: Place | None, fresh: Any) -> Any:
    return leaf if place is None else unless_padding(place.origins, place.take(leaf), fresh)


def _take_gradient(grad: Any, place: Place | None, selected: Any, small: Any) -> Any:
    if grad is None:
        return None
    if getattr(grad, "dtype", None) == jnp.result_type(selected) != jnp.result_type(small):
        grad = grad.astype(jnp.result_type(small))  # The loss saw a cast of the parameters.
    return grad if place is None else unless_padding(place.origins, place.spread(grad), 0)


def _put(old: Any, place: Place | None, new: Any) -> Any:
    return new if place is None else place.put(old, new)


def _put_weights(update: Any, old: Any, place: Place | None, new: Any) -> Any:
    return old if update is None else _put(old, place, new)


def _fresh(tx: optax.GradientTransformation, small: Tree, state: Any) -> Any:
    """A new state for the small tables, which must be laid out like that of the full ones."""
    fresh = tx.init(small)
    structure: Any = jax.tree.structure(fresh)
    if structure != jax.tree.structure(state):
        raise sized_by_height()
    return fresh


def _same_structure(state: Any, new_state: Any) -> Any:
    if len(leaves := jax.tree.leaves(new_state)) != len(jax.tree.leaves(state)):
        wanted = (
            "keep the structure of its state (`optax.monitor` adds to it; measure the gradient "
            "in your own step instead)"
        )
        found = f"{jax.tree.structure(state)} and then {jax.tree.structure(new_state)}"
        raise ValueError(checks.must(_OP, "tx", wanted, found))
    return like(state, leaves)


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
    return like(tree, (new.get(key, x) for key, x in enumerate(jax.tree.leaves(tree))))


def _map(function: Any, *trees: Tree) -> Tree:
    return jax.tree.map(function, *trees, is_leaf=lambda x: x is None)
