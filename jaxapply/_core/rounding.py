"""Rounds float32 to half precision at random, so that the result is right on average.

The random bits are a hash of the key, a leaf's number and an element's position. It takes only
elementwise 32-bit arithmetic, so it runs inside the step's loop, needs no memory, and gives the
same bits on every back end, for any sharding, and for some rows as for the whole table.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._jaxpr import Equation, nested
from . import checks
from .types import Tree

_ODD = np.uint32(0x735A2D97)
_KEPT_ABOVE_ZERO = "jaxapply.kept_above_zero"

NAME = "jaxapply.rounded"
Seed = tuple[Array, Array]
"""Two random words: where the positions start, and the odd stride between them."""


def named(function: Any) -> Any:
    """The function, with the name by which the interpreter knows a call of it for a rounding."""
    function.__name__ = NAME
    return function


def keeps_above_zero(call: Equation) -> bool:
    """Whether this call of `rounded` is for a slot that its step divides by."""
    return any(_KEPT_ABOVE_ZERO in str(x.source_info.name_stack) for x in nested([call]))


def check_key(op: str, key: Any) -> None:
    """Refuses a `rounding_key` that is neither None nor one random key, typed or raw."""
    if key is None:
        return
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", ())
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == jnp.uint32 and len(shape) == 1):
        wanted = "be one random key, such as `jax.random.fold_in(key, step)`"
        found = repr(key) if dtype is None else f"{dtype}{list(shape)}"
        raise TypeError(checks.must(op, "rounding_key", wanted, found))


def is_half(x: Any) -> bool:
    """Whether `x` is an array of float16 or bfloat16, or of still narrower floats."""
    return _is_narrow(getattr(x, "dtype", None))


def _is_narrow(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and checks.kind(dtype) == "f" and dtype.itemsize < 4


def widened(tree: Tree) -> Tree:
    """The tree with its half-precision leaves in float32."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32) if is_half(x) else x, tree)


def round_square(x: Array, dtype: Any) -> Array:
    """`x` in `dtype`, and still positive if it was, since the next step divides by its root."""
    return rounded(x, None, np.dtype(dtype), True) if dtype == jnp.float16 else x.astype(dtype)


def seed_of(key: Array) -> Seed:
    """What `round_randomly` needs of a key. Compute it once for all the leaves of a step."""
    start = jnp.uint32(0x9E3779B9)
    for word in jnp.unstack(jax.random.key_data(key)):
        start = _mixed(_mixed(start) + word)
    return start, _mixed(_mixed(~start)) | 1


def round_randomly(
    x: Array,
    dtype: Any,
    seed: Seed,
    leaf: int,
    *,
    rows: Array | None = None,
    divides: bool = False,
) -> Array:
    """`x` in `dtype`: one of its two neighbours there, and the nearer one more often.

    Args:
        x: The new value of a leaf, or of some of its rows. Unless it is wider than `dtype`, and
            that is half precision, it is only cast.
        dtype: The leaf's dtype.
        seed: From `seed_of`.
        leaf: The leaf's number. A step numbers the leaves of `(params, opt_state)` in order.
        rows: The number of each row of `x` in the leaf, if `x` is not all of it.
        divides: A step divides by the leaf, so only 0 may become 0. That is the one exception to
            being right on average, since a divisor of 0 would make the next step enormous.
    """
    if x.dtype == dtype or not _is_narrow(np.dtype(dtype)):
        return x.astype(dtype)
    salt = _mixed(_mixed(np.array([leaf + 1], np.uint32)))[0] | np.uint32(1)
    return _round_leaf(x.astype(jnp.float32), seed, salt, rows, np.dtype(dtype), divides)


@partial(jax.jit, static_argnums=(4, 5))  # So that leaves of one shape are traced once.
def _round_leaf(
    x: Array, seed: Seed, salt: Array, rows: Array | None, dtype: np.dtype, nonzero: bool
) -> Array:
    sharding = jax.typeof(x).sharding
    sharding = sharding if sharding.mesh.explicit_axes else None
    code, stride = seed
    # With a random stride, two elements whose codes collide in one step part again in the next.
    for axis in range(x.ndim):
        if axis == 0 and rows is not None:
            index = lax.broadcast_in_dim(
                rows.astype(jnp.uint32), x.shape, (0,), out_sharding=sharding
            )
        else:
            index = lax.broadcasted_iota(jnp.uint32, x.shape, axis, out_sharding=sharding)
        code = (code + index) * stride
    return rounded(x, _mixed(code, salt), dtype, nonzero)


def _mixed(code: Any, odd: Any = _ODD) -> Any:
    """A permutation of 32-bit words, whose high bits each depend on all the bits of `code`."""
    code = (code ^ code >> 16) * np.uint32(0x21F0AAAD)
    return (code ^ code >> 15) * odd


@partial(jax.jit, static_argnums=(2, 3))
@named
def rounded(x: Array, bits: Array | None, dtype: np.dtype, nonzero: bool) -> Array:
    """`x` in `dtype`: at random by the high `bits`, or without them to the nearest value.

    Whatever `dtype` holds exactly stays as it is. Readers of a jaxpr know that by this name, so
    every rounding that is more than a cast is one call of this function.
    """
    if nonzero and dtype != jnp.bfloat16:
        # The square of an ordinary gradient is too small for float16, although the gradient is not.
        least = float(jnp.finfo(dtype).smallest_subnormal)
        with jax.named_scope(_KEPT_ABOVE_ZERO):
            x = jnp.where(jnp.abs(x) < least, jnp.sign(x) * least, x)
    return x.astype(dtype) if bits is None else _neighbour(dtype, x, bits)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _neighbour(dtype: np.dtype, x: Array, bits: Array) -> Array:
    """Adds noise to the bits of `x` that `dtype` lacks, and then clears them."""

    def noisy(x: Array, spare: int) -> Array:
        word = lax.bitcast_convert_type(x, jnp.uint32)
        return (word + jnp.where(jnp.isnan(x), np.uint32(0), bits >> 32 - spare)) >> spare

    if dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(noisy(x, 16).astype(jnp.uint16), dtype)
    # Subnormal numbers are spaced like the smallest normal ones, so they are rounded among those.
    size, tiny = jnp.abs(x), float(jnp.finfo(dtype).tiny)
    spare = jnp.finfo(x.dtype).nmant - jnp.finfo(dtype).nmant
    lift = jnp.where(size < tiny, np.float32(tiny), 0)
    size = lax.bitcast_convert_type(noisy(size + lift, spare) << spare, x.dtype) - lift
    return (jnp.sign(x) * size).astype(dtype)


@_neighbour.defjvp
def _neighbour_jvp(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _neighbour(dtype, *primals), tangents[0].astype(dtype)  # As for a cast.
