"""Where the native loops run, and that everywhere else gets plain JAX with the same results."""

import functools
import os
import subprocess
import sys

import cases
import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiled import loops, native_only
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import checkify
from sharded import make_mesh, split

import jaxapply as ja
from jaxapply._native import fuse

pytestmark = native_only
each = pytest.mark.parametrize
WITH_SLOTS = [x for x in cases.DENSE if len(x.state_names) > 1 and "update_slots" not in x.settings]
INDEXED = cases.plain(cases.SPARSE) + cases.STATE[3:]
ONES = np.ones(8, np.float32)


def momentum(state, grad, lr=0.5):
    return ja.apply_momentum(*state, lr, grad, 0.5)


def lowered(function, *arguments, **options):
    return jax.jit(function).trace(*arguments).lower(**options).as_text()


@pytest.mark.slow
@each(
    "case, dtype",
    [(x, "float32") for x in WITH_SLOTS + INDEXED]
    + [
        (x, y)
        for x in cases.plain(WITH_SLOTS + INDEXED)
        for y in ("float64", "bfloat16", "float16")
    ],
    ids=str,
)
def test_op_is_one_loop_that_computes_everything(case, dtype):
    with jax.enable_x64(dtype == "float64"):
        text = lowered(case.step, case.state(jnp.dtype(dtype)), case.operands(0, jnp.dtype(dtype)))
    sums_first = "16" in dtype and case.name.endswith(("Add", "Sub"))
    assert text.count("custom_call @jaxapply_") == 1 + sums_first
    if case in WITH_SLOTS:
        on_arrays = [x for x in text.splitlines() if "stablehlo." in x and "<6x3x" in x]
        assert len(on_arrays) == 1


def test_refs_and_trees_get_the_same_loop():
    var, accum = ja.Ref(ONES), ja.Ref(ONES)
    keywords = {"var": var, "accum": accum, "lr": 0.5, "momentum": 0.5}
    step = ja.function(lambda x: ja.raw_ops.ApplyMomentum(**keywords, grad=x))
    assert "jaxapply_" in step.lower(ONES).as_text()
    tree = {"a": ONES, "b": np.ones((2, 3), np.float32)}
    names = [x.partition("(")[0] for x in lowered(momentum, (tree, tree), tree).split("@jaxapply_")]
    assert len(names) == 3 and names[1] == names[2]


@pytest.mark.thorough
@each(
    "case, duplicates",
    [(x, None) for x in cases.STATE[3:]]
    + [(x, y) for x in cases.plain(cases.SPARSE)[1::3] for y in ("sequential", "sum")],
    ids=str,
)
@settings(derandomize=True, database=None, deadline=None, max_examples=4)
@given(st.integers(0, 2**31), st.sampled_from([1.05, 1.3]))
def test_indexed_op_equals_the_plain_path_on_batches_that_threads_share(
    case, duplicates, seed, skew
):
    random, state = np.random.RandomState(seed), case.state(shape=(3000, 3))
    ids = np.int32(random.zipf(skew, 4000) * 977 % 3002 - 1)
    shape = (4000,) if "Nd" in case.name else (4000, 3)
    operands = {
        "indices": np.stack([ids, random.randint(-1, 4, 4000)], -1) if "Nd" in case.name else ids
    }
    operands["grad" if duplicates else "updates"] = np.float32(random.normal(1, 0.01, shape))
    both = _both_paths(case.name, duplicates)
    chex.assert_trees_all_close(*both(state, operands), rtol=2e-4, atol=1e-5)


@functools.cache
def _both_paths(name, duplicates):
    case = next(x for x in INDEXED if x.name == name)
    step = functools.partial(case.step, **{"duplicates": duplicates} if duplicates else {})

    def both(*arguments):
        plain = jax.vmap(step)(*jax.tree.map(lambda x: x[None], arguments))
        return step(*arguments), jax.tree.map(lambda x: x[0], plain)

    return jax.jit(both)


@each("platform", ["cuda", "tpu"])
def test_accelerators_and_exports_hold_no_trace_of_it(platform):
    assert "jaxapply_" not in lowered(momentum, (ONES, ONES), ONES, lowering_platforms=(platform,))
    exported = jax.export.export(jax.jit(momentum))((ONES, ONES), ONES)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call((ONES, ONES), ONES), [ONES / 4, 1.5 * ONES])


@each("kind", ["Auto", "Explicit"])
def test_several_devices_get_plain_jax(kind):
    state, grad = split(make_mesh(kind), ((ONES, ONES), ONES))
    assert loops(momentum, state, grad) == 0


def test_one_device_that_is_not_the_first():
    state, grad = jax.device_put(((ONES, ONES), ONES), jax.devices()[-1])
    assert loops(momentum, state, grad) == 1
    np.testing.assert_array_equal(momentum(state, grad), [ONES / 4, 1.5 * ONES])


def test_complex_numbers_get_plain_jax():
    assert loops(momentum, (np.complex64(ONES),) * 2, np.complex64(ONES)) == 0


def test_transformations_see_plain_jax():
    def var(grad):
        return jax.jit(momentum)((0 * ONES, 0 * grad), grad)[0]

    for transformed in [
        jax.grad(lambda x: var(x).sum()),
        jax.grad(jax.checkpoint(lambda x: var(x).sum())),
        lambda x: jax.jvp(var, (x,), (x,))[1],
        lambda x: jax.vmap(var)(x[None])[0],
        lambda x: jax.linear_transpose(var, x)(x)[0],
    ]:
        assert "jaxapply_" not in lowered(transformed, ONES)
        np.testing.assert_array_equal(transformed(ONES), -ONES / 2)


def test_vmap_leaves_unbatched_what_does_not_depend_on_the_batch():
    var, accum = jax.vmap(momentum, (None, None, 0), (0, None))((ONES, ONES), ONES, jnp.ones(2))
    assert (var.shape, accum.shape) == ((2, 8), (8,))


def test_checkify_and_debug_nans_find_a_nan_made_in_a_loop():
    def step(x):
        return ja.apply_adagrad(x, x, 0.1, x)

    error, _ = jax.jit(checkify.checkify(step, checkify.nan_checks))(0 * ONES)
    assert "nan generated" in error.get()
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        step(0 * ONES)


def test_unknown_primitives_stay_in_xla_and_effects_happen_once():
    def step(state, grads, effect):
        def update(x, _):
            effect(x)
            return jnp.tanh(x)

        tx = optax.chain(optax.stateless(update), optax.sgd(1.0, 0.5))
        return ja.apply_gradients(tx, grads, state[1], state[0])

    calls, state = [], (ONES, optax.chain(optax.identity(), optax.sgd(1.0, 0.5)).init(ONES))
    assert loops(functools.partial(step, effect=id), state, ONES) == 1
    for effect in id, functools.partial(jax.debug.callback, calls.append):
        params, _ = jax.jit(step, static_argnums=2)(state, ONES, effect)
        np.testing.assert_allclose(params, 1 - np.tanh(ONES), rtol=1e-6)
    jax.effects_barrier()
    assert len(calls) == 1


SCRIPT = """
import os, sys
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # XLA's pool then has one thread.
import jax, jaxapply as ja, numpy as np
assert "llvmlite" not in sys.modules
jax.monitoring.register_event_listener(lambda event, **_: print(event))
ones = np.ones(2**20, np.float32)
var, accum = ja.apply_momentum(ones, ones, 0.5, ones, 0.5)
assert "llvmlite" in sys.modules and set(np.asarray(var).tolist()) == {0.25}
"""


@pytest.mark.slow
def test_the_persistent_cache_serves_another_process_with_a_pool_of_one(tmp_path):
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", SCRIPT], env=environment, text=True, timeout=100
        )
        for _ in range(2)
    )
    assert "cache_hits" not in first and "cache_hits" in second and "cache_misses" not in second


def test_a_scatter_keeps_the_precision_that_it_was_traced_in_and_leaks_no_tracer():
    def step(x):
        with jax.enable_x64():
            x = x.astype("float64")
            return ja.scatter_add(x, np.int32([3, 2, 1, 0]), 3 * x).astype("float32")

    with jax.checking_leaks():
        assert jax.jit(step)(jnp.arange(1.0, 5)).tolist() == [13, 11, 9, 7]


@each(
    "unusual",
    [
        lambda x: jax.lax.broadcast_in_dim(x[:, :1], (3, 3), (1, 0)),
        lambda x: jax.lax.broadcast_in_dim(x[0], (3, 3), (1,)),
        lambda x: jax.lax.mul(x, x + 0.01, out_dtype="bfloat16").astype("float32"),
    ],
    ids=["permuted axes", "columns", "out_dtype"],
)
def test_parameters_that_change_a_primitive_are_respected(unusual):
    def step(state):
        return fuse(lambda x: (x[0] + unusual(x[1]), x[0] - x[1]), state)

    state = (jnp.arange(9.0).reshape(3, 3),) * 2
    chex.assert_trees_all_close(jax.jit(step)(state), step(state), rtol=4e-3)
