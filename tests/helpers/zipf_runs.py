"""One small model on Zipf ids, trained by row steps or by dense steps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimizers

import jaxapply as ja

RANDOM = np.random.RandomState(0)
IDS = np.int32(RANDOM.zipf(1.3, (2000, 8)) % 500)  # The last 100 rows are never seen.
TARGET = RANDOM.normal(size=(600, 2))
TABLE = np.float32(RANDOM.normal(size=(600, 2)) / 10)
PARAMS = {"table": TABLE, "bias": np.zeros(2, np.float32), "scale": np.float32(1)}
COSINE = optax.warmup_cosine_decay_schedule(0, 3e-3, 100, 2000)
STEPPED = optax.piecewise_constant_schedule(3e-3, {500: 0.1, 900: 5.0})


def loss(params, where, ids):
    dense = {"bias": jnp.zeros(2), "scale": 1} | params
    guess = params["table"][where] * dense["scale"] + dense["bias"][None]
    return ((guess - jnp.asarray(TARGET, guess.dtype)[ids]) ** 2).mean()


def row_step(tx, state, ids, loss=loss):
    params, opt_state = state
    rows = ja.select_rows(params, {"table": ids}, opt_state)
    grads = jax.grad(loss)(rows.params, rows.ids["table"], ids)
    return ja.update_rows(tx, grads, opt_state, params, rows)


def dense_step(tx, state, ids):
    return optimizers.step(tx, *state, jax.grad(loss)(state[0], ids, ids))


def run(step, tx, params=PARAMS, ids=IDS, opt_state=None):
    start = params, tx.init(params) if opt_state is None else opt_state
    return jax.lax.scan(lambda state, ids: (step(tx, state, ids), None), start, ids)[0]


def with_decay(make, rate, weight_decay):
    """`make(rate)` with AdamW's decay, from Optax's own parts."""
    inner = make(rate)
    decay = optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(rate))

    def update(grads, state, params):
        step, first = inner.update(grads, state[0], params)
        shrink, second = decay.update(optax.tree.zeros_like(grads), state[1], params)
        return optax.tree.add(step, shrink), (first, second)

    return optax.GradientTransformation(lambda x: (inner.init(x), decay.init(x)), update)


def error(actual, expected, start=TABLE):
    """The distance between two tables, as a share of the distance moved."""
    norm = np.linalg.norm
    return norm(actual["table"] - expected["table"]) / norm(expected["table"] - start)


def adamw(**options):
    return ja.catch_up(ja.adam(0.01, eps=1e-20, **options), 0.1)


LABELS = {"table": "rows", "bias": "dense", "scale": "dense"}
AROUND = {
    "clip": lambda tx: optax.chain(optax.clip_by_global_norm(0.1), tx),
    "partition": lambda tx: optax.partition({"rows": tx, "dense": optax.lion(0.01)}, LABELS),
    "finite": lambda tx: optax.apply_if_finite(
        optax.named_chain(("z", optax.clip(1)), ("a", tx)), 1
    ),
}
