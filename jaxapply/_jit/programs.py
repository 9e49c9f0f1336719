"""A planned step, compiled so that its tables are written in place and may stay behind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax import Array

from .._jaxpr import evaluate
from .._sparse import report
from .._sparse.graph import Graph
from .._sparse.layout import Layout
from .._sparse.ledger import Book
from .._sparse.plan import Outermost, Plan, heights_in
from .._sparse.run import Behind, run
from .advice import PassCounter
from .backlog import Backlog, new_book
from .deferred import Deferred, stored


@dataclass(frozen=True)
class FlatStep:
    """A traced function from a list of arrays to a list of results, with its options.

    Attributes:
        jaxpr: It takes the arrays, and then the `constants` that the function closes over.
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


class _Group(NamedTuple):
    """The arrays of one backlog, by their positions among a step's arrays and its results."""

    layout: Layout
    arrays: list[int]
    results: list[int]
    is_donated: bool


class Program:
    """A step that reads what it can of the arrays at the positions `behind` without a pass.

    Attributes:
        stepped: The positions of the arrays whose successors it leaves behind.
        read_behind: Those of `behind` that it takes as they are, since it only looks up rows.
    """

    def __init__(self, step: FlatStep, behind: frozenset[int]) -> None:
        self._step, count = step, len(step.donated)
        heights = heights_in(step.jaxpr) | {step.jaxpr.in_avals[i].shape[0] for i in behind}
        unchanged = step.handed_back | step.left_in_place
        self._plan = plan = Plan(
            Graph(step.jaxpr, heights), outermost=Outermost(count, behind, frozenset(unchanged))
        )
        position = {x: i for i, x in enumerate(plan.graph.top.inputs)}
        self._groups = []
        for lag in plan.lags[None]:
            arrays = [position[x] for x in lag.arrays]
            # A table needs its slots to catch up, so what is not donated keeps them all alive.
            is_donated = all(step.donated[i] for i in arrays)
            self._groups.append(_Group(lag.layout, arrays, lag.positions, is_donated))
        self.stepped = frozenset(i for group in self._groups for i in group.arrays)
        self.read_behind = frozenset(position[x] for x in plan.read_behind)
        self._looked_up = sorted(position[x] for x in plan.read_behind if plan.graph.users([x]))
        self._in_place = {i: position[x] for i, x in plan.replaced().items() if position[x] < count}
        self._forwarded = {
            result: i
            for result, i in unchanged.items()
            if result not in self._in_place
            and (result in step.left_in_place or i in self.read_behind)
        }

    def takes(self, backlog: Backlog, members: dict[int, int]) -> bool:
        """Whether it can go on from a backlog, of which a call has these members by position."""
        return members.keys() <= self.read_behind or any(
            group.layout == backlog.layout and members == {i: k for k, i in enumerate(group.arrays)}
            for group in self._groups
        )

    def dense_tables(self, names: Sequence[str]) -> str:
        """A text on the tables that step densely, or an empty one."""
        return report.dense_tables(self._plan, report.namer(self._plan, lambda: names))

    def copied_tables(self) -> list[int]:
        """The positions of the arrays that it would write in place if they were donated."""
        return sorted(i for i in self._in_place.values() if not self._step.donated[i])

    def run(self, arrays: list[Any], counters: Sequence[PassCounter]) -> list[Any]:
        """The step's results. Each `Deferred` among the arrays is one that it `takes`."""
        computed, books, seeds = self._compiled(*self._operands(arrays, new_book))
        results: list[Any] = [None] * len(self._step.out_shardings)
        for result, value in zip(self._result_order, computed, strict=True):
            results[result] = value
        for result, i in self._forwarded.items():
            results[result] = arrays[i]
        for group, book, seed in zip(self._groups, books, seeds, strict=True):
            counter = counters[group.arrays[0]]
            counter.count_step()
            backlog = Backlog(
                group.layout, [results[i] for i in group.results], book, seed, counter
            )
            for member, result in enumerate(group.results):
                results[result] = Deferred(backlog, member)
            backlog.settle_if_scattered()
        return results

    def lower(self, arrays: list[Any]) -> jax.stages.Lowered:
        def abstract_book(layout: Layout, table: Any) -> Book:
            return new_book(layout, table, is_abstract=True)

        return self._compiled.lower(*self._operands(arrays, abstract_book))

    def _operands(self, arrays: list[Any], make_book: Callable[[Layout, Any], Book]) -> list[Any]:
        """The arrays in `_array_order`, each group's book, and what each lookup is behind by."""
        books = []
        for group in self._groups:
            table = arrays[group.arrays[0]]
            is_behind = type(table) is Deferred and table.is_behind()
            books.append(
                table.backlog.book if is_behind else make_book(group.layout, stored(table))
            )
        behind = {}
        for i in self._looked_up:
            backlog = arrays[i].backlog
            behind[i] = Behind(backlog.layout, arrays[i].member, backlog.arrays(), backlog.book)
        return [*(stored(arrays[i]) for i in self._array_order), *books, behind]

    @cached_property
    def _donated(self) -> set[int]:
        donated = {i for i, is_donated in enumerate(self._step.donated) if is_donated}
        kept = {i for group in self._groups if not group.is_donated for i in group.arrays}
        return donated - kept - self.read_behind - set(self._forwarded.values())

    @cached_property
    def _overwritten(self) -> dict[int, int]:
        """For each result that is written over a donated array, that array's position.

        JAX gives each result the first donated array of its type that is still free. So these
        come first among both the operands and the results, whatever order the function has.
        """
        pairs = {i: result for result, i in self._in_place.items() if i in self._donated}
        return {result: i for i, result in pairs.items()}

    @cached_property
    def _array_order(self) -> list[int]:
        return list(dict.fromkeys([*self._overwritten.values(), *range(len(self._step.donated))]))

    @cached_property
    def _result_order(self) -> list[int]:
        computed = (i for i in range(len(self._step.out_shardings)) if i not in self._forwarded)
        return list(dict.fromkeys([*self._overwritten, *computed]))

    @cached_property
    def _compiled(self) -> Any:
        step, plan, groups = self._step, self._plan, self._groups
        array_order, result_order = self._array_order, self._result_order
        count = len(array_order)

        def compute(*operands: Any) -> tuple[list[Array], list[Book], list[Any]]:
            by_position = dict(zip(array_order, operands, strict=False))
            arrays = [*(by_position[i] for i in range(count)), *step.constants]
            *books, behind = operands[count:]
            if plan.on_rows:
                results, books, seeds = run(plan, arrays, books, behind)
            else:
                results, seeds = evaluate(step.jaxpr, *arrays), []
            return [results[i] for i in result_order], books, seeds

        donated = [k for k, i in enumerate(array_order) if i in self._donated]
        donated += [count + k for k, group in enumerate(groups) if group.is_donated]
        in_shardings = [step.in_shardings[i] for i in array_order] + [None] * (len(groups) + 1)
        out_shardings = [step.out_shardings[i] for i in result_order], None, None
        return step.jitted(compute, donated, in_shardings, out_shardings)
