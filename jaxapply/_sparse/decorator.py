"""The decorator."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax

from .._core import checks
from .._function.values import on_values
from .._jaxpr import Var, evaluate, opened, shape
from . import report
from .arguments import Call
from .claims import declare_given, given_heights
from .derivative import as_written, with_derivative
from .graph import Graph
from .plan import Plan, heights_in
from .returned import Returned, check_pairs, handed_back, passed_on
from .run import run
from .unmarked import mark_given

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
    `lazy` do, or if it is wrapped in `catch_up`. A `scan` of steps also does with optimizers such
    as `optax.adamw`. Any other table steps densely, with a warning that says why.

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
            declare_given((args, kwargs))
            return step(*args, **kwargs)
        call = Call(step, args, kwargs)
        with _NESTED(True):
            jaxpr, arrays = traced(call.flat, call.arrays)
        jaxpr, arrays, store = on_values(jaxpr, arrays)
        return call.finish(store(_results(_planned(jaxpr, call, strict), jaxpr, arrays)))

    return decorated


def traced(function: Callable[..., Any], arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The function's jaxpr and its arguments: `arrays`, and then those that it closes over."""
    with jax.disable_jit(False):  # Loops and marks must be seen as such.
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


def _planned(jaxpr: Any, call: Call, strict: bool) -> Plan:
    graph = Graph(jaxpr, heights_in(jaxpr) | given_heights(call.arguments))
    given = graph.top.inputs[: len(call.arrays)]

    def name(var: Var) -> str:
        return call.name(given.index(var)) if var in given else var.aval.str_short()

    returned = Returned(graph, call)
    unmarked = mark_given(graph, call.with_arrays(given), returned, name)
    plan = Plan(graph)
    check_pairs(plan, unmarked, returned, name)
    if text := report.dense_tables(plan, name):
        if strict:
            raise ValueError(f"sparse: {text}")
        warnings.warn(f"sparse: {text}", stacklevel=3)
    if text := report.copied_tables(plan, name):
        warnings.warn(f"sparse: {text}", stacklevel=3)
    return plan


def _results(plan: Plan, jaxpr: Any, arrays: list[Any]) -> list[Any]:
    graph, same = plan.graph, passed_on(plan)
    dense = functools.partial(as_written, graph, jaxpr)
    leaves_updates = any(handed_back(graph, x) for x in graph.marks.values())
    if leaves_updates or not (plan.on_rows or graph.marks):
        results = dense(*arrays)
    else:
        results = with_derivative(lambda *x: run(plan, x), dense, *arrays)
    # A table that is only read comes back as it was, like its state.
    return [arrays[same[i]] if i in same else x for i, x in enumerate(results)]
