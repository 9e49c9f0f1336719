"""Sparse training with any Optax optimizer, by shrinking the tables to the batch's rows."""

from .catch_up import catch_up
from .idle import CatchUpState, settle
from .select import Rows, select_rows
from .update import update_rows

__all__ = ["CatchUpState", "Rows", "catch_up", "select_rows", "settle", "update_rows"]
