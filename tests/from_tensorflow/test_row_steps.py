"""A converted run goes on on rows, with the numbers that TensorFlow gets on the whole table.

`strict=True` makes sure of the rows.
"""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from runs import CASES, Run, gap, k2, k3, keras, tf

import jaxapply as ja

pytestmark = pytest.mark.tensorflow

RATE = k3.schedules.CosineDecay(0.05, 80)
RUNS = CASES | {
    "keras2 Adam clipvalue": partial(k2.Adam, 0.05, clipvalue=0.3),
    "keras2 averaging": partial(k2.Adam, 0.05, use_ema=True, ema_momentum=0.9),
    "keras AdamW cosine clipnorm": partial(k3.AdamW, RATE, 0.3, clipnorm=0.6),
    "keras AdamW cosine global_clipnorm": partial(k3.AdamW, RATE, 0.3, global_clipnorm=0.9),
    "keras Nadam weight_decay": partial(k3.Nadam, 0.05, weight_decay=0.3),
    "keras Adagrad weight_decay": partial(k3.Adagrad, 0.05, weight_decay=0.3),
    "keras averaging": partial(k3.AdamW, 0.05, 0.3, use_ema=True, ema_overwrite_frequency=7),
    "keras accumulating": partial(k3.SGD, RATE, weight_decay=0.3, gradient_accumulation_steps=3),
}
ON_ROWS = [x for x in RUNS if not re.search("Adamax|Ftrl|Lamb|Adafactor|Proximal|AdagradDA", x)]
QUICK = [
    "keras2 AdamW",
    "keras AdamW excluding",
    "keras AdamW cosine clipnorm",
    "keras Nadam weight_decay",
    "keras averaging",
    "keras accumulating",
]
START = {
    "bias": np.float32([0.5, -1, 2]),
    "table": np.random.default_rng(0).normal(size=(50_000, 4)).astype("float32"),
}
# Some rows are used only before the conversion.
BEFORE = np.random.default_rng(1).integers(25, size=(7, 3))
AFTER = np.random.default_rng(2).integers(20, size=(30, 3))


class TallRun(Run):
    """A run whose table is far taller than a batch."""

    def __init__(self, make):
        super().__init__(make)
        variable = keras.Variable if isinstance(self.optimizer, k3.Optimizer) else tf.Variable
        self.variables = {name: variable(x, name=name) for name, x in START.items()}

    def train_on(self, batches):
        for ids in batches:
            grads = gradient(self.weights(), ids)
            self.apply({name: tf.constant(np.asarray(x)) for name, x in grads.items()})
        return self


@jax.jit
@jax.grad
def gradient(params, ids):
    return jnp.square(params["table"][ids] - 3).sum() + jnp.square(params["bias"] - 3).sum()


def step(tx, params, state, ids):
    return ja.apply_gradients(tx, gradient(params, ids), state, params)


def one_step_a_call(tx, params, state, batches):
    jitted = ja.jit(partial(step, tx), donate_argnums=(0, 1), strict=True)
    for ids in batches:
        params, state = jitted(params, state, ids)
    return params, state


def in_a_scan(tx, params, state, batches):
    def train(both, batches):
        return jax.lax.scan(lambda both, ids: (step(tx, *both, ids), None), both, batches)[0]

    return jax.jit(ja.sparse(train, strict=True))((params, state), batches)


@pytest.mark.parametrize(
    "case, train",
    [
        *(
            pytest.param(x, one_step_a_call, marks=[pytest.mark.slow] * (x not in QUICK))
            for x in ON_ROWS
        ),
        *(pytest.param(x, in_a_scan, marks=pytest.mark.slow) for x in QUICK),
    ],
)
def test_steps_on_rows_continue_the_dense_run(case, train):
    run = TallRun(RUNS[case]).train_on(BEFORE)
    params, state = train(*run.convert(), AFTER)
    assert gap(params, run.train_on(AFTER).weights()) < 1e-5
    if "averaging" in case:
        run.optimizer.finalize_variable_values(list(run.variables.values()))
        assert gap(optax.tree.get(state, "average"), run.weights()) < 1e-5


def test_a_config_runs_on_rows_with_its_clipping_and_decay():
    run = TallRun(RUNS["keras AdamW cosine global_clipnorm"])
    tx, params = ja.from_keras_config(k3.serialize(run.optimizer)), jax.tree.map(jnp.array, START)
    params, _ = one_step_a_call(tx, params, tx.init(params), AFTER)
    assert gap(params, run.train_on(AFTER).weights()) < 1e-5


@pytest.mark.parametrize(
    "make",
    [k3.Adamax, k3.Ftrl, k3.Lamb, k3.Adafactor, partial(k3.Adam, gradient_accumulation_steps=2)],
)
def test_strict_refuses_an_optimizer_that_needs_the_whole_table(make):
    with pytest.raises(ValueError, match=r"`params\['table'\]` steps densely"):
        one_step_a_call(*TallRun(make).convert(), AFTER)


def test_a_config_without_clipping_or_decay_takes_weight_decay():
    tx = ja.with_weight_decay(ja.from_keras_config({"class_name": "SGD"}), 1.0)
    params = jnp.ones(2)
    np.testing.assert_allclose(tx.update(params, tx.init(params), params)[0], -0.02)
