"""A checkpoint's arrays by their paths, which are the same whichever library restored it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import KeyPath

from .._core import checks
from .._core.paths import StringPath, path_strings
from .._core.types import Tree

OP = "upgrade"

Arrays = dict[StringPath, Any]
"""The leaves of a tree in their usual order, each under its `stored_path`."""


class CatchUpState(NamedTuple):
    """Receives the state of `catch_up` from an old pickle. Pass it to `ja.upgrade`."""

    inner: Any
    stamps: Any
    ages: Any
    ledgers: Any


CatchUpState.__module__ = "jaxapply"  # Pickles name it so.


class Wrapper(NamedTuple):
    """The arrays of one saved state of `catch_up`.

    Attributes:
        inner: The wrapped optimizer's state. Each row is as of the last step that touched it.
        stamps: Under the path of each table, when each of its rows was last up to date.
        clocks: The present time of each table. Format 3 calls them ages.
        history: What steps did to an unused row: format 2's decays, or format 3's ledgers.
    """

    inner: Arrays
    stamps: Arrays
    clocks: Arrays
    history: Arrays

    @property
    def is_format_2(self) -> bool:
        """Format 2 has the clocks of all tables in one array, and format 3 has a tuple of them."""
        return () in self.clocks


def stored_path(path: KeyPath) -> StringPath:
    """A path as strings, without the `value` that ends it if its leaf is in a variable of NNX."""
    strings = path_strings(path)
    while strings[-1:] == ("value",):  # The variable's own name may be `value` too.
        strings = strings[:-1]
    return strings


def arrays_of(tree: Tree) -> Arrays:
    """The leaves of `tree` by their paths."""
    return {stored_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def read(saved: Any) -> tuple[Arrays, dict[StringPath, Wrapper]]:
    """Splits an optimizer's state into the arrays outside any `catch_up`, and the wrappers."""
    outside, wrappers = {}, {}
    for path, node in jax.tree.leaves_with_path(saved, _is_wrapper):
        if not _is_wrapper(node):
            outside[stored_path(path)] = node
            continue
        fields = _fields(node)
        wrappers[path_strings(path)] = Wrapper(
            inner=arrays_of(fields.get("inner")),  # NNX leaves out a state that has no arrays.
            stamps=arrays_of(fields["stamps"]),
            clocks=arrays_of(fields.get("ages", fields.get("clocks"))),
            history=arrays_of(fields.get("ledgers", fields.get("decays"))),
        )
    return outside, wrappers


def _fields(node: Any) -> Mapping[str, Any]:
    """The entries of a named tuple, or of the dict that Orbax restores in its place."""
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        return node._asdict()
    return node if isinstance(node, Mapping) else {}


def _is_wrapper(node: Any) -> bool:
    names = set(_fields(node))
    return names >= {"stamps", "ages", "ledgers"} or names >= {"stamps", "clocks"}


def tables_of(wrapper: Wrapper, params: Arrays) -> list[StringPath]:
    """The paths of the parameters that have stamps, in the order of the wrapper's clocks.

    That is their order in `params`, since a state that has lost its types is sorted by name.
    """
    for path, stamps in wrapper.stamps.items():
        if path not in params:
            raise mismatch(f"the state of a table `{dotted(path)}` that `params` lacks")
        if np.shape(stamps)[:1] != np.shape(params[path])[:1]:
            raise other_shape(path)
    return [path for path in params if path in wrapper.stamps]


def dotted(path: StringPath) -> str:
    """A path for a message."""
    return ".".join(path)


def mismatch(found: str) -> ValueError:
    """The error for a saved state that does not belong to the other arguments of `upgrade`."""
    wanted = "be the state of `tx` for `params` (build both as the saved run did, less `catch_up`)"
    return ValueError(checks.must(OP, "saved", wanted, found))


def other_shape(table: StringPath) -> ValueError:
    """The error for stamps or slots that do not fit the table at this path."""
    return mismatch(f"the state of another shape than `{dotted(('params', *table))}`")
