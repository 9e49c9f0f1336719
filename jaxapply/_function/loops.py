"""Repairs each `while_loop` whose condition uses a `jax.Ref`.

JAX gives the condition a copy of the reference that the body never updates, so such a loop would
not end. The repaired loop computes its condition at the end of the body, and carries the answer.
"""

from typing import Any

import jax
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


def _same(new: Any, old: Any) -> bool:
    return all(x is y for x, y in zip(new, old, strict=True))


def _equation(old: _jaxpr.Equation) -> _jaxpr.Equation:
    params = {key: repaired(x) for key, x in old.params.items()}
    if old.primitive.name != "while" or not params["cond_jaxpr"].effects:
        return old if _same(params.values(), old.params.values()) else old.replace(params=params)
    test, body = (core.jaxpr_as_fun(params[x]) for x in ("cond_jaxpr", "body_jaxpr"))
    inputs = {id(x): x for x in old.invars}  # `jit` refuses to take one reference twice.

    def loop(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        parts = _jaxpr.loop_parts(old, [given[id(x)] for x in old.invars])
        assert parts

        def tested(carry: Any) -> Any:
            return test(*parts.test_constants, *carry)[0], carry

        def step(state: Any) -> Any:
            return tested(body(*parts.constants, *state[1]))

        return jax.lax.while_loop(lambda state: state[0], step, tested(parts.starts))[1]

    with old.ctx.manager:
        (call,) = jax.make_jaxpr(jax.jit(loop))(*(x.aval for x in inputs.values())).eqns
    return old.replace(
        primitive=call.primitive, params=call.params, invars=[*inputs.values()], effects=old.effects
    )
