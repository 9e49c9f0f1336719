"""The runner for `apply_*`: a rule on whole arrays, or on pytrees of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from . import checks
from .launch import InPlace, caller, launch
from .rule import Flags, Rule


def dense(op: str, rule: Rule, arguments: Mapping[str, Any], gradient: str = "grad") -> Any:
    """Runs `rule` on an op's `arguments`; returns the variable, or a tuple of it and the slots."""
    given = dict(arguments)
    del given["use_locking"]
    trees = {name: given.pop(name) for name in ("var", *rule.slots)}
    op = caller(op, trees["var"])
    gradients = given.pop(gradient)
    if gradients is None:
        raise TypeError(checks.must(op, gradient, "be an array or a pytree of arrays", None))

    def step(leaves: list[Any]) -> list[Any]:
        states, grads = [], []
        for path, grad, parts in leaves:
            if type(parts["var"]) in (list, tuple) and not checks.is_literal(parts["var"]):
                wanted = f"be a sequence of arrays, as `var{path}` is"
                raise ValueError(checks.must(op, gradient + path, wanted, "one array"))
            var = checks.array(op, "var" + path, parts["var"], rule.kinds)
            like = var.dtype, var.shape
            slots = [checks.operand(op, name + path, parts[name], *like) for name in rule.slots]
            states.append((var, *slots))
            grads.append(checks.operand(op, gradient + path, grad, *like))
        all_complex = all(checks.kind(state[0].dtype) == "c" for state in states)
        flags, hypers = rule.settings(op, given, all_complex)
        return launch(_kernel, (rule, flags), states, grads, hypers)

    if isinstance(trees["var"], (Array, np.ndarray, InPlace)):
        # Walking a tree would be a third of an eager call.
        (results,) = step([("", gradients, trees)])
    else:
        structure, leaves = checks.aligned(op, gradient, gradients, trees, literals=True)
        stepped = iter(step([leaf for leaf in leaves if leaf[1] is not None]))
        new = [tuple(old.values()) if grad is None else next(stepped) for _, grad, old in leaves]
        results = tuple(structure.unflatten([leaf[i] for leaf in new]) for i in range(len(trees)))
    return results if rule.slots else results[0]


def _kernel(
    rule: Rule, flags: Flags, states: list[Any], grads: list[Array], hypers: dict[str, Any]
) -> list[Any]:
    return [
        rule.step(flags, hypers, state, grad, in_place=True)
        for state, grad in zip(states, grads, strict=True)
    ]
