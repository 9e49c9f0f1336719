"""Merges the leading axes of each stack into one, which moves no data.

Each function here computes an equation's result from merged operands, or returns None if it cannot.
That equation then gets its operands back as they were written, and the analysis finds an obstacle.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._core.rounding import is_half
from ..._jaxpr import Equation, Var, dtype, shape
from ..graph import StepGraph
from ..rules import access_of, blocks, rule_of
from ..rules.rule import bind_unplaced
from ..rules.windows import Windows, has_windows
from ..sharding import on_the_mesh_of
from ..stacks import Shape, depth_of, reshaped, with_height
from ..survey import TableShapes
from .editing import Replacement, edited
from .flat_ids import by_flat_ids
from .uniform import Uniforms


def merged(graph: StepGraph, shapes: TableShapes) -> StepGraph:
    return edited(graph, partial(_replacement, graph, shapes, Uniforms(graph)), shapes.merged)


@dataclass(frozen=True)
class _Stack:
    """A shape as it was written, and its number of rows."""

    sizes: Shape
    height: int

    @property
    def merged(self) -> Shape:
        return with_height(self.sizes, self.height)

    @property
    def depth(self) -> int | None:
        """How many axes name a row, or None if one axis holds several rows and their elements."""
        return depth_of(self.sizes, self.height)

    def blocks(self, axes: int) -> int | None:
        """The number of entries along so many leading axes, if each is a block of whole rows."""
        count = math.prod(self.sizes[:axes])
        return None if self.height % count else count


_Values = Mapping[Var, Array]
_Rule = Callable[[Equation, _Values, _Stack], Array | None]


def _replacement(
    graph: StepGraph, shapes: TableShapes, uniforms: Uniforms, equation: Equation
) -> Replacement | None:
    name = equation.primitive.name
    if len(equation.outvars) != 1 or equation in graph.loops:
        return None
    if (
        has_windows(equation)
        and not shapes.is_stack(equation.invars[0])
        and _has_tall_windows(graph, equation)
    ):
        return Replacement([], lambda values: _listed(by_flat_ids(equation, values, 1)))
    rule = _elementwise if rule_of(equation).is_elementwise else _RULES.get(name)
    if has_windows(equation):
        rule, among = _windows, equation.invars[:1]
    elif rule in (_elementwise, _broadcast):
        among = equation.outvars
    else:
        among = [*equation.invars, *equation.outvars]
    stacks = [_Stack(shape(x), shapes.merged(x)[0]) for x in among if shapes.is_stack(x)]
    if name == "reshard" and all(map(shapes.is_stack, (*equation.invars, *equation.outvars))):
        return Replacement([], lambda values: [_on_another_mesh(equation, values)])
    if rule is None or not stacks or name in ("sharding_constraint", "reshard"):
        return None
    # `vmap` leaves an array of zeros without the new axis, and so with the wrong number of rows.
    scalars = [x for x in equation.invars if x in uniforms and rule in (_elementwise, _broadcast)]

    def result(values: _Values) -> list[Array] | None:
        given = {**values, **{x: uniforms.scalar(x, values) for x in scalars}}
        return _listed(rule(equation, given, stacks[0]))

    return Replacement(uniforms.sources(scalars), result)


def _listed(result: Array | None) -> list[Array] | None:
    return None if result is None else [result]


def _on_another_mesh(reshard: Equation, values: _Values) -> Array:
    """No type says that a stack is split, so its `reshard` can only change the kinds of axes."""
    (operand,), (result,) = reshard.invars, reshard.outvars
    with on_the_mesh_of(result.aval):
        return jax.sharding.reshard(values[operand], result.aval.sharding.update(spec=jax.P()))


def _has_tall_windows(graph: StepGraph, equation: Equation) -> bool:
    """Whether it takes a few rows of a plain table in a way that is not an `Access`."""
    table, windows = equation.invars[0], Windows.of(equation)
    is_few = 0 < 2 * windows.rows(1) <= shape(table)[0]
    return is_few and graph.is_tall(table) and not access_of(equation)


def _windows(equation: Equation, values: _Values, stack: _Stack) -> Array | None:
    return by_flat_ids(equation, values, stack.depth) if stack.depth else None


def _stretched(x: Array, sizes: Shape, stack: _Stack) -> Array | None:
    """An operand of these `sizes`, each of which is the stack's or 1, to go with the merged stack.

    It may differ between all the rows, between blocks of rows, or between none.
    """
    if not jnp.ndim(x):
        return lax.broadcast(x, stack.merged) if sizes == stack.sizes else x
    if sizes == stack.sizes:
        return reshaped(x, stack.merged)
    leading = sizes[: stack.depth]
    row = sizes[stack.depth :] if stack.depth else (1,) * (len(stack.merged) - 1)
    varied = max((i + 1 for i, n in enumerate(leading) if n != 1), default=0)
    count = stack.blocks(varied)
    if count is None or leading[:varied] != stack.sizes[:varied]:
        return None
    rows = reshaped(x, (count, *row))
    return rows if count in (1, stack.height) else blocks.repeat(rows, stack.height)


def _elementwise(equation: Equation, values: _Values, stack: _Stack) -> Array | None:
    operands = [_stretched(values[x], shape(x), stack) for x in equation.invars]
    if any(x is None for x in operands):
        return None
    result = bind_unplaced(equation, operands)
    return lax.broadcast_in_dim(result, stack.merged, range(result.ndim))


def _bitcast(equation: Equation, values: _Values, stack: _Stack) -> Array | None:
    keeps_its_shape = shape(equation.invars[0]) == shape(equation.outvars[0])
    return _elementwise(equation, values, stack) if keeps_its_shape else None


def _broadcast(equation: Equation, values: _Values, stack: _Stack) -> Array | None:
    (operand, *others), axes = equation.invars, equation.params["broadcast_dimensions"]
    if others or list(axes) != sorted(axes):
        return None
    if jnp.size(values[operand]) == math.prod(stack.sizes):
        return values[operand]
    own = dict(zip(axes, shape(operand), strict=True))
    sizes = tuple(own.get(i, 1) for i in range(len(stack.sizes)))
    rows = _stretched(values[operand], sizes, stack)
    return None if rows is None else lax.broadcast_in_dim(rows, stack.merged, range(rows.ndim))


def _reshape(equation: Equation, values: _Values, stack: _Stack) -> Array | None:
    transposes = equation.primitive.name == "reshape" and equation.params["dimensions"]
    return None if transposes else values[equation.invars[0]]


def _iota(equation: Equation, values: _Values, stack: _Stack) -> Array | None:
    axis, kind, depth = equation.params["dimension"], dtype(equation.outvars[0]), stack.depth
    if depth is None:
        return None
    if axis >= depth:
        return lax.broadcasted_iota(kind, stack.merged, axis - depth + 1)
    ids = lax.iota(jnp.int32, stack.height)
    along = ids // math.prod(stack.sizes[axis + 1 : depth]) % stack.sizes[axis]
    return lax.broadcast_in_dim(along.astype(kind), stack.merged, (0,))


def _as_rows(equation: Equation, values: _Values, depth: int) -> list[Array]:
    """Each operand that is not a scalar, with so many leading axes merged."""

    def rows(var: Var) -> Array:
        sizes = shape(var)
        return reshaped(values[var], (math.prod(sizes[:depth]), *sizes[depth:]) if sizes else ())

    return [rows(x) for x in equation.invars]


def _along(parameter: str, or_the_first: bool = False) -> _Rule:
    """The rule of a primitive that works along the axes in a parameter, if those are within a row.

    Along the first axis, a concatenation of stacks is also one of their rows.
    """

    def rule(equation: Equation, values: _Values, stack: _Stack) -> Array | None:
        given, depth = equation.params[parameter], stack.depth or len(stack.sizes) + 1
        axes = [given] if isinstance(given, int) else given
        if min(axes, default=0) < depth and not (or_the_first and given == 0 and stack.depth):
            return None
        shifted = tuple(max(x - depth + 1, 0) for x in axes)
        changes = {parameter: shifted[0] if isinstance(given, int) else shifted}
        return bind_unplaced(equation, _as_rows(equation, values, depth), **changes)

    return rule


def _transpose(equation: Equation, values: _Values, stack: _Stack) -> Array | None:
    order, depth = equation.params["permutation"], stack.depth
    if depth is None or order[:depth] != tuple(range(depth)):
        return None
    (rows,) = _as_rows(equation, values, depth)
    return lax.transpose(rows, [0, *(x - depth + 1 for x in order[depth:])])


def _rows_of_an_entry(equation: Equation, stack: _Stack) -> int | None:
    """How many rows an entry of the first axis has, if the equation keeps those as they are."""
    before, after = shape(equation.invars[0]), shape(equation.outvars[0])
    if stack.depth is None or before[1 : stack.depth] != after[1 : stack.depth]:
        return None
    return math.prod(before[1 : stack.depth])


def _slice(equation: Equation, values: _Values, stack: _Stack) -> Array | None:
    starts, limits = equation.params["start_indices"], equation.params["limit_indices"]
    strides, each = (
        equation.params["strides"] or (1,) * len(starts),
        _rows_of_an_entry(equation, stack),
    )
    if each is None or stack.depth is None or strides[0] != 1:
        return None
    (rows,), k = _as_rows(equation, values, stack.depth), stack.depth
    return lax.slice(
        rows, (starts[0] * each, *starts[k:]), (limits[0] * each, *limits[k:]), (1, *strides[k:])
    )


def _pad(equation: Equation, values: _Values, stack: _Stack) -> Array | None:
    (low, high, gap), *others = equation.params["padding_config"]
    each, depth = _rows_of_an_entry(equation, stack), stack.depth
    if each is None or depth is None or gap or any(map(any, others[: depth - 1])):
        return None
    rows, fill = _as_rows(equation, values, depth)
    return lax.pad(rows, fill, [(low * each, high * each, 0), *others[depth - 1 :]])


def _reduced(
    rows: Array, axes: Sequence[int], stack: _Stack, reduce: Callable[..., Array]
) -> Array | None:
    """A merged stack after `reduce` along these of its old axes. Only a sum can keep blocks."""
    rank, axes = len(stack.sizes), sorted(axes)
    if stack.depth is None:  # The last axes, which must hold whole rows.
        count = stack.blocks(axes[0]) if axes and axes == [*range(axes[0], rank)] else None
        leading, within = [0] if count == 1 else None, list(range(1, rows.ndim))
    else:
        leading = [x for x in axes if x < stack.depth]
        within = [x - stack.depth + 1 for x in axes if x >= stack.depth]
        keeps_blocks = leading and leading == [*range(leading[0], stack.depth)]
        count = stack.blocks(leading[0]) if keeps_blocks else None
    if leading == [] or count == 1:
        return reduce(rows, [0] * (count == 1) + within)
    if reduce is not lax.reduce_sum:
        return None
    if count:
        return blocks.sum_within(reduce(rows, within) if within else rows, count)
    if leading and leading == [*range(len(leading))]:
        each = reduce(rows, within) if within else rows
        return blocks.sum_across(each, math.prod(stack.sizes[: len(leading)]))
    return None


def _reduction(reduce: Callable[..., Array]) -> _Rule:
    def rule(equation: Equation, values: _Values, stack: _Stack) -> Array | None:
        (operand,) = equation.invars
        if shape(operand) != stack.sizes:
            return None
        return _reduced(values[operand], equation.params["axes"], stack, reduce)

    return rule


def _test(reduce: Callable[..., Array], exception: bool) -> _Rule:
    """The rule of `all` or `any`. For each block, it counts the elements that are an exception."""

    def rule(equation: Equation, values: _Values, stack: _Stack) -> Array | None:
        (operand,), direct = equation.invars, _reduction(reduce)(equation, values, stack)
        if direct is not None or dtype(operand) != jnp.bool_ or shape(operand) != stack.sizes:
            return direct
        exceptions = (values[operand] == exception).astype(jnp.float32)
        counts = _reduced(exceptions, equation.params["axes"], stack, lax.reduce_sum)
        return None if counts is None else (counts > 0) == exception

    return rule


def _dot(equation: Equation, values: _Values, stack: _Stack) -> Array | None:
    """A product within rows, a weighted sum along the first axis, or the `vdot` of each block."""
    (left, right), kind = equation.invars, dtype(equation.outvars[0])
    (summed, other_summed), (batch, other_batch) = equation.params["dimension_numbers"]
    depth, rank = stack.depth, len(stack.sizes)
    if shape(left) == stack.sizes and depth and not batch and min(summed, default=0) >= depth:
        shifted = (tuple(x - depth + 1 for x in summed), other_summed), ((), ())
        operands = [values[left], reshaped(values[right], shape(right))]
        return bind_unplaced(equation, operands, dimension_numbers=shifted)
    if (summed, batch) != (other_summed, other_batch) or list(batch) != sorted(batch):
        return None
    ranks = sorted(len(shape(x)) for x in (left, right))
    is_weighted_sum = ranks == [1, rank] and (tuple(summed), tuple(batch)) == ((0,), ())
    is_vdot = ranks == [rank, rank] == [len(summed) + len(batch)] * 2
    if not (is_weighted_sum or is_vdot) or stack.sizes not in (shape(left), shape(right)):
        return None
    a, b = (_stretched(values[x], (*shape(x), *[1] * rank)[:rank], stack) for x in (left, right))
    if a is None or b is None:
        return None
    wide = jnp.float32 if is_half(equation.outvars[0].aval) else kind  # As XLA adds up a product.
    total = _reduced(a.astype(wide) * b.astype(wide), summed, stack, lax.reduce_sum)
    return None if total is None else total.astype(kind)


_RULES: dict[str, _Rule] = {
    "broadcast_in_dim": _broadcast,
    "bitcast_convert_type": _bitcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "iota": _iota,
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "concatenate": _along("dimension", or_the_first=True),
    "rev": _along("dimensions"),
    "argmax": _along("axes"),
    "argmin": _along("axes"),
    "reduce_sum": _reduction(lax.reduce_sum),
    "reduce_max": _reduction(lax.reduce_max),
    "reduce_min": _reduction(lax.reduce_min),
    "reduce_and": _test(lax.reduce_and, exception=False),
    "reduce_or": _test(lax.reduce_or, exception=True),
    "dot_general": _dot,
    "psum": _elementwise,
    "psum_invariant": _elementwise,
}
