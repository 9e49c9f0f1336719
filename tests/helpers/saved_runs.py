"""The runs whose checkpoints earlier releases wrote into `tests/saved`, with the scripts there.

Each optimizer is a function of a `Spelling`, so that a script can build it with `catch_up` under
its release, and a test can build it as users do today.
"""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import jaxapply as ja

FOLDER = Path(__file__).parents[1] / "saved"
BATCHES = np.int32(np.random.RandomState(0).zipf(1.5, (40, 2)) % 11)  # Row 11 is never used.
FIRST, REST = BATCHES[:25], BATCHES[25:]
RATE = optax.cosine_decay_schedule(0.05, 60)


class Spelling(NamedTuple):
    """How a release writes `catch_up(tx, weight_decay)`, and a converter with `catch_up=True`."""

    wrap: Callable
    convert: Callable


TODAY = Spelling(
    wrap=lambda tx, decay=0: ja.with_weight_decay(tx, decay) if decay else tx,
    convert=ja.from_keras_config,
)


def keras(name, excluded=None, **settings):
    config = {"class_name": name, "config": {"learning_rate": 0.05, **settings}}
    options = {"exclude_from_weight_decay": excluded} if excluded else {}
    return lambda x: x.convert(config, **options)


def densely(loss, tx, both, batches):
    def step(both, ids):
        params, state = both
        return ja.apply_gradients(tx, jax.grad(loss)(params, ids), state, params), None

    return jax.lax.scan(step, both, batches)[0]


FORMAT_2 = {
    "adamw": lambda x: x.wrap(ja.adam(RATE, eps=1e-3), 0.1),
    "amsgrad in a chain": lambda x: optax.apply_if_finite(
        optax.chain(optax.clip_by_global_norm(0.5), x.wrap(ja.adam(0.05, amsgrad=True))), 1
    ),
    "partition": lambda x: optax.partition(
        {0: x.wrap(ja.momentum(RATE, nesterov=True), 0.1), 1: x.wrap(ja.adam(0.1))},
        {"table": 0, "bias": 1},
    ),
    "rmsprop": lambda x: x.wrap(ja.rmsprop(RATE, momentum=0.5, eps=1e-4, centered=True)),
    "rowwise_adagrad": lambda x: x.wrap(ja.rowwise_adagrad(0.1), 0.5),
    "converted": keras("AdamW", weight_decay=0.5, clipnorm=0.5),
    "bfloat16": lambda x: x.wrap(ja.adam(0.05), 0.1),
    "bfloat16 without catch_up": lambda x: ja.adagrad(0.1),
}


def loss_of_format_2(params, ids, rows=None):
    looked_up = params["table"][ids if rows is None else rows]
    return jnp.square(looked_up + params["bias"][None] - ids[:, None] % 3).mean()


class Model(NamedTuple):
    """Two tables and a bias. The fields are out of order, because Orbax sorts them by name."""

    users: Any
    items: Any
    bias: Any


def start_of_format_3(name):
    """Tables that are just large enough to get a ledger, and that repeat so that they compress."""
    dtype = next((x for x in ("bfloat16", "float16") if x in name), "float32")
    block = np.cos(np.arange(64.0)).reshape(8, 8)
    users, items = np.tile(block, (520, 1)), np.tile(block.T, (512, 1))
    return Model(*(jnp.asarray(x, dtype) for x in (users, items, np.zeros(8))))


def loss_of_format_3(params, ids):
    users, items, bias = params.users[ids], params.items[10 - ids], params.bias[None]
    return jnp.square(users + 0.5 * items + bias - ids[:, None] % 3).mean()


FORMAT_3 = {
    # The two tables have different ledgers, since only one of them decays.
    "optax.adamw": lambda x: x.wrap(
        optax.adamw(RATE, eps=1e-3, weight_decay=0.3, mask=Model(True, False, False))
    ),
    "adam with decay": lambda x: x.wrap(ja.adam(RATE), 0.1),
    "amsgrad in a chain": lambda x: optax.apply_if_finite(
        optax.chain(optax.clip_by_global_norm(0.5), x.wrap(optax.amsgrad(0.05))), 1
    ),
    # Its labels are those that the converters gave their own partition.
    "partition": lambda x: optax.partition(
        {
            "decayed": x.wrap(ja.momentum(RATE, nesterov=True), 0.1),
            "excluded": x.wrap(optax.lion(0.02)),
            "bias": ja.ftrl(0.1),
        },
        Model("decayed", "excluded", "bias"),
    ),
    "masked": lambda x: optax.chain(
        optax.masked(x.wrap(ja.rmsprop(RATE, momentum=0.5, eps=1e-4)), Model(False, True, False)),
        optax.masked(optax.sgd(0.1), Model(True, False, True)),
    ),
    "injected": lambda x: x.wrap(optax.inject_hyperparams(optax.adamw)(RATE, weight_decay=0.1)),
    "no slots": lambda x: x.wrap(optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1))),
    "flattened": lambda x: optax.flatten(x.wrap(optax.sgd(0.1, momentum=0.9))),
    "converted AdamW": keras("AdamW", weight_decay=0.5, clipnorm=0.5),
    "converted excluding": keras("AdamW", ["items", "bias"], weight_decay=0.5, clipvalue=0.1),
    "converted Nadam": keras("Nadam", weight_decay=0.3),
    "converted Lion": keras("Lion", ["users"], weight_decay=0.3),
    "converted averaging": keras("Adam", use_ema=True, ema_momentum=0.9, global_clipnorm=0.5),
    "converted accumulating": keras("SGD", weight_decay=0.3, gradient_accumulation_steps=3),
    "bfloat16": lambda x: x.wrap(ja.adam(0.05), 0.1),
    "bfloat16 slots": lambda x: x.wrap(optax.adamw(0.05, weight_decay=0.1)),
    "float16 slots": lambda x: x.wrap(ja.adam(0.05, eps=1e-3, state_dtype=jnp.float16), 0.1),
}

FLAX_ADAMW = optax.adamw(RATE, weight_decay=0.1)


def flax_loss(guesses, ids):
    return jnp.square(guesses[:, 0] - ids % 3).mean()


def nnx_model():
    from flax import nnx

    rngs = nnx.Rngs(0)
    embed = nnx.Embed(4096, 8, embedding_init=lambda *_: start_of_format_3("").items, rngs=rngs)
    return nnx.Sequential(embed, nnx.Linear(8, 1, rngs=rngs))


def nnx_step(model, optimizer, ids):
    from flax import nnx

    optimizer.update(model, nnx.grad(lambda model: flax_loss(model(ids), ids))(model))


def write_orbax(name, tree):
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder, "run"), tree)
        checkpointer.wait_until_finished()
        Path(folder, "run/commit_success.txt").write_text("")  # It names the temporary folder.
        shutil.make_archive(str(FOLDER / name), "zip", Path(folder, "run"))


def read_orbax(name):
    """Restores a checkpoint without a target."""
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        shutil.unpack_archive(FOLDER / f"{name}.zip", folder)
        return checkpointer.restore(folder)
