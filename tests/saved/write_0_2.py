"""Writes the checkpoints of jaxapply 0.2.

Check out the commit a84bd04 in another folder, and run
`PYTHONPATH=that/folder:tests/helpers python tests/saved/write_0_2.py`.
"""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
from saved_runs import (
    BATCHES,
    FIRST,
    FOLDER,
    FORMAT_2,
    Spelling,
    densely,
    loss_of_format_2,
    write_orbax,
)

import jaxapply as ja


def on_rows(tx, both, batches):
    def step(both, ids):
        params, state = both
        rows = ja.select_rows(params, {"table": ids}, state)
        grads = jax.grad(loss_of_format_2)(rows.params, ids, rows.ids["table"])
        return ja.update_rows(tx, grads, state, params, rows), None

    return jax.lax.scan(step, both, batches)[0]


def write():
    spelling = Spelling(ja.catch_up, partial(ja.from_keras_config, catch_up=True))
    runs = {}
    for name, make in FORMAT_2.items():
        tx, dtype = make(spelling), jnp.bfloat16 if "bfloat16" in name else jnp.float32
        table = jnp.cos(jnp.arange(24.0)).reshape(12, 2).astype(dtype)
        params = {"table": table, "bias": jnp.zeros(2, dtype)}
        saved = on_rows(tx, (params, tx.init(params)), FIRST)
        end, _ = densely(loss_of_format_2, tx, (params, tx.init(params)), BATCHES)
        runs[name] = jax.device_get({"saved": saved, "settled": ja.settle(*saved), "end": end})
    (FOLDER / "0.2.pickle").write_bytes(pickle.dumps(runs))
    write_orbax("0.2-orbax", {name: run["saved"] for name, run in runs.items()})


if __name__ == "__main__":
    write()
