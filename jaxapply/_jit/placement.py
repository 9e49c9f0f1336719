"""Where the large arrays of a call lie, which a traced function cannot see."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding


class Placement(NamedTuple):
    """Where a call's large arrays lie, as far as a plan needs to know. It changes no number.

    Attributes:
        platform: That of their devices.
        splits: For each array that is split over automatic axes, its position and its spec.
    """

    platform: str
    splits: tuple[tuple[int, PartitionSpec], ...]

    @staticmethod
    def of(shardings: Mapping[int, Any]) -> "Placement":
        """The placement of arrays with these shardings, by position. One on the host has None."""
        platform = next(filter(None, map(platform_of, shardings.values())), jax.default_backend())
        splits = ((i, x.spec) for i, x in shardings.items() if _is_split_automatically(x))
        return Placement(platform, tuple(splits))


def platform_of(sharding: Any) -> str | None:
    """The platform of a sharding's devices, if it is one and has any."""
    is_abstract = isinstance(getattr(sharding, "mesh", None), AbstractMesh)
    if is_abstract or not isinstance(sharding, Sharding):
        return None
    device: Any = next(iter(sharding.device_set))
    return device.platform


def _is_split_automatically(sharding: Any) -> bool:
    if not isinstance(sharding, NamedSharding) or PartitionSpec.UNCONSTRAINED in sharding.spec:
        return False
    return bool(sharding.mesh.auto_axes) and any(sharding.spec)
