"""The runner for Optax transforms: a rule with its slots and step count as state."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from . import checks
from .numerics import wide
from .rule import Flags, Rule
from .types import Tree

Derive = Callable[[dict[str, Array], Array], dict[str, Array]]

# Factories speak Optax's language and rules speak TensorFlow's.
_RULE_NAMES = {
    "learning_rate": "lr",
    "b1": "beta1",
    "b2": "beta2",
    "decay": "rho",
    "eps": "epsilon",
    "nesterov": "use_nesterov",
}


def transform(
    op: str,
    rule: Rule,
    state_type: Any,
    arguments: Mapping[str, Any],
    *,
    starts: Mapping[str, str] = {},
    limits: Mapping[str, checks.Limit] = {},
    derive: Derive | None = None,
) -> optax.GradientTransformation:
    """Builds the transform that a factory's `arguments` describe.

    Args:
        op: The factory's name.
        rule: The maths.
        state_type: A named tuple of `count` and the rule's slots.
        arguments: Hyperparameters or schedules of them, flags, and any `state_dtype`.
        starts: For each slot that does not start at 0, the argument that it starts at.
        limits: The ranges of arguments.
        derive: From the hyperparameters and the step's number (from 1), those that the rule takes.
            It keys the `jit` cache, so it must be a module-level function.
    """

    def number(name: str, value: Any) -> Any:
        # `inject_hyperparams` gives real numbers the dtype of complex parameters.
        value = value.real if isinstance(value, Array) and jnp.iscomplexobj(value) else value
        return checks.scalar(op, name, value, limits.get(name))

    given = dict(arguments)
    state_dtype = _state_dtype(op, given.pop("state_dtype", None))
    start = {slot: number(name, given.pop(name)) for slot, name in starts.items()}
    flags = tuple(
        (_RULE_NAMES.get(name, name), checks.flag(op, name, given.pop(name)))
        for name in list(given)
        if _RULE_NAMES.get(name, name) in rule.flags
    )
    given = {name: x if callable(x) else number(name, x) for name, x in given.items()}

    def init(params: Tree) -> Any:
        def full(value: Any, path: Any, param: Any) -> Array:
            param = checks.array(op, "params" + jax.tree_util.keystr(path), param, rule.kinds)
            dtype = state_dtype or param.dtype
            if checks.kind(param.dtype) == "c":
                dtype = jnp.promote_types(dtype, jnp.complex64)
            return jnp.full_like(param, value, dtype)

        slots = {
            slot: jax.tree.map_with_path(partial(full, start.get(slot, 0)), params)
            for slot in rule.slots
        }
        return state_type(count=jnp.zeros((), jnp.int32), **slots)

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        if params is None and rule.reads_var:
            wanted = "be passed to `update`, since this optimizer computes their new values"
            raise ValueError(checks.must(op, "params", wanted, None))
        if not isinstance(state, state_type):
            wanted = f"be the {state_type.__name__} from `init`"
            raise TypeError(checks.must(op, "state", wanted, type(state).__name__))
        for slot in state_type._field_defaults:  # These slots come with an option.
            absent = getattr(state, slot) is None
            if updates is not None and absent == (slot in rule.slots):
                found = f"one {'without' if absent else 'with'} `{slot}`"
                raise ValueError(checks.must(op, "state", "come from the same options", found))
        trees = {} if params is None else {"params": params}
        trees |= {slot: getattr(state, slot) for slot in rule.slots}
        structure, leaves = checks.aligned(op, "updates", updates, trees)
        arrays = [
            _checked(op, rule, state_dtype, path, grad, parts)
            for path, grad, parts in leaves
            if grad is not None
        ]
        hypers = {
            _RULE_NAMES.get(name, name): number(name, x(state.count)) if callable(x) else x
            for name, x in given.items()
        }
        count, stepped = _kernel(rule, flags, derive, state.count, arrays, hypers)
        stepped = iter(stepped)
        new = [parts if grad is None else next(stepped) for _, grad, parts in leaves]
        slots = {slot: structure.unflatten([leaf[slot] for leaf in new]) for slot in rule.slots}
        return structure.unflatten([leaf.get("update") for leaf in new]), state_type(count, **slots)

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))


def _state_dtype(op: str, dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    if isinstance(dtype, Array):  # A dtype is callable, so it was taken for a schedule.
        remedy = 'an array: give `inject_hyperparams` `static_args="state_dtype"`'
        raise TypeError(checks.must(op, "state_dtype", "be a dtype", remedy))
    dtype = jax.dtypes.canonicalize_dtype(checks.data_type(op, "state_dtype", dtype))
    if checks.kind(dtype) != "f":
        raise TypeError(checks.must(op, "state_dtype", "be a floating dtype", dtype))
    return dtype


def _checked(
    op: str, rule: Rule, state_dtype: np.dtype | None, path: str, grad: Any, parts: dict[str, Any]
) -> dict[str, Any]:
    """The arrays that the rule needs for one leaf."""
    arrays = {name: checks.array(op, name + path, x, rule.kinds) for name, x in parts.items()}
    # Slots in a dtype of their own say nothing about the parameter's.
    witness = arrays.get(
        "params", arrays[rule.slots[0]] if rule.slots and not state_dtype else None
    )
    if witness is None or getattr(grad, "dtype", None) == wide(witness.dtype):
        grad = checks.array(op, "updates" + path, grad, rule.kinds)
    else:
        grad = checks.operand(op, "updates" + path, grad, witness.dtype)
    for name, x in arrays.items():
        if x.shape != grad.shape:
            wanted = f"have the shape of `{name}{path}`, {x.shape}"
            raise ValueError(checks.must(op, "updates" + path, wanted, f"shape {grad.shape}"))
        if checks.kind(x.dtype) != checks.kind(grad.dtype):
            wanted = f"be real or complex like `{name}{path}`, which is {x.dtype}"
            raise TypeError(checks.must(op, "updates" + path, wanted, grad.dtype))
    if not rule.reads_var:
        arrays.pop("params", None)
    return {**arrays, "grad": grad}


@partial(jax.jit, static_argnums=(0, 1, 2))
def _kernel(
    rule: Rule,
    flags: Flags,
    derive: Derive | None,
    count: Array,
    leaves: list[dict[str, Array]],
    hypers: dict[str, Any],
) -> tuple[Any, Any]:
    count = jnp.asarray(optax.safe_increment(count))
    if derive:
        # In the precision of the step, so that `1 - beta` and `1 - beta**t` round alike.
        double = any(jnp.finfo(x.dtype).bits == 64 for x in jax.tree.leaves(leaves))
        dtype = jnp.float64 if double else jnp.float32
        hypers = {name: jnp.asarray(x).astype(dtype) for name, x in hypers.items()}
        hypers = derive(hypers, count.astype(dtype))
    return count, [rule.evaluate(flags, arrays, hypers, in_place=True) for arrays in leaves]
