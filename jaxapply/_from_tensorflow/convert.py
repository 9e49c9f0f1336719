"""Builds the transform, the parameters and the state from what a reader finds."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import keystr

from .._core import checks
from .._core.types import ScalarOrSchedule, Tree
from . import exclusions
from .accumulation import AccumulationState
from .average import AverageState
from .plan import Plan
from .readers import OP, Reader, is_variable, reader_for
from .refusal import refusal
from .table import KERAS_3

_PASS_STEP = "Pass the number of finished steps, or your `global_step` variable"


def from_tensorflow(
    optimizer: Any,
    variables: Tree,
    *,
    learning_rate: ScalarOrSchedule | None = None,
    step: Any = None,
    session: Any = None,
    exclude_from_weight_decay: Tree = None,
) -> tuple[optax.GradientTransformation, Tree, optax.OptState]:
    """Carries a TensorFlow training run over to JAX. Returns `(tx, params, opt_state)`.

    Hyperparameters, slots and the step count come from the live optimizer, so restore any
    checkpoint with TensorFlow first. `params` is a copy of `variables`, with the same structure.
    An optimizer that has taken no step gives a fresh state. Anything that JAX would not
    reproduce raises an error that says what to do instead.

    Args:
        optimizer: An optimizer of `tf.compat.v1.train` or `tf_keras.optimizers.legacy`, or the SGD,
            Adagrad, Adadelta, Adam, AdamW, Adamax, Nadam, RMSprop, Ftrl, Lion, Adafactor or Lamb of
            Keras 2 or 3. It may be inside a `LossScaleOptimizer`, and `tx` then takes unscaled
            gradients.
        variables: Any pytree of TensorFlow or Keras variables that the optimizer trains.
        learning_rate: A number or an Optax schedule, to replace the optimizer's rate. You must
            pass it if that rate is a custom schedule, a function or a computed tensor.
        step: Where the schedule resumes: an integer, or a variable such as `global_step`. By
            default it is the optimizer's own count, which most v1 optimizers lack.
        session: The session that holds the values, in graph mode.
        exclude_from_weight_decay: Variables that do not decay, beside those that the optimizer
            knows of. A loaded optimizer has forgotten them. It is read as in `from_keras_config`,
            and a pattern may also match a variable's name.

    Raises:
        TypeError: The optimizer is unknown or overrides its step, or a leaf is not a variable.
        ValueError: An option or a variable cannot be carried over, or an argument is missing.
    """
    reader = reader_for(optimizer, session)
    params = _parameters(reader, variables)
    reader.finish_restoring(jax.tree.leaves(variables))
    by_path = {keystr(path): x for path, x in jax.tree.leaves_with_path(variables)}
    plan = replace(reader.plan(), decays=_decays(reader, variables, exclude_from_weight_decay))
    rate, count = _rate_and_count(reader, learning_rate, step)
    resumed = plan.build(rate, partial(_carry, reader, plan, by_path, count))
    return plan.build(rate), params, resumed.init(params)


def _parameters(reader: Reader, variables: Tree) -> Tree:
    """Copies of the variables, each of which the optimizer must train in the ordinary way."""
    seen: dict[int, str] = {}

    def copy(path: Any, variable: Any) -> jax.Array:
        name = "variables" + keystr(path)
        if not is_variable(variable):
            wanted = "be a TensorFlow or Keras variable, or a plain list, tuple or dict of them"
            remedy = "Pass the variables themselves, such as `model.trainable_weights`"
            raise TypeError(refusal(OP, name, wanted, type(variable).__name__, remedy))
        value = reader.array(variable)
        first = seen.setdefault(id(variable), name)
        faults = [
            (
                first != name,
                f"be listed once, but is also `{first}`",
                "Keep one entry, and use it in both places in your model",
            ),
            (
                not reader.holds(variable),
                "be trained by the optimizer (leave out frozen variables)",
                "Pass the `trainable_weights` of the model that it was built on",
            ),
            (
                getattr(variable, "constraint", None) is not None,
                "have no `constraint`",
                "Restore the run into a model without it, and constrain `params` after each step",
            ),
            (
                getattr(variable, "overwrite_with_gradient", False),
                "not use `overwrite_with_gradient`",
                "Leave it out, and assign its gradient to it in your own step",
            ),
            (
                jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype,
                f"keep its dtype {value.dtype}, which needs `jax_enable_x64`",
                'Call `jax.config.update("jax_enable_x64", True)` first',
            ),
        ]
        for fault, wanted, remedy in faults:
            if fault:
                label = getattr(variable, "path", variable.name)
                raise ValueError(refusal(OP, name, wanted, repr(label), remedy))
        return jnp.array(value)

    if not jax.tree.leaves(variables):
        remedy = "Build the model first, by calling it on a batch"
        raise ValueError(refusal(OP, "variables", "hold a variable", repr(variables), remedy))
    return jax.tree.map_with_path(copy, variables)


def _decays(reader: Reader, variables: Tree, excluded: Any) -> dict[str, bool]:
    """For each variable's path, whether weight decay applies to it."""
    patterns, decays = exclusions.parse(OP, excluded)
    chosen = jax.tree.leaves(exclusions.mask_for(OP, variables, decays))
    leaves = jax.tree.leaves_with_path(variables)
    names = [(exclusions.name_of(path), x.name) for path, x in leaves]
    exclusions.check_names(OP, patterns, [name for pair in names for name in pair])
    return {
        keystr(path): wanted and reader.decays(x) and not exclusions.matches(patterns, *pair)
        for (path, x), wanted, pair in zip(leaves, chosen, names, strict=True)
    }


def _rate_and_count(
    reader: Reader, learning_rate: ScalarOrSchedule | None, step: Any
) -> tuple[ScalarOrSchedule, int]:
    """The count for the state, and the rate as a number or as a function of that count."""
    if hasattr(learning_rate, "get_config"):
        wanted = "be a number or an Optax schedule, since JAX cannot trace a Keras schedule"
        remedy = "Leave it out to convert the optimizer's own, or write it as a JAX function"
        raise TypeError(refusal(OP, "learning_rate", wanted, type(learning_rate).__name__, remedy))
    if callable(learning_rate) and not inspect.signature(learning_rate).parameters:
        wanted = "be a number or an Optax schedule, which takes the step count"
        remedy = "Write it as a JAX function of that count"
        raise TypeError(refusal(OP, "learning_rate", wanted, "a function of no arguments", remedy))
    rate = reader.rate() if learning_rate is None else learning_rate

    count, exact = reader.count()
    if step is None and callable(rate) and not exact:
        wanted = f"say where the schedule resumes, since this {reader.name} holds no step count"
        raise ValueError(refusal(OP, "step", wanted, None, _PASS_STEP))
    position = count if step is None else _position(reader.array(step))
    count = count if exact else max(count, position)
    if callable(rate) and position != count:
        return lambda n: rate(n + (position - count)), count
    return rate, count


def _position(step: np.ndarray) -> int:
    if step.shape or checks.kind(step.dtype) != "i" or not 0 <= step.item() < 2**31:
        raise ValueError(refusal(OP, "step", "be an integer in [0, 2**31)", step, _PASS_STEP))
    return int(step)


def _carry(
    reader: Reader, plan: Plan, by_path: dict[str, Any], count: int, state: Any, params: Tree
) -> Any:
    """One layer's fresh `state`, with the optimizer's count and slots in it."""

    def slot(name: str, path: Any, fresh: jax.Array) -> jax.Array:
        return jnp.array(reader.array(reader.slot(by_path[keystr(path)], name)), fresh.dtype)

    def filled(slots: Mapping[str, str], **counts: int) -> Any:
        fields = {name: jnp.asarray(min(x, 2**31 - 1), jnp.int32) for name, x in counts.items()}
        for ours, theirs in slots.items() if reader.is_built() else ():
            fields[ours] = jax.tree.map_with_path(partial(slot, theirs), getattr(state, ours))
        return state._replace(**fields)

    if isinstance(state, AverageState):
        if plan.family is KERAS_3 and not count:  # It holds zeros until its first step.
            return state
        return filled({"average": "_model_variables_moving_average"}, count=count)
    if isinstance(state, AccumulationState):
        return filled({"total": "_accumulated_gradients"}, pending=count % plan.cycle)
    state = filled(reader.recipe.slots, count=count // plan.cycle)
    if not reader.is_built():
        return state
    for ours, theirs in reader.recipe.scalars.items():
        state = state._replace(**{ours: jnp.full_like(getattr(state, ours), reader.number(theirs))})
    return reader.recipe.adjust(state, **plan.arguments)
