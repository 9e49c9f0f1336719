"""The message for something that cannot be converted."""

from typing import Any

from .._core import checks

BY_HAND = "Build the nearest Optax optimizer by hand, and start it with a fresh state"


def refusal(op: str, name: str, requirement: str, received: Any, remedy: str) -> str:
    """The usual message, and a sentence that says what to do next."""
    return f"{checks.must(op, name, requirement, received)}. {remedy}."
