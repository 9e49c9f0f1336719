"""A jaxpr as one flat list of equations, and which of them a loop can compute."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

from . import elementwise
from .primitive import Kind, native_p

Var = core.Var
Equation: TypeAlias = core.JaxprEqn

# The calls to look inside, each with the parameter that holds its body.
_BODIES = {
    **dict.fromkeys(("jit", "native"), "jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
# The primitives that pick out some of an array's values, which may then be compared with the rest.
_PICKS = {"reduce_max", "reduce_min", "argmax", "argmin", "cummax", "cummin", "sort", "top_k"}
_PICKS |= {"slice", "dynamic_slice", "gather", "transpose", "rev"}
_WIDEST = 4096  # A loop's running sums would lose accuracy on a longer row.


def shape(var: Any) -> tuple[int, ...]:
    return var.aval.shape


def dtype(var: Any) -> str:
    return var.aval.dtype.name


def width(var: Any) -> int:
    return math.prod(shape(var)[1:])


def _kind(equation: Equation | None) -> Kind | None:
    """What an equation of our own primitive stands for."""
    return equation.params["kind"] if equation and equation.primitive is native_p else None


def has_rows(table: Var, ids: Var) -> bool:
    """Whether a loop can visit rows of this table at these ids."""
    fit = elementwise.holds(dtype(table)) and dtype(ids) == "int32" and len(shape(ids)) == 1
    return fit and 0 not in shape(table) + shape(ids)


def reachable(starts: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """`starts`, and all that can be reached from them, nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for item in found:
        for x in neighbours(item):
            if x not in seen:
                seen.add(x)
                found.append(x)
    return found


def _operation(equation: Equation) -> str | None:
    """The name by which a loop knows an equation on arrays, if it does. Scalars stay in XLA."""
    name, result = equation.primitive.name, equation.outvars[0]
    if equation.primitive.multiple_results or not shape(result) or 0 in shape(result):
        return None
    column = shape(result)[0], *(1 for _ in shape(result)[1:])
    shapes = [(), column, (1, *shape(result)[1:]), (1,) * len(column), shape(result)]
    if name == "broadcast_in_dim":
        axes = equation.params["broadcast_dimensions"]
        shapes = [*shapes, column[:1]] if axes == tuple(range(len(axes))) else []
    if any(shape(x) not in shapes for x in equation.invars):
        return None
    name = "add" if name == "add_any" else name
    if name == "integer_pow":
        name = {1: "copy", 2: "square"}.get(equation.params["y"], name)
    if name in ("broadcast_in_dim", "copy", "stop_gradient"):
        return "identity" if elementwise.holds(dtype(result)) else None
    known = equation.invars and elementwise.knows(
        name, [*map(dtype, equation.invars)], dtype(result)
    )
    return name if known else None


def _row_operation(equation: Equation) -> str | None:
    """The same for an equation that makes one value of each row, which only a loop at ids knows."""
    name = equation.primitive.name
    if name not in ("reduce_sum", "slice", "squeeze"):
        return None
    (x,), (result,) = equation.invars, equation.outvars
    keeps_rows = shape(result) and shape(x)[0] == shape(result)[0]
    if not keeps_rows or 0 in equation.params.get("axes", ()) or width(result) != 1:
        return None
    if dtype(x) not in ("float32", "float64") or not 0 < width(x) <= _WIDEST:
        return None
    if name == "slice":
        return "column" if len(shape(x)) == 2 else None
    return "identity" if width(x) == 1 else name


class Graph:
    """The equations of a jaxpr and of the calls in it, a nested `fuse` among them."""

    def __init__(self, jaxpr: Any) -> None:
        self._jaxpr = jaxpr
        self._constants: dict[Var, Any] = {}
        self._equal: dict[Any, Var] = {}
        self.words: dict[Var, int] = {}
        self.equations: list[Equation] = []
        self.inputs = [Var(x) for x in jaxpr.in_avals]
        self.outputs = self._inline(jaxpr, self.inputs)
        self.maker = {x: equation for equation in self.equations for x in equation.outvars}
        self.position = {x: i for i, x in enumerate(self.maker)}
        self.operations = {x: name for x in self.maker if (name := _operation(self.maker[x]))}
        # A loop at ids can also do these, on the way to its rows.
        possible = {x: name for x in self.maker if (name := _row_operation(self.maker[x]))}
        rows = [self.content(x) for x in self.maker if self.ids(x, "put", "mask")]
        known = self.operations | possible
        feeding = reachable(rows, lambda x: self.operands(x) if x in known else ())
        self.row_operations = {x: possible[x] for x in feeding if x in possible}
        for var in self._rounded_by_xla():
            self.operations.pop(var, None)
            self.row_operations.pop(var, None)

    def _rounded_by_xla(self) -> set[Var]:
        """The values that no loop may compute, since XLA picks from them or from their relatives.

        A loop may round `x` otherwise than XLA does, and then no `x` might equal `x.max()`.
        """
        known = self.operations | self.row_operations
        found: set[Var] = set()
        for pick in self.equations:
            if pick.primitive.name in _PICKS and pick.outvars[0] not in known:
                behind = reachable(pick.invars, lambda x: self.operands(x) if shape(x) else ())
                if any(x in known and "float" in dtype(x) for x in behind):
                    found.update(filter(shape, behind))
        for var in self.maker:
            if var in known and not found.isdisjoint(self.operands(var)):
                found.add(var)
        return found

    def _inline(self, closed: Any, inputs: Sequence[Var]) -> list[Var]:
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            names[var] = self._constant(var, value)

        def read(x: Any) -> Var:
            return self._constant(x, x.val) if isinstance(x, core.Literal) else names[x]

        for equation in _live(jaxpr):
            operands = [read(x) for x in equation.invars]
            body = _BODIES.get(equation.primitive.name)
            if body and _kind(equation) in (None, "fuse"):
                results = self._inline(equation.params[body], operands)
            else:
                results = [Var(x.aval) for x in equation.outvars]
                self.equations.append(equation.replace(invars=[*operands], outvars=results))
            names.update(zip(equation.outvars, results, strict=True))
        return [read(x) for x in jaxpr.outvars]

    def _constant(self, like: Any, value: Any) -> Var:
        if dtype(like) == "uint32" and not shape(like) and not isinstance(value, jax.Array):
            self.words[var := self.constant(np.array(value, np.uint32))] = int(value)
            return var
        self._constants[var := Var(like.aval)] = value
        return var

    def period(self, var: Var) -> tuple[int, int] | None:
        """For an iota that a loop can count, how long each value lasts and how many there are."""
        if var not in self.maker or self.maker[var].primitive.name != "iota":
            return None
        axis = self.maker[var].params["dimension"]
        fits = dtype(var) in ("int32", "uint32") and max(width(var), shape(var)[0]) < 2**31
        return (math.prod(shape(var)[axis + 1 :]), shape(var)[axis]) if fits else None

    def repeats_a_row(self, var: Var) -> bool:
        """Whether `var` is a broadcast of its operand to each of its rows."""
        if var not in self.maker or self.maker[var].primitive.name != "broadcast_in_dim":
            return False
        axes, (row,) = self.maker[var].params["broadcast_dimensions"], self.operands(var)
        return (
            bool(axes) and axes == tuple(range(1, len(shape(var)))) and shape(row) == shape(var)[1:]
        )

    def constant(self, value: np.ndarray) -> Var:
        """One variable for equal integers, so that a loop does the same work on them only once."""
        aval = jax.typeof(value)
        self._constants[var := self._equal.setdefault((aval, value.tobytes()), Var(aval))] = value
        return var

    def operands(self, var: Var) -> Sequence[Any]:
        return self.maker[var].invars if var in self.maker else ()

    def ids(self, var: Var, *kinds: Kind) -> Var | None:
        """The ids at which a loop could compute `var`, if it comes from one of these `kinds`."""
        if _kind(self.maker.get(var)) in kinds and has_rows(*self.operands(var)[:2]):
            return self.operands(var)[1]
        return None

    def content(self, result: Var) -> Var:
        """What a loop computes for `result`: all of it, or its rows at the ids."""
        return result if result in self.operations else self.operands(result)[2]

    def cone(self, results: Sequence[Var], written: Callable[[Var], bool]) -> dict[Var, bool]:
        """The values in a loop for `results`, each with whether it is computed there or read."""
        at_ids, rows = results[0] not in self.operations, shape(self.content(results[0]))[0]

        def computed(var: Var) -> bool:
            if at_ids:
                known = var in self.operations or var in self.row_operations
                return known and shape(var)[0] == rows and not written(var)
            return var in self.operations and shape(var) == shape(results[0]) and not written(var)

        contents = map(self.content, results)
        found = reachable(contents, lambda var: self.operands(var) if computed(var) else ())
        return {var: computed(var) for var in found}

    def function(self, equations: list[Equation]) -> Callable[..., Any]:
        """The jaxpr's function, computed by `equations`."""
        inputs = [*self._constants, *self.inputs]
        info = self._jaxpr.jaxpr.debug_info.with_unknown_names()
        jaxpr = core.Jaxpr([], inputs, self.outputs, equations, debug_info=info)
        return lambda *args: jax.core.eval_jaxpr(jaxpr, [], *self._constants.values(), *args)


def _live(jaxpr: Any) -> list[Equation]:
    needed, live = {id(x) for x in jaxpr.outvars}, []
    for equation in reversed(jaxpr.eqns):
        if any(id(x) in needed for x in equation.outvars):
            needed.update(map(id, equation.invars))
            live.append(equation)
    return live[::-1]
