"""What a value of a program is to a table, and what an equation makes of that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from ..._jaxpr import Equation, Var, dtype, shape
from ..profit import SMALLEST_TABLE
from ..rules import rule_of
from ..rules.accesses import SCATTERS

LOOKUPS = "gather", "dynamic_slice"
WRITES = *SCATTERS, "dynamic_update_slice"
_PRODUCTS = "dot_general", "conv_general_dilated"
_PARTS = "slice", "split", "unstack"
_FREE = "reshape", "squeeze", "optimization_barrier", "device_put", "get", "new_ref", "freeze"


@dataclass(frozen=True)
class Table:
    """A large array of floats: the argument at a `position`, or else a constant or a loop's own."""

    position: int | None
    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True)
class Site:
    """An equation, and the opened calls that it lay in, innermost first."""

    equation: Equation
    callers: tuple[Equation, ...] = ()

    @property
    def name(self) -> str:
        return self.equation.primitive.name


@dataclass(frozen=True)
class Image:
    """A value that is a table, or is made of one element by element.

    Attributes:
        tables: That table, or those that were joined.
        size: How many elements of it one device sees here.
        depth: How many loops around the value carry the table.
        repeats: How many rounds of the loops that do not carry it see this same value.
        is_in_place: Whether it can lie in the table's own memory.
        moved_by: The first equation that gave its rows other numbers, if any.
    """

    tables: tuple[Table, ...]
    size: int
    depth: int = 0
    repeats: int = 1
    is_in_place: bool = True
    moved_by: Site | None = None


class Kind(Enum):
    """Other values that are worth telling apart."""

    COUNTING = "an iota"
    ONE_HOT = "the comparison of an iota with something else"
    ACTIVATION = "the result of a product or a lookup, in which a lookup is no table's"


Content: TypeAlias = Image | Kind | None


def size(var: Var) -> int:
    """The number of elements, of which a symbolic axis counts as one."""
    return math.prod(1 if jax.export.is_symbolic_dim(n) else n for n in shape(var))


def new_table(var: Var, position: int | None = None) -> Image | None:
    """The image of a variable as a table of its own, if it is a large array of floats."""
    if size(var) < SMALLEST_TABLE or not jnp.issubdtype(dtype(var), jnp.inexact):
        return None
    return Image((Table(position, shape(var), dtype(var)),), size(var))


def moved_elements(access: Equation) -> Var:
    """The elements that a lookup reads, or that a write writes."""
    name = access.primitive.name
    if name in LOOKUPS:
        return access.outvars[0]
    return access.invars[2 if name in SCATTERS else 1]


def is_free(equation: Equation) -> bool:
    """Whether an equation gives its operands back, in order, without moving their elements."""
    name = equation.primitive.name
    if name == "convert_element_type":
        return dtype(equation.invars[0]) == dtype(equation.outvars[0])
    if name == "broadcast_in_dim":
        return size(equation.invars[0]) == size(equation.outvars[0])
    return name in _FREE or rule_of(equation).is_copy


def results_of(site: Site, operands: Sequence[Content]) -> Sequence[Content]:
    """The contents of the results of an equation that runs no program of its own."""
    equation = site.equation
    if site.name in LOOKUPS or site.name in _PRODUCTS:
        return [Kind.ACTIVATION]
    if site.name in WRITES or site.name == "swap":
        return operands[:1]
    if is_free(equation):
        triples = zip(equation.invars, operands, equation.outvars, strict=False)
        return [_renumbered(site, *x) for x in triples]
    return [_computed(site, operands, x) for x in equation.outvars]


def _renumbered(site: Site, old: Var, content: Content, new: Var) -> Content:
    """The content of `old` as that of `new`, noting the equation if the rows are others now."""
    if not isinstance(content, Image) or content.moved_by or shape(new)[:1] == shape(old)[:1]:
        return content
    return replace(content, moved_by=site)


def _computed(site: Site, operands: Sequence[Content], result: Var) -> Content:
    """The content of a result of an equation that is neither free, an access nor a product."""
    if site.name == "iota":
        return Kind.COUNTING
    if site.name == "eq" and Kind.COUNTING in operands:
        return Kind.ONE_HOT
    pairs = list(zip(site.equation.invars, operands, strict=True))
    if any(x is Kind.ACTIVATION and 2 * size(var) >= size(result) for var, x in pairs):
        return Kind.ACTIVATION
    images = [(var, x) for var, x in pairs if isinstance(x, Image)]
    if not images:
        return operands[0] if len(operands) == 1 else None
    var, image = images[0]
    if site.name not in _PARTS and 4 * size(result) < size(var):
        return None  # It is a statistic of the table.
    if site.name == "concatenate":
        tables = dict.fromkeys(table for _, x in images for table in x.tables)
        image = replace(image, tables=tuple(tables), size=size(result))
    return _renumbered(site, var, replace(image, is_in_place=False), result)
