"""Trains a Flax linen model: Adagrad on the batch's rows of its embedding, Adam on the rest."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
from digit_data import VOCABULARY, batches, load

import jaxapply as ja


class Classifier(nn.Module):
    vocabulary: int

    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(self.vocabulary, 32, embedding_init=nn.initializers.normal(), name="embed")
        return nn.Dense(10, name="head")(nn.tanh(embed(ids).sum(axis=1)))


def logits(params, ids):
    # Linen checks each parameter's shape, so the module takes the height of the table it is given.
    model = Classifier(vocabulary=len(params["embed"]["embedding"]))
    return model.apply({"params": params}, ids)


def loss(params, ids, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, ids), labels).mean()


tx = optax.partition(
    {"rows": ja.adagrad(0.5), "dense": optax.adam(0.01)}, {"embed": "rows", "head": "dense"}
)


@partial(jax.jit, donate_argnums=(0, 1))
def step(params, opt_state, ids, labels):
    rows = ja.select_rows(params, {"embed": {"embedding": ids}})
    grads = jax.grad(loss)(rows.params, rows.ids["embed"]["embedding"], labels)
    return ja.update_rows(tx, grads, opt_state, params, rows)


def init():
    return Classifier(VOCABULARY).init(jax.random.key(0), train_ids[:1])["params"]


train_ids, test_ids, train_labels, test_labels = load()
params = init()
opt_state = tx.init(params)
for ids, labels in batches(train_ids, train_labels):
    params, opt_state = step(params, opt_state, ids, labels)

accuracy = np.mean(logits(params, test_ids).argmax(axis=1) == test_labels)
print(f"held-out accuracy {accuracy:.1%}")
