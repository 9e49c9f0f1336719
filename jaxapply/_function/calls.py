"""`function`: tells a call's arrays from its variables and objects, and finds its program."""

import copy
import dataclasses
import enum
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar, overload

import jax
import numpy as np
from jax.tree_util import tree_flatten

from .._calls.handlers import with_handlers_inside
from .._calls.options import Options
from .._ref.cell import SCOPE, Traced
from .._ref.variable import Ref
from .._trees import spread
from .bindings import Bindings
from .program import RefProgram, WrongGuess, may_donate

F = TypeVar("F", bound=Callable[..., Any])


@overload
def function(fun: F, /, **options: Any) -> F: ...
@overload
def function(fun: None = None, /, **options: Any) -> Callable[[F], F]: ...
def function(fun: Any = None, /, **options: Any) -> Any:
    """Compiles a function or method that uses `Ref`s, in the role of `tf.function`.

    The function may close over its `Ref`s or receive them, alone or inside pytrees and objects.
    Each call updates them in place and is atomic. Arrays and numbers among the arguments are
    traced, and any other object is static.

    Args:
        fun: The function. Without it, the result is a decorator.
        options: Any keywords of `jax.jit`. A `Ref` keeps its sharding, and is never donated.

    Examples:
        >>> total = ja.Ref(0)
        >>> @ja.function
        ... def add(x):
        ...     return 2 * total.assign_add(x)
        >>> print(add(1), add(2), total.value())
        2 6 3
    """
    return partial(function, **options) if fun is None else Function(fun, options)


@jax.tree_util.register_static
class _Found(int):
    """The place of a program among its planner's. JAX's caches would keep the program itself."""


@dataclasses.dataclass(frozen=True)
class _ByValue:
    """An argument that is part of a key by its value."""

    value: Any
    kind: type


class _NeedsIdentity(BaseException):
    """A function asked which `Ref` its argument is, so it needs a trace for each."""


def _raise_needs_identity() -> None:
    raise _NeedsIdentity


def _stand_in(aval: Any, sharding: Any) -> Ref:
    """What a trace receives in place of any `Ref` of this type."""
    cell = Traced(None)
    cell.shape, cell.dtype, cell.type, cell.sharding = aval.shape, aval.dtype, aval, sharding
    cell.identify = _raise_needs_identity
    return object.__new__(Ref)._hold(cell)


class Function:
    """A function with its traces.

    A call's key has its structure and then, for each leaf, None for an array, the type of a `Ref`
    as a tuple, a `_ByValue`, or the `id` of an object. Each key has a jitted planner, which
    computes nothing and names a `RefProgram`. So JAX decides which arrays and settings need a new
    trace.
    """

    __slots__ = "__dict__", "__weakref__", "_planners"  # `Bindings` must not search the planners.

    def __init__(self, fun: Callable[..., Any], options: dict[str, Any]) -> None:
        update_wrapper(self, fun, updated=())
        self._given, self._options = options, Options.read(fun, options)
        self._fun, self._planners = fun, dict[Any, Any]()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return vars(self)["__qualname__"]  # By name, like any function.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Function":
        """The copy of an object that holds its own compiled method updates the copy's `Ref`s."""
        fun = copy.deepcopy(self._fun, memo)
        return self if fun is self._fun else Function(fun, self._given)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._fun(*args, **kwargs)
        return self._call(RefProgram.run, args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program, to look at. Its first inputs are the values of the `Ref`s."""
        return self._call(RefProgram.lower, args, kwargs)

    def _call(self, method: Any, args: Any, kwargs: Any, shared: bool = True) -> Any:
        """Finds the program. If `shared`, it serves all `Ref`s with the types of those passed."""
        marked = self._options.replace_static((args, kwargs), _static)
        leaves, structure = tree_flatten(marked, Ref.__instancecheck__)
        parts: list[Any] = []
        arrays, passed = [], []
        for x in leaves:
            if _is_traced(x.__class__):  # NumPy's arrays may be refilled before JAX has read them.
                arrays.append(x.copy() if isinstance(x, np.ndarray) else x)
                parts.append(None)
            elif shared and type(x) is Ref and len(vars(x)) <= 3:  # No attributes of the user's.
                passed.append(x._cell)
                parts.append((x._cell.type, x._cell.sharding))
            else:
                parts.append(x if type(x) is _ByValue else _static(x) if _is_value(x) else id(x))
        key = structure, *parts
        planner = self._planners.get(key, ...)
        if planner is ... or (planner and self._is_stale(planner[2], leaves)):
            planner = self._planners[key] = self._planner(key, leaves, *marked)
        if planner:
            plan, programs, _ = planner
            if (
                len(programs) == 1
                and programs[0].is_safe
                and method is RefProgram.run
                and may_donate()
            ):
                cells = passed + programs[0].captured
                if not passed or len(set(cells)) == len(cells):
                    try:  # Asking the planner is a fifth of a small call.
                        return programs[0].run(cells, arrays)
                    except WrongGuess:
                        pass
            try:
                program = programs[(plan if method is RefProgram.run else plan.eval_shape)(*arrays)]
            except _NeedsIdentity:
                if not passed:
                    raise
                self._planners[key] = None
            else:
                cells = passed + program.captured
                if len(set(cells)) == len(cells):
                    return program.chosen(method, cells, arrays)
        return self._call(method, args, kwargs, shared=False)

    def _is_stale(self, bindings: list[Bindings], leaves: list[Any]) -> bool:
        return any(not x.hold((self._fun, leaves)) for x in bindings)

    def _planner(self, key: Any, leaves: list[Any], args: Any, kwargs: Any) -> Any:
        (structure, *parts), fun, planners = key, self._fun, self._planners
        donated = spread(self._options.donated.flags((args, kwargs)), structure)
        traced = [i for i, x in enumerate(parts) if x is None]
        options = dict(self._options.others)
        options["donate_argnums"] = [n for n, i in enumerate(traced) if donated[i]]
        if self._options.out_shardings is not None:
            options["out_shardings"] = self._options.out_shardings
        if self._options.in_shardings is not None:
            wanted = spread(self._options.shardings_of((args, kwargs)), structure)
            options["in_shardings"] = [wanted[i] for i in traced]

        def watch(x: Any) -> Callable[[], Any]:
            """Keeps `x` no longer than others do, and then forgets the traces that used it."""
            try:
                return weakref.ref(x, lambda _: planners.pop(key, None))
            except TypeError:
                return lambda: x

        alive = {
            id(x): watch(x) for x, part in zip(leaves, parts, strict=True) if type(part) is int
        }
        programs: list[RefProgram] = []
        bindings: list[Bindings] = []
        values = [x if type(y) is _ByValue else None for x, y in zip(leaves, parts, strict=True)]

        def plan(*arrays: Any) -> _Found:
            refs = {i: _stand_in(*x) for i, x in enumerate(parts) if type(x) is tuple}

            def flat(*arrays: Any) -> Any:
                known = refs | dict(zip(traced, arrays, strict=True))
                args, kwargs = structure.unflatten(
                    known[i] if i in known else alive[x]() if type(x) is int else x.value
                    for i, x in enumerate(parts)
                )
                return fun(*args, **kwargs)

            flat.__name__ = getattr(fun, "__name__", "function")
            trace = partial(RefProgram, flat, arrays, [x._cell for x in refs.values()], options)
            program = with_handlers_inside(_untraced, trace)
            alive.update({id(x): watch(x) for x in (cell.owner() for cell in program.captured)})
            objects = [alive[x]() if type(x) is int else values[i] for i, x in enumerate(parts)]
            # Each program that captures the same cells would have the same bindings.
            if program.captured and all(x.captured != program.captured for x in programs):
                bindings.append(Bindings((fun, objects), {*program.captured}))
            programs.append(program)
            return _Found(programs.index(program))

        return jax.jit(plan), programs, bindings


@contextmanager
def _untraced() -> Iterator[None]:
    """Lets a signal handler that interrupts a trace see the real values."""
    with jax.core.eval_context(), SCOPE(None):
        yield


def _static(x: Any) -> Any:
    """An object that is compared by identity is static already, and is better held weakly."""
    if not _hashable(x):
        raise ValueError(f"function: a static argument must be hashable, got {type(x).__name__}")
    opaque = type(x).__hash__ is object.__hash__ and jax.tree_util.all_leaves([x])
    return x if opaque else _ByValue(x, type(x))


@cache
def _is_traced(kind: type) -> bool:
    numbers = int, float, complex, jax.Ref, jax.ShapeDtypeStruct
    arrays = hasattr(kind, "__array__") or issubclass(kind, (jax.Array, *numbers))
    return arrays and not issubclass(kind, (Ref, enum.Enum))


def _is_value(x: Any) -> bool:
    """Whether an equal object can take its place. Others may be equal, yet hold other `Ref`s."""
    frozen = getattr(getattr(x, "__dataclass_params__", None), "frozen", False)
    plain = frozen or isinstance(x, (str, bytes, frozenset, range, np.dtype, MethodType))
    return plain and type(x).__hash__ is not object.__hash__ and _hashable(x)


def _hashable(x: Any) -> bool:
    try:
        return hash(x) is not None
    except TypeError:
        return False
