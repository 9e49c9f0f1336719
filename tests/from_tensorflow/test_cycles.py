"""Gradient accumulation and the weights' average, beside live Keras."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import SCHEDULE, Run, assert_continues, gap, gradient, k2, k3, tf

import jaxapply as ja

pytestmark = pytest.mark.tensorflow

RATE = k3.schedules.ExponentialDecay(0.1, 10, 0.5)
CYCLE = dict(gradient_accumulation_steps=3)
AVERAGE = dict(use_ema=True, ema_momentum=0.8)
OVERWRITE = dict(AVERAGE, ema_overwrite_frequency=4)
RUNS = {
    "SGD accumulates": partial(k3.SGD, RATE, **CYCLE),
    "AdamW accumulates": partial(k3.AdamW, RATE, 0.3, global_clipnorm=0.9, **CYCLE),
    "Nadam accumulates": partial(k3.Nadam, 0.05, **CYCLE),
    "Adam averages": partial(k3.Adam, 0.05, **AVERAGE),
    "AdamW overwrites": partial(k3.AdamW, 0.05, 0.3, **OVERWRITE),
    "keras2 Adam overwrites": partial(k2.Adam, 0.05, clipvalue=0.3, **OVERWRITE),
    "Adafactor does both": partial(k3.Adafactor, RATE, **CYCLE, **OVERWRITE),
}


def assert_follows(run, tx, params, state, steps, missing=()):
    """Compares after every batch, so that a step at the wrong place in a cycle shows."""
    step = jax.jit(partial(ja.apply_gradients, tx))
    for i in steps:
        grads = gradient(run.weights(), i) | ({"bias": None} if i in missing else {})
        params, state = step(grads, state, params)
        pairs = [(tf.constant(x), run.variables[key]) for key, x in grads.items() if x is not None]
        run.optimizer.apply_gradients(pairs)
        assert gap(params, run.weights()) < 1e-5, i
        if run.optimizer.use_ema:
            averages = [x.numpy() for x in run.optimizer._model_variables_moving_average]
            assert gap(state.average, dict(zip(run.variables, averages, strict=True))) < 1e-5, i
    return state


@pytest.mark.parametrize("case", RUNS)
def test_a_restored_run_continues_in_the_middle_of_a_cycle(case, tmp_path):
    run = Run(RUNS[case]).train(0, 7)
    path = run.checkpoint().write(str(tmp_path / "run"))
    tx, params, state = Run(RUNS[case]).restore(path).convert()
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    last = assert_follows(run, tx, params, state, range(7, 26))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, last)


@pytest.mark.parametrize("case", list(RUNS)[-3:])
def test_a_config_follows_from_the_first_batch(case):
    run = Run(RUNS[case])
    tx = ja.from_keras_config((k2 if "keras2" in case else k3).serialize(run.optimizer))
    run.optimizer.build(list(run.variables.values()))
    _, params, state = run.convert()
    chex.assert_trees_all_equal(state, tx.init(params))
    assert_follows(run, tx, params, state, range(13))


@pytest.mark.parametrize("finished", [2, 3])
def test_a_given_schedule_counts_batches_as_that_of_keras_does(finished):
    run = Run(RUNS["SGD accumulates"]).train(0, finished)
    assert_continues(run, run.convert(learning_rate=SCHEDULE), finished, 7)


def test_step_counts_batches_too():
    tx, params, state = Run(RUNS["SGD accumulates"]).train(0, 2).convert(step=10)
    mean = state.total["bias"] / 3
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), state, params)
    np.testing.assert_allclose(updates["bias"], -0.05 * mean, rtol=1e-5)


@pytest.mark.parametrize(
    "make", [partial(k3.AdamW, 0.1, 0.3, **CYCLE), partial(k2.SGD, 0.5, **OVERWRITE)]
)
def test_a_variable_that_misses_some_gradients(make):
    run = Run(make).train(0, 1)
    assert_follows(run, *run.convert(), range(1, 14), missing=(1, 5, 9, 11))


def test_a_loss_scale_around_both():
    inner = k3.Adam(RATE, **CYCLE, **OVERWRITE)
    run = Run(lambda: k3.LossScaleOptimizer(inner, initial_scale=1.0)).train(0, 4)
    assert_continues(run, run.convert(), 4, 9)


def test_the_average_is_what_keras_ends_its_training_with():
    run = Run(RUNS["Adam averages"]).train(0, 5)
    average = run.convert()[2].average
    run.optimizer.finalize_variable_values(list(run.variables.values()))
    assert gap(average, run.weights()) == 0
