"""Trains a stock Flax linen model with AdamW, which runs on rows since each call scans an epoch."""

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


def step(state, batch):
    ids, labels = batch

    def loss(params):
        logits = state.apply_fn({"params": params}, ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


@jax.jit(donate_argnums=0)
@ja.sparse
def epoch(state, stacked):
    return jax.lax.scan(step, state, stacked)


train_ids, test_ids, train_labels, test_labels = load()
model = Classifier()
params = model.init(jax.random.key(0), train_ids[:1])["params"]
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(0.003))
stacked = jax.tree.map(lambda *x: np.stack(x), *batches(train_ids, train_labels, epochs=1))
for _ in range(5):
    state, losses = epoch(state, stacked)
    print(f"training loss {losses.mean():.3f}")

accuracy = np.mean(model.apply({"params": state.params}, test_ids).argmax(axis=1) == test_labels)
print(f"held-out accuracy {accuracy:.1%}")
