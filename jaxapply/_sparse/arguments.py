"""A call with any arguments as a function of its arrays, which loses no change made in place."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.tree_util import keystr

from .._ref import Ref


class _Arrays:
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
        kinds = (self._nnx.Pytree, self._nnx.Variable) if self._nnx else ()
        self._modules = _Arrays(self.arguments, lambda x: isinstance(x, kinds))
        modules = self._modules.leaves
        self._split: Any = self._nnx.split(modules) if modules else (None, None)
        rest = self._modules.tree([*map(_Key, range(len(modules)))])
        self._given = _Arrays((rest, self._split[1]), _is_array)
        self.arrays = self._given.leaves

    def with_arrays(self, arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
        """A copy of `arguments` that holds these arrays, and the NNX objects in that."""
        rest, state = self._given.tree(arrays)
        modules = [] if state is None else self._nnx.merge(self._split[0], state)
        return _Arrays(rest, lambda x: isinstance(x, _Key)).tree(modules), modules

    def flat(self, *arrays: Any) -> list[Any]:
        (args, kwargs), modules = self.with_arrays(arrays)
        copies = self._containers((args, kwargs))
        before = [*map(_contents, copies)]
        result = self._function(*args, **kwargs)
        changes = [_changes(old, _contents(x)) for old, x in zip(before, copies, strict=True)]
        state = self._nnx.state(modules) if modules else None
        self._results = _Arrays((result, changes, state), lambda x: isinstance(x, jax.core.Tracer))
        traced, self._results.leaves = self._results.leaves, []
        return traced

    def finish(self, results: Sequence[Any]) -> Any:
        result, changes, state = self._results.tree(results)
        for container, changed in zip(self._containers(self.arguments), changes, strict=True):
            _write(container, changed)
        if state is not None:
            self._nnx.update(self._modules.leaves, state)
        return result

    def _containers(self, tree: Any) -> list[Any]:
        found, kinds = [], tuple(map(type, self._modules.leaves))

        def visit(x: Any) -> bool:
            ends = _is_ref(x) or isinstance(x, kinds) or not jax.tree_util.is_tree_node(type(x))
            found.extend([] if ends else [x])
            return ends

        jax.tree.leaves(tree, visit)
        return found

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
    names = [x for kind in type(container).__mro__ for x in getattr(kind, "__slots__", ())]
    slots = {x: getattr(container, x) for x in names if x[:2] != "__" and hasattr(container, x)}
    return getattr(container, "__dict__", {}) | slots


class _Key:
    """Keeps a key out of a tree's sight."""

    def __init__(self, key: Any) -> None:
        self.key = key


def _changes(old: dict[Any, Any], new: dict[Any, Any]) -> list[tuple[Any, ...]]:
    """Each key that has changed with its value, and each that has gone without one."""
    changed = [(_Key(k), x) for k, x in new.items() if k not in old or old[k] is not x]
    return changed + [(_Key(k),) for k in reversed(old) if k not in new]


def _write(container: Any, changes: list[tuple[Any, ...]]) -> None:
    for hidden, *value in changes:
        if isinstance(container, list):
            container[hidden.key : hidden.key + 1] = value
        elif isinstance(container, dict):
            (container.__setitem__ if value else container.__delitem__)(hidden.key, *value)
        else:
            (object.__setattr__ if value else object.__delattr__)(container, hidden.key, *value)
