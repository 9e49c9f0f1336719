"""Dense training steps, and checks of what `sparse` and `ja.jit` make of them."""

from functools import partial
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from compiled import scratch

import jaxapply as ja
from jaxapply._jit.advice import PassCounter
from jaxapply._jit.deferred import Deferred

HEIGHT, WIDTH = 2**13, 4
"""The smallest table that runs on rows."""
RANDOM = np.random.RandomState(0)
TABLE = np.float32(RANDOM.normal(size=(HEIGHT, WIDTH)))
PARAMS = {"table": TABLE, "head": np.float32(RANDOM.normal(size=WIDTH))}
BATCHES = np.int32(RANDOM.zipf(1.3, (30, 6)) * 977 % HEIGHT)
IDS = np.int32([7, HEIGHT - 1, 7, 0, 300, 7])
strictly = partial(ja.sparse, strict=True)


def loss(params, ids):
    return jnp.square(params["table"][ids] @ params["head"] - ids % 3).mean()


def stepper(tx, loss=loss):
    """The step that Optax's manual teaches."""

    def step(state, batch):
        value, grads = jax.value_and_grad(loss)(state[0], batch)
        updates, opt_state = optax.with_extra_args_support(tx).update(
            grads, state[1], state[0], value=value
        )
        return (optax.apply_updates(state[0], updates), opt_state), value

    return step


def start(tx, params=PARAMS):
    return params, tx.init(params)


def scanned(step):
    return partial(jax.lax.scan, step)


def close(actual, expected, tolerance=1e-5):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x, y = map(jax.random.key_data, (x, y))
        x, y = (np.asarray(z, np.complex128 if z.dtype.kind == "c" else np.float64) for z in (x, y))
        np.testing.assert_allclose(x, y, tolerance, tolerance / 10)


def taller(tree, height):
    """Stand-ins for the leaves, with another number of rows in those as tall as the table."""

    def resized(x):
        shape = [height if n == HEIGHT else n for n in np.shape(x)]
        return jax.ShapeDtypeStruct(shape, jnp.result_type(x))

    return jax.tree.map(resized, tree)


def assert_little_scratch(step, state, *batch, stamps=False):
    """With 2**26 rows, the step has less scratch than one bit a row, beside any `stamps`."""
    used = scratch(strictly(step), taller(state, 2**26), *batch)
    assert used < 2**23 + 2**26 * 4 * stamps, used


def assert_on_rows(step, state, *batch, tolerance=1e-5, stamps=False):
    """The decorated step gives the dense results, and needs nothing as tall as a table."""
    actual, expected = (jax.jit(x)(state, *batch) for x in (strictly(step), step))
    close(actual, expected, tolerance)
    assert_little_scratch(step, state, *batch, stamps=stamps)
    return actual


def in_calls(step, state, batches):
    """The state after a strict call of `ja.jit` for each batch, with no pass between the calls."""
    step, state = ja.jit(step, donate_argnums=0, strict=True), jax.tree.map(own_copy, state)
    with mock.patch.object(PassCounter, "count_pass", side_effect=AssertionError("made a pass")):
        for batch in batches:
            state, _ = step(state, batch)
    return state


def own_copy(x):
    """A leaf that may be donated. One that is behind comes from another run, and stays so."""
    return x if isinstance(x, Deferred) else jnp.copy(x)


def one_by_one(step, state, batches):
    """The state after a call for each batch."""
    step = jax.jit(step)
    for batch in batches:
        state, _ = step(state, batch)
    return state
