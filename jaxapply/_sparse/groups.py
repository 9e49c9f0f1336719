"""Finds the arrays that fall behind together, and the results that succeed them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from .._core.numerics import scalar_dtype
from .._core.rounding import keeps_above_zero
from .._jaxpr import Var, dtype, reachable, shape
from .analysis import RowAnalysis
from .ledger import formulas
from .ledger.basis import (
    Recurrence,
    RecurrenceBasis,
    arrays_in,
    basis_of,
    recurrence_of,
    scalars_inside,
)
from .ledger.classes import RowClasses, Runs
from .profit import SMALLEST_TABLE
from .rules import blocks


@dataclass(frozen=True, eq=False)
class DeferredGroup:
    """Arrays that share a ledger, and whose rows catch up when they are read.

    Attributes:
        arrays: Their variables at the start of a step, or of a round of a loop.
        positions: Where the successor of each lies among the results of that.
        recurrence: What that step does to their idle rows.
        step_key: Equal for groups whose ledgers record the same step, and so can share a history.
    """

    arrays: Sequence[Var]
    positions: Sequence[int]
    recurrence: Recurrence
    basis: RecurrenceBasis
    step_key: Hashable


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
    # In an order that any step with this optimizer shares, which mostly has the table first.
    arrays.sort(key=lambda x: -analysis.order.get(results[successors[x]], -1))
    are_floats = all(jnp.issubdtype(dtype(x), jnp.floating) for x in arrays)
    if not are_floats or len({shape(x) for x in arrays}) > 1:
        return None
    recurrence = recurrence_of({x: formula[x] for x in arrays})
    classes = _classes(analysis, recurrence, arrays[0]) if recurrence else None
    basis = basis_of(recurrence, classes) if recurrence and classes else None
    if recurrence is None or basis is None:
        return None
    roundings = (analysis.graph.rounding_of(results[successors[x]]) for x in arrays)
    kept = frozenset(i for i, call in enumerate(roundings) if call and keeps_above_zero(call))
    basis = replace(basis, kept_above_zero=kept)
    key = _step_key(analysis, recurrence, arrays) if basis.classes.count == 1 else arrays[0]
    return DeferredGroup(arrays, [successors[x] for x in arrays], recurrence, basis, key)


def _step_key(analysis: RowAnalysis, recurrence: Recurrence, arrays: Sequence[Var]) -> Hashable:
    """All that a step's entries in the ledger are computed from, and where they are kept."""
    scalars = tuple(
        (array, feature, x.spelt(analysis.graph.first_equal))
        for array, terms in enumerate(recurrence)
        for feature, (term, share) in terms.items()
        for x in (share, *scalars_inside(term))
    )
    types = [x.aval for x in arrays]
    varying = frozenset(axis for x in types for axis in x.manual_axis_type.varying)
    return scalars, len(arrays), scalar_dtype(types), types[0].sharding.mesh, varying


def _classes(analysis: RowAnalysis, recurrence: Recurrence, table: Var) -> RowClasses | None:
    """The classes of rows that have the same coefficients, unless there are too many."""
    graph, height = analysis.graph, shape(table)[0]
    terms = (pair for own in recurrence for pair in own.values())
    coefficients = (x for term, share in terms for x in (share, *scalars_inside(term)))
    columns = (x for coefficient in coefficients for x in coefficient.variables() if shape(x))

    def is_repeated(var: Var) -> bool:
        return var in graph.maker and blocks.name_of(graph.maker[var]) == blocks.REPEAT

    def is_a_key(var: Var) -> bool:
        """Whether it is known before the step runs which of its rows are equal."""
        return is_repeated(var) or graph.is_static(var)

    def made_of(var: Var) -> list[Var]:
        operands = () if is_a_key(var) else graph.operands(var)
        return [x for x in operands if x in analysis.independent and shape(x)[0] == height]

    keys = []
    for key in filter(is_a_key, reachable(columns, made_of)):
        if is_repeated(key):
            starts = np.arange(0, height, height // shape(graph.operands(key)[0])[0])
            keys.append(Runs(starts, starts))
        else:
            keys += map(Runs.of, graph.static_value(key).reshape(height, -1).T)
    classes = RowClasses.by(keys, height)
    # Each class costs as much to record in a step as a small table does to pass over.
    return classes if classes.count <= max(4, table.aval.size // SMALLEST_TABLE) else None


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
