"""Looks at what the compiler makes of a function."""

import os
import re
from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from jaxapply._jit import backlog
from jaxapply._jit.compiled import FlatStep

HEIGHT = 2**20
PLAIN = os.environ.get("JAXAPPLY_NATIVE") == "0" or jax.default_backend() != "cpu"
cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about XLA on a CPU")
native_only = pytest.mark.skipif(PLAIN, reason="is about the native loops")
LITTLE = HEIGHT / 20
"""Bytes of scratch that could not hold even one bit for each row."""


def as_for_users(jitted, *arguments):
    """Compiled by the default code generator, since `conftest.py`'s choice may copy otherwise."""
    option = "xla_cpu_use_fusion_emitters"
    options = {option: True} if option in os.environ.get("XLA_FLAGS", "") else None
    return jitted.lower(*arguments).compile(options)


def scratch(function, *arguments):
    """The bytes that a call allocates, for scratch or results, with its first argument donated."""
    return allocated(jax.jit(function, donate_argnums=0), *arguments)


def allocated(jitted, *arguments):
    """The bytes that a call under `jax.jit` or `ja.jit` allocates, for scratch or results."""
    memory = as_for_users(jitted, *arguments).memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def program_of_a_read(array):
    """Reads an array that is behind. Returns the jitted pass, and stand-ins for its arguments."""
    passes, make_pass = [], backlog._in_place

    def recording(*key):
        def run(*arguments):
            passes.append((make_pass(*key), jax.tree.map(stand_in, arguments)))
            return make_pass(*key)(*arguments)

        return run

    def stand_in(x):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)

    with mock.patch.object(backlog, "_in_place", recording):
        jnp.asarray(array)
    (only,) = passes
    return only


def table(dtype="float32"):
    result = jax.ShapeDtypeStruct((HEIGHT, 3), dtype)
    if (
        dtype == "bfloat16"
        and PLAIN
        and scratch(lambda x: x.at[jnp.array([4, 1])].set(0), result) > LITTLE
    ):
        pytest.skip("This JAX widens a whole bfloat16 array to write any part of it.")
    return result


def loops(function, *arguments):
    """How many native loops a call runs, with its first argument donated."""
    text = as_for_users(jax.jit(function, donate_argnums=0), *arguments).as_text()
    return text.count('custom_call_target="jaxapply_')


def lowered(function, *arguments, platforms=("cuda", "tpu")):
    """The program's text, without the loop that only defines a GPU's parallel `cumsum`."""
    text = jax.export.export(jax.jit(function), platforms=platforms)(*arguments).mlir_module()
    return re.sub(r"(?ms)^  func.func private @chlo.scan.*?^  }", "", text)


def as_on_a_gpu(function, *arguments):
    """What an accelerator's program returns, run on the device at hand.

    That for CUDA must have no native loop, and no write that XLA would run one index at a time.
    """
    assert_parallel(lowered(function, *arguments, platforms=["cuda"]))
    return for_an_accelerator(function, *arguments)(*arguments)


def assert_parallel(text):
    assert "@jaxapply_" not in text
    for options, body in re.findall(r'"stablehlo.scatter"(.*)\n.*\n(.*)', text):
        assert "unique_indices = true" in options or "stablehlo.return" not in body
    assert not re.search(r'"stablehlo.scatter".*\n.*complex<f64>', text)


@contextmanager
def jit_as_on_a_gpu():
    """In this block, `ja.jit` runs a new step as `as_on_a_gpu` does. Yields the CUDA programs."""
    texts = []

    def jitted(step, function, *options):
        programs = []

        def run(*operands):
            if not programs:
                texts.append(lowered(function, *operands, platforms=["cuda"]))
                assert_parallel(texts[-1])
                programs.append(for_an_accelerator(function, *operands))
            return programs[0](*operands)

        return run

    with mock.patch.object(FlatStep, "jitted", jitted):
        yield texts


def for_an_accelerator(function, *specs):
    """A CPU gets the program for a TPU, since it cannot compile the `cumsum` in that for CUDA."""
    platforms = ["tpu"] if jax.default_backend() == "cpu" else None
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(jax.jit(function), platforms=platforms, disabled_checks=anywhere)
    return jax.jit(export(*specs).call)
