"""Differentiates a step as it was written, since a flat graph has lost its custom rules."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from .._native import eager


def with_derivative(step: Callable[..., Any], dense: Callable[..., Any], *arrays: Any) -> Any:
    """`step(*arrays)`, whose derivative is that of `dense`. Each argument may be a tree."""
    if not all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in jax.tree.leaves(arrays)):
        return step(*arrays)  # A custom rule cannot write to a mutable array.
    if jax.config.jax_debug_nans and eager():  # type: ignore[attr-defined]
        return dense(*arrays)  # Rows of padding may be NaN, and nothing stores them.

    def derivative(primals: Any, tangents: Any) -> Any:
        (primals, structure), tangents = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        varied = [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]

        def of_varied(*values: Any) -> Any:
            given = dict(enumerate(primals)) | dict(zip(varied, values, strict=True))
            return dense(*jax.tree.unflatten(structure, given.values()))

        return jax.jvp(of_varied, [primals[i] for i in varied], [tangents[i] for i in varied])

    custom = jax.custom_jvp(step)
    custom.defjvp(derivative, symbolic_zeros=True)
    return custom(*arrays)
