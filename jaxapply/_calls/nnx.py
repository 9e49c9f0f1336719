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
from .options import Options

_TAG = "jaxapply"
"""The name under which NNX remembers which inner object stands for which of the caller's."""


def _library() -> Any:
    return sys.modules.get("flax.nnx")


def is_object(x: Any) -> bool:
    nnx = _library()
    return nnx is not None and isinstance(x, (nnx.Pytree, nnx.Variable))


def _is_state(x: Any) -> bool:
    nnx = _library()
    return nnx is not None and isinstance(x, nnx.State)


def _is_packed(x: Any) -> bool:
    nnx = _library()
    return nnx is not None and isinstance(x, nnx.NodeStates)


def has_packed_objects(tree: Any) -> bool:
    return any(map(_is_packed, jax.tree.leaves(tree, _is_packed)))


class Transit:
    """The NNX objects of one call. Without any, each method returns what it is given.

    Attributes:
        arguments: The call's arguments, with each object packed.
        has_objects: Whether there is any among them.
    """

    def __init__(
        self,
        arguments: Any,
        tag: str | None,
        is_opaque: Callable[[Any], bool],
        jit_options: Options | None,
    ) -> None:
        self._tag, self._is_opaque, self._jit_options = tag, is_opaque, jit_options
        self._rewritten: set[int] = set()
        self.has_objects = bool(tag)
        self.arguments = self._packed(arguments) if tag else arguments

    def call(self, function: Callable[[Any], Any], arguments: Any) -> tuple[Any, Any]:
        """Calls `function` on the unpacked `arguments`, inside the trace.

        Returns the objects to write back and the result, both packed. Those are the objects that
        it has changed, and the donated ones, whose arrays the call might otherwise take away.
        """
        arguments = self._unpacked(arguments, is_inner=True)
        objects, _ = self._take(arguments, is_object)
        before = [_contents(x) for x in objects]
        donated, in_states = self._donated(arguments), self._in_states(arguments)
        result, returned_as_values = self._with_copies(function(arguments), in_states)
        rewritten = [
            (x, old)
            for x, old in zip(objects, before, strict=True)
            if id(x) not in returned_as_values and (id(x) in donated or _differs(x, old))
        ]
        self._rewritten = {id(part) for _, (parts, _) in rewritten for part in parts}
        return self._packed(([x for x, _ in rewritten], result))

    def has_rewritten(self, array: Any) -> bool:
        """Whether this traced argument of `call` lay in an object that is written back."""
        return id(array) in self._rewritten

    def finish(self, outcome: tuple[Any, Any]) -> Any:
        """From what `call` returned, updates the caller's objects and returns the result."""
        return self._unpacked(outcome, is_inner=False)[1]

    def _donated(self, arguments: Any) -> set[int]:
        """The `id` of each object in an argument that `jit` donates."""
        if self._jit_options is None:
            return set()
        args, kwargs = arguments
        positional, by_keyword = self._jit_options.donated.flags(arguments)
        chosen = [x for x, flag in zip(args, positional, strict=True) if flag]
        chosen += [x for name, x in kwargs.items() if by_keyword[name]]
        objects, _ = self._take(chosen, is_object)
        return {id(x) for x in objects}

    def _in_states(self, arguments: Any) -> set[int]:
        """The `id` of each variable that `jit` is given in an `nnx.State`."""
        if self._jit_options is None:
            return set()
        nodes = jax.tree.leaves(arguments, lambda x: _is_state(x) or is_object(x))
        variables, _ = self._take([x for x in nodes if _is_state(x)], is_object)
        return {id(x) for x in variables}

    def _with_copies(self, result: Any, variables: set[int]) -> tuple[Any, set[int]]:
        """The result with a copy in place of each of these variables, and which of them it had.

        A step that takes an `nnx.State` and returns the next is written for `jax.jit`. Its
        `nnx.merge` shares the variables, but the caller expects the old state to keep its values.
        """
        if not variables:
            return result, set()
        objects, rest = self._take(result, is_object)
        copies = {id(x): x.copy() for x in objects if id(x) in variables}
        return rest.fill(copies.get(id(x), x) for x in objects), set(copies)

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
    arguments: Any,
    is_opaque: Callable[[Any], bool] = lambda _: False,
    jit_options: Options | None = None,
) -> Iterator[Transit]:
    """The block around a call. A node of the arguments that `is_opaque` is never flattened.

    A call under `jit` gives its `jit_options`.
    """

    def ends(x: Any) -> bool:
        return is_object(x) or is_opaque(x)

    if _library() is None or not any(map(is_object, jax.tree.leaves(arguments, ends))):
        yield Transit(arguments, None, is_opaque, None)
        return
    with _library().update_context(_TAG):
        yield Transit(arguments, _TAG, is_opaque, jit_options)


def _contents(x: Any) -> tuple[list[Any], Any]:
    """An object's leaves and inner objects, and a structure that includes its static attributes.

    The inner objects show when a variable has been replaced by an equal one, which may untie it.
    """
    leaves, structure = jax.tree.flatten(_library().split(x))
    inner = [node for _, node in _library().iter_graph(x) if is_object(node)]
    return [*leaves, *inner], structure


def _differs(x: Any, old: tuple[list[Any], Any]) -> bool:
    (parts, structure), (old_parts, old_structure) = _contents(x), old
    pairs = zip(parts, old_parts, strict=False)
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
