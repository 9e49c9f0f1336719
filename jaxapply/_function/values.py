"""Turns a jaxpr that uses `Ref`s into a pure function of their values, for `sparse` to plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from .._jaxpr import Equation, bind, loop_parts, opened
from .._ref.cell import SCOPE
from .loops import advanced


@dataclass(eq=False)
class _Box:
    """Stands for a reference. Cells read and write theirs whole, so a value is all it needs."""

    value: Any


class _UnknownUse(Exception):
    """An equation takes a reference, and there is no rule for it here."""


def on_values(jaxpr: Any, arrays: list[Any]) -> tuple[Any, list[Any], Callable[[Any], Any]]:
    """The jaxpr and its arguments with values for `Ref`s, and a function to apply to its results.

    That function stores the new values, which come last, and returns the rest.
    """
    ours = {*map(id, SCOPE.value.references.values())} if SCOPE.value else ()
    places = [i for i, x in enumerate(arrays) if id(x) in ours]
    if not places:
        return jaxpr, arrays, list
    written: list[int] = []

    def pure(*values: Any) -> list[Any]:
        given = [_Box(x) if i in places else x for i, x in enumerate(values)]
        results = _run(jaxpr, *given)
        written.extend(i for i in places if given[i].value is not values[i])
        return results + [given[i].value for i in written]

    def store(results: Sequence[Any]) -> Sequence[Any]:
        count = len(results) - len(written)
        for i, x in zip(written, results[count:], strict=True):
            arrays[i][...] = x
        return results[:count]

    values = [x[...] if i in places else x for i, x in enumerate(arrays)]
    try:
        return jax.make_jaxpr(pure)(*values), values, store
    except _UnknownUse:
        return jaxpr, arrays, list


def _run(closed: Any, *arguments: Any) -> list[Any]:
    jaxpr, constants = opened(closed)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(x: Any) -> Any:
        return x.val if isinstance(x, core.Literal) else known[x]

    for equation in jaxpr.eqns:
        operands, origin = [*map(read, equation.invars)], equation.source_info.traceback
        with source_info_util.user_context(origin):  # Warnings name the user's line.
            known.update(zip(equation.outvars, _apply(equation, operands), strict=True))
    return [*map(read, jaxpr.outvars)]


def _apply(equation: Equation, operands: list[Any]) -> Sequence[Any]:
    """The results of an equation. A loop or a branch carries the values of its boxes."""
    name, params = equation.primitive.name, equation.params
    if not (boxes := [*dict.fromkeys(x for x in operands if type(x) is _Box)]):
        return bind(equation, *operands)
    if name in ("get", "swap"):
        old = boxes[0].value
        if name == "swap":
            boxes[0].value = lax.stop_gradient(operands[1])
        return [old]
    if name == "jit":
        return _run(params["jaxpr"], *operands)

    def call(jaxpr: Any, constants: list[Any], values: list[Any], rest: Sequence[Any]) -> Any:
        _fill(boxes, values)
        results = _run(jaxpr, *constants, *rest)
        return [x.value for x in boxes], results

    values = [x.value for x in boxes]
    loop = loop_parts(equation, operands)
    if loop and _Box not in map(type, loop.test_constants):
        count = len(loop.starts)

        def step(carry: Any, parts: Any) -> Any:
            values, results = call(loop.body, loop.constants, carry[0], carry[1] + parts)
            new = results[:count]
            if loop.is_batched:
                new = advanced(test(carry), new, carry[1])
            return (values, new), results[count:]

        def test(carry: Any) -> Any:
            return _run(loop.test, *loop.test_constants, *carry[1])[0]

        def goes_on(carry: Any) -> Any:
            return test(carry).any() if loop.is_batched else test(carry)

        (values, results), stacks = loop.run(step, (values, loop.starts), loop.stacked, goes_on)
        results += stacks or []
    elif name == "cond" and not params.get("branches_platforms"):
        branches = [partial(call, x, operands[1:]) for x in params["branches"]]
        values, results = lax.switch(operands[0], branches, values, [])
    else:
        raise _UnknownUse
    _fill(boxes, values)
    return results


def _fill(boxes: list[_Box], values: list[Any]) -> None:
    for box, value in zip(boxes, values, strict=True):
        box.value = value
