"""Sparse training with any Optax optimizer, by shrinking the tables to the batch's rows."""

from .select import Rows, select_rows
from .update import update_rows

__all__ = ["Rows", "select_rows", "update_rows"]
