"""When a visit to some rows is quicker than a pass over their table, as was measured on a CPU."""

from .._jaxpr import Var, shape

SMALLEST_TABLE = 2**15
"""A smaller array, in elements, is not worth looking at."""
FEWEST_UNUSED_ROWS = 2**10
"""An array that a step does not look up, and that has fewer rows, is taken for a dense layer."""


def cost_of_visits(places: int, elements: int) -> int:
    """What it costs to visit so many elements in so many places, where a pass costs 1 for each."""
    return 32 * places + 2 * elements


def is_profitable(size: int, height: int, count: int) -> bool:
    """Whether a visit to so many rows of a table of this size is quicker than a pass over it."""
    return size >= max(SMALLEST_TABLE, cost_of_visits(count, count * (size // height)))


def is_long_vector(var: Var) -> bool:
    """Whether it could hold a table among other things, as a flat vector of all gradients does."""
    is_vector = len(shape(var)) == 1 and isinstance(shape(var)[0], int)
    return is_vector and shape(var)[0] >= SMALLEST_TABLE
