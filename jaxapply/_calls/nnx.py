"""Carries Flax NNX's objects through a traced call, by the protocol of NNX's own transforms.

The objects may share variables, and the function may change them in place. So they are *packed*
into trees of arrays on the way in, and what the function has made of them is written back on the
way out. Nothing here imports NNX: a program that has such objects has done so.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey

from .._trees import split

_TAG = "jaxapply"
"""The name under which NNX remembers which inner object stands for which of the caller's."""


def _library() -> Any:
    return sys.modules.get("flax.nnx")


def is_object(x: Any) -> bool:
    nnx = _library()
    return nnx is not None and isinstance(x, (nnx.Pytree, nnx.Variable))


def _is_packed(x: Any) -> bool:
    nnx = _library()
    return nnx is not None and isinstance(x, nnx.NodeStates)


class Transit:
    """The NNX objects of one call. Without any, each method returns what it is given.

    Attributes:
        arguments: The call's arguments, with each object packed.
    """

    def __init__(self, arguments: Any, tag: str | None, is_opaque: Callable[[Any], bool]) -> None:
        self._tag, self._is_opaque = tag, is_opaque
        self._rewritten: set[int] = set()
        self.arguments = self._packed(arguments) if tag else arguments

    def call(self, function: Callable[[Any], Any], arguments: Any) -> tuple[Any, Any]:
        """Calls `function` on the unpacked `arguments`, inside the trace.

        Returns the objects that it has changed and its result, both packed.
        """
        arguments = self._unpacked(arguments, is_inner=True)
        objects, _ = self._take(arguments, is_object)
        before = [_contents(x) for x in objects]
        result = function(arguments)
        changed = [(x, old) for x, old in zip(objects, before, strict=True) if _differs(x, old)]
        self._rewritten = {id(leaf) for _, (leaves, _) in changed for leaf in leaves}
        return self._packed(([x for x, _ in changed], result))

    def has_rewritten(self, array: Any) -> bool:
        """Whether this traced argument of `call` lay in an object that it has changed."""
        return id(array) in self._rewritten

    def finish(self, outcome: tuple[Any, Any]) -> Any:
        """From what `call` returned, updates the caller's objects and returns the result."""
        return self._unpacked(outcome, is_inner=False)[1]

    def _packed(self, tree: Any) -> Any:
        objects, rest = self._take(tree, is_object)
        if not objects and not self._tag:
            return tree
        return rest.fill(_library().to_tree(objects, ctxtag=self._tag))

    def _unpacked(self, tree: Any, is_inner: bool) -> Any:
        if _library() is None:
            return tree
        packed, rest = self._take(tree, _is_packed)
        if not packed and not self._tag:
            return tree
        return rest.fill(_library().from_tree(packed, ctxtag=self._tag, is_inner=is_inner))

    def _take(self, tree: Any, is_wanted: Callable[[Any], bool]) -> Any:
        return split(tree, is_wanted, lambda x: is_wanted(x) or self._is_opaque(x))


@contextmanager
def in_transit(
    arguments: Any, is_opaque: Callable[[Any], bool] = lambda _: False
) -> Iterator[Transit]:
    """The block around a call. A node of the arguments that `is_opaque` is never flattened."""

    def ends(x: Any) -> bool:
        return is_object(x) or is_opaque(x)

    if _library() is None or not any(map(is_object, jax.tree.leaves(arguments, ends))):
        yield Transit(arguments, None, is_opaque)
        return
    with _library().update_context(_TAG):
        yield Transit(arguments, _TAG, is_opaque)


def _contents(x: Any) -> tuple[list[Any], Any]:
    """The leaves of an object, and a structure that includes its static attributes."""
    return jax.tree.flatten(_library().split(x))


def _differs(x: Any, old: tuple[list[Any], Any]) -> bool:
    (leaves, structure), (old_leaves, old_structure) = _contents(x), old
    pairs = zip(leaves, old_leaves, strict=False)
    return structure != old_structure or any(new is not old for new, old in pairs)


def without_packing(path: tuple[Any, ...]) -> tuple[Any, ...]:
    """A path into a packed object, as the path by which the user reaches that variable."""
    if _library() is None or GetAttrKey("states") not in path or path[-1] != GetAttrKey("value"):
        return path
    start = path.index(GetAttrKey("states"))
    inside = path[start + 2 : -1]
    is_name = [isinstance(x, DictKey) and isinstance(x.key, str) for x in inside]
    keys = [GetAttrKey(x.key) if named else x for x, named in zip(inside, is_name, strict=True)]
    return *path[:start], *keys
