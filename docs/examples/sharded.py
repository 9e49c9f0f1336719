"""Trains a table whose rows are split over four devices, and compares it with a dense run on one.

The step is ordinary JAX. The shardings of its arguments decide where it runs.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from digit_data import VOCABULARY, batches, load
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxapply as ja

jax.config.update("jax_num_cpu_devices", 4)  # They stand in for accelerators.
tx = optax.adagrad(0.5)


def logits(table, ids):
    return table[ids].sum(axis=1)


def loss(table, ids, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits(table, ids), labels).mean()


def step(table, opt_state, ids, labels):
    updates, opt_state = tx.update(jax.grad(loss)(table, ids, labels), opt_state)
    return optax.apply_updates(table, updates), opt_state


def train(jit, devices):
    mesh = jax.make_mesh((len(devices),), ("shards",), (AxisType.Auto,), devices=devices)
    by_rows = NamedSharding(mesh, PartitionSpec("shards"))
    table = jnp.zeros((VOCABULARY, 10), device=by_rows)
    opt_state = tx.init(table)  # The slots take the table's sharding.
    jitted_step = jit(step, donate_argnums=(0, 1))
    for batch in batches(train_ids, train_labels):
        table, opt_state = jitted_step(table, opt_state, *jax.device_put(batch, by_rows))
        table.block_until_ready()  # On JAX 0.10, queued steps can deadlock these CPU devices.
    return table


train_ids, test_ids, train_labels, test_labels = load()
table = train(ja.jit, jax.devices("cpu"))
on_one_device = train(jax.jit, jax.devices("cpu")[:1])

for shard in table.addressable_shards:
    span = shard.index[0]
    print(f"device {shard.device.id} holds rows {span.start:,} to {span.stop - 1:,}")
accuracy = np.mean(logits(table, test_ids).argmax(axis=1) == test_labels)
difference = np.abs(np.asarray(table) - np.asarray(on_one_device)).max()
print(f"held-out accuracy {accuracy:.1%}")
print(f"largest difference from one device's weights {difference:.1e}")
