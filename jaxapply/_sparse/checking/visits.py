"""Finds where a program looks up a few elements of a table, or adds to them."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax

from ..._jaxpr import Equation, shape
from ..obstacles import Cause
from ..profit import cost_of_visits
from ..rules import access_of
from .contents import LOOKUPS, Image, Kind, Site, Table, moved_elements, size
from .walking import Use, walked

_ADDITIONS = "scatter-add", "scatter-sub"
_Hindrance: TypeAlias = tuple[Cause, Site] | None


@dataclass(frozen=True)
class Visit:
    """A lookup in a table, or an addition to some of its elements.

    Attributes:
        places: In how many places it visits the table, or None if that is symbolic.
        share: What it costs, as a share of a pass.
        depth: How many loops around it carry the table.
        hindrance: What is unusual about it, and where, if anything is.
        enclosure: The outermost branch or `shard_map` around it, if any.
    """

    is_lookup: bool
    places: int | None
    share: float
    depth: int
    hindrance: _Hindrance
    enclosure: Site | None


def visits_in(jaxpr: Any) -> dict[Table, list[Visit]]:
    """Each table that a program visits, with the visits of one step: its outermost ones.

    A loop that carries a table is a run of steps, and what comes before or after it is not. Dead
    code counts, since the lookup of a linear loss is dead while its gradient is not.
    """
    found: dict[Table, list[Visit]] = defaultdict(list)
    for use in walked(jaxpr, len(jaxpr.in_avals), keeps_dead_code=True).uses:
        if visited := _by_index(use) or _by_one_hot(use):
            image, visit = visited
            for table in image.tables:
                found[table].append(visit)
    return {table: _outermost(visits) for table, visits in found.items()}


def _outermost(visits: list[Visit]) -> list[Visit]:
    depth = min(x.depth for x in visits)
    return [x for x in visits if x.depth == depth]


def _by_index(use: Use) -> tuple[Image, Visit] | None:
    """The visit of a lookup in a table, or of an addition to it."""
    site, equation = use.site, use.site.equation
    if site.name not in (*LOOKUPS, *_ADDITIONS) or not isinstance(use.contents[0], Image):
        return None
    image, places = use.contents[0], None
    if site.name == "dynamic_slice":
        places = 1
    elif not _is_symbolic(equation):
        places = math.prod(shape(equation.invars[1])[:-1])
    elements = size(moved_elements(equation))
    return image, _visit(use, image, places, elements, _hindrance(site, image))


def _by_one_hot(use: Use) -> tuple[Image, Visit] | None:
    """The visit of a product of a table and a one-hot array, as the lookup that it is."""
    if use.site.name != "dot_general" or Kind.ONE_HOT not in use.contents:
        return None
    side, equation = use.contents.index(Kind.ONE_HOT), use.site.equation
    one_hot, image = use.variables[side], use.contents[1 - side]
    if not isinstance(image, Image):
        return None
    summed = equation.params["dimension_numbers"][0][side]
    places = size(one_hot) // math.prod(shape(one_hot)[i] for i in summed)
    return image, _visit(use, image, places, size(equation.outvars[0]), (Cause.ONE_HOT, use.site))


def _visit(
    use: Use, image: Image, places: int | None, elements: int, hindrance: _Hindrance
) -> Visit:
    return Visit(
        is_lookup=use.site.name not in _ADDITIONS,
        places=None if places is None else places * image.repeats,
        share=cost_of_visits(places or 1, elements) * image.repeats / image.size,
        depth=image.depth,
        hindrance=hindrance,
        enclosure=use.enclosure,
    )


def _is_symbolic(equation: Equation) -> bool:
    sizes = (n for x in (*equation.invars, *equation.outvars) for n in shape(x))
    return any(map(jax.export.is_symbolic_dim, sizes))


def _hindrance(site: Site, image: Image) -> _Hindrance:
    """What is unusual about an access, if anything."""
    if _is_symbolic(site.equation):
        return Cause.SYMBOLIC, site
    if image.moved_by:
        if image.moved_by.name == "broadcast_in_dim":
            return Cause.COPIED_BY_VMAP, image.moved_by
        if image.moved_by.name in ("concatenate", "pad", "slice", "split"):
            return Cause.JOINED, image.moved_by
        return Cause.OTHER_AXIS, image.moved_by
    access = access_of(site.equation)
    return None if access and 2 * access.count <= access.height else (Cause.OTHER_AXIS, site)
