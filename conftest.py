"""A strict run for the tests and the docstrings' examples."""

import jax
import pytest

import jaxapply

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace["ja"] = jaxapply
