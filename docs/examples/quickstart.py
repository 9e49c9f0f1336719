"""Trains a digit classifier with gradient descent, AddSign and FTRL, each in an Optax chain.

The data is scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxapply as ja

EPOCHS, BATCH = 40, 32
OPTIMIZERS = {
    "gradient_descent": ja.gradient_descent(0.5),
    "add_sign": ja.add_sign(0.3),
    "ftrl": ja.ftrl(1.0, l1=0.5),
}

pixels, labels = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(
    pixels / 16, labels, stratify=labels, random_state=0
)


def logits(params, x):
    return x @ params["weights"] + params["bias"]


def loss(params, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y).mean()


def train(optimizer):
    tx = optax.chain(optax.clip_by_global_norm(1.0), optimizer)

    @partial(jax.jit, donate_argnums=(0, 1))  # Donation lets the step work in place.
    def step(params, opt_state, x, y):
        return ja.apply_gradients(tx, jax.grad(loss)(params, x, y), opt_state, params)

    params = {"weights": jnp.zeros((64, 10)), "bias": jnp.zeros((1, 10))}
    opt_state = tx.init(params)
    rng = np.random.default_rng(0)
    for epoch in range(1, EPOCHS + 1):
        for batch in rng.choice(len(x_train), (len(x_train) // BATCH, BATCH), replace=False):
            params, opt_state = step(params, opt_state, x_train[batch], y_train[batch])
        if epoch % 10 == 0:
            print(f"  epoch {epoch}: training loss {loss(params, x_train, y_train):.3f}")
    return params


for name, optimizer in OPTIMIZERS.items():
    print(name)
    params = train(optimizer)
    accuracy = np.mean(logits(params, x_test).argmax(axis=1) == y_test)
    zeros = np.mean(params["weights"] == 0)
    print(f"  held-out accuracy {accuracy:.1%}, weights at exactly zero {zeros:.1%}")
