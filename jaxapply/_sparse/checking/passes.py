"""Finds where a program reads or makes a value near the size of a table."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..._jaxpr import Var, reachable, shape
from .contents import (
    LOOKUPS,
    PRODUCTS,
    WRITES,
    Content,
    Image,
    Site,
    Table,
    accessed_elements,
    is_free,
    new_table,
    size,
)
from .walking import Use, walked


@dataclass(frozen=True)
class Pass:
    """A pass over a table, inside so many loops that carry it. A returned copy has no `site`."""

    site: Site | None
    depth: int


@dataclass(frozen=True)
class Passes:
    """All the passes of a program.

    Attributes:
        over: Those over each table.
        gradients: The equations that write a few rows into a whole new array.
        propagated: Those of them whose result goes on into a product, as an activation's does.
    """

    over: Mapping[Table, Sequence[Pass]]
    gradients: Sequence[Site]
    propagated: Sequence[Site]

    def gradients_like(self, table: Table) -> list[Site]:
        """The `gradients` that have the shape of this table, or of a batch of it."""
        shapes = {x: shape(x.equation.outvars[0]) for x in self.gradients}
        return [x for x, own in shapes.items() if own[-len(table.shape) :] == table.shape]


def passes_in(jaxpr: Any, arguments: int) -> Passes:
    """The passes of a program over its constants, and over so many of its first inputs."""
    walk = walked(jaxpr, arguments, keeps_dead_code=False)
    over: dict[Table, list[Pass]] = defaultdict(list)
    for use in walk.uses:
        for image in _read_whole(use):
            for table in image.tables:
                over[table].append(Pass(use.site, image.depth))
    for table in _returned_twice(walk.results):
        over[table].append(Pass(None, 0))
    gradients = [x.site for x in walk.uses if _makes_a_gradient(x)]
    multiplied = _before_products(walk.uses)
    return Passes(
        dict(over), gradients, [x for x in gradients if x.equation.outvars[0] in multiplied]
    )


def _before_products(uses: Sequence[Use]) -> set[Var]:
    """The operands of products, and the values of the same size from which those are computed."""
    operands = {var: use.variables for use in uses for var in use.site.equation.outvars}
    factors = (var for use in uses if use.site.name in PRODUCTS for var in use.variables)
    return set(reachable(factors, lambda x: (y for y in operands.get(x, ()) if size(y) == size(x))))


def _read_whole(use: Use) -> Iterator[Image]:
    """The operands that are a good part of a table, and of which an equation reads most."""
    if use.site.name == "swap" or is_free(use.site.equation):
        return
    skipped = 1 if _accesses_a_few(use.site) else 0
    for var, image in zip(use.variables[skipped:], use.contents[skipped:], strict=True):
        if isinstance(image, Image) and 4 * size(var) >= image.size:
            yield image


def _accesses_a_few(site: Site) -> bool:
    """Whether it is a lookup, a write or a slice of at most half of its first operand."""
    equation = site.equation
    if site.name == "slice":
        return 2 * size(equation.outvars[0]) <= size(equation.invars[0])
    is_access = site.name in LOOKUPS or site.name in WRITES
    return is_access and 2 * size(accessed_elements(equation)) <= size(equation.invars[0])


def _makes_a_gradient(use: Use) -> bool:
    """Whether it writes a few elements into a large array that is made of no table."""
    if use.site.name not in WRITES or use.contents[0] is not None:
        return False
    return new_table(use.variables[0]) is not None and _accesses_a_few(use.site)


def _returned_twice(results: Sequence[Content]) -> list[Table]:
    """The arguments that several results would lie in, so that all but one are copies."""
    times = Counter(x.tables[0] for x in results if isinstance(x, Image) and x.is_in_place)
    return [table for table, count in times.items() if count > 1 and table.position is not None]
