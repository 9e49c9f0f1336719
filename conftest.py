"""A strict run for the tests and the docstrings' examples."""

import os

import jax
import pytest

import jaxapply

collect_ignore = ["tests/helpers"]  # They have no examples, and some need TensorFlow.

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
if "JAX_DISABLE_MOST_OPTIMIZATIONS" not in os.environ:  # Most of a run is spent compiling.
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace["ja"] = jaxapply
