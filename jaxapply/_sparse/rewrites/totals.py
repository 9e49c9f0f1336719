"""Takes a total without building what it is the total of.

A reduction over one flat vector of all the gradients becomes one over each gradient. A sum over
devices of a value that is the same on all of them becomes a product.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial, reduce

import jax.numpy as jnp
from jax import Array, lax

from ..._jaxpr import Equation, Var, reachable, shape
from ..graph import StepGraph
from ..profit import is_long_vector
from ..rules import rule_of
from ..rules.rule import bind_unplaced
from .editing import Replacement, edited
from .uniform import Uniforms


def with_totals_of_parts(graph: StepGraph) -> StepGraph:
    return edited(graph, partial(_replacement, graph, Uniforms(graph)))


def _replacement(graph: StepGraph, uniforms: Uniforms, equation: Equation) -> Replacement | None:
    if equation.primitive.name == "psum_invariant":
        return _sum_of_copies(graph, equation)
    reduction = rule_of(equation).reduction
    if reduction and reduction.applies(equation) and all(map(is_long_vector, equation.invars)):
        return _total_of_parts(graph, uniforms, equation)
    return None


def _sum_of_copies(graph: StepGraph, psum: Equation) -> Replacement | None:
    """`pmean` of a gradient that `grad` has already summed, as it does under `shard_map`."""
    copy = graph.maker.get(psum.invars[0])
    if copy is None or copy.primitive.name != "pvary" or not graph.is_tall(psum.invars[0]):
        return None
    if set(copy.params["axes"]) != set(psum.params["axes"]) or len(psum.invars) > 1:
        return None
    (original,) = copy.invars
    return Replacement([original], lambda x: [x[original] * lax.axis_size(psum.params["axes"])])


def _total_of_parts(graph: StepGraph, uniforms: Uniforms, total: Equation) -> Replacement | None:
    """The total of a vector that is made element by element of one concatenation and of scalars."""

    def made_of(var: Var) -> list[Var]:
        is_elementwise = var in graph.maker and rule_of(graph.maker[var]).is_elementwise
        return list(graph.operands(var)) if is_elementwise and var not in uniforms else []

    members = reachable(total.invars, made_of)
    leaves = [x for x in members if not made_of(x) and x not in uniforms]
    if len(leaves) != 1 or graph.made_by(leaves[0]) != "concatenate":
        return None
    parts = [x for x in _parts(graph, leaves[0]) if x.aval.size]

    def total_of(values: Mapping[Var, Array], part: Var) -> Array:
        @cache
        def of_part(var: Var) -> Array:
            if var is leaves[0]:
                return values[part]
            if var in uniforms:
                return lax.broadcast(uniforms.scalar(var, values), shape(part))
            return bind_unplaced(graph.maker[var], [of_part(x) for x in graph.operands(var)])

        return bind_unplaced(total, [of_part(x) for x in total.invars])

    def combined(values: Mapping[Var, Array]) -> list[Array]:
        reduction = rule_of(total).reduction
        assert reduction is not None
        totals = [total_of(values, x) for x in parts]
        return [reduce(lambda a, b: reduction.with_repeats(a, b, jnp.ones(())), totals)]

    return Replacement([*parts, *uniforms.sources(members)], combined)


def _parts(graph: StepGraph, var: Var) -> Sequence[Var]:
    """The vectors that one is joined from, however many concatenations that takes."""
    if graph.made_by(var) != "concatenate":
        return [var]
    return [part for x in graph.operands(var) for part in _parts(graph, x)]
