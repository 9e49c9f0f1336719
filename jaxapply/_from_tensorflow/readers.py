"""Reads the three generations of optimizer through one interface, without importing them."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import optax

from .._core import checks
from .._core.types import ScalarOrSchedule
from . import table
from .transforms import clip_by_leaf_norm, rate_at

OP = "from_tensorflow"

# What a subclass may override and still take the same step.
_HARMLESS = {"__init__", "__repr__", "__str__", "get_config", "from_config"}
_CLIPS = {
    "clipvalue": optax.clip,
    "clipnorm": clip_by_leaf_norm,
    "global_clipnorm": optax.clip_by_global_norm,
}


def is_variable(value: Any) -> bool:
    """Whether this is a variable of TensorFlow or Keras."""
    return hasattr(value, "assign") and hasattr(value, "trainable")


def _in_graph(value: Any) -> bool:
    return hasattr(value, "op")  # Eager tensors and variables raise AttributeError.


class Reader(abc.ABC):
    """A live optimizer whose class is, or derives from, the one called `name` in `recipes`."""

    recipes: ClassVar[Mapping[str, table.Recipe]]

    def __init__(self, optimizer: Any, name: str, session: Any) -> None:
        self.optimizer, self.name, self.session = optimizer, name, session
        self.recipe = self.recipes[name]
        if (variant := f"{name} with momentum") in self.recipes and self.has_momentum():
            self.recipe = self.recipes[variant]

    def array(self, value: Any) -> np.ndarray:
        """The present value of a variable, tensor or number."""
        if not _in_graph(value):
            return np.asarray(value.numpy() if hasattr(value, "numpy") else value)
        if self.session is None:
            wanted = f"be given to read {value.name!r}, which is in a graph"
            raise ValueError(checks.must(OP, "session", wanted, None))
        return np.asarray(self.session.run(value))

    def varies(self, attribute: str) -> bool:
        """Whether a hyperparameter is computed anew for each step."""
        value = self.setting(attribute)
        computed = _in_graph(value) and not is_variable(value) and value.op.type != "Const"
        return callable(value) or computed

    def number(self, attribute: str) -> Any:
        """A hyperparameter as a Python number."""
        if self.varies(attribute):
            name, wanted = f"optimizer.{attribute}", "be a number, a constant or a variable"
            raise ValueError(checks.must(OP, name, wanted, self.setting(attribute)))
        return self.array(self.setting(attribute)).item()

    def setting(self, attribute: str) -> Any:
        """A hyperparameter as the optimizer keeps it."""
        return getattr(self.optimizer, attribute)

    def rate_attribute(self) -> str:
        """The name of the learning rate, for `setting`."""
        return "_learning_rate"

    def has_momentum(self) -> bool:
        """Whether the table's row "with momentum" applies."""
        return False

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

    def finish_restoring(self, variables: Sequence[Any]) -> None:
        """Makes the optimizer's own variables, which an eager restore leaves to the next step."""
        if self.is_built() and not _in_graph(variables[0]):
            self.optimizer._create_slots(variables)

    @abc.abstractmethod
    def count(self) -> tuple[int, bool]:
        """The number of finished steps and True, or a lower bound on it and False."""

    def unsupported(self) -> list[str]:
        """The options in use that no transform reproduces."""
        return []

    def clipping(self) -> list[optax.GradientTransformation]:
        """What happens to the gradients before the step, in order."""
        return []

    def decayed(self, learning_rate: ScalarOrSchedule) -> ScalarOrSchedule:
        """The rate that the step uses."""
        return learning_rate

    def decays(self, variable: Any) -> bool:
        """Whether `weight_decay` applies to a variable."""
        return False


class V1Reader(Reader):
    """`tf.compat.v1.train`."""

    recipes = table.V1

    def setting(self, attribute: str) -> Any:
        value = super().setting(attribute)
        # Python's floats become float32 tensors, even for float64 variables.
        return np.float32(value) if type(value) is float else value

    def rate_attribute(self) -> str:
        return "_lr" if self.name in ("AdamOptimizer", "AdadeltaOptimizer") else "_learning_rate"

    def unsupported(self) -> list[str]:
        stuck = self.name == "AdagradDAOptimizer" and not is_variable(self.optimizer._global_step)
        return ["a `global_step` that is not a variable"] if stuck else []

    def count(self) -> tuple[int, bool]:
        by_name = getattr(self.optimizer, "_name_based_restores", None)
        if by_name and self.recipe.slots and not self.is_built():
            wanted = "have its slots (restore a `Saver` checkpoint in a graph, and pass `session`)"
            raise ValueError(checks.must(OP, "optimizer", wanted, "none from an eager restore"))
        if self.name == "AdagradDAOptimizer":
            return self.number("_global_step"), True
        if not self.is_built():
            return 0, bool(self.recipe.slots)
        return self._count_from_powers() if self.name == "AdamOptimizer" else (0, False)

    def _count_from_powers(self) -> tuple[int, bool]:
        """Adam keeps beta ** (count + 1) for each beta, until it underflows."""
        betas = [self.number("_beta1"), self.number("_beta2")]
        stored = {name: x for (name, _), x in self.optimizer._non_slot_dict.items()}
        powers = [self.array(stored[name]).item() for name in ("beta1_power", "beta2_power")]
        tiny = float(np.finfo(np.float32).tiny)
        alive = [(b, p) for b, p in zip(betas, powers, strict=True) if 0 < b < 1 and p >= tiny]
        # The smaller beta tells steps apart best. With neither left, any late count steps alike.
        beta, power = min(alive, default=(max(betas), tiny))
        count = max(round(math.log(power, beta)) - 1, 0) if 0 < beta < 1 else 0
        if not np.allclose(1 - np.power(betas, count + 1), np.subtract(1, powers), rtol=1e-3):
            wanted = f"have beta powers that come from its betas, {betas}"
            raise ValueError(checks.must(OP, "optimizer", wanted, powers))
        return count, bool(alive)


def _refuse_lost_slots(reader: Reader, count: int) -> None:
    if count and reader.recipe.slots and not reader.is_built():
        wanted = "have its slots (build it on the variables, then restore it)"
        raise ValueError(checks.must(OP, "optimizer", wanted, f"none after {count} steps"))


class LegacyReader(Reader):
    """`tf_keras.optimizers.legacy`."""

    recipes = table.LEGACY

    def setting(self, attribute: str) -> Any:
        # Reading these as attributes would call a function and hide that it is one.
        hypers = self.optimizer._hyper
        return hypers[attribute] if attribute in hypers else super().setting(attribute)

    def rate_attribute(self) -> str:
        return "learning_rate"

    def has_momentum(self) -> bool:
        return bool(self.optimizer._momentum)

    def finish_restoring(self, variables: Sequence[Any]) -> None:
        super().finish_restoring(variables)
        if not _in_graph(variables[0]):
            self.optimizer._create_hypers()
            _ = self.optimizer.iterations

    def count(self) -> tuple[int, bool]:
        count = 0 if self.optimizer._iterations is None else self.number("_iterations")
        _refuse_lost_slots(self, count)
        return count, True

    def unsupported(self) -> list[str]:
        aggregator = getattr(self.optimizer.gradient_aggregator, "__name__", None)
        options = {
            "`gradient_transformers`": self.optimizer.gradient_transformers,
            "`gradient_aggregator`": aggregator != "all_reduce_sum_gradients",
        }
        return [option for option, used in options.items() if used]

    def clipping(self) -> list[optax.GradientTransformation]:
        return [clip(self.number(x)) for x, clip in _CLIPS.items() if self.setting(x) is not None]

    def decayed(self, learning_rate: ScalarOrSchedule) -> ScalarOrSchedule:
        decay = self.number("_initial_decay")
        if not decay or self.name == "Nadam":  # Nadam keeps its `schedule_decay` there.
            return learning_rate
        return lambda count: rate_at(learning_rate, count) / (1 + decay * count.astype(float))


class KerasReader(Reader):
    """Keras 3."""

    recipes = table.KERAS

    def has_momentum(self) -> bool:
        return bool(self.number("momentum"))

    def is_built(self) -> bool:
        return bool(self.optimizer.built)

    def holds(self, variable: Any) -> bool:
        known = self.optimizer._var_key(variable) in self.optimizer._trainable_variables_indices
        # A layer that is frozen after the optimizer was built keeps its slots.
        return bool(variable.trainable) and (known or not self.is_built())

    def slot(self, variable: Any, name: str) -> Any:
        return getattr(self.optimizer, name)[self.optimizer._get_variable_index(variable)]

    def finish_restoring(self, variables: Sequence[Any]) -> None:
        """Keras 3 makes all of its variables when it is built."""

    def count(self) -> tuple[int, bool]:
        count = self.number("iterations")
        _refuse_lost_slots(self, count)
        return count, True

    def unsupported(self) -> list[str]:
        options = "use_ema", "gradient_accumulation_steps", "loss_scale_factor"
        return [f"`{x}={self.setting(x)}`" for x in options if self.setting(x)]

    def clipping(self) -> list[optax.GradientTransformation]:
        # Only the first that is set applies, and zero counts as not set.
        chosen = [x for x in ("clipnorm", "global_clipnorm", "clipvalue") if self.setting(x)]
        return [_CLIPS[x](self.number(x)) for x in chosen if self.number(x) > 0][:1]

    def decays(self, variable: Any) -> bool:
        if not self.optimizer.weight_decay:
            return False
        if self.is_built() or not hasattr(self.optimizer, "_is_excluded_from_weight_decay"):
            return bool(self.optimizer._use_weight_decay(variable))
        return not self.optimizer._is_excluded_from_weight_decay(variable)


_READERS: dict[str, type[Reader]] = {
    "tensorflow.python.training": V1Reader,
    "tf_keras.src.optimizers.legacy": LegacyReader,
    "keras.src.optimizers": KerasReader,
}


def reader_for(optimizer: Any, session: Any) -> Reader:
    """Recognises an optimizer, or says why its step cannot be reproduced."""
    own = type(optimizer)
    for base in own.__mro__:
        family = _READERS.get(base.__module__.rpartition(".")[0])
        if family and base.__name__ in family.recipes:
            break
    else:
        wanted = (
            "be an optimizer of `tf.compat.v1.train` or `tf_keras.optimizers.legacy`, or Keras 3's "
            "SGD, Adagrad, Adadelta, Adam, AdamW, Adamax, RMSprop or Ftrl, and not a wrapper"
        )
        raise TypeError(checks.must(OP, "optimizer", wanted, f"{own.__module__}.{own.__name__}"))

    reader = family(optimizer, base.__name__, session)
    if changed := _overrides(optimizer, base, reader.recipe):
        wanted = f"take the step of {base.__name__}"
        received = f"{own.__name__}, which overrides {', '.join(f'`{x}`' for x in changed)}"
        raise TypeError(checks.must(OP, "optimizer", wanted, received))
    if options := reader.unsupported():
        wanted = "use only options that can be reproduced"
        raise ValueError(checks.must(OP, "optimizer", wanted, " and ".join(options)))
    return reader


def _overrides(optimizer: Any, base: type, recipe: table.Recipe) -> list[str]:
    """The methods and properties of `base` that a subclass, or the instance itself, replaces."""
    changed = {name for name in vars(optimizer) if callable(getattr(base, name, None))}
    for subclass in set(type(optimizer).__mro__) - set(base.__mro__):
        changed |= {
            name
            for name, value in vars(subclass).items()
            if (callable(value) or isinstance(value, (property, classmethod)))
            and (hasattr(base, name) or name in recipe.arguments.values())
        }
    return sorted(changed - _HARMLESS)
