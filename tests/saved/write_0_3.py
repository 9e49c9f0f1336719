"""Writes the checkpoints of jaxapply 0.3, at which rows still owe steps.

Check out the commit b4b80ae in another folder, and run
`PYTHONPATH=that/folder:tests/helpers python tests/saved/write_0_3.py`.

Each run holds what was `saved`, the `dense` run's parameters and state at the same step, and its
parameters at the `end`. A half-precision run also holds what `settle` made of the checkpoint.
"""

import lzma
import pickle
from functools import partial

import flax.linen as nn
import jax
import saved_runs as runs
from flax.training.train_state import TrainState
from saved_runs import FIRST, FLAX_ADAMW, REST

import jaxapply as ja


def repeated(step, carry, batches):
    for ids in batches:
        carry = step(carry, ids)
    return carry


def unwrapped(tx, weight_decay=0):
    from jaxapply._rows.catching_up import _decaying

    return _decaying(tx, weight_decay) if weight_decay else tx


def plain_run(name, make):
    tx = make(runs.Spelling(ja.catch_up, partial(ja.from_keras_config, catch_up=True)))
    dense_tx = make(runs.Spelling(unwrapped, ja.from_keras_config))
    params, loss = runs.start_of_format_3(name), runs.loss_of_format_3

    def step(both, ids):
        params, state = both
        return ja.apply_gradients(tx, jax.grad(loss)(params, ids), state, params)

    step = step if name == "flattened" else ja.sparse(step, strict=True)
    saved = repeated(jax.jit(step), (params, tx.init(params)), FIRST)
    dense = runs.densely(loss, dense_tx, (params, dense_tx.init(params)), FIRST)
    run = {"saved": saved, "dense": dense, "end": runs.densely(loss, dense_tx, dense, REST)[0]}
    if "float16" in name:
        settled_params, settled_state = ja.settle(*saved)
        run["settled"] = settled_params, settled_state.inner
    return run


def linen_run():
    start = runs.start_of_format_3("").items
    model = nn.Sequential([nn.Embed(4096, 8, embedding_init=lambda *_: start), nn.Dense(1)])
    params = model.init(jax.random.key(0), FIRST[0])["params"]

    def step(state, ids):
        def loss(params):
            return runs.flax_loss(state.apply_fn({"params": params}, ids), ids)

        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    def train(step, tx):
        state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
        # A pickle cannot hold these two functions, and Orbax leaves them out.
        return repeated(jax.jit(step), state, FIRST).replace(apply_fn=None, tx=None)

    saved = train(ja.sparse(step, strict=True), ja.catch_up(FLAX_ADAMW))
    dense = train(step, FLAX_ADAMW)
    return {"saved": saved, "dense": (dense.params, dense.opt_state)}


def nnx_run():
    from flax import nnx

    def train(step, tx, batches):
        model, jitted = runs.nnx_model(), nnx.jit(step)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for ids in batches:
            jitted(model, optimizer, ids)
        return nnx.state(model), nnx.state(optimizer)

    saved = train(ja.sparse(runs.nnx_step, strict=True), ja.catch_up(FLAX_ADAMW), FIRST)
    end, _ = train(runs.nnx_step, FLAX_ADAMW, runs.BATCHES)
    return {"saved": saved, "end": nnx.to_pure_dict(end)}


def write():
    written = {name: plain_run(name, make) for name, make in runs.FORMAT_3.items()}
    written = jax.device_get(written | {"linen": linen_run(), "nnx": nnx_run()})
    runs.write_orbax("0.3-orbax", {name: run["saved"] for name, run in written.items()})
    # NNX has a file of its own, since it does not import with every version of JAX.
    for name, part in ("0.3-nnx", written.pop("nnx")), ("0.3", written):
        (runs.FOLDER / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(part)))


if __name__ == "__main__":
    write()
