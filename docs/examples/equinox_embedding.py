"""Trains a stock Equinox model with Adagrad, which leaves unused rows alone."""

import equinox as eqx
import jax
import numpy as np
import optax
from digit_data import VOCABULARY, batches, load

import jaxapply as ja


class Classifier(eqx.Module):
    embed: eqx.nn.Embedding
    head: eqx.nn.MLP

    def __init__(self, key):
        embed_key, head_key = jax.random.split(key)
        weight = 0.01 * jax.random.normal(embed_key, (VOCABULARY, 32))
        self.embed = eqx.nn.Embedding(weight=weight)
        self.head = eqx.nn.MLP(32, 10, width_size=64, depth=1, key=head_key)

    def __call__(self, ids):
        return self.head(jax.vmap(self.embed)(ids).sum(axis=0))


def loss(model, ids, labels):
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(ids), labels).mean()


tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.2))


@ja.jit(donate_argnums=(0, 1))  # In place of eqx.filter_jit.
def step(model, opt_state, ids, labels):
    updates, opt_state = tx.update(eqx.filter_grad(loss)(model, ids, labels), opt_state)
    return eqx.apply_updates(model, updates), opt_state


train_ids, test_ids, train_labels, test_labels = load()
model = Classifier(jax.random.key(0))
opt_state = tx.init(eqx.filter(model, eqx.is_array))
for ids, labels in batches(train_ids, train_labels):
    model, opt_state = step(model, opt_state, ids, labels)

accuracy = np.mean(jax.vmap(model)(test_ids).argmax(axis=1) == test_labels)
print(f"held-out accuracy {accuracy:.1%}")
