"""The runner for `apply_*`: a rule on whole arrays, or on pytrees of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from .._native import fuse
from . import checks, shortcut
from .call import Call
from .rule import Flags, Rule


def dense(op: str, rule: Rule, *state: Any, **arguments: Any) -> Any:
    """Steps `state`, the variable and its slots. Returns a tuple of them, or the variable alone."""
    if isinstance(state[0], (Array, np.ndarray)):  # Walking a tree is a third of an eager call.
        new = tuple(shortcut.run(op, dense_call, rule, state, arguments))
        return new if rule.slots else new[0]
    name, gradients = _pop_gradient(op, arguments)
    trees = dict(zip(("var", *rule.slots), state, strict=True))
    structure, leaves = checks.aligned(op, name, gradients, trees, literals=True)
    moving = [(path, grad, [*old.values()]) for path, grad, old in leaves if grad is not None]
    stepped = iter(_call(op, rule, name, moving, arguments).run())
    parts = [[*old.values()] if grad is None else next(stepped) for _, grad, old in leaves]
    new = tuple(structure.unflatten([part[i] for part in parts]) for i in range(len(state)))
    return new if rule.slots else new[0]


def dense_call(op: str, rule: Rule, *state: Any, **arguments: Any) -> Call:
    """The checked step on one variable and its slots."""
    name, grad = _pop_gradient(op, arguments)
    return _call(op, rule, name, [("", grad, state)], arguments)


def _pop_gradient(op: str, arguments: dict[str, Any]) -> tuple[str, Any]:
    name = "delta" if "delta" in arguments else "grad"
    if arguments[name] is None:
        raise TypeError(checks.must(op, name, "be an array or a pytree of arrays", None))
    return name, arguments.pop(name)


def _call(
    op: str,
    rule: Rule,
    gradient: str,
    leaves: Sequence[tuple[str, Any, Sequence[Any]]],
    settings: Mapping[str, Any],
) -> Call:
    states, grads = [], []
    for path, grad, (var, *slots) in leaves:
        if type(var) in (list, tuple) and not checks.is_literal(var):
            wanted = f"be a sequence of arrays, as `var{path}` is"
            raise ValueError(checks.must(op, gradient + path, wanted, "one array"))
        var = checks.array(op, "var" + path, var, rule.kinds)
        like = var.dtype, var.shape
        named = zip(rule.slots, slots, strict=True)
        states.append((var, *[checks.operand(op, name + path, x, *like) for name, x in named]))
        grads.append(checks.operand(op, gradient + path, grad, *like))
    all_complex = all(checks.kind(state[0].dtype) == "c" for state in states)
    flags, hypers = rule.settings(op, settings, all_complex)
    return Call(_kernel, (rule, flags), states, (grads, hypers))


def _kernel(
    rule: Rule, flags: Flags, states: list[Any], grads: list[Array], hypers: dict[str, Any]
) -> list[Any]:
    def step(states: list[Any]) -> list[Any]:
        return [rule.step(flags, hypers, *leaf) for leaf in zip(states, grads, strict=True)]

    return fuse(step, states) if rule.slots else step(states)  # XLA makes one pass for one result.
