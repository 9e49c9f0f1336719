"""Keras's schedules come along, and resume at the optimizer's step."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import SCHEDULE, Run, assert_continues, k2, k3, legacy, tf

import jaxapply as ja

pytestmark = pytest.mark.tensorflow

# 41 times the float32 nearest to 1 / 41 is less than 1, so a careless staircase steps late.
SCHEDULES = [
    ("ExponentialDecay", 0.1, 41, 0.5),
    ("ExponentialDecay", 0.1, 41, 0.5, True),
    ("InverseTimeDecay", 0.1, 41, 0.5),
    ("InverseTimeDecay", 0.1, 41, 0.5, True),
    ("PiecewiseConstantDecay", [10, 20], [0.1, 0.01, 0.001]),
    ("PiecewiseConstantDecay", np.array([10.5]), (np.float32(0.1), tf.constant(0.2))),
    ("PolynomialDecay", 0.1, 41),
    ("PolynomialDecay", 0.1, 47, 0.01, 0.5),
    ("PolynomialDecay", 0.1, 41, 0.01, 0.5, True),
    ("CosineDecay", 0.1, 41),
    ("CosineDecay", 0.1, 41, 0.2, "cosine", None, 9),
    ("CosineDecay", 0.01, 41, 0.2, "cosine", 0.1, 20),
    ("CosineDecay", 0.01, 41, 0.2, "cosine", 0.1),
    ("CosineDecayRestarts", 0.1, 7),
    ("CosineDecayRestarts", 0.1, 41, 1.0, 0.8, 0.1),
    ("CosineDecayRestarts", 0.1, 1, 3.0, 0.8, 0.1),
    ("CosineDecayRestarts", 0.1, 10, 1.2),
]


def rates(tx, steps):
    """Of plain gradient descent, which moves by the rate when the gradient is -1."""
    state = tx.init(jnp.zeros(()))
    rate = jax.jit(jax.vmap(lambda n: tx.update(jnp.float32(-1), state._replace(count=n))[0]))
    return rate(jnp.asarray(steps, jnp.int32))


@pytest.mark.parametrize("module", [k2, k3], ids=["keras2", "keras"])
@pytest.mark.parametrize("case", SCHEDULES, ids=lambda case: case[0])
def test_every_step_has_the_rate_that_keras_gives(module, case):
    schedule = getattr(module.schedules, case[0])(*case[1:])
    steps = [*range(130), 100_000]
    theirs = [float(schedule(tf.constant(step))) for step in steps]
    run = Run(lambda: module.SGD(schedule))
    for tx in run.convert()[0], ja.from_keras_config(module.serialize(run.optimizer)):
        with jax.numpy_dtype_promotion("strict"):
            np.testing.assert_allclose(rates(tx, steps), theirs, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("length", [41, 1700, 46.875])
@pytest.mark.parametrize("error", [-(2.0**-22), 2.0**-22])
def test_stairs_are_on_time_where_division_is_inexact(length, error, monkeypatch):
    """XLA allows a GPU two units in the last place, so every quotient is made that much off."""
    exact = jax.lax.div_p.bind

    def inexact(x, y):
        quotient = exact(x, y)
        return quotient * np.float32(1 + error) if quotient.dtype == jnp.float32 else quotient

    steps = [round(n * length) + offset for n in (1, 2, 3, 7, 8, 15) for offset in (-1, 0, 1)]
    schedules = [
        k3.schedules.ExponentialDecay(0.1, length, 0.9, staircase=True),
        k3.schedules.InverseTimeDecay(0.1, length, 0.5, staircase=True),
        k3.schedules.PolynomialDecay(0.1, length, 0.01, cycle=True),
        k3.schedules.CosineDecayRestarts(0.1, length, t_mul=1.0),
        k3.schedules.CosineDecayRestarts(0.1, length),
    ]
    jax.clear_caches()
    monkeypatch.setattr(jax.lax.div_p, "bind", inexact)
    try:
        assert jnp.float32(41) / 41 != 1
        for schedule in schedules:
            tx = ja.from_keras_config(k3.serialize(k3.SGD(schedule)))
            theirs = [float(schedule(tf.constant(step))) for step in steps]
            np.testing.assert_allclose(rates(tx, steps), theirs, rtol=1e-5, atol=1e-6)
    finally:
        jax.clear_caches()


def test_a_period_that_float32_cannot_hold_ends_when_it_does_in_keras():
    schedule = k3.schedules.CosineDecayRestarts(0.1, 10.1, t_mul=1.0)
    tx, steps = ja.from_keras_config(k3.serialize(k3.SGD(schedule))), np.arange(0, 2000, 101)
    np.testing.assert_allclose(rates(tx, steps), schedule(tf.constant(steps)), atol=1e-6)


def test_rates_that_the_nearest_optax_schedules_miss():
    cosine = k3.schedules.CosineDecay(0.0, 100, alpha=0.1, warmup_target=0.1, warmup_steps=20)
    pieces = k3.schedules.PiecewiseConstantDecay([10, 20], [0.1, 0.01, 0.001])
    for schedule, step, rate in (cosine, 93, 0.0252), (pieces, 10, 0.1):
        tx = Run(partial(k3.SGD, schedule)).convert()[0]
        np.testing.assert_allclose(rates(tx, [step]), rate, atol=5e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: k3.AdamW(k3.schedules.ExponentialDecay(0.1, 10, 0.5), 0.3),
        lambda: k2.AdamW(k2.schedules.ExponentialDecay(tf.Variable(0.1), 10, 0.5), 0.3),
        lambda: k3.SGD(k3.schedules.ExponentialDecay(0.1, 10, 0.5), 0.8),
        lambda: legacy.SGD(k2.schedules.ExponentialDecay(0.1, 10, 0.5), decay=0.1),
    ],
)
def test_a_keras_schedule_resumes(make):
    for options in {}, {"learning_rate": SCHEDULE}:
        run = Run(make).train(0, 7)
        assert_continues(run, run.convert(**options), 7)


def test_learning_rate_overrides_a_schedule_and_step_moves_it():
    run = Run(lambda: k3.SGD(k3.schedules.ExponentialDecay(1.0, 1, 0.5))).train(0, 1)
    np.testing.assert_allclose(rates(run.convert(learning_rate=0.3)[0], [1]), 0.3)
    np.testing.assert_allclose(rates(run.convert(step=3)[0], [1]), 0.125)


class Halved(k3.schedules.ExponentialDecay):
    def __call__(self, step):
        return super().__call__(step) / 2


class Preset(k3.schedules.ExponentialDecay):
    def __init__(self):
        super().__init__(0.1, 10, 0.5)

    def get_config(self):
        return {}


def test_a_custom_schedule_needs_learning_rate_unless_it_only_presets_a_builtin():
    run = Run(lambda: k3.Adam(Halved(0.2, 10, 0.5))).train(0, 3)
    with pytest.raises(ValueError, match=r"`learning_rate` must .* is a Halved"):
        run.convert()
    assert_continues(run, run.convert(learning_rate=SCHEDULE), 3, 5)
    run = Run(lambda: k3.Adam(Preset())).train(0, 3)
    assert_continues(run, run.convert(), 3, 5)
