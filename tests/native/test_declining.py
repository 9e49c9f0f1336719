"""Whatever the loops do not know, and whatever goes wrong in making them, leaves plain JAX."""

import sys

import chex
import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import optax
import pytest
from compiled import loops, native_only
from jax import lax
from jax.experimental import hijax
from jax.extend import core
from jax.interpreters import mlir

import jaxapply as ja
from jaxapply._native import abi, fusion, runtime
from jaxapply._native import loops as emitters

pytestmark = native_only
each = pytest.mark.parametrize
ONES = np.ones(8, np.float32)


def primitive(name, function):
    result = core.Primitive(name)
    result.def_abstract_eval(lambda x, *_: x)
    mlir.register_lowering(result, mlir.lower_fun(function, multiple_results=False))
    return result.bind


class Tripled(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, x):
        return 3 * x


def with_a_ref(x):
    ref = jax.new_ref(x)
    ref[2:] += 1
    return ref[...]


def with_a_token(x):
    return primitive("after", lambda x, _: 7 * x)(x, lax.after_all(lax.create_token()))


def with_a_rule(x):
    function = jax.custom_jvp(lambda x: 2 * x)
    function.defjvp(lambda primals, tangents: (2 * primals[0], tangents[0]))
    return function(x)


def with_a_gradient(x):
    function = jax.custom_vjp(lambda x: 2 * x)
    function.defvjp(lambda x: (2 * x, None), lambda _, x: (x,))
    return function(x)


FEATURES = {
    "checkpoint": (lambda x: jax.checkpoint(jnp.sin)(x), None),
    "remat3": (lambda x: jax.checkpoint(jnp.sin)(x), "remat3"),
    "custom_jvp3": (with_a_rule, "custom_jvp3"),
    "custom_vjp3": (with_a_gradient, "custom_vjp3"),
    "HiJAX": (lambda x: Tripled(jax.typeof(x))(x), None),
    "a primitive with a known name": (primitive("sqrt", lambda x: 5 * x), None),
    "a ref": (with_a_ref, None),
    "a token": (with_a_token, None),
    "keys": (
        lambda x: x + jax.vmap(jax.random.uniform)(jax.random.split(jax.random.key(0), 8)),
        None,
    ),
    "a callback": (lambda x: jax.pure_callback(np.negative, x, x), None),
    "an accuracy": (lambda x: lax.exp(x, accuracy=lax.AccuracyMode.DEFAULT), None),
    "other dtypes": (
        lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype) + x.astype("int4").astype(x.dtype),
        None,
    ),
}


@pytest.fixture
def flags():
    changed = {}

    def turn_on(flag):
        if not hasattr(jax.config, flag):
            pytest.skip(f"This JAX has no {flag}.")
        changed[flag] = getattr(jax.config, flag)
        jax.config.update(flag, True)

    yield turn_on
    for flag, old in changed.items():
        jax.config.update(flag, old)


@pytest.mark.thorough
@each("name", FEATURES)
def test_a_transform_works_as_with_plain_optax(name, flags):
    function, flag = FEATURES[name]
    if flag:
        flags(f"jax_{flag}")
    tx = optax.chain(optax.stateless(lambda x, _: function(x)), optax.sgd(0.5, 0.9))
    arguments = np.arange(8, dtype=np.float32), tx.init(ONES), ONES

    def with_optax(grads, state, params):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    ours = jax.jit(lambda *x: ja.apply_gradients(tx, *x))(*arguments)
    chex.assert_trees_all_close(ours, jax.jit(with_optax)(*arguments), rtol=1e-6)


def momentum(state, grad):
    return ja.apply_momentum(*state, 0.5, grad, 0.5)


@pytest.fixture
def fresh(monkeypatch):
    """As if no loop had been made in this process, for a test that can make none."""
    monkeypatch.setattr(runtime, "_failures", [])
    monkeypatch.setattr(runtime, "_registered", set())
    emitters.dense.cache_clear()
    runtime._try_an_empty_loop.cache_clear()
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.thorough
def test_the_switch(fresh, monkeypatch):
    monkeypatch.setenv("JAXAPPLY_NATIVE", "0")
    assert "native" not in str(jax.make_jaxpr(momentum)((ONES, ONES), ONES))


def fail(*args, **options):
    raise TypeError("a surprise")


FAULTS = {
    "another major version": (abi, "NEWEST", (1, 0)),
    "too old for this XLA": (abi, "NEWEST", (0, 0)),
    "llvmlite": (llvm, "parse_assembly", fail),
    "the capsule": (jax.ffi, "pycapsule", fail),
    "the registration": (jax.ffi, "register_ffi_target", fail),
    "the rewrite": (fusion, "LoopCall", fail),
}


@each("name", FAULTS)
def test_any_failure_turns_the_loops_off_with_one_warning(fresh, monkeypatch, name):
    monkeypatch.setattr(*FAULTS[name])
    if name == "the rewrite":
        monkeypatch.setattr(runtime, "_try_an_empty_loop", lambda: None)
    with pytest.warns(UserWarning, match="without its native loops") as warnings:
        np.testing.assert_array_equal(momentum((ONES, ONES), ONES), [ONES / 4, 1.5 * ONES])
        assert loops(momentum, (ONES[1:],) * 2, ONES[1:]) == 0
    assert len(warnings) == 1


def test_a_step_that_plain_jax_cannot_lower_leaves_the_loops_on():
    unlowered = core.Primitive("unlowered")
    unlowered.def_abstract_eval(lambda x: x)
    tx = optax.chain(optax.stateless(lambda x, _: unlowered.bind(x)), optax.sgd(0.5, 0.9))
    with pytest.raises(NotImplementedError, match="unlowered"):
        jax.jit(lambda *x: ja.apply_gradients(tx, *x))(ONES, tx.init(ONES), ONES)
    assert loops(momentum, (ONES[3:],) * 2, ONES[3:]) == 1


@pytest.mark.skipif(not hasattr(core.Jaxpr, "jaxpr"), reason="This JAX has no such accessor.")
def test_nothing_needs_the_accessor_that_jax_will_delete(monkeypatch):
    def only_for_jax(self):
        assert not sys._getframe(1).f_globals["__name__"].startswith("jaxapply")
        return self

    def step(state, ids):
        state = momentum(state, state[0])
        return ja.sparse_apply_adagrad(*state, 0.1, state[0], ids, duplicates="sum")

    monkeypatch.setattr(core.Jaxpr, "jaxpr", property(only_for_jax))
    assert loops(step, (ONES[:7],) * 2, np.arange(7)) >= 3
