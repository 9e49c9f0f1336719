"""Turns a TensorFlow or Keras optimizer, live or serialized, into an Optax transform."""

from .config import from_keras_config
from .convert import from_tensorflow

__all__ = ["from_keras_config", "from_tensorflow"]
