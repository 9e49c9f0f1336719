"""Shows `_sparse` the dense step of an optimizer, whose gradients have a few rows each."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from .._core import checks
from .._core.dataflow import arrays_of
from .._core.indexing import apart, by_columns, written
from .._core.types import Tree
from .._jaxpr import without_hijax
from .._sparse import report
from .._sparse.analysis import analysed
from .._sparse.diagnosis import diagnosed
from .._sparse.inlining import inlined
from .._sparse.obstacles import Cause
from .._sparse.planning import Goal, RowPlan, planned
from .._sparse.tracing import traced

OP = "update_rows"

# Only the optimizer is traced, so a remedy that changes the loss or the decorator would not fit.
_OTHER_OPTIMIZER = "Give the table another optimizer with `optax.partition`"
_REMEDIES = {
    Cause.WEIGHT_STATISTIC: Cause.WEIGHT_STATISTIC.remedy,
    Cause.UPDATE_STATISTIC: Cause.UPDATE_STATISTIC.remedy,
    Cause.LOGGED: "Take that out of `tx`, or keep it off the table with `optax.partition`",
}


def spread(table: Array, ids: Array, rows: Array) -> Array:
    """The gradient of `table` that has `rows` at distinct `ids`, among which -1 is padding."""
    zeros = jnp.zeros_like(table, rows.dtype)
    index = (apart(ids, ids >= 0),)
    return written(zeros, index, by_columns(rows, table), "add", unique_indices=True)


def traced_step(
    step: Callable[..., Any], old: tuple[Tree, Any], heights: Collection[int]
) -> tuple[Any, list[Any]]:
    """The jaxpr and the operands of a `step` from the `old` parameters and state to the new.

    The arrays of `old` are its first operands, and the result at each position replaces that array.
    Any arrays that the step returns after those two trees become further results.
    """
    arrays, skeleton = arrays_of(old)

    def flat(*arrays: Array) -> list[Array]:
        params, state, *more = step(*skeleton.fill(arrays))
        results, _ = arrays_of((params, state))
        if len(results) != len(arrays):
            wanted = "keep the structure of its state (move an `optax.monitor` into your own step)"
            found = f"{jax.tree.structure(old[1])} and then {jax.tree.structure(state)}"
            raise ValueError(checks.must(OP, "tx", wanted, found))
        owners = {id(x): i for i, x in enumerate(arrays)}
        for i, x in enumerate(arrays):
            if x.ndim and len(x) in heights:
                results[i] = results[i].astype(x.dtype)
            if owners.setdefault(id(results[i]), i) != i:  # One value cannot replace two arrays.
                results[i] = jnp.copy(results[i])
        return results + more

    return traced(flat, arrays)


def planned_by_hand(jaxpr: Any, tables: Sequence[int], params: Tree) -> RowPlan:
    """The plan that runs the tables at these positions on rows, or a refusal that names one.

    Their gradients are the last results of the jaxpr, and the plan has only the others.
    """
    graph = inlined(without_hijax(jaxpr), {jaxpr.in_avals[i].shape[0] for i in tables})
    top, count = graph.top, len(graph.top.outputs) - len(tables)
    ties = [(top.inputs[i], x) for i, x in zip(tables, top.outputs[count:], strict=True)]
    graph = replace(graph, top=replace(top, outputs=top.outputs[:count]))
    analysis = analysed(graph, ties, keeps_idle_rows=False)
    plan = planned(analysis, Goal(by_hand=tuple(tables)))
    for i in tables:
        if obstacle := plan.obstacles.get(analysis.family[top.inputs[i]]):
            name = "params" + keystr(arrays_of(params)[1].paths()[i])
            cause, site = diagnosed(analysis, obstacle)
            reason = f"{report.why(cause, site)}. {_REMEDIES.get(cause, _OTHER_OPTIMIZER)}."
            raise ValueError(f"{OP}: `tx` cannot run on the rows of `{name}`, because {reason}")
    return plan
