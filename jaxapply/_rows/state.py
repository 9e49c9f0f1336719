"""Finds the parts of an optimizer's state that have one row for each row of a table."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from .._core import checks

_ACCUMULATES = "accumulates gradients over steps, and earlier batches' rows would be lost"
_MIXES = "mixes the rows of a table, so it needs all of them"
_UNFIT = {
    optax.MultiStepsState: _ACCUMULATES,
    optax.ApplyEvery: _ACCUMULATES,
    optax.FactoredState: _MIXES,
    optax.contrib.MuonState: _MIXES,
}


def owners(
    init: Callable[[Mapping[int, Any]], Any], tables: Mapping[int, Array], state: Any
) -> list[int | None]:
    """For each leaf of `state`, the key of the table whose rows it follows, or None.

    `init` makes a state from tables. It is traced on tables of telltale heights, to see which
    leaves grow with which table. A state that cannot be cut into rows is refused.
    """
    leaves = jax.tree.leaves_with_path(state)
    tallest = max((n for x in jax.tree.leaves((tables, state)) for n in np.shape(x)), default=0)
    keys = {tallest + 1 + key: key for key in tables}
    probes = {
        key: jax.ShapeDtypeStruct((height, *tables[key].shape[1:]), jnp.result_type(tables[key]))
        for height, key in keys.items()
    }
    probed = jax.eval_shape(init, probes)
    expected: Any = jax.tree.structure(probed)
    if expected != jax.tree.structure(state):
        wanted = f"have the structure of `tx.init(params)`, {expected}"
        raise ValueError(checks.must("update_rows", "opt_state", wanted, jax.tree.structure(state)))
    _refuse_unfit(probed, keys)

    result: list[int | None] = []
    for (path, leaf), probe in zip(leaves, jax.tree.leaves(probed), strict=True):
        key = next((key for key in tables if probe.shape == probes[key].shape), None)
        if np.shape(leaf) != (probe.shape if key is None else tables[key].shape):
            wanted = (
                "come from `tx.init(params)` and have one value for each element of a table "
                "(factored or matrix state mixes rows; use `optax.partition` to keep it off tables)"
            )
            raise ValueError(
                checks.must(
                    "update_rows", "opt_state" + keystr(path), wanted, f"shape {np.shape(leaf)}"
                )
            )
        result.append(key)
    return result


def _refuse_unfit(probed: Any, heights: Mapping[int, int]) -> None:
    for path, node in jax.tree.leaves_with_path(probed, lambda node: type(node) in _UNFIT):
        on_table = any(n in heights for leaf in jax.tree.leaves(node) for n in leaf.shape)
        if on_table and type(node) in _UNFIT:
            reason = f"{type(node).__name__}, whose optimizer {_UNFIT[type(node)]}"
            raise ValueError(
                checks.must("update_rows", "opt_state" + keystr(path), "work row by row", reason)
            )
