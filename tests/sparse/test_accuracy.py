"""Rows that catch up end about as near to a float64 dense run as dense float32 does."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from behind import on_rows
from compiled import allocated, program_of_a_read
from steps import HEIGHT, TABLE, in_calls, scanned, start, stepper, strictly, taller

import jaxapply as ja

STEPS = 2200  # Two ledgers and a bit.
BATCHES = np.int32(np.random.RandomState(0).zipf(1.3, (STEPS, 8)) * 977 % HEIGHT)
COSINE = optax.warmup_cosine_decay_schedule(0, 3e-3, 100, STEPS)
STEPPED = optax.piecewise_constant_schedule(3e-3, {500: 0.1, 900: 5.0})
RISING = optax.linear_schedule(0.8, 0.95, STEPS)
ADAMW = optax.adamw(COSINE, weight_decay=0.1)
inject = partial(optax.inject_hyperparams, hyperparam_dtype=float)


def decayed(tx, decay=0.1):
    return optax.chain(optax.add_decayed_weights(decay), tx)


OPTIMIZERS = {
    "adamw": ADAMW,
    "momentum with tiny decay": decayed(optax.sgd(0.03, 0.9), 1e-4),
    "adam": optax.adam(1e-3),
    "adamw with tiny decay": optax.adamw(1e-3, weight_decay=3e-3),
    "b1=0.99": optax.adamw(COSINE, b1=0.99, weight_decay=0.1),
    "b1=0": optax.adam(STEPPED, b1=0),
    "b2=0.95": optax.adamw(COSINE, b2=0.95),
    "nadamw": optax.nadamw(STEPPED, weight_decay=0.1),
    "radam": optax.radam(3e-3),
    "amsgrad": optax.amsgrad(COSINE),
    "rmsprop": optax.rmsprop(1e-3, momentum=0.9),
    "centered rmsprop": optax.rmsprop(1e-3, centered=True),
    "lion": optax.lion(3e-4, weight_decay=0.1),
    "nesterov": decayed(optax.sgd(STEPPED, 0.9, nesterov=True)),
    "scheduled": inject(optax.adamw)(COSINE, b1=RISING, weight_decay=RISING),
    "scheduled b2 and eps": inject(optax.adam)(
        1e-3, b2=lambda t: 0.9 + RISING(t) / 10, eps=lambda t: 1e-8 * RISING(t)
    ),
    "plateau": optax.chain(
        optax.clip_by_global_norm(0.1), ADAMW, optax.contrib.reduce_on_plateau(0.5, 300)
    ),
    "apply_if_finite": optax.apply_if_finite(ADAMW, 3),
    "range test": optax.adam(optax.exponential_decay(1e-7, STEPS, 1e6)),
    "ja.adam": ja.adam(COSINE, nesterov=True),
    "ja.adam, amsgrad": ja.adam(STEPPED, amsgrad=True),
    "ja.momentum": ja.momentum(STEPPED, nesterov=True),
    "ja.keras_momentum": ja.keras_momentum(STEPPED),
    "ja.rmsprop": ja.rmsprop(COSINE, momentum=0.5, eps=1e-4, centered=True),
    "ja.add_sign": ja.add_sign(0.01, sign_decay=ja.linear_sign_decay(1500)),
    "ja.power_sign": ja.power_sign(STEPPED),
    "ja.rowwise_adagrad": optax.chain(ja.rowwise_adagrad(0.05), optax.add_decayed_weights(-1e-4)),
    "eps near the root": optax.adam(STEPPED, eps=3e-3),
    "eps near the root, b2=0.9": optax.adam(1e-3, b2=0.9, eps=3e-3),
    "eps near the root, inside it": optax.adam(1e-3, b2=0.99, eps_root=1e-5),
    "eps near the root, ja.adam": ja.adam(COSINE, b2=0.95, eps=3e-3),
}


def loss(table, ids):
    """The targets are noisy, or Adam would circle each one and magnify any rounding."""
    targets = ids % 7 / 4 + ids[::-1] % 5 / 2 - 1.75
    return jnp.square(table[ids] - targets[:, None].astype(table.dtype)).mean()


def densely(step, state, batches):
    return jax.jit(scanned(step))(state, batches)[0]


def in_a_scan(step, state, batches):
    return jax.jit(strictly(scanned(step)))(state, batches)[0]


def weights(train, tx, dtype=np.float32, batches=BATCHES):
    table, _ = train(stepper(tx, loss), start(tx, jnp.asarray(TABLE, dtype)), batches)
    return np.asarray(table, np.float64)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (i > 1)) for i, x in enumerate(OPTIMIZERS)]
)
def test_distance_from_float64(name):
    tx = OPTIMIZERS[name]
    with jax.enable_x64():
        exact = weights(densely, tx, np.float64)

    def distance(train):
        return np.linalg.norm(weights(train, tx) - exact) / np.linalg.norm(exact - TABLE)

    dense, scan, calls = map(distance, (densely, in_a_scan, in_calls))
    print(f"{name}: dense {dense:.1e}, scan {scan:.1e}, ja.jit {calls:.1e}")
    assert max(scan, calls) <= max(2 * dense, 1e-3 if "eps near" in name else 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("b1, b2", [(0.9, 0.999), (0.9, 0.95), (0.9, 0.9), (0.99, 0.95)])
def test_no_row_is_far_off_whatever_its_root_is_beside_eps(b1, b2):
    """Sixty rows get one gradient each, of 1e-11 to 1e-3, and then coast."""
    tx, sizes = optax.adam(1e-3, b1, b2), np.geomspace(1e-11, 1e-3, 60)
    step = stepper(tx, lambda table, i: table[np.arange(60) + 60 * (i != 100), 0] @ sizes)

    def train(state, steps):
        return jax.lax.fori_loop(0, steps, lambda i, x: step(x, i)[0], state)[0]

    with jax.enable_x64():
        state, ours, dense = (
            start(tx, np.zeros(TABLE.shape)),
            *map(jax.jit, (strictly(train), train)),
        )
        for steps in 120, 200, 400, 1000:
            np.testing.assert_allclose(ours(state, steps)[:60], dense(state, steps)[:60], 1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("train", [in_a_scan, in_calls])
def test_float64_keeps_its_digits(train):
    with jax.enable_x64():
        tx, batches = optax.adamw(0.01, eps=1e-20, weight_decay=0.1), BATCHES[:300]
        actual, expected = (weights(x, tx, np.float64, batches) for x in (train, densely))
        np.testing.assert_allclose(actual, expected, 0, 1e-12)


@pytest.mark.slow
def test_rows_idle_for_a_million_steps_or_never_seen():
    """Row 0 is used in the first step alone. Dense float32 would itself drift by rounding."""
    rate, weight_decay, steps = 1e-3, 1e-3, 1_000_000
    tx = optax.adamw(rate, b1=0.5, weight_decay=weight_decay)
    step = stepper(tx, lambda table, row: table[row].sum())

    @jax.jit
    @strictly
    def train(state):
        return jax.lax.fori_loop(0, steps, lambda i, x: step(x, jnp.minimum(i, 1))[0], state)

    table, _ = train(start(tx, jnp.ones(TABLE.shape)))
    t, kept = np.arange(1, 200), 1 - rate * weight_decay
    m, v = 0.5**t, 0.001 * 0.999 ** (t - 1)
    moves = rate * m / (1 - 0.5**t) / np.sqrt(v / (1 - 0.999**t))
    expected = kept**steps - np.array([(moves * kept ** (steps - t)).sum(), 0])
    assert np.abs(table[::2, 0][:2] - expected).max() < 1e-5 * (1 - kept**steps)


@pytest.mark.thorough
def test_the_extra_state_is_a_stamp_for_each_row_and_a_ledger_of_fixed_size():
    def extra(height):
        table = jax.ShapeDtypeStruct((height, 64), np.float32)
        arguments = (table, jax.eval_shape(ADAMW.init, table)), BATCHES[0]
        return size(step.lower(*arguments).in_avals) - size(arguments)

    def size(tree):
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    step = on_rows(stepper(ADAMW, loss))
    assert extra(2**20) - 4 * 2**20 == extra(2**24) - 4 * 2**24 < 2**17


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["plateau", "amsgrad"])
def test_neither_a_step_nor_a_read_needs_scratch(name):
    """With 2**26 rows, each allocates less than one bit a row."""
    tx = OPTIMIZERS[name]
    step, state = on_rows(stepper(tx, loss)), start(tx, TABLE)
    assert allocated(step, taller(state, 2**26), BATCHES[0]) < 2**23
    (table, _), _ = step(state, BATCHES[0])
    settle, arguments = program_of_a_read(table)
    assert allocated(settle, *taller(arguments, 2**26)) < 2**23
