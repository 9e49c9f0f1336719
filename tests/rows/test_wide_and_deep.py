"""A model with three optimizers, trained on rows here and on IndexedSlices in TensorFlow."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxapply as ja

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.tensorflow

RANDOM = np.random.RandomState(0)
SHAPES = {"wide": (500,), "embedding": (300, 4), "hidden": (12, 8), "output": (8,)}
START = {name: np.float32(RANDOM.normal(0, 0.3, shape)) for name, shape in SHAPES.items()}
BATCHES = [
    ({"wide": ids * 7 % 500, "embedding": ids % 300}, np.float32(ids.sum(1) % 2))
    for ids in RANDOM.zipf(1.2, (100, 32, 3)) % 10**6
]


def loss(math, take, params, ids, labels):
    embedded = math.reshape(take(params["embedding"], ids["embedding"]), (-1, 12))
    deep = math.einsum("bh,h->b", math.tanh(embedded @ params["hidden"]), params["output"])
    logits = deep + math.einsum("bf->b", take(params["wide"], ids["wide"]))
    return math.einsum("b->", (math.tanh(logits) - labels) ** 2) / len(labels)


def in_tensorflow():
    train, variables = tf.compat.v1.train, jax.tree.map(tf.Variable, START)
    ftrl = train.FtrlOptimizer(0.1, l1_regularization_strength=0.01)
    groups = {
        ftrl: ["wide"],
        train.AdagradOptimizer(0.05): ["embedding"],
        train.AdamOptimizer(0.001): ["hidden", "output"],
    }
    for ids, labels in BATCHES:
        with tf.GradientTape() as tape:
            value = loss(tf, tf.gather, variables, ids, labels)
        grads = tape.gradient(value, variables)
        for optimizer, names in groups.items():
            optimizer.apply_gradients([(grads[name], variables[name]) for name in names])
    return {name: x.numpy() for name, x in variables.items()}


def test_follows_tensorflow_for_100_steps():
    tx = optax.partition(
        {"ftrl": ja.ftrl(0.1, l1=0.01), "adagrad": ja.adagrad(0.05), "adam": ja.adam(0.001)},
        {"wide": "ftrl", "embedding": "adagrad", "hidden": "adam", "output": "adam"},
    )

    @jax.jit
    def step(params, state, ids, labels):
        rows = ja.select_rows(params, ids)
        grads = jax.grad(loss, 2)(jnp, lambda x, i: x[i], rows.params, rows.ids, labels)
        return ja.update_rows(tx, grads, state, params, rows)

    params, state = START, tx.init(START)
    for batch in BATCHES:
        params, state = step(params, state, *batch)
    expected = in_tensorflow()
    assert all(np.abs(expected[name] - START[name]).max() > 0.01 for name in SHAPES)
    chex.assert_trees_all_close(params, expected, rtol=0, atol=1e-5)
