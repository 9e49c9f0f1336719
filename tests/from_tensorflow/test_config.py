"""`from_keras_config` on its own. These tests need no TensorFlow."""

import copy

import jax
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
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"class_name": "sgd"}, 1 - 2 * 0.02),
        (entry("SGD", learning_rate=0.1, momentum=0.5), 1 - 0.2 - 0.3),
        (entry("SGD", lr=0.1, decay=1.0), 1 - 0.2 - 0.1),
        (entry("SGD", lr=0.1), 0.6),
        (entry("SGD", learning_rate=0.1, gradient_accumulation_steps=2, ema_momentum=None), 0.8),
        (entry("SGD", learning_rate=0.1, use_ema=True, ema_overwrite_frequency=2), 0.798),
        (entry("Lamb", learning_rate=0.1), 0.81),
        (entry("Adafactor", learning_rate=0.1), 0.81),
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
        (entry("Muon"), ValueError, "Keras's own SGD, .* got Muon"),
        (dict(entry("AdamW"), module="addons"), ValueError, "the custom class AdamW"),
        (dict(entry("Adam"), registered_name="Mine>Adam"), ValueError, "the custom class Adam"),
        (entry("Adam", beta1=0.5), ValueError, "keys that Adam takes .*beta_1.* got 'beta1'"),
        (entry("Adam", momentum=0.5), ValueError, "got 'momentum'"),
        (entry("AdamW", decay=0.5), ValueError, "got 'decay'"),
        (entry("Adam", decay=0.1, weight_decay=0.1), ValueError, "got 'weight_decay'"),
        (entry("SGD", clipnorm=1, clipvalue=1), ValueError, "got clipnorm and clipvalue"),
        (entry("Adam", use_ema=True, ema_momentum=2), ValueError, r"`ema_momentum` .* \[0, 1\]"),
        (entry("Adam", use_ema=True, ema_overwrite_frequency=-1), ValueError, "a whole number"),
        (entry("Adam", gradient_accumulation_steps=2.5), ValueError, "a whole number"),
        (entry("Adam", schedule_decay=0.1), ValueError, "got 'schedule_decay'"),
        (entry("LossScaleOptimizer", inner_optimizer={}, clipnorm=1), ValueError, "'clipnorm'"),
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


PARAMS = {"dense": {"bias": jnp.ones(2), "kernel": jnp.ones((2, 2))}, "scale": jnp.ones(2)}
DECAYING = entry("SGD", learning_rate=0.5, weight_decay=1.0)


def decayed(tx, params=PARAMS):
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    return [bool(x.any()) for x in jax.tree.leaves(updates)]


@pytest.mark.parametrize(
    ("excluded", "expected"),
    [
        ([], [True, True, True]),
        ("bias", [False, True, True]),
        ({"bias", "gamma"}, [False, True, True]),
        (["dense/k", "^scale$"], [True, False, False]),
        ({"dense": True, "scale": False}, [False, False, True]),
        (jax.tree.map(lambda x: x.ndim < 2, PARAMS), [False, True, False]),
    ],
)
def test_exclusions_from_weight_decay(excluded, expected):
    tx = ja.from_keras_config(DECAYING, exclude_from_weight_decay=excluded)
    assert decayed(tx) == expected
    parts = optax.partition({0: tx, 1: optax.set_to_zero()}, {"dense": 1, "scale": 0})
    assert decayed(parts) == [False, False, expected[2]]


@pytest.mark.parametrize(
    ("excluded", "error", "words"),
    [
        (["gamma"], ValueError, "must match one of the parameters .*'dense/bias'"),
        (["bias["], ValueError, "must hold regular expressions"),
        ([jnp.ones(2)], TypeError, "must be a list of names"),
        ({"scale": True, "other": False}, ValueError, "the tree structure that you train"),
        ({"other": True}, ValueError, "the tree structure that you train"),
    ],
)
def test_bad_exclusions(excluded, error, words):
    with pytest.raises(error, match=f"^from_keras_config: .*{words}"):
        decayed(ja.from_keras_config(DECAYING, exclude_from_weight_decay=excluded))


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
@pytest.mark.parametrize("options", [{}, dict(use_ema=True, gradient_accumulation_steps=2)])
def test_leaves_without_a_gradient_may_be_anything(name, options):
    """As with Equinox, whose `init` sees only the arrays and whose `update` sees the model."""
    config = entry(name, weight_decay=0.5, global_clipnorm=1.0, **options)
    tx = ja.from_keras_config(config, exclude_from_weight_decay={"w": False, "b": True})
    arrays = {"w": jnp.ones(2), "b": jnp.ones(2)}
    grads = dict(arrays, others=[None, None, None])
    model = dict(arrays, others=[jax.nn.relu, "name", jax.random.key(0)])
    state, plain = tx.init(grads), tx.init(arrays)
    for _ in range(2):
        updates, state = tx.update(grads, state, model)
        expected, plain = tx.update(arrays, plain, arrays)
    assert updates.pop("others") == [None] * 3
    jax.tree.map(np.testing.assert_array_equal, updates, expected)


@pytest.mark.parametrize(
    "config", [entry("Adafactor"), entry("SGD", gradient_accumulation_steps=2)]
)
def test_a_gradient_of_another_shape_is_refused(config):
    tx, params = ja.from_keras_config(config), {"w": jnp.ones(3)}
    with pytest.raises(ValueError, match=r"`updates\['w'\]` must have shape \(3,\)"):
        tx.update({"w": jnp.ones(1)}, tx.init(params), params)


@pytest.mark.parametrize(
    "config",
    [entry("Adafactor"), entry("SGD", use_ema=True), entry("SGD", gradient_accumulation_steps=2)],
)
def test_the_state_of_another_optimizer_is_refused(config):
    params = jnp.ones(2)
    with pytest.raises(TypeError, match=r"`state` must be the \w+ from `init`, got AdamState"):
        ja.from_keras_config(config).update(params, ja.adam().init(params), params)


@pytest.mark.parametrize("shape", [(1, 2), (3, 1), (2,)])
def test_adafactor_refuses_slots_that_would_broadcast(shape):
    tx, params = ja.from_keras_config(entry("Adafactor")), jnp.ones((3, 2))
    with pytest.raises(ValueError, match=r"`state` must have slots of shapes \[\(3,\), \(2,\)\]"):
        tx.update(params, tx.init(jnp.ones(shape)), params)


def test_adafactor_refuses_a_gradient_whose_dtype_would_round_the_update_away():
    tx, params = ja.from_keras_config(entry("Adafactor", learning_rate=1e-6)), jnp.zeros(2)
    with pytest.raises(TypeError, match="`updates` must have the variable's dtype float32"):
        tx.update(jnp.ones(2, jnp.float16), tx.init(params), params)


@pytest.mark.parametrize("grad", [[1.0, 0.0], [[1.0, 0.0], [0.0, 0.0]]])
def test_adafactor_has_finite_derivatives_where_a_gradient_is_zero(grad):
    tx, grad = ja.from_keras_config(entry("Adafactor")), jnp.array(grad)
    params = jnp.ones_like(grad)
    slope = jax.grad(lambda grad: tx.update(grad, tx.init(params), params)[0].ravel()[0])(grad)
    np.testing.assert_allclose(slope, 0, atol=1e-8)  # The first step depends only on the sign.


def test_the_average_is_found_by_name_and_leaves_alone_what_has_no_gradient():
    config = entry("SGD", learning_rate=0.5, use_ema=True, ema_momentum=0.75)
    tx = optax.chain(optax.zero_nans(), ja.from_keras_config(config))
    params = {"w": jnp.ones(()), "frozen": jnp.ones(()), "n": jnp.int32(7)}
    state = tx.init(params)
    for _ in range(2):
        grads = {"w": jnp.ones(()), "frozen": None, "n": None}
        params, state = ja.apply_gradients(tx, grads, state, params)
    assert optax.tree.get(state, "average") == {"w": 0.75 * 0.5, "frozen": 1, "n": 7}


@pytest.mark.parametrize("config", [entry("Adafactor"), entry("Lamb"), entry("SGD", use_ema=True)])
def test_params_are_needed(config):
    tx = ja.from_keras_config(config)
    with pytest.raises(ValueError, match="`params` must be passed"):
        tx.update(jnp.ones(2), tx.init(jnp.ones(2)))
