"""The runs whose checkpoints jaxapply 0.2 wrote into `tests/saved`.

To write them again, check out the commit a84bd04 in another folder, and run
`PYTHONPATH=that/folder python tests/helpers/saved_runs.py`.
"""

import pickle
import shutil
import tempfile
from pathlib import Path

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


def converted(clipnorm):
    """What `from_keras_config` made of Keras's AdamW, under `catch_up`."""
    clip = optax.stateless(
        lambda x, _: jax.tree.map(lambda x: optax.projections.projection_l2_ball(x, clipnorm), x)
    )
    return optax.chain(clip, ja.catch_up(ja.adam(0.05, eps=1e-7), 0.5))


OPTIMIZERS = {
    "adamw": lambda: ja.catch_up(ja.adam(RATE, eps=1e-3), 0.1),
    "amsgrad in a chain": lambda: optax.apply_if_finite(
        optax.chain(optax.clip_by_global_norm(0.5), ja.catch_up(ja.adam(0.05, amsgrad=True))), 1
    ),
    "partition": lambda: optax.partition(
        {0: ja.catch_up(ja.momentum(RATE, nesterov=True), 0.1), 1: ja.catch_up(ja.adam(0.1))},
        {"table": 0, "bias": 1},
    ),
    "rmsprop": lambda: ja.catch_up(ja.rmsprop(RATE, momentum=0.5, eps=1e-4, centered=True)),
    "rowwise_adagrad": lambda: ja.catch_up(ja.rowwise_adagrad(0.1), 0.5),
    "converted": lambda: converted(clipnorm=0.5),
    "bfloat16": lambda: ja.catch_up(ja.adam(0.05), 0.1),
    "bfloat16 without catch_up": lambda: ja.adagrad(0.1),
}


def loss(params, rows, ids):
    return jnp.square(params["table"][rows] + params["bias"][None] - ids[:, None] % 3).mean()


def on_rows(tx, both, batches):
    def step(both, ids):
        rows = ja.select_rows(both[0], {"table": ids}, both[1])
        grads = jax.grad(loss)(rows.params, rows.ids["table"], ids)
        return ja.update_rows(tx, grads, both[1], both[0], rows), None

    return jax.lax.scan(step, both, batches)[0]


def densely(tx, both, batches):
    def step(both, ids):
        return ja.apply_gradients(tx, jax.grad(loss)(both[0], ids, ids), both[1], both[0]), None

    return jax.lax.scan(step, both, batches)[0]


def write():
    runs = {}
    for name, make in OPTIMIZERS.items():
        tx, dtype = make(), jnp.bfloat16 if "bfloat16" in name else jnp.float32
        table = jnp.cos(jnp.arange(24.0)).reshape(12, 2).astype(dtype)
        params = {"table": table, "bias": jnp.zeros(2, dtype)}
        saved = on_rows(tx, (params, tx.init(params)), FIRST)
        end = densely(tx, (params, tx.init(params)), BATCHES)[0]
        runs[name] = jax.device_get({"saved": saved, "settled": ja.settle(*saved), "end": end})
    (FOLDER / "0.2.pickle").write_bytes(pickle.dumps(runs))
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder, "run"), {name: x["saved"] for name, x in runs.items()})
        checkpointer.wait_until_finished()
        Path(folder, "run/commit_success.txt").write_text("")  # It names the temporary folder.
        shutil.make_archive(str(FOLDER / "0.2-orbax"), "zip", Path(folder, "run"))


if __name__ == "__main__":
    write()
