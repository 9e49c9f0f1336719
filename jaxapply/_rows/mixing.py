"""Judges from its trace whether an optimizer's step would change with the rows that it cannot see.

The step is traced on tables of a height that no other axis has, so shapes show where rows are.
A walk through the trace follows what the rows outside the batch would hold: their gradient is 0,
and their weights and slots may be anything. A sum over rows is right if they would add 0 to it.
"""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._core.types import Tree
from .state import sized_by_height

_PRIME = 104_723  # An axis runs over rows if its length is a multiple of this.
_JUDGED: WeakKeyDictionary[Any, dict[Any, bool]] = WeakKeyDictionary()

_REMEDY = "Use `optax.partition` to keep that transform off the tables, or take dense steps."
_REDUCES = (
    "reduces weights, slots or updates made from them over the rows of a table, "
    "but sees only the batch's rows (a norm of the gradient is fine, so clip first in a chain)"
)
_CROSSES = "applies `{}` across the rows of a table, but sees only the batch's, in another order"
_NOISE = "draws noise for a whole table, but rows outside the batch get none"
_HEIGHT = "depends on the height of a table, as a mean does, but sees only the batch's rows"
_UNTRACED = "holds or is passed an array as tall as a table, so its step cannot be checked"
_SAM = "is SAM, which moves the rows of one batch and would move those of another back"

_COPIES = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose"}
_IDEMPOTENT = {"reduce_and", "reduce_or", "reduce_max", "reduce_min"}
_WINDOWS = ("conv_general_dilated", "fft", "reduce_window")
_NUMPY = {
    **{x: x for x in ("abs", "add", "conj", "imag", "log1p", "real", "sign", "sqrt", "square")},
    **{"sub": "subtract", "mul": "multiply", "neg": "negative", "pow": "power", "tanh": "tanh"},
    **{"max": "maximum", "min": "minimum", "eq": "equal", "ne": "not_equal", "not": "invert"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"and": "bitwise_and", "or": "bitwise_or"},
}


class _Value(NamedTuple):
    """What the walk knows of an array."""

    formula: int  # A hash of the operations and constants that made it, whatever their shapes.
    absent: Any = None  # The number that it holds for rows outside the batch, if that is known.
    fault: str = ""  # Why it would differ in a dense step, if it would.


def warn_if_rows_mix(
    tx: optax.GradientTransformation,
    grads: Tree,
    small: Tree,
    heights: Mapping[int, int],
    extra_args: Mapping[str, Any],
) -> bool:
    """Warns, once for each `tx` and model, if the rows outside a batch would change its step.

    Returns whether the step is known to be right. Only shapes and dtypes are read.
    The first call with these shapes traces `tx` twice, or more often if its step changes with a
    table's height, and later ones look up the verdict. A label or mask chosen by size is refused.

    Args:
        tx: The optimizer.
        grads: The gradient with respect to `small`, which may have `None` for a leaf.
        small: The parameters with their tables cut down, such as `rows.params`.
        heights: The full height of each table, by its position in `jax.tree.leaves(small)`.
        extra_args: The keywords for `tx.update`.
    """
    judged: dict[Any, bool] = {}
    with contextlib.suppress(TypeError):  # Not every callable can be a weak key.
        judged = _JUDGED.setdefault(tx.update, judged)
    leaves = jax.tree.leaves(small)
    batch = {key: len(leaves[key]) for key in heights}
    model = jax.tree.structure(grads), *heights.items(), *extra_args
    if not heights or model in judged:
        return False
    if (case := (*model, *batch.values())) not in judged:  # Another length may fare differently.
        fault = _fault(partial(_trace, tx, grads, small, extra_args), batch, heights)
        if fault:
            message = f"update_rows: `tx` {fault}. The result may differ from a dense step's."
            warnings.warn(f"{message} {_REMEDY}", stacklevel=3)
        judged[model if fault else case] = fault == ""
    return judged.get(case, False)


def _fault(
    step_at: Callable[..., _Value], batch: dict[int, int], full: Mapping[int, int]
) -> str | None:
    actual = step_at(batch)
    if actual.fault == _UNTRACED:  # It runs only eagerly, or the real step is about to say why not.
        return None
    tall = step_at(dict.fromkeys(full, _PRIME * (max(full.values()) // _PRIME + 1)))
    if actual.formula == tall.formula or actual.formula == step_at(full).formula:
        return tall.fault
    # Arithmetic on the height changes with every row that is added, and a choice by size does not.
    if actual.formula == step_at({key: n + 1 for key, n in batch.items()}).formula:
        raise sized_by_height()
    return tall.fault or _HEIGHT


def _trace(tx: Any, grads: Tree, small: Tree, extra: Any, heights: Mapping[int, int]) -> _Value:
    """All that a step returns, as one value, with the tables at these heights."""
    structure: Any = jax.tree.structure(small)
    keys = structure.unflatten(range(structure.num_leaves))

    def resized(x: Any, key: int) -> Any:
        if x is None:
            return None
        shape = (heights[key], *np.shape(x)[1:]) if key in heights else np.shape(x)
        return jax.ShapeDtypeStruct(shape, jnp.result_type(x))

    try:
        grads, params = (
            jax.tree.map(resized, x, keys, is_leaf=lambda x: x is None) for x in (grads, small)
        )
        state = jax.eval_shape(tx.init, params)
        jaxpr = jax.make_jaxpr(lambda *x: tx.update(*x, **extra))(grads, state, params).jaxpr
    except Exception:
        return _Value(0, fault=_UNTRACED)
    for node in jax.tree.leaves(state, lambda x: isinstance(x, optax.contrib.SAMState)):
        if isinstance(node, optax.contrib.SAMState) and _on_rows(*jax.tree.leaves(node.cache)):
            return _Value(0, fault=_SAM)  # Each of its steps is right, so no trace shows this.
    zeros = {i for i, x in enumerate(jax.tree.leaves(grads)) if _on_rows(x)}
    inputs = [_Value(i, 0 if i in zeros else None) for i in range(len(jaxpr.invars))]
    return _merge(_walk(jaxpr, inputs))


def _walk(jaxpr: Any, inputs: Sequence[_Value]) -> list[_Value]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> _Value:
        if hasattr(var, "val") and not var.aval.shape:
            return _Value(hash(np.asarray(var.val).tobytes()), np.asarray(var.val))
        return _Value(-1) if hasattr(var, "val") else known.get(var, _Value(-1))

    for eqn in jaxpr.eqns:
        known |= zip(eqn.outvars, _evaluate(eqn, [read(x) for x in eqn.invars]), strict=True)
    return [read(x) for x in jaxpr.outvars]


def _evaluate(eqn: Any, inputs: list[_Value]) -> list[_Value]:
    name = eqn.primitive.name
    if name in _COPIES:
        return [inputs[0]._replace(absent=_typed(inputs[0].absent, eqn))]
    params = (y for x in eqn.params.values() for y in (x if isinstance(x, tuple) else [x]))
    bodies = [getattr(x, "jaxpr", x) for x in params if hasattr(x, "eqns")]
    shapes = [x.aval.shape for x in eqn.invars[name == "cond" :]]
    called = bodies and shapes == [x.aval.shape for x in bodies[0].invars]
    if called and name not in ("scan", "while"):
        index, operands = (inputs[:1], inputs[1:]) if name == "cond" else ([], inputs)
        results = zip(*(_walk(body, operands) for body in bodies), strict=True)
        return [_merge([*x, *index])._replace(absent=_common(x)) for x in results]

    # Nothing is known of the values that go round a loop.
    inner = [y for x in bodies for y in _walk(x, [_Value(-1)] * len(x.invars))]
    result = _merge([_Value(hash(name)), *inputs, *inner])
    if _across_rows(eqn):
        result = result._replace(fault=result.fault or _fault_across_rows(name, inputs))
    elif not bodies:
        result = result._replace(absent=_typed(_absent(name, inputs, eqn.params), eqn))
    return [result] * len(eqn.outvars)


def _across_rows(eqn: Any) -> bool:
    """Whether an element of the result depends on other rows than its own, or on their order."""
    name, params = eqn.primitive.name, eqn.params
    inputs, outputs = ([x.aval for x in side] for side in (eqn.invars, eqn.outvars))
    if name == "random_bits":
        return _on_rows(*outputs)
    if name == "dot_general":
        axes = params["dimension_numbers"][0][0]
    elif name == "scan":
        return _is_height(params["length"])
    else:
        named = [params.get(x) for x in ("axes", "axis", "dimension", "dimensions")]
        axes = [] if name == "stack" else [x for x in jax.tree.leaves(named) if isinstance(x, int)]
    if any(_is_height((inputs or outputs)[0].shape[axis]) for axis in axes):
        return True
    loses_rows = name != "while" and not all(map(_on_rows, outputs))
    return _on_rows(*inputs) and (loses_rows or name.startswith(_WINDOWS))


def _fault_across_rows(name: str, inputs: list[_Value]) -> str:
    if name in ("reduce_sum", "dot_general"):
        return "" if any(x.absent == 0 for x in inputs) else _REDUCES
    if name in _IDEMPOTENT:  # A small table has a row of padding, which stands for all the rest.
        return _REDUCES if inputs[0].absent is None else ""
    return _NOISE if name == "random_bits" else _CROSSES.format(name)


def _absent(name: str, inputs: list[_Value], params: Mapping[str, Any]) -> Any:
    """An operation's result for the rows outside the batch, which are taken to stay finite."""
    absent = [x.absent for x in inputs]
    if name in ("mul", "and", "dot_general") and 0 in absent:
        return 0
    if name in ("div", "reduce_sum") or (name == "integer_pow" and params["y"] > 0):
        return 0 if absent[0] == 0 else None
    if name == "is_finite" or (name == "ne" and inputs[0].formula == inputs[1].formula):
        return name == "is_finite"
    if name == "select_n":
        return _common(inputs[1:]) if absent[0] is None else absent[1 + int(absent[0])]
    if name in _IDEMPOTENT:
        return absent[0]
    if name in _NUMPY and all(x is not None for x in absent):
        with np.errstate(all="ignore"):
            return getattr(np, _NUMPY[name])(*absent)
    return None


def _typed(number: Any, eqn: Any) -> Any:
    return None if number is None else np.asarray(number).astype(eqn.outvars[0].aval.dtype)


def _merge(values: Sequence[_Value]) -> _Value:
    formula = values[0].formula if len(values) == 1 else hash(tuple(x.formula for x in values))
    return _Value(formula, fault=next((x.fault for x in values if x.fault), ""))


def _common(values: Sequence[_Value]) -> Any:
    return values[0].absent if all(x.absent == values[0].absent for x in values) else None


def _on_rows(*arrays: Any) -> bool:
    return any(_is_height(n) for x in arrays for n in getattr(x, "shape", ()))


def _is_height(length: int) -> bool:
    return length > 0 and length % _PRIME == 0
