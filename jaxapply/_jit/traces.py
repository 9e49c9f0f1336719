"""Traces a function once for each type of its arrays, and picks the program for a call."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax

from .._calls import nnx
from .._calls.atomic import Atomic
from .._calls.leaves import argument_of, name_of, standing_for, traced_by_jit
from .._calls.options import Arguments, Options
from .._jaxpr import evaluate, opened
from .._native import eager
from .._sparse import report
from .._sparse.decorator import on_rows
from .._sparse.interpreter import interpret, only_looked_up
from .._sparse.planning import Goal
from .._sparse.tracing import is_nested, traced
from .._trees import Skeleton, split_leaves
from .advice import Adviser, PassCounter, not_donated
from .backlog import Backlog
from .compiled import CompiledStep, FlatStep, behind_by
from .deferred import Deferred, stored

_TRANSIT: ContextVar[nnx.Transit] = ContextVar("transit")
"""The NNX objects of the call that is looking for its trace."""


@jax.tree_util.register_static
class _TraceNumber(int):
    """The place of a trace among its signature's. JAX's caches would keep the trace itself."""


class Signature:
    """The calls of a function that have the same structure and the same static parts.

    A jitted function that computes nothing and returns a `_TraceNumber` finds a call's trace. So
    JAX decides which types of arrays and which of its settings need a new one.

    Attributes:
        names, donated, in_shardings: An entry for each of a call's arrays. Messages use the names.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        call: Callable[[Arguments], Any],
        skeleton: Skeleton,
        example: Arguments,
        options: Options,
        adviser: Adviser,
    ) -> None:
        self.fun, self.call, self.skeleton = fun, call, skeleton
        self.options, self.adviser = options, adviser
        self.names = [name_of(fun, path) for path in skeleton.paths()]
        self.donated: list[bool] = skeleton.spread(options.donated.flags(example))
        self.in_shardings = skeleton.spread(options.shardings_of(example))
        self._traces: list[Trace] = []
        self._finder = jax.jit(standing_for(fun, self._new_trace, self.names))

    def trace_for(self, arrays: list[Any], transit: nnx.Transit) -> "Trace":
        return self._found(self._finder, arrays, transit)

    def abstract_trace_for(self, arrays: list[Any], transit: nnx.Transit) -> "Trace":
        """Like `trace_for`, and any array may be a `ShapeDtypeStruct`."""
        return self._found(self._finder.eval_shape, arrays, transit)

    def _found(self, finder: Any, arrays: list[Any], transit: nnx.Transit) -> "Trace":
        token = _TRANSIT.set(transit)
        try:
            return self._traces[finder(*map(stored, arrays))]
        finally:
            _TRANSIT.reset(token)

    def _new_trace(self, *arrays: Any) -> _TraceNumber:
        trace = Trace(self, arrays, _TRANSIT.get())
        self._traces.append(trace)
        return _TraceNumber(self._traces.index(trace))


class Trace:
    """One trace of a function, with the programs that have been made of it.

    Attributes:
        names: What a message calls each of the arrays among the arguments.
        outcome: The NNX objects that the function changes and its result, without their arrays.
        result_types: The type of each of those arrays.
    """

    outcome: Skeleton

    def __init__(self, signature: Signature, arrays: Sequence[Any], transit: nnx.Transit) -> None:
        self._signature, self.names, options = signature, signature.names, signature.options
        returned: dict[int, int] = {}
        rewritten: set[int] = set()

        def flat(*arrays: Any) -> list[Any]:
            outcome = transit.call(signature.call, signature.skeleton.fill(arrays))
            leaves, structure = jax.tree.flatten(outcome)
            results, self.outcome = split_leaves(leaves, structure, traced_by_jit(outcome))
            returned.update(_returned_once(arrays, results))
            rewritten.update(i for i, x in enumerate(arrays) if transit.has_rewritten(x))
            return results

        self._is_nested = is_nested()
        jaxpr, operands = traced(standing_for(signature.fun, flat, self.names), arrays)
        written_back = self.outcome.spread((True, False))
        out_shardings = self.outcome.spread((None, options.out_shardings))
        returned = {k: i for k, i in returned.items() if out_shardings[k] is None}
        self.step = FlatStep(
            name=getattr(signature.fun, "__name__", "step"),
            jaxpr=jaxpr,
            constants=operands[len(arrays) :],
            donated=signature.donated,
            in_shardings=signature.in_shardings,
            out_shardings=out_shardings,
            handed_back={k: i for k, i in returned.items() if signature.donated[i]},
            left_in_place={k: i for k, i in returned.items() if written_back[k] and i in rewritten},
            options=options.others,
        )
        self.result_types = [_struct(x.aval) for x in opened(jaxpr)[0].outvars]
        self._readable: dict[Any, frozenset[int]] = {}
        self._readers: dict[Any, CompiledStep] = {}
        self._has_advised = False

    def run(self, arrays: list[Any]) -> list[Any]:
        """The arrays of the outcome."""
        if not eager():
            return self._inside_a_trace(*arrays)
        self._advise()
        if Deferred not in map(type, arrays):
            return self._plain.run(arrays, self._counters)
        with _guard(arrays):
            compiled, unfit = self._fitting(arrays)
            if not unfit:
                return compiled.run(arrays, self._counters)
        # How results were paired with arguments affects speed alone: any other mix is settled.
        return self.run(
            [x.settled(is_read=False) if i in unfit else x for i, x in enumerate(arrays)]
        )

    def lower(self, arrays: list[Any]) -> jax.stages.Lowered:
        """The program that `run` would use. It settles nothing."""
        self._advise()
        with _guard(arrays):
            compiled, unfit = self._fitting(arrays)
            if not unfit:
                return compiled.lower(arrays)
            return self.lower([stored(x) if i in unfit else x for i, x in enumerate(arrays)])

    def report(self) -> report.Report:
        return report.report_of(self._plain.interpretation, self.names, self.step.donated)

    @cached_property
    def _inside_a_trace(self) -> Callable[..., list[Any]]:
        """`jax.jit` of `sparse`, since the arrays of another trace cannot be left behind."""
        step = self.step

        def results(*arrays: Any) -> list[Any]:
            if self._is_nested:
                return evaluate(step.jaxpr, *arrays, *step.constants)
            advise = self._signature.adviser.advise
            operands = [*arrays, *step.constants]
            return on_rows(step.jaxpr, operands, lambda: self.names, advise)

        donated = [i for i, is_donated in enumerate(step.donated) if is_donated]
        return step.jitted(results, donated, step.in_shardings, step.out_shardings)

    @cached_property
    def _goal(self) -> Goal:
        forwarded = frozenset(self.step.handed_back | self.step.left_in_place)
        return Goal(may_defer=True, forwarded=forwarded)

    @cached_property
    def _plain(self) -> CompiledStep:
        """The program for arrays that are up to date, apart from those that it steps."""
        return CompiledStep(self.step, interpret(self.step.jaxpr, self._goal), frozenset())

    def _fitting(self, arrays: list[Any]) -> tuple[CompiledStep, set[int]]:
        """The program for these arrays, and where they have a `Deferred` that it cannot take."""
        behind: dict[Backlog, dict[int, int]] = defaultdict(dict)  # Its members, by position.
        unfit: set[int] = set()
        for position, x in enumerate(arrays):
            if type(x) is not Deferred:
                continue
            if x.is_behind():
                behind[x.backlog][position] = x.member
            else:
                unfit.add(position)  # It only has to give way to its plain array.
        not_stepped = frozenset().union(*behind.values()) - self._plain.stepped
        compiled = self._reading(not_stepped, arrays)
        for backlog, members in behind.items():
            if not compiled.takes(backlog, members):
                unfit.update(members)
        return compiled, unfit

    def _reading(self, positions: frozenset[int], arrays: list[Any]) -> CompiledStep:
        """The program that looks up as many as it can of these arrays while they are behind."""
        heights = {i: arrays[i].backlog.basis.classes.height for i in sorted(positions)}
        goal, given = replace(self._goal, behind=heights), tuple(heights.items())
        if positions and given not in self._readable:
            self._readable[given] = only_looked_up(self.step.jaxpr, goal)
        positions = self._readable.get(given, frozenset())
        if not positions:
            return self._plain
        types = {i: jax.tree.map(jax.typeof, behind_by(arrays[i])) for i in sorted(positions)}
        key = tuple(types.items())
        if key not in self._readers:
            goal = replace(goal, behind={i: heights[i] for i in positions})
            interpretation = interpret(self.step.jaxpr, goal, types)
            reader = CompiledStep(self.step, interpretation, positions)
            is_worse = interpretation.needless_passes > self._plain.interpretation.needless_passes
            self._readers[key] = self._plain if interpretation.failure or is_worse else reader
        return self._readers[key]

    def _advise(self) -> None:
        """Warns of what makes the step slow, before anything is donated."""
        if self._has_advised:
            return
        adviser = self._signature.adviser
        if text := report.dense_tables(self._plain.interpretation, self.names):
            adviser.advise(text)
        if copied := self._plain.copied_tables():
            paths = self._signature.skeleton.paths()
            donated = (i for i, is_donated in enumerate(self.step.donated) if is_donated)
            arguments = [argument_of(paths[i]) for i in (*copied, *donated)]
            text = not_donated([self.names[i] for i in copied], arguments)
            adviser.advise(text, kind="donation")
        self._has_advised = True

    @cached_property
    def _counters(self) -> list[PassCounter]:
        """For each position, what counts the passes over a table that is stepped there."""
        return [PassCounter(name, self._signature.adviser) for name in self.names]


def _returned_once(arrays: Sequence[Any], results: Sequence[Any]) -> dict[int, int]:
    """For each result that alone is one of the arrays, the position of that array."""
    position = {id(x): i for i, x in enumerate(arrays)}
    times = Counter(id(x) for x in results)
    once = ((k, id(x)) for k, x in enumerate(results) if times[id(x)] == 1)
    return {k: position[x] for k, x in once if x in position}


def _guard(arrays: list[Any]) -> Atomic:
    """A block in which nothing else settles these arrays. Locks in one order cannot deadlock."""
    backlogs = {x.backlog for x in arrays if type(x) is Deferred}
    return Atomic(sorted((x.lock for x in backlogs), key=id))


def _struct(aval: Any) -> jax.ShapeDtypeStruct:
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
