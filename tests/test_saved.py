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


def ledger(key, entries, blanks):
    """A ledger of format 3, whose vectors begin with `entries` and go on with `blanks`."""
    pairs = zip(entries, blanks, strict=True)
    return {key: tuple(np.float32(x + [blank] * (1024 - len(x))) for x, blank in pairs)}


def unpickled_catch_up_state(*fields):
    return pickle.loads(b"cjaxapply\nCatchUpState\n.")(*fields)


def test_format_of_catch_up():
    """Format 3, worked out with a pencil. `test_upgrade.py` opens files of formats 2 and 3.

    Row 0 took the first of two steps. A ledger's key names the features of each array, where 0 is
    the table and 2 is the second leaf of `inner`. Its vectors give, by stamp, the coefficient of
    each feature, and then what rounding has dropped from each.
    """
    kept, pushed, slot = [0.5625, 0.75], [-0.15625, -0.125], [0.25, 0.5]
    saved = unpickled_catch_up_state(
        ja.MomentumState(jnp.int32(2), jnp.float32([1, 1, 0])),
        jnp.int32([1, 2, 0]),
        (jnp.int32(2),),
        (ledger("0=x_0+x_2,2=x_2", [kept, pushed, slot, [], [], []], [1, 0, 1, 0, 0, 0]),),
    )
    assert saved._fields == ("inner", "stamps", "ages", "ledgers")
    assert b"cjaxapply\nCatchUpState\n" in pickle.dumps(saved, 0)
    tx = ja.with_weight_decay(ja.momentum(0.25, 0.5), 1.0)
    table, state = ja.upgrade(tx, jnp.float32([0.5, 0.3125, 1]), saved)
    assert table.tolist() == [0.25, 0.3125, 0.5625]
    expected = ja.MomentumState(jnp.int32(2), jnp.float32([0.5, 1, 0]))
    chex.assert_trees_all_equal(state, expected, strict=True)


def test_format_of_a_quotient():
    """Six terms of a polynomial in `2 * z - 1` come first, and the divisor's numbers last."""
    table = jnp.ones(1)
    entry = [1, 2, 4, 8, 16, 32, 1, 1, 1, *[0] * 9, 1, 1, 1]
    blanks = [*[0] * 6, 1, 1, 1, *[0] * 12]
    saved = unpickled_catch_up_state(
        (optax.ScaleByAdamState(1, 3 * table, 8 * table), optax.EmptyState()),
        jnp.int32([0]),
        (jnp.int32(1),),
        (ledger("0=quotient_2_3+x_0,2=x_2,3=x_3", [[x] for x in entry], blanks),),
    )
    # The divisor is sqrt(8 + 1) + 1, and z is (sqrt(1) + 1) / 4.
    assert ja.upgrade(optax.adam(0.1), table, saved)[0] == 1 + 3 / 4 * (1 + 0.5 * 2)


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


def test_a_current_state_survives_orbax_pickle_and_upgrade(tmp_path):
    tx = optax.partition({0: optax.adamw(0.1), 1: ja.ftrl(0.1)}, [0, 1])
    params = [jnp.ones((9, 2))] * 2
    params, state = ja.apply_gradients(tx, params, tx.init(params), params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", state)
        checkpointer.wait_until_finished()
        typed, untyped = (
            checkpointer.restore(tmp_path / "run", x) for x in (tx.init(params), None)
        )
    for restored in typed, pickle.loads(pickle.dumps(state)), ja.upgrade(tx, params, untyped)[1]:
        assert jax.tree.structure(restored) == jax.tree.structure(state)
        chex.assert_trees_all_equal(restored, state, strict=True)
    same = jax.tree.map(lambda x, y: x is y, ja.upgrade(tx, params, state), (params, state))
    assert jax.tree.all(same)
