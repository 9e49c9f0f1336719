"""`upgrade` opens the checkpoints that jaxapply 0.2 wrote."""

import pickle
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from saved_runs import FOLDER, OPTIMIZERS, REST, densely, on_rows

import jaxapply as ja

each = pytest.mark.parametrize
RUNS = pickle.loads((FOLDER / "0.2.pickle").read_bytes())


@pytest.fixture(scope="module")
def without_types(tmp_path_factory):
    shutil.unpack_archive(FOLDER / "0.2-orbax.zip", folder := tmp_path_factory.mktemp("orbax"))
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder)


def without_ledgers(tree):
    def is_state(x):
        return isinstance(x, ja.CatchUpState)

    return jax.tree.map(lambda x: x.inner if is_state(x) else x, tree, is_leaf=is_state)


@each("name", OPTIMIZERS)
def test_gives_what_the_release_settled_to(name, without_types):
    tx, run = OPTIMIZERS[name](), RUNS[name]
    params, _ = both = ja.upgrade(tx, *run["saved"])
    chex.assert_trees_all_equal(ja.upgrade(tx, *without_types[name]), both)
    chex.assert_trees_all_equal_shapes_and_dtypes(both, (run["saved"][0], tx.init(params)))
    actual, expected = (optax.tree.cast(without_ledgers(x), "f4") for x in (both, run["settled"]))
    chex.assert_trees_all_close(actual, expected, rtol=2e-6, atol=1e-8)
    assert "without" in name or np.abs(params["table"] - run["saved"][0]["table"]).max() > 0.01


@each("name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "adamw")) for x in OPTIMIZERS])
def test_goes_on_to_the_end_of_the_releases_dense_run(name):
    tx, run = OPTIMIZERS[name](), RUNS[name]
    params, _ = ja.settle(*on_rows(tx, ja.upgrade(tx, *run["saved"]), REST))
    actual, expected = (optax.tree.cast(x, "f4") for x in (params, run["end"]))
    chex.assert_trees_all_close(actual, expected, atol=0.05 if "bfloat16" in name else 2e-5)


def test_half_precision_slots_become_float32_unless_the_optimizer_keeps_them():
    params, saved = RUNS["bfloat16 without catch_up"]["saved"]
    for dtype in None, jnp.bfloat16:
        accum = ja.upgrade(ja.adagrad(0.1, state_dtype=dtype), params, saved)[1].accum["table"]
        np.testing.assert_array_equal(
            accum, saved.accum["table"].astype(dtype or "f4"), strict=True
        )


@each("name", ["adamw", "converted"])
def test_an_old_state_is_refused_by_name(name, without_types):
    tx = OPTIMIZERS[name]()
    for params, state in RUNS[name]["saved"], without_types[name]:
        calls = [
            lambda x, y: ja.settle(x, y),
            lambda x, y: ja.select_rows(x, {"table": [1]}, y),
            lambda x, y: tx.update(x, y, x),
            ja.sparse(lambda x, y: densely(tx, (x, y), REST)),
        ]
        for call in calls:
            with pytest.raises(TypeError, match=r"ja\.upgrade\(tx, params, opt_state\)"):
                call(params, state)


@each(
    "tx, height, found",
    [
        (ja.catch_up(ja.adam(amsgrad=True)), 12, r"nothing for `\.inner\.vhat\['bias'\]`"),
        (ja.adam(), 12, r"nothing for `\.count`"),
        (ja.catch_up(ja.gradient_descent(0.1)), 12, "an array too many, at `inner.m.bias`"),
        (ja.catch_up(ja.adam()), 5, r"the state of another shape than `params\['table'\]`"),
    ],
)
def test_the_state_of_another_run_is_refused(tx, height, found):
    params, saved = RUNS["adamw"]["saved"]
    with pytest.raises(ValueError, match=f"upgrade: `saved` must be the state of .*got {found}"):
        ja.upgrade(tx, params | {"table": params["table"][:height]}, saved)
