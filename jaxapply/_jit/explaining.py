"""`explain`, which says what `jit` or `sparse` makes of a step."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import jax

from .._core import checks
from .._function.calls import Function
from .._sparse.decorator import explainer_of
from .._sparse.report import Report
from .._trees import split
from .jitted import Jitted


def explain(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says how `step(*args, **kwargs)` would treat each large array that it looks up.

    It traces the step and runs nothing, so it donates nothing and gives no warning. Any array may
    be a `jax.ShapeDtypeStruct`.

    Args:
        step: A function or a method from `jit` or `sparse`. With `Ref`s, it is `function`
            of a function from `sparse`.
        args, kwargs: The arguments of a call.

    Returns:
        A report that prints as a table. Its `tables` has a record for each array, with the
        attributes `path`, `shape`, `rows` (visited in a step), `on_rows`, `catches_up` and
        `donated`, and for a dense one `cause`, `line` and `remedy`.

    Examples:
        >>> import jax
        >>> @ja.jit(donate_argnums=0)
        ... def step(table, ids):
        ...     return 0.99 * table - jax.grad(lambda table: table[ids].sum())(table)
        >>> ja.explain(step, jnp.zeros((100_000, 8)), jnp.array([3, 1, 3]))
        table  shape        rows a step  runs                  donated
        table  100,000 x 8  3            on rows, catching up  yes
    """
    if isinstance(step, MethodType):
        return explain(step.__func__, step.__self__, *args, **kwargs)
    if isinstance(step, Jitted):
        trace, arrays = step.traced(args, kwargs)
        return trace.report(arrays)
    has_refs = isinstance(step, Function)
    explainer = explainer_of(step.__wrapped__ if has_refs else step)  # type: ignore[attr-defined]
    if explainer is None:
        wanted = "be a function from `ja.jit` or `ja.sparse`"
        raise TypeError(checks.must("explain", "step", wanted, type(step).__name__))
    structs, rest = split((args, kwargs), _is_struct, lambda x: not _holds_a_struct(x))
    reports = []

    def with_tracers(tracers: list[Any]) -> None:
        args, kwargs = rest.fill(tracers)
        reports.append(explainer(*args, **kwargs))

    if has_refs:
        Function(with_tracers, {}).lower(structs)
    elif structs:
        jax.eval_shape(with_tracers, structs)
    else:
        with_tracers([])
    return reports[0]


def _is_struct(x: Any) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct)


def _holds_a_struct(x: Any) -> bool:
    return any(map(_is_struct, jax.tree.leaves(x)))
