"""Wraps Python's signal handlers for a while, and leaves what the system does with each signal."""

import ctypes
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, TypeVar

from .atomic import runs_handlers

T = TypeVar("T")
Context = Callable[[], AbstractContextManager[Any]]

# Room for any system's `struct sigaction`. Its first word is the handler.
_Disposition = ctypes.c_void_p * 32


def with_handlers_inside(context: Context, function: Callable[[], T]) -> T:
    """`function()`, during which the program's signal handlers run inside `context()`.

    A signal that C code has taken over is left out, though that code may pass it on to Python.
    To wrap its handler would evict the C code for a moment, in which it could miss the signal.
    """
    wrappers = {
        number: partial(_run_inside, context, handler)
        for number, handler in _handlers_of_the_program().items()
    }
    try:
        for number, wrapper in wrappers.items():
            _set_handler(number, wrapper)
        return function()
    finally:  # Not a `with` block, since a handler can raise before the first line of `__exit__`.
        try:
            _unwrap(wrappers)
        except BaseException:  # From a handler.
            _unwrap(wrappers)
            raise


def _handlers_of_the_program() -> dict[int, Any]:
    """The handlers that could interrupt this thread, and whose signals go straight to Python."""
    if not runs_handlers():
        return {}
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return {
        number: handler
        for number, handler in handlers.items()
        if callable(handler) and handler is not signal.default_int_handler and _is_pythons(number)
    }


def _run_inside(context: Context, handler: Any, number: int, frame: Any) -> None:
    with context():
        handler(number, frame)


def _unwrap(wrappers: dict[int, partial[None]]) -> None:
    for number, wrapper in wrappers.items():
        _, handler = wrapper.args
        if signal.getsignal(number) is wrapper:  # The function may have set another.
            _set_handler(number, handler)


def _set_handler(number: int, handler: Any) -> None:
    """`signal.signal`, without its reset of the signal's mask and flags, such as `SA_RESTART`."""
    if sys.platform == "win32":  # It has neither.
        signal.signal(number, handler)
        return
    before, sigaction = _disposition(number), _sigaction()
    try:
        signal.signal(number, handler)
    finally:
        sigaction(number, before, None)


def _is_pythons(number: int) -> bool:
    """Whether the system gives the signal to Python. Windows has no harmless way to ask."""
    return sys.platform == "win32" or _disposition(number)[0] == _pythons_c_handler()


@cache
def _pythons_c_handler() -> int:
    """The address of the C function that `signal.signal` installs for every Python handler."""
    spare = signal.SIGXFSZ  # Python ignores this signal, and so does the handler below.
    handler, before, sigaction = signal.getsignal(spare), _disposition(spare), _sigaction()
    try:
        signal.signal(spare, lambda *_: None)
        return _disposition(spare)[0]
    finally:
        signal.signal(spare, handler or signal.SIG_DFL)
        sigaction(spare, before, None)


def _disposition(number: int) -> Any:
    disposition = _Disposition()
    _sigaction()(number, None, disposition)
    return disposition


@cache
def _sigaction() -> Any:
    return ctypes.PyDLL(None).sigaction
