"""The optimizers of `tf.compat.v1.train`."""

import math
from typing import Any

import numpy as np

from .. import table
from ..refusal import refusal
from .base import OP, Reader, is_variable


class V1Reader(Reader):
    """Most of these keep no step count."""

    family = table.V1

    def setting(self, key: str) -> Any:
        value = super().setting(key)
        # Python's floats become float32 tensors, even for float64 variables.
        return np.float32(value) if type(value) is float else value

    def rate_key(self) -> str:
        return "_lr" if self.name in ("AdamOptimizer", "AdadeltaOptimizer") else "_learning_rate"

    def check(self) -> None:
        if self.name == "AdagradDAOptimizer" and not is_variable(self.optimizer._global_step):
            wanted, received = "count its steps", "a `global_step` that is not a variable"
            remedy = "Make the optimizer with a variable that advances once a step"
            raise ValueError(refusal(OP, "optimizer", wanted, received, remedy))

    def count(self) -> tuple[int, bool]:
        by_name = getattr(self.optimizer, "_name_based_restores", None)
        if by_name and self.recipe.slots and not self.is_built():
            wanted, received = "have its slots", "none from an eager restore"
            remedy = "Instead, restore a `Saver` checkpoint in a graph, and pass `session`"
            raise ValueError(refusal(OP, "optimizer", wanted, received, remedy))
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
        # The smaller beta gives the most precise count. Once both powers have underflowed, the step
        # no longer depends on the count, so a lower bound will do.
        beta, power = min(alive, default=(max(betas), tiny))
        count = max(round(math.log(power, beta)) - 1, 0) if 0 < beta < 1 else 0
        if not np.allclose(1 - np.power(betas, count + 1), np.subtract(1, powers), rtol=1e-3):
            wanted = f"have beta powers that come from its betas, {betas}"
            remedy = "Make the optimizer with the betas of the run that you restored"
            raise ValueError(refusal(OP, "optimizer", wanted, powers, remedy))
        return count, bool(alive)
