"""When a visit to some rows is quicker than a pass over their table.

The costs are those that were measured on a CPU. An accelerator also pays for each launch.
"""

from .._jaxpr import Var, shape

SMALLEST_TABLE = 2**15
"""A smaller array, in elements, is not worth looking at."""
FEWEST_UNUSED_ROWS = 2**10
"""An array that a step does not look up, and that has fewer rows, is taken for a dense layer."""
SMALLEST_ON_AN_ACCELERATOR = 2**22
"""A step on rows has some ten more launches for each table. By an estimate of 4 microseconds for a
launch and 3 TB/s of memory, a dense step on this many elements takes as long as those."""

_FEWEST_ROUNDS = 64
_LARGEST_BLOCK_ON_A_CPU = 2**13  # In rows.


def repays_its_launches(size: int, platform: str) -> bool:
    """Whether a table of so many elements is large enough to run on rows on this platform."""
    return platform == "cpu" or size >= SMALLEST_ON_AN_ACCELERATOR


def rounds_of_a_sweep(height: int, platform: str) -> int:
    """In how many blocks to sweep so many rows. A block takes scratch, and a round takes a wait."""
    to_stay_small = -(-height // _LARGEST_BLOCK_ON_A_CPU) if platform == "cpu" else 0
    return max(_FEWEST_ROUNDS, to_stay_small)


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
