"""Cuts tables down to the distinct rows of a batch."""

import textwrap
import weakref
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey, keystr

from .._core import checks
from .._core.indexing import narrow, replicate, shard_like
from .._core.paths import path_strings
from .._core.repeats import distinct
from .._core.rows import take_or_zero
from .._core.types import DType, Tree
from .._jaxpr import current_trace

_OP = "select_rows"
_SELECTED: dict[int, tuple[Any, Any]] = {}
"""A weak reference to each small table that is being traced, with its table's `id` and trace."""


@jax.tree_util.register_static
class _Heights(tuple[int, ...]):
    """Stays Python integers when `Rows` crosses a `jit`."""


class Rows(NamedTuple):
    """A batch's view of the parameters, from `select_rows`.

    Attributes:
        params: The parameters, with each named table cut down to the batch's distinct rows. They
            come in no set order, among rows of zeros that pad the table to a static height.
        ids: The ids as given, renumbered to index those small tables. Padding is -1, which reads
            the last row, and that is always zeros.
        out_of_range: How many traced ids lay past the end of their table and became padding.
        origins: Has the structure of `params`. For each table it gives the original number of each
            selected row, or -1 for padding. Other leaves are None.
        heights: The height of each full table, in the order of the leaves.
    """

    params: Tree
    ids: Tree
    out_of_range: Array
    origins: Tree
    heights: tuple[int, ...]


def select_rows(params: Tree, ids: Tree, *, dtype: DType = None) -> Rows:
    """Shrinks the tables in `params` to the rows that `ids` use, for `update_rows`.

    Args:
        params: Any pytree of parameters.
        ids: Has the structure of `params`, with ids for each table and None for other parameters.
            Nested dicts that name only the tables, by key or attribute, work too. A table's ids are
            an integer array of any shape, or a tuple or dict of arrays if several features share
            it. A negative id is padding. An id past the end is refused when concrete, and is
            counted as `out_of_range` when traced.
        dtype: The dtype of the small tables, and so of their gradients; by default, the tables'.
            Pass float32 for half-precision tables, so that repeated ids are summed accurately.

    Examples:
        >>> rows = ja.select_rows({"table": jnp.arange(1000.0)}, {"table": [700, 20, 700, -1]})
        >>> print(rows.params["table"].shape, rows.params["table"][rows.ids["table"]])
        (5,) [700.  20. 700.   0.]
    """
    if dtype is not None:
        dtype = jax.dtypes.canonicalize_dtype(checks.data_type(_OP, "dtype", dtype))
    with_paths, structure = jax.tree.flatten_with_path(params)
    leaves = [leaf for _, leaf in with_paths]
    features, ids_structure = jax.tree.flatten_with_path(ids, _is_one_feature)
    users: dict[int, list[int]] = {}
    for feature, (path, _) in enumerate(features):
        users.setdefault(_find_table([path for path, _ in with_paths], path), []).append(feature)

    origins: list[Any] = [None] * len(leaves)
    renumbered: dict[int, Array] = {}
    out_of_range = jnp.zeros((), jnp.int32)
    for leaf, group in users.items():
        name = "params" + keystr(with_paths[leaf][0])
        table = checks.table(_OP, name, leaves[leaf])
        _check_static(name, table)
        if not len(table):
            raise ValueError(checks.must(_OP, name, "have a row", f"shape {table.shape}"))
        if dtype is not None and not checks.kind(table.dtype) == checks.kind(dtype) != "i":
            wanted = f"be floating or complex like `{name}`, which is {table.dtype}"
            raise TypeError(checks.must(_OP, "dtype", wanted, dtype))
        batches = [_checked_ids(*features[feature], len(table)) for feature in group]
        rows, origins[leaf], new_ids, too_large = _select(table, batches, dtype or table.dtype)
        if isinstance(rows, jax.core.Tracer):
            reference = weakref.ref(rows, partial(_SELECTED.pop, id(rows)))
            _SELECTED[id(rows)] = reference, (id(leaves[leaf]), current_trace())
        leaves[leaf] = rows
        renumbered |= dict(zip(group, new_ids, strict=True))
        out_of_range += too_large
    return Rows(
        jax.tree.unflatten(structure, leaves),
        jax.tree.unflatten(ids_structure, [renumbered[i] for i in range(len(features))]),
        out_of_range,
        jax.tree.unflatten(structure, origins),
        _Heights(len(with_paths[leaf][1]) for leaf in sorted(users)),
    )


def selected_from(table: Array, rows: Array) -> list[Array]:
    """`rows`, and all else that this trace has selected from `table` and so must read first."""
    here = id(table), current_trace()
    others = (reference() for reference, place in [*_SELECTED.values()] if place == here)
    return [rows, *(x for x in others if x is not None and x is not rows)]


def _is_one_feature(ids: Any) -> bool:
    """A nested list is an array, but a tuple of lists is several."""
    several = isinstance(ids, tuple) and any(isinstance(item, list) for item in ids)
    return checks.is_literal(ids) and not several


def _find_table(paths: list[Any], ids_path: Any) -> int:
    """The position of the parameter that a path of the ids tree names."""
    # The path may go on past the table, to one of the features that share it.
    for length in range(len(ids_path), -1, -1):
        wanted = path_strings(ids_path[:length])
        found = [i for i, path in enumerate(paths) if path_strings(path[: len(wanted)]) == wanted]
        # The path may stop at a box that holds just the table, such as a Flax variable.
        if len(found) == 1 and all(
            isinstance(key, GetAttrKey) for key in paths[found[0]][len(wanted) :]
        ):
            return found[0]
    known = textwrap.shorten(", ".join(keystr(path) or "the root" for path in paths), 400)
    name = "ids" + keystr(ids_path)
    raise ValueError(checks.must(_OP, name, f"name a parameter ({known})", "no match"))


def _checked_ids(path: Any, value: Any, height: int) -> Any:
    name = "ids" + keystr(path)
    value = checks.integers(_OP, name, value)
    _check_static(name, value)
    return checks.indices(_OP, name, value, height, padding=True)


def _check_static(name: str, value: Array) -> None:
    if any(map(jax.export.is_symbolic_dim, value.shape)):
        wanted = "have a fixed shape (export one batch size, and pad shorter batches with -1)"
        raise ValueError(checks.must(_OP, name, wanted, f"symbolic shape {value.shape}"))


@partial(jax.jit, static_argnums=2)
def _select(
    table: Array, batches: list[Array], dtype: np.dtype
) -> tuple[Array, Array, list[Array], Array]:
    flat = [replicate(batch, table).ravel() for batch in batches]
    # As an operand, the height lets tables of all heights share the compiled code.
    ids, too_large = _narrowed(flat, len(table))
    # The small table is never as tall as the real one, so a full-size gradient is always noticed.
    room = len(ids) + 1 if len(ids) + 1 < len(table) else len(table) + 1
    origins, places = (replicate(x, table) for x in distinct(replicate(ids, table), room))
    pieces = jnp.split(places, np.cumsum([len(batch) for batch in flat])[:-1])
    renumbered = [
        shard_like(piece.reshape(batch.shape), batch)
        for piece, batch in zip(pieces, batches, strict=True)
    ]

    rows = take_or_zero(table, origins).astype(dtype)
    explicit = jax.typeof(table).sharding.mesh.explicit_axes
    if explicit and not any(any(jax.typeof(batch).sharding.spec) for batch in batches):
        rows = replicate(rows, table)  # A device that has the whole batch needs whole rows.
    return rows, origins, renumbered, too_large


@jax.jit
def _narrowed(batches: list[Array], height: int) -> tuple[Array, Array]:
    ids = [narrow(batch, height) for batch in batches]
    too_large = sum(
        ((x >= 0) & (y < 0)).sum(dtype=jnp.int32) for x, y in zip(batches, ids, strict=True)
    )
    return jnp.concatenate(ids), jnp.asarray(too_large)
