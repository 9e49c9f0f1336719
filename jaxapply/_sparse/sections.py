"""Cuts a function that takes several steps in a Python loop into one section for each step.

Left whole, each step's lookup would compute its rows through all the steps before. Each section is
instead planned like a step of its own, and writes its rows before the next one starts.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

from .._jaxpr import Equation, Var, live
from .analysis import RowAnalysis
from .graph import Block, StepGraph


def sections_of(analysis: RowAnalysis) -> list[StepGraph]:
    """The graph of each section. The results of one are the arguments of the next."""
    graph = analysis.graph
    top, spans = graph.top, _spans(analysis)
    cuts = _cuts(analysis, spans)
    if not cuts:
        return [graph]
    handed_on = [[x for x, span in spans.items() if cut in span] for cut in cuts]
    ends = pairwise([top.inputs, *handed_on, top.outputs])
    places = pairwise([0, *cuts, len(top.equations)])
    sections = []
    for (inputs, outputs), (start, end) in zip(ends, places, strict=True):
        # What depends on no source, such as a mask, is computed again by each section.
        again = [x for x in top.equations[:start] if analysis.independent.intersection(x.outvars)]
        equations = live([*again, *top.equations[start:end]], outputs)
        sections.append(graph.with_top(Block(inputs, equations, outputs)))
    return sections


def _spans(analysis: RowAnalysis) -> dict[Var, range]:
    """For each variable, the places between equations at which it must be handed on."""
    top = analysis.graph.top
    first = dict.fromkeys(top.inputs, 0)
    first |= {x: i + 1 for i, equation in enumerate(top.equations) for x in equation.outvars}
    last = dict.fromkeys(top.outputs, len(top.equations))
    for place, equation in reversed(list(enumerate(top.equations))):
        is_repeated = analysis.independent.intersection(equation.outvars)
        until = max((last.get(x, place) for x in is_repeated), default=place)
        last |= {x: max(last.get(x, 0), until) for x in equation.invars}
    kept = (x for x in first if x in last and x not in analysis.independent)
    return {x: range(first[x], last[x] + 1) for x in kept}


def _cuts(analysis: RowAnalysis, spans: dict[Var, range]) -> list[int]:
    """The places between a gradient and a lookup that depends on it, and leads to another.

    No more tall values may cross a cut than the function was given: its tables and their slots.
    """
    equations: Sequence[Equation] = analysis.graph.top.equations
    places = {equation: i for i, equation in enumerate(equations)}
    changes = [0] * (len(equations) + 2)
    for span in (span for var, span in spans.items() if var in analysis.family):
        changes[span.start] += 1
        changes[span.stop] -= 1
    crossing = list(accumulate(changes))
    gradients = {
        family: sorted(
            places[x.equation] for x in analysis.gradients(family) if x.equation in places
        )
        for family in analysis.families()
    }
    cuts = [0]
    for equation, lookup in analysis.lookups.items():
        place, own = places.get(equation, -1), gradients[analysis.family[lookup.table]]
        earlier = bisect_left(own, place)
        if (
            analysis.writes[lookup.table]
            and 0 < earlier < len(own)
            and own[earlier - 1] >= cuts[-1]
        ):
            cut = min(range(place, own[earlier - 1], -1), key=crossing.__getitem__)
            if crossing[cut] <= crossing[0]:
                cuts.append(cut)
    return cuts[1:]
