"""Gives a pure op the calling convention of `tf.raw_ops`."""

import inspect
from collections.abc import Callable
from typing import Any

from jax import Array

from ._core import checks
from ._core.call import Call
from ._core.dense import dense_call
from ._core.rule import Rule
from ._core.sparse import sparse_call
from ._ref import LOCK, Ref, overwrite, read
from ._state_ops import count_call

Op = Callable[..., Any]
Check = tuple[Callable[..., Call], Any, int]


def dense(rule: Rule) -> Check:
    return dense_call, rule, 1 + len(rule.slots)


def sparse(rule: Rule) -> Check:
    return sparse_call, rule, 1 + len(rule.slots)


def state(check: Callable[..., Call], how: str) -> Check:
    return check, how, 1


def ref_form(op: str, pure: Op, check: Check) -> Callable[..., Ref]:
    """An op that returns the `Ref` it has updated."""
    return _wrap(op, pure, check, {}, returns_ref=True)


def resource_form(op: str, pure: Op, check: Check, **defaults: bool) -> Callable[..., None]:
    """An op that returns nothing."""
    return _wrap(op, pure, check, defaults)


def variable_form(op: str, pure: Op, check: Check, **defaults: bool) -> Callable[..., None]:
    """A resource form that calls its variable `resource` and has no `use_locking`."""
    return _wrap(op, pure, check, defaults, variable="resource", without="use_locking")


def _wrap(
    op: str,
    pure: Op,
    check: Check,
    defaults: dict[str, bool],
    *,
    returns_ref: bool = False,
    variable: str = "",
    without: str = "duplicates",
) -> Op:
    original = inspect.signature(pure)
    checked, what, updated = check
    first = next(iter(original.parameters))
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter(
            variable if variable and name == first else name,
            keyword,
            default=defaults.get(name, parameter.default),
        )
        for name, parameter in original.parameters.items()
        if name != without
    ]
    names = [parameter.name for parameter in parameters]
    optional = {x.name for x in parameters if x.default is not x.empty}  # None means the default.
    signature = inspect.Signature([*parameters, inspect.Parameter("name", keyword, default=None)])

    def call(*positional: Any, **given: Any) -> Ref | None:
        try:
            signature.bind(*positional, **given)
        except TypeError as error:
            raise TypeError(f"{op}: {error}; it takes the keywords {', '.join(names)}") from None
        given = {key: x for key, x in given.items() if x is not None or key not in optional}
        given = {x.name: x.default for x in parameters if x.name in optional} | given
        refs = [_require_ref(op, name, given.get(name)) for name in names[:updated]]
        _refuse_aliases(op, given)
        with LOCK:  # Reading a `Ref` that stands for a tensor is part of the same atomic call.
            ignored = "use_locking", "validate_shape"
            operands = {name: read(given[name]) for name in names[updated:] if name not in ignored}
            overwrite(refs, checked(op, what, *(ref.read_value() for ref in refs), **operands))
        return refs[0] if returns_ref else None

    call.__name__ = call.__qualname__ = op
    call.__module__ = "jaxapply.raw_ops"
    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__doc__ = (
        f"`jaxapply.{pure.__name__}` in place. Pass a `Ref` as {', '.join(names[:updated])}. "
        f"Returns {f'`{names[0]}`' if returns_ref else 'None'}.\n\n"
        f"The pure op: {inspect.cleandoc(pure.__doc__ or '').partition('Examples:')[0]}"
    )
    return call


def count(op: str, name: str, ref: Any, limit: int, dtype: Any = None) -> Array:
    """`count_up_to` in place, returning the old count."""
    ref = _require_ref(op, name, ref)
    if dtype is not None and checks.data_type(op, "T", dtype) != ref.dtype:
        raise TypeError(checks.must(op, "T", f"be the variable's dtype {ref.dtype}", dtype))
    with LOCK:
        old = ref.read_value()
        ref.assign(count_call(op, old, limit).run())
    return old


def _require_ref(op: str, name: str, value: Any) -> Ref:
    if not isinstance(value, Ref):
        received = f"{type(value).__name__}; wrap it in `jaxapply.Ref`, or call the pure op"
        raise TypeError(checks.must(op, name, "be a Ref", received))
    return value


def _refuse_aliases(op: str, given: dict[str, Any]) -> None:
    seen: dict[int, str] = {}
    for name, value in given.items():
        if isinstance(value, Ref):
            other = seen.setdefault(id(value._reference), name)
            if other != name:
                raise ValueError(
                    checks.must(op, name, "be a Ref of its own", f"the same as `{other}`")
                )
