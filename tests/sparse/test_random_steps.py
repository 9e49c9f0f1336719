"""`sparse` and `ja.jit` as compilers: seeded random steps must give their dense results."""

import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from steps import BATCHES, HEIGHT, TABLE, close

import jaxapply as ja

COLUMN = np.float32(np.arange(HEIGHT) % 5 + 1)[:, None]
# From a table, or anything of its shape, and a traced scalar. The second list has no rules.
ROW_WISE = [
    lambda x, c: x * c,
    lambda x, c: -x / 3,
    lambda x, c: x + c,
    lambda x, c: jnp.tanh(x),
    lambda x, c: x / jnp.sqrt(1 + jnp.square(x).sum(1, keepdims=True)),
    lambda x, c: x - x.mean(1, keepdims=True),
    lambda x, c: x[:, ::-1],
    lambda x, c: jnp.concatenate([x[:, 2:], 2 * x[:, :2]], 1),
    lambda x, c: x @ TABLE[:4] / 2,
    lambda x, c: x.reshape(-1, 2, 2).transpose(0, 2, 1).reshape(x.shape),
    lambda x, c: (x.ravel() * 2).reshape(x.shape),
    lambda x, c: x * COLUMN / 4,
    lambda x, c: x * (jnp.arange(HEIGHT) % 2)[:, None],
    lambda x, c: x * jnp.arange(4.0)[None],
    lambda x, c: jnp.where(c > 0, x, 0),
    lambda x, c: jnp.clip(x, -0.5, 0.5),
    lambda x, c: jax.lax.cond(c > 0, lambda x: x / 2, jnp.sin, x),
    lambda x, c: jax.lax.switch(jnp.int32(c * 9) % 3, [jnp.negative, jnp.tanh, jnp.zeros_like], x),
    lambda x, c: jax.jit(jax.nn.leaky_relu)(x),
    lambda x, c: jax.checkpoint(jnp.sin)(x),
    lambda x, c: x / jnp.maximum(1, jnp.sqrt(jnp.square(x).sum() + 1) / 99),
    lambda x, c: x / (1 + jnp.abs(x).max()),
    lambda x, c: x.at[5].set(c),
    lambda x, c: x.at[np.array([977, 977])].add(c),
]
UNKNOWN = [
    lambda x, c: jnp.roll(x, 1, 0),
    lambda x, c: x[::-1],
    lambda x, c: x.T.T + x.mean(0)[None],
    lambda x, c: jnp.cumsum(x, 1),
    lambda x, c: x.reshape(4, -1).T,
    lambda x, c: x + (x.T @ x).mean() / HEIGHT,
    lambda x, c: jax.lax.fori_loop(0, 2, lambda _, x: x * 0.9, x),
]
LOOKUPS = [
    lambda x, ids: x[ids],
    lambda x, ids: x[ids - 1000],
    lambda x, ids: x.at[ids * 2].get(mode="fill", fill_value=0.5),
    lambda x, ids: jnp.take(x, ids * 2, axis=0, mode="clip"),
    lambda x, ids: x[ids[0]] * x[977],
    lambda x, ids: x[ids, ids % 4],
    lambda x, ids: jax.vmap(lambda i: x[i])(ids),
    lambda x, ids: jax.lax.map(lambda i: x[i], ids),
    lambda x, ids: jax.lax.dynamic_slice(x, (ids[0], 1), (3, 2)),
]
OPTIMIZERS = [
    optax.sgd(0.1),
    optax.adagrad(0.1),
    ja.rowwise_adagrad(0.1),
    ja.lazy(optax.adamw(0.01, eps=1e-3)),
    optax.sgd(0.05, 0.5),
    optax.adamw(0.01, eps=1e-3, weight_decay=1.0),
    optax.apply_if_finite(optax.rmsprop(0.01, eps=1e-3, momentum=0.5), 1),
    optax.adadelta(1.0),
    optax.lars(0.1),
]


def random_step(seed):
    """A step with random work on the table before the lookups, on the gradient and afterwards."""
    draw = random.Random(seed)

    def chain(counts):
        chosen = [draw.choice(draw.choices([ROW_WISE, UNKNOWN], [20, 1])[0]) for _ in range(3)]
        count = draw.choice(counts)

        def apply(x, c):
            for function in chosen[:count]:
                x = function(x, c)
            return x

        return apply

    before, between, after, logged = map(chain, ([0, 0, 1, 2], [0, 1, 2], [0] * 5 + [1], [0, 1]))
    lookups, last, tx = draw.sample(LOOKUPS, 2), draw.choice(LOOKUPS), draw.choice(OPTIMIZERS)
    form = draw.choice(["calls"] * (tx in OPTIMIZERS[:4]) + ["scan", "jit"])

    def step(state, ids):
        (table, opt_state), c = state, jnp.sin(ids.sum() % 10)

        def loss(table):
            table = before(table, c)
            return sum(jnp.sin(lookup(table, ids) + 1).sum() for lookup in lookups)

        value, grads = jax.value_and_grad(loss)(table)
        updates, opt_state = tx.update(between(grads, c), opt_state, table)
        table = after(table + updates, c)
        return (table, opt_state), (value, last(logged(table, c), ids + 1))

    return step, tx, form


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=[pytest.mark.slow] * (x >= 6)) for x in range(40)]
)
def test_a_random_step(seed):
    step, tx, form = random_step(seed)

    def train(wrap, jit):
        state = jax.tree.map(jnp.array, (TABLE, tx.init(TABLE)))
        if form == "scan":
            return jax.jit(wrap(lambda x: jax.lax.scan(step, x, BATCHES[:5])))(state)
        if form == "calls":
            return jax.lax.scan(wrap(step), state, BATCHES[:5])
        jitted, logs = jit(step, donate_argnums=0), []
        for ids in BATCHES[:5]:
            state, log = jitted(state, ids)
            logs.append(log)
        return state, logs

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(sparse|jit): .* densely")
        close(train(ja.sparse, ja.jit), train(lambda step: step, jax.jit), 1e-3)


def test_most_random_steps_run_on_rows():
    def on_rows(seed):
        step, tx, form = random_step(seed)
        whole = (lambda x, ids: jax.lax.scan(step, x, ids[None])) if form == "scan" else step
        state = TABLE, jax.eval_shape(tx.init, TABLE)
        with warnings.catch_warnings(record=True, action="always") as caught:
            if form == "jit":
                ja.jit(step, donate_argnums=0).lower(state, BATCHES[0])
            else:
                jax.eval_shape(ja.sparse(whole), state, BATCHES[0])
        return not caught

    assert sum(map(on_rows, range(12))) >= 5
