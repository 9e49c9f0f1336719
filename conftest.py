"""A strict run for the tests and the docstrings' examples, which compiles as little as it can."""

import atexit
import gc
import math
import os
import shutil
import tempfile
from collections import defaultdict
from importlib.metadata import version
from importlib.util import find_spec

import pytest

collect_ignore = ["tests/helpers"]  # They have no examples, and some need TensorFlow.

# These go in the environment, where xdist's workers and the tests' own processes find them too.
if "JAX_DISABLE_MOST_OPTIMIZATIONS" not in os.environ:
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    flags = "--xla_cpu_parallel_codegen_split_count=1"
    if version("jaxlib").startswith("0.10."):  # Its older code generator takes a third of the time.
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="jaxapply-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"])
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
os.environ["JAXAPPLY_SAFETY_NET"] = "0"  # A fault of the interpreter must fail its test.
# On a GPU, the first process would take most of the memory, and products would keep 10 bits.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")

# JAX's caches hold millions of objects, and walking them often is a quarter of a run.
gc.set_threshold(50_000, 20, 100)


def pytest_addoption(parser):
    text = "of each test's cases, run only the first and then every Nth"
    parser.addoption("--thin", type=int, default=1, metavar="N", help=text)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    kept = {x for own in cases.values() for x in own[:: config.getoption("thin")]}
    config.hook.pytest_deselected(items=[x for x in items if x not in kept])
    items[:] = [x for x in items if x in kept]


def pytest_collection():
    import jax  # Not before, so that xdist starts its workers sooner.

    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    if jax.default_backend() != "cpu":
        from jaxapply._sparse import profit

        profit.SMALLEST_ON_AN_ACCELERATOR = 0  # Or the tests' small tables would all step densely.
    if jax.default_backend() != "cpu" and find_spec("tensorflow"):
        import tensorflow as tf

        tf.config.set_visible_devices([], "GPU")  # Its GPU kernels race on repeated ids.


def pytest_sessionfinish():
    gc.collect()
    gc.freeze()  # Or pytest and Python would walk them several times more on their way out.


@pytest.fixture(autouse=True)
def _skip_meshes_that_do_not_fit(monkeypatch):
    """A CPU stands in for eight devices, but a machine may have only one accelerator."""
    import jax

    def make_mesh(shape, *args, real=jax.make_mesh, **options):
        if math.prod(shape) > jax.device_count():
            pytest.skip(f"needs {math.prod(shape)} devices")
        return real(shape, *args, **options)

    if jax.device_count() < 8:
        monkeypatch.setattr(jax, "make_mesh", make_mesh)


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    import jax

    import jaxapply

    doctest_namespace.update(ja=jaxapply, jnp=jax.numpy)
