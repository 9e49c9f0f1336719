"""From an optimizer's settings to its transform, whether they are live or from a config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import optax

from .._core.types import ScalarOrSchedule
from . import table
from .refusal import refusal
from .transforms import clip_by_leaf_norm, decay_before, rate_at

_FLAGS = "nesterov", "amsgrad", "centered"
_CLIPS = {
    "clipvalue": optax.clip,
    "clipnorm": clip_by_leaf_norm,
    "global_clipnorm": optax.clip_by_global_norm,
}
# What takes the place of each option that cannot be reproduced.
_INSTEAD = {
    "use_ema": "average the weights with `optax.incremental_update`",
    "gradient_accumulation_steps": "wrap the transform in `optax.MultiSteps`",
    "loss_scale_factor": "multiply the loss by the factor and divide the gradients by it",
}


@dataclass
class Plan:
    """A row of the table, with plain numbers for the settings that it and its family name."""

    op: str
    family: table.Family
    recipe: table.Recipe
    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        for option, instead in _INSTEAD.items():
            if value := self.settings.get(option):
                name = "optimizer" if self.op == "from_tensorflow" else "config"
                wanted = "use only options that can be reproduced"
                remedy = f"Set it to None before converting, and in JAX {instead}"
                raise ValueError(refusal(self.op, name, wanted, f"`{option}={value}`", remedy))

    @property
    def arguments(self) -> dict[str, Any]:
        """What the recipe's factory takes beside the rate."""
        return {
            ours: bool(self.settings[theirs]) if ours in _FLAGS else self.settings[theirs]
            for ours, theirs in self.recipe.arguments.items()
        }

    def optimizer(
        self, rate: ScalarOrSchedule, decays: Mapping[str, bool] = {}
    ) -> optax.GradientTransformation:
        """The step that follows clipping. `decays` says by path where weight decay applies."""
        rate = self._decayed(rate)
        tx = self.recipe.factory(learning_rate=rate, **self.arguments)
        weight_decay = self.settings.get("weight_decay")
        if not weight_decay or (decays and not any(decays.values())):
            return tx
        return decay_before(self.op, tx, rate, weight_decay, decays)

    def clipping(self) -> list[optax.GradientTransformation]:
        """What happens to the gradients before the step, in order."""
        if self.family is table.LEGACY:
            chosen = [x for x in _CLIPS if self.settings[x] is not None]
        else:  # Only the first that is set applies, and zero counts as not set.
            order = "clipnorm", "global_clipnorm", "clipvalue"
            chosen = [x for x in order if (self.settings.get(x) or 0) > 0][:1]
        return [_CLIPS[x](self.settings[x]) for x in chosen]

    def _decayed(self, rate: ScalarOrSchedule) -> ScalarOrSchedule:
        """The rate under the legacy option `decay`, which Nadam uses for something else."""
        decay = self.settings.get("decay")
        if not decay or "decay" in self.recipe.arguments.values():
            return rate
        return lambda count: rate_at(rate, count) / (1 + decay * count.astype(float))
