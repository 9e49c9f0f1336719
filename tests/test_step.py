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


VALUE_AND_GRAD = jax.jit(jax.value_and_grad(loss))


@each("name", sorted(survey.FACTORIES))
@pytest.mark.slow
def test_equals_the_two_calls_for_all_of_optax(name):
    tx, params = survey.build(name), survey.PARAMS

    def both(params, state, value, grads):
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

    value, grads = VALUE_AND_GRAD(params)
    params = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params
    with jax.numpy_rank_promotion("allow"):
        ours, theirs = jax.jit(both)(params, tx.init(params), value, grads)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    chex.assert_trees_all_close(numbers(ours), numbers(theirs), rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.thorough
@each("name", COMMON)
def test_follows_the_two_calls_for_100_steps(name):
    tx, start = COMMON[name], optimizers.START

    def step(state, grads):
        return in_one_call(tx, state, grads), None

    (actual, _), _ = jax.lax.scan(step, (start, tx.init(start)), optimizers.GRADIENTS)
    expected, _ = optimizers.train(tx, start, optimizers.GRADIENTS)
    assert (abs(actual - expected) <= 2e-5 * abs(expected - start).max(0, keepdims=True)).all()


@pytest.mark.thorough
@native_only
@each("dtype", ["float32", "bfloat16"])
@each("name", COMMON)
def test_is_one_loop_without_scratch(name, dtype):
    step, params = partial(in_one_call, COMMON[name]), table(dtype)
    state = params, jax.eval_shape(COMMON[name].init, params)
    assert loops(step, state, params) == 1
    assert scratch(step, state, params) < LITTLE


@each("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@each(
    "tx",
    [
        *(
            ja.momentum(0.5),
            optax.sgd(0.5, 0.9),
            optax.adamw(0.5, weight_decay=0.0),
            optax.sgd(0.5),
        ),
        optax.partition({0: optax.adam(0.5), 1: optax.adamw(1.0)}, {"moves": 0, "frozen": 1}),
    ],
    ids=["ja.momentum", "momentum", "adamw", "sgd", "partition"],
)
def test_a_none_gradient_is_skipped(tx, wrap):
    params = {"moves": jnp.ones(3), "frozen": jnp.ones(2)}
    _, state = in_one_call(
        tx, (params, tx.init(params)), {"moves": jnp.zeros(3), "frozen": jnp.ones(2)}
    )
    grads = {"moves": jnp.ones(3), "frozen": None}
    new, new_state = wrap(partial(in_one_call, tx))((params, state), grads)
    expected, _ = optimizers.step(tx, params, state, params)
    chex.assert_trees_all_close(new, expected | {"frozen": params["frozen"]}, rtol=1e-5)
    chex.assert_trees_all_equal_shapes_and_dtypes(new_state, state)
    for before, after in zip(*map(jax.tree.leaves, (state, new_state)), strict=True):
        assert (before == after).all() == (before.shape == (2,))


@each("inner", [optax.adam(0.5), ja.adam(0.5)], ids=["optax", "ours"])
def test_a_none_gradient_is_skipped_in_flattened_slots(inner):
    tx, params = optax.flatten(inner), {"frozen": jnp.ones(2), "moves": jnp.ones(3)}
    _, state = in_one_call(tx, (params, tx.init(params)), params)
    new, new_state = in_one_call(tx, (params, state), params | {"frozen": None})
    chex.assert_trees_all_close(new, params | {"moves": jnp.full(3, 0.5)}, rtol=1e-4)
    _, m, v = jax.tree.leaves(new_state)
    np.testing.assert_allclose(m, [0.1] * 2 + [0.19] * 3, 1e-6)
    np.testing.assert_allclose(v, [0.001] * 2 + [0.001999] * 3, 1e-4)


@each("name", ["fromage", "lamb", "lars", "novograd", "sm3", "adafactor"])
def test_a_none_gradient_is_as_if_that_parameter_were_absent(name):
    tx, params = survey.build(name), survey.PARAMS
    rest = {"embedding": params["embedding"]}

    @jax.jit
    def both():
        new, _ = in_one_call(tx, (params, tx.init(params)), rest | {"dense": None})
        return new, params | optimizers.step(tx, rest, tx.init(rest), rest)[0]

    with jax.numpy_rank_promotion("allow"):
        chex.assert_trees_all_close(*both(), rtol=1e-6)


@pytest.mark.thorough
@each("tx", [*(x() for x in optimizers.DEFAULTS), ja.rowwise_adagrad(0.1), optax.adamw(0.1)])
def test_integers_and_random_keys_among_the_parameters_are_left_alone(tx):
    weights = {"weight": optimizers.START}
    others = {"ids": jnp.arange(3), "flag": np.array(True), "key": jax.random.key(0), "size": 3}
    params = weights | others
    new, state = in_one_call(tx, (params, tx.init(params)), weights | dict.fromkeys(others))
    assert all(new[name] is x for name, x in others.items())
    expected, _ = optimizers.step(tx, weights, tx.init(weights), weights)
    np.testing.assert_allclose(new["weight"], expected["weight"], 1e-6)
    chex.assert_trees_all_equal_structs(state, tx.init(params))


def test_a_value_still_equals_its_own_maximum():
    def largest(grads, error, params):
        total = 0.9 * error + 0.1 * grads
        keep = abs(total) >= abs(total).max()
        return jnp.where(keep, 1.0, 0), jnp.where(keep, 0, total)

    tx, start = optax.GradientTransformation(jnp.zeros_like, largest), jnp.zeros(64)
    grads = np.float32(np.random.RandomState(0).normal(size=(200, 64)))
    scan = jax.jit(
        lambda: jax.lax.scan(lambda *x: (in_one_call(tx, *x), None), (start, start), grads)
    )
    (params, _), _ = scan.lower().compile({"xla_backend_optimization_level": 3})()
    assert params.sum() == 200


def test_leaves_need_not_be_arrays_and_no_tracer_leaks():
    tx = ja.momentum(0.5)

    @jax.jit
    def step(weight):
        params, grads = {"weight": weight, "act": jnp.tanh}, {"weight": weight, "act": None}
        new, _ = ja.apply_gradients(tx, grads, tx.init(grads), params)
        return new["act"](new["weight"])

    with jax.checking_leaks():
        np.testing.assert_allclose(step(jnp.ones(3)), np.tanh([0.5] * 3), rtol=1e-6)
