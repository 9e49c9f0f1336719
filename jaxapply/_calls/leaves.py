"""Which leaves of a call's arguments are traced, and what a message calls each of them."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from . import nnx
from .options import parameters_of


def is_array(leaf: Any) -> bool:
    """Whether it is a JAX array, or a NumPy array of numbers."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biufcV"  # bfloat16 has the kind "V".
    return isinstance(leaf, jax.Array)


def traced_by_jit(tree: Any) -> list[bool]:
    """For each leaf, whether `jit` traces it. The others are static.

    Arrays and numbers are traced, as in `jax.jit`. Inside an Equinox module, a Python number is a
    setting, and is static as in `equinox.filter_jit`.
    """
    equinox = sys.modules.get("equinox")

    def is_module(x: Any) -> bool:
        return equinox is not None and isinstance(x, equinox.Module)

    flags = []
    for part in jax.tree.leaves(tree, is_module):
        if is_module(part):
            flags += [_has_a_dtype(x) for x in jax.tree.leaves(part)]
        else:
            flags.append(_has_a_dtype(part) or isinstance(part, int | float | complex))
    return flags


def _has_a_dtype(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type)


def argument_of(path: Any) -> int | str:
    """The number or the keyword of the argument to which a path into `(args, kwargs)` leads."""
    by_keyword, which = path[0].idx, path[1]
    return which.key if by_keyword else which.idx


def name_of(function: Callable[..., Any], path: Any) -> str:
    """A path into `(args, kwargs)`, spelt from the name that `function` gives that argument."""
    argument = argument_of(path)
    if isinstance(argument, int):
        names = [x.name for x in parameters_of(function) if x.kind <= x.POSITIONAL_OR_KEYWORD]
        argument = names[argument] if argument < len(names) else f"args[{argument}]"
    return argument + keystr(nnx.without_packing(path[2:]))
