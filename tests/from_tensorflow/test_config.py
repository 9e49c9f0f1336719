"""`from_keras_config` on its own. These tests need no TensorFlow."""

import copy

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxapply as ja


def entry(name, **settings):
    return {"class_name": name, "config": settings}


def scheduled(name, **settings):
    return entry("SGD", learning_rate=entry(name, **settings))


def wrapped(kind, **content):
    return {"class_name": kind, **content}


# The weight after two steps from 1, with a gradient of 2.
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"class_name": "sgd"}, 1 - 2 * 0.02),
        (entry("SGD", learning_rate=0.1, momentum=0.5), 1 - 0.2 - 0.3),
        (entry("SGD", lr=0.1, decay=1.0), 1 - 0.2 - 0.1),
        (entry("SGD", learning_rate=1, clipvalue=0.25), 0.5),
        (entry("SGD", learning_rate=optax.linear_schedule(0.1, 0.0, 1)), 0.8),
        (entry("RMSprop", momentum=0.9), 1 - 0.001 * (1.9 / 0.1**0.5 + 1 / 0.19**0.5)),
        (entry("Lion", learning_rate=0.1, weight_decay=1.0), (0.9 - 0.1) * 0.9 - 0.1),
        (entry("LossScaleOptimizer", inner_optimizer=entry("Adam"), initial_scale=8.0), 0.998),
        (entry("Custom>Lion", is_legacy_optimizer=False), 0.9998),
        (dict(entry("Lion"), module="tf_keras.optimizers"), 0.9998),
        (
            scheduled(
                "PiecewiseConstantDecay",
                boundaries=wrapped("__tuple__", items=[0]),
                values=wrapped("__tuple__", config={"value": [0.1, 0.2]}),
            ),
            0.4,
        ),
    ],
)
def test_two_steps_by_pencil(config, expected):
    before = copy.deepcopy(config)
    tx, weight = ja.from_keras_config(config), jnp.ones(())
    state = tx.init(weight)
    for _ in range(2):
        updates, state = tx.update(jnp.float32(2), state, weight)
        weight += updates
    np.testing.assert_allclose(weight, expected, atol=1e-6)
    assert config == before


@pytest.mark.parametrize(
    ("config", "error", "words"),
    [
        ("adam", TypeError, "`config` must be a dict like .* got 'adam'"),
        ({"learning_rate": 0.1}, TypeError, "`config` must be a dict like"),
        ({"class_name": "SGD", "momentum": 0.9}, ValueError, "got the key 'momentum'"),
        (entry("Lamb"), ValueError, "Keras's own SGD, .* got Lamb"),
        (dict(entry("AdamW"), module="addons"), ValueError, "the custom class AdamW"),
        (dict(entry("Adam"), registered_name="Mine>Adam"), ValueError, "the custom class Adam"),
        (entry("Adam", beta1=0.5), ValueError, "keys that Adam takes .*beta_1.* got 'beta1'"),
        (entry("Adam", momentum=0.5), ValueError, "got 'momentum'"),
        (entry("AdamW", decay=0.5), ValueError, "got 'decay'"),
        (entry("Adam", decay=0.1, weight_decay=0.1), ValueError, "got 'weight_decay'"),
        (entry("SGD", clipnorm=1, clipvalue=1), ValueError, "got clipnorm and clipvalue"),
        (entry("Adam", use_ema=True), ValueError, "`use_ema=True`.*incremental_update"),
        (entry("Adam", gradient_accumulation_steps=2), ValueError, "MultiSteps"),
        (entry("Adam", amsgrad="false"), TypeError, "`amsgrad` must .* got 'false'"),
        (entry("Adam", beta_1=None), TypeError, "`beta_1` must be a real scalar"),
        (entry("Adam", learning_rate="1e-3"), TypeError, "`learning_rate` must be a real scalar"),
        (entry("LossScaleOptimizer"), ValueError, "give LossScaleOptimizer its inner_optimizer"),
        (scheduled("WarmUp"), ValueError, "got WarmUp. Put an Optax schedule"),
        (scheduled("CosineDecay", decay_steps=5), ValueError, "its initial_learning_rate"),
        (scheduled("CosineDecay", warmup=5), ValueError, "got 'warmup'"),
        (scheduled("CosineDecay", initial_learning_rate=1, decay_steps=0), ValueError, "positive"),
        (scheduled("PiecewiseConstantDecay", boundaries=[1], values=[1]), ValueError, "one longer"),
    ],
)
def test_refused_by_name(config, error, words):
    with pytest.raises(error, match=f"^from_keras_config: .*{words}"):
        ja.from_keras_config(config)
