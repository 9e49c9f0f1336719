"""Trains a stock Flax NNX model with AdamW at one step a call, which takes `catch_up`."""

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


@nnx.jit(donate_argnums=(0, 1))
@ja.sparse
def step(model, optimizer, ids, labels):
    optimizer.update(model, nnx.grad(loss)(model, ids, labels))


def settle(model, optimizer):
    """Brings every row up to date, before the model is evaluated or exported."""
    params, opt_state = ja.settle(*nnx.as_pure((nnx.state(model, nnx.Param), optimizer.opt_state)))
    nnx.update(model, params)
    nnx.update(optimizer.opt_state, nnx.state(opt_state))


train_ids, test_ids, train_labels, test_labels = load()
model = Classifier(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, ja.catch_up(optax.adamw(0.003)), wrt=nnx.Param)
for ids, labels in batches(train_ids, train_labels):
    step(model, optimizer, ids, labels)
settle(model, optimizer)

accuracy = np.mean(model(test_ids).argmax(axis=1) == test_labels)
print(f"held-out accuracy {accuracy:.1%}")
