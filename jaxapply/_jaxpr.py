"""Flattens a jaxpr. This is the one place that knows how the versions of JAX differ."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax.experimental import hijax
from jax.extend import core
from jax.interpreters import xla

Var: TypeAlias = Any
"""A variable of a jaxpr. To JAX's types, an operand may also be a literal."""

Equation: TypeAlias = core.JaxprEqn

# The primitives that only call a jaxpr, each with the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint", "native"), "jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "closed_call"), "call_jaxpr"),
}


def shape(var: Any) -> tuple[int, ...]:
    """The shape of a variable. A token has none, and counts as a scalar."""
    return getattr(var.aval, "shape", ())


def dtype(var: Any) -> Any:
    return var.aval.dtype


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr without the values of its constants, and those values."""
    # JAX 0.10 has a class for each kind, and later versions have one for both.
    inner = jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr
    return inner, getattr(jaxpr, "consts", ())


def evaluate(jaxpr: Any, *operands: Any, constants: Sequence[Any] | None = None) -> list[Any]:
    """The results of a jaxpr, with its own constants or with others."""
    inner, own = opened(jaxpr)
    return jax.core.eval_jaxpr(inner, own if constants is None else constants, *operands)


def is_plain(jaxpr: Any) -> bool:
    """Whether it only makes arrays from arrays: with no effect, and nothing that HiJAX expands."""
    inner = opened(jaxpr)[0]
    ends = *inner.constvars, *inner.invars, *inner.outvars
    arrays = all(isinstance(x.aval, jax.core.ShapedArray) for x in ends)
    return arrays and not inner.effects and not inner.is_high


def body(equation: Equation) -> Any:
    """The jaxpr that an equation stands for, if it is no more than a call. Otherwise None."""
    key = _CALLS.get(equation.primitive.name)
    return equation.params[key] if key else None


def inner_jaxprs(equation: Equation) -> list[Any]:
    """Every jaxpr among an equation's parameters, without its constants."""
    return list(core.jaxprs_in_params(equation.params))


def nested(equations: Iterable[Equation]) -> Iterator[Equation]:
    """The equations, and those inside them at any depth."""
    for equation in equations:
        yield equation
        for jaxpr in inner_jaxprs(equation):
            yield from nested(jaxpr.eqns)


def scan_counts(equation: Equation) -> tuple[int, int]:
    """How many of a scan's operands are constant, and how many after those are carried."""
    if "num_carry" in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constant, carried, _ = equation.params["ft_in"].unpack()
    return len(constant), len(carried)


def bind(equation: Equation, *operands: Any, **changes: Any) -> list[Any]:
    """The results of an equation on these operands, with `changes` to its parameters."""
    params = equation.primitive.get_bind_params(equation.params | changes)
    with equation.ctx.manager:
        results = equation.primitive.bind(*operands, **params)
    return results if equation.primitive.multiple_results else [results]


def current_trace() -> Any:
    """Something that is equal only within one trace."""
    return core.get_opaque_trace_state()


def accept_as_array(
    kind: type, type_of: Callable[[Any], Any], value_of: Callable[[Any], Any]
) -> None:
    """Lets `jit` and the other transformations take a subclass of `jax.Array` as an argument."""
    hijax.register_hitype(kind, type_of)
    xla.canonicalize_dtype_handlers[kind] = value_of


def reachable(starts: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """`starts`, and all that can be reached from them, nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for item in found:
        for x in neighbours(item):
            if x not in seen:
                seen.add(x)
                found.append(x)
    return found


class Flat:
    """A jaxpr as one list of equations, with no literals and no dead code.

    `expand` gives the jaxpr that takes the place of an equation, or None to keep the equation.
    The first inputs may be `given` as variables of another `Flat`.

    Attributes:
        constants: The value of each variable that stands for a literal or a constant.
        maker: The equation that computes each of the other variables, apart from the inputs.
        position: The order in which those are computed.
        callers: For each of those, the expanded equations that it lay in, innermost first.
    """

    def __init__(
        self, jaxpr: Any, expand: Callable[[Equation], Any] = body, given: Sequence[Var] = ()
    ) -> None:
        self.callers: dict[Var, tuple[Equation, ...]] = {}
        self._info = opened(jaxpr)[0].debug_info.with_unknown_names()
        self.constants: dict[Var, Any] = {}
        self.equations: list[Equation] = []
        self.inputs = [*given, *(core.Var(x.aval) for x in opened(jaxpr)[0].invars[len(given) :])]
        self.outputs = self._inline(jaxpr, self.inputs, expand)
        self.equations = _live(self.equations, self.outputs)
        self.maker = {x: equation for equation in self.equations for x in equation.outvars}
        self.position = {x: i for i, x in enumerate(self.maker)}

    def operands(self, var: Var) -> Sequence[Any]:
        return self.maker[var].invars if var in self.maker else ()

    def function(self, equations: list[Equation]) -> Callable[..., Any]:
        """From the inputs to the outputs, by way of these `equations`."""
        inputs = [*self.constants, *self.inputs]
        jaxpr = core.Jaxpr([], inputs, self.outputs, equations, debug_info=self._info)
        return lambda *operands: evaluate(jaxpr, *self.constants.values(), *operands)

    def _inline(
        self, closed: Any, inputs: Sequence[Var], expand: Callable[[Equation], Any], *calls: Any
    ) -> list[Var]:
        jaxpr, constants = opened(closed)
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, constants, strict=True):
            names[var] = self._constant(var, value)

        def read(x: Any) -> Var:
            return self._constant(x, x.val) if isinstance(x, core.Literal) else names[x]

        for old in jaxpr.eqns:
            operands, results = [*map(read, old.invars)], [core.Var(x.aval) for x in old.outvars]
            equation = old.replace(invars=operands, outvars=results)
            if (inner := expand(equation)) is None:
                self.equations.append(equation)
                self.callers.update(dict.fromkeys(results, calls))
            else:
                results = self._inline(inner, operands, expand, equation, *calls)
            names.update(zip(old.outvars, results, strict=True))
        return [read(x) for x in jaxpr.outvars]

    def _constant(self, like: Any, value: Any) -> Var:
        self.constants[var := core.Var(like.aval)] = value
        return var


def _live(equations: Sequence[Equation], outputs: Iterable[Var]) -> list[Equation]:
    needed: set[Any] = set(outputs)
    live = []
    for equation in reversed(equations):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            needed.update(equation.invars)
            live.append(equation)
    return live[::-1]
