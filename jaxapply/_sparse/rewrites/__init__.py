"""Says the same step in the terms that the analysis knows: whole rows, named by the first axis.

Each rewrite takes a graph and returns one with the same results, apart from rounding.

masks          turns an update of a long slice into a choice by the row's number
slices         turns a long window at a fixed place into a slice or a concatenation
merging        merges the leading axes of each stack, with `flat_ids` for its lookups and writes
lookups        moves a lookup in front of whatever joins, pads or slices its table
totals         reduces the parts of a concatenation one by one, and sums equal copies by a product
uniform        finds the arrays that are all one scalar
editing        builds the new graph
"""

from ..graph import StepGraph
from ..survey import TableShapes
from .lookups import with_direct_lookups
from .masks import with_masks
from .merging import merged
from .slices import with_slices
from .totals import with_totals_of_parts


def rewritten(graph: StepGraph, shapes: TableShapes) -> StepGraph:
    """The graph after all the rewrites. Its inputs and outputs have their merged shapes."""
    graph = with_masks(graph, shapes)
    graph = with_slices(graph, shapes)
    graph = merged(graph, shapes)
    graph = with_direct_lookups(graph)
    return with_totals_of_parts(graph)
