"""From an optimizer's settings to its transform, whether they are live or from a config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import optax

from .._core.types import ScalarOrSchedule, Tree
from .._rows import catch_up
from . import table
from .refusal import refusal
from .transforms import clip_by_leaf_norm, decay_before, mask_for, rate_at

Carry = Callable[[Any, Tree], Any]
"""Takes a fresh state and its parameters, and returns that state with a run's slots and count."""

_FLAGS = "nesterov", "amsgrad", "centered"
_CLIPS = {
    "clipvalue": optax.clip,
    "clipnorm": clip_by_leaf_norm,
    "global_clipnorm": optax.clip_by_global_norm,
}
# What takes the place of each option that cannot be reproduced.
_INSTEAD = {
    "use_ema": "average the weights with `optax.incremental_update`",
    "gradient_accumulation_steps": "use `optax.MultiSteps`, with `iterations` divided by it",
    "loss_scale_factor": "multiply the loss by the factor and divide the gradients by it",
}


@dataclass
class Plan:
    """A recipe from `table`, with everything else that is needed to build the transform.

    Attributes:
        settings: A plain number for each setting that the recipe and its family name.
        decays: For each parameter's path, whether weight decay applies. If empty, it always does.
        catches_up: Whether to wrap the transform in `catch_up`.
    """

    op: str
    family: table.Family
    recipe: table.Recipe
    settings: Mapping[str, Any]
    decays: Mapping[str, bool] = field(default_factory=dict)
    catches_up: bool = False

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

    def build(
        self, rate: ScalarOrSchedule, carry: Carry | None = None
    ) -> optax.GradientTransformation:
        """The whole transform. Its `init` passes each fresh state through `carry`, if given."""
        rate = self._decayed(rate)
        step = self.recipe.factory(learning_rate=rate, **self.arguments)
        applies = not self.decays or any(self.decays.values())
        weight_decay = (applies and self.settings.get("weight_decay")) or 0.0
        if self.catches_up:
            tx = self._catching_up(step, weight_decay, carry)
        else:
            tx = step
            if weight_decay:
                tx = decay_before(self.op, step, rate, weight_decay, self.decays)
            if carry:
                tx = tx._replace(init=lambda params: carry(step.init(params), params))
        clips = self.clipping()
        return optax.chain(*clips, tx) if clips else tx

    def _catching_up(
        self, step: optax.GradientTransformation, weight_decay: float, carry: Carry | None
    ) -> optax.GradientTransformation:
        remedy = "Leave `catch_up` out, and take dense steps with `apply_gradients`"
        if not getattr(step, "idle", None):
            wanted = "be used with Adam, AdamW, SGD, momentum, RMSprop or Adagrad"
            raise ValueError(refusal(self.op, "catch_up", wanted, "another optimizer", remedy))

        def wrapped(weight_decay: float) -> optax.GradientTransformation:
            try:
                tx: Any = catch_up(step, weight_decay)
            except ValueError as error:
                raise ValueError(f"{self.op}: {error}. {remedy}.") from None
            if not carry:
                return tx
            return tx._replace(init=lambda x: tx.init(x, carry(step.init(x), x)))

        def labels(params: Tree) -> Tree:
            mask = mask_for(self.op, params, self.decays)
            return jax.tree.map(lambda decays: "decayed" if decays else "excluded", mask)

        if not weight_decay or all(self.decays.values()):
            return wrapped(weight_decay)
        return optax.partition({"decayed": wrapped(weight_decay), "excluded": wrapped(0.0)}, labels)

    def clipping(self) -> list[optax.GradientTransformation]:
        """What happens to the gradients before the step, in order."""
        if self.family is table.LEGACY:
            chosen = [x for x in _CLIPS if self.settings[x] is not None]
        else:  # Only the first that is set applies, and zero counts as not set.
            chosen = [x for x in table.CLIPS if (self.settings.get(x) or 0) > 0][:1]
        return [_CLIPS[x](self.settings[x]) for x in chosen]

    def _decayed(self, rate: ScalarOrSchedule) -> ScalarOrSchedule:
        """The rate under the legacy option `decay`, which Nadam uses for something else."""
        decay = self.settings.get("decay")
        if not decay or "decay" in self.recipe.arguments.values():
            return rate
        return lambda count: rate_at(rate, count) / (1 + decay * count.astype(float))
