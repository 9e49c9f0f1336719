"""`sparse`, which puts a step on rows inside whatever traces it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax

from .._calls import nnx
from .._calls.changes import CallOnCopies
from .._core import checks
from .._function.values import on_values
from .._jaxpr import evaluate, opened
from .._ref import Ref
from . import report
from .interpreter import interpret
from .messages import warn
from .tracing import is_nested, traced, with_derivative

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_EXPLAIN = "_jaxapply_explain"
"""The attribute of a decorated function that explains it. `jax.jit` copies it to its own."""


@overload
def sparse(
    step: Callable[Parameters, Result], /, *, strict: bool = False
) -> Callable[Parameters, Result]: ...
@overload
def sparse(
    *, strict: bool = False
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]: ...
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
        strict: Raise a `ValueError` in place of each warning that a table costs a pass.

    Examples:
        >>> import jax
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

    def advise(text: str) -> None:
        if strict:
            raise ValueError(f"sparse: {text}")
        warn(f"sparse: {text}")

    @functools.wraps(step, updated=())
    def decorated(*args: Any, **kwargs: Any) -> Any:
        if is_nested():
            return step(*args, **kwargs)
        with nnx.in_transit((args, kwargs), _is_ref) as transit:
            call = CallOnCopies(step, (args, kwargs), transit, _is_ref)
            jaxpr, arrays, store = on_values(*traced(call.flat, call.arrays))
            return call.finish(store(on_rows(jaxpr, arrays, call.names, advise)))

    setattr(decorated, _EXPLAIN, functools.partial(_explained, step))
    return decorated


def on_rows(
    jaxpr: Any, arrays: list[Any], names: Callable[[], Sequence[str]], advise: Callable[[str], None]
) -> list[Any]:
    """The results of a traced step, each whole and up to date. `names` names its first arrays."""
    step = interpret(jaxpr)
    if step.findings or step.failure:
        for text in (
            report.dense_tables(step, names()),
            report.copied_tables(step, jaxpr.in_avals, names()),
        ):
            if text:
                advise(text)
    dense = functools.partial(evaluate, jaxpr)
    if step.structure is None:
        return dense(*arrays)
    results = with_derivative(lambda *x: step.run(x).results, dense, *arrays)
    # An array that is only read comes back as the very same one.
    given = {id(var): x for var, x in zip(opened(jaxpr)[0].invars, arrays, strict=True)}
    return [given.get(id(var), x) for var, x in zip(opened(jaxpr)[0].outvars, results, strict=True)]


def explainer_of(function: Any) -> Callable[..., report.Report] | None:
    """For a function from `sparse`, what makes its report from its arguments."""
    return getattr(function, _EXPLAIN, None)


def _explained(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> report.Report:
    # A `jit` around the step would hand it two containers for one that is given twice.
    args, kwargs = jax.tree.map(lambda x: x, (args, kwargs), is_leaf=_is_an_object)
    with nnx.in_transit((args, kwargs), _is_ref) as transit:
        call = CallOnCopies(step, (args, kwargs), transit, _is_ref)
        jaxpr, _, _ = on_values(*traced(call.flat, call.arrays))
        return report.report_of(interpret(jaxpr), call.names())


def _is_an_object(x: Any) -> bool:
    return _is_ref(x) or nnx.is_object(x)


def _is_ref(x: Any) -> bool:
    return isinstance(x, Ref)
