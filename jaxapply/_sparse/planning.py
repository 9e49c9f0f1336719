"""Decides which of a step's tall values are never built, before anything is computed.

A family runs on rows if that spares a pass and nothing needs one of its members whole. Otherwise
all of it runs as it was written.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from .._jaxpr import Equation, Var, reachable, shape
from .analysis import Family, RowAnalysis
from .bags import total_of
from .graph import OpenedLoop
from .groups import DeferredGroup, deferred_group, paired
from .obstacles import Cause, Obstacle
from .profit import FEWEST_UNUSED_ROWS, is_profitable, repays_its_launches
from .rules import Access
from .sharding import is_explicit


@dataclass(frozen=True)
class Goal:
    """What the caller of a step allows. By default it wants every result whole and up to date.

    Attributes:
        may_defer: Its results may stay behind, as those of the outermost `jit` may.
        behind: The positions of arguments that are behind and that it should only look up, each
            with the number of rows that its ledger has.
        forwarded: The positions of results that are arguments, and that the caller can hand on.
        by_hand: The positions of the tables of `update_rows`. They run on rows whatever their size,
            and each result replaces only the written rows of the argument at its position.
        platform: Where it will probably run. A wrong guess costs time, and changes no number.
        splits: For an argument on automatic axes, by position, the entries of its `PartitionSpec`.
        shares_histories: Groups that take the same steps are given ledgers with one history.
    """

    may_defer: bool = False
    behind: Mapping[int, int] = field(default_factory=dict)
    forwarded: frozenset[int] = frozenset()
    by_hand: tuple[int, ...] | None = None
    platform: str = field(default_factory=lambda: jax.default_backend())
    splits: Mapping[int, tuple[Any, ...]] = field(default_factory=dict)
    shares_histories: bool = True


@dataclass(frozen=True, eq=False)
class RowPlan:
    """Which families run on rows, and which of their arrays catch up.

    Attributes:
        on_rows: The families that run on rows.
        obstacles: For each family that cannot, the first thing in its way.
        bases: For a tall value that differs from a source in its written rows alone, that source.
        writes: For each tall value, the writes whose rows must be computed to store it.
        groups: For each loop, and None for the whole step, the arrays that catch up in it.
        read_behind: The positions of those of the goal's `behind` that are only looked up.
        bags: For each sum that is the only use of a lookup, that lookup.
        platform: That of the goal.
        row_axes: The automatic axes over which a family's rows are dealt, where they can be.
    """

    analysis: RowAnalysis
    on_rows: frozenset[Family]
    obstacles: Mapping[Family, Obstacle]
    bases: Mapping[Var, Var]
    writes: Mapping[Var, tuple[Access, ...]]
    groups: Mapping[OpenedLoop | None, Sequence[DeferredGroup]]
    read_behind: frozenset[int]
    bags: Mapping[Equation, Equation]
    platform: str
    row_axes: Mapping[Family, Any]

    def is_on_rows(self, var: Var) -> bool:
        return self.analysis.family.get(var) in self.on_rows

    def is_unbuilt(self, var: Var) -> bool:
        """Whether only some rows of a value are ever computed."""
        return self.is_on_rows(var) and var in self.analysis.derived

    def in_place(self) -> dict[int, int]:
        """For each result that is written over an argument, by position, that argument's."""
        graph = self.analysis.graph
        carried = (x for loop in graph.loops.values() for x in loop.carried)
        after_loops = {x.result for x in carried if self.is_on_rows(x.old)}
        replaced = {
            position: graph.origin(self.bases[var])
            for position, var in enumerate(graph.top.outputs)
            if var in self.bases and (self.is_unbuilt(var) or var in after_loops)
        }
        for group in self.groups[None]:
            replaced.update(zip(group.positions, group.arrays, strict=True))
        arguments = {var: i for i, var in enumerate(graph.top.inputs)}
        return {i: arguments[replaced[i]] for i in sorted(replaced) if replaced[i] in arguments}


def planned(analysis: RowAnalysis, goal: Goal) -> RowPlan:
    return _Planner(analysis, goal).plan()


class _Planner:
    """Finds what else stands in each family's way: how its loops and the step hand it on."""

    def __init__(self, analysis: RowAnalysis, goal: Goal) -> None:
        self._analysis, self._goal, self._graph = analysis, goal, analysis.graph
        self._family = analysis.family
        self._obstacles = list(analysis.obstacles)
        self._stored: list[tuple[Var, Equation | None]] = []
        self._bases = {x: base for x in self._family if (base := analysis.base(x))}
        self._writes = dict(analysis.writes)
        if goal.by_hand is not None:
            self._keep_only_written_rows()

    def plan(self) -> RowPlan:
        analysis, top = self._analysis, self._graph.top
        for var, equation in analysis.stored:
            self._store([var], Cause.CANNOT_CATCH_UP, equation)
        self._check_explicit_axes()
        groups: dict[OpenedLoop | None, dict[Family, DeferredGroup]] = {
            loop: self._groups_in(loop) for loop in self._graph.loops.values()
        }
        groups[None] = self._groups_returned()
        in_groups = {x for own in groups.values() for group in own.values() for x in group.arrays}
        for var, taker in self._stored:
            if self._bases.get(var) in in_groups:
                self._obstacles.append(Obstacle(var, Cause.RETURNS_MORE, taker))
        clans = self._clans()
        obstacles = self._first_obstacles(clans)

        bags = {total: x for x in analysis.lookups if (total := total_of(self._graph, x))}
        with_bags = {self._family[x.invars[0]] for x in bags.values()}
        deferred = {family for own in groups.values() for family in own}
        read_behind = self._read_behind(set(obstacles) | deferred)
        on_rows = {self._family[top.inputs[i]] for i in read_behind}
        wanted = set(self._wanted(deferred)) - set(obstacles)
        for clan in (x for x in clans if not wanted.isdisjoint(x)):
            largest = max(clan, key=lambda x: (x.head.aval.size, self._visits(x)))
            if self._is_profitable(largest, has_bags=not with_bags.isdisjoint(clan)):
                on_rows.update(clan)

        def is_fused(total: Equation, lookup: Equation) -> bool:
            families = [self._family.get(x.invars[0]) for x in (lookup, total)]
            return families[0] in on_rows and families[1] not in on_rows

        return RowPlan(
            analysis=analysis,
            on_rows=frozenset(on_rows),
            obstacles=obstacles,
            bases=self._bases,
            writes=self._writes,
            groups={key: [own[x] for x in own if x in on_rows] for key, own in groups.items()},
            read_behind=read_behind,
            bags={total: lookup for total, lookup in bags.items() if is_fused(total, lookup)},
            platform=self._goal.platform,
            row_axes={x: axes for x in on_rows if (axes := self._automatic_row_axes(x))},
        )

    def _first_obstacles(self, clans: Iterable[list[Family]]) -> dict[Family, Obstacle]:
        """The first thing in the way of each family, or else of another in its clan."""
        obstacles = {self._family[x.var]: x for x in reversed(self._obstacles)}
        for clan in clans:
            if shared := next((obstacles[x] for x in clan if x in obstacles), None):
                obstacles = dict.fromkeys(clan, shared) | obstacles
        return obstacles

    def _clans(self) -> list[list[Family]]:
        """The sets of families between which a gradient moves. All or none of each are on rows."""
        links: dict[Family, list[Family]] = defaultdict(list)
        for write in self._analysis.relocations.values():
            ends = [self._family.get(x) for x in (write.table, *(x.operand for x in write.moves))]
            for family in filter(None, ends):
                links[family] += filter(None, ends)
        clans: dict[Family, list[Family]] = {}
        for family in self._analysis.families():
            if family not in clans:
                clan = reachable([family], links.__getitem__)
                clans |= dict.fromkeys(clan, clan)
        return [clan for family, clan in clans.items() if family is clan[0]]

    def _keep_only_written_rows(self) -> None:
        """Makes each result replace just the written rows of its argument, as `by_hand` asks."""
        top = self._graph.top
        for old, new in zip(top.inputs, top.outputs, strict=False):
            if new in self._analysis.derived and shape(new) == shape(old):
                self._bases[new] = old
                self._writes[new] = self._all_writes(self._family[new])

    def _all_writes(self, family: Family) -> tuple[Access, ...]:
        return tuple(dict.fromkeys(x for var in family.members for x in self._analysis.writes[var]))

    def _wanted(self, deferred: set[Family]) -> list[Family]:
        """The families that would cost a pass as they are written, and use only some rows."""
        analysis = self._analysis
        if self._goal.by_hand is not None:
            return [self._family[self._graph.top.inputs[i]] for i in self._goal.by_hand]

        def is_wanted(family: Family) -> bool:
            lookups = analysis.lookups_of(family)
            looks_up_computed_rows = any(self._has_moving_idle_rows(x.table) for x in lookups)
            if analysis.gradients(family) or looks_up_computed_rows:
                return True
            is_a_table = bool(lookups) or self._has_a_zero_gradient(family)
            if family in deferred:
                return is_a_table or bool(self._all_writes(family))
            # A frozen table, to which an optimizer adds zeros, comes back as it is.
            results = (x for x, _ in self._stored if self._family[x] is family)
            return is_a_table and any(
                x in analysis.derived and not self._writes[x] for x in results
            )

        return [x for x in analysis.families() if is_wanted(x)]

    def _has_a_zero_gradient(self, family: Family) -> bool:
        """Whether an array of zeros goes into it, as for a table that the step does not look up."""
        analysis = self._analysis
        operands = (x for var in family.members for x in self._graph.operands(var))
        zeros = (x for x in operands if x in analysis.independent and analysis.idle[x].is_zero)
        is_tall_enough = shape(family.head)[0] >= FEWEST_UNUSED_ROWS
        return is_tall_enough and any(shape(x) == shape(family.head) for x in zeros)

    def _is_profitable(self, family: Family, has_bags: bool) -> bool:
        size, height = family.head.aval.size, shape(family.head)[0]
        if self._goal.by_hand is not None:
            return True
        # The dense step would store a bag's rows and their gradient, however small its table is.
        is_quicker = has_bags or is_profitable(size, height, self._visits(family))
        return is_quicker and repays_its_launches(size, self._goal.platform)

    def _visits(self, family: Family) -> int:
        """How many rows of a family a step on rows would compute."""
        analysis = self._analysis
        written = max(sum(x.count for x in self._writes[var]) for var in family.members)
        computed = (x for x in analysis.lookups_of(family) if self._has_moving_idle_rows(x.table))
        read = sum(x.count * analysis.repeats[x.equation] for x in computed)
        return written if analysis.gradients(family) else max(written, read)

    def _has_moving_idle_rows(self, var: Var) -> bool:
        """Whether its idle rows are not simply those of a source."""
        return var in self._analysis.derived and var not in self._bases

    def _store(self, variables: Iterable[Var], cause: Cause, taker: Equation | None = None) -> None:
        """These must become whole arrays, for no more than the cost of writing a few rows."""
        for var in variables:
            if var in self._family:
                self._stored.append((var, taker))
            if self._has_moving_idle_rows(var):
                is_gradient = self._analysis.idle[var].is_zero
                self._obstacles.append(
                    Obstacle(var, Cause.RETURNS_GRADIENT if is_gradient else cause)
                )

    def _check_explicit_axes(self) -> None:
        for family in self._analysis.families():
            if is_explicit(family.head):
                parts = self._accesses_to_parts_of_rows(family)
                self._obstacles += [Obstacle(x.table, Cause.OTHER_AXIS, x.equation) for x in parts]

    def _automatic_row_axes(self, family: Family) -> Any:
        """The automatic axes over which all the arguments in a family have their rows, or None."""
        mesh, origins = family.head.aval.sharding.mesh, set(map(self._graph.origin, family.members))
        inputs = enumerate(self._graph.top.inputs)
        found = {self._goal.splits.get(i, (None,))[0] for i, var in inputs if var in origins}
        if len(found) != 1 or mesh.explicit_axes or self._accesses_to_parts_of_rows(family):
            return None
        (axes,) = found
        return axes if set(jax.tree.leaves(axes)) <= set(mesh.auto_axes) else None

    def _accesses_to_parts_of_rows(self, family: Family) -> list[Access]:
        """Only whole rows can be dealt to the devices that own them."""
        accesses = (*self._all_writes(family), *self._analysis.lookups_of(family))
        return [x for x in accesses if not x.takes_whole_rows]

    def _groups_in(self, loop: OpenedLoop) -> dict[Family, DeferredGroup]:
        """Gives a ledger to each family whose idle rows move in this loop."""
        analysis, results = self._analysis, [x.new for x in loop.carried]
        successors: dict[Family, dict[Var, int]] = defaultdict(dict)
        for position, carried in enumerate(loop.carried):
            if carried.old in self._family and carried.result not in analysis.derived:
                successors[self._family[carried.old]][carried.old] = position
        groups = {}
        for family, own in successors.items():
            starts_at_zero = all(analysis.idle[loop.carried[i].start].is_zero for i in own.values())
            if starts_at_zero and not analysis.lookups_of(family):
                self._obstacles += [Obstacle(x, Cause.NOT_A_SUM, loop.equation) for x in own]
            moves = any(self._has_moving_idle_rows(results[i]) for i in own.values())
            group = deferred_group(analysis, results, own) if moves else None
            if group:
                groups[family] = group
            rest = [results[i] for i in own.values() if not group or i not in group.positions]
            self._store(rest, Cause.CANNOT_CATCH_UP, loop.equation)
        return groups

    def _groups_returned(self) -> dict[Family, DeferredGroup]:
        """Checks the step's results, and gives a ledger to each family that can stay behind."""
        top, goal = self._graph.top, self._goal
        by_family: dict[Family, dict[int, Var]] = defaultdict(dict)
        for position, var in enumerate(top.outputs):
            if var in self._family:
                by_family[self._family[var]][position] = var
        # A result may succeed an argument that the step does not read, as "the weights before" do.
        tall = [x for x in top.inputs if x in self._family]
        unread = {x for x in tall if not self._graph.users(x) and x not in top.outputs}
        groups = {}
        for family, results in by_family.items():
            if not any(map(self._has_moving_idle_rows, results.values())):
                computed = (x for i, x in results.items() if i not in goal.forwarded)
                self._store(computed, Cause.RETURNS_MORE)
                continue
            arguments = [x for x in tall if self._family[x] is family or x in unread]
            successors = paired(self._analysis, arguments, results)
            group = deferred_group(self._analysis, top.outputs, successors)
            if group is None:
                extra = (x for i, x in results.items() if i not in successors.values())
                self._store(extra, Cause.RETURNS_MORE)
                self._store(results.values(), Cause.CANNOT_CATCH_UP)
                continue
            extra = (x for i, x in results.items() if i not in group.positions)
            self._store(extra, Cause.RETURNS_MORE)
            if goal.may_defer:
                groups[family] = group
                unread -= set(group.arrays)
            else:
                self._store(results.values(), Cause.MOVES_BETWEEN_CALLS)
        return groups

    def _read_behind(self, unfit: set[Family]) -> frozenset[int]:
        """Those of the arguments that are behind, of which the step needs only some rows."""
        analysis, inputs = self._analysis, self._graph.top.inputs
        unfit = unfit | {self._family[x] for x, _ in self._stored}

        def is_only_looked_up(var: Var, height: int) -> bool:
            if shape(var)[0] != height:  # This step has another idea of what a row is.
                return False
            family = self._family[var]
            count = sum(x.count * analysis.repeats[x.equation] for x in analysis.lookups_of(family))
            return family not in unfit and count < height

        return frozenset(i for i, n in self._goal.behind.items() if is_only_looked_up(inputs[i], n))
