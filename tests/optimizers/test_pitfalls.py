"""Faults that users of other optimizer libraries have met, each with its answer by pencil."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxapply as ja


def test_dense_ftrl_zeroes_weights_without_gradient_and_sparse_does_not():
    state, settings = (np.arange(-2.0, 3), np.full(5, 0.1), np.zeros(5)), (0.1, 0, 0, -0.5)
    assert_array_equal(ja.apply_ftrl(*state, [0, 0, 0, 1, 1], *settings)[0][:2], [0, 0])
    assert_array_equal(ja.sparse_apply_ftrl(*state, [1, 1], [3, 4], *settings)[0][:2], [-2, -1])


def test_shrinkage_stays_out_of_the_accumulator():
    assert_allclose(ja.apply_ftrl_v2(1.0, 0.0, 0.0, 0.1, 0.1, 0, 0, 0.5, -0.5)[1], 0.01, 1e-6)


def test_adam_adds_epsilon_before_bias_correction():
    ours, theirs = (
        tx.update(jnp.array(1e-6), tx.init(jnp.array(0.0)))[0]
        for tx in (ja.adam(1.0, eps=1e-7), optax.adam(1.0, eps=1e-7))
    )
    assert_allclose(ours, -1 / (1 + 0.1 / 0.001**0.5), 1e-4)
    assert_allclose(theirs / ours, 3.78, 2e-3)


def test_adam_takes_nesterov_and_amsgrad_together():
    # m = 1 and v = 1, under a maximum of 4; the step is (0.5 * 2 + 0.5 * m) / sqrt(4).
    tx = ja.adam(1.0, 0.5, 0.75, 0.0, nesterov=True, amsgrad=True)
    assert tx.update(jnp.array(2.0), tx.init(0.0)._replace(vhat=jnp.array(4.0)))[0] == -0.75


def test_the_count_stops_before_it_wraps():
    tx = ja.gradient_descent(0.1)
    state = tx.init(0.0)._replace(count=jnp.int32(2**31 - 1))
    assert tx.update(jnp.array(1.0), state)[1].count == 2**31 - 1


def test_rmsprop_adds_epsilon_inside_the_root():
    var, _, _ = ja.apply_rms_prop(0.0, 0.0, 0.0, 1.0, 0.9, 0.0, 1e-7, 1e-5)
    assert_allclose(var, -1e-5 / (1e-11 + 1e-7) ** 0.5, 1e-6)


@pytest.mark.parametrize("duplicates, expected", [("sequential", 0.8356), ("sum", 0.9012)])
def test_duplicates(duplicates, expected):
    var, _ = ja.sparse_apply_adagrad([1.0], [0.1], 0.1, [1, 1], [0, 0], duplicates=duplicates)
    assert_allclose(var, [expected], atol=5e-5)


def test_momentum_does_not_move_a_row_that_is_not_listed():
    first = ja.sparse_apply_rms_prop(*np.ones((3, 2)), 0.1, 0.9, 0.9, 1e-7, [1], [0])
    second = ja.sparse_apply_rms_prop(*first, 0.1, 0.9, 0.9, 1e-7, [1], [1])
    assert_array_equal(np.array(second)[:, 0], np.array(first)[:, 0])


@pytest.mark.thorough
def test_scheduled_sgd_moves_the_listed_rows():
    tx, params = optax.sgd(optax.linear_schedule(1.0, 0.1, 10)), jnp.zeros(100)
    rows = ja.select_rows(params, [3, 50, 97])
    params, _ = ja.update_rows(tx, jnp.ones_like(rows.params), tx.init(params), params, rows)
    assert_array_equal(params.nonzero()[0], [3, 50, 97])


@pytest.mark.parametrize("shape", [(), (3,), (6,)])
def test_sparse_gradient_does_not_broadcast(shape):
    with pytest.raises(ValueError, match=r"`grad` must have shape \(3, 6\)"):
        ja.sparse_apply_adagrad(*np.ones((2, 6, 6)), 0.1, np.ones(shape), [0, 1, 2])


def test_mixed_dtypes_are_both_named():
    var = jnp.ones(2, jnp.complex64)
    with pytest.raises(TypeError, match="complex64, got float32"):
        ja.apply_adagrad(var, jnp.ones(2), 0.1, var)


def test_injected_hyperparameters_in_float32_move_bfloat16_parameters():
    tx = optax.inject_hyperparams(ja.adam, hyperparam_dtype=jnp.float32)(0.5)
    one = jnp.ones((), jnp.bfloat16)
    assert tx.update(one, tx.init(one))[0] == -0.5


def test_none_is_not_a_zero_gradient():
    state = [{"a": jnp.full(2, x), "b": jnp.full(2, x)} for x in (1.0, 0.1, 0.0)]
    new = ja.apply_ftrl(*state, {"a": None, "b": jnp.zeros(2)}, 0.1, 0, 0, -0.5)
    chex.assert_trees_all_equal([x["a"] for x in new], [x["a"] for x in state])
    assert_array_equal(new[0]["b"], [0, 0])


@pytest.mark.parametrize("native", [True, False])
def test_a_float16_second_moment_does_not_round_to_zero(native):
    tx, weight = ja.adam(1e-3, state_dtype=jnp.float16), jnp.ones(1, jnp.float16)
    step = partial(ja.apply_gradients, tx)
    step, state = jax.jit(step) if native else step, tx.init(weight)
    for grad in 1e-3, *[0] * 9:
        weight, state = step(jnp.full_like(weight, grad), state, weight)
    assert_allclose(weight, 0.9958, atol=0.005)
    assert state.m.dtype == state.v.dtype == jnp.float16


@pytest.mark.parametrize(
    "factory, settings",
    [(ja.adagrad, (0, 1e-10)), (partial(ja.rmsprop, initial_scale=0), ()), (ja.ftrl, (-0.5, 0))],
)
def test_no_float16_accumulator_forgets_that_it_saw_a_gradient(factory, settings):
    tx, weight = factory(1e-3, *settings, state_dtype=jnp.float16), jnp.zeros(1, jnp.float16)
    _, state = tx.update(weight + 1e-4, tx.init(weight), weight)
    assert state[1] > 0 and abs(tx.update(weight, state, weight)[0]) < 1e-3


@pytest.mark.parametrize("leaf", [jax.ShapeDtypeStruct((3,), "float32"), np.ones(3), 1.0])
def test_init_takes_what_optax_takes(leaf):
    ours, (theirs, _) = ja.adam(0.1).init(leaf), optax.adam(0.1).init(leaf)
    chex.assert_trees_all_equal(ours[:3], tuple(theirs), strict=True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_scatter_sums_wide_and_rounds_once(dtype):
    ids, ones = np.zeros(3008, int), np.ones(3008, dtype)
    assert ja.scatter_add(jnp.zeros(2, dtype), ids, ones).tolist() == [3008, 0]
    assert ja.scatter_nd_sub(jnp.zeros(2, dtype), ids[:, None], ones).tolist() == [-3008, 0]


@pytest.mark.parametrize("shape", [(2, 0), (2, 3, 0), (0, 2), (0,)])
def test_an_empty_leaf_leaves_every_state_as_it_was(shape):
    empty = jnp.ones(shape)
    for tx in ja.rowwise_adagrad(0.1, 0.5), ja.adagrad(0.1), ja.ftrl(0.1):
        new, state = ja.apply_gradients(tx, empty, tx.init(empty), empty)
        chex.assert_trees_all_equal((new, state[1:]), (empty, tx.init(empty)[1:]), strict=True)


def test_adadelta_corners():
    # The square overflows, so the step is 0. With no decay and no epsilon, it is 1 / 0.
    new = ja.apply_adadelta([1.0], [0.0], [0.0], 0.5, 0.8, 0.01, [1e20])
    assert_array_equal(new, [[1], [np.inf], [0]])
    assert ja.apply_adadelta(1.0, 0.0, 1.0, 0.5, 1.0, 0.0, 1.0)[0] == -np.inf
    tx = ja.adadelta(0.5, 0.8, 0.01)
    assert tx.update(jnp.array(1e20), tx.init(1.0))[0] == 0


def test_sign_decays_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        decays = ja.linear_sign_decay(10), ja.cosine_sign_decay(2), ja.restart_sign_decay(2)
        assert_allclose([decay(jnp.int32(1)) for decay in decays], [0.9, 0.5, 0.5], 1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "op, expected",
    [
        (ja.scatter_add, [7, 4]),
        (ja.scatter_mul, [8, 3]),
        (ja.scatter_update, [4, 3]),
        (lambda x, ids, grad: ja.sparse_apply_momentum(x, 0 * x, 1.0, grad, ids, 0.0)[0], [-5, -2]),
    ],
)
def test_export_with_a_symbolic_batch(op, expected):
    batch = jax.export.symbolic_shape("batch")
    shapes = jnp.ones(2), *(jax.ShapeDtypeStruct(batch, x) for x in (jnp.int32, jnp.float32))
    exported = jax.export.export(jax.jit(op))(*shapes)
    assert exported.call(jnp.ones(2), jnp.array([0, 1, 0]), jnp.arange(2.0, 5)).tolist() == expected
