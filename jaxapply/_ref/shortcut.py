"""The fast path of `_core.shortcut` for eager calls, adapted to update cells in place."""

from collections.abc import Callable
from typing import Any

import jax

from .._core.call import Call
from .._core.dense import dense_call
from .._core.shortcut import check_and_run, split
from .._core.sparse import sparse_call
from .._state_ops import assign_call, scatter_call
from .atomic import Atomic
from .cell import Cell, debugging

_CHECKS = {dense_call, sparse_call, assign_call, scatter_call}
_run = jax.jit(check_and_run, static_argnums=0, donate_argnums=1)


def shortcut(
    op: str, check: Callable[..., Call], how: Any, cells: list[Cell], operands: dict[str, Any]
) -> bool:
    """Runs `check(op, how, *cells, **operands)` in place if it can. Returns whether it did."""
    if check not in _CHECKS or not cells[0].plain or debugging():
        return False
    if not (parts := split(how, cells[0], operands)):
        return False
    with Atomic(cells):
        arrays = [cell.content for cell in cells if cell.plain]
        if len(arrays) < len(cells):
            return False
        arrays = _run((op, check, how, *parts[0]), arrays, parts[1])
        for cell, array in zip(cells, arrays, strict=True):
            cell.content = array
    return True
