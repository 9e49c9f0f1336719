"""Says, once each, what keeps a function from being as fast as it could be."""

from collections import deque
from collections.abc import Sequence

from .._sparse.messages import listed, users_line, warn

_WINDOW, _MOST_PASSES = 10, 7
"""A table may be settled after at most `_MOST_PASSES` of its last `_WINDOW` steps."""


class Adviser:
    """The warnings of one function, which may be traced many times."""

    def __init__(self, strict: bool) -> None:
        self._strict, self._given = strict, set[str]()

    def advise(self, text: str, kind: str | None = None) -> None:
        """Warns, unless it has already given this text or one of this kind. If strict, raises."""
        if self._strict:
            raise ValueError(f"jit: {text}")
        if (kind or text) not in self._given:
            warn(f"jit: {text}")
            self._given.add(kind or text)


def not_donated(tables: Sequence[str], arguments: Sequence[int | str]) -> str:
    """The text for `tables` that a step copies, and the `arguments` that it should donate."""
    numbers = tuple(sorted({x for x in arguments if isinstance(x, int)}))
    names = tuple(sorted({x for x in arguments if isinstance(x, str)}))
    options = [f"`donate_argnums={numbers[0] if len(numbers) == 1 else numbers}`"] * bool(numbers)
    options += [f"`donate_argnames={names}`"] * bool(names)
    return (
        f"each call copies {listed(tables)}, which would be written in place if donated. "
        f"Pass {' and '.join(options)} to `ja.jit`."
    )


class PassCounter:
    """Notices when a table is settled after nearly every step, which is as slow as a dense step."""

    def __init__(self, table: str, adviser: Adviser) -> None:
        self._table, self._adviser, self._has_advised = table, adviser, False
        self._steps, self._unsaid = 0, ""
        self._passes = deque[int](maxlen=_MOST_PASSES + 1)  # The step before each recent pass.

    def count_step(self) -> None:
        self._steps += 1

    def count_pass(self, is_read: bool, is_scattered: bool = False) -> None:
        """Notes a pass: for a read, for arrays that are split differently, or else for a call.

        A step has just made one of the second kind. An error now would lose its results.
        """
        if self._has_advised or self._steps in self._passes:
            return
        self._passes.append(self._steps)
        if len(self._passes) > _MOST_PASSES and self._steps - self._passes[0] < _WINDOW:
            self._has_advised = True
            self._unsaid = self._text(is_read, is_scattered)
            if not is_scattered:
                self.advise()

    def advise(self) -> None:
        """Says what has been noticed and not yet said, if anything."""
        text, self._unsaid = self._unsaid, ""
        if text:
            self._adviser.advise(text, kind="passes")

    def _text(self, is_read: bool, is_scattered: bool) -> str:
        if is_scattered:
            cause = "it and its slots are split differently over several processes"
            remedy = "Give its slots the same sharding as the table, in `out_shardings` too"
        elif is_read:
            cause = f"{users_line()} reads it or one of its slots"
            remedy = "Read it less often, or look up its rows in a function under `ja.jit`"
        else:
            cause = f"the call at {users_line()} cannot go on from the last step's results"
            remedy = (
                "Give a step the table and its slots as the last step returned them, and in other "
                "functions only look up rows"
            )
        return (
            f"`{self._table}` is brought up to date after nearly every step, which costs a pass "
            f"over all its rows, because {cause}. {remedy}."
        )
