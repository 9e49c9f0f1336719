"""What is built on `_sparse`: optimizers for one step a call, and row steps written by hand."""

from .._sparse.state import CatchUpState
from .catching_up import catch_up, settle
from .laziness import lazy
from .select import Rows, select_rows
from .update import update_rows

__all__ = ["CatchUpState", "Rows", "catch_up", "lazy", "select_rows", "settle", "update_rows"]
