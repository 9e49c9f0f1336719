"""Keras's own steps under `sparse`. A script, since a process has one Keras back end."""

import jax
import keras
import numpy as np
from steps import BATCHES, HEIGHT, WIDTH, close, strictly


class OnRows(keras.Model):
    train_step = strictly(keras.Model.train_step)


def build(kind, optimizer):
    keras.utils.set_random_seed(0)
    ids = keras.Input((), dtype="int32")
    model = kind(ids, keras.layers.Dense(1)(keras.layers.Embedding(HEIGHT, WIDTH)(ids)))
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def fitted(kind):
    model, ids = build(kind, keras.optimizers.Adagrad(0.1, clipnorm=1.0)), BATCHES.ravel()
    model.fit(ids, np.float32(ids % 3), batch_size=6, shuffle=False, verbose=0)
    return model.get_weights()


def scanned(wrap, optimizer):
    model = build(keras.Model, optimizer)
    model.fit(BATCHES[0], np.float32(BATCHES[0] % 3), verbose=0)
    parts = "trainable", "non_trainable", "optimizer", "metrics"
    state = model._get_jax_state(**{f"{x}_variables": True for x in parts})

    def train(state):
        return jax.lax.scan(
            lambda x, ids: model.train_step(x, (ids, ids % 3))[::-1], state, BATCHES
        )

    return jax.jit(wrap(train))(state)


close(fitted(OnRows), fitted(keras.Model), 1e-4)
for make in keras.optimizers.Adam, keras.optimizers.AdamW:
    close(scanned(strictly, make(0.01)), scanned(lambda x: x, make(0.01)), 1e-4)
