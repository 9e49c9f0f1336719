"""What the readers of all generations have in common."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ..._core.types import ScalarOrSchedule
from .. import table
from ..plan import Plan
from ..refusal import refusal
from ..schedules import SCHEDULES
from .classes import builtin_base, overrides

OP = "from_tensorflow"

_SCHEDULES = {f"{x}.src.optimizers.schedules": SCHEDULES for x in ("keras", "tf_keras")}


def is_variable(value: Any) -> bool:
    """Whether this is a variable of TensorFlow or Keras."""
    return hasattr(value, "assign") and hasattr(value, "trainable")


def in_graph(value: Any) -> bool:
    """Whether only a session can read this. Eager tensors and variables have no `op`."""
    return hasattr(value, "op")


def _varies(value: Any) -> bool:
    """Whether a hyperparameter is computed anew for each step."""
    computed = in_graph(value) and not is_variable(value) and value.op.type != "Const"
    return callable(value) or computed


class Reader:
    """A live optimizer whose class is, or derives from, the one called `name` in `family`.

    Where the generations differ, the methods here suit those with named slots: v1 and legacy.
    """

    family: ClassVar[table.Generation]

    def __init__(self, optimizer: Any, name: str, session: Any) -> None:
        self.optimizer, self.name, self.session = optimizer, name, session
        self.recipe = self.family.recipe(name, self.has_momentum)

    def array(self, value: Any) -> np.ndarray:
        """The present value of a variable, tensor or number."""
        if not in_graph(value):
            return np.asarray(value.numpy() if hasattr(value, "numpy") else value)
        if self.session is None:
            wanted = f"be given to read {value.name!r}, which is in a graph"
            remedy = "Pass the session into which you restored the run"
            raise ValueError(refusal(OP, "session", wanted, None, remedy))
        return np.asarray(self.session.run(value))

    def setting(self, key: str) -> Any:
        """A hyperparameter as the optimizer keeps it."""
        return getattr(self.optimizer, key)

    def number(self, key: str) -> Any:
        """A hyperparameter as a Python number, or None if it is not set."""
        value = self.setting(key)
        if _varies(value):
            wanted = "be a number, a constant or a variable"
            remedy = "Replace it with its present value, since only the rate can follow a schedule"
            raise ValueError(refusal(OP, f"optimizer.{key}", wanted, value, remedy))
        return self.array(value).item()

    def plan(self) -> Plan:
        """The hyperparameters other than the rate."""
        keys = *self.recipe.arguments.values(), *self.family.options
        return Plan(OP, self.family, self.recipe, {key: self.number(key) for key in keys})

    def rate(self) -> ScalarOrSchedule:
        """The learning rate, as a number or as the JAX equivalent of a built-in schedule."""
        rate = self.setting(self.rate_key())
        if not _varies(rate):
            return self.array(rate).item()
        found = builtin_base(rate, _SCHEDULES)
        if not found or overrides(rate, found[1]):
            theirs = type(rate).__name__
            wanted = f"be given as an Optax schedule, since the optimizer's rate is a {theirs}"
            remedy = "Write it as a JAX function of the step count, and pass that"
            raise ValueError(refusal(OP, "learning_rate", wanted, None, remedy))
        base: Any = found[1]
        settings = {
            key: self._plain(x) for key, x in base.get_config(rate).items() if key != "name"
        }
        return partial(SCHEDULES[base.__name__], **settings)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, Sequence):
            return [self._plain(x) for x in value]
        return self.array(value).tolist()

    def rate_key(self) -> str:
        """The name of the learning rate, for `setting`."""
        return "_learning_rate"

    def has_momentum(self) -> bool:
        """Whether the recipe "with momentum" applies."""
        return bool(self.number("momentum"))

    def check(self) -> None:
        """Refuses the options of this generation that no transform reproduces."""

    def is_built(self) -> bool:
        """Whether the optimizer has made its slots."""
        return bool(self.optimizer.get_slot_names())

    def holds(self, variable: Any) -> bool:
        """Whether the optimizer trains a variable. Only its slots keep a record of that."""
        if not self.is_built():
            return bool(variable.trainable)
        try:
            return self.slot(variable, self.optimizer.get_slot_names()[0]) is not None
        except KeyError:
            return False

    def slot(self, variable: Any, name: str) -> Any:
        """The variable that holds one slot."""
        return self.optimizer.get_slot(variable, name)

    def decays(self, variable: Any) -> bool:
        """Whether `weight_decay`, if it is set, applies to a variable."""
        return True

    def finish_restoring(self, variables: Sequence[Any]) -> None:
        """Makes the optimizer's own variables, which an eager restore leaves to the next step."""
        if self.is_built() and not in_graph(variables[0]):
            self.optimizer._create_slots(variables)

    def count(self) -> tuple[int, bool]:
        """The number of finished steps, and whether that is exact or only a lower bound."""
        count = self.number("_iterations") or 0
        plan = self.plan()
        has_slots = self.recipe.slots or plan.averages or count % plan.cycle
        if count and has_slots and not self.is_built():
            wanted, remedy = self.advice_on_slots()
            raise ValueError(refusal(OP, "optimizer", wanted, f"none after {count} steps", remedy))
        return count, True

    def advice_on_slots(self) -> tuple[str, str]:
        """The requirement and the remedy for an optimizer that counted steps but has no slots."""
        wanted = "have its slots (build it on the variables, then restore it)"
        return wanted, "To start afresh instead, use `from_keras_config`"
