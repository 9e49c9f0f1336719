"""Finds the arrays that fall behind together, and the results that replace them."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp

from .._jaxpr import Flat, Var, dtype, reachable, shape
from .coefficients import UNIT, ZERO
from .idle import Formula
from .layout import Layout, Step, arrays_in, layout_of, step_of
from .loops import Loop
from .marks import Mark, Use


class Lag(NamedTuple):
    """Arrays whose rows catch up when they are read.

    Attributes:
        positions: Where the new value of each array lies among the results.
        step: What the step does to their idle rows, or None if it only reads them.
    """

    layout: Layout
    arrays: list[Var]
    positions: list[int]
    step: Step | None


def keeps(formula: Formula, table: Var) -> bool:
    """Whether it keeps most of `table`, as new weights do and an update or a gradient does not."""
    return (formula or {}).get(table, ZERO).known > 0.5


def moving(formulas: Mapping[Var, Formula], first: list[Var]) -> list[Var]:
    """The arrays that need a ledger: the `first`, those that move, and those that move them."""
    changed = [x for x, formula in formulas.items() if formula != {x: UNIT}]
    return reachable(first + changed, lambda x: arrays_in(formulas.get(x)))


def followed(formulas: Mapping[Var, Formula], numbers: Mapping[Var, int]) -> Step | None:
    """The step that gives the numbered arrays their formulas, if a ledger can work on them."""
    alike = len({shape(x) for x in numbers}) == 1 and numbers.keys() <= formulas.keys()
    if not alike or not all(jnp.issubdtype(dtype(x), jnp.floating) for x in numbers):
        return None
    return step_of({x: formulas[x] for x in numbers}, numbers)


def loop_lag(loop: Loop, formulas: Mapping[Var, Formula]) -> Lag | None:
    """From the formulas of what a loop carries of one family, its lag, if it can have one."""
    arrays = moving(formulas, [])
    step = followed(formulas, {x: i for i, x in enumerate(arrays)})
    layout = step and layout_of(step)
    return Lag(layout, arrays, [*map(loop.carries.index, arrays)], step) if layout else None


def marked_lag(mark: Mark, top: Flat, results: Mapping[int, Formula], in_order: bool) -> Lag | None:
    """The same for a mark, from the formulas of its family's results, by their positions.

    If the results are `in_order`, each replaces the argument at its position.
    """
    stamps, (table, *slots) = mark.book[0], mark.arrays
    settles = mark.use is Use.SETTLE
    if all(top.outputs[i] in top.inputs for i in results) and not (settles and results):
        return Lag(mark.layout, mark.arrays, [], None)
    whole = all(top.outputs.count(x) == top.inputs.count(x) == 1 for x in mark.book)
    if settles or not whole or not set(slots) <= set(top.inputs):
        return None
    # The state is returned whole, so a slot lies as far from the stamps as it did before.
    shift = top.outputs.index(stamps) - top.inputs.index(stamps)
    places = [top.inputs.index(x) + shift for x in slots]
    tables = [i for i, x in results.items() if i not in places and keeps(x, table)]
    tables = [top.inputs.index(table)] if in_order else tables
    positions = tables + places
    if len(tables) != 1 or not results.keys() >= set(positions):
        return None
    pairs = list(zip(mark.arrays, positions, strict=True))
    if any(dtype(top.outputs[i]) != dtype(x) for x, i in pairs):
        return None
    numbers = dict(zip(mark.arrays, mark.layout.features, strict=True))
    step = followed({x: results[i] for x, i in pairs}, numbers)
    fits = step and mark.layout.holds(step)
    return Lag(mark.layout, mark.arrays, positions, step) if fits else None
