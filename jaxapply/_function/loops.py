"""Repairs each `while_loop` that uses a `jax.Ref` in its condition, or anywhere under `vmap`.

JAX gives the condition a copy of the reference that the body never updates, so such a loop would
not end. The repaired loop computes its condition at the end of the body, and carries the answer.

Under `vmap` the condition has an answer for each item, and JAX then fails on any reference. The
repaired loop goes on while one item does.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from .. import _jaxpr


def repaired(x: Any) -> Any:
    """A jaxpr, or an equation's parameter, with its loops repaired, or `x` itself if none is."""
    if type(x) is tuple:
        parts = tuple(map(repaired, x))
        return x if _same(parts, x) else parts
    if not isinstance(x, (core.Jaxpr, core.ClosedJaxpr)) or not x.effects:
        return x
    jaxpr, constants = _jaxpr.opened(x)
    equations = [*map(_equation, jaxpr.eqns)]
    if _same(equations, jaxpr.eqns):
        return x
    new = jaxpr.replace(eqns=equations)
    return new if jaxpr is x else core.ClosedJaxpr(new, constants)


def advanced(goes_on: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    """What a loop carries after a round. Under `vmap`, an item that has stopped stays as it is."""
    if not goes_on.ndim:
        return list(new)

    def chosen(x: Array, y: Array) -> Array:
        return jnp.where(jnp.expand_dims(goes_on, range(goes_on.ndim, x.ndim)), x, y)

    return [chosen(x, y) for x, y in zip(new, old, strict=True)]


def _same(new: Any, old: Any) -> bool:
    return all(x is y for x, y in zip(new, old, strict=True))


def _needs_repair(equation: _jaxpr.Equation) -> bool:
    loop = _jaxpr.loop_parts(equation, equation.invars)
    if loop is None or loop.test is None:
        return False
    return bool(loop.test.effects or (loop.is_batched and loop.body.effects))


def _equation(old: _jaxpr.Equation) -> _jaxpr.Equation:
    params = {key: repaired(x) for key, x in old.params.items()}
    if not _needs_repair(old):
        return old if _same(params.values(), old.params.values()) else old.replace(params=params)
    test, body = (core.jaxpr_as_fun(params[x]) for x in ("cond_jaxpr", "body_jaxpr"))
    inputs = {id(x): x for x in old.invars}  # `jit` refuses to take one reference twice.

    def loop(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        parts = _jaxpr.loop_parts(old, [given[id(x)] for x in old.invars])
        assert parts

        def tested(carry: Any) -> Any:
            return jnp.asarray(test(*parts.test_constants, *carry)[0]), carry

        def step(state: Any) -> Any:
            goes_on, carry = state
            return tested(advanced(goes_on, body(*parts.constants, *carry), carry))

        return jax.lax.while_loop(lambda state: state[0].any(), step, tested(parts.starts))[1]

    with old.ctx.manager:
        (call,) = jax.make_jaxpr(jax.jit(loop))(*(x.aval for x in inputs.values())).eqns
    return old.replace(
        primitive=call.primitive, params=call.params, invars=[*inputs.values()], effects=old.effects
    )
