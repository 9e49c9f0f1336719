"""Stock code of Flax, Equinox and Keras runs on rows, which `strict` makes sure of."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState
from keras_process import run_keras
from nnx_changes import (
    assert_no_change_is_lost,
    each_change,
    entry_of_a_dict,
    entry_of_a_variable,
    import_nnx,
    item_of_a_list,
    untied,
)
from steps import BATCHES, HEIGHT, WIDTH, assert_on_rows, close, strictly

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


@pytest.mark.thorough
def test_linen():
    assert_on_rows(linen_step, linen_state(optax.adagrad(0.1)), BATCHES[0])


@pytest.mark.thorough
@pytest.mark.parametrize("tx", [optax.adagrad(0.1), ja.lazy(ADAMW)], ids=["adagrad", "lazy"])
def test_nnx_modules_are_updated_in_place(tx):
    nnx = import_nnx()

    def step(model, optimizer, metrics, ids):
        loss, grads = nnx.value_and_grad(lambda model: error(model(ids), ids))(model)
        optimizer.update(model, grads)
        metrics.update(values=loss)

    def train(wrap):
        rngs = nnx.Rngs(0)
        layers = nnx.Embed(HEIGHT, WIDTH, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        model, metrics = (
            nnx.Sequential(*layers, nnx.Linear(WIDTH, 1, rngs=rngs)),
            nnx.metrics.Average(),
        )
        optimizer, jitted = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.jit(wrap(step))
        for ids in BATCHES[:5]:
            jitted(model, optimizer, metrics, ids)
        return nnx.state((model, optimizer, metrics))

    close(train(strictly), train(lambda x: x), 1e-4)


@each_change
def test_no_change_to_an_nnx_object_is_lost(change):
    assert_no_change_is_lost(strictly, change)


@pytest.mark.parametrize("change", [entry_of_a_variable, entry_of_a_dict, item_of_a_list, untied])
def test_no_change_is_lost_inside_nnx_jit(change):
    assert_no_change_is_lost(lambda function: import_nnx().jit(strictly(function)), change)


def test_nnx_objects_keep_their_identity():
    nnx = import_nnx()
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


@pytest.mark.thorough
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
    run_keras("fit_under_sparse", "scan_under_sparse")
