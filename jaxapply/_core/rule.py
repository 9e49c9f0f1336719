"""A rule is an optimizer's maths on one array, as a plain function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import checks
from .indexing import shard_like
from .numerics import squared_magnitude, wide
from .rounding import round_square

Flags = tuple[tuple[str, bool], ...]
Limits = Mapping[str, checks.Limit]


@dataclass(frozen=True, eq=False)
class Rule:
    """A function, with what the runners must know about it.

    Attributes:
        apply: From `(grad, *slots, **settings)`, computes `(update, *slots)`.
        slots: The names of the slots, in the op's order.
        divisors: The slots of squares that the step divides by, which must not round to zero.
        flags: The settings that choose a formula. The others are traced.
        kinds: "f" for floating variables, "fc" if complex ones work too. Such a rule with
            `divisors` takes a `square`, which by default is TensorFlow's.
        reads_var: `apply` takes the variable before `grad`, and returns the new one for `update`.
        limits: Given the flags, the ranges that the op enforces.
        entangled: The slots share work or read one another, so XLA would copy them.
        rowwise: The slots have one entry for each row, and are at least float32.
    """

    apply: Callable[..., tuple[Array, ...]]
    slots: tuple[str, ...] = ()
    divisors: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    kinds: str = "f"
    reads_var: bool = False
    limits: Callable[..., Limits] = lambda **flags: {}
    entangled: bool = False
    rowwise: bool = False

    @cached_property
    def by_magnitude(self) -> "Rule":
        """This rule with `abs(x) ** 2` for each square, so that it converges on complex numbers."""
        if "c" not in self.kinds or not self.divisors:
            return self
        return replace(self, apply=partial(self.apply, square=squared_magnitude))

    def checked_flags(self, op: str, given: Mapping[str, Any]) -> Flags:
        """The settings among `given` that choose a formula."""
        return tuple(
            (key, checks.flag(op, key, x)) for key, x in given.items() if key in self.flags
        )

    def settings(
        self, op: str, given: Mapping[str, Any], allow_complex: bool
    ) -> tuple[Flags, dict[str, Any]]:
        """Checks an op's flags and hyperparameters, and returns them apart."""
        flags = self.checked_flags(op, given) if self.flags else ()
        limits, hypers = _limits(self, flags), {}
        for key, x in given.items():
            if type(x) is float and key not in limits and key not in self.flags:
                hypers[key] = x
            elif key not in self.flags:
                hypers[key] = checks.scalar(
                    op, key, x, limits.get(key), allow_complex=allow_complex
                )
        return flags, hypers

    @partial(jax.jit, static_argnums=(0, 1))  # So that leaves of one shape are traced once.
    def step(
        self, flags: Flags, hypers: Mapping[str, Any], state: Sequence[Array], grad: Array
    ) -> tuple[Array, ...]:
        """The new variable and slots, computed wide and rounded once."""
        var, *slots = state
        new, *slots = self._evaluate(flags, hypers, var, slots, grad)
        new = new if self.reads_var else var.astype(new.dtype) + new
        return new.astype(var.dtype), *slots

    @partial(jax.jit, static_argnums=(0, 1))
    def update(
        self,
        flags: Flags,
        hypers: Mapping[str, Any],
        var: Array | None,
        slots: Sequence[Array],
        grad: Array,
    ) -> tuple[Array, ...]:
        """Optax's update, in the dtype of `grad`, and the new slots. `var` is for `reads_var`."""
        new, *slots = self._evaluate(flags, hypers, var, slots, grad)
        update = new if var is None else new - var.astype(new.dtype)
        return update.astype(grad.dtype), *slots

    def _evaluate(
        self,
        flags: Flags,
        hypers: Mapping[str, Any],
        var: Array | None,
        slots: Sequence[Array],
        grad: Array,
    ) -> list[Array]:
        arrays = [x for x in (var, *slots, grad) if x is not None]
        dtype = jnp.result_type(*(wide(x.dtype) for x in arrays))
        inputs = (var, grad, *slots) if self.reads_var and var is not None else (grad, *slots)
        first, *new = self.apply(
            *((x if self.rowwise else shard_like(x, arrays[0])).astype(dtype) for x in inputs),
            **{key: jnp.asarray(x).astype(dtype) for key, x in hypers.items()},
            **dict(flags),
        )
        return [first] + [
            round_square(x, old.dtype) if name in self.divisors else x.astype(old.dtype)
            for name, x, old in zip(self.slots, new, slots, strict=True)
        ]


@cache
def _limits(rule: Rule, flags: Flags) -> Limits:
    return rule.limits(**dict(flags))
