"""Finds where a program looks up a few elements of a table, or adds to them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..._jaxpr import Equation, shape
from ..obstacles import Cause
from ..profit import cost_of_visits
from ..rules import access_of
from ..rules.rule import has_fixed_sizes
from .contents import (
    JOINS,
    LOOKUPS,
    PARTS,
    WRITES,
    Image,
    OneHot,
    Site,
    Table,
    accessed_elements,
    count,
    size,
)
from .walking import Use, walked

_ADDITIONS = "scatter-add", "scatter-sub"
_SPARSE_PRODUCTS = "bcoo_dot_general", "bcsr_dot_general"
_Hindrance: TypeAlias = tuple[Cause, Site] | None


@dataclass(frozen=True)
class Visit:
    """A lookup in a table, or an addition to some of its elements.

    Attributes:
        rows: How many rows or other places it visits, or None if that is symbolic.
        share: What it costs, as a share of a pass.
        depth: How many loops around it carry the table.
        hindrance: What is unusual about it, and where, if anything is.
        enclosure: The outermost branch or `shard_map` around it, if any.
        is_direct: Whether it visits the table itself, and not something computed from it.
        site: Its equation, or None if it is only known from its gradient.
    """

    is_lookup: bool
    rows: int | None
    share: float
    depth: int
    hindrance: _Hindrance
    enclosure: Site | None
    is_direct: bool = True
    site: Site | None = None


def visits_in(jaxpr: Any) -> dict[Table, list[Visit]]:
    """Each table that a program visits, with the visits of one step: its outermost ones.

    A loop that carries a table is a run of steps, and what comes before or after it is not. Dead
    code counts, since the lookup of a linear loss is dead while its gradient is not.
    """
    uses = walked(jaxpr, len(jaxpr.in_avals), keeps_dead_code=True).uses
    visits = [(use.site, *found) for use in uses if (found := _visit_of(use))]
    # To take one table out of a stack is no visit, if rows are then looked up in that table.
    on_the_way = {image.moved_by for _, image, _ in visits}
    by_table: dict[Table, list[Visit]] = defaultdict(list)
    for site, image, visit in visits:
        for table in image.tables if site not in on_the_way else ():
            by_table[table].append(visit)
    return {table: _outermost(own) for table, own in by_table.items()}


def _outermost(visits: list[Visit]) -> list[Visit]:
    depth = min(x.depth for x in visits)
    return [x for x in visits if x.depth == depth]


def _visit_of(use: Use) -> tuple[Image, Visit] | None:
    """What an equation visits and how, if it is a visit."""
    image = next((x for x in use.contents if isinstance(x, Image)), None)
    if image is None:
        return None
    if _adds_to_one_long_slice(use.site.equation):
        return None
    if use.site.name in (*LOOKUPS, *_ADDITIONS):
        return (image, _by_index(use, image)) if use.contents[0] is image else None
    picked = _picked_by_a_product(use, image)
    if picked is None:
        return None
    rows, height = picked
    cost = cost_of_visits(rows, rows * image.size // height)
    return image, _visit(use, image, rows, cost, (Cause.ONE_HOT, use.site))


def _adds_to_one_long_slice(equation: Equation) -> bool:
    """Whether it is like `table.at[k:].add(updates[k:])`, which says nothing of the batch."""
    if equation.primitive.name not in _ADDITIONS:
        return False
    is_one_window = len(shape(equation.invars[1])) == 1
    return is_one_window and 2 * size(accessed_elements(equation)) >= size(equation.invars[0])


def _by_index(use: Use, image: Image) -> Visit:
    """The visit of a lookup in a table, or of an addition to it."""
    equation = use.site.equation
    is_a_slice = use.site.name == "dynamic_slice"
    places = 1 if is_a_slice else count(shape(equation.invars[1])[:-1])
    access = access_of(equation)
    rows = access.count if access else places
    cost = cost_of_visits(rows, size(accessed_elements(equation)))
    known_rows = rows if has_fixed_sizes(equation) else None
    return _visit(use, image, known_rows, cost, _hindrance(use.site, image))


def _picked_by_a_product(use: Use, image: Image) -> tuple[int, int] | None:
    """How many rows out of how many a product with a one-hot or a sparse array looks up."""
    name, equation = use.site.name, use.site.equation
    if name in _SPARSE_PRODUCTS and use.contents[-1] is image:
        return size(use.variables[0]), count(shape(use.variables[-1])[:1])
    sides = [(i, x.classes) for i, x in enumerate(use.contents) if isinstance(x, OneHot)]
    if not sides or name not in ("dot_general", "mul"):
        return None
    ((side, classes),) = sides
    one_hot, table = use.variables[side], use.variables[1 - side]
    if name == "dot_general":
        summed = equation.params["dimension_numbers"][0][side]
        picks = [shape(one_hot)[i] for i in summed] == [classes]  # Otherwise it adds up segments.
    else:
        is_a_mask = size(equation.outvars[0]) <= size(table)
        picks = classes in shape(table) and not is_a_mask
    if not picks or not size(one_hot):
        return None
    height = count([classes])
    return size(one_hot) // height, height


def _visit(use: Use, image: Image, rows: int | None, cost: int, hindrance: _Hindrance) -> Visit:
    return Visit(
        is_lookup=use.site.name not in _ADDITIONS,
        rows=None if rows is None else rows * image.repeats,
        share=cost * image.repeats / image.size,
        depth=image.depth,
        hindrance=hindrance,
        enclosure=use.enclosure,
        is_direct=image.is_in_place,
        site=use.site,
    )


def _hindrance(site: Site, image: Image) -> _Hindrance:
    """What is unusual about an access, if anything."""
    if not has_fixed_sizes(site.equation):
        return Cause.SYMBOLIC, site
    if image.moved_by:
        if image.moved_by.name == "broadcast_in_dim":
            return Cause.COPIED_BY_VMAP, image.moved_by
        if image.moved_by.name in (*JOINS, *PARTS, *WRITES, "pad"):
            return Cause.JOINED, image.moved_by
        return Cause.OTHER_AXIS, image.moved_by
    access = access_of(site.equation)
    return None if access and 2 * access.count <= access.height else (Cause.OTHER_AXIS, site)
