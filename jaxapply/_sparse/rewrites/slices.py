"""Turns a long window at a fixed place into a slice, or into a concatenation if it is written.

`zeros.at[1:].set(table)` is then a padded table like any other, and its gradient is a slice.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
from jax import Array, lax

from ..._jaxpr import Equation, Var, shape
from ..graph import StepGraph
from ..rules.windows import Windows, applies_a_function, has_windows
from ..sharding import is_split
from ..survey import TableShapes
from .editing import Replacement, edited

_LONG = 2**8
"""So many rows are too many to visit in each step as if they were a batch."""


def with_slices(graph: StepGraph, shapes: TableShapes) -> StepGraph:
    return edited(graph, partial(_replacement, graph, shapes))


def fixed_span(graph: StepGraph, shapes: TableShapes, equation: Equation) -> range | None:
    """The entries of a table's first axis that an equation reads or writes whole.

    It is None unless they hold many rows, and are the same in every step.
    """
    if not has_windows(equation) or applies_a_function(equation):
        return None
    windows, table = Windows.of(equation), equation.invars[0]
    count, (entries, *entry) = windows.sizes[0], shape(table)
    if is_split(table) or not (graph.is_tall(table) or shapes.is_stack(table)):
        return None
    if windows.batch or shape(windows.values) != (count, *entry):
        return None
    rows = count * shapes.merged(table)[0] // entries
    if rows < _LONG or not all(map(graph.is_static, windows.indices)):
        return None
    indices = np.concatenate([np.ravel(graph.static_value(x)) for x in windows.indices])
    starts = dict(zip(windows.axes, indices.tolist(), strict=True))
    first = starts.pop(0, 0)
    fits = 0 <= first <= entries - count and not any(starts.values())
    return range(first, first + count) if fits else None


def _replacement(graph: StepGraph, shapes: TableShapes, equation: Equation) -> Replacement | None:
    if (span := fixed_span(graph, shapes, equation)) is None:
        return None
    windows, table = Windows.of(equation), equation.invars[0]
    if not windows.is_write:
        return Replacement([], lambda x: [lax.slice_in_dim(x[table], span.start, span.stop)])
    is_set = equation.primitive.name in ("scatter", "dynamic_update_slice")
    if not is_set or not _is_only_looked_up(graph, equation.outvars[0]):
        return None

    def joined(values: Mapping[Var, Array]) -> list[Array]:
        before = lax.slice_in_dim(values[table], 0, span.start)
        after = lax.slice_in_dim(values[table], span.stop, None)
        return [lax.concatenate([x for x in (before, values[windows.values], after) if len(x)], 0)]

    return Replacement([], joined)


def _is_only_looked_up(graph: StepGraph, var: Var) -> bool:
    """A write to an array that has other uses, such as a cache, is cheaper in place."""
    lookups = (x.primitive.name in ("gather", "dynamic_slice") for x in graph.users(var))
    return var not in graph.top.outputs and all(lookups)
