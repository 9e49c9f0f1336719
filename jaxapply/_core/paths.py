"""Paths in a tree, spelt so that they stay the same when its containers lose their types."""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import KeyPath, keystr

from .types import Tree

StringPath = tuple[str, ...]
"""The way to a leaf, with a string for each attribute, key or index."""


def path_strings(path: KeyPath) -> StringPath:
    """Spells a path of JAX's as strings, in which `.bias` and `['bias']` are both `"bias"`."""
    return tuple(keystr((key,), simple=True) for key in path)


def leaves_by_path(
    tree: Tree, is_leaf: Callable[[Any], bool] | None = None
) -> dict[StringPath, Any]:
    """The leaves of `tree` in their usual order, each under the strings of its path."""
    return {path_strings(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def ends_with(path: StringPath, ending: StringPath) -> bool:
    """Whether `path` ends with `ending`, as the path of a slot does with that of its parameter."""
    return path[len(path) - len(ending) :] == ending
