"""Reads each generation of live optimizer through one interface, without importing it."""

from typing import Any

from ..refusal import BY_HAND, refusal
from .base import OP, Reader, is_variable
from .classes import builtin_base, overrides
from .keras import Keras2Reader, Keras3Reader
from .legacy import LegacyReader
from .v1 import V1Reader

__all__ = ["OP", "Reader", "is_variable", "reader_for"]

_READERS: dict[str, type[Reader]] = {
    "tensorflow.python.training": V1Reader,
    "tf_keras.src.optimizers.legacy": LegacyReader,
    "tf_keras.src.optimizers": Keras2Reader,
    "keras.src.optimizers": Keras3Reader,
}
_SCALERS = {
    "tf_keras.src.mixed_precision": ("LossScaleOptimizer", "LossScaleOptimizerV3"),
    "keras.src.optimizers": ("LossScaleOptimizer",),
}


def reader_for(optimizer: Any, session: Any) -> Reader:
    """Recognises an optimizer, or says why its step cannot be reproduced."""
    if found := builtin_base(optimizer, _SCALERS):
        _refuse_overrides(optimizer, found[1])
        optimizer = optimizer.inner_optimizer

    found = builtin_base(optimizer, {key: x.family.classes for key, x in _READERS.items()})
    if not found:
        own = type(optimizer)
        wanted = "be an optimizer of `tf.compat.v1.train`, or one of Keras's " + ", ".join(
            Keras3Reader.family.classes
        )
        if isinstance(optimizer, (str, dict)):
            remedy = "Pass `model.optimizer`, or start afresh with `from_keras_config`"
        else:
            remedy = f"{BY_HAND}. If this only holds an optimizer, pass the one inside"
        received = f"{own.__module__}.{own.__name__}"
        raise TypeError(refusal(OP, "optimizer", wanted, received, remedy))

    package, base = found
    reader = _READERS[package](optimizer, base.__name__, session)
    _refuse_overrides(optimizer, base, *reader.recipe.arguments.values())
    reader.check()
    return reader


def _refuse_overrides(optimizer: Any, base: type, *settings: str) -> None:
    if changed := overrides(optimizer, base, settings):
        wanted = f"take the step of {base.__name__}"
        names = ", ".join(f"`{x}`" for x in changed)
        received = f"{type(optimizer).__name__}, which overrides {names}"
        remedy = f"Restore the run into a plain {base.__name__}, and port your changes to Optax"
        raise TypeError(refusal(OP, "optimizer", wanted, received, remedy))
