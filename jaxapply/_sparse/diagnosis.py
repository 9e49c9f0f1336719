"""Works out what an obstacle is in the user's terms, so that the remedy fits the program.

The analysis only knows that an equation reads all of a table, or that idle rows move in a way that
has no formula. Whether that is a penalty, a logged norm or a constraint depends on its `Phase`.
"""

from collections.abc import Iterable

import jax.numpy as jnp

from .._jaxpr import Equation, Var, dtype, inner_jaxprs, reachable, shape
from .analysis import RowAnalysis
from .checking import Site
from .graph import StepGraph
from .ledger import formulas
from .ledger.basis import has_two_forms_of_a_term
from .obstacles import Cause, Obstacle
from .phases import Phase, Phases, site_of
from .rules import rule_of
from .rules.rule import Certainty

_Blame = tuple[Cause, Equation | None]


def diagnosed(analysis: RowAnalysis, obstacle: Obstacle) -> tuple[Cause, Site | None]:
    """The most specific cause of an obstacle, and the equation to blame."""
    cause, equation = _blame(analysis, obstacle)
    return cause, site_of(analysis.graph, equation) if equation else None


def _blame(analysis: RowAnalysis, obstacle: Obstacle) -> _Blame:
    var, cause, equation = obstacle.var, obstacle.cause, obstacle.equation
    phases = Phases(analysis, analysis.family[var])
    if cause is Cause.CANNOT_CATCH_UP:
        return _why_it_cannot_catch_up(analysis, phases, var)
    if cause is Cause.RETURNS_GRADIENT and var not in phases.results:
        # It is not returned after all: a loop carries it, as in a line search.
        return Cause.NO_RULE, next((x for stored, x in analysis.stored if stored is var), None)
    if equation is None:
        return cause, _first_to_move_idle_rows(analysis, var)
    if cause in (Cause.NO_RULE, Cause.NEW_ARRAY) and _encloses(equation):
        return Cause.ENCLOSED, equation
    if cause is Cause.NO_RULE:
        cause = _why_it_is_read(analysis, phases, var, equation)
    if cause is Cause.MAY_BE_NAN and phases.of(equation) is Phase.LOSS:
        cause = Cause.NO_RULE  # The loss computes something from all the rows, and looks that up.
    if cause is Cause.UPDATE_STATISTIC and (reset := _reset_of_a_total(analysis, phases.results)):
        return Cause.ACCUMULATES, reset
    return cause, equation


def _why_it_is_read(analysis: RowAnalysis, phases: Phases, var: Var, equation: Equation) -> Cause:
    """The cause of an equation that reads all the rows of `var`."""
    phase = phases.of(equation)
    is_product = _is_a_product(analysis.graph, equation)
    is_statistic = rule_of(equation).reduction is not None and not is_product
    if is_statistic and phase is not Phase.LOSS and _differs_only_by_nan(analysis, var):
        return Cause.MAY_BE_NAN
    if phase is Phase.CONSTRAINT:
        return Cause.TRANSFORMED
    if phase is Phase.OPTIMIZER:
        has_a_gradient_in_it = bool(analysis.writes[var])
        statistic = Cause.UPDATE_STATISTIC if has_a_gradient_in_it else Cause.WEIGHT_STATISTIC
        return statistic if is_statistic else Cause.NO_RULE
    if phases.comes_before_a_lookup(equation):
        return Cause.NO_RULE
    if is_product:
        return Cause.FULL_PRODUCT
    if phase is Phase.LOSS and phases.has_a_dense_gradient():
        return Cause.PENALTY if is_statistic else Cause.NO_RULE
    return Cause.LOGGED if is_statistic or phase is Phase.LOGGING else Cause.NO_RULE


def _why_it_cannot_catch_up(analysis: RowAnalysis, phases: Phases, var: Var) -> _Blame:
    """The cause of idle rows that move, in `var` or its family, in a way that no ledger records."""
    results = phases.results or [var]
    if reset := _reset_of_a_total(analysis, results):
        return Cause.ACCUMULATES, reset
    without_a_formula = (x for x in results if analysis.idle[x].formula is None)
    culprit = _first_to_move_idle_rows(analysis, next(without_a_formula, var))
    if any(has_two_forms_of_a_term(analysis.idle[x].formula) for x in results):
        return Cause.SEVERAL_STEPS, next(iter(phases.last_updates), culprit)
    phase = phases.of(culprit) if culprit else Phase.OPTIMIZER
    causes = {Phase.LOSS: Cause.PENALTY, Phase.CONSTRAINT: Cause.TRANSFORMED}
    return causes.get(phase, Cause.CANNOT_CATCH_UP), culprit


def _first_to_move_idle_rows(analysis: RowAnalysis, var: Var) -> Equation | None:
    """The first equation on the way to `var` that loses track of idle rows, or else moves them."""

    def trouble(x: Var) -> int:
        formula = analysis.idle[x].formula
        is_harmless = formulas.constant(formula) is not None or formulas.unchanged(formula)
        if is_harmless or x not in analysis.derived:
            return 0
        return 2 if formula is None else 1

    graph = analysis.graph
    while graph.operands(var):
        worst = max(graph.operands(var), key=trouble)
        if trouble(worst) < max(trouble(var), 1):
            break
        var = worst
    return graph.maker.get(var)


def _differs_only_by_nan(analysis: RowAnalysis, var: Var) -> bool:
    """Whether its idle rows come from ones that would all be alike, were it not for 0 / 0."""
    culprit = _first_to_move_idle_rows(analysis, var)
    idle = [analysis.idle[x] for x in culprit.invars if x in analysis.family] if culprit else []
    seem_alike = all(formulas.constant(x.formula) is not None for x in idle)
    return seem_alike and any(x.certainty is Certainty.LOOSE for x in idle)


def _encloses(equation: Equation) -> bool:
    """Whether it is a branch, a `shard_map` or the like, which runs a program on whole arrays."""
    ends = (x for jaxpr in inner_jaxprs(equation) for x in (*jaxpr.invars, *jaxpr.outvars))
    return equation.primitive.name != "jit" and any(map(shape, ends))


def _is_a_product(graph: StepGraph, equation: Equation) -> bool:
    """Whether it is a matrix product, or transposes an array for one. An inner product is none."""
    is_transpose = equation.primitive.name == "transpose"
    candidates = graph.users(equation.outvars[0]) if is_transpose else [equation]
    return any(x.primitive.name == "dot_general" and shape(x.outvars[0]) for x in candidates)


def _reset_of_a_total(analysis: RowAnalysis, results: Iterable[Var]) -> Equation | None:
    """If a result is one stored array plus gradients, the equation that now and then zeroes it."""
    graph, idle = analysis.graph, analysis.idle

    def is_a_total(var: Var) -> bool:
        formula = idle[var].formula
        is_one_array = len(formulas.linear_part(formula)) == len(formula or ()) == 1
        return is_one_array and not formulas.unchanged(formula) and bool(analysis.writes[var])

    def before(var: Var) -> Iterable[Var]:
        return (x for x in graph.operands(var) if x in analysis.family)

    earlier = reachable(filter(is_a_total, results), before)
    holders = (x for x in earlier if formulas.linear_part(idle[x].formula) and x in graph.maker)
    return next((graph.maker[x] for x in holders if _resets(analysis, graph.maker[x])), None)


def _resets(analysis: RowAnalysis, equation: Equation) -> bool:
    """Whether it multiplies by a traced flag, or picks zero by one."""
    name = equation.primitive.name
    if name == "select_n":
        choice, *cases = (analysis.idle[x] for x in equation.invars)
        is_traced = formulas.constant(choice.formula) is not None and choice.number is None
        return is_traced and any(x.is_zero for x in cases)
    return name == "mul" and any(_is_a_flag(analysis.graph, x) for x in equation.invars)


def _is_a_flag(graph: StepGraph, var: Var) -> bool:
    """Whether it is a traced boolean scalar, as a number and perhaps subtracted from 1."""

    def before(x: Var) -> Iterable[Var]:
        is_passed_on = graph.made_by(x) in ("convert_element_type", "sub", "broadcast_in_dim")
        return graph.operands(x) if is_passed_on else ()

    return any(not shape(x) and dtype(x) == jnp.bool_ for x in reachable([var], before))
