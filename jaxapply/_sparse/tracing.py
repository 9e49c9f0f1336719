"""Traces a step as it was written, and differentiates it so."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from .._jaxpr import evaluate, opened
from .._native import eager

_NESTED = jax.make_user_context(False)


def is_nested() -> bool:
    """Whether an outer `sparse` or `jit` is tracing, and so needs to see the dense step."""
    return _NESTED.value


def traced(function: Callable[..., Any], arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The function's jaxpr and its operands: `arrays`, and then the tracers that it closes over."""
    with jax.disable_jit(False), _NESTED(True):  # Loops must be seen as such.
        closed = jax.make_jaxpr(function)(*arrays)
        jaxpr, constants = opened(closed)
        lifted = {i: x for i, x in enumerate(constants) if isinstance(x, jax.core.Tracer)}
        if not lifted:
            return closed, list(arrays)

        def explicit(*operands: Any) -> Any:
            given = dict(zip(lifted, operands[len(arrays) :], strict=True))
            own = [given.get(i, x) for i, x in enumerate(constants)]
            return evaluate(jaxpr, *operands[: len(arrays)], constants=own)

        operands = [*arrays, *lifted.values()]
        return jax.make_jaxpr(explicit)(*operands), operands


def with_derivative(step: Callable[..., Any], dense: Callable[..., Any], *arrays: Any) -> Any:
    """`step(*arrays)`, whose derivative is that of `dense`. Each argument may be a tree.

    A step on rows has lost the custom derivatives of the calls that were opened.
    """
    if not all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in jax.tree.leaves(arrays)):
        return step(*arrays)  # A custom rule cannot write to a mutable array.
    if jax.config.jax_debug_nans and eager():  # type: ignore[attr-defined]
        return dense(*arrays)  # Rows of padding may be NaN, and nothing stores them.

    def derivative(primals: Any, tangents: Any) -> Any:
        primals, structure = jax.tree.flatten(primals)
        tangents = jax.tree.leaves(tangents)
        varied = [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]

        def of_varied(*values: Any) -> Any:
            given = dict(enumerate(primals)) | dict(zip(varied, values, strict=True))
            return dense(*jax.tree.unflatten(structure, given.values()))

        return jax.jvp(of_varied, [primals[i] for i in varied], [tangents[i] for i in varied])

    custom = jax.custom_jvp(step)
    custom.defjvp(derivative, symbolic_zeros=True)
    return custom(*arrays)
