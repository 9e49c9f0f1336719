"""The decorator, which tells a call's arrays from its static parts and finds their trace."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload

import jax

from .._calls import nnx
from .._calls.leaves import traced_by_jit
from .._calls.options import Arguments, Options
from .._core import checks
from .._trees import split_leaves
from .advice import Adviser
from .deferred import stored
from .routines import Routines
from .traces import Signature, Trace

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@overload
def jit(
    fun: Callable[Parameters, Result], /, *, strict: bool = False, **options: Any
) -> "Jitted[Parameters, Result]": ...
@overload
def jit(
    *, strict: bool = False, **options: Any
) -> "Callable[[Callable[Parameters, Result]], Jitted[Parameters, Result]]": ...
def jit(fun: Any = None, /, *, strict: bool = False, **options: Any) -> Any:
    """`jax.jit`, under which a training step computes only the rows of a table that it uses.

    The results are those of `jax.jit`, apart from rounding. Optimizers such as `optax.adamw` also
    move the rows outside the batch. Those rows take their missed steps when they are next looked
    up, or when anything else reads the array, so every read is up to date.

    It also takes the place of `flax.nnx.jit` and `equinox.filter_jit`: NNX objects are updated in
    place, and a leaf that is neither an array nor a number is static, as is a number inside an
    Equinox module. Inside another trace, it is `jax.jit` of `sparse`.

    Args:
        fun: The function or method. Without it, the result is a decorator.
        strict: Raise a `ValueError` in place of each warning that a table costs a pass.
        options: Any keywords of `jax.jit`. Donate the weights and the optimizer's state, or each
            call copies them.

    Examples:
        >>> import jax, optax
        >>> tx = optax.sgd(1.0, momentum=0.5)
        >>> @ja.jit(donate_argnums=(0, 1))
        ... def step(table, opt_state, row):
        ...     updates, opt_state = tx.update(jax.grad(lambda x: -x[row])(table), opt_state)
        ...     return optax.apply_updates(table, updates), opt_state
        >>> table = jnp.zeros(1_000_000)
        >>> opt_state = tx.init(table)
        >>> for row in 0, 1, 2:
        ...     table, opt_state = step(table, opt_state, row)
        >>> print(table[:4])
        [1.75 1.5  1.   0.  ]
    """
    strict = checks.flag("jit", "strict", strict)
    if fun is None:
        return partial(jit, strict=strict, **options)
    if not callable(fun):
        raise TypeError(checks.must("jit", "fun", "be a function", type(fun).__name__))
    return Jitted(fun, Options.read(fun, options), strict)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """A static argument, which has no leaves. Its `kind` tells 1 from 1.0 and from True."""

    value: Any
    kind: type


class Jitted(Generic[Parameters, Result]):
    """A function under `jit`."""

    __slots__ = (
        *("__dict__", "__weakref__", "_adviser", "_fun", "_options"),
        *("_routines", "_signatures", "_traced"),
    )

    def __init__(self, fun: Callable[Parameters, Result], options: Options, strict: bool) -> None:
        update_wrapper(self, fun, updated=())
        self._fun, self._options, self._adviser = fun, options, Adviser(strict)
        self._traced: dict[Any, list[bool]] = {}  # By the structure and the types of the leaves.
        self._signatures: dict[Any, Signature] = {}  # By those and by the static leaves.
        self._routines = Routines()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return vars(self)["__qualname__"]  # By name, like any function.

    def __deepcopy__(self, memo: Any) -> "Jitted[Parameters, Result]":
        return self

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._fun(*args, **kwargs)
        arguments = self._options.replace_static((args, kwargs), _static)
        if outcome := self._routines.outcome(arguments):
            return outcome[1]
        with self._in_transit((args, kwargs)) as transit:
            signature, arrays = self._split(transit)
            trace = signature.trace_for(arrays, transit)
            results, compiled = trace.run(arrays)
            if compiled and not transit.has_objects and not trace.makes_objects:
                self._routines.remember(signature.skeleton, arrays, trace, compiled)
            return transit.finish(trace.outcome.fill(results))

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program of a call, to look at. Any array may be a `jax.ShapeDtypeStruct`.

        Its inputs are flat and include the ledgers, so call the function itself to run it.
        """
        trace, arrays = self.traced(args, kwargs)
        return trace.lower(arrays)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The result of a call, with a `jax.ShapeDtypeStruct` in place of each array."""
        with self._in_transit((args, kwargs)) as transit:
            signature, arrays = self._split(transit)
            trace = signature.abstract_trace_for(arrays, transit)
        return trace.outcome.fill(trace.result_types)[1]

    def traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, list[Any]]:
        """The trace that a call would use, and its arrays. This runs nothing."""
        with self._in_transit((args, kwargs)) as transit:
            signature, arrays = self._split(transit)
            return signature.abstract_trace_for(arrays, transit), arrays

    def clear_cache(self) -> None:
        """Forgets the traces and the compiled programs."""
        self._signatures.clear()
        self._routines = Routines()

    def _in_transit(self, arguments: Arguments) -> Any:
        arguments = self._options.replace_static(arguments, _static)
        return nnx.in_transit(arguments, jit_options=self._options)

    def _split(self, transit: nnx.Transit) -> tuple[Signature, list[Any]]:
        leaves, structure = jax.tree.flatten(transit.arguments)
        form = structure, *(type(stored(x)) for x in leaves)
        traced = self._traced.get(form)
        if traced is None:
            traced = self._traced[form] = traced_by_jit(transit.arguments)
        arrays, skeleton = split_leaves(leaves, structure, traced)
        key = structure, *((i, _static(x)) for i, x in skeleton.others.items())
        signature = self._signatures.get(key)
        if signature is None:
            call = partial(_call, self._fun, self._options)
            signature = self._signatures[key] = Signature(
                self._fun, call, skeleton, transit.arguments, self._options, self._adviser
            )
        return signature, arrays


def _static(x: Any) -> _Static:
    try:
        hash(x)
    except TypeError:
        wanted = "be an array, a number, a tree of those, or else hashable, since it is then static"
        raise ValueError(f"jit: an argument must {wanted}, got {type(x).__name__}") from None
    return _Static(x, type(x))


def _call(fun: Callable[..., Any], options: Options, arguments: Arguments) -> Any:
    args, kwargs = options.replace_static(arguments, lambda x: x.value)
    return fun(*args, **kwargs)
