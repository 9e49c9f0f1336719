"""A call with any arguments as a function of its arrays, which loses no change made in place."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np
from jax.tree_util import keystr

from .._ref import Ref


@dataclass
class _Key:
    """A key or a position, kept out of a tree's sight."""

    key: Any


@dataclass
class _Original:
    """Stands for one of the containers among the caller's arguments."""

    position: int


class _Leaves:
    """A tree as the leaves that are `wanted`, and a way to put others in their places."""

    def __init__(self, tree: Any, wanted: Callable[[Any], bool]) -> None:
        self._structure: Any
        pairs, self._structure = jax.tree.flatten_with_path(tree, lambda x: wanted(x) or _is_ref(x))
        self._others = {i: x for i, (_, x) in enumerate(pairs) if not wanted(x)}
        self.paths = [path for i, (path, _) in enumerate(pairs) if i not in self._others]
        self.leaves = [x for i, (_, x) in enumerate(pairs) if i not in self._others]

    def tree(self, leaves: Sequence[Any]) -> Any:
        given, places = iter(leaves), range(self._structure.num_leaves)
        return self._structure.unflatten(
            self._others[i] if i in self._others else next(given) for i in places
        )


class Call:
    """`function(*args, **kwargs)`, to be traced through `flat` and completed by `finish`.

    The function gets copies of the containers among its arguments. What it changes in them comes
    out of the trace with its results, and is then written into the caller's own.

    Attributes:
        arrays: The arrays among the arguments. Nothing else is traced.
    """

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, self.arguments = function, (args, kwargs)
        # NNX's objects may share variables, which only its own functions can keep shared.
        self._nnx = cast(Any, sys.modules.get("flax.nnx"))
        self._kinds = (self._nnx.Pytree, self._nnx.Variable) if self._nnx else ()
        self._modules = _Leaves(self.arguments, self._is_nnx)
        modules = self._modules.leaves
        self._split: Any = self._nnx.split(modules) if modules else (None, None)
        rest = self._modules.tree([*map(_Key, range(len(modules)))])
        self._given = _Leaves((rest, self._split[1]), _is_array)
        self.arrays = self._given.leaves

    def with_arrays(self, arrays: Sequence[Any]) -> Any:
        """A copy of `arguments` that holds these arrays."""
        rest, state = self._given.tree(arrays)
        modules = [] if state is None else self._nnx.merge(self._split[0], state)
        return _Leaves(rest, lambda x: isinstance(x, _Key)).tree(modules)

    def flat(self, *arrays: Any) -> list[Any]:
        args, kwargs = self.with_arrays(arrays)
        copies = self._containers((args, kwargs))
        before = [*map(_contents, copies)]
        result = self._function(*args, **kwargs)
        # An NNX optimizer's state must come out whole and in order, as `catch_up`'s marks expect.
        pairs = zip(before, copies, strict=True)
        changes = [_changes(old, _contents(x), isinstance(x, self._kinds[1:])) for old, x in pairs]
        own = {id(x): _Original(i) for i, x in enumerate(copies) if changes[i] or self._is_nnx(x)}
        # To return a variable, as `nnx.state` does, is to return its array, which must be current.
        variables = (x for x in _Leaves(result, self._is_nnx).leaves if id(x) in own)
        exports = jax.tree.leaves([x for x in variables if isinstance(x, self._kinds[1:])])
        copied = _Leaves((result, changes, exports), lambda x: id(x) in own)
        results = copied.tree([own[id(x)] for x in copied.leaves])
        self._results = _Leaves(results, lambda x: isinstance(x, jax.core.Tracer))
        traced, self._results.leaves = self._results.leaves, []
        return traced

    def outcome(self, results: Sequence[Any]) -> Any:
        """What `finish` would return, and a copy of `arguments` as it would leave them."""
        arguments = self.with_arrays(self.arrays)
        return self.finish(results, arguments), arguments

    def finish(self, results: Sequence[Any], arguments: Any = None) -> Any:
        containers = self._containers(arguments or self.arguments)
        standing = _Leaves(self._results.tree(results), lambda x: isinstance(x, _Original))
        result, changes, _ = standing.tree([containers[x.position] for x in standing.leaves])
        for container, changed in zip(containers, changes, strict=True):
            _write(container, changed)
        return result

    def _is_nnx(self, x: Any) -> bool:
        return isinstance(x, self._kinds)

    def _containers(self, tree: Any) -> list[Any]:
        found: list[Any] = []
        modules: list[Any] = []

        def visit(x: Any) -> bool:
            if self._is_nnx(x):
                modules.append(x)
            elif jax.tree_util.is_tree_node(type(x)) and not _is_ref(x):
                found.append(x)
                return False
            return True

        jax.tree.leaves(tree, visit)
        inside = self._nnx.iter_graph(modules) if modules else ()
        return found + [x for _, x in inside if self._is_nnx(x)]

    def name(self, position: int) -> str:
        """The path of one of the arrays, from the name of its argument."""
        in_state, *path = self._given.paths[position]
        if in_state.idx:
            path = [*self._modules.paths[path[0].key], *path[1:]]
        by_keyword, which, *rest = path
        if by_keyword.idx:
            return which.key + keystr((*rest,))
        parameters = inspect.signature(self._function).parameters.values()
        names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        return (names[which.idx] if which.idx < len(names) else f"args{which}") + keystr((*rest,))


def _is_ref(x: Any) -> bool:
    return isinstance(x, Ref)


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array) or (isinstance(x, np.ndarray) and x.dtype.kind in "biufcV")


def _contents(container: Any) -> dict[Any, Any]:
    """What a container holds directly, by key, position or attribute."""
    if isinstance(container, (dict, list, tuple)):
        return dict(container if isinstance(container, dict) else enumerate(container))
    state: Any = object.__getstate__(container)  # Its `__dict__`, and then any slots.
    parts = state if isinstance(state, tuple) else [state]
    return {key: x for part in parts for key, x in (part or {}).items()}


def _changes(old: dict[Any, Any], new: dict[Any, Any], whole: bool) -> list[tuple[Any, ...]]:
    """Each key with its new value, or alone if it has gone. If `whole`, any array counts as new."""
    same = {k for k, x in old.items() if k in new and new[k] is x and not (whole and _is_array(x))}
    gone = [(_Key(k),) for k in reversed(old) if k not in new]
    return [(_Key(k), x) for k, x in new.items() if k not in same] + gone


def _write(container: Any, changes: list[tuple[Any, ...]]) -> None:
    for hidden, *value in changes:
        if isinstance(container, list):
            container[hidden.key : hidden.key + 1] = value
        elif isinstance(container, dict):
            (container.__setitem__ if value else container.__delitem__)(hidden.key, *value)
        else:
            (object.__setattr__ if value else object.__delattr__)(container, hidden.key, *value)
