"""What is built on `_sparse`: `lazy`, and row steps written by hand."""

from .laziness import lazy
from .select import Rows, select_rows
from .update import update_rows

__all__ = ["Rows", "lazy", "select_rows", "update_rows"]
