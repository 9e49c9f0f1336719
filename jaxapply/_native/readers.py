"""Finds what else reads an array that a loop is about to overwrite, so that the loop can wait.

In a training step, the gradient of the layer below reads a weight, and the weight's own update does
not depend on it. Unless XLA can see that this reader comes first, JAX 0.10 copies the weight before
the loop and again after it. A `fuse` is traced without the code around it, but by the time that it
is lowered, all that comes before it is in the program. So the readers are looked for there.

Any earlier value is a valid operand of a loop, which ignores it. A wrong answer costs only speed.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
from jax.extend.mlir import ir

_XLA_COPIES = jax.__version_info__ < (0, 12, 2)  # From then on, it puts the readers first itself.
_CHEAP = 2**12  # The elements of an array whose copies cost next to nothing.
# XLA stores the results of these. It may compute any other operation inside that one's users.
_STORED = {"dot_general", "convolution", "gather", "scatter", "reduce", "reduce_window", "sort"}
_STORED |= {"custom_call", "while", "case", "if", "fft", "triangular_solve", "cholesky"}


def unordered_readers(
    module: Any, overwritten: Sequence[ir.Value], operands: Sequence[ir.Value]
) -> list[ir.Value]:
    """The fewest values that a call with these `operands` must also wait for.

    `module` is JAX's context for the program, which is being written just before that call.
    """
    if not _XLA_COPIES:
        return []
    search, block = _Search(module), ir.InsertionPoint.current.block
    found = [x for value in overwritten for x in search.readers(value, block).stored]
    return search.ancestry.last_of(found, operands)


def are_out_of_sight(module: Any, operands: Sequence[Any]) -> bool:
    """Whether a step on these operands lies in a `jit` of its own, whose caller may read them.

    That call is written only after the function that it calls. So this goes by the types of the
    arguments that the whole program has read so far.
    """
    block = ir.InsertionPoint.current.block
    if not _XLA_COPIES or not operands or "main" not in module.symbol_table:
        return False
    (main,) = module.symbol_table["main"].regions[0].blocks
    if block == main:
        return False
    given = [x for x in operands if isinstance(x.owner, ir.Block) and _size(x) > _CHEAP]
    search, types = _Search(module), {x.type for x in given}
    if any(search.readers(x, block).stored for x in given):
        return False
    return any(search.readers(x, main).stored for x in main.arguments if x.type in types)


class _Ancestry:
    """Which stored values each value of a program is computed from, as the bits of an integer.

    It holds only the hashes of values, so that it does not keep the program alive.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._own: dict[int, int] = {}
        self._before: dict[int, int] = {}

    def last_of(self, values: Sequence[ir.Value], known: Sequence[ir.Value]) -> list[ir.Value]:
        """Those of the stored `values` that neither another nor the `known` ones come after."""
        if not values:
            return []
        covered = 0
        for value in values:
            covered |= self._earlier(value)
        for value in known:
            covered |= self._through(value)
        return [x for x in dict.fromkeys(values) if not self._own[hash(x)] & covered]

    def needs(self, later: ir.Value, stored: ir.Value) -> bool:
        """Whether `later` is the `stored` value, or is computed from it."""
        return bool(self._through(later) & self._own.get(hash(stored), 0))

    def is_computed(self, value: ir.Value) -> bool:
        """Whether it is a stored value, or comes after one."""
        return bool(self._through(value))

    def count_before(self, value: ir.Value) -> int:
        return self._earlier(value).bit_count()

    def _through(self, value: ir.Value) -> int:
        return self._earlier(value) | self._own[hash(value)]

    def _earlier(self, value: ir.Value) -> int:
        pending = [value]  # A program is too deep for recursion.
        while pending:
            if hash(pending[-1]) in self._before:
                pending.pop()
                continue
            maker = pending[-1].owner
            operands = [] if isinstance(maker, ir.Block) else list(maker.operands)
            if unknown := [x for x in operands if hash(x) not in self._before]:
                pending += unknown
            else:
                self._record(pending.pop(), operands)
        return self._before[hash(value)]

    def _record(self, value: ir.Value, operands: Sequence[ir.Value]) -> None:
        before = 0
        for key in map(hash, operands):
            before |= self._before[key] | self._own[key]
        maker: Any = value.owner
        name = None if isinstance(maker, ir.Block) else _name(maker)
        own = 1 << next(self._numbers) if name in _STORED or name == "call" else 0
        # XLA opens a call, whose results may then be ready at different times.
        for result in maker.results if name in _STORED else [value]:
            self._before[hash(result)], self._own[hash(result)] = before, own


_ANCESTRIES: WeakKeyDictionary[Any, _Ancestry] = WeakKeyDictionary()


class _Readers(NamedTuple):
    """What reads a value in one block of a program.

    Attributes:
        stored: Values that are ready only when those reads are over.
        returned: The positions of the block's results whose users may still read it.
    """

    stored: list[ir.Value]
    returned: list[int]


class _Search:
    """Follows a value through the operations that XLA may fuse, and into calls."""

    def __init__(self, module: Any) -> None:
        self._functions = module.symbol_table
        self.ancestry = _ANCESTRIES.setdefault(module.context, _Ancestry())

    def readers(self, value: ir.Value, block: ir.Block) -> _Readers:
        found, views, seen = _Readers([], []), [value], {value}
        for view in views:
            further: list[ir.Value] = []
            for user, position in _users(view, block):
                name = _name(user)
                if name == "return":
                    found.returned.append(position)
                elif name == "call":
                    inner = self._in_call(user, position)
                    found.stored.extend(inner.stored)
                    further += [user.results[i] for i in inner.returned]
                elif name == "optimization_barrier":
                    further.append(user.results[position])
                elif name in _STORED:
                    # XLA may see through an unused result of a loop, such as a constant.
                    arrays = [x for x in user.results if isinstance(x.type, ir.RankedTensorType)]
                    used = [x for x in arrays if any(x.uses)]
                    found.stored.extend((used or arrays)[:1])
                elif not self._makes_an_activation(user, view):
                    further += user.results
            views += [x for x in dict.fromkeys(further) if x not in seen]
            seen.update(further)
        return found

    def _makes_an_activation(self, user: Any, view: ir.Value) -> bool:
        """Whether it broadcasts an array, or mixes it with a computed one, as for a bias.

        To wait for all that follows would hold many gradients, to spare the copy of a small array.
        """
        if _name(user) == "broadcast_in_dim":
            return _size(user.result) > _size(view)
        others = [x for x in user.operands if x != view and not isinstance(x.owner, ir.Block)]
        arrays = [x for x in others if _name(x.owner) != "broadcast_in_dim"]
        return any(self.ancestry.is_computed(x) for x in arrays)

    def _in_call(self, call: Any, position: int) -> _Readers:
        """The readers of a call's operand. The first result to need each one stands for it."""
        name = ir.FlatSymbolRefAttr(call.attributes["callee"]).value
        (body,) = self._functions[name].regions[0].blocks
        inner = self.readers(body.arguments[position], body)
        returned = list(body.operations[len(body.operations) - 1].operands)
        stored = []
        for reader in self.ancestry.last_of(inner.stored, []):
            later = [i for i, x in enumerate(returned) if self.ancestry.needs(x, reader)]
            if later:
                first = min(later, key=lambda i: self.ancestry.count_before(returned[i]))
                stored.append(call.results[first])
        return _Readers(stored, inner.returned)


def _users(value: ir.Value, block: ir.Block) -> Iterator[tuple[Any, int]]:
    """The operations of a block that use a value, themselves or inside, and as which operand."""
    for use in value.uses:
        user = use.owner.operation
        while user.parent is not None and user.block != block:
            user = user.parent
        if user.parent is not None:
            yield user, use.operand_number


def _name(operation: Any) -> str:
    return operation.operation.name.partition(".")[2]


def _size(value: ir.Value) -> int:
    return math.prod(ir.RankedTensorType(value.type).shape)
