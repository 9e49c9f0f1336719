"""Finds the user's own line of code, and words that several messages share."""

import inspect
import sys
import sysconfig
import warnings
from collections.abc import Sequence
from pathlib import Path

_LIBRARIES = (
    *(sysconfig.get_path(x) for x in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + "/",
    "<frozen ",
)
_MOST_NAMES = 3


def is_library(file: str) -> bool:
    """Whether this file is Python's own, an installed package's or ours."""
    return file.startswith(_LIBRARIES)


def is_keras(file: str) -> bool:
    """Whether this file is Keras's. A program that runs one has imported Keras."""
    folders = getattr(sys.modules.get("keras"), "__path__", ())
    return any(Path(file).is_relative_to(x) for x in folders)


def _users_frame() -> tuple[int, inspect.FrameInfo]:
    """The innermost frame of the user's code, or else the outermost, and its depth from here."""
    frames = inspect.stack(context=0)[1:]
    own = (i for i, frame in enumerate(frames) if not is_library(frame.filename))
    depth = next(own, len(frames) - 1)
    return depth, frames[depth]


def users_line() -> str:
    """The file and the line of the user's code that is running."""
    _, frame = _users_frame()
    return f"{frame.filename}:{frame.lineno}"


def warn(text: str) -> None:
    """Warns from the line of the user's code that is running."""
    depth, _ = _users_frame()
    warnings.warn(text, stacklevel=depth + 1)


def listed(names: Sequence[str]) -> str:
    """The first few names in backquotes, and how many more there are."""
    shown = ", ".join(f"`{x}`" for x in names[:_MOST_NAMES])
    return f"{shown} and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else shown
