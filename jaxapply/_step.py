"""One whole step of any Optax optimizer."""

import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ._core.dataflow import Dataflow, TreeTrace
from ._core.divisors import divides
from ._core.rounding import Seed, check_key, is_half, round_randomly, seed_of, widened
from ._core.skipping import skipping_none
from ._core.types import Tree, is_none
from ._core.widening import in_float32, traced_wide
from ._native import fuse


def apply_gradients(
    tx: optax.GradientTransformation,
    grads: Tree,
    opt_state: optax.OptState,
    params: Tree,
    *,
    rounding_key: Array | None = None,
    **extra_args: Any,
) -> tuple[Tree, optax.OptState]:
    """Calls `tx.update` and `optax.apply_updates` as one step. Returns `(params, opt_state)`.

    On a CPU, inside a `jit` that donates `params` and `opt_state`, the elementwise part of the step
    makes one pass over memory. A parameter whose gradient is `None` stays as it is, and so do its
    slots. `tx.update` is traced as a separate function, so a transform that computes a metric must
    return it in its state. Storing it anywhere else would leak a tracer.

    Args:
        tx: Any Optax transform.
        grads: The gradient with respect to `params`.
        opt_state: The state from `tx.init(params)` or from the last step.
        params: Any pytree of parameters.
        rounding_key: A new random key for each step. With it, the step is computed in float32, and
            half-precision weights and slots are rounded up or down at random, so that changes too
            small for their dtype still count on average.
        extra_args: Passed on to `tx.update`.

    Examples:
        >>> params, tx = jnp.array([1.0, 2.0]), optax.sgd(0.5)
        >>> params, opt_state = ja.apply_gradients(tx, jnp.ones(2), tx.init(params), params)
        >>> print(params)
        [0.5 1.5]
    """
    check_key("apply_gradients", rounding_key)
    return fuse(
        lambda old: stepped(tx, grads, old[1], old[0], rounding_key, extra_args),
        (params, opt_state),
        has_weights=True,
    )


def stepped(
    tx: optax.GradientTransformation,
    grads: Tree,
    opt_state: optax.OptState,
    params: Tree,
    rounding_key: Array | None,
    extra_args: Mapping[str, Any],
) -> tuple[Tree, optax.OptState]:
    """The new `(params, opt_state)`, in plain JAX.

    With a key, `tx` sees float32 in place of half precision, and its results are rounded here. So
    no transform needs the key, however deeply it is nested, and each leaf has its own number.
    """
    step = partial(skipping_none, partial(tx.update, **extra_args))
    seed = None if rounding_key is None else seed_of(rounding_key)
    if seed is None or not any(map(is_half, jax.tree.leaves(opt_state))):
        seen = (grads, params) if seed is None else widened((grads, params))
        updates, new = step(seen[0], opt_state, seen[1])
    else:
        trace = traced_wide(step, tx.init, grads, opt_state, params)
        updates, new = _with_rounded_slots(trace, opt_state, seed, len(jax.tree.leaves(params)))
    return _added(updates, params, seed), new


def _with_rounded_slots(
    trace: TreeTrace, old: optax.OptState, seed: Seed, first: int
) -> tuple[Tree, optax.OptState]:
    """The updates and the new state of a traced step, in half precision wherever `old` is.

    The leaves of `old` are numbered from `first`. The new state may have gained others.
    """
    updates, new = trace.result.fill(in_float32(trace.jaxpr, *trace.arrays))
    places = {path: i for i, (path, _) in enumerate(jax.tree.leaves_with_path(old))}
    slots = jax.tree.leaves(old)
    given = dict(zip(trace.argument.holes(), trace.arrays, strict=True))
    flow = Dataflow(trace.jaxpr)
    inputs = dict(zip(given, flow.inputs, strict=True))

    def narrowed(path: Any, x: Any) -> Any:
        if (i := places.get(path)) is None or not is_half(slots[i]):
            return x
        if x is given[i]:  # As for a frozen parameter, whose slots need no pass over memory.
            return slots[i]
        return round_randomly(x, slots[i].dtype, seed, first + i, divides=divides(flow, inputs[i]))

    return updates, jax.tree.map_with_path(narrowed, new)


def _added(updates: Tree, params: Tree, seed: Seed | None) -> Tree:
    """Returns `params + updates` in the dtypes of `params`, rounded at random if given a `seed`."""
    numbers = itertools.count()

    def add(param: Any, update: Any) -> Any:
        leaf = next(numbers)
        if update is None:
            return param
        if seed is None or not is_half(param):
            return optax.apply_updates(param, update).astype(jnp.result_type(param))
        new = jnp.asarray(param, jnp.float32) + jnp.asarray(update, jnp.float32)
        return round_randomly(new, param.dtype, seed, leaf)

    def add_all(update: Any, param: Any) -> Any:  # A `None` may stand for a subtree.
        return jax.tree.map(lambda x: add(x, update), param)

    return jax.tree.map(add_all, updates, params, is_leaf=is_none)
