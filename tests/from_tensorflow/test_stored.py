"""The formats of converted optimizers' states. Add to them; never edit them."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxapply as ja


def converted(name, **settings):
    return ja.from_keras_config({"class_name": name, "config": settings})


@pytest.mark.parametrize(
    ("settings", "clips"),
    [
        (dict(weight_decay=0.1), 0),
        (dict(weight_decay=0.1, global_clipnorm=9.0), 1),
        (dict(decay=0.0, clipvalue=9.0, clipnorm=9.0), 2),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_state_of_version_0_2_trains_on(settings, clips, dtype):
    """Each kind of clipping has an empty state, and half-precision weights had such slots."""
    tx, params = converted("SGD", learning_rate=0.5, momentum=0.5, **settings), jnp.zeros(2, dtype)
    saved = ja.MomentumState(jnp.int32(3), jnp.ones(2, dtype))
    saved = (*[optax.EmptyState()] * clips, saved) if clips else saved
    chex.assert_trees_all_equal_structs(saved, tx.init(params))
    params, state = ja.apply_gradients(tx, jnp.full(2, 2, dtype), saved, params)
    np.testing.assert_array_equal(np.float32(params), [-0.5, -0.5])
    chex.assert_trees_all_equal_structs(saved, state)


@pytest.mark.parametrize(
    ("module", "name", "fields"),
    [
        ("_optimizers.adafactor", "AdafactorState", "count r c v"),
        ("_from_tensorflow.accumulation", "AccumulationState", "pending total inner"),
        ("_from_tensorflow.average", "AverageState", "count average inner"),
    ],
)
def test_names_in_pickles(module, name, fields):
    pickled = f"cjaxapply.{module}\n{name}\n".encode()
    state_type = pickle.loads(pickled + b".")
    assert list(state_type._fields) == fields.split()
    assert pickle.dumps(state_type, 0).startswith(pickled)


def test_orbax_widens_the_half_precision_slots_of_version_0_2(tmp_path):
    tx, params = converted("AdamW", clipnorm=1.0), {"w": jnp.ones(2, jnp.bfloat16)}
    saved = optax.EmptyState(), ja.AdamState(jnp.int32(3), params, params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "run", tx.init(params))
    _, (_, state) = ja.apply_gradients(tx, optax.tree.zeros_like(params), state, params)
    assert state.count == 4
    np.testing.assert_allclose(state.v["w"], 0.999, rtol=1e-6)


def test_orbax_restores_every_layer_into_a_fresh_state(tmp_path):
    tx = converted("Adafactor", clipnorm=1.0, use_ema=True, gradient_accumulation_steps=2)
    params = {"bias": jnp.ones(2), "kernel": jnp.ones((3, 2))}
    state = tx.init(params)
    for _ in range(3):
        _, state = jax.jit(tx.update)(params, state, params)
    assert jax.tree.map(jnp.shape, state.inner.inner[1][1:]) == (
        {"bias": None, "kernel": (3,)},
        {"bias": None, "kernel": (2,)},
        {"bias": (2,), "kernel": None},
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
        checkpointer.wait_until_finished()
        chex.assert_trees_all_equal(checkpointer.restore(tmp_path / "run", tx.init(params)), state)
