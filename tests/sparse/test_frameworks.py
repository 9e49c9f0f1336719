"""Stock code of Flax, Equinox and Keras runs on rows, which `strict` makes sure of."""

import os
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState
from steps import BATCHES, HEIGHT, WIDTH, assert_on_rows, close, one_by_one, strictly

import jaxapply as ja

KEY = jax.random.key(0)
ADAMW = optax.adamw(0.01, weight_decay=0.1)


def error(guesses, ids):
    return jnp.square(guesses[:, 0] - ids % 3).mean()


class Linen(nn.Module):
    @nn.compact
    def __call__(self, ids):
        rows = nn.Embed((self.variables.get("params") and len(self.table)) or HEIGHT, WIDTH)(ids)
        return nn.Dense(1)(nn.relu(rows))

    @property
    def table(self):
        return self.variables["params"]["Embed_0"]["embedding"]


def linen_step(state, ids):
    grads = jax.grad(lambda x: error(state.apply_fn({"params": x}, ids), ids))(state.params)
    return state.apply_gradients(grads=grads), None


def linen_state(tx):
    params = jax.jit(Linen().init)(KEY, BATCHES[0])["params"]
    return TrainState.create(apply_fn=Linen().apply, params=params, tx=tx)


def test_linen():
    assert_on_rows(linen_step, linen_state(optax.adagrad(0.1)), BATCHES[0])


def test_a_linen_state_is_read_up_to_date():
    def predict(state, ids):
        return state.apply_fn({"params": state.params}, ids)

    ours = one_by_one(strictly(linen_step), linen_state(ja.catch_up(ADAMW)), BATCHES)
    dense = one_by_one(linen_step, linen_state(ADAMW), BATCHES)
    close(jax.jit(strictly(predict))(ours, BATCHES[0]), predict(dense, BATCHES[0]), 1e-4)
    assert jnp.abs(predict(ours, BATCHES[0]) - predict(dense, BATCHES[0])).max() > 1e-3


@pytest.mark.parametrize("tx", [optax.adagrad(0.1), ADAMW], ids=["adagrad", "adamw"])
def test_nnx_modules_are_updated_in_place(tx):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def step(model, optimizer, metrics, ids):
        loss, grads = nnx.value_and_grad(lambda model: error(model(ids), ids))(model)
        optimizer.update(model, grads)
        metrics.update(values=loss)

    def train(wrap, tx):
        rngs = nnx.Rngs(0)
        layers = nnx.Embed(HEIGHT, WIDTH, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        model, metrics = (
            nnx.Sequential(*layers, nnx.Linear(WIDTH, 1, rngs=rngs)),
            nnx.metrics.Average(),
        )
        optimizer, jitted = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.jit(wrap(step))
        for ids in BATCHES[:5]:
            jitted(model, optimizer, metrics, ids)
        read = nnx.jit(wrap(lambda model, optimizer, ids: model.layers[0](ids)))
        params = nnx.as_pure(nnx.state(model, nnx.Param))
        if isinstance(optimizer.opt_state, ja.CatchUpState):
            with pytest.raises(TypeError, match=r"settle: `opt_state` must hold plain.*as_pure"):
                ja.settle(nnx.state(model, nnx.Param), optimizer.opt_state)
        settled, _ = ja.settle(params, nnx.as_pure(optimizer.opt_state))
        return settled, metrics.compute(), read(model, optimizer, BATCHES[0])

    close(train(strictly, ja.catch_up(tx) if tx is ADAMW else tx), train(lambda x: x, tx), 1e-4)


def test_nnx_objects_keep_their_identity():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    frozen, model = (nnx.Embed(HEIGHT, WIDTH, rngs=nnx.Rngs(i)) for i in range(2))
    before, model.dropout = model.embedding[...], nnx.Dropout(0.5)

    @strictly
    def step(model, frozen, ids):
        grads = nnx.grad(lambda model: (model(ids) * frozen(ids)).sum())(model)
        model.embedding[...] -= grads["embedding"][...]
        model.eval()
        return model

    assert nnx.jit(lambda model: step(model, frozen, jnp.array([3])))(model) is model
    close(model.embedding[...], before.at[3].subtract(frozen.embedding[3]))
    assert model.dropout.deterministic


def test_equinox_with_function_leaves():
    tx = ja.lazy(ADAMW)
    layers = eqx.nn.Embedding(HEIGHT, WIDTH, key=KEY), eqx.nn.MLP(WIDTH, 1, 3, 1, key=KEY)
    model = eqx.nn.Sequential(layers)

    def step(model, opt_state, ids):
        grads = eqx.filter_grad(lambda model: error(jax.vmap(model)(ids), ids))(model)
        updates, opt_state = tx.update(grads, opt_state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), opt_state

    arguments = model, tx.init(eqx.filter(model, eqx.is_array)), BATCHES[0]
    actual, expected = (eqx.filter_jit(x)(*arguments) for x in (strictly(step), step))
    assert actual[0].layers[1].activation is jax.nn.relu
    close(*eqx.filter((actual, expected), eqx.is_array))


@pytest.mark.slow
def test_keras():
    pytest.importorskip("importlib.metadata").distribution("keras")
    script = Path(__file__).parents[1] / "helpers" / "keras_fit.py"
    subprocess.run([sys.executable, script], env=os.environ | {"KERAS_BACKEND": "jax"}, check=True)
