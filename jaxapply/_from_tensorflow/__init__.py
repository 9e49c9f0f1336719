"""Turns a live TensorFlow or Keras optimizer into an Optax transform and its state."""

from .convert import from_tensorflow

__all__ = ["from_tensorflow"]
