"""Takes row steps that follow dense AdamW, on the state that an `nnx.Optimizer` holds."""

import numpy as np
import optax
from digit_data import VOCABULARY, batches, load
from flax import nnx

import jaxapply as ja


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, 10, rngs=rngs)

    def __call__(self, ids):
        return self.embed(ids).sum(axis=1)


def loss(model, ids, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(ids), labels).mean()


def read(model, optimizer):
    """The parameters and the optimizer's state, as trees of plain arrays."""
    return nnx.as_pure(nnx.state(model, nnx.Param)), nnx.as_pure(optimizer.opt_state)


def write(model, optimizer, params, opt_state):
    nnx.update(model, params)
    nnx.update(optimizer.opt_state, nnx.state(opt_state))


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer, ids, labels):
    params, opt_state = read(model, optimizer)
    rows = ja.select_rows(params, {"embed": {"embedding": ids}}, opt_state)
    small = nnx.clone(model)
    nnx.update(small, rows.params)
    grads = nnx.as_pure(nnx.grad(loss)(small, rows.ids["embed"]["embedding"], labels))
    write(model, optimizer, *ja.update_rows(optimizer.tx, grads, opt_state, params, rows))
    optimizer.step[...] += 1


train_ids, test_ids, train_labels, test_labels = load()
model = Classifier(nnx.Rngs(0))
tx = ja.catch_up(ja.adam(0.01, eps=1e-12), weight_decay=0.1)
optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
for ids, labels in batches(train_ids, train_labels):
    step(model, optimizer, ids, labels)
write(model, optimizer, *ja.settle(*read(model, optimizer)))

accuracy = np.mean(model(test_ids).argmax(axis=1) == test_labels)
print(f"held-out accuracy {accuracy:.1%}")
