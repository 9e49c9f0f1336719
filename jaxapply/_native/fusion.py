"""Decides which results of a jaxpr each loop writes, and leaves the rest to XLA.

A loop writes only results of the whole jaxpr, over the values that they replace. Whoever needs an
intermediate computes it again, from the nearest results already written. So nothing needs scratch.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._jaxpr import Var, reachable, shape
from .calls import LoopCall
from .graph import Graph
from .moves import Put, Take
from .operations import dtype
from .terms import totals


def with_loops(
    graph: Graph, replaces: Mapping[Var, Var | None], *, in_order: bool = False
) -> Callable[..., Any] | None:
    """The rewrite of a graph, where an output may take the memory of the input it `replaces`.

    With `in_order`, a row that comes again must see what was last put there. That takes one loop
    which does all the work, and without one the result is None.
    """
    replaced = _replaced(graph, replaces)
    rounds, ready = _schedule(graph, replaced)
    sums = totals(graph)

    def cone(results: Sequence[Var]) -> dict[Var, bool]:
        now = rounds[results[0]]
        return graph.cone(results, lambda x: x in replaced and rounds[x] < now)

    def shared(result: Var) -> list[Any]:
        """Results that have one of these in common are written by one loop."""
        if visit := graph.visits.get(result):
            return [(visit.ids, rounds[result])] if isinstance(visit, Put) else []
        return [(x, rounds[result]) for x in cone([result]) if shape(x) == shape(result)]

    # For a lone dense result XLA makes one pass too, and can fuse it with the code around it.
    calls = [
        LoopCall(graph, {x: replaced[x] for x in group}, cone(group), sums)
        for group in _connected(list(replaced), shared)
        if len(group) > 1 or group[0] in graph.visits
    ]
    # A total that XLA needs has a loop of its own, in the place of its equation.
    stored = {x: LoopCall(graph, {x: None}, {x: False}, sums) for x in sums}
    writer = {x: call for call in calls for x in call.results} | stored
    needed = set(
        reachable(graph.outputs, lambda x: writer[x].reads if x in writer else graph.operands(x))
    )
    stored = {x: call for x, call in stored.items() if x in needed}
    read = {x: [y.table] for x, y in graph.moves.items() if x in needed and isinstance(y, Take)}
    read |= {x: call.reads for x, call in stored.items()}
    if not (calls or stored) or (in_order and (read or len(calls) > 1)):
        return None
    timed = []
    for equation in graph.equations:
        if (first := equation.outvars[0]) in stored:
            timed.append((ready[first], stored[first].equations((), False)))
        elif first not in writer and needed.intersection(equation.outvars):
            timed.append((ready[first], [equation]))
    for call in calls:
        # Unless XLA can see that other reads of the tables come first, it copies the tables.
        now, tables = rounds[call.results[0]], set(call.replaced.values())
        earlier = [x for x in read if ready[x] <= now and not tables.isdisjoint(read[x])]
        timed.append((now, call.equations(earlier, in_order)))
    return graph.function([x for _, part in sorted(timed, key=lambda x: x[0]) for x in part])


def _replaced(graph: Graph, replaces: Mapping[Var, Var | None]) -> dict[Var, Var | None]:
    """The results for loops to write, each with the value whose memory it takes, if any."""
    replaced = {x: y.table if isinstance(y, Put) else None for x, y in graph.visits.items()}
    for result, old in replaces.items():
        if result in graph.operations:
            fits = old and (shape(old), dtype(old)) == (shape(result), dtype(result))
            replaced.setdefault(result, old if fits else None)
    # XLA fuses any other result into its user, unless that would need a value that is gone.
    state, gone = set(replaced), set(replaced.values())
    for result in graph.outputs:
        if result in graph.operations and gone & graph.cone([result], state.__contains__).keys():
            replaced.setdefault(result, None)
    return replaced


def _schedule(graph: Graph, written: Mapping[Var, Any]) -> tuple[dict[Var, int], ...]:
    """Loops run in rounds, and between them XLA does what it alone can, such as a reduction.

    Returns the first round in which a loop can compute each value, and the number of rounds that
    must be over before XLA can have it. Tables are written last, so each is visited once.
    """
    rounds: dict[Var, int] = defaultdict(int)
    ready: dict[Var, int] = defaultdict(int)
    last = len(graph.maker)
    for var in graph.maker:
        operands = graph.operands(var)
        rounds[var] = ready[var] = max((ready[x] for x in operands), default=0)
        if var in graph.operations:
            inside = [x for x in operands if x in graph.operations and shape(x) == shape(var)]
            rounds[var] = max(rounds[x] if x in inside else ready[x] for x in operands)
        elif var in written:
            rounds[var] = max(rounds[var], last)
        if var in written:
            ready[var] = rounds[var] + 1
    return rounds, ready


def _connected(items: list[Var], keys: Callable[[Var], list[Any]]) -> list[list[Var]]:
    """`items` in groups, where two that have a key in common are in the same group."""
    links = defaultdict(list)
    for item in items:
        for key in keys(item):
            links[item].append(key)
            links[key].append(item)
    groups, order = [], {item: i for i, item in enumerate(items)}
    for item in items:
        if item in order:
            group = [x for x in reachable([item], links.__getitem__) if x in order]
            groups.append(sorted(group, key=order.pop))
    return groups
