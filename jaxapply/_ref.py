"""A mutable variable, for code written in TensorFlow's style."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.core import Tracer

from . import _state_ops
from ._core import checks
from ._core.call import Call
from ._core.types import DType, Value

# JAX's references lose writes when threads share them. With one lock for all of them, a call on
# several is atomic and cannot deadlock. It is held to dispatch the work, not until it finishes.
LOCK = threading.RLock()


@jax.tree_util.register_pytree_node_class
class Ref:
    """A mutable array of fixed shape and dtype, in the role of `tf.Variable`.

    `raw_ops` and the methods here update it in place, eagerly or inside `jit`. A jitted function
    may close over a `Ref` or take it as an argument. Eager calls are safe from several threads,
    whatever `use_locking` says; calls of your own jitted function need your own lock.

    Args:
        value: The initial value, which is copied.
        dtype: For a value made of Python numbers or NumPy's defaults. It may be TensorFlow's.
        trainable: Ignored: you choose what to differentiate.
        name: Ignored, like every `name`.

    Examples:
        >>> total = ja.Ref([1.0, 2.0])
        >>> total.assign_add([1, 1]).assign_sub([0.5, 0.5])
        Ref([1.5, 2.5], dtype=float32)
    """

    def __init__(
        self,
        value: "Value | Ref",
        dtype: DType = None,
        *,
        trainable: bool = True,
        name: str | None = None,
    ) -> None:
        initial = value.read_value() if hasattr(value, "read_value") else value
        if dtype is not None:
            dtype = checks.data_type("Ref", "dtype", dtype)
            if dtype != jax.dtypes.canonicalize_dtype(dtype):
                raise TypeError(
                    checks.must(
                        "Ref", "dtype", "be 32 bits or less without `jax_enable_x64`", dtype
                    )
                )
            initial = checks.operand("Ref", "value", initial, dtype)
        initial = checks.array("Ref", "value", initial)
        # Naming the dtype drops JAX's weak typing, which a variable must not have.
        self._reference = jax.new_ref(jax.numpy.array(initial, initial.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, which never changes."""
        return self._reference.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype, which never changes."""
        return self._reference.dtype

    @property
    def handle(self) -> Self:
        """This `Ref`, so that `var=v.handle` needs no edit."""
        return self

    def read_value(self) -> Array:
        """A copy of the value, which later updates leave alone."""
        with LOCK:
            return self._reference[...]

    def numpy(self) -> np.ndarray:
        """A copy of the value in NumPy."""
        return np.array(self.read_value())

    def assign(
        self,
        value: Value,
        use_locking: bool = False,
        name: str | None = None,
        read_value: bool = True,
    ) -> Self:
        """Overwrites the value, and returns this `Ref`."""
        overwrite(
            [self], _state_ops.assign_call("Ref.assign", "update", self.read_value(), read(value))
        )
        return self

    def assign_add(
        self,
        delta: Value,
        use_locking: bool = False,
        name: str | None = None,
        read_value: bool = True,
    ) -> Self:
        """Adds `delta`, and returns this `Ref`."""
        overwrite(
            [self], _state_ops.assign_call("Ref.assign_add", "add", self.read_value(), read(delta))
        )
        return self

    def assign_sub(
        self,
        delta: Value,
        use_locking: bool = False,
        name: str | None = None,
        read_value: bool = True,
    ) -> Self:
        """Subtracts `delta`, and returns this `Ref`."""
        overwrite(
            [self], _state_ops.assign_call("Ref.assign_sub", "sub", self.read_value(), read(delta))
        )
        return self

    def __getitem__(self, index: Any) -> Array:
        parts = [_index_part(x) for x in (index if isinstance(index, tuple) else (index,))]
        # JAX clamps and narrows a bad index, so NumPy judges it first, on an array of no memory.
        known = [np.zeros(x.shape, x.dtype) if isinstance(x, Tracer) else x for x in parts]
        try:
            np.broadcast_to(False, self.shape)[tuple(known)]
        except IndexError as error:
            raise IndexError(f"Ref[index]: {error}") from None
        if len(parts) == 1 and checks.kind(np.asarray(known[0]).dtype) == "i":
            with LOCK:  # Rows are read without copying the table.
                return self._reference[parts[0]]
        return self.read_value()[tuple(parts)]

    def __eq__(self, other: object) -> Any:
        if not (isinstance(other, (int, float, complex, list, tuple)) or hasattr(other, "shape")):
            return NotImplemented
        return self.read_value() == jax.numpy.asarray(read(other))

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else ~equal

    __hash__ = object.__hash__

    def __iter__(self) -> Iterator[Array]:
        return iter(self.read_value())

    def __bool__(self) -> bool:
        return bool(self.read_value())

    def __int__(self) -> int:
        return int(self.read_value())

    def __float__(self) -> float:
        return float(self.read_value())

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype, copy=False if copy is False else None)

    def __repr__(self) -> str:
        value = checks.concrete(self.read_value())
        if value is None:
            return f"Ref(shape={self.shape}, dtype={self.dtype})"
        return f"Ref({np.array2string(value, separator=', ', prefix='Ref(')}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Ref, (self.numpy(), self.dtype)

    def tree_flatten(self) -> tuple[tuple[jax.Ref], None]:
        return (self._reference,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[jax.Ref]) -> Self:
        ref = object.__new__(cls)
        (ref._reference,) = children
        return ref


def _index_part(part: Any) -> Any:
    """One axis of an index, with whatever holds concrete numbers as a NumPy array."""
    part = read(part)
    if isinstance(part, Tracer) or not (isinstance(part, list) or hasattr(part, "__array__")):
        return part
    return np.array(part) if np.size(part) else np.zeros(np.shape(part), int)


def overwrite(refs: list[Ref], call: Call) -> None:
    """Runs a call that was checked on the values of `refs`, in place."""
    references = jax.tree.unflatten(jax.tree.structure(call.state), [x._reference for x in refs])
    with LOCK:
        _overwrite(call.kernel, call.static, references, call.operands)


@partial(jax.jit, static_argnums=(0, 1))
def _overwrite(kernel: Any, static: Any, references: Any, operands: Any) -> None:
    new = kernel(*static, jax.tree.map(lambda reference: reference[...], references), *operands)
    for reference, value in zip(jax.tree.leaves(references), jax.tree.leaves(new), strict=True):
        reference[...] = value


def read(value: Any) -> Any:
    """As in TensorFlow, a variable may stand where a tensor is expected."""
    return value.read_value() if isinstance(value, Ref) else value
