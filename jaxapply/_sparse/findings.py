"""Says how each large array that a step looks up is stepped, from the program that was built."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._jaxpr import Var, shape
from .analysis import Family
from .checking import Passes, Site, Table, Visit
from .diagnosis import diagnosed
from .obstacles import Cause
from .planning import RowPlan
from .profit import is_profitable, repays_its_launches
from .rules.rule import is_numeric


@dataclass(frozen=True)
class Finding:
    """How one table is stepped.

    Attributes:
        rows: In how many places a step visits it, or None if that is symbolic.
        catches_up: Whether its idle rows move, and take their missed steps later.
        cause: Why it costs a pass, or None if it is on rows.
        site: The equation to blame for that, if there is one.
    """

    table: Table
    rows: int | None
    catches_up: bool = False
    cause: Cause | None = None
    site: Site | None = None

    @property
    def is_needlessly_dense(self) -> bool:
        return self.cause not in (None, Cause.COVERED, Cause.SMALL, Cause.ONLY_READ)


def findings_of(
    visited: Mapping[Table, Sequence[Visit]], passes: Passes, plan: RowPlan, types: Sequence[Any]
) -> list[Finding]:
    """The findings of a step, from its visits as it was written and its passes as it was built.

    Those alone decide whether a table is on rows. The plan only says why not. In it, the
    arguments may have other shapes than their `types`: a stack is merged, and a device has a part.
    """
    visited = {**_only_seen_by_the_analysis(plan, visited, types), **visited}
    findings = [_finding(table, visited, passes, plan) for table in visited]
    return sorted(findings, key=lambda x: (x.table.position is None, x.table.position or 0))


def _finding(
    table: Table, visited: Mapping[Table, Sequence[Visit]], passes: Passes, plan: RowPlan
) -> Finding:
    visits, gradients = visited[table], passes.gradients_like(table)
    rows = _rows(visits)
    sites = [x.site for x in passes.over.get(table, ()) if x.depth >= visits[0].depth]
    if not sites and _owns_its_gradients(table, list(visited), passes, plan):
        sites = [x for x in gradients if x not in passes.propagated]
    if not sites:
        return Finding(table, rows, _any_catches_up(plan, _families(plan, table)))
    if not _are_few(visits):
        return Finding(table, rows, cause=Cause.COVERED)
    if not repays_its_launches(_size_in(plan, table), plan.platform):
        return Finding(table, rows, cause=Cause.SMALL)
    cause, site = _cause(table, visits, gradients, plan) or _unexplained(sites[0])
    is_trained = bool(gradients) or _may_be_changed(table, visits, plan)
    if is_trained or _is_spent_on_lookups(cause, visits):
        return Finding(table, rows, cause=cause, site=site)
    return Finding(table, rows, cause=Cause.ONLY_READ, site=sites[0])


def _by_kind(visits: Sequence[Visit]) -> list[list[Visit]]:
    """The lookups and the additions. Those are mostly the same rows, so they do not add up."""
    return [[x for x in visits if x.is_lookup is kind] for kind in (True, False)]


def _are_few(visits: Sequence[Visit]) -> bool:
    return all(sum(x.share for x in own) <= 1 for own in _by_kind(visits))


def _rows(visits: Sequence[Visit]) -> int | None:
    if any(x.rows is None for x in visits):
        return None
    return max(sum(x.rows or 0 for x in own) for own in _by_kind(visits))


def _may_be_changed(table: Table, visits: Sequence[Visit], plan: RowPlan) -> bool:
    """Whether it is added to, has a successor among the results, or is an argument that changes."""
    top = plan.analysis.graph.top
    has_a_successor = any(_is_like(plan, x, table) and x not in top.inputs for x in top.outputs)
    if has_a_successor or not all(x.is_lookup for x in visits):
        return True
    if table.position is None:
        return False
    is_carried, is_mutable = visits[0].depth > 0, not is_numeric(top.inputs[table.position])
    return is_carried or is_mutable


def _is_spent_on_lookups(cause: Cause, visits: Sequence[Visit]) -> bool:
    """Whether the pass over an array that is not trained only serves to look up a few rows.

    Otherwise the results need all of it, as the scores of all items do, or it is a batch of inputs.
    """
    if cause in (Cause.FULL_PRODUCT, Cause.LOGGED, Cause.OTHER_AXIS):
        return False
    return cause is Cause.ONE_HOT or not all(x.is_direct for x in visits)


def _is_like(plan: RowPlan, var: Var, table: Table) -> bool:
    """Whether a variable of the plan has as many elements as a table has there."""
    if table.position is None:
        return math.prod(shape(var)) == math.prod(table.shape)
    return shape(var) == shape(plan.analysis.graph.top.inputs[table.position])


def _size_in(plan: RowPlan, table: Table) -> int:
    """How many elements a table has in the plan, which may be that of one device."""
    inputs = plan.analysis.graph.top.inputs
    return math.prod(table.shape if table.position is None else shape(inputs[table.position]))


def _position(plan: RowPlan, source: Var) -> int | None:
    """The position of the argument that a source is, before, in or after its loops."""
    graph = plan.analysis.graph
    origin = graph.origin(source)
    if graph.made_by(origin) == "get":
        origin = graph.operands(origin)[0]  # The mutable array that it is read from.
    return graph.top.inputs.index(origin) if origin in graph.top.inputs else None


def _sources(plan: RowPlan, family: Family) -> list[Var]:
    return [x for x in family.members if x not in plan.analysis.derived]


def _families(plan: RowPlan, table: Table) -> list[Family]:
    """The families that have this table as a source."""

    def is_it(source: Var) -> bool:
        return _is_like(plan, source, table) and _position(plan, source) == table.position

    return [x for x in plan.analysis.families() if any(map(is_it, _sources(plan, x)))]


def _any_catches_up(plan: RowPlan, families: Sequence[Family]) -> bool:
    deferred = (x for own in plan.groups.values() for group in own for x in group.arrays)
    return any(plan.analysis.family[x] in families for x in deferred)


def _only_seen_by_the_analysis(
    plan: RowPlan, visited: Mapping[Table, Sequence[Visit]], types: Sequence[Any]
) -> dict[Table, Sequence[Visit]]:
    """The trained tables that are looked up only after a product, or are given their gradient.

    Of the arguments in such a family that the step returns anew, the first is taken for the table.
    A family that is on rows and has none of those has a frozen table, which is its largest source.
    """
    analysis, top = plan.analysis, plan.analysis.graph.top
    returned = {shape(x) for x in top.outputs if x not in top.inputs}
    # An optimizer may keep a gradient apart from its table, and then its slots are no tables.
    apart = {x.shape for x in visited if _is_stepped_apart(plan, x)}
    found: dict[Table, Sequence[Visit]] = {}
    seen = {family for table in visited for family in _families(plan, table)}
    for family in (x for x in analysis.families() if x not in seen):
        kinds = analysis.gradients(family), analysis.lookups_of(family)
        count = max(sum(x.count for x in accesses) for accesses in kinds)
        if not count or not is_profitable(family.head.aval.size, shape(family.head)[0], count):
            continue
        own = sorted(_sources(plan, family), key=lambda x: -x.aval.size)
        renewed = [x for x in own if shape(x) in returned]
        frozen = own[:1] if family in plan.on_rows else []
        sources = {_position(plan, x): x for x in renewed or frozen}
        if trained := [i for i in sources if i is not None and types[i].shape not in apart]:
            position = min(trained)
            depth = 0 if sources[position] in top.inputs else 1
            table = Table(position, types[position].shape, types[position].dtype)
            found[table] = [
                Visit(
                    is_lookup=False,
                    rows=count,
                    share=0,
                    depth=depth,
                    hindrance=None,
                    enclosure=None,
                )
            ]
    return found


def _is_stepped_apart(plan: RowPlan, table: Table) -> bool:
    """Whether the step returns something made of this table, and none of its gradient by rows."""
    analysis, top = plan.analysis, plan.analysis.graph.top
    families = _families(plan, table)
    computed = (x for x in top.outputs if x not in top.inputs)
    is_stepped = any(analysis.family.get(x) in families for x in computed)
    is_dense = plan.on_rows.isdisjoint(families)
    return is_stepped and is_dense and not any(map(analysis.gradients, families))


def _owns_its_gradients(
    table: Table, tables: Sequence[Table], passes: Passes, plan: RowPlan
) -> bool:
    """Whether a whole gradient like this table, which is added to no table, must be its own."""
    alike = [x for x in tables if x.shape == table.shape]
    if any(x in passes.over for x in alike):
        return False
    are_on_rows = [not plan.on_rows.isdisjoint(_families(plan, x)) for x in alike]
    return all(are_on_rows) or not are_on_rows[alike.index(table)]


def _cause(
    table: Table, visits: Sequence[Visit], gradients: Sequence[Site], plan: RowPlan
) -> tuple[Cause, Site | None] | None:
    """Why a table that is looked up in a few places costs a pass, if that can be told."""
    found = _obstacle(table, plan)
    is_understood = any(map(plan.analysis.gradients, _families(plan, table)))
    if found and is_understood and found[0] not in (Cause.NO_RULE, Cause.NEW_ARRAY, Cause.ENCLOSED):
        return found
    for visit in visits:
        if visit.hindrance:
            return visit.hindrance
    for site in gradients:
        if shape(site.equation.outvars[0]) != table.shape:
            return Cause.PER_EXAMPLE, visits[0].site or site
    return found or next(((Cause.ENCLOSED, x.enclosure) for x in visits if x.enclosure), None)


def _obstacle(table: Table, plan: RowPlan) -> tuple[Cause, Site | None] | None:
    """What the plan found in the way of a table or of its gradient, if anything."""
    analysis, own = plan.analysis, _families(plan, table)
    with_a_gradient = [
        family
        for family in analysis.families()
        if any(_is_like(plan, x.table, table) for x in analysis.gradients(family))
    ]
    # Where its gradient lies says most, even if that never meets the table.
    stepping = [x for x in with_a_gradient if x in own]
    apart = [x for x in with_a_gradient if not analysis.lookups_of(x)]
    for family in (*stepping, *apart, *own):
        if family in plan.obstacles:
            return diagnosed(analysis, plan.obstacles[family])
    return None


def _unexplained(site: Site | None) -> tuple[Cause, Site | None]:
    return (Cause.NO_RULE, site) if site else (Cause.RETURNS_MORE, None)
