"""The decorator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax

from .._calls import nnx
from .._calls.changes import CallOnCopies
from .._core import checks
from .._function.values import on_values
from .._jaxpr import evaluate, opened, shape
from .._ref import Ref
from . import report
from .derivative import with_derivative
from .graph import Graph
from .messages import warn
from .plan import Plan, heights_in
from .run import run

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_NESTED = jax.make_user_context(False)
"""Whether an outer `sparse` is tracing, and so needs to see the dense step."""


@overload
def sparse(
    step: Callable[Arguments, Result], /, *, strict: bool = False
) -> Callable[Arguments, Result]: ...
@overload
def sparse(
    *, strict: bool = False
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]: ...
def sparse(step: Any = None, /, *, strict: bool = False) -> Any:
    """Runs an unchanged dense training step on the rows that its batch uses.

    The results are those of `step`, apart from rounding. Put the decorator inside a `jit` that
    donates the weights and the optimizer's state. The step's time and scratch memory then depend on
    the batch and not on the tables.

    One step a call runs on rows if its optimizer leaves unused rows alone, as SGD, Adagrad and
    `lazy` do. A `scan` of steps also does with optimizers such as `optax.adamw`, for one step of
    which there is `jit`. Any other table steps densely, with a warning that says why.

    Args:
        step: Any function that JAX can trace. Only the arrays among its arguments are traced.
        strict: Raise a `ValueError` in place of that warning.

    Examples:
        >>> @jax.jit(donate_argnums=0)
        ... @ja.sparse(strict=True)
        ... def step(table, ids):
        ...     return table - 0.5 * jax.grad(lambda table: table[ids].sum())(table)
        >>> print(step(jnp.zeros(1_000_000), jnp.array([3, 1, 3]))[:5])
        [ 0.  -0.5  0.  -1.   0. ]
    """
    strict = checks.flag("sparse", "strict", strict)
    if step is None:
        return functools.partial(sparse, strict=strict)
    if not callable(step):
        raise TypeError(checks.must("sparse", "step", "be a function", type(step).__name__))

    @functools.wraps(step, updated=())
    def decorated(*args: Any, **kwargs: Any) -> Any:
        if _NESTED.value:
            return step(*args, **kwargs)
        with nnx.in_transit((args, kwargs), _is_ref) as transit:
            call = CallOnCopies(step, (args, kwargs), transit, _is_ref)
            jaxpr, arrays, store = on_values(*traced(call.flat, call.arrays))
            return call.finish(store(on_rows(jaxpr, arrays, call.names, advise)))

    def advise(text: str) -> None:
        if strict:
            raise ValueError(f"sparse: {text}")
        warn(f"sparse: {text}")

    return decorated


def _is_ref(x: Any) -> bool:
    return isinstance(x, Ref)


def is_nested() -> bool:
    return _NESTED.value


def traced(function: Callable[..., Any], arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The function's jaxpr and its arguments: `arrays`, and then those that it closes over."""
    with jax.disable_jit(False), _NESTED(True):  # Loops must be seen as such.
        closed = jax.make_jaxpr(function)(*arrays)
        jaxpr, constants = opened(closed)
        lifted = {
            i: x
            for i, (var, x) in enumerate(zip(jaxpr.constvars, constants, strict=True))
            if shape(var) or isinstance(x, jax.core.Tracer)
        }

        def explicit(*values: Any) -> Any:
            given = dict(zip(lifted, values[len(arrays) :], strict=True))
            own = [given.get(i, x) for i, x in enumerate(constants)]
            return evaluate(jaxpr, *values[: len(arrays)], constants=own)

        everything = [*arrays, *lifted.values()]
        return jax.make_jaxpr(explicit)(*everything) if lifted else closed, everything


def on_rows(
    jaxpr: Any, arrays: list[Any], names: Callable[[], Sequence[str]], advise: Callable[[str], None]
) -> list[Any]:
    """The results of a traced step, with as many of its tables as possible on rows."""
    plan = Plan(Graph(jaxpr, heights_in(jaxpr)))
    name, top = report.namer(plan, names), plan.graph.top
    if text := report.dense_tables(plan, name):
        advise(text)
    if text := report.copied_tables(plan, name):
        warn(f"sparse: {text}")
    dense = functools.partial(evaluate, jaxpr)
    if not plan.on_rows:
        return dense(*arrays)
    results = with_derivative(lambda *x: run(plan, x)[0], dense, *arrays)
    given = dict(zip(top.inputs, arrays, strict=True))
    return [given.get(var, x) for var, x in zip(top.outputs, results, strict=True)]
