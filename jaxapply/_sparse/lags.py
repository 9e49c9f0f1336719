"""Finds the arrays that fall behind together, and the results that replace them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from .._jaxpr import Var, dtype, reachable, shape
from .coefficients import UNIT
from .idle import Formula
from .layout import Layout, Step, arrays_in, layout_of, step_of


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


def moving(formulas: Mapping[Var, Formula]) -> list[Var]:
    """The arrays that need a ledger: those that move, and those that move them."""
    changed = [x for x, formula in formulas.items() if formula != {x: UNIT}]
    return reachable(changed, lambda x: arrays_in(formulas.get(x)))


def followed(formulas: Mapping[Var, Formula], numbers: Mapping[Var, int]) -> Step | None:
    """The step that gives the numbered arrays their formulas, if a ledger can work on them."""
    alike = len({shape(x) for x in numbers}) == 1 and numbers.keys() <= formulas.keys()
    if not alike or not all(jnp.issubdtype(dtype(x), jnp.floating) for x in numbers):
        return None
    return step_of({x: formulas[x] for x in numbers}, numbers)


def predecessors(
    results: Mapping[int, Var], formulas: Mapping[Var, Formula], arguments: Sequence[Var]
) -> dict[int, Var]:
    """For each of a family's `results`, by its position, the argument that it succeeds.

    A computed result succeeds the argument of which its idle rows keep the most. Any other takes
    the first argument like it that is left. A wrong guess costs time and changes no number.
    """

    def are_alike(result: Var, argument: Var) -> bool:
        return (shape(result), dtype(result)) == (shape(argument), dtype(argument))

    shares = [
        (coefficient.known, position, term)
        for position, result in results.items()
        if result not in arguments
        for term, coefficient in (formulas[result] or {}).items()
        if term in arguments
    ]
    shares.sort(key=lambda share: abs(share[0] - 1))
    candidates = [(position, argument) for _, position, argument in shares]
    candidates += [(position, x) for position in results for x in arguments]
    found: dict[int, Var] = {}
    for position, argument in candidates:
        is_free = position not in found and argument not in found.values()
        if is_free and are_alike(results[position], argument):
            found[position] = argument
    return found


def lag_of(formulas: Mapping[Var, Formula], positions: Mapping[Var, int]) -> Lag | None:
    """From the formula and the position of each argument's successor, a lag, if there is one."""
    arrays = moving(formulas)
    step = followed(formulas, {x: i for i, x in enumerate(arrays)})
    layout = step and layout_of(step)
    return Lag(layout, arrays, [positions[x] for x in arrays], step) if layout else None
