"""Makes a call on variables indivisible, for other threads and for signal handlers.

Python notes a signal when it arrives, and runs the handler later, in the thread that it has on
record as the main one. While that record names no thread, the notes wait. So a call blanks the
record, and needs no change to any signal.

The record is private to CPython, but each public way has a fault. `signal.signal` evicts a handler
that C code has installed, such as JAX's for preemption, and a signal that arrives before it is put
back is lost. A mask diverts the signal to another thread, which notes it all the same. And a call
that is moved to another thread leaves JAX's thread-local settings behind.
"""

import ctypes
import warnings
from _signal import SIGINT, signal  # type: ignore  # Handlers can interrupt `signal`'s wrapper.
from collections.abc import Sequence
from functools import cache
from typing import Any

_NO_THREAD = 0
_SEARCHED_BYTES = 2048  # The record is in the first 1024 in every version from 3.11 to 3.14.
_run_waiting_handlers = ctypes.pythonapi["Py_MakePendingCalls"]
_this_thread = ctypes.PYFUNCTYPE(ctypes.c_ulong)(("PyThread_get_thread_ident", ctypes.pythonapi))


class Atomic:
    """A `with` block that holds `locks`, and postpones Python's signal handlers until it has ended.

    JAX deletes an array that it overwrites before it returns the new one. A handler that ran
    between the two would find no value, and one that raised would lose it. Handlers that were
    installed from C run at once. As in a thread, code in the block cannot call `signal.signal`.
    """

    __slots__ = "_locks", "_thread"

    def __init__(self, locks: Sequence[Any]) -> None:
        self._locks, self._thread = locks, _NO_THREAD

    def __enter__(self) -> None:
        if runs_handlers():  # Not so in another thread, or inside another block.
            record = _record_of_main_thread()
            self._thread = record.value
            record.value = _NO_THREAD
        for lock in self._locks:
            lock.acquire()

    def __exit__(self, *error: object) -> None:
        for lock in self._locks:
            lock.release()
        if self._thread != _NO_THREAD:
            _record_of_main_thread().value = self._thread
            _run_waiting_handlers()


def runs_handlers() -> bool:
    """Whether Python would now run a signal handler in this thread."""
    try:
        signal(SIGINT, None)  # It changes nothing: it checks the thread, and then refuses None.
    except ValueError:
        return False
    except TypeError:
        pass
    return True


@cache
def _record_of_main_thread() -> ctypes.c_ulong:
    """CPython's `_PyRuntime.main_thread`, for a caller that `runs_handlers`.

    Its place differs between versions, so it is found by its value and confirmed by its effect.
    """
    if hasattr(ctypes.pythonapi, "_PyRuntime"):
        start = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
        for offset in range(0, _SEARCHED_BYTES, ctypes.sizeof(ctypes.c_void_p)):
            word = ctypes.c_ulong.from_address(start + offset)
            if word.value == _this_thread() and _stops_handlers_when_blank(word):
                return word
    warnings.warn(
        "jaxapply: it cannot postpone signal handlers in this build of Python, so Ctrl-C during an "
        "update may lose the arrays that are being updated",
        RuntimeWarning,
        stacklevel=2,
    )
    return ctypes.c_ulong(_NO_THREAD)


def _stops_handlers_when_blank(word: ctypes.c_ulong) -> bool:
    thread = word.value
    try:
        word.value = _NO_THREAD
        return not runs_handlers()
    finally:
        word.value = thread
