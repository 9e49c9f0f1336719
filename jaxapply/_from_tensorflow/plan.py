"""From an optimizer's settings to its transform, whether they are live or from a config."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import optax

from .._core import checks
from .._core.transform import Transform, value_at
from .._core.types import ScalarOrSchedule, Tree
from . import table
from .accumulation import accumulate
from .average import keep_average
from .exclusions import mask_for
from .refusal import refusal
from .transforms import clip_by_global_norm, clip_by_leaf_norm, decay_before, in_float32

Carry = Callable[[Any, Tree], Any]
"""Takes one layer's fresh state and the parameters, and returns it with a run's values in it."""

_FLAGS = "nesterov", "amsgrad", "centered"
_CLIPS = {
    "clipvalue": optax.clip,
    "clipnorm": clip_by_leaf_norm,
    "global_clipnorm": clip_by_global_norm,
}
_WHOLE = checks.Limit("a whole number in [1, 2**31)", lambda x: 1 <= x < 2**31 and x % 1 == 0)
_SHARE = checks.Limit("in [0, 1]", lambda x: 0 <= x <= 1)


@dataclass
class Plan:
    """A recipe from `table`, with everything else that is needed to build the transform.

    Attributes:
        settings: A plain number for each setting that the recipe and its family name.
        decays: For each parameter's path, whether weight decay applies. If empty, it always does.
        excluded: Patterns for the names of further parameters to which it does not apply.
    """

    op: str
    family: table.Generation
    recipe: table.Recipe
    settings: Mapping[str, Any]
    decays: Mapping[str, bool] = field(default_factory=dict)
    excluded: Sequence[re.Pattern[str]] = ()

    def __post_init__(self) -> None:
        if factor := self.settings.get("loss_scale_factor"):
            name = "optimizer" if self.op == "from_tensorflow" else "config"
            wanted = "use only options that can be reproduced"
            received = f"`loss_scale_factor={factor}`"
            remedy = (
                "Set it to None before converting, and in JAX multiply the loss by the factor and "
                "divide the gradients by it"
            )
            raise ValueError(refusal(self.op, name, wanted, received, remedy))

    @property
    def averages(self) -> bool:
        """Whether the optimizer keeps an average of the weights."""
        return bool(self.settings.get("use_ema"))

    @property
    def cycle(self) -> int:
        """How many gradients make one step."""
        return self._whole("gradient_accumulation_steps") or 1

    def _whole(self, key: str) -> int | None:
        value = self.settings.get(key)
        return int(checks.scalar(self.op, key, value, _WHOLE)) if value else None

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
        rate = self._per_step(rate)
        step = self.recipe.factory(learning_rate=rate, **self.arguments)
        if isinstance(step, Transform):
            step = step.as_in_tensorflow
        applies = not self.decays or any(self.decays.values())
        weight_decay = (applies and self.settings.get("weight_decay")) or 0.0
        tx = _carrying(step, carry)
        if weight_decay:
            tx = decay_before(self.op, tx, rate, weight_decay, self._mask)
        # The order of these layers is that of the stored state.
        if clips := self.clipping():
            tx = optax.chain(*clips, tx)
        if self.cycle > 1:
            tx = _carrying(accumulate(self.op, tx, self.cycle), carry)
        if self.averages:
            tx = _carrying(self._averaging(tx), carry)
        return tx if tx is step else in_float32(self.op, tx)

    def _mask(self, params: Tree) -> Tree:
        return mask_for(self.op, params, self.decays, self.excluded)

    def _averaging(self, inner: optax.GradientTransformation) -> optax.GradientTransformation:
        return keep_average(
            self.op,
            inner,
            momentum=checks.scalar(self.op, "ema_momentum", self.settings["ema_momentum"], _SHARE),
            overwrite_every=self._whole("ema_overwrite_frequency"),
            cycle=self.cycle,
            keras_3=self.family is table.KERAS_3,
        )

    def clipping(self) -> list[optax.GradientTransformation]:
        """What happens to the gradients before the step, in order."""
        if self.family is table.LEGACY:
            chosen = [x for x in _CLIPS if self.settings[x] is not None]
        else:  # Only the first that is set applies, and zero counts as not set.
            chosen = [x for x in table.CLIPS if (self.settings.get(x) or 0) > 0][:1]
        return [_CLIPS[x](self.settings[x]) for x in chosen]

    def _per_step(self, rate: ScalarOrSchedule) -> ScalarOrSchedule:
        """The rate that a step really uses, as a number or a function of the steps before it."""
        decay, cycle = self.settings.get("decay"), self.cycle
        # Nadam uses this legacy option for something else.
        if decay and "decay" not in self.recipe.arguments.values():
            return lambda count: value_at(rate, count) / (1 + decay * count.astype(float))
        if cycle > 1 and callable(rate):
            # A schedule counts batches, and a step comes with the last batch of its cycle.
            return lambda count: rate(count * cycle + (cycle - 1))
        return rate


def _carrying(
    tx: optax.GradientTransformation, carry: Carry | None
) -> optax.GradientTransformation:
    return tx._replace(init=lambda params: carry(tx.init(params), params)) if carry else tx
