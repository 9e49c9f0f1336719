"""Finds the arrays that fall behind together, and the results that succeed them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from .._jaxpr import Var, dtype, reachable, shape
from .analysis import RowAnalysis
from .ledger import formulas
from .ledger.basis import Recurrence, RecurrenceBasis, arrays_in, basis_of, recurrence_of


@dataclass(frozen=True, eq=False)
class DeferredGroup:
    """Arrays that share a ledger, and whose rows catch up when they are read.

    Attributes:
        arrays: Their variables at the start of a step, or of a round of a loop.
        positions: Where the successor of each lies among the results of that.
        recurrence: What that step does to their idle rows.
    """

    arrays: Sequence[Var]
    positions: Sequence[int]
    recurrence: Recurrence
    basis: RecurrenceBasis


def deferred_group(
    analysis: RowAnalysis, results: Sequence[Var], successors: Mapping[Var, int]
) -> DeferredGroup | None:
    """The group among a family's arrays, if their idle rows can catch up.

    `successors` has the position among the `results` of each array's new value.
    """
    formula = {old: analysis.idle[results[i]].formula for old, i in successors.items()}
    moved = [x for x in successors if formula[x] != formulas.stored(x)]
    arrays = reachable(moved, lambda x: arrays_in(formula.get(x)))  # And those that move them.
    if not arrays or not successors.keys() >= set(arrays):
        return None
    are_floats = all(jnp.issubdtype(dtype(x), jnp.floating) for x in arrays)
    if not are_floats or len({shape(x) for x in arrays}) > 1:
        return None
    recurrence = recurrence_of({x: formula[x] for x in arrays})
    basis = basis_of(recurrence) if recurrence else None
    if recurrence is None or basis is None:
        return None
    return DeferredGroup(arrays, [successors[x] for x in arrays], recurrence, basis)


def paired(
    analysis: RowAnalysis, arguments: Sequence[Var], results: Mapping[int, Var]
) -> dict[Var, int]:
    """For each of a family's `arguments`, the position of the result that succeeds it, if any.

    A computed result succeeds the argument of which its idle rows keep the most. Any other takes
    the first argument like it that is left. A wrong guess costs time, and changes no number.
    """
    shares = [
        (abs(share.known - 1), argument, position)
        for position, result in results.items()
        if result not in arguments
        for argument, share in formulas.linear_part(analysis.idle[result].formula).items()
        if argument in arguments
    ]
    candidates = [
        (argument, position) for _, argument, position in sorted(shares, key=lambda x: x[0])
    ]
    candidates += [(argument, position) for position in results for argument in arguments]
    found: dict[Var, int] = {}
    for argument, position in candidates:
        result = results[position]
        are_alike = (shape(result), dtype(result)) == (shape(argument), dtype(argument))
        if are_alike and argument not in found and position not in found.values():
            found[argument] = position
    return {x: found[x] for x in arguments if x in found}
