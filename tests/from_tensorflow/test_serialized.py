"""`from_keras_config` on what Keras really writes."""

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


def assert_follows(run, config, steps):
    tx, params = ja.from_keras_config(config), jax.tree.map(jnp.array, run.weights())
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
