"""Python's operators and conversions, which let a variable be used in place of its value."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.types import DType
from .._native import eager

Binary = Callable[["Operators", Any], Array]


def read(value: Any) -> Any:
    """Reads `value` if it is a variable, or the variables in it if it is a list or tuple."""
    if type(value) in (list, tuple):
        return type(value)(map(read, value))
    return value.read_value() if isinstance(value, Operators) else value


def _binary(function: Callable[[Any, Any], Any]) -> Binary:
    def method(self: "Operators", other: Any) -> Array:
        other = read(other)
        if isinstance(other, (list, tuple)):  # Its numbers take our dtype, as a scalar would.
            other = jnp.asarray(other, jnp.result_type(self.dtype, *jax.tree.leaves(other)))
        elif hasattr(other, "shape"):
            other = jnp.asarray(other)
        elif not isinstance(other, (int, float, complex)):
            return NotImplemented
        return function(self.read_value(), other)

    return method


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Binary, Binary]:
    return _binary(function), _binary(lambda ours, other: function(other, ours))


def _unary(function: Callable[[Any], Any]) -> Callable[["Operators"], Any]:
    return lambda self: function(self.read_value())


def _augmented(symbol: str, line: str = "") -> Callable[["Operators", Any], NoReturn]:
    """Refuses `ref += x`, which would bind the name to an array and leave the variable alone."""

    def method(self: "Operators", other: Any) -> NoReturn:
        remedy = line or f"ref.assign(ref {symbol} x)"
        raise TypeError(f"Ref: `ref {symbol}= x` is not offered; write `{remedy}`")

    return method


class Operators:
    """Gives a class with `read_value` and `numpy` the operators of the array that it holds."""

    dtype: Any
    read_value: Callable[..., Array]
    numpy: Callable[..., np.ndarray]

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __eq__: Any = _binary(operator.eq)
    __ne__: Any = _binary(operator.ne)

    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __invert__, __abs__ = _unary(operator.invert), _unary(abs)
    __bool__, __int__, __index__ = _unary(bool), _unary(int), _unary(operator.index)
    __float__, __complex__, __iter__ = _unary(float), _unary(complex), _unary(iter)

    __iadd__ = _augmented("+", "ref.assign_add(x)")
    __isub__ = _augmented("-", "ref.assign_sub(x)")
    __imul__, __itruediv__, __ifloordiv__, __imod__ = map(_augmented, ("*", "/", "//", "%"))
    __ipow__, __imatmul__, __iand__, __ior__, __ixor__ = map(_augmented, ("**", "@", "&", "|", "^"))

    @property
    def __array_priority__(self) -> float:
        """Decides whether NumPy or this class computes `array * ref`.

        In eager code NumPy does, so that it keeps its own dtypes and `array += ref` works in place.
        NumPy cannot read a traced value, so under a trace a high priority makes it defer to us.
        """
        return -np.inf if eager() else 100

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype, copy=False if copy is False else None)

    def __jax_array__(self) -> Array:
        return self.read_value()

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if spec else str(self)
