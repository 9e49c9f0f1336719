"""A mutable variable, for code written in TensorFlow's style."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Never, Protocol, Self, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.core import Tracer

from .._core import checks
from .._core.call import Call
from .._core.types import DType, Value
from .._state_ops import assign_call, scatter_call, scatter_nd_call
from . import subscript
from .atomic import Atomic
from .cell import Cell, overwrite
from .operators import Operators, read
from .shortcut import shortcut

Tensor: TypeAlias = "Value | Ref"

_INSTEAD = {
    "constraint": "write `ref.assign(constraint(ref.value()))` after each update",
    "batch_scatter_update": "write `ref[np.arange(len(indices))[:, None], indices] = values`",
    "count_up_to": "write `raw_ops.CountUpTo(ref=ref, limit=limit)`",
    "device": "write `ref.value().device`",
    "eval": "write `ref.numpy()`",
    "gather_nd": "write `ref[tuple(jnp.moveaxis(indices, -1, 0))]`",
    "get_shape": "write `ref.shape`",
    "initial_value": "keep `initial_value = ref.value()` before the first update",
    "initializer": "leave it out, since a `Ref` has its value from the start",
    "load": "write `ref.assign(value)`",
    "ref": "write `ref` alone, which is hashable",
}
"""What to do for each keyword and attribute of `tf.Variable` that we do not offer."""
_LABELS = "name", "trainable"


class Slices(Protocol):
    """Rows of `values` and their `indices`, such as a `tf.IndexedSlices`."""

    @property
    def indices(self) -> Any: ...
    @property
    def values(self) -> Any: ...


@dataclass(frozen=True)
class _Labels:
    """Carries `name` and `trainable` in a tree's structure.

    All instances are equal, so that any two `Ref`s have the same structure.
    """

    attributes: dict[str, Any] = field(compare=False, repr=False)


@jax.tree_util.register_pytree_node_class
class Ref(Operators):
    """A mutable array of fixed shape and dtype, in the role of `tf.Variable`.

    `raw_ops` and the methods here update it in place, eagerly or inside `jit`, and in arithmetic
    it stands for its value. Every update method returns the `Ref`. A jitted function may close
    over a `Ref` or take it as an argument. Eager calls are safe from several threads and from
    Ctrl-C, whatever `use_locking` says, but calls of a jitted function are not.

    Args:
        value: The initial value, which is copied, or a function that returns it.
        dtype: The dtype, which may be one of TensorFlow's. Python numbers and NumPy's float64 and
            int64 are converted to it. Any other array must already have it.
        initial_value: TensorFlow's name for `value`.
        trainable: Stored as `ref.trainable`. It has no effect, as you choose what to differentiate.
        name: Stored as `ref.name`, with ":0" added as in TensorFlow.
        not_offered: Any other keyword of `tf.Variable` must be None. Otherwise it raises a
            `TypeError` that says what to write instead.

    Examples:
        >>> total = ja.Ref([1.0, 2.0])
        >>> total.assign_add([1, 1]).assign_sub([0.5, 0.5])
        Ref([1.5, 2.5], dtype=float32)
        >>> print(2 * total)
        [3. 5.]
    """

    def __init__(
        self,
        value: "Tensor | Callable[[], Tensor] | None" = None,
        dtype: DType = None,
        *,
        initial_value: "Tensor | Callable[[], Tensor] | None" = None,
        trainable: bool | None = True,
        name: str | None = None,
        **not_offered: Never,
    ) -> None:
        for key in not_offered:
            if not_offered[key] is not None:
                remedy = _INSTEAD.get(key, "leave it out")
                raise TypeError(f"Ref: `{key}=` is not offered; {remedy}")
        if value is not None and initial_value is not None:
            raise TypeError(checks.must("Ref", "value", "be given once", "`initial_value` too"))
        self._cell = Cell.of(_initial(initial_value if value is None else value, dtype))
        self.name = f"{name or 'Variable'}:0"
        self.trainable = trainable is None or bool(trainable)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, which never changes."""
        return self._cell.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype, which never changes."""
        return self._cell.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def handle(self) -> Self:
        """This same `Ref`, so that TensorFlow code that passes `var=v.handle` works unchanged."""
        return self

    def read_value(self) -> Array:
        """A copy of the value, which later updates leave alone."""
        return self._cell.read()

    def value(self) -> Array:
        """The same as `read_value`."""
        return self._cell.read()

    def numpy(self) -> np.ndarray:
        """A copy of the value in NumPy."""
        return self._cell.numpy()

    def sparse_read(self, indices: Tensor, name: str | None = None) -> Array:
        """A copy of the rows `indices`, which may have any shape."""
        op = "Ref.sparse_read"
        height = checks.table(op, "ref", self._cell).shape[0]
        ids = checks.integers(op, "indices", read(indices))
        return self[checks.indices(op, "indices", ids, height)]

    def assign(
        self,
        value: Tensor,
        use_locking: bool = False,
        name: str | None = None,
        read_value: bool = True,
    ) -> Self:
        """Overwrites the value."""
        return self._update("Ref.assign", assign_call, "update", value=value)

    def assign_add(
        self,
        delta: Tensor,
        use_locking: bool = False,
        name: str | None = None,
        read_value: bool = True,
    ) -> Self:
        """Adds `delta` to the value."""
        return self._update("Ref.assign_add", assign_call, "add", value=delta)

    def assign_sub(
        self,
        delta: Tensor,
        use_locking: bool = False,
        name: str | None = None,
        read_value: bool = True,
    ) -> Self:
        """Subtracts `delta` from the value."""
        return self._update("Ref.assign_sub", assign_call, "sub", value=delta)

    def scatter_update(
        self, sparse_delta: Slices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """`jaxapply.scatter_update` in place. `sparse_delta` must have `indices` and `values`."""
        return self._scatter("update", sparse_delta)

    def scatter_add(
        self, sparse_delta: Slices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """`jaxapply.scatter_add` in place."""
        return self._scatter("add", sparse_delta)

    def scatter_sub(
        self, sparse_delta: Slices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """`jaxapply.scatter_sub` in place."""
        return self._scatter("sub", sparse_delta)

    def scatter_mul(
        self, sparse_delta: Slices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """`jaxapply.scatter_mul` in place."""
        return self._scatter("mul", sparse_delta)

    def scatter_div(
        self, sparse_delta: Slices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """`jaxapply.scatter_div` in place."""
        return self._scatter("div", sparse_delta)

    def scatter_min(
        self, sparse_delta: Slices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """`jaxapply.scatter_min` in place."""
        return self._scatter("min", sparse_delta)

    def scatter_max(
        self, sparse_delta: Slices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """`jaxapply.scatter_max` in place."""
        return self._scatter("max", sparse_delta)

    def scatter_nd_update(self, indices: Tensor, updates: Tensor, name: str | None = None) -> Self:
        """`jaxapply.scatter_nd_update` in place."""
        return self._scatter_nd("update", indices, updates)

    def scatter_nd_add(self, indices: Tensor, updates: Tensor, name: str | None = None) -> Self:
        """`jaxapply.scatter_nd_add` in place."""
        return self._scatter_nd("add", indices, updates)

    def scatter_nd_sub(self, indices: Tensor, updates: Tensor, name: str | None = None) -> Self:
        """`jaxapply.scatter_nd_sub` in place."""
        return self._scatter_nd("sub", indices, updates)

    def scatter_nd_min(self, indices: Tensor, updates: Tensor, name: str | None = None) -> Self:
        """`jaxapply.scatter_nd_min` in place."""
        return self._scatter_nd("min", indices, updates)

    def scatter_nd_max(self, indices: Tensor, updates: Tensor, name: str | None = None) -> Self:
        """`jaxapply.scatter_nd_max` in place."""
        return self._scatter_nd("max", indices, updates)

    def _scatter(self, how: str, delta: Slices) -> Self:
        op = f"Ref.scatter_{how}"
        if not (hasattr(delta, "indices") and hasattr(delta, "values")):
            received = f"{type(delta).__name__}; write `SimpleNamespace(indices=..., values=...)`"
            raise TypeError(
                checks.must(op, "sparse_delta", "have `indices` and `values`", received)
            )
        return self._update(op, scatter_call, how, indices=delta.indices, updates=delta.values)

    def _scatter_nd(self, how: str, indices: Tensor, updates: Tensor) -> Self:
        op = f"Ref.scatter_nd_{how}"
        return self._update(op, scatter_nd_call, how, indices=indices, updates=updates)

    def _update(self, op: str, check: Callable[..., Call], how: Any, **operands: Any) -> Self:
        update(op, check, how, [self._cell], operands)
        return self

    def __getitem__(self, index: Any) -> Array:
        index, _ = subscript.checked(read(index), self.shape)
        return self._cell.read(index)

    def __setitem__(self, index: Any, value: Tensor) -> None:
        self._update("Ref[index] = value", subscript.set_call, read(index), value=value)

    if not TYPE_CHECKING:  # A type checker would then accept any attribute.

        def __getattr__(self, name: str) -> Never:
            remedy = f"; {_INSTEAD[name]}" if name in _INSTEAD else ""
            if name in _LABELS:
                remedy = " for a traced argument; close over the `Ref`, or read it before the call"
            raise AttributeError(f"Ref: `{name}` is not offered{remedy}", name=name, obj=self)

    def __repr__(self) -> str:
        value = checks.concrete(self.read_value()) if self._cell.readable else None
        if value is None:
            return f"Ref(shape={self.shape}, dtype={self.dtype})"
        return f"Ref({np.array2string(value, separator=', ', prefix='Ref(')}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Ref, (self.numpy(), self.dtype), self._labels()

    def _labels(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key in _LABELS}

    def tree_flatten(self) -> tuple[tuple[jax.Ref], _Labels]:
        _refuse_differentiation()
        return (self._cell.reference(),), _Labels(self._labels())

    @classmethod
    def tree_unflatten(cls, labels: _Labels, children: tuple[Any]) -> Self:
        ref = object.__new__(cls)
        ref._cell = Cell.from_leaf(*children)
        if not isinstance(children[0], Tracer):  # A trace is reused for `Ref`s with other labels.
            vars(ref).update(labels.attributes)
        return ref


def update(
    op: str, check: Callable[..., Call], how: Any, cells: list[Cell], operands: dict[str, Any]
) -> None:
    """Runs `check(op, how, *cells, **operands)` in place. Any operand may be a `Ref`."""
    if shortcut(op, check, how, cells, operands):
        return
    tensors = {}
    for name, x in operands.items():
        if isinstance(x, Ref):
            tensors[name] = x._cell
        elif type(x) in (list, tuple):
            operands[name] = read(x)
    with Atomic([*cells, *tensors.values()]):
        for name, cell in tensors.items():
            operands[name] = cell.read()
        overwrite(check(op, how, *cells, **operands))


def _initial(value: Any, dtype: DType) -> Any:
    """The constructor's arguments as an array."""
    value = value() if callable(value) else value
    value = value.read_value() if hasattr(value, "read_value") else read(value)
    if dtype is not None:
        dtype = checks.data_type("Ref", "dtype", dtype)
        if dtype != (narrow := jax.dtypes.canonicalize_dtype(dtype)):
            received = (
                f'{dtype}; write `Ref(..., dtype="{narrow}")`, '
                'or start with `jax.config.update("jax_enable_x64", True)`'
            )
            wanted = "be 32 bits or less without `jax_enable_x64`"
            raise TypeError(checks.must("Ref", "dtype", wanted, received))
        value = checks.operand("Ref", "value", value, dtype)
    return checks.array("Ref", "value", value)


def _refuse_differentiation() -> None:
    """Raises a clear error when `jax.grad` flattens a `Ref`.

    JAX would refuse too, but its message is about `jax.Ref`. It offers no hook, so this looks at
    the call stack.
    """
    caller: Any = sys._getframe(2).f_back  # Above `tree_flatten` and the function that calls it.
    in_jax = caller and caller.f_globals.get("__name__", "").startswith("jax.")
    if in_jax and caller.f_code.co_qualname.startswith("value_and_grad."):
        raise TypeError(
            "Ref: differentiating with respect to a `Ref` is not offered; "
            "write `jax.grad(loss)(ref.value())`"
        )
