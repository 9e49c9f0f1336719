"""Notices when a name through which a function reached a `Ref` is bound to something else."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter, itemgetter
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from .._jaxpr import reachable
from .._ref.cell import Cell
from .._ref.variable import Ref

Step = Callable[[Any], Any]

_MOST = 20_000  # The objects to look at, nearest first, since a function may reach a whole dataset.
_PLAIN = {int, float, bool, str, bytes, type(None)}


class Bindings:
    """The variables, attributes and items that lead from `root` to the `Ref`s of these cells.

    The objects on the way are known only by number, so none of them is kept alive.
    """

    def __init__(self, root: Any, cells: Collection[Cell]) -> None:
        objects, numbers, steps, holders = [root], {id(root): 0}, [], defaultdict(list)
        for holder, x in enumerate(objects if cells else ()):
            for step, child in _children(x) if len(objects) < _MOST else ():
                if type(child) not in _PLAIN:
                    if (number := numbers.setdefault(id(child), len(objects))) == len(objects):
                        objects.append(child)
                    steps.append((holder, step, number))
                    holders[number].append(holder)
        refs = ((i, x._cell) for i, x in enumerate(objects) if issubclass(type(x), Ref))
        self._cells = {i: cell for i, cell in refs if cell in cells}
        needed = set(reachable(self._cells, holders.__getitem__))
        self._steps = [x for x in steps if x[2] in needed]

    def hold(self, root: Any) -> bool:
        """Whether the same steps from this `root` end in the same cells."""
        objects = {0: root}
        try:
            for holder, step, number in self._steps:
                if objects.setdefault(number, x := step(objects[holder])) is not x:
                    return False
            for number, cell in self._cells.items():
                if objects[number]._cell is not cell:
                    return False
        except (AttributeError, LookupError, TypeError, ValueError):
            return False
        return True


def _children(x: Any) -> Iterator[tuple[Step, Any]]:
    """What `x` holds, each with the step to it. No property is run."""
    kind, names = type(x), list[str]()
    if issubclass(kind, (Ref, type, ModuleType)):
        return
    if kind is FunctionType:
        for name in _names(x.__code__) & x.__globals__.keys():
            yield partial(_global, name), x.__globals__[name]
        for i, variable in enumerate(x.__closure__ or ()):
            with suppress(ValueError):  # It has no value yet.
                yield partial(_nonlocal, i), variable.cell_contents
    elif kind in (MethodType, partial):
        names = ["__self__", "__func__"] if kind is MethodType else ["func", "args", "keywords"]
    elif issubclass(kind, (dict, list, tuple)) and len(x) < _MOST:
        for key, child in dict.items(x) if issubclass(kind, dict) else enumerate(x):
            yield itemgetter(key), child
    else:
        with suppress(AttributeError, TypeError):
            for name, child in object.__getattribute__(x, "__dict__").items():
                yield partial(_attribute, name), child
    yield from ((attrgetter(name), getattr(x, name)) for name in names)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(x) for x in code.co_consts if type(x) is CodeType))


def _global(name: str, function: Any) -> Any:
    return function.__globals__[name]


def _nonlocal(place: int, function: Any) -> Any:
    return function.__closure__[place].cell_contents


def _attribute(name: str, x: Any) -> Any:
    return x.__dict__[name]
