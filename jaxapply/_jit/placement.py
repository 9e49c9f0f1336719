"""Where the large arrays of a call lie, which a traced function cannot see."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding, Sharding


class Placement(NamedTuple):
    """What a plan needs to know of that. It affects speed alone.

    Attributes:
        platform: That of their devices.
        row_axes: Pairs of an array's position and the automatic axes that split its rows.
    """

    platform: str
    row_axes: tuple[tuple[int, Any], ...]

    @staticmethod
    def of(shardings: Mapping[int, Any]) -> "Placement":
        """The placement of arrays with these shardings, by position. One on the host has None."""
        platform = next(filter(None, map(platform_of, shardings.values())), jax.default_backend())
        row_axes = ((i, _automatic_row_axes(x)) for i, x in shardings.items())
        return Placement(platform, tuple((i, axes) for i, axes in row_axes if axes))


def platform_of(sharding: Any) -> str | None:
    """The platform of a sharding's devices, if it is one and has any."""
    is_abstract = isinstance(getattr(sharding, "mesh", None), AbstractMesh)
    if is_abstract or not isinstance(sharding, Sharding):
        return None
    device: Any = next(iter(sharding.device_set))
    return device.platform


def _automatic_row_axes(sharding: Any) -> Any:
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.auto_axes:
        return None
    axes = sharding.spec[0] if len(sharding.spec) else None
    return axes if isinstance(axes, str | tuple) else None
