"""Reads the options of `jax.jit` that refer to arguments, for functions that flatten their own."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional arguments and the keyword arguments of a call."""


@dataclass(frozen=True)
class Chosen:
    """The arguments named by a pair of options, such as `donate_argnums` and `donate_argnames`.

    Versions of JAX differ in how they read such a pair, above all a negative number. So `jax.jit`
    is asked, once for each way of calling.

    Attributes:
        kind: "static" or "donate".
        numbers, names: The two options, each None if it was not given.
        signature: That of the function, without its defaults and annotations.
    """

    kind: str
    numbers: tuple[int, ...] | None
    names: tuple[str, ...] | None
    signature: inspect.Signature
    _answers: dict[Any, Arguments] = field(default_factory=dict, compare=False)

    def __bool__(self) -> bool:
        return bool(self.numbers or self.names)

    def flags(self, arguments: Arguments) -> Arguments:
        """True in place of each chosen argument, and False in place of each other."""
        args, kwargs = arguments
        if not self:
            return (False,) * len(args), dict.fromkeys(kwargs, False)
        way_of_calling = len(args), tuple(kwargs)
        if way_of_calling not in self._answers:
            self._answers[way_of_calling] = self._ask_jax(*way_of_calling)
        return self._answers[way_of_calling]

    def _ask_jax(self, count: int, keywords: tuple[str, ...]) -> Arguments:
        """Traces an empty function on arrays whose lengths tell the arguments apart."""

        def empty(*args: Any, **kwargs: Any) -> None:
            pass

        empty.__signature__ = self.signature  # type: ignore[attr-defined]
        options: Any = {f"{self.kind}_argnums": self.numbers, f"{self.kind}_argnames": self.names}
        probes = [jax.ShapeDtypeStruct((i,), bool) for i in range(count + len(keywords))]
        by_keyword = dict(zip(keywords, probes[count:], strict=True))
        traced = jax.jit(empty, **options).trace(*probes[:count], **by_keyword)
        # A static argument is not among these at all.
        ordinary = {x.shape for x in jax.tree.leaves(traced.args_info) if not x.donated}
        flags = [x.shape not in ordinary for x in probes]
        return tuple(flags[:count]), dict(zip(keywords, flags[count:], strict=True))


@dataclass(frozen=True)
class Options:
    """The keywords of `jax.jit`.

    Attributes:
        static, donated: The arguments that are static, and those that are donated.
        in_shardings, out_shardings: As they were given, or None.
        others: The keywords that apply to a flattened function as they are.
    """

    static: Chosen
    donated: Chosen
    in_shardings: Any
    out_shardings: Any
    others: dict[str, Any]

    @classmethod
    def read(cls, function: Callable[..., Any], keywords: dict[str, Any]) -> "Options":
        iterators = {key: tuple(x) for key, x in keywords.items() if isinstance(x, Iterator)}
        others: dict[str, Any] = keywords | iterators  # An iterator can be read only once.
        jax.jit(function, **others)  # It refuses bad options, in its own words.
        static = _take_pair("static", others, function)
        donated = _take_pair("donate", others, function)
        shardings = others.pop("in_shardings", None), others.pop("out_shardings", None)
        return cls(static, donated, *shardings, others)

    def replace_static(self, arguments: Arguments, change: Callable[[Any], Any]) -> Arguments:
        """The arguments, with `change(x)` in place of each static `x`."""
        if not self.static:
            return arguments
        args, kwargs = arguments
        by_position, by_keyword = self.static.flags(arguments)
        return (
            tuple(change(x) if by_position[i] else x for i, x in enumerate(args)),
            {name: change(x) if by_keyword[name] else x for name, x in kwargs.items()},
        )

    def shardings_of(self, arguments: Arguments) -> Any:
        """`in_shardings` as a prefix of `arguments`. The option skips static arguments."""
        args, kwargs = arguments
        static_by_position, _ = self.static.flags(arguments)
        traced = [i for i, is_static in enumerate(static_by_position) if not is_static]
        given = self.in_shardings
        if given is not None and kwargs:
            raise ValueError("`in_shardings` must go with positional arguments, got a keyword")
        if not isinstance(given, tuple | list):
            given = [given] * len(traced)
        if len(given) != len(traced):
            wanted = f"have an entry for each of the {len(traced)} arguments that are not static"
            raise ValueError(f"`in_shardings` must {wanted}, got {len(given)}")
        by_number = dict(zip(traced, given, strict=True))
        return tuple(by_number.get(i) for i in range(len(args))), None


def _take_pair(kind: str, keywords: dict[str, Any], function: Callable[..., Any]) -> Chosen:
    """Removes the two options of this kind from the keywords."""
    numbers = _as_tuple(keywords.pop(f"{kind}_argnums", None))
    names = _as_tuple(keywords.pop(f"{kind}_argnames", None))
    parameters = [inspect.Parameter(x.name, x.kind) for x in parameters_of(function)]
    any_number = inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)
    return Chosen(kind, numbers, names, inspect.Signature(parameters or [any_number]))


def _as_tuple(option: Any) -> tuple[Any, ...] | None:
    """An option that names one argument or several. An array of no dimensions is one number."""
    if option is None:
        return None
    is_one = isinstance(option, str) or getattr(option, "ndim", None) == 0
    return tuple(option) if isinstance(option, Iterable) and not is_one else (option,)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters in a function's signature. Some built-in functions have none to show."""
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        return []
