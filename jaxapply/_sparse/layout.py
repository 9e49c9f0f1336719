"""Which terms the idle rows of a table and its slots are made of, whatever their coefficients."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from .._jaxpr import Var, reachable
from .coefficients import UNIT
from .idle import ONE, Formula, Peak, Quotient, Sign, is_array


class Feature(NamedTuple):
    """A term of a formula, with a number in place of each array."""

    kind: str
    arrays: tuple[int, ...]

    def __str__(self) -> str:
        return "_".join([self.kind, *map(str, self.arrays)])


def array(number: int) -> Feature:
    return Feature("x", (number,))


@dataclass(frozen=True)
class Layout:
    """For each array, by its number, the features that any run of idle steps can make it of.

    Its text is part of the stored state of `catch_up`. For Adam it reads
    `0=quotient_2_3+x_0,2=x_2,3=x_3`: the weights keep a share of themselves and gain a quotient of
    the arrays 2 and 3, which only decay.
    """

    rows: tuple[tuple[int, tuple[Feature, ...]], ...]

    def __str__(self) -> str:
        return ",".join(f"{i}={'+'.join(map(str, features))}" for i, features in self.rows)

    @classmethod
    def parse(cls, text: str) -> "Layout":
        def feature(text: str) -> Feature:
            kind, *arrays = text.split("_")
            return Feature(kind, tuple(map(int, arrays)))

        rows = (row.split("=") for row in text.split(","))
        return cls(tuple((int(i), tuple(map(feature, rest.split("+")))) for i, rest in rows))

    @cached_property
    def features(self) -> dict[int, tuple[Feature, ...]]:
        return dict(self.rows)

    def of_kind(self, *kinds: str) -> list[Feature]:
        return sorted({x for _, features in self.rows for x in features if x.kind in kinds})

    def holds(self, step: "Step") -> bool:
        """Whether a ledger of this layout can record `step`."""
        peaks = {x for terms in step.values() for x in terms if x.kind == "peak"}
        return peaks == set(self.of_kind("peak")) and all(
            terms.keys() <= set(self.features[i]) for i, terms in step.items()
        )


Step = dict[int, dict[Feature, tuple[Any, Any]]]
"""What one step does to idle rows: for each array and feature, the term and its coefficient."""


def step_of(formulas: Mapping[Var, Formula], numbers: Mapping[Var, int]) -> Step | None:
    """The step that gives each array its formula, if those mention only the numbered arrays."""
    step: Step = {}
    terms: dict[Feature, Any] = {}
    for var, formula in formulas.items():
        step[numbers[var]] = {}
        if formula is None:
            return None
        for term, coefficient in formula.items():
            kind, arrays = _parts(term)
            if not numbers.keys() >= set(arrays):
                return None
            feature = Feature(kind, tuple(numbers[x] for x in arrays))
            if terms.setdefault(feature, term) != term or (term is var and coefficient.rough):
                return None
            if kind == "peak" and (term.u is not var or formula != {term: UNIT}):
                return None
            step[numbers[var]][feature] = term, coefficient
    return step


def arrays_in(formula: Formula) -> list[Var]:
    return [x for term in formula or () for x in _parts(term)[1] if is_array(x)]


def _parts(term: Any) -> tuple[str, tuple[Any, ...]]:
    if is_array(term):
        return "x", (term,)
    if isinstance(term, Quotient):
        v = term.root.v
        return "quotient", (term.m, v.v, v.u) if isinstance(v, Peak) else (term.m, v)
    if isinstance(term, Peak):
        return "peak", (term.u, term.v)
    if isinstance(term, Sign):
        return "sign", (term.m,)
    return ("one", ()) if term is ONE else ("unknown", (None,))


def layout_of(step: Step) -> Layout | None:
    """The layout that any run of such steps keeps to, if there is one."""

    def sources(x: Feature) -> Any:
        return step[x.arrays[0]] if x.kind == "x" else ()

    features = {i: tuple(sorted(reachable([array(i)], sources))) for i in sorted(step)}
    layout = Layout(tuple(features.items()))
    divisors = {x.arrays[:0:-1] for x in layout.of_kind("quotient")}
    peaks = {x.arrays for x in layout.of_kind("peak")}
    decaying = [i for x in layout.of_kind("sign", "quotient") for i in x.arrays[:2]]
    # Under a root nothing is negative, so the largest of `c * v` is the one with the largest `c`.
    alone = all(sum(Feature("peak", x) in row for row in features.values()) == 1 for x in peaks)
    fits = alone and peaks == {x for x in divisors if len(x) == 2}
    return layout if fits and all(len(features[i]) == 1 for i in decaying) else None
