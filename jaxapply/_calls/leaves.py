"""Which leaves of a call's arguments are traced, and what a message calls each of them."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import SequenceKey, keystr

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


def name_of(function: Callable[..., Any], path: Any, args: tuple[Any, ...] = ()) -> str:
    """A path into `(args, kwargs)`, spelt from the name that `function` gives that argument.

    In the state of a Keras model's `train_step`, it is the variable's own `path`. If that method is
    not bound, its model is the first of the `args`.
    """
    variable = _keras_variable(function, path, args)
    if variable is not None:
        return variable.path
    argument = argument_of(path)
    if isinstance(argument, int):
        names = [x.name for x in parameters_of(function) if x.kind <= x.POSITIONAL_OR_KEYWORD]
        argument = names[argument] if argument < len(names) else f"args[{argument}]"
    return argument + keystr(nnx.without_packing(path[2:]))


def standing_for(
    function: Callable[..., Any], flat: Callable[..., Any], names: Sequence[str]
) -> Callable[..., Any]:
    """`flat`, of which JAX's errors speak as `function`, and of its arguments by these `names`."""

    def stand_in(*arrays: Any) -> Any:
        return flat(*arrays)

    # A signature needs distinct names, and two variables of a Keras model may have the same path.
    times = Counter(names)
    distinct = [x if times[x] == 1 else f"{x} (array {i})" for i, x in enumerate(names)]
    signature = inspect.Signature([_PathParameter(x) for x in distinct])
    vars(stand_in).update(__wrapped__=function, __signature__=signature)
    return stand_in


class _PathParameter(inspect.Parameter):
    """A parameter whose name need not be an identifier, such as `batch['ids']`."""

    def __init__(self, path: str) -> None:
        super().__init__("array", self.POSITIONAL_ONLY)
        self._path = path

    @property
    def name(self) -> str:
        return self._path


def is_keras_model(x: Any) -> bool:
    """Whether it is a `keras.Model`. A program that has one has imported Keras."""
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(x, keras.Model)


def keras_state(model: Any, with_optimizer: bool) -> list[list[Any]]:
    """A model's variables, as they are grouped in the state of its `train_step` or `test_step`."""
    groups = [model.trainable_variables, model.non_trainable_variables]
    if with_optimizer:
        groups.append(model.optimizer.variables if model.optimizer else [])
    return [*groups, model.metrics_variables]


def _keras_variable(function: Callable[..., Any], path: Any, args: tuple[Any, ...]) -> Any:
    """The variable at this path, if it leads into the state of a model's `train_step`."""
    if getattr(function, "__name__", None) != "train_step":
        return None
    if inspect.ismethod(function):
        model, state_position = function.__self__, 0
    else:
        model, state_position = next(iter(args), None), 1
    if not is_keras_model(model):
        return None
    variables = {
        (SequenceKey(i), SequenceKey(k)): variable
        for i, group in enumerate(keras_state(model, with_optimizer=True))
        for k, variable in enumerate(group)
    }
    return variables.get(tuple(path[2:])) if argument_of(path) == state_position else None
