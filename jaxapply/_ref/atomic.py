"""Makes a call on variables indivisible, for other threads and for Ctrl-C."""

import _signal  # type: ignore[import-not-found]  # The `signal` wrapper is 5 times slower.
import os
import threading
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet


class Lockable:
    """Something with a lock of its own, so that a slow call on it delays nothing else."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _LOCKABLES.add(self)


class Atomic:
    """A `with` block that holds the locks of `items`, and postpones Ctrl-C until it has ended.

    JAX deletes an array that it overwrites before it returns the new one, so an exception between
    the two would lose the value. A nested block may lock only what the outer one already holds.
    """

    def __init__(self, items: Iterable[Lockable]) -> None:
        self.items = sorted(items, key=id)  # Locks that are taken in one order cannot deadlock.
        self.handler: Any = None
        self.interrupt: tuple[Any, ...] = ()

    def __enter__(self) -> None:
        # Python runs handlers on the main thread alone, and only a callable one can raise.
        if threading.get_ident() == threading.main_thread().ident and callable(
            _signal.getsignal(_signal.SIGINT)
        ):
            self.handler = _signal.signal(_signal.SIGINT, self._postpone)
        for item in self.items:
            item.lock.acquire()

    def __exit__(self, *error: object) -> None:
        for item in self.items:
            item.lock.release()
        if self.handler:
            _signal.signal(_signal.SIGINT, self.handler)
        if self.interrupt:
            self.handler(*self.interrupt)

    def _postpone(self, *interrupt: object) -> None:
        self.interrupt = interrupt


def _renew_locks() -> None:
    """In a forked child, the threads that held locks are gone."""
    for item in _LOCKABLES:
        item.lock = threading.RLock()


_LOCKABLES: WeakSet[Lockable] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
