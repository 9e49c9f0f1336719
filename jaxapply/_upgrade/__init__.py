"""Opens the optimizer state that an earlier release saved.

Releases 0.2 and 0.3 had a wrapper, `catch_up`, under which a table's rows could still owe steps
when they were saved. Nothing here writes its state, so these formats never change.

    checkpoint.py  the saved arrays by their paths, and the wrapper's state among them
    format_2.py    takes the steps that rows owe to the wrapper of 0.2
    format_3.py    takes the steps that rows owe to the wrapper of 0.3
    upgrade.py     the public function, which leaves the state of the optimizer that was wrapped
"""

from .checkpoint import CatchUpState
from .upgrade import upgrade

__all__ = ["CatchUpState", "upgrade"]
