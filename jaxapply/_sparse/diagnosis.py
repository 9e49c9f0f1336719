"""Works out what an obstacle is in the user's terms, so that the remedy fits the program."""

from collections.abc import Iterable

import jax.numpy as jnp

from .._jaxpr import Equation, Var, dtype, inner_jaxprs, is_differentiated, reachable, shape
from .analysis import Family, RowAnalysis
from .checking import Site
from .ledger import formulas
from .ledger.basis import has_two_forms_of_a_term
from .obstacles import Cause, Obstacle
from .rules import Access, rule_of


def diagnosed(analysis: RowAnalysis, obstacle: Obstacle) -> tuple[Cause, Site | None]:
    """The most specific cause of an obstacle, and the equation to blame."""
    return _Diagnosis(analysis, analysis.family[obstacle.var]).of(obstacle)


class _Diagnosis:
    """Questions about one family."""

    def __init__(self, analysis: RowAnalysis, family: Family) -> None:
        self._analysis, self._graph, self._family = analysis, analysis.graph, family
        blocks = self._graph.blocks()
        self._results = [x for b in blocks for x in b.outputs if analysis.family.get(x) is family]

    def of(self, obstacle: Obstacle) -> tuple[Cause, Site | None]:
        cause, equation = obstacle.cause, obstacle.equation
        if cause is Cause.CANNOT_CATCH_UP:
            cause, equation = self._why_it_cannot_catch_up(obstacle.var)
        elif equation is None:
            equation = self._culprit(obstacle.var)
        elif cause in (Cause.NO_RULE, Cause.NEW_ARRAY) and _encloses(equation):
            cause = Cause.ENCLOSED
        elif cause is Cause.NO_RULE:
            cause = self._why_it_is_read(obstacle.var, equation)
        return cause, self._site(equation) if equation else None

    def _site(self, equation: Equation) -> Site:
        return Site(
            equation, self._graph.callers.get(next(iter(equation.outvars), self._family.head), ())
        )

    def _is_in_the_loss(self, equation: Equation) -> bool:
        return any(map(is_differentiated, (equation, *self._site(equation).callers)))

    def _why_it_is_read(self, var: Var, equation: Equation) -> Cause:
        is_product = equation.primitive.name in ("dot_general", "transpose")
        is_reduction = rule_of(equation).reduction is not None and not is_product
        is_needed = self._trains(equation)
        if self._is_in_the_loss(equation) or (is_product and not is_needed):
            if is_product and self._feeds_a_product(equation):
                return Cause.FULL_PRODUCT
            return (
                Cause.PENALTY
                if is_reduction and not self._is_looked_up(equation)
                else Cause.NO_RULE
            )
        if not is_needed:
            return Cause.LOGGED
        if self._follows_the_update([var]):
            return Cause.TRANSFORMED
        if not is_reduction:
            return Cause.NO_RULE
        return Cause.UPDATE_STATISTIC if self._analysis.writes[var] else Cause.WEIGHT_STATISTIC

    def _why_it_cannot_catch_up(self, var: Var) -> tuple[Cause, Equation | None]:
        formula = {x: self._analysis.idle[x].formula for x in self._results or [var]}
        worst = next((x for x in formula if formula[x] is None), var)
        culprit = self._culprit(worst)
        if any(map(self._is_a_running_total, self._results)):
            return Cause.ACCUMULATES, None
        if any(map(has_two_forms_of_a_term, formula.values())):
            return Cause.SEVERAL_STEPS, self._last_updates()[0] if self._last_updates() else culprit
        if culprit and self._is_in_the_loss(culprit):
            return Cause.PENALTY, culprit
        if culprit and self._follows_the_update(culprit.invars):
            return Cause.TRANSFORMED, culprit
        return Cause.CANNOT_CATCH_UP, culprit

    def _culprit(self, var: Var) -> Equation | None:
        """The first equation on the way to `var` that changes idle rows, or loses track of them."""

        def trouble(x: Var) -> int:
            formula = self._analysis.idle[x].formula
            is_harmless = formulas.constant(formula) is not None or formulas.unchanged(formula)
            if is_harmless or x not in self._analysis.derived:
                return 0
            return 2 if formula is None else 1

        while self._graph.operands(var):
            worst = max(self._graph.operands(var), key=trouble)
            if trouble(worst) < max(trouble(var), 1):
                break
            var = worst
        return self._graph.maker.get(var)

    def _later(self, variables: Iterable[Var]) -> list[Var]:
        """These values, and all that are computed from them."""
        return reachable(
            variables, lambda x: (y for user in self._graph.users(x) for y in user.outvars)
        )

    def _trains(self, equation: Equation) -> bool:
        """Whether some array with a row for each of the table's is computed from its results."""
        outputs = {x for block in self._graph.blocks() for x in block.outputs}
        height = shape(self._family.head)[:1]
        loops = self._graph.loops
        later = reachable(
            equation.outvars,
            lambda x: (
                y for user in self._graph.users(x) if user not in loops for y in user.outvars
            ),
        )
        return any(
            x in outputs and shape(x)[:1] == height and x in self._analysis.family for x in later
        )

    def _feeds_a_product(self, equation: Equation) -> bool:
        users = self._graph.users(equation.outvars[0])
        return any(x.primitive.name == "dot_general" for x in (equation, *users))

    def _is_looked_up(self, equation: Equation) -> bool:
        """Whether rows are looked up in something that is made of its results."""
        tables = {
            x.table for x in self._analysis.lookups.values() if not self._analysis.writes[x.table]
        }
        return not tables.isdisjoint(self._later(equation.outvars))

    def _last_updates(self) -> list[Equation]:
        """The additions of a change to the weights after which no other comes."""
        tables = {self._graph.origin(x.table) for x in self._analysis.lookups_of(self._family)}

        def keeps_the_weights(var: Var) -> bool:
            shares = formulas.linear_part(self._analysis.idle[var].formula)
            return any(
                self._graph.origin(x) in tables and share.known > 0.5 for x, share in shares.items()
            )

        updates = []
        for var in self._family.members:
            how = self._analysis.derived.get(var)
            equation = how.equation if isinstance(how, Access) else how
            if equation is None or equation.primitive.name not in ("add", "sub", "scatter-add"):
                continue
            tall = (x for x in equation.invars if x in self._analysis.family)
            if self._analysis.writes[var] and any(map(keeps_the_weights, tall)):
                updates.append(equation)
        results = {x.outvars[0] for x in updates}
        return [x for x in updates if results.isdisjoint(self._later(x.outvars)[1:])]

    def _follows_the_update(self, variables: Iterable[Var]) -> bool:
        after = self._later(x.outvars[0] for x in self._last_updates())
        return not set(after).isdisjoint(variables)

    def _is_a_running_total(self, result: Var) -> bool:
        """Whether a result is a stored array plus gradients, which a flag now and then resets."""
        formula = self._analysis.idle[result].formula
        arrays = formulas.linear_part(formula)
        if not formula or len(formula) != 1 or not arrays or not self._analysis.writes[result]:
            return False
        is_member = self._analysis.family.__contains__
        earlier = reachable([result], lambda x: filter(is_member, self._graph.operands(x)))
        holders = (x for x in earlier if formulas.linear_part(self._analysis.idle[x].formula))
        return any(self._resets(self._graph.maker[x]) for x in holders if x in self._graph.maker)

    def _resets(self, equation: Equation) -> bool:
        """Whether it multiplies by a traced flag, or picks zero by one."""
        idle = [self._analysis.idle[x] for x in equation.invars]
        if equation.primitive.name == "select_n":
            is_flag = formulas.constant(idle[0].formula) is not None and idle[0].number is None
            return is_flag and any(x.is_zero for x in idle[1:])
        return equation.primitive.name == "mul" and any(map(self._is_a_flag, equation.invars))

    def _is_a_flag(self, var: Var) -> bool:
        """Whether it is a traced boolean scalar, as a number and perhaps subtracted from 1."""

        def before(x: Var) -> Iterable[Var]:
            name = self._graph.maker[x].primitive.name if x in self._graph.maker else ""
            keeps = name in ("convert_element_type", "sub", "broadcast_in_dim")
            return self._graph.operands(x) if keeps else ()

        return any(not shape(x) and dtype(x) == jnp.bool_ for x in reachable([var], before))


def _encloses(equation: Equation) -> bool:
    """Whether it is a branch, a `shard_map` or the like, which runs a program on whole arrays."""
    inputs = (x for jaxpr in inner_jaxprs(equation) for x in (*jaxpr.invars, *jaxpr.outvars))
    return equation.primitive.name != "jit" and any(map(shape, inputs))
