"""The advice to a Keras user is in Keras's terms, and works. A script, for its back end."""

import warnings

import keras
import pytest
from keras_fit import UnderSparse, X, Y, adam, assert_same, on_rows
from steps import HEIGHT, WIDTH

from jaxapply._sparse.obstacles import Cause

layers, optimizers = keras.layers, keras.optimizers


def model(optimizer=adam, after=None, kind=keras.Model, **embedding):
    keras.utils.set_random_seed(0)
    ids = keras.Input((), dtype="int32")
    rows = layers.Embedding(HEIGHT, WIDTH, name="words", **embedding)(ids)
    made = kind(ids, layers.Dense(1)(after(rows) if after else rows))
    made.compile(optimizer(), "mse")
    return made


def weights_after_fit(model, batch_size=6):
    model.fit(X[:24], Y[:24], batch_size=batch_size, shuffle=False, verbose=0)
    return model.get_weights()


def refusal(model, cause):
    with pytest.raises(ValueError, match="`words/embeddings` steps densely") as caught:
        weights_after_fit(model)
    message = str(caught.value).splitlines()[0]
    assert message.endswith(f"{cause.text.split('{}')[1]}. {cause.keras_remedy}."), message
    assert "optax" not in message and "lazy" not in message and "site-packages" not in message
    return message


def assert_trains_as_keras_does(make_model):
    assert_same(weights_after_fit(on_rows(make_model())), weights_after_fit(make_model()))


def a_constraint():
    refusal(on_rows(model(embeddings_constraint=keras.constraints.UnitNorm(1))), Cause.TRANSFORMED)
    assert_trains_as_keras_does(lambda: model(after=layers.UnitNormalization()))


def the_users_own_constraint():
    def squashed(weights):
        return keras.ops.tanh(weights)

    message = refusal(on_rows(model(embeddings_constraint=squashed)), Cause.TRANSFORMED)
    assert f"at {__file__}:{squashed.__code__.co_firstlineno + 1}:" in message, message


def a_regularizer():
    refusal(on_rows(model(embeddings_regularizer="l2")), Cause.PENALTY)
    assert_trains_as_keras_does(lambda: model(activity_regularizer="l2"))


def accumulation():
    def accumulating():
        return optimizers.Adam(0.05, epsilon=1e-3, gradient_accumulation_steps=2)

    refusal(on_rows(model(accumulating)), Cause.ACCUMULATES)
    assert_same(weights_after_fit(on_rows(model()), 12), weights_after_fit(model(accumulating)))


def other_optimizers():
    refusal(on_rows(model(optimizers.Adamax)), Cause.CANNOT_CATCH_UP)
    refusal(on_rows(model(optimizers.Lamb)), Cause.WEIGHT_STATISTIC)
    assert_trains_as_keras_does(lambda: model(optimizers.Adagrad))


def adam_under_sparse():
    refusal(model(kind=UnderSparse), Cause.MOVES_BETWEEN_CALLS)


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    a_constraint()
    the_users_own_constraint()
    a_regularizer()
    accumulation()
    other_optimizers()
    adam_under_sparse()
