"""`upgrade` opens the checkpoints that jaxapply 0.2 and 0.3 wrote, with the scripts in `saved`."""

import lzma
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import saved_runs as runs
from flax import serialization
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from saved_runs import FOLDER, FORMAT_2, FORMAT_3, REST, TODAY, Model, densely

import jaxapply as ja

each = pytest.mark.parametrize


def unpickled(name):
    return pickle.loads(lzma.decompress((FOLDER / f"{name}.pickle.xz").read_bytes()))


RUNS_2 = pickle.loads((FOLDER / "0.2.pickle").read_bytes())
RUNS_3 = unpickled("0.3")
ADAMW = FORMAT_3["optax.adamw"](TODAY)


@pytest.fixture(scope="module")
def untyped_2():
    return runs.read_orbax("0.2-orbax")


@pytest.fixture(scope="module")
def untyped_3():
    return runs.read_orbax("0.3-orbax")


def assert_close(actual, expected, **tolerances):
    actual, expected = (optax.tree.cast(x, "float32") for x in (actual, expected))
    chex.assert_trees_all_close(actual, expected, **tolerances)


def assert_dense(actual, expected):
    """Holds each array to its own size, since the slots of squares are tiny."""
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())


def distance(one, other):
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return max(np.abs(np.float32(x) - np.float32(y)).max() for x, y in pairs)


def without_wrappers(tree):
    def is_wrapper(node):
        return type(node).__name__ == "CatchUpState"

    return jax.tree.map(lambda x: x.inner if is_wrapper(x) else x, tree, is_leaf=is_wrapper)


@pytest.mark.thorough
@each("name", FORMAT_2)
def test_format_2_gives_what_its_release_settled_to(name, untyped_2):
    tx, run = FORMAT_2[name](TODAY), RUNS_2[name]
    params, _ = both = ja.upgrade(tx, *run["saved"])
    chex.assert_trees_all_equal(ja.upgrade(tx, *untyped_2[name]), both)
    chex.assert_trees_all_equal_shapes_and_dtypes(both, (run["saved"][0], tx.init(params)))
    assert_close(both, without_wrappers(run["settled"]), rtol=2e-6, atol=1e-8)
    assert "without" in name or distance(params, run["saved"][0]) > 0.01


@each("name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "adamw")) for x in FORMAT_2])
def test_format_2_goes_on_to_the_end_of_the_dense_run(name):
    tx, run = FORMAT_2[name](TODAY), RUNS_2[name]
    params, _ = densely(runs.loss_of_format_2, tx, ja.upgrade(tx, *run["saved"]), REST)
    assert_close(params, run["end"], atol=0.05 if "bfloat16" in name else 2e-5)


@each("name", FORMAT_3)
def test_format_3_gives_the_dense_run(name, untyped_3):
    tx, run = FORMAT_3[name](TODAY), RUNS_3[name]
    params, _ = both = ja.upgrade(tx, *run["saved"])
    chex.assert_trees_all_equal_shapes_and_dtypes(both, (run["saved"][0], tx.init(params)))
    untyped_params, untyped_state = untyped_3[name]
    chex.assert_trees_all_equal(ja.upgrade(tx, Model(**untyped_params), untyped_state), both)
    if "float16" in name:  # A dense run rounds every row at every step.
        assert_close(both, run["settled"], rtol=2e-6)
        assert distance(params, run["dense"][0]) < 0.06
    else:
        assert_dense(both, run["dense"])
    assert name == "flattened" or distance(params, run["saved"][0]) > 0.01


@each(
    "name",
    [
        pytest.param(x, marks=[pytest.mark.slow] * (x != "converted excluding"))
        for x in FORMAT_3
        if "float16" not in x
    ],
)
def test_format_3_goes_on_to_the_end_of_the_dense_run(name):
    tx, run = FORMAT_3[name](TODAY), RUNS_3[name]
    params, _ = densely(runs.loss_of_format_3, tx, ja.upgrade(tx, *run["saved"]), REST)
    assert_close(params, run["end"], atol=2e-5)


def test_a_linen_train_state(untyped_3):
    saved, dense = RUNS_3["linen"]["saved"], RUNS_3["linen"]["dense"]
    from_msgpack = serialization.msgpack_restore(serialization.to_bytes(saved))
    for state in vars(saved), untyped_3["linen"], from_msgpack:
        assert_dense(ja.upgrade(runs.FLAX_ADAMW, state["params"], state["opt_state"]), dense)
    assert distance(saved.params, dense[0]) > 0.01


@each("source", ["pickle", "orbax"])
def test_an_nnx_optimizer(source, untyped_3):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    run = unpickled("0.3-nnx")
    saved_model, saved_optimizer = run["saved"] if source == "pickle" else untyped_3["nnx"]
    model = runs.nnx_model()
    optimizer = nnx.Optimizer(model, runs.FLAX_ADAMW, wrt=nnx.Param)
    # In place of restoring the model with its own state as the target.
    params = jax.tree.structure(nnx.state(model)).unflatten(jax.tree.leaves(saved_model))

    params, opt_state = ja.upgrade(optimizer.tx, params, saved_optimizer["opt_state"])
    nnx.update(model, params)
    nnx.update(optimizer.opt_state, nnx.state(opt_state))

    step = nnx.jit(runs.nnx_step)
    for ids in REST:
        step(model, optimizer, ids)
    assert_close(nnx.to_pure_dict(nnx.state(model)), run["end"], atol=2e-5)


@each("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_tables_stay_split_by_rows(axis_type):
    mesh, run = jax.make_mesh((4,), ("rows",), (axis_type,)), RUNS_3["optax.adamw"]

    def placed(x):
        spec = PartitionSpec("rows") if np.ndim(x) and len(x) >= 4096 else PartitionSpec()
        return jax.device_put(x, NamedSharding(mesh, spec))

    params, saved = jax.tree.map(placed, run["saved"])
    both = ja.upgrade(ADAMW, params, saved)
    assert_dense(both, run["dense"])
    assert both[0].users.sharding.is_equivalent_to(params.users.sharding, 2)


def test_the_stacked_states_of_several_models_open_under_vmap():
    run = RUNS_3["optax.adamw"]
    saved, dense = jax.tree.map(lambda x: np.stack([x, x]), (run["saved"], run["dense"]))
    assert_dense(jax.vmap(lambda *both: ja.upgrade(ADAMW, *both))(*saved), dense)


def test_half_precision_slots_become_float32_unless_the_optimizer_keeps_them():
    params, saved = RUNS_2["bfloat16 without catch_up"]["saved"]
    for dtype in None, jnp.bfloat16:
        accum = ja.upgrade(ja.adagrad(0.1, state_dtype=dtype), params, saved)[1].accum["table"]
        np.testing.assert_array_equal(
            accum, saved.accum["table"].astype(dtype or "f4"), strict=True
        )


@each("run", [RUNS_2["adamw"], RUNS_3["adam with decay"]], ids=["format 2", "format 3"])
def test_an_old_state_cannot_be_stepped_as_it_is(run):
    params, state = run["saved"]
    with pytest.raises(TypeError, match=r"must be the AdamState .*got CatchUpState"):
        ja.apply_gradients(ja.adam(), params, state, params)


MISMATCH = r"upgrade: `saved` must be the state of `tx` for `params` .*got "


@each("run", [RUNS_2["adamw"], RUNS_3["adam with decay"]], ids=["format 2", "format 3"])
@each(
    "tx, found",
    [
        (ja.adam(amsgrad=True), r"nothing for `opt_state\.vhat\.\w+`"),
        (ja.gradient_descent(0.1), r"an array too many, at `opt_state\.m\.\w+`"),
        (optax.adam(0.1), r"an array too many, at `opt_state\.count`"),
    ],
)
def test_the_state_of_another_optimizer_is_refused(run, tx, found):
    with pytest.raises(ValueError, match=MISMATCH + found):
        ja.upgrade(tx, *run["saved"])


@each("rows, columns", [(slice(5), slice(None)), (slice(None), slice(1))])
def test_the_state_of_another_shape_is_refused(rows, columns):
    params, saved = RUNS_2["adamw"]["saved"]
    with pytest.raises(ValueError, match=MISMATCH + r".* another shape than `params\.table`"):
        ja.upgrade(ja.adam(), params | {"table": params["table"][rows, columns]}, saved)
    params, saved = RUNS_3["optax.adamw"]["saved"]
    with pytest.raises(ValueError, match=MISMATCH + r".* another shape than `params\.items`"):
        ja.upgrade(ADAMW, params._replace(items=params.items[rows, columns]), saved)
    with pytest.raises(ValueError, match=MISMATCH + r"shape \(8,\) for `opt_state\.0\.mu\.bias`"):
        ja.upgrade(ADAMW, params._replace(bias=params.bias[:3]), saved)


def test_parameters_that_lack_a_table_or_have_lost_their_order_are_refused():
    params, saved = RUNS_3["no slots"]["saved"]
    with pytest.raises(ValueError, match=MISMATCH + "the state of a table `items` that `params`"):
        ja.upgrade(FORMAT_3["no slots"](TODAY), params._replace(items=None), saved)
    params, saved = RUNS_3["adam with decay"]["saved"]
    with pytest.raises(ValueError, match=MISMATCH + r"a ledger for other slots .*`params\.items`"):
        ja.upgrade(ja.adam(), params._asdict(), saved)


@each(
    "damage, found",
    [
        (lambda key, vectors: {key: vectors[:-1]}, "20 vectors in place of 21"),
        (lambda key, vectors: {"0=cube_0": vectors}, "the unknown layout `0=cube_0`"),
        (lambda key, vectors: {}, "0 layouts for ledger 0"),
    ],
)
def test_a_damaged_ledger_is_refused(damage, found):
    params, saved = RUNS_3["optax.adamw"]["saved"]
    first, second = saved.ledgers
    (entry,) = first.items()
    with pytest.raises(ValueError, match=f"`saved` must hold the whole of each ledger.*{found}"):
        ja.upgrade(ADAMW, params, saved._replace(ledgers=(damage(*entry), second)))


def test_an_unknown_name_is_still_an_attribute_error():
    with pytest.raises(AttributeError, match="module 'jaxapply' has no attribute 'CatchUp'"):
        ja.CatchUp  # noqa: B018
