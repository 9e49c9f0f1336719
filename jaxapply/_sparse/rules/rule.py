"""The record that says what a primitive does to rows, and the parts that most records share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._core.indexing import vary_like
from ..._jaxpr import Equation, Var, shape, unplaced
from ..ledger import formulas
from ..ledger.formulas import Formula
from ..selection import RowSelection
from .bounds import UNBOUNDED, Bounds

if TYPE_CHECKING:
    from .accesses import Access
    from .moves import Move


class Certainty(IntEnum):
    """How well a value's idle rows are known when NaN is taken into account.

    A formula takes `0 * x` and `0 / x` for zero. That is good enough for what a row itself stores.
    Whatever other rows or scalars are computed from needs idle rows that are at least `ALIKE`.
    """

    LOOSE = 0
    """They differ from row to row, or some may be NaN where the formula says otherwise."""
    ALIKE = 1
    """They are all the same, so computing one of them gives them all."""
    EXACT = 2
    """They are precisely the number that the formula says."""


@dataclass(frozen=True)
class IdleRows:
    """What is known of the rows of a value to which the step has added no gradient.

    For an operand that is the same for every row, such as a scalar, it describes all its elements.
    """

    formula: Formula | None
    certainty: Certainty
    bounds: Bounds

    @property
    def is_zero(self) -> bool:
        return self.formula == {}

    @property
    def is_exactly_zero(self) -> bool:
        return self.is_zero and self.certainty is Certainty.EXACT

    @property
    def is_uniform(self) -> bool:
        """Whether all their elements have one value, or else are NaN where that is a number."""
        value = formulas.constant(self.formula)
        return value is not None and (value.traced is None or self.certainty > Certainty.LOOSE)

    @property
    def number(self) -> Any:
        return formulas.number(self.formula)


@dataclass(frozen=True)
class Reduction:
    """How a primitive reduces over all the rows of its operands.

    Attributes:
        applies: Whether an equation does so.
        neutral: From a dtype, the element that changes no result.
        with_repeats: From the result over some rows, that over one more row and a count, the
            result over all of them when that row is there so many times.
    """

    applies: Callable[[Equation], bool]
    neutral: Callable[[Any], Any]
    with_repeats: Callable[[Array, Array, Array], Array]


def _nothing(*_: Any) -> Any:
    return None


def bind_on_rows(equation: Equation, operands: Sequence[Any], **changes: Any) -> Array:
    """The equation's one result for other operands, with `changes` to its parameters."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        operands = [vary_like(x, *operands) for x in operands]
    return equation.primitive.bind(*operands, **equation.params | changes)


def bind_unplaced(equation: Equation, operands: Sequence[Any], **changes: Any) -> Array:
    """Like `bind_on_rows`, without any sharding among its parameters, which fits only one rank."""
    return bind_on_rows(equation, operands, **unplaced(equation), **changes)


def bind_on_selection(
    equation: Equation, operands: Sequence[Any], selection: RowSelection, **changes: Any
) -> Array:
    """The selected rows of a result, for a primitive whose parameters do not name its height."""
    sharding = selection.sharding_for(equation.outvars[0].aval)
    named = (key for key in ("sharding", "out_sharding") if equation.params.get(key))
    return bind_on_rows(equation, operands, **dict.fromkeys(named, sharding), **changes)


@dataclass(frozen=True)
class PrimitiveRule:
    """What a primitive does to rows. Each default claims nothing.

    Attributes:
        by_rows: The positions of the operands whose row `i` alone goes into row `i` of an
            equation's one result. Each row needs all of any other operand. None if that equation
            does not work row by row.
        formula: The formula of the result's idle rows, from all the operands' idle rows.
        on_rows: The selected rows of the result, from those of the operands that go by rows and
            the whole of the others.
        bounds: The bounds of the result's idle rows.
        ignores: The positions of the operands whose idle rows cannot affect the result's.
        tells_rows_apart: Whether an equation's result depends on a row's number.
        reduction: How it reduces over all the rows.
        access: The equation as a read or a write of a few rows, if it is one.
        moves: Where it puts the rows of each operand, if its result is the sum of those rows
            under other numbers. None if that equation does not.
        is_elementwise: Whether each element of its result is made of the same one of each operand.
        is_light: Whether it is so cheap that it can wait, and then join the loop that uses it.
        is_copy: Whether its result has the value of its first operand.
    """

    by_rows: Callable[[Equation], list[int] | None] = _nothing
    formula: Callable[[Equation, Sequence[IdleRows]], Formula | None] = _nothing
    on_rows: Callable[[Equation, Sequence[Any], RowSelection], Array] = bind_on_selection
    bounds: Callable[[Equation, Sequence[IdleRows]], Bounds] = lambda *_: UNBOUNDED
    ignores: Callable[[Equation, Sequence[IdleRows]], list[int]] = lambda *_: []
    tells_rows_apart: Callable[[Equation], bool] = lambda _: False
    reduction: Reduction | None = None
    access: Callable[[Equation], "Access | None"] = _nothing
    moves: Callable[[Equation], "Sequence[Move] | None"] = _nothing
    is_elementwise: bool = False
    is_light: bool = False
    is_copy: bool = False


def is_numeric(var: Var) -> bool:
    """Whether it is an array of numbers or booleans, unlike a random key or a mutable array."""
    is_array = isinstance(var.aval, jax.core.ShapedArray)
    return is_array and any(jnp.issubdtype(var.aval.dtype, x) for x in (jnp.number, jnp.bool_))


def has_fixed_sizes(equation: Equation) -> bool:
    """Whether none of its operands and results has a symbolic size, as under `jax.export`."""
    sizes = (n for x in (*equation.invars, *equation.outvars) for n in shape(x))
    return not any(map(jax.export.is_symbolic_dim, sizes))


def has_fixed_rows(equation: Equation) -> bool:
    """Whether its first operand has rows, its result is not empty, and no size is symbolic."""
    has_rows = bool(shape(equation.invars[0])) and 0 not in shape(equation.outvars[0])
    return has_rows and has_fixed_sizes(equation)


def as_tall_as_the_result(equation: Equation) -> list[int]:
    """For `by_rows`: the operands that are not broadcast along the first axis."""
    height = shape(equation.outvars[0])[:1]
    return [i for i, x in enumerate(equation.invars) if shape(x)[:1] == height]


def unless_first_axis_in(parameter: str) -> Callable[[Equation], list[int] | None]:
    """For `by_rows`: all the operands, unless this parameter is or has the first axis."""

    def by_rows(equation: Equation) -> list[int] | None:
        axes = jax.tree.leaves(equation.params[parameter])
        return None if 0 in axes else list(range(len(equation.invars)))

    return by_rows


def keeps_zero(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    """For `formula`: rows of zeros give a row of zeros, and nothing else is known."""
    return {} if all(x.is_zero for x in operands) else None


def keeps_a_constant(equation: Equation, operands: Sequence[IdleRows]) -> Formula | None:
    """For `formula`: rows whose elements all have one value give a row of that value."""
    formula = operands[0].formula
    is_constant = formulas.constant(formula) is not None
    return formula if is_constant and all(x.formula == formula for x in operands) else None


def shared_bounds(equation: Equation, operands: Sequence[IdleRows]) -> Bounds:
    """For `bounds`: whatever holds for all the operands holds for the result."""
    return Bounds.of_any([x.bounds for x in operands])


def selected_shape(equation: Equation, selection: RowSelection) -> tuple[int, ...]:
    """The shape of the selected rows of an equation's result."""
    height, *row = shape(equation.outvars[0])
    # A table that has been flattened has several entries for each of its rows.
    return len(selection.ids) * (height // selection.table.shape[0]), *row
