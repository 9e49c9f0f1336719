"""Finds the lookups and the passes of any program, without the help of the analysis.

A *pass* is an equation that reads or makes a value near the size of a table, other than to look up
or write a few of its elements. A sweep is none, since it is a loop of such lookups and writes. So
whatever the analysis has missed shows here, in the program that will really run.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from .._jaxpr import (
    Equation,
    Flat,
    LoopParts,
    Var,
    body,
    branches_that_may_run,
    loop_parts,
    opened,
    shape,
)
from .obstacles import Cause
from .profit import SMALLEST_TABLE, cost_of_visits
from .rules import access_of, rule_of
from .rules.accesses import SCATTERS

_LOOKUPS = "gather", "dynamic_slice"
_WRITES = *SCATTERS, "dynamic_update_slice"
_PRODUCTS = "dot_general", "conv_general_dilated"
# Each of these gives its operands back, in order, without moving their elements.
_FREE = ["reshape", "squeeze", "optimization_barrier", "device_put", "get", "new_ref", "freeze"]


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
    hindrance: tuple[Cause, Site] | None
    enclosure: Site | None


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
    """

    over: Mapping[Table, Sequence[Pass]]
    gradients: Sequence[Site]

    def gradients_like(self, table: Table) -> list[Site]:
        """The `gradients` that have the shape of this table, or of a batch of it."""
        shapes = {x: shape(x.equation.outvars[0]) for x in self.gradients}
        return [x for x, own in shapes.items() if own[-len(table.shape) :] == table.shape]


def visits_in(jaxpr: Any) -> dict[Table, list[Visit]]:
    """Each table that a program visits, with the visits of one step: its outermost ones.

    A loop that carries a table is a run of steps, and what comes before or after it is not. Dead
    code counts, since the lookup of a linear loss is dead while its gradient is not.
    """
    walker = _Walker(keeps_dead_code=True)
    walker.walk_program(jaxpr, len(jaxpr.in_avals))
    outermost = {}
    for table, visits in walker.visits.items():
        depth = min(x.depth for x in visits)
        outermost[table] = [x for x in visits if x.depth == depth]
    return outermost


def passes_in(jaxpr: Any, arguments: int) -> Passes:
    """The passes of a program over its constants, and over so many of its first inputs."""
    walker = _Walker(keeps_dead_code=False)
    results = walker.walk_program(jaxpr, arguments)
    in_place = [x.tables[0] for x in results if isinstance(x, _Image) and x.is_in_place]
    for table in {x for x in in_place if x.position is not None and in_place.count(x) > 1}:
        walker.passes[table].append(Pass(None, 0))
    return Passes(dict(walker.passes), walker.gradients)


@dataclass(frozen=True)
class _Image:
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


class _Kind(Enum):
    """Other values that are worth telling apart."""

    COUNTING = "an iota"
    ONE_HOT = "the comparison of an iota with something else"
    ACTIVATION = "the result of a product or a lookup, in which a lookup is no table's"


_Content: TypeAlias = _Image | _Kind | None


def _size(var: Var) -> int:
    """The number of elements, of which a symbolic axis counts as one."""
    return math.prod(1 if jax.export.is_symbolic_dim(n) else n for n in shape(var))


def _is_symbolic(equation: Equation) -> bool:
    sizes = (n for x in (*equation.invars, *equation.outvars) for n in shape(x))
    return any(map(jax.export.is_symbolic_dim, sizes))


def _new_table(var: Var, position: int | None = None) -> _Image | None:
    if _size(var) < SMALLEST_TABLE or not jnp.issubdtype(var.aval.dtype, jnp.inexact):
        return None
    return _Image((Table(position, shape(var), var.aval.dtype),), _size(var))


def _body_if_large(equation: Equation) -> Any:
    """The jaxpr of a call, unless all its values are far too small to be part of a table."""
    is_large = any(8 * _size(x) >= SMALLEST_TABLE for x in (*equation.invars, *equation.outvars))
    return body(equation) if is_large else None


class _Walker:
    """Follows each table through a program, into every loop, branch and call."""

    def __init__(self, keeps_dead_code: bool) -> None:
        self._keeps_dead_code = keeps_dead_code
        self.visits: dict[Table, list[Visit]] = defaultdict(list)
        self.passes: dict[Table, list[Pass]] = defaultdict(list)
        self.gradients: list[Site] = []

    def walk_program(self, jaxpr: Any, arguments: int) -> list[_Content]:
        inputs = enumerate(opened(jaxpr)[0].invars)
        return self.walk(
            jaxpr, [_new_table(x, i) if i < arguments else None for i, x in inputs], None
        )

    def walk(self, jaxpr: Any, given: Sequence[_Content], enclosure: Site | None) -> list[_Content]:
        """The contents of a jaxpr's results, from those of its inputs."""
        flat = Flat(jaxpr, _body_if_large, keeps_dead_code=self._keeps_dead_code)
        contents: dict[Var, _Content] = {x: _new_table(x) for x in flat.constants}
        contents.update(zip(flat.inputs, given, strict=True))
        for equation in flat.equations:
            callers = flat.callers.get(equation.outvars[0], ()) if equation.outvars else ()
            operands = [contents.get(x) for x in equation.invars]
            results = self._results(Site(equation, callers), operands, enclosure)
            contents.update(zip(equation.outvars, results, strict=False))
        return [contents.get(x) for x in flat.outputs]

    def _results(
        self, site: Site, operands: list[_Content], enclosure: Site | None
    ) -> Sequence[_Content]:
        equation = site.equation
        name = equation.primitive.name
        if loop := loop_parts(equation, operands):
            return self._loop(site, loop, enclosure)
        if name in _LOOKUPS or name in _WRITES:
            return [self._access(site, operands, enclosure)]
        if name == "swap":
            return operands[:1]
        if _is_free(equation):
            pairs = zip(equation.invars, operands, equation.outvars, strict=False)
            return [_after(site, old, x, new, is_free=True) for old, x, new in pairs]
        if body(equation) is None and (branches := _enclosed_jaxprs(equation)):
            return self._enclosed(site, branches, operands, enclosure or site)
        if name != "slice" or 2 * _size(equation.outvars[0]) > _size(equation.invars[0]):
            self._note_passes(site, equation.invars, operands)
        if name in _PRODUCTS:
            self._note_one_hot(site, operands, enclosure)
            return [_Kind.ACTIVATION]
        return [_computed(site, operands, x) for x in equation.outvars]

    def _note_passes(self, site: Site, variables: Sequence[Var], given: Sequence[_Content]) -> None:
        for var, image in zip(variables, given, strict=True):
            if isinstance(image, _Image) and 4 * _size(var) >= image.size:
                for table in image.tables:
                    self.passes[table].append(Pass(site, image.depth))

    def _note_visit(
        self,
        image: _Image,
        is_lookup: bool,
        places: int | None,
        elements: int,
        hindrance: tuple[Cause, Site] | None,
        enclosure: Site | None,
    ) -> None:
        share = cost_of_visits(places or 1, elements) * image.repeats / image.size
        visit = Visit(
            is_lookup, places and places * image.repeats, share, image.depth, hindrance, enclosure
        )
        for table in image.tables:
            self.visits[table].append(visit)

    def _access(self, site: Site, operands: list[_Content], enclosure: Site | None) -> _Content:
        equation, image = site.equation, operands[0]
        name, is_lookup = equation.primitive.name, equation.primitive.name in _LOOKUPS
        is_indexed = name == "gather" or name in SCATTERS
        moved = equation.outvars[0] if is_lookup else equation.invars[2 if is_indexed else 1]
        places = (
            _size(equation.invars[1]) // max(shape(equation.invars[1])[-1], 1) if is_indexed else 1
        )
        self._note_passes(site, equation.invars[1:], operands[1:])
        if isinstance(image, _Image) and (is_lookup or name in ("scatter-add", "scatter-sub")):
            known = None if _is_symbolic(equation) else places
            self._note_visit(
                image, is_lookup, known, _size(moved), _hindrance(site, image), enclosure
            )
        if isinstance(image, _Image) and 2 * _size(moved) > _size(equation.invars[0]):
            self._note_passes(site, equation.invars[:1], operands[:1])
        is_new = image is None and not is_lookup and _new_table(equation.outvars[0])
        if is_new and 2 * _size(moved) <= _size(equation.outvars[0]):
            self.gradients.append(site)
        return _Kind.ACTIVATION if is_lookup else image

    def _note_one_hot(self, site: Site, operands: list[_Content], enclosure: Site | None) -> None:
        """Notes a product of a table and a one-hot array as the lookup that it is."""
        equation = site.equation
        if _Kind.ONE_HOT not in operands or equation.primitive.name != "dot_general":
            return
        side = operands.index(_Kind.ONE_HOT)
        one_hot, image = equation.invars[side], operands[1 - side]
        if isinstance(image, _Image):
            summed = equation.params["dimension_numbers"][0][side]
            places = _size(one_hot) // math.prod(shape(one_hot)[i] for i in summed)
            elements = _size(equation.outvars[0])
            self._note_visit(image, True, places, elements, (Cause.ONE_HOT, site), enclosure)

    def _loop(
        self, site: Site, loop: LoopParts[_Content], enclosure: Site | None
    ) -> list[_Content]:
        variables = loop_parts(site.equation, site.equation.invars)
        assert variables is not None

        def repeated(x: _Content) -> _Content:
            return (
                replace(x, repeats=x.repeats * (loop.rounds or 1)) if isinstance(x, _Image) else x
            )

        def carried(var: Var, start: _Content) -> _Content:
            image = start if isinstance(start, _Image) else _new_table(var)
            if image is None or start is _Kind.ACTIVATION:
                return start
            return replace(image, depth=image.depth + 1, repeats=1, moved_by=None)

        olds = [carried(*pair) for pair in zip(variables.starts, loop.starts, strict=True)]
        inner = enclosure or (site if loop.is_batched else None)
        given = [*map(repeated, loop.constants), *olds, *[None] * len(loop.stacked)]
        results = self.walk(loop.body, given, inner)
        if loop.test:
            self.walk(loop.test, [*loop.test_constants, *olds], inner)
        self._note_passes(site, variables.stacked, loop.stacked)
        stacked_outputs = opened(loop.body)[0].outvars[len(olds) :]
        self._note_passes(site, stacked_outputs, results[len(olds) :])
        if loop.is_batched:  # Each round selects between the old and the new value of each item.
            self._note_passes(site, variables.starts, loop.starts)
        return loop.starts

    def _enclosed(
        self, site: Site, branches: list[Any], operands: list[_Content], enclosure: Site
    ) -> list[_Content]:
        """The results of an equation that runs one of these jaxprs on its last operands."""
        equation = site.equation
        results: list[_Content] = [None] * len(equation.outvars)
        for branch in branches:
            inputs, outputs = opened(branch)[0].invars, opened(branch)[0].outvars
            skipped = len(operands) - len(inputs)
            given = zip(equation.invars[skipped:], operands[skipped:], inputs, strict=True)
            own = self.walk(branch, [_resized(*x) for x in given], enclosure)
            for i, x in enumerate(zip(outputs, own, equation.outvars, strict=True)):
                results[i] = results[i] or _resized(*x)
        return results


def _is_free(equation: Equation) -> bool:
    name = equation.primitive.name
    if name == "convert_element_type":
        return equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype
    if name == "broadcast_in_dim":
        return _size(equation.invars[0]) == _size(equation.outvars[0])
    return name in _FREE or rule_of(equation).is_copy


def _enclosed_jaxprs(equation: Equation) -> list[Any]:
    """The jaxprs that an equation runs on its last operands, unlike the comparison of a `sort`."""

    def fits(jaxpr: Any) -> bool:
        inner = opened(jaxpr)[0]
        if len(inner.invars) > len(equation.invars) or len(inner.outvars) != len(equation.outvars):
            return False
        pairs = zip(inner.invars[::-1], equation.invars[::-1], strict=False)
        return all(len(shape(x)) == len(shape(y)) for x, y in pairs)

    return [x for x in branches_that_may_run(equation) if fits(x)]


def _resized(old: Var, content: _Content, new: Var) -> _Content:
    """A content on the other side of a `shard_map`, where one device sees more or less of it."""
    if not isinstance(content, _Image) or not _size(old):
        return content
    return replace(content, size=max(content.size * _size(new) // _size(old), 1))


def _after(site: Site, old: Var, content: _Content, new: Var, is_free: bool) -> _Content:
    """The content of `new`, which an equation makes of `old`."""
    if not isinstance(content, _Image):
        return content
    keeps_rows = shape(new)[:1] == shape(old)[:1]
    return replace(
        content,
        is_in_place=content.is_in_place and is_free,
        moved_by=content.moved_by or (None if keeps_rows else site),
    )


def _computed(site: Site, operands: list[_Content], result: Var) -> _Content:
    """The content of a result of an equation that is neither an access nor a product."""
    equation = site.equation
    name = equation.primitive.name
    if name == "iota":
        return _Kind.COUNTING
    if name == "eq" and _Kind.COUNTING in operands:
        return _Kind.ONE_HOT
    pairs = list(zip(equation.invars, operands, strict=True))
    large = [(var, x) for var, x in pairs if x is not None and 2 * _size(var) >= _size(result)]
    if any(x is _Kind.ACTIVATION for _, x in large):
        return _Kind.ACTIVATION
    images = [(var, x) for var, x in pairs if isinstance(x, _Image)]
    if not images:
        return operands[0] if len(operands) == 1 else None
    var, image = images[0]
    if name == "concatenate":
        tables = dict.fromkeys(table for _, x in images for table in x.tables)
        image = replace(image, tables=tuple(tables), size=_size(result))
    is_part = name in ("slice", "split", "unstack")
    return (
        _after(site, var, image, result, False)
        if is_part or 4 * _size(result) >= _size(var)
        else None
    )


def _hindrance(site: Site, image: _Image) -> tuple[Cause, Site] | None:
    """What is unusual about an access, if anything."""
    if _is_symbolic(site.equation):
        return Cause.SYMBOLIC, site
    if image.moved_by:
        name = image.moved_by.equation.primitive.name
        if name == "broadcast_in_dim":
            return Cause.COPIED_BY_VMAP, image.moved_by
        if name in ("concatenate", "pad", "slice", "split"):
            return Cause.JOINED, image.moved_by
        return Cause.OTHER_AXIS, image.moved_by
    access = access_of(site.equation)
    return None if access and 2 * access.count <= access.height else (Cause.OTHER_AXIS, site)
