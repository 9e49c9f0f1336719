"""Gives native loops to the optimizer of a step that has no table on rows."""

from collections.abc import Collection
from dataclasses import replace

from .._native.tail import with_fused_tail
from .._sparse.interpreter import Interpretation, with_safety_net


def with_dense_loops(
    step: Interpretation, donated: Collection[int], platform: str
) -> Interpretation:
    """The step to compile, when the arguments at these positions are donated.

    One that was rebuilt for its tables already writes all its results in a `fuse`.
    """
    if step.structure is not None or platform != "cpu":
        return step
    fused = with_safety_net(lambda: with_fused_tail(step.jaxpr, donated), lambda _: None)
    return replace(step, jaxpr=fused.jaxpr, in_place=fused.in_place) if fused else step
