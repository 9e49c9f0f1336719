"""`apply_gradients` against `tx.update` and `optax.apply_updates`."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimizers
import pytest
import survey
from compiled import LITTLE, loops, native_only, scratch, table

import jaxapply as ja

each = pytest.mark.parametrize
CLIP = optax.clip_by_global_norm(1.0)
COMMON = {x: getattr(optax, x)(0.1) for x in ("adamw", "adabelief", "lion", "yogi", "adadelta")}
COMMON |= {"clipped adamw": optax.chain(CLIP, COMMON["adamw"])}
COMMON |= {f"ja.{x.name}": x() for x in optimizers.DEFAULTS if "gradient_descent" not in x.name}


def in_one_call(tx, state, grads):
    return ja.apply_gradients(tx, grads, state[1], state[0])


def loss(params):
    return sum(jnp.cos(x).sum() for x in jax.tree.leaves(params))


@each("name", sorted(survey.FACTORIES))
def test_equals_the_two_calls_for_all_of_optax(name):
    tx, params = survey.build(name), survey.PARAMS

    def both(params, state):
        fast = getattr(params, "fast", params)
        value, grads = jax.value_and_grad(loss)(fast)
        extra = {"value": value} if name in survey.NEED_THE_VALUE else {}
        extra = {"obj_fn": loss} if name in survey.NEED_THE_LOSS else extra
        if name in survey.LINE_SEARCHES | {"lbfgs"}:
            extra = {"value": value, "grad": grads, "value_fn": loss}
        if name in survey.PER_EXAMPLE:
            grads = jax.tree.map(lambda x: x[None], grads)
        updates, new_state = tx.update(grads, state, params, **extra)
        theirs = optax.apply_updates(params, updates), new_state
        return ja.apply_gradients(tx, grads, state, params, **extra), theirs

    def numbers(tree):
        return [x for x in jax.tree.leaves(tree) if isinstance(x.dtype, np.dtype)]

    params = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params
    with jax.numpy_rank_promotion("allow"):
        ours, theirs = jax.jit(lambda params: both(params, tx.init(params)))(params)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    chex.assert_trees_all_close(numbers(ours), numbers(theirs), rtol=1e-5, atol=1e-6, strict=True)


@each("name", COMMON)
def test_follows_the_two_calls_for_100_steps(name):
    tx, start = COMMON[name], optimizers.START

    def step(state, grads):
        return in_one_call(tx, state, grads), None

    (actual, _), _ = jax.lax.scan(step, (start, tx.init(start)), optimizers.GRADIENTS)
    expected, _ = optimizers.train(tx, start, optimizers.GRADIENTS)
    assert (abs(actual - expected) <= 2e-5 * abs(expected - start).max(0, keepdims=True)).all()


@native_only
@each("dtype", ["float32", "bfloat16"])
@each("name", COMMON)
def test_is_one_loop_without_scratch(name, dtype):
    step, params = partial(in_one_call, COMMON[name]), table(dtype)
    state = params, jax.eval_shape(COMMON[name].init, params)
    assert loops(step, state, params) == 1
    assert scratch(step, state, params) < LITTLE


@each("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@each("tx", [ja.momentum(0.5), optax.sgd(0.5, 0.9)], ids=["ours", "Optax's"])
def test_a_none_gradient_is_skipped(tx, wrap):
    params = {"moves": jnp.ones(3), "frozen": jnp.ones(3), "absent": None}
    grads = {"moves": jnp.ones(3), "frozen": None, "absent": None}
    new, _ = wrap(partial(in_one_call, tx))((params, tx.init(params)), grads)
    chex.assert_trees_all_equal(new, params | {"moves": jnp.full(3, 0.5)})


def test_leaves_need_not_be_arrays_and_no_tracer_leaks():
    tx = ja.momentum(0.5)

    @jax.jit
    def step(weight):
        params, grads = {"weight": weight, "act": jnp.tanh}, {"weight": weight, "act": None}
        new, _ = ja.apply_gradients(tx, grads, tx.init(grads), params)
        return new["act"](new["weight"])

    with jax.checking_leaks():
        np.testing.assert_allclose(step(jnp.ones(3)), np.tanh([0.5] * 3), rtol=1e-6)
