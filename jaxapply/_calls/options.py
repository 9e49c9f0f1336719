"""Reads the options of `jax.jit` that refer to arguments, for functions that flatten their own."""

import inspect
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional arguments and the keyword arguments of a call."""


@dataclass(frozen=True)
class Chosen:
    """The arguments named by a pair of options, such as `donate_argnums` and `donate_argnames`."""

    numbers: frozenset[int]
    names: frozenset[str]

    def __bool__(self) -> bool:
        return bool(self.numbers or self.names)

    def flags(self, arguments: Arguments) -> Arguments:
        """True in place of each chosen argument, and False in place of each other."""
        args, kwargs = arguments
        positional = tuple(i in self.numbers for i in range(len(args)))
        return positional, {name: name in self.names for name in kwargs}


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
        jax.jit(function, **keywords)  # It refuses bad options, in its own words.
        others = dict(keywords)
        static, donated = (
            _chosen(function, others.pop(f"{x}_argnums", None), others.pop(f"{x}_argnames", None))
            for x in ("static", "donate")
        )
        shardings = others.pop("in_shardings", None), others.pop("out_shardings", None)
        return cls(static, donated, *shardings, others)

    def replace_static(self, arguments: Arguments, change: Callable[[Any], Any]) -> Arguments:
        """The arguments, with `change(x)` in place of each static `x`."""
        if not self.static:
            return arguments
        args, kwargs = arguments
        static = self._static_numbers(len(args))
        return (
            tuple(change(x) if i in static else x for i, x in enumerate(args)),
            {name: change(x) if name in self.static.names else x for name, x in kwargs.items()},
        )

    def shardings_of(self, arguments: Arguments) -> Any:
        """`in_shardings` as a prefix of `arguments`. The option skips static arguments."""
        args, kwargs = arguments
        static = self._static_numbers(len(args))
        traced = [i for i in range(len(args)) if i not in static]
        given = self.in_shardings
        if given is not None and kwargs.keys() - self.static.names:
            raise ValueError("`in_shardings` must go with positional arguments, got a keyword")
        if not isinstance(given, tuple | list):
            given = [given] * len(traced)
        if len(given) != len(traced):
            wanted = f"have an entry for each of the {len(traced)} arguments that are not static"
            raise ValueError(f"`in_shardings` must {wanted}, got {len(given)}")
        by_number = dict(zip(traced, given, strict=True))
        return tuple(by_number.get(i) for i in range(len(args))), None

    def _static_numbers(self, count: int) -> set[int]:
        return {i + count if i < 0 else i for i in self.static.numbers}


def _chosen(function: Callable[..., Any], numbers: Any, names: Any) -> Chosen:
    """As in `jax.jit`, one option of a pair implies the other unless both are given."""
    both_given = numbers is not None and names is not None
    numbers = {operator.index(x) for x in _listed(numbers)}
    names = set(_listed(names))
    if not both_given:
        for number, parameter in enumerate(parameters_of(function)):
            either_way = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            if either_way and (number in numbers or parameter.name in names):
                numbers.add(number)
                names.add(parameter.name)
    return Chosen(frozenset(numbers), frozenset(names))


def _listed(option: Any) -> list[Any]:
    if option is None:
        return []
    is_several = isinstance(option, Iterable) and not isinstance(option, str)
    return list(option) if is_several else [option]


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters in a function's signature. Some built-in functions have none to show."""
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        return []
