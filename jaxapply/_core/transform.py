"""The runner for Optax transforms: a rule with its slots and step count as state."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from .._native import fuse_with_extras
from . import checks
from .numerics import scalar_dtype, wide
from .rounding import is_half
from .rule import Flags, Rule
from .types import DType, Tree

Derive = Callable[..., dict[str, Array]]


class Transform(optax.GradientTransformationExtraArgs):
    """One of our transforms.

    Attributes:
        learning_rate: Its checked number or schedule.
        as_in_tensorflow: The same transform, but for TensorFlow's square of a complex gradient.
    """

    learning_rate: Any
    as_in_tensorflow: "Transform"


def per_row(param: Any, value: Any, dtype: Any, *trailing: int) -> Array:
    """An array of `value` with one entry for each row of `param`, split as those rows are."""
    traced = isinstance(param, jax.core.Tracer)
    sharding = getattr(jax.typeof(param) if traced else param, "sharding", None)
    rows = None
    if isinstance(sharding, NamedSharding) and (sharding.mesh.explicit_axes or not traced):
        rows = sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:1]))
    return jax.lax.full((*param.shape[:1], *trailing), value, dtype, sharding=rows)


def hyper(op: str, name: str, value: Any, limit: checks.Limit | None = None) -> Any:
    """A factory's argument, checked: a number now, and a schedule at each step."""
    if callable(value):
        return lambda count: _real(op, name, value(count), limit)
    return number(op, name, value, limit)


def number(op: str, name: str, value: Any, limit: checks.Limit | None = None) -> Any:
    """A factory's argument that cannot be a schedule, checked."""
    # A rate needs few digits, but bfloat16 makes 1 of a decay of 0.999, and float16 0 of 1e-8.
    if isinstance(value, Array) and is_half(value) and name != "learning_rate":
        wanted = "be at least float32 (give `inject_hyperparams` `hyperparam_dtype=jnp.float32`)"
        raise TypeError(checks.must(op, name, wanted, value.dtype))
    return _real(op, name, value, limit)


def _real(op: str, name: str, value: Any, limit: checks.Limit | None) -> Any:
    # `inject_hyperparams` gives real numbers the dtype of complex parameters.
    value = value.real if isinstance(value, Array) and jnp.iscomplexobj(value) else value
    return checks.scalar(op, name, value, limit)


def value_at(setting: Any, count: Array) -> Any:
    """A number or a schedule, for the step that follows `count` finished ones."""
    return setting(count) if callable(setting) else setting


def check_params(op: str, params: Tree, reason: str) -> None:
    """Refuses a call of `update` without the parameters."""
    if params is None:
        raise ValueError(checks.must(op, "params", f"be passed to `update`, since {reason}", None))


def check_real(op: str, name: str, value: Any, kinds: str = "f") -> None:
    """Refuses a complex value, with the remedy, unless "c" is among the `kinds` that work."""
    if "c" not in kinds and jnp.issubdtype(
        getattr(value, "dtype", type(value)), np.complexfloating
    ):
        wanted = "be real (wrap the optimizer in `optax.contrib.split_real_and_imaginary`)"
        raise TypeError(checks.must(op, name, wanted, jnp.result_type(value)))


def check_state(op: str, state: Any, state_type: type) -> None:
    """Refuses the state of another optimizer."""
    if not isinstance(state, state_type):
        wanted = f"be the {state_type.__name__} from `init`"
        raise TypeError(checks.must(op, "state", wanted, type(state).__name__))


def transform(
    op: str,
    rule: Rule,
    state_type: Any,
    learning_rate: Any,
    *,
    state_dtype: DType = None,
    starts: Mapping[str, Any] = {},
    derive: Derive | None = None,
    **settings: Any,
) -> optax.GradientTransformation:
    """Builds the transform for a factory.

    Args:
        op: The factory's name.
        rule: The maths.
        state_type: A named tuple of `count` and the rule's slots.
        learning_rate: The rule's `lr`: a number or a schedule.
        state_dtype: The dtype of the slots; by default the parameters', but at least float32.
        starts: The first value of each slot that does not start at 0.
        derive: From the step's number (from 1) and the hyperparameters, those that the rule takes.
            It keys the `jit` cache, so it must be a module-level function.
        settings: The rule's flags, and its hyperparameters or schedules of them. Pass one through
            `hyper` first if the factory has another name for it.
    """
    slot_dtype = _state_dtype(op, state_dtype)
    flags = rule.checked_flags(op, settings)
    limits = rule.limits(**dict(flags))
    given = {"lr": hyper(op, "learning_rate", learning_rate, limits.get("lr"))} | {
        key: hyper(op, key, x, limits.get(key))
        for key, x in settings.items()
        if key not in rule.flags
    }

    def init(params: Tree) -> Any:
        def full(value: Any, path: Any, param: Any) -> Array:
            if _has_no_gradient(param):
                return jnp.zeros_like(param)  # As in Optax, so that each slot mirrors `params`.
            name = "params" + jax.tree_util.keystr(path)
            check_real(op, name, param, rule.kinds)
            param = checks.template(op, name, param, rule.kinds)
            dtype = slot_dtype or wide(jax.dtypes.canonicalize_dtype(param.dtype))
            if checks.kind(param.dtype) == "c":
                dtype = jnp.promote_types(dtype, jnp.complex64)
            if rule.rowwise:
                return per_row(param, value, wide(dtype))
            return jnp.full_like(param, value, dtype)

        slots = {
            slot: jax.tree.map_with_path(partial(full, starts.get(slot, 0)), params)
            for slot in rule.slots
        }
        return state_type(count=jnp.zeros((), jnp.int32), **slots)

    def update(
        rule: Rule, /, updates: Tree, state: Any, params: Tree = None, **_: Any
    ) -> tuple[Tree, Any]:
        if rule.reads_var:
            check_params(op, params, "this optimizer computes their new values")
        check_state(op, state, state_type)
        for slot in state_type._field_defaults:  # These slots come with an option.
            absent = getattr(state, slot) is None
            if updates is not None and absent == (slot in rule.slots):
                found = f"one {'without' if absent else 'with'} `{slot}`"
                raise ValueError(checks.must(op, "state", "come from the same options", found))
        trees = {} if params is None else {"params": params}
        trees |= {slot: getattr(state, slot) for slot in rule.slots}
        structure, leaves = checks.aligned(op, "updates", updates, trees)
        arrays = [
            _checked(op, rule, slot_dtype, path, grad, parts)
            for path, grad, parts in leaves
            if grad is not None
        ]
        hypers = {name: value_at(x, state.count) for name, x in given.items()}
        count, stepped = _kernel(rule, flags, derive, state.count, arrays, hypers)
        stepped = iter(stepped)
        new = [
            parts
            if grad is None
            else dict(zip(("update", *rule.slots), next(stepped), strict=True))
            for _, grad, parts in leaves
        ]
        slots = {slot: structure.unflatten([leaf[slot] for leaf in new]) for slot in rule.slots}
        return structure.unflatten([leaf.get("update") for leaf in new]), state_type(count, **slots)

    result = Transform(init, partial(update, rule.by_magnitude))
    result.as_in_tensorflow = Transform(init, partial(update, rule))
    result.learning_rate = result.as_in_tensorflow.learning_rate = given["lr"]
    return result


def _state_dtype(op: str, dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    if isinstance(dtype, Array):  # A dtype is callable, so it was taken for a schedule.
        remedy = 'an array: give `inject_hyperparams` `static_args="state_dtype"`'
        raise TypeError(checks.must(op, "state_dtype", "be a dtype", remedy))
    dtype = jax.dtypes.canonicalize_dtype(checks.data_type(op, "state_dtype", dtype))
    if dtype not in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64):
        wanted = "be a floating dtype of 16, 32 or 64 bits"
        raise TypeError(checks.must(op, "state_dtype", wanted, dtype))
    return dtype


def _has_no_gradient(param: Any) -> bool:
    """Whether this leaf holds integers, booleans or random keys."""
    dtype = getattr(param, "dtype", type(param))
    return any(jnp.issubdtype(dtype, x) for x in (jnp.integer, jnp.bool_, jax.dtypes.prng_key))


def _checked(
    op: str, rule: Rule, state_dtype: np.dtype | None, path: str, grad: Any, parts: dict[str, Any]
) -> tuple[Any, list[Any], Any]:
    """The variable, if the rule reads it, the slots and the gradient of one leaf."""
    check_real(op, "updates" + path, grad, rule.kinds)
    arrays = {name: checks.array(op, name + path, x, rule.kinds) for name, x in parts.items()}
    # Slots say nothing about the parameter's dtype if they have their own, or may be wider.
    telling = rule.slots and not (state_dtype or rule.rowwise or is_half(grad))
    witness = arrays.get("params", arrays[rule.slots[0]] if telling else None)
    if witness is None or getattr(grad, "dtype", None) == wide(witness.dtype):
        grad = checks.array(op, "updates" + path, grad, rule.kinds)
    else:
        grad = checks.operand(op, "updates" + path, grad, witness.dtype)
    for name, x in arrays.items():
        if x.shape != (grad.shape[:1] if rule.rowwise and name != "params" else grad.shape):
            wanted = f"have the shape of `{name}{path}`, {x.shape}"
            raise ValueError(checks.must(op, "updates" + path, wanted, f"shape {grad.shape}"))
        if checks.kind(x.dtype) != checks.kind(grad.dtype):
            wanted = f"be real or complex like `{name}{path}`, which is {x.dtype}"
            raise TypeError(checks.must(op, "updates" + path, wanted, grad.dtype))
    return arrays["params"] if rule.reads_var else None, [arrays[x] for x in rule.slots], grad


@partial(jax.jit, static_argnums=(0, 1, 2))
def _kernel(
    rule: Rule,
    flags: Flags,
    derive: Derive | None,
    count: Array,
    leaves: list[tuple[Array | None, list[Array], Array]],
    hypers: dict[str, Any],
) -> tuple[Any, Any]:
    count = jnp.asarray(optax.safe_increment(count))
    if derive:
        # In the precision of the step, so that `1 - beta` and `1 - beta**t` round alike.
        dtype = scalar_dtype(leaves)
        hypers = {name: jnp.asarray(x).astype(dtype) for name, x in hypers.items()}
        hypers = derive(count.astype(dtype), **hypers)

    def step(slots: list[list[Array]]) -> tuple[list[Any], list[Array]]:
        pairs = zip(leaves, slots, strict=True)
        new = [rule.update(flags, hypers, var, old, grad) for (var, _, grad), old in pairs]
        return [x[1:] for x in new], [x[0] for x in new]

    # Optax adds the update in a second pass, and XLA can fuse its loops with the rest of a chain.
    # So a native loop pays only where XLA would copy, as it does when a stored slot is rounded.
    old = [slots for _, slots, _ in leaves]
    copies = rule.entangled or any(x.dtype != wide(x.dtype) for x in jax.tree.leaves(old))
    slots, updates = fuse_with_extras(step, old) if copies else step(old)
    return count, [(update, *new) for update, new in zip(updates, slots, strict=True)]
