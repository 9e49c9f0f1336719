"""Trains a sparse linear classifier on hashed features, with TensorFlow's sparse FTRL.

The table has a million rows. A step reads and writes only those that its batch names, and FTRL's
L1 penalty keeps most of them at exactly zero.
"""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from digit_data import batches, load, patches

import jaxapply as ja

BUCKETS = 2**20


def bucket(feature):
    return zlib.crc32(repr(feature).encode()) % BUCKETS


def hashed(images):
    """A feature is a 2x2 or 3x3 patch, in three shades of grey, together with its position."""
    ids = [
        [[bucket(feature) for feature in enumerate(image)] for image in squares.tolist()]
        for squares in (patches(images // 6, 2), patches(images // 6, 3))
    ]
    return np.concatenate(ids, axis=1)


def logits(params, ids):
    return params["table"][ids].sum(axis=1)


def loss(params, ids, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, ids), labels).sum()


tx = ja.lazy(ja.ftrl(0.2, l1=1.0))  # A dense step of FTRL would rebuild every row.


@ja.jit(donate_argnums=(0, 1))
def step(params, opt_state, ids, labels):
    return ja.apply_gradients(tx, jax.grad(loss)(params, ids, labels), opt_state, params)


train_ids, test_ids, train_labels, test_labels = load(hashed)
params = {"table": jnp.zeros((BUCKETS, 10))}
opt_state = tx.init(params)
for ids, labels in batches(train_ids, train_labels):
    params, opt_state = step(params, opt_state, ids, labels)

accuracy = np.mean(logits(params, test_ids).argmax(axis=1) == test_labels)
used = params["table"][np.unique(train_ids)]
print(f"held-out accuracy {accuracy:.1%}")
print(f"training used {len(used):,} of {BUCKETS:,} rows")
print(f"{np.mean(used == 0):.1%} of the weights in those rows are exactly zero")
