"""Finds the built-in class behind an object, and what the object changes about it."""

from collections.abc import Collection, Mapping
from typing import Any

# What a subclass may override and still compute the same.
_HARMLESS = {"__init__", "__repr__", "__str__", "get_config", "from_config"}
# On the torch back end, Keras substitutes subclasses of its own that take the same step.
_TORCH = "keras.src.backend.torch."


def builtin_base(value: Any, packages: Mapping[str, Collection[str]]) -> tuple[str, type] | None:
    """Finds the nearest class of `value` that `packages` lists. Returns its package and itself."""
    for base in type(value).__mro__:
        package = base.__module__.rpartition(".")[0]
        if base.__name__ in packages.get(package, ()):
            return package, base
    return None


def overrides(value: Any, base: type, settings: Collection[str] = ()) -> list[str]:
    """The methods and `settings` of `base` that a subclass, or the instance itself, replaces."""
    changed = {name for name in vars(value) if callable(getattr(base, name, None))}
    for subclass in set(type(value).__mro__) - set(base.__mro__):
        if not subclass.__module__.startswith(_TORCH):
            changed |= {
                name
                for name, member in vars(subclass).items()
                if (callable(member) or isinstance(member, (property, classmethod)))
                and (hasattr(base, name) or name in settings)
            }
    return sorted(changed - _HARMLESS)
