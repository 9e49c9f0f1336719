"""Computes an optimizer's step in float32, even if it casts its slots, as with `mu_dtype`."""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._jaxpr import Equation, Flat, bind, body, dtype, evaluate, nested, opened
from .dataflow import TreeTrace
from .rounding import is_half, widened
from .types import Tree

_ANY_PRECISION = "add", "sub", "mul", "div", "neg", "max", "min", "select_n", "broadcast_in_dim"


def traced_wide(
    step: Callable[..., Any], init: Callable[[Tree], Any], grads: Tree, state: Any, params: Tree
) -> TreeTrace:
    """The trace of `step(grads, state, params)` from its state, with float32 where it can be.

    A transform that casts a slot refuses a wide one in a `cond`, whose other branch keeps it as it
    is. Such a slot stays in half precision for the trace, and `init` tells which those are.
    """
    wide_grads, wide_params = widened((grads, params))

    def from_state(state: Any) -> Any:
        return step(wide_grads, state, wide_params)

    with contextlib.suppress(TypeError):  # Any other error is raised again below.
        return TreeTrace.of(from_state, widened(state))
    with contextlib.suppress(TypeError, ValueError):
        return TreeTrace.of(from_state, _as_init_makes_it(init, state, wide_params))
    return TreeTrace.of(lambda state: step(grads, state, params), state)


def _as_init_makes_it(init: Callable[[Tree], Any], state: Any, wide_params: Tree) -> Any:
    """`state` in float32, but for the slots that are in half precision whatever the parameters."""
    fresh = TreeTrace.of(init, wide_params)
    types = zip(fresh.result.paths(), fresh.jaxpr.out_avals, strict=True)
    narrow = {path for path, x in types if is_half(x)}
    return jax.tree.map_with_path(lambda path, x: x if path in narrow else widened(x), state)


def in_float32(jaxpr: Any, *operands: Any) -> list[Any]:
    """The results of a jaxpr, none of which is rounded to half precision on the way."""
    if not _has_half_precision(opened(jaxpr)[0].eqns):
        return widened(evaluate(jaxpr, *operands))
    flat = Flat(jaxpr, _body_if_it_has_half_precision)
    values = flat.constants | dict(zip(flat.inputs, operands, strict=True))
    for equation in flat.equations:
        results = _results(equation, [values[x] for x in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [_wide(values[x], x) for x in flat.outputs]


def _has_half_precision(equations: Iterable[Equation]) -> bool:
    return any(is_half(var.aval) for x in nested(equations) for var in (*x.invars, *x.outvars))


def _body_if_it_has_half_precision(equation: Equation) -> Any:
    is_jit = equation.primitive.name == "jit"  # Other calls may have their own derivatives.
    return body(equation) if is_jit and _has_half_precision([equation]) else None


def _wide(value: Any, var: Any) -> Any:
    return jnp.asarray(value, jnp.float32) if is_half(var.aval) else value


def _results(equation: Equation, operands: list[Any]) -> list[Any]:
    name, pairs = equation.primitive.name, list(zip(operands, equation.invars, strict=True))
    wide = [_wide(x, var) for x, var in pairs] if name in (*_ANY_PRECISION, "cond") else operands
    if name == "convert_element_type" and is_half(equation.outvars[0].aval):
        return bind(equation, *operands, new_dtype=jnp.dtype("float32"))
    if name == "cond" and not equation.params.get("branches_platforms"):
        branches = [partial(in_float32, x) for x in equation.params["branches"]]
        return lax.switch(wide[0], branches, *wide[1:])
    if name in (*_ANY_PRECISION, "convert_element_type"):
        return bind(equation, *wide)
    narrow = [jnp.asarray(x, dtype(var)) if is_half(var.aval) else x for x, var in pairs]
    return widened(bind(equation, *narrow))
