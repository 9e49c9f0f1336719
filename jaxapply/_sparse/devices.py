"""Moves a step's `shard_map`s to the outside, so that the whole step is one device's program.

The stages then see the lookups and the `psum`s that those hid. What lay around them, such as the
optimizer, runs on each device alike, as it would for a table that all of them hold.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from .._core import rounding
from .._jaxpr import (
    Equation,
    Flat,
    Var,
    at_the_line_of,
    bind_anywhere,
    body,
    evaluate,
    loop_parts,
    nested,
    opened,
    shape,
)
from .profit import SMALLEST_TABLE
from .rules import rule_of
from .rules.rule import is_numeric
from .sharding import is_split

T = TypeVar("T")
WHOLE = PartitionSpec()
_LOGS = "debug_callback", "debug_print"
_NOT_TO_REPEAT = "shard_map", "io_callback", *_LOGS


@dataclass(frozen=True)
class PerDevice:
    """A step as one `shard_map`.

    Attributes:
        jaxpr: One device's program.
        types: Those of the whole step's arguments.
        options: The mesh and the other keywords of `jax.shard_map`, apart from the specs.
    """

    jaxpr: Any
    types: Sequence[Any]
    in_specs: Sequence[PartitionSpec]
    out_specs: Sequence[PartitionSpec]
    options: dict[str, Any]

    def on_each_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        """`function` on each device, of arguments that may be split in any way."""
        mesh = self.options["mesh"]
        on_each = jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, **self.options)

        def split(spec: PartitionSpec, tree: Any) -> Any:
            return jax.sharding.reshard(tree, NamedSharding(mesh, spec))

        if not mesh.explicit_axes:
            return on_each
        return lambda *arguments: on_each(*jax.tree.map(split, in_specs, arguments))

    def replicated(self, tree: T) -> T:
        """The arrays of a tree, each whole on every device."""
        mesh = self.options["mesh"]
        place = jax.sharding.reshard if mesh.explicit_axes else lax.with_sharding_constraint
        return place(tree, NamedSharding(mesh, WHOLE))

    def inside(self, function: Callable[..., T]) -> T:
        """What `function` returns for a device's arguments, which must hold no tracer."""
        found = []
        in_specs = tuple(self.in_specs)
        on_each = self.on_each_device(lambda *x: found.append(function(*x)), in_specs, None)
        jax.make_jaxpr(on_each)(*self.types)
        return found[0]

    def parts(self, spec: PartitionSpec) -> int:
        """Into how many parts a spec splits the first axis."""
        return math.prod(self.options["mesh"].shape[x] for x in first_axes(spec))


def first_axes(spec: PartitionSpec) -> tuple[str, ...]:
    """The axes of a mesh over which a spec splits an array's first axis."""
    return tuple(jax.tree.leaves(tuple(spec)[:1]))


class _UnfitError(Exception):
    """The step has something that cannot run on each device alike, such as a large split array."""


def per_device(jaxpr: Any) -> PerDevice | None:
    """The step as one `shard_map`, if it has some that agree, and all else can run beside them."""
    maps = [x for x in nested(opened(jaxpr)[0].eqns) if x.primitive.name == "shard_map"]
    options = [_options(x) for x in maps]
    ends = *opened(jaxpr)[0].invars, *opened(jaxpr)[0].outvars
    if not maps or any(x != options[0] for x in options) or not _are_arrays(ends):
        return None
    if options[0]["axis_names"] != set(options[0]["mesh"].axis_names):
        return None
    flat = Flat(jaxpr, _body_unless_a_rounding)
    in_specs = [_spec_in_all_uses(flat, x) for x in flat.inputs]
    out_specs: list[PartitionSpec] = []

    def program(*arguments: Array) -> list[Array]:
        results = _run(flat, [_Held(*x) for x in zip(arguments, in_specs, strict=True)])
        out_specs.extend(x.spec for x in results)
        return [x.value for x in results]

    pairs = zip(flat.inputs, in_specs, strict=True)
    if any(is_split(x) and _is_large(x.aval) and not any(spec) for x, spec in pairs):
        return None
    step = PerDevice(None, jaxpr.in_avals, in_specs, out_specs, options[0])
    try:
        return replace(step, jaxpr=step.inside(jax.make_jaxpr(program)))
    except _UnfitError:
        return None


def _are_arrays(variables: Sequence[Var]) -> bool:
    return all(isinstance(x.aval, jax.core.ShapedArray) for x in variables)


def _options(shard_map: Equation) -> dict[str, Any]:
    params = shard_map.params
    axes = set(params["newly_manual_axes"])
    return {"mesh": params["mesh"], "axis_names": axes, "check_vma": params["check_vma"]}


def _body_unless_a_rounding(equation: Equation) -> Any:
    return None if equation.params.get("name") == rounding.NAME else body(equation)


def _is_large(x: Any) -> bool:
    return x.size >= SMALLEST_TABLE and jnp.issubdtype(x.dtype, jnp.inexact)


def _spec_in_all_uses(flat: Flat, argument: Var) -> PartitionSpec:
    """How an argument is split, if only `shard_map`s use it and they agree, or else `WHOLE`."""
    specs = {
        equation.params["in_specs"][i] if equation.primitive.name == "shard_map" else WHOLE
        for equation in flat.equations
        for i, x in enumerate(equation.invars)
        if x is argument
    }
    is_returned = argument in flat.outputs
    if not specs and is_returned and is_numeric(argument):
        return argument.aval.sharding.spec
    return specs.pop() if len(specs) == 1 and not is_returned else WHOLE


class _Held(NamedTuple):
    """A device's part of a value, and how the whole is split."""

    value: Any
    spec: PartitionSpec = WHOLE

    def under(self, spec: PartitionSpec) -> Any:
        """The device's part of the value when that is split by another spec."""
        if _entries(spec) == _entries(self.spec):
            return self.value
        x = self.value
        for axis, names in _entries(self.spec).items():
            x = lax.all_gather(x, names, axis=axis, tiled=True, to="invarying")
        if _entries(self.spec) and _is_large(x):
            raise _UnfitError
        for axis, names in _entries(spec).items():
            size = x.shape[axis] // lax.axis_size(names)
            x = lax.dynamic_slice_in_dim(x, lax.axis_index(names) * size, size, axis)
        return x


def _entries(spec: PartitionSpec) -> dict[int, Any]:
    return {axis: names for axis, names in enumerate(spec) if names}


def _run(flat: Flat, arguments: Sequence[_Held]) -> list[_Held]:
    """One device's results of a program that was traced for the whole mesh."""
    held = {var: _Held(x) for var, x in flat.constants.items()}
    held.update(zip(flat.inputs, arguments, strict=True))
    for equation in flat.equations:
        operands, params = [held[x] for x in equation.invars], equation.params
        with at_the_line_of(equation):
            if equation.primitive.name == "shard_map":
                parts = map(_Held.under, operands, params["in_specs"])
                results = map(_Held, evaluate(params["jaxpr"], *parts), params["out_specs"])
            else:
                results = map(_Held, _on_each_device(equation, [x.under(WHOLE) for x in operands]))
        held.update(zip(equation.outvars, results, strict=True))
    return [held[x] for x in flat.outputs]


def _run_whole(jaxpr: Any, *operands: Any) -> list[Any]:
    results = _run(Flat(jaxpr, _body_unless_a_rounding), [_Held(x) for x in operands])
    return [x.under(WHOLE) for x in results]


def _on_each_device(equation: Equation, operands: list[Any]) -> Sequence[Any]:
    """The results of an equation that every device computes alike."""
    name = equation.primitive.name
    if loop := loop_parts(equation, operands):
        count = len(loop.starts)

        def one_round(carried: list[Any], slices: list[Any]) -> Any:
            results = _run_whole(loop.body, *loop.constants, *carried, *slices)
            return results[:count], results[count:]

        if loop.is_batched:
            raise _UnfitError
        ends, stacked = loop.run(
            one_round,
            loop.starts,
            loop.stacked,
            goes_on=lambda carried: _run_whole(loop.test, *loop.test_constants, *carried)[0],
        )
        return [*ends, *(stacked or ())]
    if name == "cond" and not equation.params.get("branches_platforms"):
        branches = [partial(_run_whole, x) for x in equation.params["branches"]]
        return lax.switch(operands[0], branches, *operands[1:])
    if body(equation) is not None:  # Our own rounding, which the analysis knows by its name.
        return jax.jit(rounding.named(partial(_run_whole, body(equation))))(*operands)
    if name in _LOGS and not equation.params.get("partitioned"):
        return _on_the_first_device(equation, operands)
    if any(x.primitive.name in _NOT_TO_REPEAT for x in nested([equation])):
        raise _UnfitError
    if rule_of(equation).is_copy and shape(equation.outvars[0]) == shape(equation.invars[0]):
        return operands
    return bind_anywhere(equation, *operands)


def _on_the_first_device(log: Equation, operands: list[Any]) -> Sequence[Any]:
    """Prints or calls back once for the whole mesh, as the step did."""
    device = lax.axis_index(jax.sharding.get_abstract_mesh().manual_axes)
    return lax.cond(device == 0, lambda: bind_anywhere(log, *operands), list)
