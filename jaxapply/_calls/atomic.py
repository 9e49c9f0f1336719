"""Makes a call on variables indivisible, for other threads and for signal handlers."""

from _signal import getsignal, signal, valid_signals  # type: ignore  # `signal` is 5 times slower.
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from threading import get_ident, main_thread
from typing import Any

_SIGNALS = tuple(valid_signals())


class Atomic:
    """A `with` block that holds `locks`, and postpones every signal handler until it has ended.

    JAX deletes an array that it overwrites before it returns the new one. A handler that ran
    between the two would find no value, and one that raised would lose it. With `at_once`, handlers
    are not postponed but run inside that context.
    """

    def __init__(self, locks: Sequence[Any], at_once: Callable[[], Any] | None = None) -> None:
        self.locks, self.at_once, self.open = locks, at_once, True
        self.handlers: dict[int, Any] = {}
        self.postponed: dict[int, Any] = {}

    def __enter__(self) -> None:
        if get_ident() == main_thread().ident:  # No other thread runs handlers.
            try:
                for number in filter(getsignal, _SIGNALS):
                    if callable(handler := getsignal(number)):
                        self.handlers[number] = handler
                        signal(number, self)
            except BaseException:  # From a handler whose turn had not come.
                self.locks = ()
                self.__exit__()
                raise
        for lock in self.locks:
            lock.acquire()

    def __exit__(self, *error: object) -> None:
        for lock in self.locks:
            lock.release()
        try:
            for number, handler in self.handlers.items():
                if getsignal(number) is self:
                    signal(number, handler)
        except BaseException:  # From a handler that was already back.
            self.locks = ()
            self.__exit__()
            raise
        self.open = False
        if self.postponed:
            with ExitStack() as stack:  # Each runs, even if an earlier one raises.
                for number, frame in reversed(self.postponed.items()):
                    stack.callback(self.handlers[number], number, frame)

    def __call__(self, number: int, frame: Any) -> None:
        if self.open and not self.at_once:
            self.postponed[number] = frame
        else:
            with (self.at_once or nullcontext)():
                self.handlers[number](number, frame)
