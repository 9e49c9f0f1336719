"""Follows each table through a program, into every loop, branch and call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..._jaxpr import (
    Equation,
    Flat,
    LoopParts,
    Var,
    body,
    branches_that_may_run,
    loop_parts,
    opened,
    shape,
)
from ..profit import SMALLEST_TABLE
from .contents import (
    WRITES,
    Activation,
    Content,
    Image,
    Site,
    new_table,
    of_constant,
    results_of,
    size,
)


@dataclass(frozen=True)
class Use:
    """An equation of the program, with what it reads.

    Attributes:
        variables: Its operands. For a loop, they are the values that the loop itself moves whole.
        contents: The content of each of those.
        enclosure: The outermost branch, `shard_map` or batched loop around it, if any.
    """

    site: Site
    variables: Sequence[Var]
    contents: Sequence[Content]
    enclosure: Site | None


@dataclass(frozen=True)
class Walk:
    """The equations of a program at any depth, and the contents of its results."""

    uses: Sequence[Use]
    results: Sequence[Content]


def walked(jaxpr: Any, arguments: int, *, keeps_dead_code: bool) -> Walk:
    """The walk of a program whose constants, and so many of whose first inputs, may be tables."""
    inputs = enumerate(opened(jaxpr)[0].invars)
    given = [new_table(var, i) if i < arguments else None for i, var in inputs]
    walker = _Walker(keeps_dead_code)
    results = walker.walk(jaxpr, given, None, None)
    return Walk(walker.uses, results)


class _Walker:
    """Collects the `uses` of a program."""

    def __init__(self, keeps_dead_code: bool) -> None:
        self._keeps_dead_code = keeps_dead_code
        self.uses: list[Use] = []

    def walk(
        self, jaxpr: Any, given: Sequence[Content], owner: Site | None, enclosure: Site | None
    ) -> list[Content]:
        """The contents of the results of a jaxpr that `owner` runs, from those of its inputs."""
        around = (owner.equation, *owner.callers) if owner else ()
        flat = Flat(jaxpr, _body_if_large, keeps_dead_code=self._keeps_dead_code)
        contents = {var: of_constant(var, value) for var, value in flat.constants.items()}
        contents.update(zip(flat.inputs, given, strict=True))
        for equation in flat.equations:
            callers = flat.callers.get(equation.outvars[0], ()) if equation.outvars else ()
            operands = [contents.get(x) for x in equation.invars]
            results = self._results(Site(equation, (*callers, *around)), operands, enclosure)
            contents.update(zip(equation.outvars, results, strict=False))
        return [contents.get(x) for x in flat.outputs]

    def _results(
        self, site: Site, operands: list[Content], enclosure: Site | None
    ) -> Sequence[Content]:
        if loop := loop_parts(site.equation, operands):
            return self._loop(site, loop, enclosure)
        if branches := _enclosed_jaxprs(site.equation):
            return self._enclosed(site, branches, operands, enclosure or site)
        self.uses.append(Use(site, site.equation.invars, operands, enclosure))
        return results_of(site, operands)

    def _loop(self, site: Site, loop: LoopParts[Content], enclosure: Site | None) -> list[Content]:
        variables = loop_parts(site.equation, site.equation.invars)
        assert variables is not None
        inner = enclosure or (site if loop.is_batched else None)
        constants = [_repeated(x, loop.rounds or 1) for x in loop.constants]
        olds = [_carried(site, *pair) for pair in zip(variables.starts, loop.starts, strict=True)]
        slices = [_sliced(site, _repeated(x, loop.rounds or 1)) for x in loop.stacked]
        results = self.walk(loop.body, [*constants, *olds, *slices], site, inner)
        if loop.test:
            self.walk(loop.test, [*loop.test_constants, *olds], site, inner)

        stacked_outputs = opened(loop.body)[0].outvars[len(olds) :]
        self.uses.append(Use(site, variables.stacked, loop.stacked, enclosure))
        self.uses.append(Use(site, stacked_outputs, results[len(olds) :], enclosure))
        if loop.is_batched:  # Each round selects between the old and the new value of each item.
            self.uses.append(Use(site, variables.starts, loop.starts, enclosure))
        return loop.starts

    def _enclosed(
        self, site: Site, branches: list[Any], operands: list[Content], enclosure: Site
    ) -> list[Content]:
        """The results of an equation that runs one of these jaxprs on its last operands."""
        equation = site.equation
        results: list[Content] = [None] * len(equation.outvars)
        for branch in branches:
            inputs, outputs = opened(branch)[0].invars, opened(branch)[0].outvars
            skipped = len(operands) - len(inputs)
            given = zip(equation.invars[skipped:], operands[skipped:], inputs, strict=True)
            own = self.walk(branch, [_resized(*x) for x in given], site, enclosure)
            for i, x in enumerate(zip(outputs, own, equation.outvars, strict=True)):
                results[i] = results[i] or _resized(*x)
        return results


def _body_if_large(equation: Equation) -> Any:
    """The jaxpr of a call, unless all its values are far too small to be part of a table."""
    is_large = any(8 * size(x) >= SMALLEST_TABLE for x in (*equation.invars, *equation.outvars))
    return body(equation) if is_large else None


def _enclosed_jaxprs(equation: Equation) -> list[Any]:
    """The jaxprs that a `cond`, a `shard_map` or the like runs on its last operands.

    The comparison of a `sort` is none, since it takes single elements.
    """

    def fits(jaxpr: Any) -> bool:
        inner = opened(jaxpr)[0]
        if len(inner.invars) > len(equation.invars) or len(inner.outvars) != len(equation.outvars):
            return False
        pairs = zip(inner.invars[::-1], equation.invars[::-1], strict=False)
        return all(len(shape(x)) == len(shape(y)) for x, y in pairs)

    if body(equation) is not None or equation.primitive.name in WRITES:
        return []
    return [x for x in branches_that_may_run(equation) if fits(x)]


def _repeated(content: Content, rounds: int) -> Content:
    """The content of an operand that a loop does not carry, as its body sees it."""
    if not isinstance(content, Image):
        return content
    return replace(content, repeats=content.repeats * rounds)


def _sliced(scan: Site, stacked: Content) -> Content:
    """The content of what a round of a `scan` gets of a stacked operand."""
    if not isinstance(stacked, Image):
        return None
    return replace(stacked, is_in_place=False, moved_by=stacked.moved_by or scan)


def _carried(loop: Site, var: Var, start: Content) -> Content:
    """The content of what a loop carries.

    A large array that starts as no table becomes one, unless it is the state of a loop in a loss.
    """
    if not isinstance(start, Image | Activation) and not loop.is_differentiated:
        start = new_table(var) or start
    if not isinstance(start, Image):
        return start
    return replace(start, depth=start.depth + 1, repeats=1, moved_by=None)


def _resized(old: Var, content: Content, new: Var) -> Content:
    """A content on the other side of a `shard_map`, where one device sees more or less of it."""
    if not isinstance(content, Image) or not size(old):
        return content
    return replace(content, size=max(content.size * size(new) // size(old), 1))
