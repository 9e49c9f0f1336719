"""The programs of one trace on one placement, and which of them fits the arrays of a call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax

from .._sparse.interpreter import interpret, only_looked_up
from .._sparse.planning import Goal
from .advice import PassCounter
from .compiled import CompiledStep, FlatStep, behind_by, may_trace
from .deferred import deferred_among, guard_of, members_among, stored
from .placement import Placement


class Programs:
    """A step's programs, which differ in the arrays that they take while those are behind."""

    def __init__(
        self, step: FlatStep, placement: Placement, counters: Sequence[PassCounter]
    ) -> None:
        self._step, self._counters = step, counters
        self._goal = Goal(
            may_defer=True,
            forwarded=frozenset(step.handed_back | step.left_in_place),
            platform=placement.platform,
            splits={i: tuple(spec) for i, spec in placement.splits},
        )
        self._readable: dict[Any, frozenset[int]] = {}
        self._variants: dict[Any, CompiledStep] = {}

    @cached_property
    def plain(self) -> CompiledStep:
        """The program for arrays that are up to date, apart from those that it steps."""
        return self._compiled(self._goal, {})

    def run(self, arrays: list[Any]) -> tuple[list[Any], CompiledStep]:
        """The step's results, and the program that made them."""
        deferred = deferred_among(arrays)
        with guard_of(arrays, deferred), may_trace(self._step):
            compiled, unfit = self._fitting(arrays, deferred)
            if not unfit:
                return compiled.run(arrays), compiled
        # How results were paired with arguments affects speed alone: any other mix is settled.
        return self.run(
            [x.settled(is_read=False) if i in unfit else x for i, x in enumerate(arrays)]
        )

    def lower(self, arrays: list[Any]) -> jax.stages.Lowered:
        """The program that `run` would use. It settles nothing."""
        deferred = deferred_among(arrays)
        with guard_of(arrays, deferred), may_trace(self._step):
            compiled, unfit = self._fitting(arrays, deferred)
            if not unfit:
                return compiled.lower(arrays)
            return self.lower([stored(x) if i in unfit else x for i, x in enumerate(arrays)])

    def _fitting(self, arrays: list[Any], deferred: list[int]) -> tuple[CompiledStep, set[int]]:
        """The program for these arrays, and where they have a `Deferred` that it cannot take."""
        # One that has been settled only has to give way to its plain array.
        unfit = {i for i in deferred if not arrays[i].is_behind()}
        behind = members_among(arrays, [i for i in deferred if i not in unfit])
        not_stepped = frozenset().union(*behind.values()) - self.plain.stepped
        compiled = self._variant(not_stepped, arrays, self.plain.finds_one_history_each(arrays))
        for backlog, members in behind.items():
            if not compiled.takes(backlog, members):
                unfit.update(members)
        return compiled, unfit

    def _variant(self, positions: frozenset[int], arrays: list[Any], shares: bool) -> CompiledStep:
        """The program that looks up as many as it can of these arrays while they are behind.

        Unless it `shares` histories, its tables may come from different steps.
        """
        goal = replace(self._goal, shares_histories=shares)
        heights = {i: arrays[i].backlog.basis.classes.height for i in sorted(positions)}
        if positions and (given := tuple(heights.items())) not in self._readable:
            self._readable[given] = only_looked_up(self._step.jaxpr, replace(goal, behind=heights))
        readable = sorted(self._readable[given]) if positions else []
        if shares and not readable:
            return self.plain
        types = {i: jax.tree.map(jax.typeof, behind_by(arrays[i])) for i in readable}
        if (key := (shares, *types.items())) not in self._variants:
            variant = self._compiled(replace(goal, behind={i: heights[i] for i in readable}), types)
            new, old = variant.interpretation, self.plain.interpretation
            if readable and (new.failure or new.needless_passes > old.needless_passes):
                variant = self._variant(frozenset(), arrays, shares)
            self._variants[key] = variant
        return self._variants[key]

    def _compiled(self, goal: Goal, behind: dict[int, Any]) -> CompiledStep:
        interpretation = interpret(self._step.jaxpr, goal, behind)
        return CompiledStep(
            self._step, interpretation, frozenset(behind), self._counters, goal.platform
        )
