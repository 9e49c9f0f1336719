"""A strict run for the tests and the docstrings' examples."""

import gc
import os

import jax
import pytest

import jaxapply

collect_ignore = ["tests/helpers"]  # They have no examples, and some need TensorFlow.

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
if "JAX_DISABLE_MOST_OPTIMIZATIONS" not in os.environ:  # Most of a run is spent compiling.
    jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
# JAX's caches hold millions of objects, and walking them often is a quarter of a run.
gc.freeze()
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace["ja"] = jaxapply
