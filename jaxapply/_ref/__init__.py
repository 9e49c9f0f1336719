"""Mutable variables and `tf.raw_ops`, for code written in TensorFlow's style."""

from .variable import Ref

__all__ = ["Ref"]
