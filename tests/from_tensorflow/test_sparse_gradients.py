"""The manual's table of which step continues a run on sparse gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from runs import CASES, FORMULAS, TARGETS, Run, gap, k3, legacy, tf

import jaxapply as ja

pytestmark = pytest.mark.tensorflow


DISTINCT = [[0, 3], [1, 4], [5, 0]]
REPEATED = [[0, 0, 3], [1, 4, 1], [5, 0, 5]]


def sparse_way(case, repeats):
    """What the manual promises: "rows", "dense" or "neither"."""
    if "accumulating" in case:
        return "dense"
    if "clip" in case and repeats:
        return "neither"
    if case.startswith("keras2"):
        return "dense"
    if case.startswith("keras"):
        return "neither" if repeats and case.split()[1] not in ("SGD", "Lion") else "dense"
    if case == "legacy RMSprop" or case.split()[1] == "Adam":
        return "dense"
    return "neither" if case == "legacy Nadam" else "rows"


SPARSE = FORMULAS | {
    "legacy Adagrad clipnorm": partial(legacy.Adagrad, 0.05, clipnorm=0.6),
    "legacy Adagrad clipvalue": partial(legacy.Adagrad, 0.05, clipvalue=0.3),
    "legacy Adagrad global_clipnorm": partial(legacy.Adagrad, 0.05, global_clipnorm=0.6),
    "keras SGD clipnorm": CASES["keras clipnorm"],
    "keras SGD clipvalue": CASES["keras clipvalue"],
    "keras2 SGD clipnorm": CASES["keras2 clipnorm clipvalue"],
    "keras AdamW": CASES["keras AdamW"],
    "keras Adam accumulating": partial(k3.Adam, 0.05, clipnorm=0.6, gradient_accumulation_steps=2),
}


@pytest.mark.parametrize("case", SPARSE)
def test_sparse_gradients(case):
    run = Run(SPARSE[case]).train(0, 2)
    tx = run.convert()[0]

    @jax.jit
    def dense(params, state, ids, values):
        grads = {"bias": jnp.ones(3), "table": jnp.zeros((6, 2)).at[ids].add(values)}
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    @jax.jit
    def by_rows(params, state, ids, values):
        rows = ja.select_rows(params, {"table": ids})
        table = jnp.zeros_like(rows.params["table"]).at[rows.ids["table"]].add(values)
        return ja.update_rows(tx, {"bias": jnp.ones(3), "table": table}, state, params, rows)

    for batches in DISTINCT, REPEATED:
        way = sparse_way(case, batches is REPEATED)
        steps = {"rows": [by_rows], "dense": [dense], "neither": [by_rows, dense]}[way]
        if case.endswith(("Lamb", "Adafactor")):  # They take norms over the whole table.
            steps = [dense]
        ours = [run.convert()[1:] for _ in steps]
        for i, ids in enumerate(batches):
            # Padded to one length, so that each step compiles once.
            padded = np.array(ids + ids[:1] * (3 - len(ids)))
            values = np.float32(TARGETS["table"][i, :3] * (np.arange(3) < len(ids))[:, None])
            ours = [step(*x, padded, values) for step, x in zip(steps, ours, strict=True)]
            slices = tf.IndexedSlices(*map(tf.constant, (values[: len(ids)], ids, (6, 2))))
            run.apply({"bias": tf.ones(3), "table": slices})
        gaps = [gap(params, run.weights()) for params, _ in ours]
        assert min(gaps) > 1e-4 if way == "neither" else max(gaps) < 1e-5, way
