"""The optimizers of Keras 3, and those directly under `tf_keras.optimizers`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from .. import table
from ..refusal import refusal
from .base import OP, Reader


class Keras2Reader(Reader):
    """These keep each slot as a list, with an entry for each variable that they were built on."""

    family = table.KERAS_2
    index: ClassVar[str] = "_index_dict"

    def _positions(self) -> Mapping[Any, int]:
        return getattr(self.optimizer, self.index, {})

    def setting(self, key: str) -> Any:
        # Older releases of Keras 2 do not have this option.
        absent = key == "adaptive_epsilon" and not hasattr(self.optimizer, key)
        return False if absent else super().setting(key)

    def is_built(self) -> bool:
        return bool(self._positions())

    def holds(self, variable: Any) -> bool:
        known = not self.is_built() or self.optimizer._var_key(variable) in self._positions()
        # A layer that is frozen after the optimizer was built keeps its slots.
        return bool(variable.trainable) and known

    def slot(self, variable: Any, name: str) -> Any:
        return getattr(self.optimizer, name)[self._positions()[self.optimizer._var_key(variable)]]

    def decays(self, variable: Any) -> bool:
        return bool(self.optimizer._use_weight_decay(variable))

    def finish_restoring(self, variables: Sequence[Any]) -> None:
        """Does nothing. The user must call `build`, since only they know the variables' order."""


class Keras3Reader(Keras2Reader):
    """Keras 3 has the same layout on every back end."""

    family = table.KERAS_3
    index = "_trainable_variables_indices"

    def check(self) -> None:
        strategy = getattr(self.optimizer, "_distribution_strategy", None)
        replicas = getattr(strategy, "num_replicas_in_sync", 1)
        if replicas > 1 and self.plan().clipping():
            wanted = "clip the sum of the replicas' gradients"
            received = f"one that clips on each of {replicas} replicas before it sums them"
            remedy = (
                "Set its `clipnorm`, `global_clipnorm` or `clipvalue` to None before converting, "
                "and in JAX clip each device's gradients before you sum them"
            )
            raise ValueError(refusal(OP, "optimizer", wanted, received, remedy))
        if replicas > 1 and (pending := self.number("_iterations") % self.plan().cycle):
            wanted = "be at the end of a cycle of accumulation, since each replica has its own sums"
            remedy = f"Train for {self.plan().cycle - pending} more batches, and convert then"
            raise ValueError(refusal(OP, "optimizer", wanted, f"{pending} pending", remedy))

    def decays(self, variable: Any) -> bool:
        if self.is_built() or not hasattr(self.optimizer, "_is_excluded_from_weight_decay"):
            return super().decays(variable)
        return not self.optimizer._is_excluded_from_weight_decay(variable)

    def advice_on_slots(self) -> tuple[str, str]:
        if not self.optimizer.built:
            return super().advice_on_slots()
        wanted = "have its slots, which Keras 3 drops when it loads an `.h5` file"
        return wanted, "Save the run as a `.keras` file, or start afresh with `from_keras_config`"
