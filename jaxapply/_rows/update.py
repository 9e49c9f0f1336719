"""A dense step of an optimizer, of which only the selected rows are computed and kept."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from .._core import checks
from .._core.rounding import check_key
from .._core.types import Tree
from .._jaxpr import Var, shape
from .._sparse.derivative import as_written, with_derivative
from .._sparse.graph import Graph
from .._sparse.plan import Plan
from .._sparse.run import run
from .._sparse.state import is_state, states_in, words
from .._step import stepped
from .catching_up import lagging
from .select import CaughtUpHeights, Rows, selected_from
from .tracing import graph_of, is_array, refusal, spread

_OP = "update_rows"
_SEVERAL_STEPS = optax.MultiStepsState, optax.ApplyEvery, optax.contrib.SAMState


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
        tx: Any Optax transform. One that needs all the rows of a table is refused.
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
    origins, named = _origins(params, rows), jax.tree.leaves_with_path(params)
    behind = {position for position, *_ in lagging(_OP, params, opt_state)}
    if behind & origins.keys() and not isinstance(rows.heights, CaughtUpHeights):
        wanted = "come from `select_rows(params, ids, opt_state)` when `tx` uses `catch_up`"
        raise ValueError(checks.must(_OP, "rows", wanted, "stale rows, selected without the state"))
    small = _without_ledger(opt_state)
    tables = {i: x for i, x in origins.items() if words(named[i][0]) not in small}
    heights = {len(named[i][1]) for i in tables.keys() | behind}
    _refuse_several_steps(opt_state, {words(named[i][0]): len(named[i][1]) for i in origins})
    grads = _spread(grads, params, {i: x for i, x in origins.items() if i not in tables})

    def step(params: Tree, opt_state: Any) -> Any:
        full = _spread(grads, params, tables)
        try:
            return stepped(tx, full, opt_state, params, rounding_key, extra_args)
        except (TypeError, ValueError):
            _check_heights(opt_state, jax.eval_shape(tx.init, params))
            raise

    jaxpr, arguments, graph = graph_of(_OP, step, (params, opt_state), heights)
    leaves, structure = jax.tree.flatten((params, opt_state))
    places = [i for i, x in enumerate(leaves) if is_array(x)]
    inputs = dict(zip(places, graph.top.inputs, strict=False))
    plan = _planned(graph, {inputs[i]: named[i][0] for i in tables})
    selected = jax.tree.leaves(rows.params)
    readers = [(inputs[i], x) for i in tables for x in selected_from(leaves[i], selected[i])]
    lazy = {plan.head[inputs[i]]: x for i, x in tables.items() if i not in behind}
    count, sources = len(arguments), [var for var, _ in readers]

    def on_rows(*arrays: Array) -> list[Array]:
        return run(plan, arrays[:count], zip(sources, arrays[count:], strict=False))

    def dense(*arrays: Array) -> list[Array]:
        new, ids = as_written(graph, jaxpr, *arrays[:count]), arrays[count + len(sources) :]
        for head, own in zip(heads, ids, strict=True):
            for i in (i for i, x in enumerate(graph.top.outputs) if plan.head.get(x) is head):
                used = spread(new[i], own, jnp.ones((len(own), *new[i].shape[1:])))
                new[i] = jnp.where(used != 0, new[i], arrays[i])
        return new

    heads, extras = [*lazy], [*(x for _, x in readers), *lazy.values()]
    results = dict(zip(places, with_derivative(on_rows, dense, *arguments, *extras), strict=True))
    return jax.tree.unflatten(structure, [results.get(i, x) for i, x in enumerate(leaves)])


def _planned(graph: Graph, paths: dict[Var, Any]) -> Plan:
    """The plan that keeps the selected rows of these tables, or a refusal that names one."""
    pairs = zip(graph.top.outputs, graph.top.inputs, strict=False)
    plan = Plan(graph, {new: old for new, old in pairs if shape(new) == shape(old)})
    heads = {plan.head[table]: path for table, path in paths.items()}
    for head, family in plan.families.items():
        if head in heads and (obstacle := plan.obstacle(head)):
            raise refusal(_OP, "work row by row", heads[head], graph, obstacle)
        if head not in heads and head not in {plan.head[x.arrays[0]] for x in plan.lags[None]}:
            plan.on_rows -= family.members.keys()
    return plan


def _spread(grads: Tree, params: Tree, origins: dict[int, Array]) -> Tree:
    """The gradients, with those of the tables at these positions as tall as the tables."""
    places = {words(path): (i, x) for i, (path, x) in enumerate(jax.tree.leaves_with_path(params))}

    def full(path: Any, grad: Any) -> Any:
        position, param = places[words(path)]
        narrower = hasattr(grad, "dtype") and grad.dtype.itemsize < jnp.result_type(param).itemsize
        grad = grad.astype(jnp.result_type(param)) if narrower else grad  # The loss saw a cast.
        return spread(param, origins[position], jnp.asarray(grad)) if position in origins else grad

    return jax.tree.map_with_path(full, grads)


def _without_ledger(opt_state: Any) -> set[tuple[str, ...]]:
    """The paths of the parameters that a `catch_up` covers, but that are too small to lag."""
    states = filter(is_state, states_in(_OP, opt_state)[0])
    pairs = (x for state in states for x in jax.tree.leaves_with_path(state.stamps, _is_none))
    return {words(path) for path, stamps in pairs if stamps is None}


def _is_none(x: Any) -> bool:
    return x is None


def _refuse_several_steps(opt_state: Any, heights: dict[tuple[str, ...], int]) -> None:
    for path, node in jax.tree.leaves_with_path(opt_state, _spans_steps):
        slots = [(words(x), np.shape(y)[:1]) for x, y in jax.tree.leaves_with_path(node)]
        covered = (
            (x[len(x) - len(end) :], n) == (end, (heights[end],))
            for x, n in slots
            for end in heights
        )
        if _spans_steps(node) and any(covered):
            wanted = (
                "finish each step in one call, since the next batch has other rows (select once "
                "for all the micro-batches, or accumulate their gradients under `sparse`)"
            )
            raise ValueError(
                checks.must(_OP, "opt_state" + keystr(path), wanted, type(node).__name__)
            )


def _spans_steps(node: Any) -> bool:
    return isinstance(node, _SEVERAL_STEPS) or type(node).__name__ == "AccumulationState"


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


def _check_heights(opt_state: Any, fresh: Any) -> None:
    expected = dict(jax.tree.leaves_with_path(fresh))
    for path, x in jax.tree.leaves_with_path(opt_state):
        if (shapes := (np.shape(expected.get(path, x)), np.shape(x)))[0] != shapes[1]:
            wanted = (
                f"come from `tx.init(params)` and have shape {shapes[0]} (if the table grew, grow "
                'its state too, as under "Growing a table" in the manual\'s recipes)'
            )
            raise ValueError(checks.must(_OP, "opt_state" + keystr(path), wanted, shapes[1]))


def _check_gradients(grads: Tree, small: Tree) -> None:
    for path, grad, part in checks.aligned(_OP, "grads", grads, {"rows.params": small})[1]:
        if grad is not None and np.shape(grad) != (shape := np.shape(part["rows.params"])):
            wanted = f"be the gradient with respect to `rows.params`, of shape {shape}"
            raise ValueError(checks.must(_OP, "grads" + path, wanted, f"shape {np.shape(grad)}"))
