"""Faults that users of other optimizer libraries have met, each with its answer by pencil."""

import chex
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


def test_float32_accumulator_does_not_stall_at_256():
    one = jnp.ones((), jnp.bfloat16)
    for dtype, expected in (None, 256), (jnp.float32, 257):
        tx = ja.adagrad(0.1, 256, state_dtype=dtype)
        assert float(tx.update(one, tx.init(one))[1].accum) == expected


def test_none_is_not_a_zero_gradient():
    state = [{"a": jnp.full(2, x), "b": jnp.full(2, x)} for x in (1.0, 0.1, 0.0)]
    new = ja.apply_ftrl(*state, {"a": None, "b": jnp.zeros(2)}, 0.1, 0, 0, -0.5)
    chex.assert_trees_all_equal([x["a"] for x in new], [x["a"] for x in state])
    assert_array_equal(new[0]["b"], [0, 0])
