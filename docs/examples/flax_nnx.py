"""Trains a stock Flax NNX model with AdamW. The step updates the model and its optimizer."""

import numpy as np
import optax
from digit_data import VOCABULARY, batches, load
from flax import nnx

import jaxapply as ja


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, 32, embedding_init=nnx.initializers.normal(), rngs=rngs)
        self.head = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, ids):
        return self.head(nnx.tanh(self.embed(ids).sum(axis=1)))


def loss(model, ids, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(ids), labels).mean()


@ja.jit(donate_argnums=(0, 1))  # In place of nnx.jit.
def step(model, optimizer, ids, labels):
    optimizer.update(model, nnx.grad(loss)(model, ids, labels))


train_ids, test_ids, train_labels, test_labels = load()
model = Classifier(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(0.003), wrt=nnx.Param)
for ids, labels in batches(train_ids, train_labels):
    step(model, optimizer, ids, labels)

accuracy = np.mean(model(test_ids).argmax(axis=1) == test_labels)
print(f"held-out accuracy {accuracy:.1%}")
