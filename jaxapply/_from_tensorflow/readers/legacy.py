"""The optimizers of `tf_keras.optimizers.legacy`."""

from collections.abc import Sequence
from typing import Any

from .. import table
from ..refusal import refusal
from .base import OP, Reader, in_graph

# The settings whose attribute is not named like the key of the config.
_ATTRIBUTES = {
    "decay": "_initial_decay",
    "initial_accumulator_value": "_initial_accumulator_value",
    "l2_shrinkage_regularization_strength": "_l2_shrinkage_regularization_strength",
}


class LegacyReader(Reader):
    """These make their variables, and so finish a restore, only when they are first used."""

    family = table.LEGACY

    def setting(self, key: str) -> Any:
        key = _ATTRIBUTES.get(key, key)
        # Reading these as attributes would call a function and hide that it is one.
        hypers = self.optimizer._hyper
        return hypers[key] if key in hypers else super().setting(key)

    def rate_key(self) -> str:
        return "learning_rate"

    def has_momentum(self) -> bool:
        return bool(self.optimizer._momentum)

    def check(self) -> None:
        aggregator = getattr(self.optimizer.gradient_aggregator, "__name__", None)
        options = {
            "`gradient_transformers`": self.optimizer.gradient_transformers,
            "`gradient_aggregator`": aggregator != "all_reduce_sum_gradients",
        }
        if used := " and ".join(option for option, value in options.items() if value):
            wanted = "use only options that can be reproduced"
            remedy = (
                "Restore the run into an optimizer without them, and port them to `optax.chain`"
            )
            raise ValueError(refusal(OP, "optimizer", wanted, used, remedy))

    def finish_restoring(self, variables: Sequence[Any]) -> None:
        super().finish_restoring(variables)
        if not in_graph(variables[0]):
            self.optimizer._create_hypers()
            _ = self.optimizer.iterations
