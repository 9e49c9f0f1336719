"""Trains a Flax NNX model with Adagrad, touching only the batch's rows of its embedding."""

from functools import partial

import jax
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


def loss(params, ids, labels):
    logits = nnx.merge(graphdef, params)(ids)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


tx = optax.chain(optax.clip_by_global_norm(1.0), ja.adagrad(0.5))


@partial(jax.jit, donate_argnums=(0, 1))
def step(params, opt_state, ids, labels):
    rows = ja.select_rows(params, {"embed": {"embedding": ids}})
    grads = jax.grad(loss)(rows.params, rows.ids["embed"]["embedding"], labels)
    return ja.update_rows(tx, grads, opt_state, params, rows)


train_ids, test_ids, train_labels, test_labels = load()
model = Classifier(nnx.Rngs(0))
graphdef, params = nnx.split(model, nnx.Param)
opt_state = tx.init(params)
for ids, labels in batches(train_ids, train_labels):
    params, opt_state = step(params, opt_state, ids, labels)
nnx.update(model, params)  # The first step donated the model's own arrays.

accuracy = np.mean(model(test_ids).argmax(axis=1) == test_labels)
print(f"held-out accuracy {accuracy:.1%}")
