"""A rule is an optimizer's maths on one array, written as assignments in order."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from . import checks
from .indexing import shard_like
from .numerics import wide
from .staging import after, specialise

Flags = tuple[tuple[str, bool], ...]
Limits = Mapping[str, checks.Limit]


class Step:
    """The arrays of one update as attributes: `var`, `grad` and each slot by its name.

    A rule assigns each slot once, and moves the variable with `descend` or by assigning `var`.
    """

    var: Array

    def __init__(self, values: dict[str, Array], staged: bool) -> None:
        vars(self).update(_values=values, _staged=staged, _last=None, _skip=None)

    def __getattr__(self, name: str) -> Array:
        own = vars(self)
        value, last = own["_values"][name], own["_last"]
        return value if last is None or last is value else after(value, last)

    def __setattr__(self, name: str, value: Array) -> None:
        own = vars(self)
        if own["_skip"] is not None:
            value = jnp.where(own["_skip"], getattr(self, name), value)
        own["_values"][name] = value
        if own["_staged"]:
            own["_last"] = value

    def descend(self, amount: Array) -> None:
        """Subtracts `amount` from the variable, which a transform then does not need."""
        if "var" in vars(self)["_values"]:
            self.var = self.var - amount
        else:
            self.update = -amount

    def skip_if(self, condition: Array) -> None:
        """Makes the assignments that follow do nothing when `condition` holds."""
        vars(self)["_skip"] = condition


@dataclass(frozen=True, eq=False)
class Rule:
    """A function `(step, hyperparameters..., *, flags...)` with what the runners must know."""

    apply: Callable[..., None]
    slots: tuple[str, ...]
    flags: frozenset[str]
    kinds: str
    reads_var: bool
    staged: bool
    limits: Callable[..., Limits]
    usual: Mapping[str, float]

    def settings(
        self, op: str, given: Mapping[str, Any], allow_complex: bool
    ) -> tuple[Flags, dict[str, Any]]:
        """Checks an op's flags and hyperparameters, and returns them apart."""
        flags = {key: checks.flag(op, key, x) for key, x in given.items() if key in self.flags}
        limits = self.limits(**flags)
        return tuple(flags.items()), {
            key: checks.scalar(op, key, x, limits.get(key), allow_complex=allow_complex)
            for key, x in given.items()
            if key not in flags
        }

    def step(
        self,
        flags: Flags,
        hypers: Mapping[str, Any],
        state: Sequence[Array],
        grad: Array,
        in_place: bool = False,
    ) -> tuple[Array, ...]:
        """`evaluate` for an op, whose state is the variable and then the slots."""
        names = "var", *self.slots
        new = self.evaluate(
            flags, dict(zip(names, state, strict=True), grad=grad), hypers, in_place
        )
        return tuple(new[name] for name in names)

    def evaluate(
        self, flags: Flags, arrays: Mapping[str, Array], hypers: Mapping[str, Any], in_place: bool
    ) -> dict[str, Array]:
        """One step on `arrays`, computed wide and rounded once.

        The result has the new slots, and the new `var`. If the arrays have `params` instead of
        `var`, or neither, it has the `update` to add. `in_place` orders the work for big arrays.
        """
        dtype = jnp.result_type(*(wide(x.dtype) for x in arrays.values()))
        hypers = {key: jnp.asarray(x).astype(dtype) for key, x in hypers.items()}
        owner = next(arrays[key] for key in ("var", *self.slots, "params", "grad") if key in arrays)
        arrays = {key: shard_like(x, owner) for key, x in arrays.items()}
        outputs = ["var" if "var" in arrays else "update", *reversed(self.slots)]

        def run(inputs: Mapping[str, Array], hypers: Any, staged: bool) -> dict[str, Array]:
            values = {key: x.astype(dtype) for key, x in inputs.items()}
            if "params" in values:
                values["var"] = values["params"]
            self.apply(Step(values, staged), **hypers, **dict(flags))
            if "params" in values:
                values["update"] = values["var"] - values["params"]
            return {
                key: values[key].astype(arrays.get(key, arrays["grad"]).dtype) for key in outputs
            }

        def run_for_each_output(hypers: Any) -> dict[str, Array]:
            # A rounded slot is no use to the next loop, so each output starts again from the old
            # values. A slot feeds those listed after it, so the last is overwritten first.
            new, inputs = {}, arrays
            for key in outputs:
                new[key] = run(inputs, hypers, False)[key]
                inputs = {name: after(x, new[key]) for name, x in arrays.items()}
            return new

        if in_place and any(arrays[slot].dtype != dtype for slot in self.slots):
            return specialise(run_for_each_output, hypers, self.usual)
        return run(arrays, hypers, in_place and self.staged)


def rule(
    *slots: str,
    kinds: str = "f",
    reads_var: bool = False,
    staged: bool = False,
    limits: Callable[..., Limits] = lambda **flags: {},
    usual: Mapping[str, float] = {},
) -> Callable[[Callable[..., None]], Rule]:
    """Declares a rule. Its keyword-only parameters are static flags; the others are traced.

    Args:
        slots: Names of the slots, in the op's order.
        kinds: "f" for floating variables, "fc" if complex ones work too.
        reads_var: The rule assigns `var` instead of calling `descend`.
        staged: The rule reads a slot's old value after its first assignment, or needs the same
            intermediate twice, so its assignments must be kept apart and in order.
        limits: Given the flags, the ranges that the op enforces.
        usual: Values of hyperparameters at which the rule is much cheaper.
    """

    def declare(apply: Callable[..., None]) -> Rule:
        flags = frozenset(inspect.getfullargspec(apply).kwonlyargs)
        return Rule(apply, slots, flags, kinds, reads_var, staged, limits, usual)

    return declare
