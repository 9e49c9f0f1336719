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
    """Format 3, worked out with a pencil. `test_upgrade.py` opens format 2.

    Row 0 took the first of two steps. A ledger's key names the features of each array, where 0 is
    the table and 2 is the second leaf of `inner`. Its vectors give, by stamp, the coefficient of
    each feature, and then what rounding has dropped from each.
    """
    tx, table = ja.catch_up(ja.momentum(0.25, 0.5), weight_decay=1.0), jnp.ones(3)
    state = tx.init(table)
    for row in 0, 1:
        table, state = row_step(tx, table, state, row)
    kept, pushed, slot = [0.5625, 0.75], [-0.15625, -0.125], [0.25, 0.5]
    starts = [(kept, 1), (pushed, 0), (slot, 1), *[([0, 0], 0)] * 3]
    saved = ja.CatchUpState(
        inner=ja.MomentumState(jnp.int32(2), jnp.float32([1, 1, 0])),
        stamps=jnp.int32([1, 2, 0]),
        ages=(jnp.int32(2),),
        ledgers=({"0=x_0+x_2,2=x_2": tuple(jnp.float32(x + [y] * 1022) for x, y in starts)},),
    )
    assert saved._fields == ("inner", "stamps", "ages", "ledgers")
    chex.assert_trees_all_equal(state, saved, strict=True)
    assert ja.settle(jnp.float32([0.5, 0.3125, 1]), saved)[0].tolist() == [0.25, 0.3125, 0.5625]
    assert b"cjaxapply\nCatchUpState\n" in pickle.dumps(saved, 0)


@jax.jit(static_argnums=0)
def row_step(tx, params, state, ids):
    rows = ja.select_rows(params, ids, state)
    return ja.update_rows(tx, optax.tree.ones_like(rows.params), state, params, rows)


@pytest.mark.parametrize(
    "tx, key, vectors",
    [
        (optax.adamw(0.1), "0=quotient_2_3+x_0,2=x_2,3=x_3", 21),
        (optax.amsgrad(0.1), "0=quotient_2_3_4+x_0,2=x_2,3=x_3,4=peak_4_3+x_4", 25),
        (optax.lion(0.1), "0=sign_2+x_0,2=x_2", 6),
        (optax.adagrad(0.1), "0=x_0", 2),
    ],
)
def test_format_of_ledgers(tx, key, vectors):
    (ledger,) = jax.eval_shape(ja.catch_up(tx).init, jnp.ones(2)).ledgers
    assert ledger == {key: (jax.ShapeDtypeStruct((1024,), jnp.float32),) * vectors}


def test_format_of_a_quotient():
    """Six terms of a polynomial in `2 * z - 1` come first, and the divisor's numbers last."""
    tx, table = ja.catch_up(optax.adam(0.1)), jnp.ones(1)
    state = tx.init(
        table, inner=(optax.ScaleByAdamState(0, 3 * table, 8 * table), optax.EmptyState())
    )
    ((key, blank),) = state.ledgers[0].items()
    entry = [1, 2, 4, 8, 16, 32, 1, 1, 1, *[0] * 9, 1, 1, 1]
    ledger = tuple(x.at[0].set(value) for x, value in zip(blank, entry, strict=True))
    state = state._replace(ages=(jnp.int32(1),), ledgers=({key: ledger},))
    # The divisor is sqrt(8 + 1) + 1, and z is (sqrt(1) + 1) / 4.
    assert ja.settle(table, state)[0] == 1 + 3 / 4 * (1 + 0.5 * 2)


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


def test_a_state_whose_rows_are_behind_survives_orbax_and_pickle(tmp_path):
    tx = optax.partition({0: ja.catch_up(optax.adamw(0.1)), 1: ja.ftrl(0.1)}, [0, 1])
    params = [jnp.ones((9, 2))] * 2
    params, state = row_step(tx, params, tx.init(params), [np.array([1, 4])] * 2)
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
