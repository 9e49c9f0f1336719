"""What users have saved must open in every later release. Add to these formats; never edit them."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimizers
import orbax.checkpoint as ocp
import pytest

import jaxapply as ja

STATES = {
    "gradient_descent": "GradientDescentState count",
    "proximal_gradient_descent": "GradientDescentState count",
    "momentum": "MomentumState count accum",
    "keras_momentum": "MomentumState count accum",
    "adagrad": "AdagradState count accum",
    "proximal_adagrad": "AdagradState count accum",
    "adagrad_da": "AdagradDAState count gradient_accumulator gradient_squared_accumulator",
    "adadelta": "AdadeltaState count accum accum_update",
    "rmsprop": "RMSPropState count ms mom mg",
    "ftrl": "FtrlState count accum linear",
    "adam": "AdamState count m v vhat",
    "adamax": "AdamState count m v vhat",
    "add_sign": "SignState count m",
    "power_sign": "SignState count m",
}


@pytest.mark.parametrize("optimizer", optimizers.ALL, ids=str)
def test_state_format(optimizer):
    name, *fields = STATES[optimizer.name].split()
    unused = {"mg": "centered" not in optimizer.ours, "vhat": "amsgrad" not in optimizer.ours}
    slots = {x: None if unused.get(x) else {"w": jnp.ones(2)} for x in fields[1:]}
    saved = getattr(ja, name)(count=jnp.int32(0), **slots)
    assert list(saved._fields) == fields
    chex.assert_trees_all_equal_shapes_and_dtypes(optimizer().init({"w": jnp.ones(2)}), saved)
    assert f"cjaxapply\n{name}\n".encode() in pickle.dumps(saved, 0)


def test_format_of_rowwise_adagrad():
    state = ja.rowwise_adagrad(0.1).init({"w": jnp.ones((3, 2), jnp.bfloat16)})
    saved = ja.AdagradState(count=jnp.int32(0), accum={"w": jnp.zeros(3)})
    chex.assert_trees_all_equal(state, saved, strict=True)


def test_format_of_catch_up():
    """A stamp holds the steps, the log of the weight kept, their errors, tail, epsilon and bend.

    A clock adds the tail, epsilon and bend from before its first step.
    """
    tx, params = ja.catch_up(ja.momentum(0.25, 0.5), weight_decay=1.0), {"w": jnp.ones((1, 2))}
    clocks = jnp.float32([[1, np.log(0.75), 0, 0, 0.5, 0, 0, 0, 0.5, 0, 0, 0]])
    saved = ja.CatchUpState(
        inner=ja.MomentumState(jnp.int32(1), params),
        stamps={"w": clocks[:, :8]},
        clocks=clocks,
        decays={"pushes": {"accum": jnp.float32(0.5)}, "divides": {}, "fades": {}},
    )
    _, state = tx.update(params, tx.init(params), params)
    assert saved._fields == ("inner", "stamps", "clocks", "decays")
    chex.assert_trees_all_equal_shapes_and_dtypes(state, saved)
    chex.assert_trees_all_close(state, saved, atol=1e-6)
    assert b"cjaxapply\nCatchUpState\n" in pickle.dumps(saved, 0)


@pytest.mark.parametrize(
    "tx, roles",
    [
        (ja.adam(), {"pushes": ["m"], "divides": ["v"], "fades": []}),
        (ja.adam(amsgrad=True), {"pushes": ["m"], "divides": ["vhat"], "fades": ["v"]}),
        (ja.rmsprop(0.1, centered=True), {"pushes": ["mom"], "divides": [], "fades": ["mg", "ms"]}),
        (ja.add_sign(), {"pushes": [], "divides": [], "fades": ["m"]}),
        (ja.adagrad(0.1), {"pushes": [], "divides": [], "fades": []}),
    ],
)
def test_format_of_decays(tx, roles):
    decays = ja.catch_up(tx).init(jnp.ones(2)).decays
    assert {role: sorted(slots) for role, slots in decays.items()} == roles


@pytest.mark.parametrize(
    "name, fields",
    [("LegacyRMSpropState", "count ms mg"), ("LegacyNadamState", "count m v m_cache")],
)
def test_format_of_converted_states(name, fields):
    state_type = pickle.loads(f"cjaxapply._from_tensorflow.transforms\n{name}\n.".encode())
    assert list(state_type._fields) == fields.split()


def test_pickled_ref_format():
    """`jaxapply.Ref(value, dtype)`, with NumPy's own pickles as the two arguments."""
    arguments = pickle.dumps((np.int8([1, 2]), np.dtype("int8")), 0).removesuffix(b".")
    ref = pickle.loads(b"cjaxapply\nRef\n" + arguments + b"R.")
    np.testing.assert_array_equal(ref.assign_add([1, 1]).numpy(), np.int8([2, 3]), strict=True)
    assert pickle.dumps(ref, 0).startswith(b"cjaxapply\nRef\n")


def test_orbax_restores_a_run_on_rows_into_a_fresh_state(tmp_path):
    tx, params = optax.chain(ja.adam(), ja.rmsprop(0.1), ja.ftrl(0.1)), {"table": jnp.ones((9, 2))}
    rows = ja.select_rows(params, {"table": [1, 4]})
    _, state = ja.update_rows(tx, rows.params, tx.init(params), params, rows)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", tx.init(params))
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    chex.assert_trees_all_equal(restored, state)
