"""Flattens a jaxpr. This is the one place that knows how the versions of JAX differ."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental import hijax
from jax.extend import core, source_info_util
from jax.interpreters import xla

T = TypeVar("T")


class Var(Protocol):
    """A variable of a jaxpr."""

    aval: Any

    def __hash__(self) -> int: ...


class Equation(Protocol):
    """An equation of a jaxpr. In a `Flat`, none of its operands is a literal."""

    primitive: core.Primitive
    params: dict[str, Any]
    invars: list[Var]
    outvars: list[Var]
    effects: Any
    source_info: Any
    ctx: Any

    def replace(self, **changes: Any) -> "Equation": ...


# The primitives that only call a jaxpr, each with the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint", "native"), "jaxpr"),
    **dict.fromkeys(
        ("custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr"), "call_jaxpr"
    ),
}


def new_var(aval: Any) -> Var:
    return core.Var(aval)


def shape(var: Var) -> tuple[int, ...]:
    """The shape of a variable. A token has none, and counts as a scalar."""
    return getattr(var.aval, "shape", ())


def dtype(var: Var) -> Any:
    return var.aval.dtype


def literal(var: Var) -> Any:
    """The value of an operand that is a literal float, or None."""
    is_scalar = isinstance(var, core.Literal) and not shape(var)
    return var.val if is_scalar and jax.dtypes.issubdtype(dtype(var), np.inexact) else None  # type: ignore[attr-defined]


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr without the values of its constants, and those values."""
    # JAX 0.10 has a class for each kind, and later versions have one for both.
    inner = jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr
    return inner, getattr(jaxpr, "consts", ())


def evaluate(jaxpr: Any, *operands: Any, constants: Sequence[Any] | None = None) -> list[Any]:
    """The results of a jaxpr, with its own constants or with others."""
    inner, own = opened(jaxpr)
    return jax.core.eval_jaxpr(inner, own if constants is None else constants, *operands)


def jaxpr_of(function: Callable[..., Any], operands: Sequence[Var]) -> Any:
    """The jaxpr of a function of values like these."""
    return jax.make_jaxpr(function)(*(x.aval for x in operands))


def without_hijax(jaxpr: Any) -> Any:
    """A jaxpr of arrays with HiJAX's primitives expanded, as JAX's upgrade flags make them."""
    inner = opened(jaxpr)[0]
    if not inner.is_high or any(x.aval.is_high for x in (*inner.invars, *inner.outvars)):
        return jaxpr
    return jax.jit(partial(evaluate, jaxpr)).trace(*jaxpr.in_avals).lojax.jaxpr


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


def source_lines(equation: Equation) -> list[str]:
    """The lines of code that were running when an equation was traced, innermost first."""
    return source_info_util.summarize(equation.source_info, 100).splitlines()[::-1]


def at_the_line_of(equation: Equation) -> AbstractContextManager[None]:
    """A block whose equations are traced at this one's line, and under its named scopes."""
    info = equation.source_info
    names = source_info_util.current_name_stack() + info.name_stack
    return source_info_util.user_context(info.traceback, name_stack=names)


def is_differentiated(equation: Equation) -> bool:
    """Whether an equation was traced under `grad`, or is part of a derivative."""
    return "jvp(" in str(equation.source_info.name_stack)


def branches_that_may_run(equation: Equation) -> list[Any]:
    """The `inner_jaxprs`, and of a `platform_dependent` only that for JAX's default platform."""
    platforms = equation.params.get("branches_platforms")
    if not platforms:
        return inner_jaxprs(equation)
    here = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
    pairs = zip(equation.params["branches"], platforms, strict=True)
    return [branch for branch, own in pairs if own is None or here in own][:1]


@dataclass(frozen=True)
class LoopParts(Generic[T]):
    """A `scan` or a `while_loop`, with its operands, or whatever stands for them, sorted by role.

    Attributes:
        constants: What the body reads, and is the same in every round.
        starts: The first value of all that is carried.
        stacked: The arrays of which each round of a `scan` gets a slice.
        test_constants: What only the condition of a `while_loop` reads.
    """

    equation: Equation
    constants: list[T]
    starts: list[T]
    stacked: list[T]
    test_constants: list[T]

    @property
    def body(self) -> Any:
        """The jaxpr from the constants, what is carried and the slices to a round's results."""
        return self.equation.params["body_jaxpr" if self.test else "jaxpr"]

    @property
    def test(self) -> Any:
        """A `while_loop`'s jaxpr from its `test_constants` and what is carried, or None."""
        return self.equation.params.get("cond_jaxpr")

    @property
    def rounds(self) -> int | None:
        """The number of rounds, if it is known before the program runs."""
        length = self.equation.params.get("length")
        return None if length is None or jax.export.is_symbolic_dim(length) else length

    @property
    def is_batched(self) -> bool:
        """Whether it is a `while_loop` under `vmap`, whose items each stop in their own time."""
        return bool(self.test and self.test.out_avals[0].shape)

    def run(
        self, step: Callable[[Any, Any], Any], start: Any, stacked: Any, goes_on: Callable[..., Any]
    ) -> tuple[Any, Any]:
        """Loops in the same way over `step`, which is like the function of a `lax.scan`.

        A `while_loop` asks `goes_on` of what is carried, and stacks None.
        """
        if self.test:
            return lax.while_loop(goes_on, lambda carry: step(carry, [])[0], start), None
        options = {x: self.equation.params[x] for x in ("reverse", "unroll")}
        return lax.scan(step, start, stacked, length=self.rounds, **options)


def loop_parts(equation: Equation, operands: Sequence[T]) -> LoopParts[T] | None:
    """The parts of an equation with these operands, if it is a loop."""
    name, params, given = equation.primitive.name, equation.params, list(operands)
    if name == "while":
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return LoopParts(equation, given[first:last], given[last:], [], given[:first])
    if name != "scan":
        return None
    if "num_carry" in params:
        constant, carried = params["num_consts"], params["num_carry"]
    else:
        constant, carried, _ = map(len, params["ft_in"].unpack())
    last = constant + carried
    return LoopParts(equation, given[:constant], given[constant:last], given[last:], [])


def bind(equation: Equation, *operands: Any, **changes: Any) -> list[Any]:
    """The results of an equation on these operands, with `changes` to its parameters."""
    params = equation.primitive.get_bind_params(equation.params | changes)
    with at_the_line_of(equation), equation.ctx.manager:
        results = equation.primitive.bind(*operands, **params)
    return results if equation.primitive.multiple_results else [results]


def unplaced(equation: Equation) -> dict[str, None]:
    """The changes to an equation's parameters that leave the sharding of its result open."""
    return {key: None for key in ("sharding", "out_sharding") if key in equation.params}


def bind_anywhere(equation: Equation, *operands: Any) -> list[Any]:
    """Like `bind`, for operands that lie on another mesh than the equation's did, or on none."""
    params = equation.primitive.get_bind_params(equation.params | unplaced(equation))
    results = equation.primitive.bind(*operands, **params)
    return results if equation.primitive.multiple_results else [results]


@contextmanager
def outside_all_traces() -> Iterator[None]:
    """A block that computes at once, even under `jit` or `shard_map`, and never checks for NaN."""
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with jax.core.eval_context(), no_mesh, jax.debug_nans(False), jax.debug_infs(False):
        yield


def current_trace() -> Any:
    """Something that is equal only within one trace."""
    return core.get_opaque_trace_state()


def accept_as_array(
    kind: type, type_of: Callable[[Any], Any], value_of: Callable[[Any], Any]
) -> None:
    """Lets `jit` and the other transformations take a subclass of `jax.Array` as an argument."""
    hijax.register_hitype(kind, type_of)
    xla.canonicalize_dtype_handlers[kind] = value_of


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> list[T]:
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
    """A jaxpr as one list of equations, with no literals and, by default, no dead code.

    `expand` gives the jaxpr that takes the place of an equation, or None to keep the equation.
    The first inputs may be `given` as variables of another `Flat`.

    Attributes:
        constants: The value of each variable that stands for a literal or a constant.
        maker: The equation that computes each of the other variables, apart from the inputs.
        position: The order in which those are computed.
        callers: For each of those, the expanded equations that it lay in, innermost first.
    """

    def __init__(
        self,
        jaxpr: Any,
        expand: Callable[[Equation], Any] = body,
        given: Sequence[Var] = (),
        keeps_dead_code: bool = False,
    ) -> None:
        self.callers: dict[Var, tuple[Equation, ...]] = {}
        self._info = opened(jaxpr)[0].debug_info.with_unknown_names()
        self.constants: dict[Var, Any] = {}
        self.equations: list[Equation] = []
        self.inputs = [*given, *(new_var(x.aval) for x in opened(jaxpr)[0].invars[len(given) :])]
        self.outputs = self._inline(jaxpr, self.inputs, expand)
        if not keeps_dead_code:
            self.equations = live(self.equations, self.outputs)
        self.maker = {x: equation for equation in self.equations for x in equation.outvars}
        self.position = {x: i for i, x in enumerate(self.maker)}

    def operands(self, var: Var) -> Sequence[Var]:
        return self.maker[var].invars if var in self.maker else ()

    def function(self, equations: list[Equation]) -> Callable[..., Any]:
        """From the inputs to the outputs, by way of these `equations`."""
        inputs = [*self.constants, *self.inputs]
        make: Any = core.Jaxpr  # To JAX's types, our protocols are not its classes.
        jaxpr = make([], inputs, self.outputs, equations, debug_info=self._info)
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
            operands, results = [*map(read, old.invars)], [new_var(x.aval) for x in old.outvars]
            equation = old.replace(invars=operands, outvars=results)
            if (inner := expand(equation)) is None:
                self.equations.append(equation)
                self.callers.update(dict.fromkeys(results, calls))
            else:
                results = self._inline(inner, operands, expand, equation, *calls)
            names.update(zip(old.outvars, results, strict=True))
        return [read(x) for x in jaxpr.outvars]

    def _constant(self, like: Any, value: Any) -> Var:
        self.constants[var := new_var(like.aval)] = value
        return var


def _has_an_effect(equation: Equation) -> bool:
    """JAX counts the use of a named axis as an effect, though nothing can observe it."""
    return any(type(x).__name__ != "NamedAxisEffect" for x in equation.effects)


def live(
    equations: Sequence[Equation], outputs: Iterable[Var], keeps_effects: bool = True
) -> list[Equation]:
    """Those of the equations that the `outputs` need, and by default those with an effect."""
    needed = set(outputs)
    kept = []
    for equation in reversed(equations):
        if (keeps_effects and _has_an_effect(equation)) or not needed.isdisjoint(equation.outvars):
            needed.update(equation.invars)
            kept.append(equation)
    return kept[::-1]
