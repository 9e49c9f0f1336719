"""The ops that set or adjust a variable without an optimizer: assign, scatter and count."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._core import checks
from ._core.call import Call
from ._core.indexing import Index, narrow, put, replicate
from ._core.sequence import in_sequence
from ._core.types import Value
from ._core.visits import natively, on_the_last, on_the_sum, on_the_total, visit, visit_in_xla

# How each op combines a stored value with a new one. On bools, add is OR and sub is XOR.
_COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "update": lambda old, new: jnp.where(True, new, old),  # Keeps the sharding of `old`.
    "add": jnp.add,
    "sub": lambda old, new: old ^ new if old.dtype == bool else old - new,
    "mul": jnp.multiply,
    "div": jax.lax.div,  # Unlike `//`, it truncates integers towards zero.
    "min": lambda old, new: jnp.where(new < old, new, old),
    "max": lambda old, new: jnp.where(new > old, new, old),
}
_JAX_SCATTERS = {"add": "add", "sub": "subtract", "min": "min", "max": "max"}


def _kinds(how: str, *, logical: bool = False) -> str:
    """The kinds of dtype that TensorFlow has a kernel for."""
    return "if" if how in ("min", "max") else "bifc" if logical or how == "update" else "ifc"


def assign_call(op: str, how: str, ref: Any, value: Any) -> Call:
    """The checked call that combines `ref` with `value` by `how`."""
    ref = checks.array(op, "ref", ref, _kinds(how))
    return Call(_COMBINE[how], (), ref, (checks.operand(op, "value", value, ref.dtype, ref.shape),))


def scatter_call(op: str, how: str, ref: Any, indices: Any, updates: Any) -> Call:
    """The checked call that combines rows of `ref` with `updates` by `how`."""
    ref = checks.table(op, "ref", ref, _kinds(how))
    ids = checks.indices(op, "indices", checks.integers(op, "indices", indices), ref.shape[0])
    updates = checks.operand(op, "updates", updates, ref.dtype, ids.shape + ref.shape[1:], ())
    if how == "div" and (known := checks.concrete(updates)) is not None and (known == 0).any():
        raise ValueError(checks.must(op, "updates", "be non-zero", "a zero divisor"))
    return Call(_scatter_kernel, (how, 1), ref, (ids, updates))


def scatter_nd_call(
    op: str, how: str, ref: Any, indices: Any, updates: Any, bad_indices_policy: str = ""
) -> Call:
    """The checked call that combines slices of `ref` with `updates` by `how`."""
    checks.choice(op, "bad_indices_policy", bad_indices_policy, ("", "DEFAULT", "ERROR", "IGNORE"))
    ref = checks.table(op, "ref", ref, _kinds(how, logical=True))
    ids = checks.integers(op, "indices", indices)
    # TensorFlow reads a flat vector as row numbers but uses only the first, so refuse a longer one.
    *batch, depth = (*ids.shape, 1) if ids.shape in ((), (0,), (1,)) else ids.shape
    if not (batch and 1 <= depth <= len(ref.shape)):
        wanted = f"have a last axis of length 1 to {len(ref.shape)}, and another before it"
        raise ValueError(checks.must(op, "indices", wanted, f"shape {ids.shape}"))
    skip = bad_indices_policy == "IGNORE"
    ids = checks.indices(op, "indices", ids, np.array(ref.shape[:depth]), skip=skip)
    updates = checks.operand(op, "updates", updates, ref.dtype, (*batch, *ref.shape[depth:]))
    return Call(_scatter_kernel, (how, depth), ref, (ids, updates))


def _scatter_kernel(how: str, depth: int, table: Array, ids: Array, updates: Array) -> Array:
    if 0 in ids.shape + table.shape:
        return table
    ids, updates = replicate(ids, table).reshape(-1, depth), replicate(updates, table)
    index = tuple(narrow(ids[:, axis], table.shape[axis]) for axis in range(depth))
    shape = ids.shape[0], *table.shape[depth:]
    updates = updates.reshape(shape) if updates.ndim else jnp.broadcast_to(updates, shape)
    if how in ("min", "max") and checks.kind(table.dtype) == "f":
        updates = jnp.where(jnp.isnan(updates), jnp.inf if how == "min" else -jnp.inf, updates)

    def step(rows: Sequence[Array], operands: Array) -> list[Array]:
        return [_COMBINE[how](rows[0].astype(operands.dtype), operands).astype(rows[0].dtype)]

    def by_jax(tables: Sequence[Array], index: Index, updates: Array) -> list[Array]:
        return [put(tables[0], index, updates, _JAX_SCATTERS[how])]

    repeats: Callable[..., Any]
    if how == "update":
        repeats = on_the_last
    elif how in ("add", "sub") and table.dtype in (jnp.float16, jnp.bfloat16):
        repeats = on_the_sum  # Added one by one, small updates would be lost to rounding.
    elif how in ("min", "max") and table.dtype == jnp.bfloat16:
        on_cpu = partial(visit_in_xla, step, in_sequence)  # There JAX's widens the whole table.
        plain = partial(jax.lax.platform_dependent, cpu=on_cpu, default=by_jax)
        return natively(plain, step, [table], index, updates)[0]
    elif how in _JAX_SCATTERS and table.dtype != bool:
        return natively(by_jax, step, [table], index, updates)[0]
    elif jax.export.is_symbolic_dim(shape[0]):
        repeats = in_sequence
    elif how in ("mul", "div") and checks.kind(table.dtype) != "i":
        repeats = in_sequence  # The product of the updates may overflow where the result does not.
    elif how == "div":
        repeats = partial(_in_sequence_on_cpu, _integer_quotients)
    else:  # JAX's own scatter would not be differentiable, or not exist.
        repeats = partial(_in_sequence_on_cpu, partial(on_the_total, _COMBINE[how]))
    return visit(step, repeats, [table], index, updates)[0]


def _in_sequence_on_cpu(at_once: Callable[..., Any], step: Any, *arrays: Any) -> Any:
    """For updates whose order is free: one by one on a CPU, which sorts slowly, else `at_once`."""
    return jax.lax.platform_dependent(
        *arrays, cpu=partial(in_sequence, step), default=partial(at_once, step)
    )


def _integer_quotients(step: Any, rows: list[Array], divisors: Array, leader: Array) -> list[Array]:
    """Truncating divisions, as one division by their product.

    A product that overflows is marked as 0, and its quotient is 0.
    """
    (x,), unsigned = rows, np.dtype(f"u{divisors.dtype.itemsize}")

    def times(a: Array, b: Array) -> Array:
        return jnp.where(a <= ~jnp.zeros_like(a) // jnp.maximum(b, 1), a * b, 0)

    def divide(sizes: Sequence[Array], product: Array) -> list[Array]:
        return [jnp.where(product == 0, 0, sizes[0] // product)]

    size, by = (jnp.abs(y).astype(unsigned) for y in (x, divisors))
    (size,) = on_the_total(times, divide, [size], by, leader)
    (sign,) = on_the_total(jnp.multiply, step, [jnp.sign(x)], jnp.sign(divisors), leader)
    return [sign * size.astype(x.dtype)]


def assign(
    ref: Value, value: Value, *, validate_shape: bool = True, use_locking: bool = True
) -> Array:
    """Returns `value` as the new `ref`. Shapes must agree, whatever `validate_shape` is."""
    return assign_call("assign", "update", ref, value).run()


def assign_add(ref: Value, value: Value, *, use_locking: bool = False) -> Array:
    """Returns `ref + value`, which must agree in shape and dtype. Integers wrap around.

    Examples:
        >>> ja.assign_add([1, 2], [10, 20])
        Array([11, 22], dtype=int32)
    """
    return assign_call("assign_add", "add", ref, value).run()


def assign_sub(ref: Value, value: Value, *, use_locking: bool = False) -> Array:
    """Returns `ref - value`, which must agree in shape and dtype. Integers wrap around."""
    return assign_call("assign_sub", "sub", ref, value).run()


def scatter_update(
    ref: Value, indices: Value, updates: Value, *, use_locking: bool = True
) -> Array:
    """Returns `ref` with the rows at `indices` set to `updates`.

    `indices` may have any shape. `updates` is a scalar, or has the shape
    `indices.shape + ref.shape[1:]`. If an index repeats, its last update wins.

    Examples:
        >>> ja.scatter_update([0, 0, 0], indices=[2, 0, 2], updates=[7, 8, 9])
        Array([8, 0, 9], dtype=int32)
    """
    return scatter_call("scatter_update", "update", ref, indices, updates).run()


def scatter_add(ref: Value, indices: Value, updates: Value, *, use_locking: bool = False) -> Array:
    """Like `scatter_update`, but adds to the rows, once for each time that an index occurs."""
    return scatter_call("scatter_add", "add", ref, indices, updates).run()


def scatter_sub(ref: Value, indices: Value, updates: Value, *, use_locking: bool = False) -> Array:
    """Like `scatter_update`, but subtracts from the rows, once for each time an index occurs."""
    return scatter_call("scatter_sub", "sub", ref, indices, updates).run()


def scatter_mul(ref: Value, indices: Value, updates: Value, *, use_locking: bool = False) -> Array:
    """Like `scatter_update`, but multiplies the rows, once for each time that an index occurs."""
    return scatter_call("scatter_mul", "mul", ref, indices, updates).run()


def scatter_div(ref: Value, indices: Value, updates: Value, *, use_locking: bool = False) -> Array:
    """Like `scatter_update`, but divides the rows, once for each time that an index occurs.

    Integers truncate towards zero. A concrete zero in `updates` is refused.

    Examples:
        >>> ja.scatter_div([-7, 7], indices=[0], updates=2)
        Array([-3,  7], dtype=int32)
    """
    return scatter_call("scatter_div", "div", ref, indices, updates).run()


def scatter_min(ref: Value, indices: Value, updates: Value, *, use_locking: bool = False) -> Array:
    """Like `scatter_update`, but keeps the smaller value. A NaN in `updates` is ignored."""
    return scatter_call("scatter_min", "min", ref, indices, updates).run()


def scatter_max(ref: Value, indices: Value, updates: Value, *, use_locking: bool = False) -> Array:
    """Like `scatter_update`, but keeps the larger value. A NaN in `updates` is ignored."""
    return scatter_call("scatter_max", "max", ref, indices, updates).run()


def scatter_nd_update(
    ref: Value,
    indices: Value,
    updates: Value,
    *,
    use_locking: bool = True,
    bad_indices_policy: str = "",
) -> Array:
    """Returns `ref` with the slices at `indices` set to `updates`.

    The last axis of `indices`, of length k, addresses the first k axes of `ref`. `updates` has the
    shape `indices.shape[:-1] + ref.shape[k:]`. If an index repeats, its last update wins. With
    `bad_indices_policy="IGNORE"`, concrete indices outside `ref` are skipped instead of refused.

    Examples:
        >>> print(ja.scatter_nd_update([[0, 0], [0, 0]], indices=[[0, 1], [1, 0]], updates=[7, 8]))
        [[0 7]
         [8 0]]
    """
    return scatter_nd_call(
        "scatter_nd_update", "update", ref, indices, updates, bad_indices_policy
    ).run()


def scatter_nd_add(
    ref: Value,
    indices: Value,
    updates: Value,
    *,
    use_locking: bool = False,
    bad_indices_policy: str = "",
) -> Array:
    """Like `scatter_nd_update`, but adds every update. On bools, it computes OR."""
    return scatter_nd_call("scatter_nd_add", "add", ref, indices, updates, bad_indices_policy).run()


def scatter_nd_sub(
    ref: Value,
    indices: Value,
    updates: Value,
    *,
    use_locking: bool = False,
    bad_indices_policy: str = "",
) -> Array:
    """Like `scatter_nd_update`, but subtracts every update. On bools, it computes XOR."""
    return scatter_nd_call("scatter_nd_sub", "sub", ref, indices, updates, bad_indices_policy).run()


def scatter_nd_min(
    ref: Value,
    indices: Value,
    updates: Value,
    *,
    use_locking: bool = False,
    bad_indices_policy: str = "",
) -> Array:
    """Like `scatter_nd_update`, but keeps the smaller value. A NaN in `updates` is ignored."""
    return scatter_nd_call("scatter_nd_min", "min", ref, indices, updates, bad_indices_policy).run()


def scatter_nd_max(
    ref: Value,
    indices: Value,
    updates: Value,
    *,
    use_locking: bool = False,
    bad_indices_policy: str = "",
) -> Array:
    """Like `scatter_nd_update`, but keeps the larger value. A NaN in `updates` is ignored."""
    return scatter_nd_call("scatter_nd_max", "max", ref, indices, updates, bad_indices_policy).run()


def count_up_to(ref: Value, limit: int) -> Array:
    """Returns the integer scalar `ref` plus 1.

    If the counter has reached `limit`, a concrete one raises a `ValueError` and a traced one is
    returned unchanged.

    Examples:
        >>> print(ja.count_up_to(2, limit=3))
        3
    """
    return count_call("count_up_to", ref, limit).run()


def count_call(op: str, ref: Any, limit: Any) -> Call:
    """The checked call of `count_up_to`. It refuses a concrete counter that is at its limit."""
    ref = checks.array(op, "ref", ref, "i")
    if ref.shape:
        raise ValueError(checks.must(op, "ref", "be a scalar", f"shape {ref.shape}"))
    limit = checks.integers(op, "limit", limit)
    count, end = checks.concrete(ref), checks.concrete(limit)
    if end is not None:  # TensorFlow's limit is an int64 whatever the counter is.
        limit = np.minimum(end.astype(np.int64), min(np.iinfo(ref.dtype).max, 2**63 - 1))
    limit = checks.operand(op, "limit", limit, ref.dtype, ())
    if count is not None and end is not None and count >= limit:
        raise ValueError(checks.must(op, "ref", f"be below the limit {limit}", count))
    return Call(_count, (), ref, (limit,))


def _count(count: Array, limit: Array) -> Array:
    return jnp.where(count < limit, count + 1, count)
