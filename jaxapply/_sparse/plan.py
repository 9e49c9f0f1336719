"""Decides which of a step's tall values are never built, before anything is computed.

A tall value is a source, which exists as a whole array, or it is derived from others row by row.
Those that meet in an equation are a family. A family with a lookup's gradient in it runs on rows,
unless something needs one of its members whole. Then all of it runs as it was written.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from .._jaxpr import Var, nested, opened, reachable, shape
from . import idle
from .access import Access, access
from .bags import bags_in, may_be_a_bag
from .devices import is_explicit
from .graph import Graph
from .lags import Lag, lag_of, predecessors
from .loops import Loop
from .tall import Obstacle, Talls


def gains(table: Var, count: Any) -> bool:
    """Whether visiting so many rows is quicker than a pass over the table, as was measured."""
    size = table.aval.size
    return size >= 2**15 and size >= count * (2 * size // shape(table)[0] + 32)


def heights_in(jaxpr: Any) -> set[int]:
    """The heights of those arrays, given or carried, of which a step may use just a few rows."""
    top = opened(jaxpr)[0]
    equations, given = list(nested(top.eqns)), [*top.constvars, *top.invars]
    for loop in (Loop(x) for x in equations if x.primitive.name in ("scan", "while")):
        given += [*loop.constants, *loop.starts]
    writes = (x for x in map(access, equations) if x and x.writes and gains(x.table, x.count))
    sums = (x.invars[:2] for x in equations if x.primitive.name == "scatter-add")
    heights = {x.height for x in writes}
    heights |= {shape(table)[0] for table, ids in sums if may_be_a_bag(table, ids)}
    return heights & {n for x in given for n in shape(x)[:1]}


class Family(NamedTuple):
    """Tall values that are all on rows or all dense.

    Attributes:
        gradients: The writes that start from zeros, as the gradient of a lookup does.
        gains: Whether those touch so few rows that it is worth running on them.
    """

    members: dict[Var, None]
    gradients: list[Access]
    gains: bool


class Outermost(NamedTuple):
    """What a step may do when it is the whole of a compiled call, whose results can stay behind.

    Attributes:
        count: How many of its inputs are arguments. The rest are closed over.
        behind: The positions of the arguments that are behind, and that it may only look up.
        forwarded: The positions of the results that are arguments, and that it need not compute.
    """

    count: int  # type: ignore[assignment]
    behind: frozenset[int]
    forwarded: frozenset[int]


class Plan(Talls):
    """Which families run on rows, and which of their arrays catch up.

    Attributes:
        families: Each family, by its head: the largest member, whose sharding deals the rows.
        head: The head of each tall value's family.
        bags: For each sum that is the only use of a lookup, that lookup.
        lags: For each loop, and None for the whole step, the arrays that catch up in it.
        on_rows: The members of the families that run on rows.
    """

    def __init__(
        self,
        graph: Graph,
        kept: dict[Var, Var] | None = None,
        ties: Any = (),
        outermost: Outermost | None = None,
    ) -> None:
        super().__init__(graph, kept)
        for pair in ties:  # Values that are one family even if they never meet.
            self._join(*pair)
        self.families: dict[Var, Family] = {}
        self.head: dict[Var, Var] = {}
        for var in self.table:
            if var not in self.head:
                self._gather(var)
        for var in filter(self.derived.__contains__, kept or ()):
            self.writes[var] = self.written(self.families[self.head[var]].members)
        lags: dict[Loop | None, list[Lag]] = {x: self._carried(x) for x in self.loops}
        lags[None] = self._returned(outermost)
        behind = {x for found in lags.values() for lag in found for x in lag.arrays}
        for var, equation in self.stored:
            if self.base(var) in behind:
                self.block([var], "strays", equation)

        wanted = {head for head, family in self.families.items() if family.gradients}
        scopes = [graph.top, *(x.body for x in self.loops)]
        bags = {x: y for scope in scopes for x, y in bags_in(scope).items() if y in self.reads}
        # The dense step would store a bag's rows and their gradient, however small its table is.
        gaining = {self.head[x.invars[0]] for x in bags.values()}
        gaining |= {head for head, family in self.families.items() if family.gains}
        chosen = (x for x in wanted & gaining if not self.obstacle(x))
        self.on_rows = {x for head in chosen for x in self.families[head].members}
        self.read_behind = self._only_looked_up(outermost, lags[None]) if outermost else []
        self.on_rows |= {
            x for var in self.read_behind for x in self.families[self.head[var]].members
        }
        self.bags = {
            total: lookup
            for total, lookup in bags.items()
            if lookup.invars[0] in self.on_rows and total.invars[0] not in self.on_rows
        }
        self.lags = {key: [x for x in lags[key] if x.arrays[0] in self.on_rows] for key in lags}

    def obstacle(self, head: Var) -> Obstacle | None:
        return next((x for var, x in self.obstacles.items() if self.head[var] is head), None)

    def _gather(self, first: Var) -> None:
        members = dict.fromkeys(reachable([first], self.links.__getitem__))
        split = (x for x in members if is_explicit(x) and shape(x) == shape(self.table[x]))
        head = max([*split, *(self.table[x] for x in members)], key=lambda x: x.aval.size)
        if is_explicit(head):  # Only whole rows can be dealt to the devices that own them.
            for x in filter(None, [*self.written(members), *self.reads.values()]):
                if x.table in members and not x.whole_rows:
                    self.block([head], "hides", x.equation)
        made = (self.derived.get(x) for x in members if self.formulas[x] == {})
        count = max(sum(x.count for x in self.writes[var]) for var in members)
        worth = self.kept is not None or gains(head, count)
        self.families[head] = Family(members, [x for x in made if isinstance(x, Access)], worth)
        self.head |= dict.fromkeys(members, head)

    def _carried(self, loop: Loop) -> list[Lag]:
        """Gives a ledger to each family whose idle rows move in this loop."""
        families: dict[Var, dict[Var, Var]] = defaultdict(dict)
        for carry, end, result in zip(loop.carries, loop.ends, loop.results, strict=True):
            if carry in self.table and result not in self.derived:
                families[self.head[carry]][carry] = end
        lags, starts = [], dict(zip(loop.carries, loop.starts, strict=True))
        looked_up = {self.head[x.source] for x in self.reads.values() if x}
        for head, ends in families.items():
            if head not in looked_up and all(self.formulas[starts[x]] == {} for x in ends):
                self.block(ends, "sums", loop.equation)
            lag, formulas = None, {carry: self.formulas[end] for carry, end in ends.items()}
            if any(map(self.moves, ends.values())) and (
                lag := lag_of(formulas, {x: loop.carries.index(x) for x in ends})
            ):
                lags.append(lag)
            rest = [end for carry, end in ends.items() if not lag or carry not in lag.arrays]
            self.store(sorted(rest, key=self._is_followed), loop.equation, "wanders")
        return lags

    def _is_followed(self, var: Var) -> bool:
        return all(map(idle.is_array, self.formulas[var] or [None]))

    def _returned(self, outermost: Outermost | None) -> list[Lag]:
        """Checks the step's results, and gives a ledger to each family that can stay behind."""
        top = self.graph.top
        if outermost is None:
            self.store(top.outputs, None)
            return []
        families: dict[Var, dict[int, Var]] = defaultdict(dict)
        for position, var in enumerate(top.outputs):
            if var in self.table:
                families[self.head[var]][position] = var
        lags, unused = [], self._unused(top.inputs[: outermost.count])
        for head, results in families.items():
            lag = None
            if any(map(self.moves, results.values())):
                given = top.inputs[: outermost.count]
                arguments = [x for x in given if self.head.get(x) is head or x in unused]
                olds = predecessors(results, self.formulas, arguments)
                positions = {x: i for x in arguments for i, old in olds.items() if old is x}
                lag = lag_of(
                    {x: self.formulas[results[i]] for x, i in positions.items()}, positions
                )
            if lag:
                lags.append(lag)
                for var in unused.intersection(lag.arrays):
                    self.head[var], self.families[head].members[var] = head, None
                unused -= set(lag.arrays)
            rest = {i: x for i, x in results.items() if not lag or i not in lag.positions}
            rest = {i: x for i, x in rest.items() if lag or i not in outermost.forwarded}
            self.store(
                sorted(rest.values(), key=self._is_followed), None, "strays" if lag else "wanders"
            )
        return lags

    def _unused(self, arguments: list[Var]) -> set[Var]:
        tall = (x for x in arguments if x in self.table and x not in self.graph.top.outputs)
        return {x for x in tall if not self.links[x] and not self.graph.users([x])}

    def _only_looked_up(self, outermost: Outermost, lags: list[Lag]) -> list[Var]:
        """Those of the arguments that are behind, of which the step needs only a few rows."""
        needed = {self.head[x] for x, _ in self.stored} | {self.head[x.arrays[0]] for x in lags}
        found = []
        for var in (self.graph.top.inputs[i] for i in sorted(outermost.behind)):
            head = self.head[var]
            count = sum(x.count for x in self.reads.values() if x and self.head[x.source] is head)
            if head not in needed and not self.obstacle(head) and count < shape(var)[0]:
                found.append(var)
        return found

    def replaced(self) -> dict[int, Var]:
        """For each result that is written over an argument, by its position, that argument."""
        graph, top = self.graph, self.graph.top
        lags = self.lags[None]
        bases = {i: x for lag in lags for i, x in zip(lag.positions, lag.arrays, strict=True)}
        carried = {
            y
            for loop in self.loops
            for x, y in zip(loop.carries, loop.results, strict=True)
            if x in self.on_rows
        }
        for i, var in enumerate(top.outputs):
            if i not in bases and var not in top.inputs and (var in self.on_rows or var in carried):
                bases[i] = graph.origin(self.base(var))
        return {i: bases[i] for i in sorted(bases) if bases[i] in top.inputs}
