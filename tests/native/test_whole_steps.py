"""In a step that also computes its gradient, XLA copies no weight for the sake of a loop."""

import math
import re
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiled import as_for_users, native_only
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxapply as ja
from jaxapply._native import tail

pytestmark = native_only
each = pytest.mark.parametrize
WIDTH, DEPTH = 128, 4
WEIGHT_BYTES = 4 * WIDTH**2
ADAMW = optax.adamw(0.01, eps=1e-3)
X = np.random.default_rng(0).standard_normal((2, WIDTH), np.float32)


def start():
    weights = np.random.default_rng(1).standard_normal((DEPTH, WIDTH, WIDTH), np.float32) / 16
    layers = [(jnp.array(x), jnp.zeros((1, WIDTH))) for x in weights]
    return layers, ADAMW.init(layers)


def loss(layers, x):
    for weight, bias in layers:
        x += jnp.tanh(x @ weight + bias)
    return jnp.square(x).mean()


def in_two_calls(tx, grads, opt_state, params):
    updates, opt_state = tx.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def step(state, x, apply=in_two_calls, loss=loss, tx=ADAMW):
    value, grads = jax.value_and_grad(loss)(state[0], x)
    return apply(tx, grads, state[1], state[0]), value


def counts(jit, function, *arguments):
    """The loops of a step, its copies of a weight or a slot, and how many fit in its scratch."""
    compiled = as_for_users(jit(function, donate_argnums=0), *arguments)
    text = compiled.as_text()
    copies = len(re.findall(rf"(?m)^ *%\S+ = f32\[{WIDTH},{WIDTH}\]\S* copy\(", text))
    scratch = math.floor(compiled.memory_analysis().temp_size_in_bytes / WEIGHT_BYTES)
    return text.count('custom_call_target="jaxapply_'), copies, scratch


def lowered_loops(function, *arguments, **options):
    return ja.jit(function, **options).lower(*arguments).as_text().count("@jaxapply_")


LOSSES = {
    "in its own jit": jax.jit(loss),
    "rematerialised": lambda layers, x: jax.checkpoint(loss)(layers, x),
    "two towers": lambda layers, x: loss(layers, x) * loss(layers, x + 1),
    "with a penalty": lambda layers, x: loss(layers, x) + optax.tree.norm(layers, squared=True),
    "one example": lambda layers, x: loss(layers, x[:1]),
}


@each(
    "jit, apply, loops", [(jax.jit, ja.apply_gradients, 2 * DEPTH), (ja.jit, in_two_calls, DEPTH)]
)
def test_no_weight_is_copied_and_one_gradient_is_held_at_a_time(jit, apply, loops):
    assert counts(jit, partial(step, apply=apply), start(), X) == (loops, 0, 1)


@pytest.mark.slow
@each("name", LOSSES)
def test_other_readers_of_a_weight_are_found(name):
    ours = partial(step, apply=ja.apply_gradients, loss=LOSSES[name])
    loops, copies, scratch = counts(jax.jit, ours, start(), X)
    assert (loops, copies) == (2 * DEPTH, 0)
    assert scratch < DEPTH


@pytest.mark.slow
def test_an_op_copies_no_weight():
    def pure(state, x):
        return ja.apply_momentum(*state, 0.1, jax.grad(loss)(state[0], x), 0.9)

    layers = start()[0]
    weights, slots = (jax.tree.map(ja.Ref, layers) for _ in range(2))

    def on_refs(x):
        grads = jax.grad(loss)([(weight[...], bias[...]) for weight, bias in weights], x)
        for (var, _), (accum, _), (grad, _) in zip(weights, slots, grads, strict=True):
            ja.raw_ops.ApplyMomentum(var=var, accum=accum, lr=0.1, grad=grad, momentum=0.9)

    assert counts(jax.jit, pure, (layers, layers), X) == (2 * DEPTH, 0, 1)
    assert counts(lambda step, **_: ja.function(step), on_refs, X) == (DEPTH, 0, 1)


@pytest.mark.slow
def test_a_scan_of_steps_copies_no_weight():
    train = partial(jax.lax.scan, partial(step, apply=ja.apply_gradients))
    assert counts(jax.jit, train, start(), np.stack([X] * 3))[:2] == (2 * DEPTH, 0)


@pytest.mark.slow
def test_an_update_in_its_own_jit_costs_no_more_than_optax():
    apply = jax.jit(ja.apply_gradients, static_argnums=0)
    _, copies, scratch = counts(jax.jit, partial(step, apply=apply), start(), X)
    _, their_copies, their_scratch = counts(jax.jit, step, start(), X)
    assert copies <= their_copies and scratch <= their_scratch


@pytest.mark.slow
def test_the_dense_leaves_of_a_step_on_rows_are_not_copied():
    params = jnp.ones((2**14, WIDTH)), start()[0]
    tx = optax.sgd(0.1, momentum=0.9)
    on_rows = partial(
        step, loss=lambda params, ids: loss(params[1], params[0][ids]), tx=ja.lazy(tx)
    )
    state = params, ja.lazy(tx).init(params)
    assert counts(partial(ja.jit, strict=True), on_rows, state, np.arange(2))[1] == 0


def with_the_results_reversed(state, x):
    (params, opt_state), value = step(state, x)
    return value, opt_state, params


def with_the_norm_of_the_update(state, x):
    updates, opt_state = ADAMW.update(jax.grad(loss)(state[0], x), state[1], state[0])
    return (optax.apply_updates(state[0], updates), opt_state), optax.tree.norm(updates)


def with_the_new_loss(state, x):
    state, _ = step(state, x)
    return state, loss(state[0], x)


def with_an_old_weight_and_a_new_one_twice(state, x):
    new, _ = step(state, x)
    return new, state[0][0][0], new[0][1][0]


def two_steps(state, x):
    return step(step(state, x)[0], x)


def no_training(state, x):
    (a, _), (b, _), *_ = state[0]
    difference = a * 0.1 - b
    return a + difference, jnp.where(difference >= difference.max(), b, a), x


@pytest.mark.thorough
@each(
    "function, loops",
    [
        (step, DEPTH),
        (no_training, 1),
        (with_an_old_weight_and_a_new_one_twice, DEPTH),
        *(
            pytest.param(x, DEPTH, marks=pytest.mark.slow)
            for x in (
                with_the_results_reversed,
                with_the_norm_of_the_update,
                with_the_new_loss,
                two_steps,
            )
        ),
    ],
)
def test_jit_has_loops_and_the_results_of_jax_jit(function, loops):
    ours = ja.jit(function, donate_argnums=0)
    assert ours.lower(start(), X).as_text().count("@jaxapply_") == loops
    expected = jax.jit(function)(start(), X)
    chex.assert_trees_all_close(ours(start(), X), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_results_in_another_order_are_written_over_their_own_arguments():
    assert counts(ja.jit, with_the_results_reversed, start(), X) == (DEPTH, 0, 1)


def averaged(state, x):
    """The smallest function that gets a loop."""
    mean = 0.5 * state[0] + x
    return mean, state[1] + mean


def pair(size=tail.SMALLEST):
    return jnp.ones(size), jnp.ones(size)


def test_effects_keep_their_order_around_the_loops():
    seen = []

    def noisy(state, x):
        state = averaged(state, x)
        jax.debug.callback(seen.append, state[1][0], ordered=True)
        jax.debug.callback(seen.append, x, ordered=True)
        return state

    assert lowered_loops(noisy, pair(), 2.0, donate_argnums=0) == 1
    ja.jit(noisy, donate_argnums=0)(pair(), 2.0)
    jax.effects_barrier()
    assert seen == [3.5, 2]


def test_a_reference_is_frozen_after_the_writes_that_follow_the_loops():
    def logged(state, x):
        log, state = jax.new_ref(jnp.zeros(2)), averaged(state, x)
        log[1] = state[1][0]
        return state, jax.freeze(log)

    assert lowered_loops(logged, pair(), 2.0, donate_argnums=0) == 1
    assert ja.jit(logged, donate_argnums=0)(pair(), 2.0)[1].tolist() == [0, 3.5]


def test_a_step_that_would_gain_nothing_stays_as_written(monkeypatch):
    def program(function, state, donated=(0, 1)):
        return tail.with_fused_tail(jax.make_jaxpr(function)(state, 2.0), donated)

    assert program(averaged, pair()).in_place == {0: 0, 1: 1}
    assert program(averaged, pair(), donated=()) is None
    assert program(averaged, pair(tail.SMALLEST - 1)) is None
    assert program(lambda state, x: [y - x for y in state], pair()) is None
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    assert (
        program(averaged, jax.device_put(pair(), NamedSharding(mesh, PartitionSpec("x")))) is None
    )
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert lowered_loops(averaged, pair(), 2.0, donate_argnums=0) == 0


def test_arrays_that_jit_itself_splits_get_no_loop():
    split = NamedSharding(jax.make_mesh((2,), ("x",), (AxisType.Auto,)), PartitionSpec("x"))
    options = {"donate_argnums": 0, "in_shardings": (split, None)}
    assert lowered_loops(averaged, pair(), 2.0, **options) == 0
    np.testing.assert_array_equal(ja.jit(averaged, **options)(pair(), 2.0)[1], 3.5)


def test_a_fault_in_finding_the_tail_leaves_the_step_as_written(monkeypatch):
    monkeypatch.delenv("JAXAPPLY_SAFETY_NET")
    monkeypatch.setattr(tail, "_Step", None)
    np.testing.assert_array_equal(ja.jit(averaged, donate_argnums=0)(pair(), 2.0)[1], 3.5)


@each("mask", [lambda g: g * jnp.isfinite(g), lambda g: (abs(g) < 9).astype(g.dtype) * g])
def test_a_mask_clears_an_infinite_gradient_as_in_xla(mask):
    def masked(state, grads):
        return in_two_calls(ADAMW, mask(grads), state[1], state[0])

    grads = jnp.ones((WIDTH, WIDTH)).at[0, 0].set(jnp.inf)
    assert lowered_loops(masked, (grads, ADAMW.init(grads)), grads, donate_argnums=0) == 1
    weight, _ = ja.jit(masked, donate_argnums=0)((jnp.ones_like(grads), ADAMW.init(grads)), grads)
    np.testing.assert_allclose(weight[0, :2], [1 - 1e-6, 1 - 0.01 / 1.001 - 1e-6], 1e-6)


def test_an_ordered_callback_may_read_a_weight():
    def logged(state, grads):
        jax.debug.callback(lambda x: None, state[0][0, 0], ordered=True)
        return in_two_calls(ADAMW, grads, state[1], state[0])

    weight = jnp.ones((WIDTH, WIDTH))
    assert lowered_loops(logged, (weight, ADAMW.init(weight)), weight, donate_argnums=0) == 1
