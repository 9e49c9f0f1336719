"""Which terms the idle rows of a table and its slots are made of, whatever their coefficients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from ..._jaxpr import Var, reachable
from .classes import RowClasses
from .coefficients import UNIT, Coefficient
from .formulas import Formula, One, Quotient, RunningMax, Sign, Stored, Term

CONSTANT, LINEAR, MAXIMUM, QUOTIENT, SIGN = "constant", "linear", "maximum", "quotient", "sign"


class Feature(NamedTuple):
    """A term without its scalars, and with a number in place of each array.

    Attributes:
        kind: One of the five names above.
        arrays: For a quotient `m / sqrt(v)` these are `(m, v)`, and for `m / sqrt(max(u, v))` they
            are `(m, v, u)`. For `max(u, v)` they are `(u, v)`.
    """

    kind: str
    arrays: tuple[int, ...]


def linear(number: int) -> Feature:
    """The feature that is the array of this number itself."""
    return Feature(LINEAR, (number,))


Recurrence: TypeAlias = Sequence[Mapping[Feature, tuple[Term, Coefficient]]]
"""What one step does to idle rows: for each array and feature, the term and its coefficient."""


@dataclass(frozen=True)
class RecurrenceBasis:
    """For each array of a group, the features that any run of idle steps can make it of.

    Under Adam, the weights keep a share of themselves and gain a quotient of the two slots, which
    only decay. The coefficients may differ between the `classes` of rows. Steps with the same basis
    can go on from each other's ledger. `kept_above_zero` has the numbers of the arrays that the
    step never rounds to zero.
    """

    features: tuple[tuple[Feature, ...], ...]
    classes: RowClasses
    kept_above_zero: frozenset[int] = frozenset()

    def divides_by(self, number: int) -> bool:
        """Whether a step divides by this array, which must then not be rounded to zero."""
        under_a_root = (x.arrays[1:] for x in self.of_kind(QUOTIENT))
        return number in self.kept_above_zero or any(number in x for x in under_a_root)

    def of_kind(self, *kinds: str) -> list[Feature]:
        return [x for x in self._distinct if x.kind in kinds]

    @cached_property
    def _distinct(self) -> list[Feature]:
        return sorted({x for own in self.features for x in own})


def arrays_in(formula: Formula | None) -> list[Var]:
    """The stored arrays in those terms of a formula that a ledger knows."""
    described = filter(None, map(_described, formula or ()))
    return [array for _, arrays in described for array in arrays]


def _described(term: Term) -> tuple[str, tuple[Var, ...]] | None:
    """The kind of a term's feature and its arrays, or None if a ledger cannot hold it."""
    match term:
        case One():
            return CONSTANT, ()
        case Stored(array):
            return LINEAR, (array,)
        case Sign(m):
            return SIGN, (m,)
        case RunningMax(u, v):
            return MAXIMUM, (u, v)
        case Quotient(Stored(m), root) if isinstance(root.v, Stored):
            return QUOTIENT, (m, root.v.array)
        case Quotient(Stored(m), root) if isinstance(root.v, RunningMax):
            return QUOTIENT, (m, root.v.v, root.v.u)
    return None


def has_two_forms_of_a_term(formula: Formula | None) -> bool:
    """Whether two of its terms differ in their scalars alone, as after two steps of Adam."""
    described = [x for x in map(_described, formula or ()) if x]
    return len(set(described)) < len(described)


def recurrence_of(successors: Mapping[Var, Formula | None]) -> Recurrence | None:
    """The step that gives each array its formula, if a ledger can record it.

    The arrays are numbered in the order in which they are given.
    """
    numbers = {array: i for i, array in enumerate(successors)}
    forms: dict[Feature, Term] = {}
    recurrence = []
    for array, formula in successors.items():
        if formula is None:
            return None
        terms = {}
        for term, coefficient in formula.items():
            described = _described(term)
            if described is None or not numbers.keys() >= set(described[1]):
                return None
            feature = Feature(described[0], tuple(numbers[x] for x in described[1]))
            if forms.setdefault(feature, term) != term or not _may_be_in(array, formula, term):
                return None
            terms[feature] = term, coefficient
        recurrence.append(terms)
    return recurrence


def _may_be_in(array: Var, formula: Formula, term: Term) -> bool:
    """Whether a term may stand in the formula of `array`'s successor."""
    if isinstance(term, RunningMax):
        return term.u is array and formula == {term: UNIT}
    return not (term == Stored(array) and formula[term].is_rounded)


def scalars_inside(term: Term) -> list[Coefficient]:
    """The scalars within a quotient or a maximum, in the order of its notes in a ledger."""
    if isinstance(term, RunningMax):
        return [term.scale]
    if isinstance(term, Quotient):
        return [term.root.scale, term.root.inside, term.eps, *scalars_inside(term.root.v)]
    return []


def basis_of(recurrence: Recurrence, classes: RowClasses) -> RecurrenceBasis | None:
    """The basis that any run of such steps keeps to, if there is one."""

    def made_of(feature: Feature) -> Sequence[Feature]:
        return list(recurrence[feature.arrays[0]]) if feature.kind == LINEAR else []

    features = tuple(tuple(sorted(reachable([linear(i)], made_of))) for i in range(len(recurrence)))
    basis = RecurrenceBasis(features, classes)
    # A sign or a quotient keeps its form only if its arrays do nothing but decay.
    decaying = [i for x in basis.of_kind(SIGN, QUOTIENT) for i in x.arrays[:2]]
    if any(len(features[i]) > 1 for i in decaying):
        return None
    # Under a root nothing is negative, so the largest of `c * v` is the one with the largest `c`.
    maxima = basis.of_kind(MAXIMUM)
    under_a_root = {maximum_in(x) for x in basis.of_kind(QUOTIENT)} - {None}
    each_in_one_array = all(sum(x in own for own in features) == 1 for x in maxima)
    return basis if each_in_one_array and set(maxima) == under_a_root else None


def maximum_in(quotient: Feature) -> Feature | None:
    """The running maximum under the root of a quotient, if it has one."""
    _, v, *u = quotient.arrays
    return Feature(MAXIMUM, (*u, v)) if u else None
