"""Checks of Keras on JAX, by name. A script, since a process has one Keras back end."""

import copy
import pickle
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from behind import passes
from steps import BATCHES, HEIGHT, WIDTH, close, strictly

import jaxapply as ja

X = BATCHES.ravel()[:87]  # The last batch is short.
Y = np.float32(X % 3)
QUIET = {"batch_size": 6, "verbose": 0}
IN_ORDER = {**QUIET, "shuffle": False}


class UnderSparse(keras.Model):
    train_step = strictly(keras.Model.train_step)


def adamw():
    return keras.optimizers.AdamW(0.05, weight_decay=0.1, epsilon=1e-3)


def adam():
    return keras.optimizers.Adam(0.05, epsilon=1e-3)


def network(kind=keras.Model, **embedding):
    keras.utils.set_random_seed(0)
    ids = keras.Input((), dtype="int32")
    rows = keras.layers.Embedding(HEIGHT, WIDTH, name="words", **embedding)(ids)
    return kind(ids, keras.layers.Dense(1)(keras.layers.Dropout(0.1)(rows)))


def compiled(model, make_optimizer=adamw, **options):
    model.compile(make_optimizer(), "mse", metrics=["mae"], **options)
    return model


def on_rows(model):
    assert ja.jit_keras(model, strict=True) is model
    return model


def variables(model):
    return [x.numpy() for x in (*model.weights, *model.optimizer.variables)]


def assert_same(actual, expected):
    close(*jax.tree.map(np.asarray, (actual, expected)), 2e-4)


def assert_like_keras(train, make_model=lambda: compiled(network()), expected_passes=0):
    """`train` gives the same results and variables with `jit_keras`. Returns both models."""
    ours, stock = on_rows(make_model()), make_model()
    with passes(expected_passes):
        results = train(ours)
    assert_same(results, train(stock))
    with passes(0 if expected_passes else 1):  # So the table was behind.
        assert_same(variables(ours), variables(stock))
    return ours, stock


def fit(model, **options):
    return model.fit(X, Y, **IN_ORDER, **options).history


def fit_with_validation():
    looks = keras.callbacks.LambdaCallback()  # Its `model` assigns the state to the variables.
    looks.on_train_batch_end = lambda batch, logs: looks.model.weights[-1].numpy()
    callbacks = [looks, keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 / (epoch + 1))]
    assert_like_keras(
        lambda model: fit(model, epochs=3, validation_data=(X[:12], Y[:12]), callbacks=callbacks)
    )


def on_batches():
    def train(model):
        return [
            (model.train_on_batch(ids, ids % 3), model.test_on_batch(X[:6], Y[:6]))
            for ids in BATCHES[:12]
        ]

    assert_like_keras(train, lambda: compiled(network(), adam))


def several_steps_per_execution():
    def train(model):
        return fit(model, epochs=2), model.evaluate(X, Y, **QUIET)

    assert_like_keras(train, lambda: compiled(network(), steps_per_execution=4))


def before_and_after_compile():
    ours, stock = on_rows(network()), network()
    for make_optimizer in adam, adamw:
        with passes(0 if make_optimizer is adam else 1):  # The new optimizer has no missed steps.
            history = fit(compiled(ours, make_optimizer))
        assert_same(history, fit(compiled(stock, make_optimizer)))
    with passes(1):
        assert_same(variables(ours), variables(stock))
    assert ours.jit_compile and not ours.run_eagerly

    fit(on_rows(stock))  # It has already made its own functions.
    with passes(1):
        variables(stock)


def a_sequential_model_that_fit_builds():
    def make_model():
        layers = keras.layers
        embedding = layers.Embedding(HEIGHT, WIDTH, keras.initializers.RandomNormal(seed=0))
        head = layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(seed=1))
        return compiled(keras.Sequential([embedding, layers.BatchNormalization(), head]))

    assert_like_keras(fit, make_model)


def reads():
    def table(model):
        return model.get_layer("words").embeddings

    readers = [
        lambda model: model.predict(X, **QUIET),
        lambda model: model.predict_on_batch(X),
        lambda model: model(X),
        lambda model: model.get_weights(),
        lambda model: keras.ops.sum(table(model), axis=0),
        lambda model: jnp.asarray(table(model)),
        lambda model: jnp.sum(table(model).value, axis=0),
        lambda model: table(model)[X] * 2,
        lambda model: table(model).assign_add(0.5),
    ]
    ours, stock = on_rows(compiled(network())), compiled(network())
    for read in readers:
        fit(ours), fit(stock)
        with passes(1):
            actual = jax.tree.map(np.array, read(ours))
        assert_same(actual, read(stock))


def callbacks_that_keep_weights():
    def train(model):
        path = FOLDER / f"{id(model)}.keras"
        callbacks = [  # The first epoch has the largest loss, so it is the one that both keep.
            keras.callbacks.EarlyStopping(
                "loss", mode="max", patience=2, restore_best_weights=True
            ),
            keras.callbacks.ModelCheckpoint(path, "loss", mode="max", save_best_only=True),
        ]
        history = fit(model, epochs=5, callbacks=callbacks)
        best = keras.saving.load_model(path)
        assert len(history["loss"]) == 3
        close(model.get_weights(), best.get_weights(), 0)
        return history, variables(best), variables(model)

    assert_like_keras(train, expected_passes=2)


def copies():
    def saved(model):
        model.save(FOLDER / "model.keras")
        return keras.saving.load_model(FOLDER / "model.keras")

    def through_weights(model):
        model.save_weights(FOLDER / "model.weights.h5")
        other = compiled(keras.models.clone_model(model))
        other.optimizer.build(other.trainable_variables)
        other.load_weights(FOLDER / "model.weights.h5")
        return other

    ours, stock = on_rows(compiled(network())), compiled(network())
    for make_copy in through_weights, lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy, saved:
        fit(ours), fit(stock)
        with passes(1):
            other = make_copy(ours)
        assert_same(variables(other), variables(stock))
    with passes(0):  # The copy is plain Keras.
        fit(other), variables(other)

    np.save(FOLDER / "table.npy", stock.get_weights()[0])
    program = """
import sys
sys.modules["jaxapply"] = None
import keras, numpy as np
table = keras.saving.load_model("model.keras").get_weights()[0]
np.testing.assert_allclose(table, np.load("table.npy"), 2e-4, 2e-5)
"""
    subprocess.run([sys.executable, "-c", program], cwd=FOLDER, check=True)


def distributions():
    library = keras.distribution
    layouts = library.LayoutMap(library.DeviceMesh((2, 2), ("batch", "model"), jax.devices()))
    layouts["words/embeddings"] = "model", None
    by_rows = library.ModelParallel(layout_map=layouts, batch_dim_name="batch")

    def train(model):
        data = X[:80], Y[:80]
        options = {"batch_size": 8, "shuffle": False, "verbose": 0}
        return model.fit(*data, epochs=2, validation_data=data, **options).history

    for distribution, steps in (library.DataParallel(), 1), (by_rows, 4):
        with distribution.scope():
            models = assert_like_keras(
                train, lambda steps=steps: compiled(network(), steps_per_execution=steps)
            )
        for ours, stock in zip(*(x.weights + x.optimizer.variables for x in models), strict=True):
            assert ours.value.sharding.is_equivalent_to(stock.value.sharding, ours.ndim)


def messages():
    def penalised():
        return compiled(network(embeddings_regularizer="l1"))

    with pytest.raises(ValueError, match="jit: `words/embeddings` steps densely"):
        fit(on_rows(penalised()))
    with pytest.warns(UserWarning, match="jit: `words/embeddings` steps densely") as caught:
        history = fit(ja.jit_keras(penalised()))
    assert [x.filename for x in caught] == [__file__]
    assert_same(history, fit(penalised()))

    reader = keras.callbacks.LambdaCallback()
    reader.on_train_batch_end = lambda batch, logs: reader.model.get_weights()
    with pytest.warns(UserWarning, match="`words/embeddings` is brought up to date.*keras_fit.py"):
        fit(ja.jit_keras(compiled(network())), callbacks=[reader])

    for option in {"run_eagerly": True}, {"jit_compile": False}:
        with pytest.raises(ValueError, match="trains densely, because it has `run_eagerly=True`"):
            fit(on_rows(compiled(network(), **option)))
    eager = ja.jit_keras(compiled(network(), run_eagerly=True))
    with pytest.warns(UserWarning, match="trains densely"):
        logs = eager.train_on_batch(X[:6], Y[:6])
    assert_same(logs, compiled(network()).train_on_batch(X[:6], Y[:6]))

    with pytest.raises(TypeError, match=r"`model` must be a `keras.Model`.*got keras.*Dense"):
        ja.jit_keras(keras.layers.Dense(1))


def fit_under_sparse():
    def adagrad():
        return keras.optimizers.Adagrad(0.1, clipnorm=1.0)

    ours, stock = (compiled(network(kind), adagrad) for kind in (UnderSparse, keras.Model))
    assert_same((fit(ours), variables(ours)), (fit(stock), variables(stock)))
    with pytest.raises(ValueError, match="sparse: `words/embeddings` steps densely"):
        fit(compiled(ours, adam))


def scan_under_sparse():
    def scanned(wrap, make_optimizer):
        model = compiled(network(), make_optimizer)
        model.train_on_batch(X[:6], Y[:6])
        own = model.trainable_variables, model.non_trainable_variables
        groups = *own, model.optimizer.variables, model.metrics_variables
        state = tuple([x.value for x in group] for group in groups)

        def step(state, ids):
            logs, state = model.train_step(state, (ids, ids % 3))
            return state, logs

        return jax.jit(wrap(lambda state: jax.lax.scan(step, state, BATCHES)))(state)

    for make_optimizer in adam, adamw:
        assert_same(scanned(strictly, make_optimizer), scanned(lambda x: x, make_optimizer))


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    with tempfile.TemporaryDirectory() as folder:
        FOLDER = Path(folder)
        for name in sys.argv[1:]:
            globals()[name]()
