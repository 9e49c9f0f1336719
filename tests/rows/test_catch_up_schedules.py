"""What a schedule does outside the run: `catch_up` follows it or asks for an end."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from zipf_runs import (
    COSINE,
    IDS,
    TABLE,
    dense_step,
    error,
    row_step,
    run,
    with_decay,
)

import jaxapply as ja

each = pytest.mark.parametrize


@each("make", [ja.momentum, ja.adam, partial(ja.adam, eps=0)])
def test_a_rate_of_zero_makes_no_nan_on_the_way(make):
    tx, params = ja.catch_up(make(lambda count: 0.0 * count)), jnp.ones(2)
    with jax.debug_nans(True), jax.debug_infs(True):
        np.testing.assert_array_equal(tx.update(params, tx.init(params), params)[0], 0)


def test_a_rate_that_rises_exponentially_needs_an_end():
    rising, start = partial(optax.exponential_decay, 1e-7, 100, 1e6), {"table": TABLE}
    ends_as_nan, late = lambda t: rising()(t) * COSINE(t), rising(transition_begin=10**6)
    for rate in rising(), ends_as_nan, late:
        with pytest.raises(ValueError, match=r"`learning_rate` must not soar \(hold"):
            ja.catch_up(ja.momentum(rate))
    rate = rising(end_value=0.1)
    actual, _ = ja.settle(*run(row_step, ja.catch_up(ja.momentum(rate)), start, IDS[:100]))
    assert error(actual, run(dense_step, optax.sgd(rate, 0.9), start, IDS[:100])[0]) < 1e-4


@each(
    "inner",
    [
        ja.keras_momentum(optax.exponential_decay(1e-7, 100, 1e6)),  # Its slot holds the rate.
        ja.adam(optax.exponential_decay(1e-3, 1000, 1.05)),
        ja.adam(lambda t: 0.01 * (1 - t / 1000) ** 8),
        ja.adam(lambda t: 0.01 * jnp.minimum(t // 20 / 5, 1) * (1 - t / 2000) ** 2, b1=0.99),
        ja.adam(optax.linear_schedule(0, 2000, 100)),
    ],
)
def test_a_harmless_rise_needs_no_end(inner):
    start, ids = {"table": TABLE}, IDS[:100]
    actual, _ = ja.settle(*run(row_step, ja.catch_up(inner), start, ids))
    assert error(actual, run(dense_step, inner, start, ids)[0]) < 1e-4


@each("momentum, steps, power", [(0.99, 100, 4), (0.99, 300, 8), (0.9, 30, 8)])
def test_a_polynomial_that_soars_after_the_run_needs_an_end(momentum, steps, power):
    with pytest.raises(ValueError, match="`learning_rate` must not soar"):
        ja.catch_up(ja.momentum(lambda t: 0.01 * (1 - t / steps) ** power, momentum))


@each("weight_decay", [0, 0.1])
@each(
    "factor",
    [lambda t: 0.95 ** (t * 256 / 50_000), lambda t: 0.5 ** (t * 2**24 / 4e7)],
    ids=["late, to infinity", "at step 128, to 1e16"],
)
def test_a_schedule_may_overflow_int32_after_the_run(factor, weight_decay):
    start, ids, rate = {"table": TABLE}, IDS[:100], lambda t: 0.01 * factor(t)
    actual, _ = ja.settle(*run(row_step, ja.catch_up(ja.momentum(rate), weight_decay), start, ids))
    expected, _ = run(dense_step, with_decay(ja.momentum, rate, weight_decay), start, ids)
    assert error(actual, expected) < 1e-4


def test_a_schedule_that_is_nan_after_the_run():
    inner, start = ja.adam(lambda count: 0.01 * (1 - count / 100) ** 0.9), {"table": TABLE}
    expected, _ = run(dense_step, inner, start, IDS[:100])
    assert (
        error(ja.settle(*run(row_step, ja.catch_up(inner), start, IDS[:100]))[0], expected) < 1e-4
    )
