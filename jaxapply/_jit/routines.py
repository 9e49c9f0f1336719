"""Repeats an earlier call's choice of program, since a training loop makes the same call each time.

To find a call's trace takes about as long as to run a small program. So a call with the structure,
the classes of leaves and the placement of an earlier one goes straight to that one's program. If
its shapes, its dtypes or JAX's settings differ, JAX wants to trace the program again. That is
refused before anything has been donated, and the call takes the long way.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import jax

from .._calls.options import Arguments
from .._native import eager
from .._trees import Skeleton
from .compiled import CompiledStep, WouldTraceError
from .deferred import deferred_among, guard_of
from .traces import Trace

_PAUSE = 16
"""A wrong guess costs as much as several calls, so this many calls make none after it."""

_sharding = attrgetter("sharding")


class Routines:
    """The latest program of a function for each form of call. None of them has NNX objects."""

    def __init__(self) -> None:
        self._by_form: dict[Any, _Routine] = {}
        self._paused = 0

    def outcome(self, arguments: Arguments) -> tuple[Any, Any] | None:
        """Makes a call and returns its outcome, or returns None if it must take the long way."""
        if self._paused:
            self._paused -= 1
            return None
        if not self._by_form or not eager():
            return None
        leaves, structure = jax.tree.flatten(arguments)
        routine = self._by_form.get((structure, *map(type, leaves)))
        try:
            return routine.outcome(leaves) if routine else None
        except WouldTraceError:
            self._paused = _PAUSE
            return None

    def remember(
        self, arguments: Skeleton, arrays: list[Any], trace: Trace, compiled: CompiledStep
    ) -> None:
        """Notes the program that a call with these `arrays` among its `arguments` has just run."""
        if not self._paused:
            form = arguments.structure, *map(type, arguments.leaves(arrays))
            self._by_form[form] = _Routine(arguments, arrays, trace, compiled)


class _Routine:
    """One call's program, with what a later call must have in common with that call."""

    def __init__(
        self, arguments: Skeleton, arrays: Sequence[Any], trace: Trace, compiled: CompiledStep
    ) -> None:
        self._traced, self._static = arguments.holes(), arguments.others
        self._placed = [i for i in trace.large if hasattr(arrays[i], "sharding")]
        self._shardings = [arrays[i].sharding for i in self._placed]
        self._deferred = deferred_among(arrays)
        self._outcome, self._compiled = trace.outcome, compiled

    def outcome(self, leaves: list[Any]) -> tuple[Any, Any] | None:
        arrays = leaves
        if self._static:
            if {i: leaves[i] for i in self._static} != self._static:
                return None
            arrays = [leaves[i] for i in self._traced]
        if list(map(_sharding, map(arrays.__getitem__, self._placed))) != self._shardings:
            return None
        if not self._deferred:
            return None if self._compiled.stepped else self._run(arrays)
        with guard_of(arrays, self._deferred):
            fits = self._compiled.goes_on_from(arrays, self._deferred)
            return self._run(arrays) if fits else None

    def _run(self, arrays: list[Any]) -> tuple[Any, Any]:
        return self._outcome.fill(self._compiled.run(arrays))
