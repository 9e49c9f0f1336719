"""Runs the scripts in docs/examples and checks what they learn."""

import re
import runpy
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxapply as ja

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


@pytest.fixture
def check_against_stock(run, monkeypatch):
    """Runs a script on rows, and again with `stock_jit` in place of `ja.jit`."""

    def check(name, stock_jit, state, weights):
        example = run(name)
        assert example.accuracy > 0.93
        program = example.step.lower(*state(example), example.ids, example.labels).compile()
        table_bytes = max(x.nbytes for x in jax.tree.leaves(weights(example)))
        assert program.memory_analysis().temp_size_in_bytes < table_bytes

        monkeypatch.setattr(ja, "jit", stock_jit)
        with optimized():
            stock = run(name)
        actual, expected = (jax.tree.leaves(weights(x)) for x in (example, stock))
        chex.assert_trees_all_close(actual, expected, atol=1e-4)

    return check


@pytest.mark.slow
def test_quickstart(run, capsys):
    with optimized():
        example = run("quickstart")
    output = capsys.readouterr().out

    assert example.ROWS >= 1_000_000 and output.count("ms a step") == 2
    (distance,) = figures("differ by", output)
    assert 0 < distance < 1e-4
    losses = figures("loss", output)
    under_jax_jit, under_ja_jit, whole_run = losses[:2], losses[2:4], losses[4:]
    np.testing.assert_allclose(under_ja_jit, under_jax_jit, atol=2e-4)
    assert whole_run[-1] < whole_run[0] < np.log(example.BATCH) - 1
    neighbours = {x: y.split(", ") for x, y in re.findall(r"^  (\w+): (.*)", output, re.MULTILINE)}
    assert {"day", "year"} & {*neighbours["month"]}
    assert {"connect", "connection", "connected"} & {*neighbours["socket"]}
    assert "directory" in neighbours["directry"]


@pytest.mark.slow
def test_hash_grid(run, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["hash_grid.py", str(tmp_path / "fit.png")])
    with optimized():
        run("hash_grid")
    output = capsys.readouterr().out

    assert output.count("ms a step") == 2
    under_jax_jit, under_ja_jit, whole_run = figures("PSNR", output)
    assert abs(under_jax_jit - under_ja_jit) < 0.05
    photograph, fit = np.hsplit(np.float32(Image.open(tmp_path / "fit.png")), 2)
    assert whole_run > 25
    assert np.abs(photograph - fit).mean() < 10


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
def test_flax_linen(check_against_stock):
    check_against_stock("flax_linen", jax.jit, lambda x: [x.state], lambda x: x.state.params)


@pytest.mark.slow
def test_flax_nnx(check_against_stock):
    # NNX imports JAX's private names, so a new JAX can break it until Flax's next release.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    check_against_stock(
        "flax_nnx", nnx.jit, lambda x: [x.model, x.optimizer], lambda x: nnx.state(x.model)
    )


@pytest.mark.slow
def test_equinox_embedding(check_against_stock):
    check_against_stock(
        "equinox_embedding",
        lambda donate_argnums: eqx.filter_jit(donate="all"),
        lambda x: [x.model, x.opt_state],
        lambda x: eqx.filter(x.model, eqx.is_array),
    )
