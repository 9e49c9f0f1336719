"""A flat jaxpr, and which of its values a loop can compute."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from .._jaxpr import Equation, Flat, Var, body, reachable, shape
from .moves import Mask, Move, Put, SomeMove, Sums
from .operations import dtype, has_rows, known_name, operation, row_operation, width
from .primitive import kind_of, operands_of

# The primitives that pick out some of an array's values, which may then be compared with the rest.
_PICKS = {"reduce_max", "reduce_min", "argmax", "argmin", "cummax", "cummin", "sort", "top_k"}
_PICKS |= {"slice", "dynamic_slice", "gather", "transpose", "rev"}


def _inside(equation: Equation) -> Any:
    return body(equation) if kind_of(equation) in (None, "fuse") else None


class Graph(Flat):
    """The equations of a jaxpr and of the calls in it, a nested `fuse` among them.

    Attributes:
        unsigned: The value of each constant uint32 scalar.
        moves: The move that makes a variable, if a loop can make it.
        visits: Those of the moves for which a loop computes rows.
        operations: The name of what makes a variable, if any loop can do that.
        row_operations: The same for a loop at ids, on the way to its rows.
    """

    def __init__(self, jaxpr: Any) -> None:
        self._equal: dict[Any, Var] = {}
        self.unsigned: dict[Var, int] = {}
        super().__init__(jaxpr, _inside)
        moves = {x: operands_of(y) for x, y in self.maker.items() if kind_of(y) == "move"}
        self.moves: dict[Var, Move] = {
            x: y for x, y in moves.items() if isinstance(y, Sums) or has_rows(y.table, y.ids)
        }
        self.visits = {x: y for x, y in self.moves.items() if isinstance(y, Put | Mask)}
        self.operations = {x: name for x in self.maker if (name := operation(self.maker[x]))}
        possible = {x: name for x in self.maker if (name := row_operation(self.maker[x]))}
        rows, known = [x.rows for x in self.visits.values()], self.operations | possible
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

    def _constant(self, like: Any, value: Any) -> Var:
        if dtype(like) == "uint32" and not shape(like) and not isinstance(value, jax.Array):
            self.unsigned[var := self.constant(np.array(value, np.uint32))] = int(value)
            return var
        return super()._constant(like, value)

    def period(self, var: Var) -> tuple[int, int] | None:
        """For an iota that a loop can count, how long each value lasts and how many there are."""
        if var not in self.maker or known_name(self.maker[var]) != "iota":
            return None
        axis = self.maker[var].params["dimension"]
        fits = dtype(var) in ("int32", "uint32") and max(width(var), shape(var)[0]) < 2**31
        return (math.prod(shape(var)[axis + 1 :]), shape(var)[axis]) if fits else None

    def repeats_a_row(self, var: Var) -> bool:
        """Whether `var` is a broadcast of its operand to each of its rows."""
        if var not in self.maker or known_name(self.maker[var]) != "broadcast_in_dim":
            return False
        axes, (row,) = self.maker[var].params["broadcast_dimensions"], self.operands(var)
        return (
            bool(axes) and axes == tuple(range(1, len(shape(var)))) and shape(row) == shape(var)[1:]
        )

    def part(self, var: Var) -> tuple[Var, int] | None:
        """The matrix and the position, if `var` is `matrix[position]` and can be read in place."""

        def made_by(name: str, x: Var) -> Equation | None:
            return self.maker[x] if x in self.maker and known_name(self.maker[x]) == name else None

        squeeze = made_by("squeeze", var)
        cut = made_by("slice", squeeze.invars[0]) if squeeze else None
        if cut is None or len(shape(var)) != 1 or cut.invars[0] in self.maker:
            return None
        (matrix,), (position, *_) = cut.invars, cut.params["start_indices"]
        is_one_whole_vector = shape(cut.outvars[0]) == (1, *shape(var)) == (1, *shape(matrix)[1:])
        return (matrix, position) if is_one_whole_vector else None

    def constant(self, value: np.ndarray) -> Var:
        """One variable for equal integers, so that a loop does the same work on them only once."""
        aval = jax.typeof(value)
        var = self._equal.setdefault((aval, value.tobytes()), core.Var(aval))
        self.constants[var] = value
        return var

    def move(self, var: Var, kind: type[SomeMove]) -> SomeMove | None:
        """The move of this kind that makes `var`, if any."""
        return move if isinstance(move := self.moves.get(var), kind) else None

    def content(self, result: Var) -> Var:
        """What a loop computes for `result`: all of it, or its rows at the ids."""
        return self.visits[result].rows if result in self.visits else result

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
