"""Training half-precision weights, from fresh state and from what version 0.2 stored."""

import inspect
import pickle
import warnings
from functools import partial
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimizers
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose

import jaxapply as ja
from jaxapply._core.rounding import round_randomly
from jaxapply._step import stepped

each = pytest.mark.parametrize
halves = each("dtype", ["bfloat16", "float16"])
KEY, ONES = jax.random.key(0), jnp.ones(1000, jnp.bfloat16)
FACTORIES = [x.factory for x in optimizers.DEFAULTS] + [ja.rowwise_adagrad]
# `v` after gradients of 1 for 100 steps and of 0 for 5,000.
PULSE, FADED = np.arange(5100) < 100, (1 - 0.999**100) * 0.999**5000


def train(tx, params, gradients, key=None):
    """One step for each number in `gradients`, which is the gradient of every weight."""

    def step(both, inputs):
        count, grad = inputs
        grads = jnp.full_like(params, grad)
        rounding_key = None if key is None else jax.random.fold_in(key, count)
        return ja.apply_gradients(tx, grads, both[1], both[0], rounding_key=rounding_key), None

    steps = np.arange(len(gradients)), np.float32(gradients)
    return jax.lax.scan(step, (params, tx.init(params)), steps)[0]


def mean(x):
    return np.float64(x).mean()


@halves
def test_by_default_a_second_moment_decays_and_an_accumulator_grows(dtype):
    weight = jnp.ones(1, dtype)
    assert_allclose(train(ja.adam(), weight, PULSE)[1].v, FADED, 1e-3)
    assert_allclose(train(ja.adagrad(0.1), weight, [1] * 1000)[1].accum, 1000.1, 1e-6)


@each("optimizer", optimizers.ALL, ids=str)
def test_slots_are_float32_by_default(optimizer):
    tx, params = optimizer(), [ONES, ONES.astype(jnp.float16)]
    wide = jax.eval_shape(tx.init, optax.tree.cast(params, jnp.float32))
    after = jax.eval_shape(lambda: optimizers.step(tx, params, tx.init(params), params))
    chex.assert_trees_all_equal_shapes_and_dtypes(after, (params, wide))


@each("dtype", ["bfloat16", "float16", "float8_e5m2"])
def test_an_update_needs_no_params_and_has_their_dtype(dtype):
    tx, one = ja.adam(0.5), jnp.ones((), dtype)
    chex.assert_trees_all_equal(tx.update(one, tx.init(one))[0], -one / 2, strict=True)


@pytest.mark.thorough
@each(
    "tx, slot",
    [
        (ja.adam(state_dtype=jnp.bfloat16), "v"),
        (optax.adam(1e-3), "nu"),
        (optax.apply_if_finite(optax.chain(ja.adam(state_dtype=jnp.bfloat16)), 1), "v"),
    ],
    ids=["ours", "optax", "nested"],
)
def test_with_a_key_a_bfloat16_second_moment_decays(tx, slot):
    params, state = train(tx, ONES, PULSE, KEY)
    assert sum(x.nbytes for x in jax.tree.leaves((params, state)) if x.ndim) == 6 * ONES.size
    assert_allclose(mean(optax.tree.get(state, slot)), FADED, 0.03)


def test_with_a_key_a_bfloat16_second_moment_follows_noisy_gradients():
    gradients = np.random.RandomState(0).normal(size=4000) * np.geomspace(1, 0.1, 4000)
    gradients = np.float64(gradients.astype(jnp.bfloat16))
    expected = 0.001 * np.polyval(gradients**2, 0.999)
    _, state = train(ja.adam(state_dtype=jnp.bfloat16), ONES, gradients, KEY)
    assert_allclose(mean(state.v), expected, 0.03)


@halves
def test_with_a_key_an_accumulator_grows_and_small_steps_count(dtype):
    params, state = train(ja.adagrad(1e-3, state_dtype=dtype), ONES.astype(dtype), [1] * 3000, KEY)
    assert_allclose(mean(state.accum), 3000.1, 0.01)
    assert_allclose(mean(params), 1 - 1e-3 * ((np.arange(3000) + 1.1) ** -0.5).sum(), 0.005)


def test_with_a_key_optaxs_decay_and_clipping_are_computed_in_float32():
    decaying = optax.adamw(0.01, weight_decay=0.02)
    assert_allclose(mean(train(decaying, ONES, [0] * 500, KEY)[0]), 0.9998**500, 0.005)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.5))
    assert (train(clipped, jnp.ones(4, jnp.float16), [300], KEY)[0] == 0.75).all()


def test_with_a_key_a_float16_second_moment_does_not_round_to_zero():
    _, state = train(ja.adam(state_dtype=jnp.float16), ONES.astype(jnp.float16), [1e-4], KEY)
    assert (state.v == np.finfo(np.float16).smallest_subnormal).all()


@pytest.mark.thorough
@each(
    "tx, expected",
    [
        (optax.adam(1e-3), -0.0060),  # As in float32.
        (optax.adam(1e-3, mu_dtype=jnp.float16), -0.0060),
        (optax.apply_if_finite(optax.adam(1e-3, mu_dtype=jnp.float16), 1), -0.0060),
        (optax.MultiSteps(optax.sgd(1.0, 0.9, accumulator_dtype=jnp.float16), 2), -0.05),
        (ja.momentum(1.0, 0.9, state_dtype=jnp.float16), -0.1),
    ],
    ids=["optax", "mu_dtype", "mu_dtype in a cond", "cast and cast back", "ours"],
)
def test_with_a_key_float16_momentum_dies_away(tx, expected):
    params, state = train(tx, jnp.zeros(1000, jnp.float16), [0.01] + [0] * 500, KEY)
    momentum, *_ = (x for x in jax.tree.leaves(state) if x.ndim)
    assert not momentum.any()
    # Adam's `nu` of 1e-7 is 6e-8 or 1.2e-7, which lengthens the mean step by 4%.
    assert_allclose(mean(params), expected, 0.05)


F16 = {"state_dtype": jnp.float16}
DIVISORS = {
    "adam": (optax.adam(0.1), "nu"),
    "amsgrad": (ja.adam(amsgrad=True, **F16), "v vhat"),
    "adabelief": (optax.adabelief(0.1), "nu"),
    "lamb": (optax.lamb(0.1), "nu"),
    "centered": (optax.rmsprop(0.1, centered=True, momentum=0.9), "nu"),
    "clipped momentum": (optax.chain(optax.trace(0.9), optax.clip_by_global_norm(1.0)), ""),
    "adadelta": (ja.adadelta(**F16), "accum"),
    "ftrl": (ja.ftrl(0.1, **F16), "accum"),
    "accumulated": (optax.MultiSteps(optax.yogi(0.1), 2), "nu"),
}


@each("name", DIVISORS)
def test_with_a_key_only_slots_that_divide_are_kept_above_zero(name):
    (tx, expected), params = DIVISORS[name], jnp.ones(2, jnp.float16)
    state = tx.init(params)
    with mock.patch("jaxapply._step.round_randomly", wraps=round_randomly) as rounding:
        jax.eval_shape(lambda: stepped(tx, params, state, params, KEY, {}))
    paths = [path for path, _ in jax.tree.leaves_with_path((params, state))]
    kept = [paths[x.args[3]][-1].name for x in rounding.call_args_list if x.kwargs.get("divides")]
    assert kept == expected.split()


def test_an_op_keeps_only_the_slot_that_divides_above_zero():
    zero, grad = jnp.zeros(1, jnp.float16), jnp.float16([1e-4])
    _, accum, accum_update = ja.apply_adadelta(zero, zero, zero, 1.0, 0.95, 1e-8, grad)
    assert (accum, accum_update) == (np.finfo(np.float16).smallest_subnormal, 0)


def test_with_a_key_float16_momentum_dies_away_in_update_rows():
    tx, table = optax.sgd(1.0, 0.5), jnp.zeros((9, 100), jnp.float16)

    def step(both, count):
        rows, key = ja.select_rows(both[0], [3]), jax.random.fold_in(KEY, count)
        grads = jnp.full_like(rows.params, 1e-6) * (count == 0)
        return ja.update_rows(tx, grads, both[1], both[0], rows, rounding_key=key), None

    (table, state), _ = jax.lax.scan(step, (table, tx.init(table)), np.arange(40))
    assert not state[0].trace.any()
    assert_allclose(mean(table[3]), -2e-6, 0.05)


def test_with_a_key_slots_that_a_cond_casts_are_right_on_average():
    tx = optax.apply_if_finite(optax.adam(1e-3, 0.5, mu_dtype=jnp.bfloat16), 1)
    _, state = train(tx, ONES, [1] * 1000, KEY)
    assert_allclose(mean(optax.tree.get(state, "nu")), 1 - 0.999**1000, 0.01)


def test_a_key_suits_a_transform_that_casts_its_own_slots_in_a_cond():
    tx = optax.apply_if_finite(optax.adam(1e-3, mu_dtype=jnp.bfloat16), 1)
    assert_allclose(mean(train(tx, ONES, [1], KEY)[0]), 0.999, 3e-4)


@halves
@each("factory", [x for x in FACTORIES if x is not ja.gradient_descent])
def test_injected_hyperparameters_in_half_precision_are_refused(factory, dtype):
    params = jnp.ones(2, dtype)
    with pytest.raises(TypeError, match=f"{factory.__name__}: .*hyperparam_dtype=jnp.float32"):
        optax.inject_hyperparams(factory)(0.1).init(params)
    state = optax.inject_hyperparams(factory, hyperparam_dtype=jnp.float32)(0.1).init(params)
    chex.assert_trees_all_equal(state.inner_state, factory(0.1).init(params), strict=True)


def test_an_injected_state_dtype_must_be_static():
    inject = partial(optax.inject_hyperparams, ja.adam, hyperparam_dtype=jnp.float32)
    with pytest.raises(TypeError, match='static_args="state_dtype"'):
        inject()(0.5, state_dtype=jnp.bfloat16).init(ONES)
    params, state = train(inject("state_dtype")(0.5, state_dtype=jnp.bfloat16), ONES, [1])
    assert (params == 0.5).all() and state.inner_state.v.dtype == jnp.bfloat16


@each("factory", [x for x in FACTORIES if "state_dtype" in inspect.signature(x).parameters])
def test_a_state_dtype_that_cannot_work_is_refused(factory):
    for dtype in jnp.float8_e4m3fn, (jnp.bfloat16, jnp.float32), jnp.int16, "bf16", ">f4":
        with pytest.raises(TypeError, match=f"{factory.__name__}: `state_dtype` must be a"):
            factory(0.1, state_dtype=dtype)


@halves
def test_centered_rmsprop_refuses_slots_in_which_a_steady_gradient_gives_nan(dtype):
    with pytest.raises(TypeError, match="`state_dtype` must be at least float32 with `centered`"):
        ja.rmsprop(0.1, centered=True, state_dtype=dtype)
    steady = np.random.RandomState(0).normal(1, 0.02, 500)
    chex.assert_tree_all_finite(train(ja.rmsprop(0.1, centered=True), jnp.ones(1, dtype), steady))


def both_halves(bfloat16, float16):
    return {"b": jnp.bfloat16(bfloat16), "h": jnp.float16(float16)}


# Version 0.2 made these with `adam(0.1)`, from weights and gradients of `GRADS`: the weights and
# state after three steps, and the weights after a fourth.
GRADS = both_halves([1, -2], [1, -2])
STORED = (
    both_halves([0.6953125, -1.6953125], [0.6997070, -1.7011719]),
    ja.AdamState(
        jnp.int32(3),
        both_halves([0.2714844, -0.5429688], [0.2709961, -0.5419922]),
        both_halves([0.002990723, 0.01196289], [0.002996445, 0.01198578]),
    ),
)
FOURTH = both_halves([0.59375, -1.59375], [0.5996094, -1.6015625])


def test_half_precision_slots_from_a_pickle_train_on_as_they_are_or_widened():
    tx, (params, stored) = ja.adam(0.1), pickle.loads(pickle.dumps(STORED))
    for state in stored, optax.tree.cast_like(stored, tx.init(params)):
        new, new_state = jax.jit(ja.apply_gradients, static_argnums=0)(tx, GRADS, state, params)
        chex.assert_trees_all_equal(new, FOURTH, strict=True)
        chex.assert_trees_all_equal_dtypes(new_state, state)


def test_orbax_widens_half_precision_slots_into_a_fresh_state(tmp_path):
    tx = ja.adam(0.1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", STORED)
        checkpointer.wait_until_finished()
        params, state = checkpointer.restore(tmp_path / "run", (GRADS, tx.init(GRADS)))
    chex.assert_trees_all_equal(state, optax.tree.cast_like(STORED[1], tx.init(GRADS)), strict=True)
    chex.assert_trees_all_equal(ja.apply_gradients(tx, GRADS, state, params)[0], FOURTH)


def test_upgrade_widens_the_slots_that_orbax_restores_into_an_item(tmp_path):
    """Unlike `StandardCheckpointer`, this one takes only the structure of its target."""
    tx = ja.adam(0.1)
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", STORED)
        with warnings.catch_warnings(action="ignore"):  # It asks for shardings.
            restored = checkpointer.restore(tmp_path / "run", item=(GRADS, tx.init(GRADS)))
    chex.assert_trees_all_equal_dtypes(restored, STORED)
    params, state = ja.upgrade(tx, *restored)
    chex.assert_trees_all_equal(state, optax.tree.cast_like(STORED[1], tx.init(GRADS)), strict=True)
    chex.assert_trees_all_equal(ja.apply_gradients(tx, GRADS, state, params)[0], FOURTH)
