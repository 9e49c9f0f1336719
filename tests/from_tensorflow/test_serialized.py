"""`from_keras_config` on what Keras really writes."""

import copy
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import CASES, FAMILIES, Run, assert_continues, gradient, k2, k3, legacy, tf_keras

import jaxapply as ja

pytestmark = pytest.mark.tensorflow


def serialize(optimizer, **options):
    module = k3 if isinstance(optimizer, k3.Optimizer) else k2
    return json.loads(json.dumps(module.serialize(optimizer, **options), default=float))


def assert_follows(run, config, steps, **options):
    tx, params = ja.from_keras_config(config, **options), jax.tree.map(jnp.array, run.weights())
    assert_continues(run, (tx, params, tx.init(params)), 0, steps)


# A config does not record `exclude_from_weight_decay` or `adaptive_epsilon`. Keras 2 shares most
# rows of the table with Keras 3.
@pytest.mark.parametrize(
    "case", [x for x in CASES if not re.search("v1|excluding|adaptive|keras2 [SRFN]", x)]
)
def test_a_config_gives_the_steps_of_its_optimizer(case):
    run = Run(CASES[case])
    assert_follows(run, serialize(run.optimizer), 5)


def test_the_shortest_config_follows_keras_for_50_steps():
    config = {"class_name": "RMSprop", "config": {"momentum": 0.9}}
    assert_follows(Run(lambda: k3.RMSprop(momentum=0.9)), config, 50)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        (family, name)
        for family, (module, _) in FAMILIES.items()
        for name in ("AdamW", *(x for x in FAMILIES["keras"][1] if " " not in x))
        if hasattr(module, name)
    ],
)
def test_missing_keys_take_the_defaults_of_keras(family, name):
    run = Run(getattr(FAMILIES[family][0], name))
    full = serialize(run.optimizer)
    bare = dict(full, config={"jit_compile": False} if family == "keras2" else {})
    params = jax.tree.map(jnp.array, run.weights())
    # With tiny gradients, epsilon shows.
    for scale in 1, 1e-7:
        grads = jax.tree.map(np.float32(scale).__mul__, gradient(run.weights(), 0))
        results = []
        for tx in ja.from_keras_config(full), ja.from_keras_config(bare):
            results.append(tx.update(grads, tx.update(grads, tx.init(params), params)[1], params))
        for theirs, ours in zip(*map(jax.tree.leaves, results), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize("case", ["legacy RMSprop", "keras2 RMSprop"])
def test_the_format_of_h5_files(case):
    run = Run(CASES[case])
    assert_follows(run, serialize(run.optimizer, use_legacy_format=True), 5)


def test_configs_of_older_releases():
    """The expected steps are those of the optimizer that today's Keras loads from each."""
    old = dict(lr=0.05, beta_1=0.8, beta_2=0.95, epsilon=None, schedule_decay=0.5)
    nadam = Run(lambda: legacy.Nadam.from_config(dict(old)))
    assert_follows(nadam, {"class_name": "Nadam", "config": old}, 5)

    scaler = serialize(k3.LossScaleOptimizer(k3.Adam(0.05)))
    options = k3.Optimizer.get_config(k3.SGD())
    scaler["config"] |= {key: x for key, x in options.items() if key != "learning_rate"}
    assert_follows(Run(lambda: k3.deserialize(copy.deepcopy(scaler)).inner_optimizer), scaler, 5)

    scale = {"class_name": "FixedLossScale", "config": {"loss_scale_value": 8.0}}
    scaler = dict(optimizer=serialize(legacy.SGD(0.05), use_legacy_format=True), loss_scale=scale)
    loaded = type(tf_keras.mixed_precision.LossScaleOptimizer(legacy.SGD())).from_config(
        copy.deepcopy(scaler)
    )
    config = {"class_name": "LossScaleOptimizer", "config": scaler}
    assert_follows(Run(lambda: loaded.inner_optimizer), config, 5)


def test_exclusions_that_a_config_leaves_out_can_be_given():
    run = Run(CASES["keras AdamW excluding"])
    assert_follows(run, serialize(run.optimizer), 5, exclude_from_weight_decay=["bias"])


@pytest.mark.parametrize(
    ("scaler", "make"),
    [
        (k3.LossScaleOptimizer, k3.Adam),
        (tf_keras.mixed_precision.LossScaleOptimizer, k2.Adam),
        (tf_keras.mixed_precision.LossScaleOptimizer, legacy.Adam),
    ],
)
def test_a_loss_scale_optimizer_gives_the_one_inside(scaler, make):
    assert_follows(Run(lambda: make(0.05)), serialize(scaler(make(0.05))), 5)
