"""A call with any arguments as a function of its arrays, which loses no change made in place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from .._trees import Skeleton, split
from . import nnx
from .leaves import is_array, name_of
from .options import Arguments


@dataclass
class _Key:
    """A key, a position or an attribute's name, kept out of a tree's sight."""

    key: Any


@dataclass
class _Original:
    """Stands for one of the containers among the caller's arguments."""

    position: int


_Change = tuple[_Key] | tuple[_Key, Any]
"""A key of a container with its new value, or alone if it has gone."""


class CallOnCopies:
    """`function(*args, **kwargs)`, to be traced through `flat` and completed by `finish`.

    The function gets copies of the containers among its arguments. What it changes in them comes
    out of the trace with its results, and is then written into the caller's own. A node that
    `is_opaque` is passed as it is.

    Attributes:
        arrays: The arrays among the arguments. Nothing else is traced.
    """

    _outcome: Skeleton

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        transit: nnx.Transit,
        is_opaque: Callable[[Any], bool],
    ) -> None:
        self._function, self._arguments = function, arguments
        self._transit, self._is_opaque = transit, is_opaque
        self.arrays, self._skeleton = split(transit.arguments, is_array, is_opaque)

    def names(self) -> list[str]:
        """What a message calls each of the `arrays`."""
        args, _ = self._arguments
        return [name_of(self._function, path, args) for path in self._skeleton.paths()]

    def flat(self, *arrays: Any) -> list[Any]:
        """Calls the function on these `arrays`, and returns every traced value that it leaves."""
        outcome = self._transit.call(self._result_and_changes, self._skeleton.fill(arrays))
        tracers, self._outcome = split(outcome, _is_tracer, self._is_opaque)
        return tracers

    def finish(self, values: Sequence[Any]) -> Any:
        """From the values of what `flat` returned, updates the arguments and returns the result."""
        containers = self._containers(self._arguments)
        outcome = self._transit.finish(self._outcome.fill(values))
        stand_ins, rest = split(outcome, lambda x: isinstance(x, _Original), self._is_whole)
        result, changes = rest.fill(containers[x.position] for x in stand_ins)
        for container, own in zip(containers, changes, strict=True):
            _write(container, own)
        return result

    def _result_and_changes(self, arguments: Arguments) -> tuple[Any, list[list[_Change]]]:
        arguments = self._with_sharing(arguments)
        copies = self._containers(arguments)
        before = [_contents(x) for x in copies]
        args, kwargs = arguments
        result = self._function(*args, **kwargs)
        changes: list[list[_Change]] = [[] for _ in copies]
        for i in {id(x): i for i, x in enumerate(copies)}.values():  # Once for a shared one.
            changes[i] = _changes(before[i], _contents(copies[i]))
        # Wherever a changed copy is returned or stored, the caller gets the original.
        stand_ins = {id(x): _Original(i) for i, x in enumerate(copies) if changes[i]}

        def is_changed(x: Any) -> bool:
            return id(x) in stand_ins

        changed, rest = split(
            (result, changes), is_changed, lambda x: is_changed(x) or self._is_whole(x)
        )
        return rest.fill(stand_ins[id(x)] for x in changed)

    def _with_sharing(self, arguments: Arguments) -> Arguments:
        """The copied `arguments`, with a single copy of a container that the caller gave twice."""
        originals, copies = self._containers(self._arguments), self._containers(arguments)
        original = {id(copy): id(x) for x, copy in zip(originals, copies, strict=True)}
        shared: dict[int, Any] = {}

        def rebuilt(x: Any) -> Any:
            if id(x) not in original:
                return x
            if original[id(x)] not in shared:
                children, structure = jax.tree.flatten(x, lambda child: child is not x)
                shared[original[id(x)]] = jax.tree.unflatten(structure, map(rebuilt, children))
            return shared[original[id(x)]]

        return rebuilt(arguments)

    def _is_whole(self, x: Any) -> bool:
        return self._is_opaque(x) or nnx.is_object(x)

    def _containers(self, tree: Any) -> list[Any]:
        """Every node of `tree` that has children, outermost first."""
        found = []

        def is_leaf(x: Any) -> bool:
            has_children = jax.tree_util.is_tree_node(type(x)) and not self._is_whole(x)
            if has_children:
                found.append(x)
            return not has_children

        jax.tree.leaves(tree, is_leaf)
        return found


def _is_tracer(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _contents(container: Any) -> dict[Any, Any]:
    """What a container holds directly, by key, position or attribute."""
    if isinstance(container, dict):
        return dict(container)
    if isinstance(container, list | tuple):
        return dict(enumerate(container))
    state: Any = object.__getstate__(container)  # Its `__dict__`, and then any slots.
    parts = state if isinstance(state, tuple) else [state]
    return {key: x for part in parts for key, x in (part or {}).items()}


def _changes(old: dict[Any, Any], new: dict[Any, Any]) -> list[_Change]:
    changes: list[_Change] = []
    changes += [(_Key(key), x) for key, x in new.items() if key not in old or old[key] is not x]
    changes += [(_Key(key),) for key in reversed(old) if key not in new]
    return changes


def _write(container: Any, changes: list[_Change]) -> None:
    for hidden, *value in changes:
        key = hidden.key
        if isinstance(container, list):
            container[key : key + 1] = value
        elif isinstance(container, dict) and value:
            container[key] = value[0]
        elif isinstance(container, dict):
            del container[key]
        elif value:
            object.__setattr__(container, key, value[0])
        else:
            object.__delattr__(container, key)
