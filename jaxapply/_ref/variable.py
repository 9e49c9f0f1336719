"""A mutable variable, for code written in TensorFlow's style."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Never, Protocol, Self, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from .._core import checks, shortcut
from .._core.call import Call
from .._core.types import DType, Value
from .._jaxpr import current_trace
from .._native import eager
from .._state_ops import assign_call, scatter_call, scatter_nd_call
from . import subscript
from .cell import SCOPE, Cell, Traced, owned, staged
from .commit import overwrite, turn_of
from .operators import Operators, read

Tensor: TypeAlias = "Value | Ref"
Name: TypeAlias = str | None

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


@dataclass(eq=False, repr=False, kw_only=True)
class _Origin(frozenset[Never]):
    """Notes on a flattened `Ref`. All are equal, as empty sets, by code that no signal can stop."""

    labels: dict[str, Any]
    trace: Any = None
    leaf: Callable[[], Any] = tuple

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(_Origin, labels=self.labels), ()


class _Scatter(Protocol):
    def __call__(
        self, sparse_delta: Slices, use_locking: bool = ..., name: Name = ...
    ) -> "Ref": ...


def _scatter(how: str) -> _Scatter:
    def method(self: "Ref", sparse_delta: Any, use_locking: bool = False, name: Name = None) -> Any:
        op, x = f"Ref.scatter_{how}", sparse_delta
        if not (hasattr(x, "indices") and hasattr(x, "values")):
            got = f"{type(x).__name__}; write `SimpleNamespace(indices=..., values=...)`"
            raise TypeError(checks.must(op, "sparse_delta", "have `indices` and `values`", got))
        return self._update(op, scatter_call, how, indices=x.indices, updates=x.values)

    method.__doc__ = f"`jaxapply.scatter_{how}` in place, with `indices` and `values`."
    return cast(_Scatter, method)


def _scatter_nd(how: str) -> Callable[..., "Ref"]:
    def method(self: "Ref", indices: Tensor, updates: Tensor, name: Name = None) -> "Ref":
        op = f"Ref.scatter_nd_{how}"
        return self._update(op, scatter_nd_call, how, indices=indices, updates=updates)

    method.__doc__ = f"`jaxapply.scatter_nd_{how}` in place."
    return method


@jax.tree_util.register_pytree_node_class
class Ref(Operators):
    """A mutable array of fixed shape and dtype, in the role of `tf.Variable`.

    `raw_ops` and the methods here update it in place, eagerly or inside `jaxapply.function`, and in
    arithmetic it stands for its value. Every update method returns the `Ref`. Every call is atomic,
    whatever `use_locking` says, and every read is a snapshot.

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
        array = owned(_initial(initial_value if value is None else value, dtype))
        self._hold(Traced(array, current_trace()) if isinstance(array, Tracer) else Cell(array))
        if SCOPE.value and isinstance(array, Tracer):
            self._cell.write(array)  # From now on, loops and branches can update it too.
        self.name = f"{name or 'Variable'}:0"
        self.trainable = trainable is None or bool(trainable)

    def _hold(self, cell: Cell) -> Self:
        self._cell, cell.owner = cell, weakref.ref(self)
        return self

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
        self, value: Tensor, use_locking: bool = False, name: Name = None, read_value: bool = True
    ) -> Self:
        """Overwrites the value."""
        return self._update("Ref.assign", assign_call, "update", value=value)

    def assign_add(
        self, delta: Tensor, use_locking: bool = False, name: Name = None, read_value: bool = True
    ) -> Self:
        """Adds `delta` to the value."""
        return self._update("Ref.assign_add", assign_call, "add", value=delta)

    def assign_sub(
        self, delta: Tensor, use_locking: bool = False, name: Name = None, read_value: bool = True
    ) -> Self:
        """Subtracts `delta` from the value."""
        return self._update("Ref.assign_sub", assign_call, "sub", value=delta)

    scatter_update, scatter_nd_update = _scatter("update"), _scatter_nd("update")
    scatter_add, scatter_nd_add = _scatter("add"), _scatter_nd("add")
    scatter_sub, scatter_nd_sub = _scatter("sub"), _scatter_nd("sub")
    scatter_min, scatter_nd_min = _scatter("min"), _scatter_nd("min")
    scatter_max, scatter_nd_max = _scatter("max"), _scatter_nd("max")
    scatter_mul, scatter_div = _scatter("mul"), _scatter("div")

    def _update(self, op: str, check: Callable[..., Call], how: Any, **operands: Any) -> Self:
        update(op, check, how, [self._cell], operands)
        return self

    def __getitem__(self, index: Any) -> Array:
        index, _ = subscript.checked(read(index), self.shape)
        return self._cell.read(index)

    def __setitem__(self, index: Any, value: Tensor) -> None:
        self._update("Ref[index] = value", subscript.set_call, read(index), value=value)

    def __hash__(self) -> int:
        self._cell.identify()
        return object.__hash__(self)

    if not TYPE_CHECKING:  # A type checker would then accept any attribute.

        def __getattr__(self, name: str) -> Never:
            remedy = f"; {_INSTEAD[name]}" if name in _INSTEAD else ""
            if name in _LABELS:
                self._cell.identify()
                remedy = " for an argument of `jax.jit`; use `jaxapply.function`"
            raise AttributeError(f"Ref: `{name}` is not offered{remedy}", name=name, obj=self)

    def __repr__(self) -> str:
        readable = type(self._cell) is Cell and not staged()
        if (value := checks.concrete(self.read_value()) if readable else None) is None:
            return f"Ref(shape={self.shape}, dtype={self.dtype})"
        return f"Ref({np.array2string(value, separator=', ', prefix='Ref(')}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Ref, (self.value() if staged() else self.numpy(), self.dtype), self._labels()

    def _labels(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key in _LABELS}

    def tree_flatten(self) -> tuple[tuple[Any], _Origin]:
        leaf = self._cell.leaf()
        copied = type(self._cell) is Traced and leaf is self._cell.array and not self._cell.home
        here = current_trace() if SCOPE.value and not copied else None
        watched = weakref.ref(leaf) if isinstance(leaf, Array) else tuple
        return (leaf,), _Origin(labels=self._labels(), trace=here, leaf=watched)

    @classmethod
    def tree_unflatten(cls, origin: _Origin, children: tuple[Any]) -> Self:
        (leaf,), ref = children, object.__new__(cls)
        if isinstance(leaf, (Array, np.ndarray, np.generic)) and checks.kind(leaf.dtype) != "?":
            leaf = checks.array("Ref", "value", leaf)
            real = eager() and not isinstance(leaf, Tracer)
            ref._hold(Cell(owned(leaf)) if real else Traced(jnp.asarray(leaf), origin.trace))
            if children[0] is origin.leaf():
                # `jax.tree.map` drops the structure as it returns, but a call in progress holds it.
                ref._cell.lender = weakref.ref(origin)
        else:
            ref._hold(Traced(leaf))
        if not isinstance(leaf, Tracer):  # A trace is reused for `Ref`s with other labels.
            vars(ref).update({"name": "Variable:0", "trainable": True} | origin.labels)
        return ref


def update(
    op: str, check: Callable[..., Call], how: Any, cells: list[Cell], operands: dict[str, Any]
) -> None:
    """Runs `check(op, how, *cells, **operands)` in place. Any operand may be a `Ref`."""
    quick = check is not scatter_nd_call and check is not subscript.set_call and how != "div"
    if quick and (found := shortcut.find(op, check, how, cells[0], operands)):
        return overwrite(cells, *found, True)
    refs = {name: x._cell for name, x in operands.items() if isinstance(x, Ref)}
    operands = {name: x if name in refs else read(x) for name, x in operands.items()}
    with turn_of([*cells, *refs.values()]):
        operands |= {name: cell.read() for name, cell in refs.items()}
        overwrite(cells, *check(op, how, *cells, **operands).flat(), eager())


def _initial(value: Any, dtype: DType) -> Any:
    """The constructor's arguments as an array."""
    value = value() if callable(value) else value
    value = value.read_value() if hasattr(value, "read_value") else read(value)
    if dtype is not None:
        dtype = checks.data_type("Ref", "dtype", dtype)
        if dtype != (narrow := jax.dtypes.canonicalize_dtype(dtype)):
            x64 = 'start with `jax.config.update("jax_enable_x64", True)`'
            received = f'{dtype}; write `Ref(..., dtype="{narrow}")`, or {x64}'
            wanted = "be 32 bits or less without `jax_enable_x64`"
            raise TypeError(checks.must("Ref", "dtype", wanted, received))
        value = checks.operand("Ref", "value", value, dtype)
    return checks.array("Ref", "value", value)
