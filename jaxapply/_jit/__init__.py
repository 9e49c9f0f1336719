"""`jit`: a compiled call that owns its results, and so can leave a table's idle rows behind.

jitted     the decorator: splits a call's arguments, and finds their trace
routines   the short way, for a call that is like an earlier one
traces     one trace of the function, for each type of its arrays
placement  the platform and the split of those arrays, which a trace cannot see
programs   the programs of a trace on one placement, and which of them fits a call's arrays
compiled   an interpreted step, compiled so that its tables are written in place
dense      native loops for the optimizer of a step that has no table on rows
backlog    the arrays that are behind together, with what their rows still owe
deferred   the `jax.Array` that stands for one of those, and is up to date whenever it is read
advice     the warnings about donation and frequent reads
keras      `jit_keras`
explaining `explain`
"""

from .explaining import explain
from .jitted import jit
from .keras import jit_keras

__all__ = ["explain", "jit", "jit_keras"]
