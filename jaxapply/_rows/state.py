"""Finds the parts of an optimizer's state that have one row for each row of a table."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from .._core import checks
from .._core.types import Tree

_ACCUMULATES = (
    "accumulates gradients over steps, and earlier batches' rows would be lost (select once for "
    'all the micro-batches, as under "Accumulating gradients" in the manual\'s recipes)'
)
_MIXES = "mixes the rows of a table, so it needs all of them"
_UNFIT = {
    optax.MultiStepsState: _ACCUMULATES,
    optax.ApplyEvery: _ACCUMULATES,
    optax.FactoredState: _MIXES,
    optax.contrib.MuonState: _MIXES,
}
_ROW_BY_ROW = (
    "come from `tx.init(params)` and have its values row by row "
    "(factored or matrix state mixes rows; use `optax.partition` to keep it off tables)"
)


def _resized(x: Any, height: int) -> jax.ShapeDtypeStruct:
    """A stand-in for `x` with another height."""
    return jax.ShapeDtypeStruct((height, *np.shape(x)[1:]), jnp.result_type(x))


def sized_by_height() -> ValueError:
    """The error for an optimizer that is not the same on a small table as on the full one."""
    wanted = (
        "treat a table alike at any height, since it sees only the batch's rows (label or mask "
        "by name, or pass the tree `labels(params)` in place of the function `labels`)"
    )
    return ValueError(checks.must("update_rows", "tx", wanted, "one that chooses by size"))


def owners(
    init: Callable[[Mapping[int, Any]], Any], tables: Mapping[int, Array], state: Any
) -> list[int | None]:
    """For each leaf of `state`, the key of the table whose rows it follows, or None.

    `init` makes a state from tables. It is traced on tables whose heights no other axis has, to see
    which leaves grow with which table. A state that cannot be cut into rows is refused.
    """
    tallest = max((n for x in jax.tree.leaves((tables, state)) for n in np.shape(x)), default=0)
    keys = {tallest + 1 + key: key for key in tables}
    probes = {key: _resized(tables[key], height) for height, key in keys.items()}
    probed = jax.eval_shape(init, probes)
    structure: Any = jax.tree.structure(state)
    if jax.tree.structure(probed) != structure:
        if (expected := jax.tree.structure(jax.eval_shape(init, tables))) == structure:
            raise sized_by_height()
        wanted = f"have the structure of `tx.init(params)`, {expected}"
        raise ValueError(checks.must("update_rows", "opt_state", wanted, structure))
    _refuse_unfit(probed, keys)

    leaves, shapes = jax.tree.leaves_with_path(state), [x.shape for x in jax.tree.leaves(probed)]
    result = [keys.get(shape[0]) if shape else None for shape in shapes]
    for (path, leaf), shape, key in zip(leaves, shapes, result, strict=True):
        if key is not None and np.shape(leaf)[1:] == shape[1:]:
            if np.shape(leaf)[:1] != (height := len(tables[key]),):
                wanted = (
                    f"come from `tx.init(params)` and have the table's {height} rows (if the table "
                    'grew, grow its state too, as under "Growing a table" in the manual\'s recipes)'
                )
                raise _refusal(path, wanted, leaf)
        elif np.shape(leaf) != shape:
            raise _refusal(path, _ROW_BY_ROW, leaf)

    # State for each row is half of a factorisation if there is state for each column too.
    cut = {k for k, x in zip(result, shapes, strict=True) if k is not None and x != probes[k].shape}
    if cut:
        wider = {
            key: x.update(shape=(len(x), *(n + 1 for n in x.shape[1:]))) if key in cut else x
            for key, x in probes.items()
        }
        widened = jax.tree.leaves(jax.eval_shape(init, wider))
        for (path, leaf), key, x in zip(leaves, result, widened, strict=False):
            if key is None and x.shape != np.shape(leaf) and len(widened) == len(leaves):
                raise _refusal(path, _ROW_BY_ROW, leaf)
    return result


def _refusal(path: Any, wanted: str, leaf: Any) -> ValueError:
    name = "opt_state" + keystr(path)
    return ValueError(checks.must("update_rows", name, wanted, f"shape {np.shape(leaf)}"))


def _refuse_unfit(probed: Any, heights: Mapping[int, int]) -> None:
    for path, node in jax.tree.leaves_with_path(probed, lambda node: type(node) in _UNFIT):
        on_table = any(n in heights for leaf in jax.tree.leaves(node) for n in leaf.shape)
        if on_table and type(node) in _UNFIT:
            reason = f"{type(node).__name__}, whose optimizer {_UNFIT[type(node)]}"
            raise ValueError(
                checks.must("update_rows", "opt_state" + keystr(path), "work row by row", reason)
            )


def like(tree: Tree, leaves: Iterable[Any]) -> Tree:
    """A tree with the structure of `tree`, and these leaves."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
