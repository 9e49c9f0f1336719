"""Runs the scripts in docs/examples and checks what they learn."""

import re
import runpy
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def figures(label, output):
    return [float(figure) for figure in re.findall(rf"{label} ([-+.\de]+)", output)]


@pytest.fixture
def run(monkeypatch):
    """Runs a script in this process, which keeps its variables within reach."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return lambda name: SimpleNamespace(
        **runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    )


@contextmanager
def optimized():
    """For dense steps on a whole table, which take longer to run than to compile."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def check_embedding_model(example, start, end, table, loss):
    """Adagrad rests where the gradient is zero, so steps on rows must equal dense steps."""

    @partial(jax.jit, donate_argnums=(0, 1))
    def dense_step(params, opt_state, *batch):
        updates, opt_state = example.tx.update(jax.grad(loss)(params, *batch), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    dense, opt_state = jax.tree.map(jnp.copy, start), example.tx.init(start)
    with optimized():
        for batch in example.batches(example.train_ids, example.train_labels):
            dense, opt_state = dense_step(dense, opt_state, *batch)

    assert example.accuracy > 0.93
    chex.assert_trees_all_close(end, dense, atol=1e-4)
    before, after = np.asarray(table(start)), np.asarray(table(end))
    changed = np.flatnonzero((before != after).any(axis=1))
    np.testing.assert_array_equal(changed, np.unique(example.train_ids))


def test_quickstart(run, capsys):
    run("quickstart")
    output = capsys.readouterr().out

    assert re.findall(r"^\w+$", output, re.MULTILINE) == ["gradient_descent", "add_sign", "ftrl"]
    losses = np.reshape(figures("training loss", output), (3, -1))
    assert (losses[:, -1] < losses[:, 0]).all()
    descent, add_sign, ftrl = figures("held-out accuracy", output)
    assert min(descent, add_sign, ftrl) >= 95
    # A pixel that is blank in every image leaves zeros under any optimizer.
    descent, add_sign, ftrl = figures("exactly zero", output)
    assert max(descent, add_sign) < 10
    assert ftrl > 40


@pytest.mark.slow
def test_sharded(tmp_path):
    """In a new process, since it chooses the number of devices."""
    command = [sys.executable, "-W", "error", EXAMPLES / "sharded.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300)

    assert figures("device", output) == [0, 1, 2, 3]
    assert len(set(re.findall("holds rows (.*)", output))) == 4
    (accuracy,) = figures("held-out accuracy", output)
    (difference,) = figures("one device's weights", output)
    assert accuracy > 93
    assert difference < 1e-5


@pytest.mark.slow
def test_hashed_ftrl(run):
    example = run("hashed_ftrl")

    assert example.accuracy > 0.95
    table = np.asarray(example.params["table"])
    assert np.mean(table[np.unique(example.train_ids)] == 0) > 0.9
    unused = np.setdiff1d(np.arange(len(table)), example.train_ids)
    assert len(unused) > 0.9 * len(table)
    assert not table[unused].any()
    assert not np.asarray(example.opt_state.linear["table"])[unused].any()
    assert (np.asarray(example.opt_state.accum["table"])[unused] == jnp.float32(0.1)).all()


@pytest.mark.slow
def test_flax_linen(run):
    example = run("flax_linen")

    def table(params):
        return params["embed"]["embedding"]

    check_embedding_model(example, example.init(), example.params, table, example.loss)


@pytest.mark.slow
def test_flax_nnx(run):
    # NNX imports JAX's private names, so a new JAX can break it until Flax's next release.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    example = run("flax_nnx")

    def table(params):
        return params["embed"]["embedding"][...]

    start, end = nnx.state(example.Classifier(nnx.Rngs(0))), nnx.state(example.model)
    check_embedding_model(example, start, end, table, example.loss)


@pytest.mark.slow
def test_flax_nnx_optimizer(run):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    example = run("flax_nnx_optimizer")
    model = example.Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(0.01, eps=1e-12, weight_decay=0.1), wrt=nnx.Param)

    @nnx.jit
    def dense_step(model, optimizer, *batch):
        optimizer.update(model, nnx.grad(example.loss)(model, *batch))

    with optimized():
        for batch in example.batches(example.train_ids, example.train_labels):
            dense_step(model, optimizer, *batch)

    assert example.accuracy > 0.93
    assert example.optimizer.step[...] == optimizer.step[...]
    chex.assert_trees_all_close(nnx.state(example.model), nnx.state(model), atol=1e-3)


@pytest.mark.slow
def test_equinox_embedding(run):
    example = run("equinox_embedding")
    eqx = example.eqx
    start, static = eqx.partition(example.Classifier(jax.random.key(0)), eqx.is_array)

    def loss(params, *batch):
        return example.loss(eqx.combine(params, static), *batch)

    end = eqx.filter(example.model, eqx.is_array)
    check_embedding_model(example, start, end, lambda model: model.embed.weight, loss)
