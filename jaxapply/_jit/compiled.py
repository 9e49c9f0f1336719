"""A planned step, compiled so that its tables are written in place and may stay behind."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax

from .._sparse.evaluation import Behind
from .._sparse.interpreter import Interpretation
from .._sparse.ledger.entries import Ledger
from .._sparse.ledger.sharing import Ledgers
from .._sparse.schedule import GroupPlaces
from .advice import PassCounter
from .backlog import Backlog, placed_ledger
from .deferred import Deferred, members_among, stored
from .dense import with_dense_loops


@dataclass(frozen=True)
class FlatStep:
    """A traced function from a list of arrays to a list of results, with its options.

    Attributes:
        jaxpr: It takes the arrays, and then the `constants`: the tracers that it closes over.
        donated, in_shardings: An entry for each array.
        out_shardings: An entry for each result.
        handed_back: For each result that is a donated array as it was given, that array's position.
        left_in_place: The same for the arrays that stay inside an NNX object.
        options: The other keywords of `jax.jit`.
    """

    name: str
    jaxpr: Any
    constants: list[Any]
    donated: list[bool]
    in_shardings: list[Any]
    out_shardings: list[Any]
    handed_back: dict[int, int]
    left_in_place: dict[int, int]
    options: dict[str, Any]

    def jitted(
        self, function: Any, donated: list[int], in_shardings: Any, out_shardings: Any
    ) -> Any:
        """`jax.jit` of a function that stands for this step, with an entry for each operand."""
        function.__name__ = function.__qualname__ = self.name
        shardings = {"in_shardings": in_shardings, "out_shardings": out_shardings}
        given = {name: x for name, x in shardings.items() if jax.tree.leaves(x)}
        return jax.jit(function, donate_argnums=donated, **given, **self.options)


class WouldTraceError(Exception):
    """A program was given arrays of other types than before, outside a block of `may_trace`."""


_MAY_TRACE: ContextVar[FlatStep | None] = ContextVar("may_trace", default=None)


@contextmanager
def may_trace(step: FlatStep) -> Iterator[None]:
    """The block for a call whose arrays have the types that this step was traced for."""
    token = _MAY_TRACE.set(step)
    try:
        yield
    finally:
        _MAY_TRACE.reset(token)


class CompiledStep:
    """An interpreted step under `jax.jit`.

    Attributes:
        read_behind: The positions of the arrays that it only looks up, and takes while behind.
        stepped: The positions of the arrays whose successors it leaves behind.
    """

    def __init__(
        self,
        step: FlatStep,
        interpretation: Interpretation,
        read_behind: frozenset[int],
        counters: Sequence[PassCounter],
        platform: str,
    ) -> None:
        self._step, self.interpretation, self.read_behind = step, interpretation, read_behind
        self._groups, in_place = interpretation.groups, interpretation.in_place
        self._numbers, self._platform = interpretation.history_numbers, platform
        self._counters = [counters[min(x.arguments)] for x in self._groups]
        self.stepped = frozenset(i for group in self._groups for i in group.arguments)
        self._behind = self.stepped | read_behind
        self._basis_by_members = {
            frozenset((position, member) for member, position in enumerate(x.arguments)): x.basis
            for x in self._groups
        }
        self._forwarded = {
            result: i
            for result, i in (step.handed_back | step.left_in_place).items()
            if result not in in_place and (result in step.left_in_place or i in read_behind)
        }

    def takes(self, backlog: Backlog, members: Mapping[int, int]) -> bool:
        """Whether it can go on from a backlog, of which a call has these members by position."""
        steps_it = self._basis_by_members.get(frozenset(members.items())) == backlog.basis
        return steps_it or members.keys() <= self.read_behind

    def goes_on_from(self, arrays: list[Any], deferred: list[int]) -> bool:
        """Whether it takes the arrays at the `deferred` positions, and needs no new ledger."""
        if self._behind != set(deferred):
            return False
        for backlog, members in members_among(arrays, deferred).items():
            if backlog.ledger is None or not self.takes(backlog, members):
                return False
        return self.finds_one_history_each(arrays)

    def finds_one_history_each(self, arrays: list[Any]) -> bool:
        """Whether the groups that share a history in it are behind by the same one, if by any."""
        first: dict[int, Any] = {}
        return all(
            first.setdefault(number, ledger.vectors) is ledger.vectors
            for number, ledger in zip(self._numbers, self._ledgers_of(arrays), strict=True)
            if ledger
        )

    def _ledgers_of(self, arrays: list[Any]) -> list[Ledger | None]:
        """The ledger of each group, or None if it is up to date."""
        tables = [arrays[group.arguments[0]] for group in self._groups]
        return [x.backlog.ledger if type(x) is Deferred else None for x in tables]

    def copied_tables(self) -> list[int]:
        """The positions of the arrays that it would write in place if they were donated."""
        written = self.interpretation.in_place.values()
        return sorted(i for i in written if not self._step.donated[i])

    def run(self, arrays: list[Any]) -> list[Any]:
        """The step's results. Each `Deferred` among the arrays is one that it `takes`."""
        for counter in self._counters:
            counter.advise()
        results, stamps, histories, seeds = self._jitted(*self._operands(arrays, is_abstract=False))
        results += map(arrays.__getitem__, self._forwarded.values())
        results = list(map(results.__getitem__, self._places_of_results))
        for k, group in enumerate(self._groups):
            if group.is_visited:  # Otherwise it may be a dense layer, which another step reads.
                self._counters[k].count_step()
            ledger = Ledger(stamps[k], *histories[self._numbers[k]])
            own = [results[i] for i in group.results]
            backlog = Backlog(group.basis, own, ledger, seeds[k], self._counters[k])
            for member, result in enumerate(group.results):
                results[result] = Deferred(backlog, member)
            backlog.settle_if_scattered()
        return results

    def lower(self, arrays: list[Any]) -> jax.stages.Lowered:
        return self._jitted.lower(*self._operands(arrays, is_abstract=True))

    def _operands(self, arrays: list[Any], is_abstract: bool) -> list[Any]:
        """The arrays in `_array_order`, their stamps, the histories, and what is read behind."""
        if not self._behind:
            return [*map(arrays.__getitem__, self._array_order), None, None]
        plain = list(arrays)
        for i in self._behind:
            plain[i] = stored(arrays[i])
        ledgers = self._ledgers_of(arrays)
        histories = {n: x.history for n, x in zip(self._numbers, ledgers, strict=True) if x}
        stamps = []
        for group, number, ledger in zip(self._groups, self._numbers, ledgers, strict=True):
            if ledger is None:
                table = plain[group.arguments[0]]
                ledger = placed_ledger(group.basis, table, histories.get(number), is_abstract)
                histories.setdefault(number, ledger.history)
            stamps.append(ledger.stamps)
        in_order = [histories[number] for number in range(len(histories))]
        behind = {i: behind_by(arrays[i]) for i in self.read_behind}
        return [*map(plain.__getitem__, self._array_order), *stamps, in_order, behind]

    def _is_donated(self, group: GroupPlaces) -> bool:
        """A table needs its slots to catch up, so one array that is not donated keeps them all."""
        return all(self._step.donated[i] for i in group.arguments)

    @cached_property
    def _donated(self) -> set[int]:
        donated = {i for i, is_donated in enumerate(self._step.donated) if is_donated}
        kept = {i for group in self._groups if not self._is_donated(group) for i in group.arguments}
        return donated - kept - self.read_behind - set(self._forwarded.values())

    @cached_property
    def _program(self) -> Interpretation:
        return with_dense_loops(self.interpretation, self._donated, self._platform)

    @cached_property
    def _overwritten(self) -> dict[int, int]:
        """For each result that is written over a donated array, that array's position.

        JAX gives each result the first donated array of its type that is still free. So these
        come first among both the operands and the results, whatever order the function has.
        """
        pairs = {i: result for result, i in self._program.in_place.items() if i in self._donated}
        return {result: i for i, result in pairs.items()}

    @cached_property
    def _array_order(self) -> list[int]:
        return list(dict.fromkeys([*self._overwritten.values(), *range(len(self._step.donated))]))

    @cached_property
    def _result_order(self) -> list[int]:
        computed = (i for i in range(len(self._step.out_shardings)) if i not in self._forwarded)
        return list(dict.fromkeys([*self._overwritten, *computed]))

    @cached_property
    def _places_of_results(self) -> list[int]:
        """Where each result lies among the computed ones, which the forwarded ones follow."""
        order = [*self._result_order, *self._forwarded]
        return sorted(range(len(order)), key=order.__getitem__)

    @cached_property
    def _jitted(self) -> Any:
        step, interpretation, groups = self._step, self._program, self._groups
        array_order, result_order = self._array_order, self._result_order
        count = len(array_order)

        def compute(*operands: Any) -> tuple[list[Any], ...]:
            if _MAY_TRACE.get() is not step:
                raise WouldTraceError
            by_position = dict(zip(array_order, operands, strict=False))
            *stamps, histories, behind = operands[count:]
            ledgers = Ledgers(stamps, histories or [], interpretation.history_numbers)
            arrays = [by_position[i] for i in range(count)]
            results, ledgers, seeds = interpretation.run(arrays, ledgers, behind)
            return [results[i] for i in result_order], ledgers.stamps, ledgers.histories, seeds

        # A history is never donated, since tables outside this call may be behind by it too.
        donated = [k for k, i in enumerate(array_order) if i in self._donated]
        donated += [count + k for k, group in enumerate(groups) if self._is_donated(group)]
        in_shardings = [step.in_shardings[i] for i in array_order] + [None] * (len(groups) + 2)
        out_shardings = [step.out_shardings[i] for i in result_order], None, None, None
        return step.jitted(compute, donated, in_shardings, out_shardings)


def behind_by(array: Deferred) -> Behind:
    """What a step needs to look up rows of an array that is behind."""
    backlog = array.backlog
    assert backlog.ledger is not None
    return Behind(backlog.basis, array.member, tuple(backlog.arrays()), backlog.ledger)
