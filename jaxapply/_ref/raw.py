"""Gives a checked call the calling convention of `tf.raw_ops`."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

from jax import Array

from .._core import checks
from .._core.call import Call
from .._core.dense import dense_call
from .._core.rule import Rule
from .._core.sparse import sparse_call
from .._native import eager
from .._state_ops import assign_call, count_call, scatter_call, scatter_nd_call
from .cell import Cell
from .commit import overwrite, turn_of
from .variable import Ref, update

Op = Callable[..., Any]
_WITHOUT_EFFECT = "use_locking", "validate_shape", "name"


class _Family(NamedTuple):
    """What the raw forms of one pure op have in common.

    Attributes:
        pure: The pure op, which gives the signature and the docstring.
        check: Makes the checked call from `(op, how, *variables, **inputs)`.
        how: The rule, or the name of the way to combine values.
        updated: How many of the first arguments are variables, which the op updates.
    """

    pure: Op
    check: Callable[..., Call]
    how: Rule | str
    updated: int = 1


def training(
    name: str, rule: Rule, dense: Op, sparse: Op | None = None, *, ref_forms: bool = True
) -> list[Op]:
    """`ResourceApply{name}` and `Apply{name}`, and their sparse forms."""
    ops = []
    for prefix, pure, check in ("Apply", dense, dense_call), ("SparseApply", sparse, sparse_call):
        if pure:
            family = _Family(pure, check, rule, 1 + len(rule.slots))
            ops.append(_form(f"Resource{prefix}{name}", family))
            if ref_forms:
                ops.append(_form(prefix + name, family, returns_ref=True))
    return ops


def assign(name: str, pure: Op, how: str, **defaults: bool) -> list[Op]:
    """`{name}VariableOp`, with its own `defaults`, and `{name}`."""
    family = _Family(pure, assign_call, how)
    resource = _form(f"{name}VariableOp", family, defaults, on_resource=True)
    return [resource, _form(name, family, returns_ref=True)]


def scatter(name: str, pure: Op, pure_nd: Op | None = None) -> list[Op]:
    """`ResourceScatter{name}` and `Scatter{name}`, and their `Nd` forms."""
    family = _Family(pure, scatter_call, name.lower())
    ops = [
        _form(f"ResourceScatter{name}", family, on_resource=True),
        _form(f"Scatter{name}", family, returns_ref=True),
    ]
    if pure_nd:
        family = _Family(pure_nd, scatter_nd_call, name.lower())
        ops.append(_form(f"ResourceScatterNd{name}", family, {"use_locking": True}))
        ops.append(_form(f"ScatterNd{name}", family, returns_ref=True))
    return ops


def _form(
    op: str,
    family: _Family,
    overrides: dict[str, bool] | None = None,
    *,
    returns_ref: bool = False,
    on_resource: bool = False,
) -> Op:
    """One raw op. With `on_resource`, its variable is `resource` and it has no `use_locking`."""
    pure, check, how, updated = family
    defaults = {x.name: x.default for x in inspect.signature(pure).parameters.values()}
    defaults.pop("duplicates", None)
    if on_resource:
        del defaults["use_locking"]
        defaults = {"resource": defaults.pop("ref"), **defaults}
    defaults |= (overrides or {}) | {"name": None}
    names = list(defaults)
    variables, inputs = names[:updated], [x for x in names[updated:] if x not in _WITHOUT_EFFECT]
    attrs = {x: defaults[x] for x in inputs if defaults[x] is not Parameter.empty}
    required = {x for x in names if defaults[x] is Parameter.empty}
    signature = inspect.Signature(
        [Parameter(x, Parameter.KEYWORD_ONLY, annotation=Ref) for x in variables]
        + [Parameter(x, Parameter.KEYWORD_ONLY, default=defaults[x]) for x in names[updated:]],
        return_annotation=Ref if returns_ref else None,
    )

    def call(*positional: Any, **given: Any) -> Ref | None:
        if positional or not required <= given.keys() <= defaults.keys():
            try:
                signature.bind(*positional, **given)  # It is slow, so it only words the error.
            except TypeError as error:
                takes = f"it takes the keywords {', '.join(names)}"
                raise TypeError(f"{op}: {error}; {takes}") from None
        refs: dict[Cell, str] = {}
        for name, x in given.items():
            if isinstance(x, Ref) and (same := refs.setdefault(x._cell, name)) is not name:
                got = f"the same as `{same}`"
                raise ValueError(checks.must(op, name, "be a Ref of its own", got))
        cells = [x._cell if type(x := given[y]) is Ref else _cell(op, y, x) for y in variables]
        operands = {x: y if (y := given.get(x)) is not None else attrs.get(x) for x in inputs}
        update(op, check, how, cells, operands)
        return given[names[0]] if returns_ref else None

    call.__name__ = call.__qualname__ = op
    call.__module__ = "jaxapply.raw_ops"
    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__doc__ = (
        f"Runs `jaxapply.{pure.__name__}` in place. Pass a `Ref` as {', '.join(variables)}. "
        f"Returns {f'`{names[0]}`' if returns_ref else 'None'}.\n\n"
        f"The pure op: {inspect.cleandoc(pure.__doc__ or '').partition('Examples:')[0]}"
    )
    return call


def count(op: str, name: str, ref: Any, limit: int, dtype: Any = None) -> Array:
    """`count_up_to` in place, returning the old count."""
    cell = _cell(op, name, ref)
    if dtype is not None and checks.data_type(op, "T", dtype) != ref.dtype:
        raise TypeError(checks.must(op, "T", f"be the variable's dtype {ref.dtype}", dtype))
    with turn_of([cell]):
        old = cell.read()
        overwrite([cell], *count_call(op, old, limit).flat(), eager())
    return old


def _cell(op: str, name: str, value: Any) -> Cell:
    if not isinstance(value, Ref):
        received = f"{type(value).__name__}; wrap it in `jaxapply.Ref`, or call the pure op"
        raise TypeError(checks.must(op, name, "be a Ref", received))
    return value._cell
