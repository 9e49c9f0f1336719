"""A planned step, compiled so that its tables are written in place and may stay behind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
from jax import Array

from .._sparse.evaluation import Behind
from .._sparse.interpreter import Interpretation
from .._sparse.ledger.entries import Ledger
from .._sparse.schedule import GroupPlaces
from .advice import PassCounter
from .backlog import Backlog, placed_ledger
from .deferred import Deferred, stored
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


class CompiledStep:
    """An interpreted step under `jax.jit`.

    Attributes:
        read_behind: The positions of the arrays that it only looks up, and takes while behind.
        stepped: The positions of the arrays whose successors it leaves behind.
    """

    def __init__(
        self, step: FlatStep, interpretation: Interpretation, read_behind: frozenset[int]
    ) -> None:
        self._step, self.interpretation, self.read_behind = step, interpretation, read_behind
        self._groups, in_place = interpretation.groups, interpretation.in_place
        self.stepped = frozenset(i for group in self._groups for i in group.arguments)
        self._forwarded = {
            result: i
            for result, i in (step.handed_back | step.left_in_place).items()
            if result not in in_place and (result in step.left_in_place or i in read_behind)
        }

    def takes(self, backlog: Backlog, members: Mapping[int, int]) -> bool:
        """Whether it can go on from a backlog, of which a call has these members by position."""

        def steps_it(group: GroupPlaces) -> bool:
            roles = {position: member for member, position in enumerate(group.arguments)}
            return group.basis == backlog.basis and roles == members

        return members.keys() <= self.read_behind or any(map(steps_it, self._groups))

    def copied_tables(self) -> list[int]:
        """The positions of the arrays that it would write in place if they were donated."""
        written = self.interpretation.in_place.values()
        return sorted(i for i in written if not self._step.donated[i])

    def run(self, arrays: list[Any], counters: Sequence[PassCounter]) -> list[Any]:
        """The step's results. Each `Deferred` among the arrays is one that it `takes`."""
        for group in self._groups:
            counters[min(group.arguments)].advise()
        computed, ledgers, seeds = self._jitted(*self._operands(arrays, is_abstract=False))
        results: list[Any] = [None] * len(self._step.out_shardings)
        for result, value in zip(self._result_order, computed, strict=True):
            results[result] = value
        for result, i in self._forwarded.items():
            results[result] = arrays[i]
        for group, ledger, seed in zip(self._groups, ledgers, seeds, strict=True):
            counter = counters[min(group.arguments)]
            if group.is_visited:  # Otherwise it may be a dense layer, which another step reads.
                counter.count_step()
            backlog = Backlog(
                group.basis, [results[i] for i in group.results], ledger, seed, counter
            )
            for member, result in enumerate(group.results):
                results[result] = Deferred(backlog, member)
            backlog.settle_if_scattered()
        return results

    def lower(self, arrays: list[Any]) -> jax.stages.Lowered:
        return self._jitted.lower(*self._operands(arrays, is_abstract=True))

    def _operands(self, arrays: list[Any], is_abstract: bool) -> list[Any]:
        """The arrays in `_array_order`, each group's ledger, and what each lookup is behind by."""
        ledgers = []
        for group in self._groups:
            table = arrays[group.arguments[0]]
            if type(table) is Deferred and table.is_behind():
                ledgers.append(table.backlog.ledger)
            else:
                ledgers.append(placed_ledger(group.basis, stored(table), is_abstract))
        behind = {i: behind_by(arrays[i]) for i in self.read_behind}
        return [*(stored(arrays[i]) for i in self._array_order), *ledgers, behind]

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
        return with_dense_loops(self.interpretation, self._donated)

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
    def _jitted(self) -> Any:
        step, interpretation, groups = self._step, self._program, self._groups
        array_order, result_order = self._array_order, self._result_order
        count = len(array_order)

        def compute(*operands: Any) -> tuple[list[Array], list[Ledger], list[Any]]:
            by_position = dict(zip(array_order, operands, strict=False))
            *ledgers, behind = operands[count:]
            arrays = [by_position[i] for i in range(count)]
            results, ledgers, seeds = interpretation.run(arrays, ledgers, behind)
            return [results[i] for i in result_order], ledgers, seeds

        donated = [k for k, i in enumerate(array_order) if i in self._donated]
        donated += [count + k for k, group in enumerate(groups) if self._is_donated(group)]
        in_shardings = [step.in_shardings[i] for i in array_order] + [None] * (len(groups) + 1)
        out_shardings = [step.out_shardings[i] for i in result_order], None, None
        return step.jitted(compute, donated, in_shardings, out_shardings)


def behind_by(array: Deferred) -> Behind:
    """What a step needs to look up rows of an array that is behind."""
    backlog = array.backlog
    assert backlog.ledger is not None
    return Behind(backlog.basis, array.member, tuple(backlog.arrays()), backlog.ledger)
