"""What a value of a program is to a table, and what an equation makes of that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ..._jaxpr import Equation, Var, dtype, is_differentiated, shape
from ..profit import SMALLEST_TABLE
from ..rules import rule_of
from ..rules.windows import SCATTERS

LOOKUPS = "gather", "dynamic_slice"
WRITES = *SCATTERS, "dynamic_update_slice"
PRODUCTS = "dot_general", "conv_general_dilated"
PARTS = "slice", "split", "unstack"
JOINS = "concatenate", "stack"
_FREE = "reshape", "squeeze", "optimization_barrier", "device_put", "get", "new_ref", "freeze"


@dataclass(frozen=True)
class Table:
    """A large array of floats: the argument at a `position`, or else a constant or a loop's own."""

    position: int | None
    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True)
class Site:
    """An equation, and the calls, loops and branches that it lies in, innermost first."""

    equation: Equation
    callers: tuple[Equation, ...] = ()

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def is_differentiated(self) -> bool:
        """Whether it is part of a loss that is differentiated, or of its derivative."""
        return any(map(is_differentiated, (self.equation, *self.callers)))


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


@dataclass(frozen=True)
class Counting:
    """The numbers from 0 up to a `length`, along some axis."""

    length: int


@dataclass(frozen=True)
class OneHot:
    """An array that picks a few of so many `classes`, as `Counting` compared with ids does."""

    classes: int


@dataclass(frozen=True)
class Activation:
    """The result of a product or of a lookup. A lookup in it is no table's."""


Content: TypeAlias = Image | Counting | OneHot | Activation | None


def count(axes: Sequence[int]) -> int:
    """The number of elements along these axes, of which a symbolic one counts as 1."""
    return math.prod(1 if jax.export.is_symbolic_dim(n) else n for n in axes)


def size(var: Var) -> int:
    return count(shape(var))


def new_table(var: Var, position: int | None = None) -> Image | None:
    """The image of a variable as a table of its own, if it is a large array of floats."""
    if size(var) < SMALLEST_TABLE or not jnp.issubdtype(dtype(var), jnp.inexact):
        return None
    return Image((Table(position, shape(var), dtype(var)),), size(var))


def of_constant(var: Var, value: Any) -> Content:
    """The content of a constant, which may be a table or come from `np.arange`."""
    are_integers = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
    if are_integers and value.size > 1 and np.array_equal(value.ravel(), np.arange(value.size)):
        return Counting(value.size)
    return new_table(var)


def accessed_elements(access: Equation) -> Var:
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
    if site.name in LOOKUPS:
        return [_looked_up(site, operands[0])]
    if site.name in PRODUCTS or _finds_quantiles(site):
        return [Activation()] * len(equation.outvars)
    if site.name in WRITES and (copy := _copied_in(site, operands)):
        return [copy]
    if site.name == "scatter" and operands[0] is None and not _is_backward(site):
        return [OneHot(count(shape(equation.outvars[0])[-1:]))]
    if site.name in WRITES or site.name == "swap":
        return operands[:1]
    if is_free(equation):
        triples = zip(equation.invars, operands, equation.outvars, strict=False)
        return [_renumbered(site, *x) for x in triples]
    return [_computed(site, operands, x) for x in equation.outvars]


def _looked_up(site: Site, source: Content) -> Content:
    """The content of a lookup's result. One table of a stack, or most of a table, is still one."""
    result = site.equation.outvars[0]
    is_one_matrix = len(shape(result)) > 2 and shape(result)[0] == 1
    is_most = 2 * size(result) >= size(site.equation.invars[0])
    is_one_table = site.name == "dynamic_slice" and (is_one_matrix or is_most) and new_table(result)
    if isinstance(source, Image) and is_one_table:
        return replace(source, is_in_place=False, moved_by=source.moved_by or site)
    return source if isinstance(source, OneHot) else Activation()


def _copied_in(site: Site, operands: Sequence[Content]) -> Image | None:
    """The content of a new array into which a table is written, as `jnp.insert` does."""
    source, written = operands[0], operands[2 if site.name in SCATTERS else 1]
    if isinstance(source, Image | Activation) or not isinstance(written, Image):
        return None
    holds_all_of_it = size(site.equation.outvars[0]) >= size(accessed_elements(site.equation))
    if not holds_all_of_it or _is_backward(site):
        return None
    return replace(written, is_in_place=False, moved_by=written.moved_by or site)


def _finds_quantiles(site: Site) -> bool:
    """Whether it sorts the rows outside a loss, after which a lookup picks a median or the like."""
    sorts_rows = site.name == "sort" and site.equation.params["dimension"] == 0
    return sorts_rows and not site.is_differentiated


def _is_backward(site: Site) -> bool:
    """Whether it belongs to the backward pass of a derivative."""
    stacks = (str(x.source_info.name_stack) for x in (site.equation, *site.callers))
    return any("transpose(" in x for x in stacks)


def _renumbered(site: Site, old: Var, content: Content, new: Var) -> Content:
    """The content of `old` as that of `new`, noting the equation if the rows are others now."""
    if not isinstance(content, Image) or content.moved_by or shape(new)[:1] == shape(old)[:1]:
        return content
    return replace(content, moved_by=site)


def _computed(site: Site, operands: Sequence[Content], result: Var) -> Content:
    """The content of a result of an equation that is neither free, an access nor a product."""
    if site.name == "iota":
        return Counting(shape(result)[site.equation.params["dimension"]])
    counting = [x for x in operands if isinstance(x, Counting)]
    if site.name == "eq" and counting:
        return OneHot(counting[-1].length)
    pairs = list(zip(site.equation.invars, operands, strict=True))
    if any(isinstance(x, Activation) and 2 * size(var) >= size(result) for var, x in pairs):
        return Activation()
    images = [(var, x) for var, x in pairs if isinstance(x, Image)]
    if not images:
        return operands[0] if len(operands) == 1 else None
    var, image = images[0]
    is_smaller = 4 * size(result) < size(var)
    is_for_each_row = shape(result)[:1] == shape(var)[:1] and 8 * size(result) >= SMALLEST_TABLE
    if is_smaller and not is_for_each_row and site.name not in PARTS:
        return None  # It is a statistic of the table.
    if site.name in JOINS:
        tables = dict.fromkeys(table for _, x in images for table in x.tables)
        image = replace(image, tables=tuple(tables), size=size(result))
    return _renumbered(site, var, replace(image, is_in_place=False), result)
