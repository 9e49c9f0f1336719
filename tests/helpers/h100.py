"""Compiles for NVIDIA's H100, which takes JAX's CUDA plugin but no GPU. Nothing here runs."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions

import hlo
import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, make_single_device_sharding

_HAS_PLUGIN = any(any(distributions(name=f"jax-cuda{n}-plugin")) for n in (12, 13))
needs_plugin = pytest.mark.skipif(not _HAS_PLUGIN, reason="needs the extra `compile-gpu`")

# What XLA asks of a device that it compiles for. The figures are those of the SXM model.
_TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  driver_version: "12.9.0"
  runtime_version: "12.9.0"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""


@cache
def devices(count=1):
    """H100s in one machine, which can be compiled for but hold no array."""
    layout = f"1x1x{count}"
    topology = topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology=layout)
    return topology.devices


def mesh(kind, count=8, axis="x"):
    """A mesh of H100s with one axis, whose `kind` is "Auto" or "Explicit"."""
    return Mesh(np.array(devices(count)), (axis,), axis_types=(AxisType[kind],))


def array(shape, dtype="float32", sharding=None):
    """A stand-in for an array, on one H100 unless it has a `sharding`."""
    sharding = sharding or make_single_device_sharding(devices()[0])
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def placed(tree, sharding=None):
    """A stand-in for each array or `jax.ShapeDtypeStruct` of a tree, as `array` makes them."""
    return jax.tree.map(lambda x: array(x.shape, x.dtype, sharding), tree)


@dataclass(kw_only=True)
class Program(hlo.Block):
    """The outermost block of a compiled program.

    Attributes:
        scratch: The bytes that a call allocates on each device for intermediate results.
        new_bytes: Those that it allocates for results, which donated arguments could not hold.
        text: All of the optimized HLO.
    """

    scratch: int
    new_bytes: int
    text: str

    def __repr__(self):
        return str(self)


def compiled(jitted, *arguments, **options):
    """What a function under `jax.jit` or `ja.jit` becomes for stand-ins, with XLA's `options`."""
    with _as_for_users():
        executable = jitted.lower(*arguments).compile(options or None)
    text, memory = executable.as_text(), executable.memory_analysis()
    return Program(
        **vars(hlo.read(text)),
        scratch=memory.temp_size_in_bytes,
        new_bytes=memory.output_size_in_bytes - memory.alias_size_in_bytes,
        text=text,
    )


@contextmanager
def _as_for_users():
    """Undoes the settings of `conftest.py` that would change a GPU's program."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, False)
    try:
        with jax.default_matmul_precision(None):
            yield
    finally:
        jax.config.update(name, before)
