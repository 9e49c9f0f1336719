"""Builds the transform, the parameters and the state from what a reader finds."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._core import checks
from .._core.types import ScalarOrSchedule, Tree
from .readers import OP, Reader, is_variable, reader_for
from .transforms import decay_before

_FLAGS = "nesterov", "amsgrad", "centered"


def from_tensorflow(
    optimizer: Any,
    variables: Tree,
    *,
    learning_rate: ScalarOrSchedule | None = None,
    step: Any = None,
    session: Any = None,
) -> tuple[optax.GradientTransformation, Tree, optax.OptState]:
    """Carries a TensorFlow training run over to JAX. Returns `(tx, params, opt_state)`.

    Hyperparameters, slots and the step count come from the live optimizer, so restore any
    checkpoint with TensorFlow first. `params` is a copy of `variables`, with the same structure.
    An optimizer that has taken no step gives a fresh state. What cannot be reproduced is refused.

    Args:
        optimizer: One of `tf.compat.v1.train` or `tf_keras.optimizers.legacy`, or Keras 3's SGD,
            Adagrad, Adadelta, Adam, AdamW, Adamax, RMSprop or Ftrl.
        variables: Any pytree of TensorFlow or Keras variables that the optimizer trains.
        learning_rate: A number or an Optax schedule, to replace the optimizer's rate. Required
            where that is a schedule, a function or a computed tensor.
        step: Where the schedule resumes: an integer, or a variable such as `global_step`. By
            default it is the optimizer's own count, which most v1 optimizers lack.
        session: The session that holds the values, in graph mode.

    Raises:
        TypeError: The optimizer is unknown or overrides its step, or a leaf is not a variable.
        ValueError: An option or a variable cannot be carried over, or an argument is missing.
    """
    reader = reader_for(optimizer, session)
    params = _parameters(reader, variables)
    reader.finish_restoring(jax.tree.leaves(variables))
    rate, count = _rate_and_count(reader, learning_rate, step)

    recipe = reader.recipe
    arguments = {ours: reader.number(theirs) for ours, theirs in recipe.arguments.items()}
    arguments |= {flag: bool(arguments[flag]) for flag in _FLAGS if flag in arguments}
    tx = recipe.factory(learning_rate=rate, **arguments)
    state = _carry(reader, variables, tx.init(params), count)

    mask = jax.tree.map(reader.decays, variables)
    if any(jax.tree.leaves(mask)):
        tx = decay_before(tx, rate, reader.number("weight_decay"), mask)
    if clips := reader.clipping():
        return optax.chain(*clips, tx), params, (*(clip.init(params) for clip in clips), state)
    return tx, params, state


def _parameters(reader: Reader, variables: Tree) -> Tree:
    """Copies of the variables, each of which the optimizer must train in the ordinary way."""
    seen: dict[int, str] = {}

    def copy(path: Any, variable: Any) -> jax.Array:
        name = "variables" + jax.tree_util.keystr(path)
        if not is_variable(variable):
            wanted = "be a TensorFlow or Keras variable, or a plain list, tuple or dict of them"
            raise TypeError(checks.must(OP, name, wanted, type(variable).__name__))
        value = reader.array(variable)
        first = seen.setdefault(id(variable), name)
        faults = {
            f"be listed once, but is also `{first}`": first != name,
            "be trained by the optimizer (leave out frozen variables)": not reader.holds(variable),
            "have no `constraint`": getattr(variable, "constraint", None) is not None,
            "not use `overwrite_with_gradient`": getattr(variable, "overwrite_with_gradient", None),
            f"keep its dtype {value.dtype}, which needs `jax_enable_x64`": (
                jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype
            ),
        }
        for wanted, fault in faults.items():
            if fault:
                label = getattr(variable, "path", variable.name)
                raise ValueError(checks.must(OP, name, wanted, repr(label)))
        return jnp.array(value)

    if not jax.tree.leaves(variables):
        raise ValueError(checks.must(OP, "variables", "hold a variable", repr(variables)))
    return jax.tree.map_with_path(copy, variables)


def _rate_and_count(
    reader: Reader, learning_rate: ScalarOrSchedule | None, step: Any
) -> tuple[ScalarOrSchedule, int]:
    """The count for the state, and the rate as a number or as a function of that count."""
    attribute = reader.rate_attribute()
    if learning_rate is None and reader.varies(attribute):
        theirs = type(reader.setting(attribute)).__name__
        wanted = f"be given as an Optax schedule, since the optimizer's rate is a {theirs}"
        raise ValueError(checks.must(OP, "learning_rate", wanted, None))
    if hasattr(learning_rate, "get_config"):
        wanted = "be a number or an Optax schedule, since JAX cannot trace a Keras schedule"
        raise TypeError(checks.must(OP, "learning_rate", wanted, type(learning_rate).__name__))
    if callable(learning_rate) and not inspect.signature(learning_rate).parameters:
        wanted = "be a number or an Optax schedule, which takes the step count"
        raise TypeError(checks.must(OP, "learning_rate", wanted, "a function of no arguments"))
    rate = reader.number(attribute) if learning_rate is None else learning_rate

    count, exact = reader.count()
    if step is None and callable(rate) and not exact:
        wanted = f"say where the schedule resumes, since this {reader.name} holds no step count"
        raise ValueError(checks.must(OP, "step", wanted, None))
    position = count if step is None else _position(reader.array(step))
    count = count if exact else max(count, position)
    if callable(rate) and position != count:
        return reader.decayed(lambda n: rate(n + (position - count))), count
    return reader.decayed(rate), count


def _position(step: np.ndarray) -> int:
    if step.shape or checks.kind(step.dtype) != "i" or not 0 <= step.item() < 2**31:
        raise ValueError(checks.must(OP, "step", "be an integer in [0, 2**31)", step))
    return int(step)


def _carry(reader: Reader, variables: Tree, state: Any, count: int) -> Any:
    """A fresh `state` with the optimizer's count and slots in it."""
    state = state._replace(count=jnp.asarray(min(count, 2**31 - 1), jnp.int32))
    if not reader.is_built():
        return state
    leaves: Any
    leaves, structure = jax.tree.flatten(variables)
    for ours, theirs in reader.recipe.slots.items():
        if getattr(state, ours) is not None:  # `vhat` and `mg` come with an option.
            slots = [jnp.array(reader.array(reader.slot(x, theirs))) for x in leaves]
            state = state._replace(**{ours: jax.tree.unflatten(structure, slots)})
    return reader.recipe.adjust(state, reader.number)
