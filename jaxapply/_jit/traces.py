"""Traces a function once for each type of its arrays, and keeps the programs of each trace."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import jax

from .._calls import nnx
from .._calls.leaves import argument_of, name_of, standing_for, traced_by_jit
from .._calls.options import Arguments, Options
from .._jaxpr import evaluate, opened
from .._native import eager
from .._sparse import report
from .._sparse.decorator import on_rows
from .._sparse.profit import SMALLEST_TABLE
from .._sparse.tracing import is_nested, traced
from .._trees import Skeleton, split_leaves
from .advice import Adviser, PassCounter, not_donated
from .compiled import CompiledStep, FlatStep
from .deferred import stored
from .placement import Placement
from .programs import Programs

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
        makes_objects: Whether the outcome has any NNX object.
        large: The positions of the arguments' arrays that may be tables.
    """

    outcome: Skeleton
    makes_objects: bool

    def __init__(self, signature: Signature, arrays: Sequence[Any], transit: nnx.Transit) -> None:
        self._signature, self.names, options = signature, signature.names, signature.options
        returned: dict[int, int] = {}
        rewritten: set[int] = set()

        def flat(*arrays: Any) -> list[Any]:
            outcome = transit.call(signature.call, signature.skeleton.fill(arrays))
            leaves, structure = jax.tree.flatten(outcome)
            results, self.outcome = split_leaves(leaves, structure, traced_by_jit(outcome))
            self.makes_objects = nnx.has_packed_objects(outcome)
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
        sizes = enumerate(getattr(x, "size", 0) for x in arrays)
        self.large = [i for i, size in sizes if isinstance(size, int) and size >= SMALLEST_TABLE]
        self._counters = [PassCounter(name, signature.adviser) for name in self.names]
        self._programs: dict[Placement, Programs] = {}
        self._has_advised: set[Programs] = set()

    def run(self, arrays: list[Any]) -> tuple[list[Any], CompiledStep | None]:
        """The arrays of the outcome, and their program unless this is inside another trace."""
        if not eager():
            return self._inside_a_trace(*arrays), None
        return self._advised(self._programs_for(arrays)).run(arrays)

    def lower(self, arrays: list[Any]) -> jax.stages.Lowered:
        return self._advised(self._programs_for(arrays)).lower(arrays)

    def report(self, arrays: list[Any]) -> report.Report:
        interpretation = self._programs_for(arrays).plain.interpretation
        return report.report_of(interpretation, self.names, self.step.donated)

    def _programs_for(self, arrays: list[Any]) -> Programs:
        def sharding(position: int) -> Any:
            array = arrays[position]
            own = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
            return self.step.in_shardings[position] or own

        placement = Placement.of({i: sharding(i) for i in self.large})
        if placement not in self._programs:
            self._programs[placement] = Programs(self.step, placement, self._counters)
        return self._programs[placement]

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

    def _advised(self, programs: Programs) -> Programs:
        """Warns of what makes these programs slow, before anything is donated."""
        if programs in self._has_advised:
            return programs
        adviser = self._signature.adviser
        if text := report.dense_tables(programs.plain.interpretation, self.names):
            adviser.advise(text)
        if copied := programs.plain.copied_tables():
            paths = self._signature.skeleton.paths()
            donated = (i for i, is_donated in enumerate(self.step.donated) if is_donated)
            arguments = [argument_of(paths[i]) for i in (*copied, *donated)]
            text = not_donated([self.names[i] for i in copied], arguments)
            adviser.advise(text, kind="donation")
        self._has_advised.add(programs)
        return programs


def _returned_once(arrays: Sequence[Any], results: Sequence[Any]) -> dict[int, int]:
    """For each result that alone is one of the arrays, the position of that array."""
    position = {id(x): i for i, x in enumerate(arrays)}
    times = Counter(id(x) for x in results)
    once = ((k, id(x)) for k, x in enumerate(results) if times[id(x)] == 1)
    return {k: position[x] for k, x in once if x in position}


def _struct(aval: Any) -> jax.ShapeDtypeStruct:
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
