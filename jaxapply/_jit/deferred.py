"""An array whose rows may be behind, but which is up to date whenever it is read."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter, methodcaller
from typing import Any, NoReturn, TypeAlias

import jax
from jax import Array

from .._calls.atomic import Atomic
from .._jaxpr import accept_as_array
from .backlog import Backlog


class Deferred(Array):
    """One array of a backlog. It is a leaf, so the trees that hold it keep their structure.

    Given back to a step, it stays behind. Anything else that needs its values gets them from
    `__jax_array__`. Only the attributes in `_DESCRIPTIONS` are answered without that.

    Attributes:
        backlog: The arrays that are behind together with this one.
        member: Which of those it is.
    """

    __slots__ = "_holder", "_unseen_error", "backlog", "member"
    __array_priority__ = 100  # As for any JAX array, so that NumPy leaves operators to it.

    def __init__(self, backlog: Backlog, member: int) -> None:
        self.backlog, self.member = backlog, member
        self._holder = backlog.holders[member]
        self._unseen_error: BaseException | None = None

    def __jax_array__(self) -> Array:
        return self.settled(is_read=True)

    def settled(self, is_read: bool) -> Array:
        """The plain array, up to date. If that takes a pass, `is_read` says whom to blame."""
        if self._holder.settled is None:
            with self.backlog.guard():
                if self.stored().is_deleted():
                    return self.stored()  # It has been donated, and says so when it is used.
            self.backlog.settle(is_read)
        return self._holder.settled

    def __buffer__(self, flags: int) -> memoryview:
        """NumPy reads by this from Python 3.12 on, and drops any error, even that of Ctrl-C."""
        self._unseen_error = None
        try:
            array = self.__jax_array__()
        except BaseException as error:
            self._unseen_error = error
            raise
        return array.__buffer__(flags)

    @property
    def __array_struct__(self) -> NoReturn:
        """NumPy asks for this after `__buffer__` has failed, and passes an error from here on."""
        error, self._unseen_error = self._unseen_error, None
        raise error or AttributeError("__array_struct__")

    def is_behind(self) -> bool:
        """Whether a step can go on from its backlog."""
        return self.backlog.ledger is not None

    def stored(self) -> Array:
        """An array with this one's type and placement, whose values must not be used."""
        return self._holder.stored

    def block_until_ready(self) -> Array:
        self.backlog.block_until_ready(self._holder)
        return self

    def is_deleted(self) -> bool:
        with self.backlog.guard():
            settled = self._holder.settled
            return (self.stored() if settled is None else settled).is_deleted()

    def is_ready(self) -> bool:
        with self.backlog.guard():
            return self.stored().is_ready()  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        """Any other attribute of a plain array. To ask for one that it lacks costs no pass."""
        if name in self.__slots__ or not hasattr(type(self.stored()), name):
            raise AttributeError(f"an array has no attribute {name!r}")
        return getattr(self.__jax_array__(), name)


def stored(x: Any) -> Any:
    """A plain array with the type and the placement of `x`, whose values must not be used."""
    return x.stored() if type(x) is Deferred else x


Members: TypeAlias = dict[Backlog, dict[int, int]]
"""For each backlog among a call's arrays, which of its members lies at each position."""


def deferred_among(arrays: Sequence[Any]) -> list[int]:
    """The positions of those that are a `Deferred`."""
    return [i for i, x in enumerate(arrays) if type(x) is Deferred]


def members_among(arrays: Sequence[Any], deferred: Sequence[int]) -> Members:
    """The `Members` of the arrays at these positions, each of which is a `Deferred`."""
    found: Members = {}
    for position in deferred:
        array = arrays[position]
        found.setdefault(array.backlog, {})[position] = array.member
    return found


def guard_of(arrays: Sequence[Any], deferred: Sequence[int]) -> AbstractContextManager[Any]:
    """A block in which nothing else settles those arrays. Locks in one order cannot deadlock."""
    locks = {arrays[i].backlog.lock for i in deferred}
    return Atomic(sorted(locks, key=id)) if locks else nullcontext()


# What an array that is behind shares with the one that it stands for.
_DESCRIPTIONS = {
    *("aval", "shape", "dtype", "ndim", "size", "nbytes", "itemsize", "weak_type"),
    *("sharding", "committed", "is_fully_addressable", "is_fully_replicated"),
    *("_committed", "_sharding", "__numpy_dtype__"),
}
# More such descriptions, which JAX refuses to give of an array that is being overwritten.
_GUARDED_ATTRIBUTES = {"device", "format"}
_GUARDED_METHODS = {"devices", "platform", "on_device_size_in_bytes"}

# Python looks these up on the class, so `__getattr__` never sees them.
_BINARY = "add sub mul truediv floordiv divmod mod pow matmul and or xor lshift rshift"
_OTHER = (
    "eq ne lt le gt ge neg pos abs invert round bool int float complex index getitem setitem "
    "contains iter repr str format copy deepcopy reduce reduce_ex array array_namespace "
    "dlpack dlpack_device"
)
_SPECIAL_METHODS = [
    *(f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r")),
    *(f"__{name}__" for name in _OTHER.split()),
]


def _description(name: str) -> property:
    return property(lambda self: getattr(self.stored(), name))


def _guarded(ask: Callable[[Array], Any]) -> Callable[[Deferred], Any]:
    def answer(self: Deferred) -> Any:
        with self.backlog.guard():
            return ask(self.stored())

    return answer


def _read(name: str) -> property:
    return property(lambda self: getattr(self.__jax_array__(), name))


def _special_method(name: str) -> Callable[..., Any]:
    def method(self: Deferred, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.__jax_array__(), name)(*args, **kwargs)

    return method


def _forward_the_rest() -> None:
    inherited = (x for x in vars(Array) if not x.startswith("__") and x not in vars(Deferred))
    members: dict[str, Any] = {name: _read(name) for name in inherited}
    members |= {name: _special_method(name) for name in _SPECIAL_METHODS}
    members |= {name: _description(name) for name in _DESCRIPTIONS}
    members |= {name: property(_guarded(attrgetter(name))) for name in _GUARDED_ATTRIBUTES}
    members |= {name: _guarded(methodcaller(name)) for name in _GUARDED_METHODS}
    members["__len__"] = lambda self: self.shape[0]
    for name, member in members.items():
        setattr(Deferred, name, member)


_forward_the_rest()
accept_as_array(Deferred, lambda x: jax.typeof(x.stored()), Deferred.__jax_array__)
