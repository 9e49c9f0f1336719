"""Turns an update of a long slice of a table into a choice by each row's number.

`table.at[k:].add(updates[k:])` becomes `where(row >= k, table + updates, table)`, and so does a
concatenation of the two parts. The slices are then dead code, and all that is left goes by rows.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._jaxpr import Equation, Var, reachable, shape
from ..graph import StepGraph
from ..rules import rule_of
from ..rules.moves import placements_of
from ..rules.rule import bind_unplaced
from ..rules.windows import Windows
from ..sharding import is_split
from ..survey import TableShapes
from .editing import Replacement, edited
from .slices import fixed_span
from .uniform import Uniforms

_COMBINATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "scatter": lambda _, new: new,
    "dynamic_update_slice": lambda _, new: new,
    "scatter-add": lax.add,
    "scatter-sub": lax.sub,
    "scatter-mul": lax.mul,
}


def with_masks(graph: StepGraph, shapes: TableShapes) -> StepGraph:
    return edited(graph, partial(_replacement, graph, shapes, Uniforms(graph)))


def _replacement(
    graph: StepGraph, shapes: TableShapes, uniforms: Uniforms, equation: Equation
) -> Replacement | None:
    if len(equation.outvars) != 1 or is_split(result := equation.outvars[0]):
        return None
    if not (graph.is_tall(result) or shapes.is_stack(result)):
        return None
    if equation.primitive.name in _COMBINATIONS:
        return _of_a_write(graph, shapes, uniforms, equation)
    return _of_a_join(graph, uniforms, equation)


def _of_a_write(
    graph: StepGraph, shapes: TableShapes, uniforms: Uniforms, write: Equation
) -> Replacement | None:
    if (rows := fixed_span(graph, shapes, write)) is None:
        return None
    table, combine = write.invars[0], _COMBINATIONS[write.primitive.name]
    spread = _Spread(graph, uniforms, Windows.of(write).values, rows, table)

    def chosen(values: Mapping[Var, Array]) -> list[Array]:
        return [_in_rows(rows, combine(values[table], spread.value(values)), values[table])]

    return Replacement(spread.operands(), chosen) if spread.is_possible() else None


def _of_a_join(graph: StepGraph, uniforms: Uniforms, join: Equation) -> Replacement | None:
    """A `concatenate` or a `pad` that puts slices back in their places, or builds a mask."""
    (result,), parts = join.outvars, _joined_parts(join)
    spreads = [_Spread(graph, uniforms, var, rows, result) for var, rows in parts]
    is_a_mask = len(parts) > 1 and all(var in uniforms for var, _ in parts)
    has_a_slice = any(x.slices() for x in spreads)
    if not (is_a_mask or has_a_slice) or not all(x.is_possible() for x in spreads):
        return None

    def chosen(values: Mapping[Var, Array]) -> list[Array]:
        if join.primitive.name == "pad":
            table, others = lax.broadcast(values[join.invars[1]], shape(result)), spreads
        else:
            table, others = spreads[0].value(values), spreads[1:]
        for spread in others:
            table = _in_rows(spread.rows, spread.value(values), table)
        return [table]

    return Replacement([x for spread in spreads for x in spread.operands()], chosen)


def _in_rows(rows: range, inside: Array, outside: Array) -> Array:
    """The array that is `inside` in these rows, and `outside` in the others."""
    ids = lax.broadcasted_iota(jnp.int32, (len(outside), *[1] * (outside.ndim - 1)), 0)
    return jnp.where((ids >= rows.start) & (ids < rows.stop), inside, outside)


def _joined_parts(equation: Equation) -> list[tuple[Var, range]]:
    """Each operand of a `concatenate` or a `pad`, with the rows that it becomes."""
    placements = placements_of(equation) if equation.primitive.name != "slice" else None
    if not placements or any(
        x.placed.step != 1 or len(x.placed) != shape(x.operand)[0] for x in placements
    ):
        return []
    return [(x.operand, x.placed) for x in placements]


class _Spread:
    """An array as tall as `like`, which equals a `part` in these `rows` and is free elsewhere.

    The part must be made element by element of values that are the same for all its rows, of slices
    at those very rows, and of gradients.
    """

    def __init__(
        self, graph: StepGraph, uniforms: Uniforms, part: Var, rows: range, like: Var
    ) -> None:
        self._uniforms = uniforms
        self._graph, self._part, self.rows, self._height = graph, part, rows, shape(like)[0]
        self._members = reachable([part], self._made_of)

    def _made_of(self, var: Var) -> list[Var]:
        maker = self._graph.maker.get(var)
        if maker is None or var in self._uniforms or not rule_of(maker).is_elementwise:
            return []
        return [x for x in maker.invars if shape(x)[:1] == (len(self.rows),)]

    def slices(self) -> list[Var]:
        """The members that are these very rows of an array as tall as the result."""

        def is_in_place(var: Var) -> bool:
            placements = placements_of(self._graph.maker[var]) or []
            return any(
                (x.taken, shape(x.operand)[0]) == (self.rows, self._height) for x in placements
            )

        return [x for x in self._members if self._graph.made_by(x) == "slice" and is_in_place(x)]

    def is_possible(self) -> bool:
        leaves = set(self._members) - set(self.slices())
        return all(
            self._made_of(x) or x in self._uniforms or self._graph.made_by(x) == "scatter-add"
            for x in leaves
        )

    def operands(self) -> list[Var]:
        read = (x for var in self._members for x in self._graph.operands(var))
        return self._uniforms.sources([*self._members, *read])

    def value(self, values: Mapping[Var, Array]) -> Array:
        slices = self.slices()

        @cache
        def spread(var: Var) -> Array:
            row = shape(var)[1:]
            if var in self._uniforms:
                return lax.broadcast(self._uniforms.scalar(var, values), (self._height, *row))
            maker = self._graph.maker[var]
            if var in slices:
                return values[maker.invars[0]]
            if made_of := self._made_of(var):
                operands = [spread(x) if x in made_of else values[x] for x in maker.invars]
                return bind_unplaced(maker, operands)
            around = (self.rows.start, self._height - self.rows.stop, 0)
            return lax.pad(
                values[var], np.zeros((), values[var].dtype), [around, *[(0, 0, 0)] * len(row)]
            )

        return spread(self._part)
