"""Adafactor (Shazeer and Stern, 2018), as Keras computes it. It has no TensorFlow op.

Its slots have other shapes than the variable, so it is not a `Rule`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from .._core import checks
from .._core.numerics import ema, is_inexact, sqrt, wide
from .._core.transform import check_params, check_real, check_state, hyper, value_at
from .._core.types import ScalarOrSchedule, Tree

OP = "adafactor"


class AdafactorState(NamedTuple):
    """Moving averages of the squared gradients, in at least float32. Pickles name this module.

    Attributes:
        r: For a variable with two or more axes, the means along the last one. Otherwise None.
        c: Likewise, along the axis before the last.
        v: For any other variable, the squares themselves. Otherwise None.
    """

    count: Array  # type: ignore[assignment]
    r: Tree
    c: Tree
    v: Tree


def _rms(x: Array) -> Array:
    return sqrt(jnp.mean(x**2))


@jax.jit
def _adafactor(
    grad: Array, var: Array, r: Any, c: Any, v: Any, step: Array, hypers: dict[str, Any]
) -> tuple[Array, Any, Any, Any]:
    given, dtype = grad.dtype, wide(var.dtype)
    grad, var, step = (x.astype(dtype) for x in (grad, var, step))
    hypers = {name: jnp.asarray(x).astype(dtype) for name, x in hypers.items()}

    b2, squares = 1 - step ** hypers["b2_decay"], grad**2 + hypers["eps1"]
    if v is None:
        r, c = ema(r, squares.mean(-1), b2), ema(c, squares.mean(-2), b2)
        # Keras multiplies the two factors first. Where a row and a column have had no gradient,
        # that underflows, and the whole variable turns to NaN.
        by_row = sqrt(r.mean(-1, keepdims=True)) / sqrt(r)
        direction = grad * by_row[..., None] / sqrt(c)[..., None, :]
    else:
        v = ema(v, squares, b2)
        direction = grad / sqrt(v)  # The derivative of `rsqrt` overflows at `eps1`.
    rate = jnp.maximum(hypers["eps2"], _rms(var)) * jnp.minimum(hypers["lr"], lax.rsqrt(step))
    excess = jnp.maximum(1, _rms(direction) / hypers["clip_threshold"])
    return (-rate / excess * direction).astype(given), r, c, v


def _checked(path: str, grad: Any, var: Any, slots: list[Any]) -> tuple[Array, Array]:
    """The gradient and the variable of one leaf, which must suit each other and the slots."""
    check_real(OP, "params" + path, var)
    var = checks.array(OP, "params" + path, var, "f")
    shape, is_wide = var.shape, getattr(grad, "dtype", None) == wide(var.dtype)
    grad = checks.operand(OP, "updates" + path, grad, grad.dtype if is_wide else var.dtype, shape)
    wanted = [shape[:-1], shape[:-2] + shape[-1:]] if len(shape) > 1 else [shape]
    if (found := [x.shape for x in slots if x is not None]) != wanted:
        raise ValueError(checks.must(OP, "state" + path, f"have slots of shapes {wanted}", found))
    return grad, var


def adafactor(learning_rate: ScalarOrSchedule, **hypers: float) -> optax.GradientTransformation:
    """Divides by a factored estimate of the gradient's size, and steps relative to the variable's.

    Args:
        learning_rate: Step `t` limits it to `1 / sqrt(t)`. Keras does so even without
            `relative_step`.
        hypers: `b2_decay`, `eps1`, `eps2` and `clip_threshold`.
    """
    rate = hyper(OP, "learning_rate", learning_rate)

    def init(params: Tree) -> AdafactorState:
        def zeros(factored: bool, reduce: Callable[[Array], Array]) -> Tree:
            def slot(x: Any) -> Array | None:
                if not is_inexact(x) or (len(jnp.shape(x)) > 1) != factored:
                    return None
                return reduce(jnp.zeros_like(x, wide(jnp.result_type(x))))

            return jax.tree.map(slot, params)

        r, c = zeros(True, lambda x: x.sum(-1)), zeros(True, lambda x: x.sum(-2))
        return AdafactorState(jnp.zeros((), jnp.int32), r, c, zeros(False, lambda x: x))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, AdafactorState]:
        check_params(OP, params, "this optimizer measures their size")
        check_state(OP, state, AdafactorState)
        count = jnp.asarray(optax.safe_increment(state.count))
        now = dict(hypers, lr=value_at(rate, state.count))

        def step(path: str, grad: Any, parts: dict[str, Any]) -> tuple[Any, ...]:
            var, *slots = parts.values()
            if grad is None:
                return None, *slots
            return _adafactor(*_checked(path, grad, var, slots), *slots, count, now)

        trees = dict(params=params, r=state.r, c=state.c, v=state.v)
        structure, leaves = checks.aligned(OP, "updates", updates, trees)
        new = [step(*leaf) for leaf in leaves]
        updates, r, c, v = (structure.unflatten(x[i] for x in new) for i in range(4))
        return updates, AdafactorState(count, r, c, v)

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))
