"""Finds the distinct ids of many tables at once, since an accelerator pays for every launch."""

from collections import defaultdict
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ..._core.repeats import distinct
from ..._jaxpr import Var, reachable
from ..analysis import Family
from ..graph import Block
from .values import Values
from .wanted import WantedRows


def select_together(values: Values, block: Block) -> None:
    """Makes the selections that the block's writes will ask for, with one sort for each size.

    That is only possible for ids that the block could compute before all else.
    """
    alike: dict[tuple[int, int], dict[Family, WantedRows]] = defaultdict(dict)
    inside = set(block.equations)
    for family in filter(values.plan.on_rows.__contains__, values.analysis.families()):
        accesses = dict.fromkeys(values.owners(family.members).values())
        if accesses and all(x.equation in inside and _is_ready(values, x.index) for x in accesses):
            table = family.head.aval
            ids = {x: x.ids([values.whole(x.index)], table) for x in accesses if x.index}
            wanted = values.wanted(family, ids)
            if wanted.may_repeat:
                alike[wanted.count, wanted.room][family] = wanted
    for (_, room), several in alike.items():
        if len(several) > 1:
            stacked = jnp.stack([x.flat() for x in several.values()])
            rows, places = jax.vmap(distinct, (0, None))(stacked, room)
            for i, (family, wanted) in enumerate(several.items()):
                values.remember(family, wanted, wanted.among(rows[i], places[i]))


def _is_ready(values: Values, index: Var | None) -> bool:
    """Whether a value can be computed now, by plain equations that read nothing on rows."""
    graph = values.graph

    def operands(var: Var) -> Sequence[Var]:
        return () if var in values.known else graph.operands(var)

    def is_plain(var: Var) -> bool:
        if values.plan.is_on_rows(var):
            return False
        if var in values.known:
            return True
        maker = graph.maker.get(var)
        return bool(maker and not maker.effects and maker not in graph.loops)

    return index is not None and all(map(is_plain, reachable([index], operands)))
