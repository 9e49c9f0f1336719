"""Steps stay on rows under the flags that turn on what JAX's next versions will do."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import optax
import pytest
from steps import BATCHES, TABLE, assert_on_rows, close, in_calls, scanned, start, stepper

import jaxapply as ja

FLAGS = [x for x in jax.config.values if re.fullmatch(r"jax_(remat|custom_jvp|custom_vjp)3", x)]
ADAMW = optax.adamw(0.01, eps=1e-3, weight_decay=0.1)


@contextmanager
def turned_on(flags):
    before = {x: jax.config.values[x] for x in flags}
    try:
        for flag in flags:
            jax.config.update(flag, True)
        yield
    finally:
        for flag, value in before.items():
            jax.config.update(flag, value)


def new_step():
    """A step with a lookup in all that the flags change. Its decorators read them anew."""

    @jax.custom_jvp
    def steep(table, ids):
        return table[ids]

    steep.defjvp(lambda given, tangents: (steep(*given), 3 * tangents[0][given[1]]))

    @jax.custom_vjp
    def reversed_gradient(table):
        return table

    reversed_gradient.defvjp(lambda table: (table, None), lambda _, g: (-g,))

    def loss(table, ids):
        rows = jax.checkpoint(lambda x: jnp.tanh(x[ids]))(table)
        rows += steep(table, ids + 1) * reversed_gradient(table)[ids + 2] + jax.nn.relu(table)[ids]
        rows, _ = jax.lax.scan(lambda x, i: (jnp.tanh(x + table[i]), None), rows.sum(0), ids)
        return jnp.sin(rows).sum()

    return stepper(ADAMW, loss)


@pytest.mark.thorough
@pytest.mark.parametrize("flag", FLAGS)
def test_under_one_flag(flag):
    with turned_on([flag]):
        train = ja.sparse(scanned(new_step()))
        (table,) = ja.explain(train, start(ADAMW, TABLE), BATCHES).tables
    assert table.on_rows and table.catches_up


@pytest.mark.thorough
def test_under_all_flags():
    with turned_on(FLAGS):
        step, state, batches = new_step(), start(ADAMW, TABLE), BATCHES[:3]
        expected, _ = assert_on_rows(scanned(step), state, batches, tolerance=1e-4, stamps=True)
        close(in_calls(step, state, batches), expected, 1e-4)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:sparse. .* densely, because")
def test_under_the_flag_that_makes_a_scan_of_mutable_arrays():
    """Calls stay on rows. Such a scan hides what it carries, and only its results are checked."""
    step = stepper(ADAMW, lambda table, ids: jnp.sin(table[ids]).sum())
    state, batches = start(ADAMW, TABLE), BATCHES[:3]
    expected, _ = jax.jit(scanned(step))(state, batches)
    with turned_on(["jax_scan3"]):
        close(in_calls(step, state, batches), expected, 1e-4)
        close(jax.jit(ja.sparse(scanned(step)))(state, batches)[0], expected, 1e-4)


@pytest.mark.slow
def test_with_all_flags_on_before_jax_is_imported():
    """JAX's own custom derivatives, such as that of `relu`, are then of the new kind too."""
    test = f"{__file__}::test_under_all_flags"
    environment = os.environ | {x.upper(): "1" for x in FLAGS}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "", test]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
