"""A dense step of an optimizer, of which only the selected rows are computed and kept."""

from collections.abc import Collection
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from .._core import checks
from .._core.dataflow import arrays_of
from .._core.paths import StringPath, leaves_by_path, path_strings
from .._core.rounding import check_key
from .._core.skipping import skipping_none
from .._core.types import Tree, is_none
from .._jaxpr import evaluate
from .._sparse.evaluation import run
from .._sparse.tracing import with_derivative
from .._step import stepped
from .cycles import refusal, spread_over_calls
from .select import Rows, selected_from
from .tracing import OP, planned_by_hand, spread, traced_step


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

    The selected rows, and the parameters that are not tables, get the values of a dense step. Other
    rows and their slots do not change. Call it in a `jit` that donates `params` and `opt_state`.
    Its cost then depends on the batch and not on the tables.

    Args:
        tx: Any Optax transform. One that needs all the rows of a table is refused, as is one that
            spreads a table's step over several calls.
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
    _check_rows(rows, params, grads)
    check_key(OP, rounding_key)
    origins, (leaves, skeleton) = leaves_by_path(rows.origins), arrays_of(params)
    paths = [path_strings(x) for x in skeleton.paths()]
    if origins:
        _check_extra_args(extra_args)
    moving = origins.keys() & leaves_by_path(grads).keys()
    tables = [i for i, path in enumerate(paths) if path in moving]

    def step(params: Tree, opt_state: Any) -> Any:
        full = jax.tree.map(_full_gradient, grads, params, rows.origins, is_leaf=is_none)
        try:
            new = stepped(tx, full, opt_state, params, rounding_key, extra_args)
        except (TypeError, ValueError):
            _check_shapes(opt_state, jax.eval_shape(tx.init, params))
            raise
        _check_one_call(partial(tx.update, **extra_args), full, opt_state, params, moving)
        return *new, *(x for path, x in leaves_by_path(full).items() if path in moving)

    old = params, opt_state
    jaxpr, arguments = traced_step(step, old, {len(leaves[i]) for i in tables})
    plan, (small, _) = planned_by_hand(jaxpr, tables, params), arrays_of(rows.params)
    top, family = plan.analysis.graph.top, plan.analysis.family
    readers = [(i, x) for i in tables for x in selected_from(leaves[i], small[i])]

    def on_rows(arguments: Any, selections: Any, _: Any) -> list[Array]:
        positions = [i for i, _ in readers]
        return run(plan, arguments, readers=zip(positions, selections, strict=True)).results

    def dense(arguments: Any, _: Any, selected: dict[int, Array]) -> list[Array]:
        new = evaluate(jaxpr, *arguments)[: len(top.outputs)]
        for (table, ids), (i, var) in product(selected.items(), enumerate(top.outputs)):
            if family.get(var) is family[top.inputs[table]]:
                used = spread(new[i], ids, jnp.ones((len(ids), *new[i].shape[1:])))
                new[i] = jnp.where(used != 0, new[i], arguments[i])
        return new

    selected = {i: origins[paths[i]] for i in tables}
    new = with_derivative(on_rows, dense, arguments, [x for _, x in readers], selected)
    return arrays_of(old)[1].fill(new)


def _full_gradient(grad: Any, param: Any, origins: Array | None) -> Any:
    if hasattr(grad, "dtype") and grad.dtype.itemsize < jnp.result_type(param).itemsize:
        grad = grad.astype(jnp.result_type(param))  # The loss saw the rows in half precision.
    return grad if grad is None or origins is None else spread(param, origins, jnp.asarray(grad))


def _check_rows(rows: Rows, params: Tree, grads: Tree) -> None:
    if not isinstance(rows, Rows):
        raise TypeError(checks.must(OP, "rows", "come from `select_rows`", type(rows).__name__))
    for path, grad, part in checks.aligned(OP, "grads", grads, {"rows.params": rows.params})[1]:
        if grad is not None and np.shape(grad) != (shape := np.shape(part["rows.params"])):
            wanted = f"be the gradient with respect to `rows.params`, of shape {shape}"
            raise ValueError(checks.must(OP, "grads" + path, wanted, f"shape {np.shape(grad)}"))
    _, parts = checks.aligned(OP, "params", params, {"rows.origins": rows.origins})
    tables = [(path, x) for path, x, part in parts if jax.tree.leaves(part)]
    for (path, table), height in zip(tables, rows.heights, strict=True):
        if len(table) != height:
            wanted = f"be the full table that `rows` was selected from, with {height} rows"
            raise ValueError(checks.must(OP, "params" + path, wanted, f"{len(table)} rows"))


def _check_extra_args(extra_args: Any) -> None:
    for name in extra_args.keys() & {"value_fn", "obj_fn", "grad_fn"}:
        wanted = "be left out, since the loss of `rows` does not fit the full tables (use `sparse`)"
        raise ValueError(checks.must(OP, name, wanted, "a function"))


def _check_one_call(
    update: Any, grads: Tree, opt_state: Any, params: Tree, tables: Collection[StringPath]
) -> None:
    """Refuses an optimizer that would finish a table's step in a call that has other rows."""
    for path in spread_over_calls(partial(skipping_none, update, params=params), grads, opt_state):
        if path_strings(path) in tables:
            raise refusal(OP, path, "select once for all the micro-batches, and")


def _check_shapes(opt_state: Any, fresh: Any) -> None:
    expected = dict(jax.tree.leaves_with_path(fresh))
    for path, x in jax.tree.leaves_with_path(opt_state):
        if np.shape(x) != (shape := np.shape(expected.get(path, x))):
            wanted = (
                f"come from `tx.init(params)` and have shape {shape} (if the table grew, grow its "
                'state too, as under "Growing a table" in the manual)'
            )
            raise ValueError(checks.must(OP, "opt_state" + keystr(path), wanted, np.shape(x)))
