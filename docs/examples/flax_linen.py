"""Trains a stock Flax linen model with AdamW, at one step a call."""

import flax.linen as nn
import jax
import numpy as np
import optax
from digit_data import VOCABULARY, batches, load
from flax.training.train_state import TrainState

import jaxapply as ja


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(VOCABULARY, 32, embedding_init=nn.initializers.normal())
        return nn.Dense(10)(nn.tanh(embed(ids).sum(axis=1)))


@ja.jit(donate_argnums=0)  # In place of jax.jit.
def step(state, ids, labels):
    def loss(params):
        logits = state.apply_fn({"params": params}, ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


train_ids, test_ids, train_labels, test_labels = load()
model = Classifier()
params = model.init(jax.random.key(0), train_ids[:1])["params"]
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(0.003))
for ids, labels in batches(train_ids, train_labels):
    state = step(state, ids, labels)

accuracy = np.mean(model.apply({"params": state.params}, test_ids).argmax(axis=1) == test_labels)
print(f"held-out accuracy {accuracy:.1%}")
