"""A `scan` or a `while_loop`, taken apart so that its body can be run in another way."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax
from jax.extend import core

from .._jaxpr import Equation, Flat, Var, evaluate, opened, scan_counts


class Loop:
    """The body reads what is constant through the variables of the program around it.

    Attributes:
        length: The number of rounds, if it is known.
        starts, carries, ends, results: For each carried value, its variable before the loop, at
            the start of a round, at the end of a round and after the loop.
        slices: What a round of a `scan` gets of each stacked input.
        others: The variables whose values it needs, apart from those and the constants.
    """

    def __init__(self, equation: Equation) -> None:
        self.equation, params, operands = equation, equation.params, equation.invars
        self.length: int | None = params.get("length")
        if self.length is None:
            first, count = params["cond_nconsts"], len(equation.outvars)
            last = first + params["body_nconsts"]
            self._jaxpr, self.others = params["body_jaxpr"], operands[:first]
        else:
            first, (last, count) = 0, scan_counts(equation)
            self._jaxpr, self.others = params["jaxpr"], operands[last + count :]
        self.constants, self.starts = operands[first:last], operands[last : last + count]
        self.carries: list[Var] = [core.Var(x.aval) for x in equation.outvars[:count]]
        self.results = equation.outvars[:count]
        stacked = opened(self._jaxpr)[0].invars[len(self.constants) + count :]
        self.slices: list[Var] = [core.Var(x.aval) for x in stacked]

    def flatten(self, expand: Callable[[Equation], Any]) -> None:
        self.body = Flat(self._jaxpr, expand, [*self.constants, *self.carries, *self.slices])
        self.ends = self.body.outputs[: len(self.carries)]

    def tested(self) -> list[Var]:
        """The carried variables on which a `while_loop`'s condition depends."""
        if self.length is not None:
            return []
        test = opened(self.equation.params["cond_jaxpr"])[0]
        used = {id(x) for equation in test.eqns for x in equation.invars}
        pairs = zip(self.carries, test.invars[len(self.others) :], strict=True)
        return [carry for carry, x in pairs if id(x) in used]

    def run(self, step: Callable[..., Any], start: Any, others: Sequence[Array]) -> Any:
        """Loops like `lax.scan`. What is carried is the list of the loop's own values, and more."""
        params = self.equation.params
        if self.length is not None:
            return lax.scan(step, start, others, self.length, params["reverse"], params["unroll"])

        def goes_on(carry: Any) -> Array:
            return evaluate(params["cond_jaxpr"], *others, *carry[0])[0]

        return lax.while_loop(goes_on, lambda carry: step(carry, [])[0], start), []
