"""Whole Keras models: as they are compiled, saved, distributed and run on other back ends."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from runs import k2, k3, keras, legacy, tf, tf_keras

import jaxapply as ja

pytestmark = [pytest.mark.tensorflow, pytest.mark.filterwarnings("ignore:You are saving")]

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


def trained(library, optimizer, dtype=None, **options):
    model = library.Sequential([library.Input([3]), library.layers.Dense(2, dtype=dtype)])
    model.set_weights([X[:3, :2], X[3, :2]])
    model.compile(optimizer, library.losses.MeanSquaredError(), **options)
    for _ in range(3):
        model.train_on_batch(X, X[:, :2])
    return model


def convert(model):
    return ja.from_tensorflow(model.optimizer, model.trainable_weights)


def assert_continues(model, converted, steps=50):
    tx, params, state = converted

    @jax.jit
    def step(params, state):
        grads = jax.grad(lambda p: ((X @ p[0] + p[1][None] - X[:, :2]) ** 2).mean())(params)
        return ja.apply_gradients(tx, grads, state, params)

    for _ in range(steps):
        params, state = step(params, state)
        model.train_on_batch(X, X[:, :2])
    chex.assert_trees_all_close(params, model.get_weights(), atol=1e-5)


def test_keras_2_compiled_with_a_name():
    model = trained(tf_keras, "adam")
    assert_continues(model, convert(model))


def test_keras_2_marks_a_frozen_layer_only_by_leaving_it_out_of_trainable_weights():
    frozen = tf_keras.layers.Dense(2)
    model = tf_keras.Sequential([tf_keras.Input([3]), frozen, tf_keras.layers.Dense(2)])
    frozen.trainable = False
    assert frozen.kernel.trainable
    optimizer = k2.SGD()
    optimizer.build(model.trainable_weights)
    assert len(ja.from_tensorflow(optimizer, model.trainable_weights)[1]) == 2
    with pytest.raises(ValueError, match="Pass the `trainable_weights`"):
        ja.from_tensorflow(optimizer, model.weights)


@pytest.mark.parametrize(
    ("library", "make"), [(keras, k3.Adam), (tf_keras, k2.Adam), (tf_keras, legacy.Adam)]
)
def test_mixed_precision(library, make):
    """Both sides get the same gradients, so float16's rounding of them plays no part."""
    scaler = library.mixed_precision.LossScaleOptimizer(make(0.05), initial_scale=8.0)
    model = trained(library, scaler, "mixed_float16")
    tx, params, state = convert(model)
    assert state.count == 3 and params[0].dtype == np.float32
    step = jax.jit(lambda *arguments: ja.apply_gradients(tx, *arguments))
    for _ in range(50):
        grads = [x - 1 for x in model.get_weights()]
        params, state = step(grads, state, params)
        # Keras 3 divides by the scale here, and Keras 2 when it computes the gradients.
        given = [tf.constant(x * (8 if library is keras else 1)) for x in grads]
        scaler.apply_gradients(zip(given, model.trainable_weights, strict=True))
    chex.assert_trees_all_close(params, model.get_weights(), atol=1e-4)


@pytest.mark.parametrize("make", [k2.Adam, legacy.Adam])
def test_which_files_keep_the_state_in_keras_2(make, tmp_path):
    model = trained(tf_keras, make())
    loaded = {}
    for name in "saved", "m.h5", "m.keras":
        model.save(str(tmp_path / name))
        loaded[name] = tf_keras.models.load_model(str(tmp_path / name))
    assert convert(loaded["saved"])[2].count == 0
    loaded["saved"].load_weights(str(tmp_path / "saved")).expect_partial()
    if make is legacy.Adam:
        assert convert(loaded.pop("m.keras"))[2].count == 0
    else:
        with pytest.raises(ValueError, match="build it on the variables"):
            convert(loaded["saved"])
        loaded["saved"].optimizer.build(loaded["saved"].trainable_weights)
    for other in loaded.values():
        chex.assert_trees_all_equal(convert(other)[1:], convert(model)[1:])


def test_the_product_that_keras_2_does_not_save_for_nadam_is_recomputed(tmp_path):
    model = trained(tf_keras, k2.Nadam(0.05), run_eagerly=True)
    model.save(str(tmp_path / "m.h5"))
    assert_continues(model, convert(tf_keras.models.load_model(str(tmp_path / "m.h5"))), 5)


def test_a_keras_3_h5_file_loses_the_slots_but_not_the_count(tmp_path):
    path = str(tmp_path / "m.h5")
    trained(keras, "adam").save(path)
    with pytest.raises(ValueError, match=r"drops when it loads an `.h5` file.*`.keras` file"):
        convert(keras.models.load_model(path))
    model = trained(keras, k3.SGD(k3.schedules.ExponentialDecay(0.1, 2, 0.5), weight_decay=0.1))
    model.save(path)
    assert_continues(model, convert(keras.models.load_model(path)), 5)


def run_script(script, **environment):
    """In a new process, since devices and the back end are chosen once."""
    helpers = str(Path(__file__).parents[1] / "helpers")
    script = f"import sys; sys.path.append({helpers!r})\n{script}"
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | environment)


MIRRORED = """
import pytest, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from runs import ja, jax, k2, k3, keras, legacy

strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
for module, clip, moves in (k3, 1.0, -2), (k3, None, -10), (k2, 1.0, -1), (legacy, 1.0, -1):
    with strategy.scope():
        weight = (keras if module is k3 else tf).Variable(0.0)
        optimizer = module.SGD(1.0, global_clipnorm=clip)
    strategy.run(lambda: optimizer.apply_gradients([(tf.constant(5.0), weight)]))
    assert weight.numpy() == pytest.approx(moves)
    if moves == -2:
        with pytest.raises(ValueError, match="clips on each of 2 replicas.*to None"):
            ja.from_tensorflow(optimizer, weight)
    else:
        tx, params, state = ja.from_tensorflow(optimizer, weight)
        assert tx.update(jax.numpy.float32(10), state, params)[0] == pytest.approx(moves)

with strategy.scope():
    weight, optimizer = keras.Variable(0.0), k3.SGD(1.0, gradient_accumulation_steps=3)
strategy.run(lambda: optimizer.apply_gradients([(tf.constant(5.0), weight)]))
with pytest.raises(ValueError, match="end of a cycle.*2 more batches"):
    ja.from_tensorflow(optimizer, weight)
"""

TORCH = """
import jax, keras, torch, runs

runs.tf.constant = torch.tensor
for case in [*runs.FORMULAS, "keras AdamW excluding"]:
    if case.startswith("keras "):
        run = runs.Run(runs.CASES[case]).train(0, 3)
        runs.assert_continues(run, run.convert(), 3, 5)
assert keras.backend.backend() == "torch"
"""


@pytest.mark.slow
def test_only_keras_3_clips_on_each_replica_and_is_refused():
    run_script(MIRRORED)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_keras_3_on_the_torch_back_end():
    run_script(TORCH, KERAS_BACKEND="torch")
