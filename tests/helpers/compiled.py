"""Looks at what the compiler makes of a function."""

import os

import jax
import jax.numpy as jnp
import pytest

HEIGHT = 2**20
PLAIN = os.environ.get("JAXAPPLY_NATIVE") == "0" or jax.default_backend() != "cpu"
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
    memory = as_for_users(jax.jit(function, donate_argnums=0), *arguments).memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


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
