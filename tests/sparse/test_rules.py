"""Each transform of the random steps by itself, on a table and on its gradient."""

import warnings

import pytest
from random_steps import MAY_BE_DENSE, OURS, PLAIN, TRANSFORMS, Recipe
from steps import close

NAMES = [x for x in TRANSFORMS if x not in MAY_BE_DENSE]
OVER_ALL_ROWS = {"over the norm", "over the largest"}
"""These need all the rows of a table, and only the written ones of a gradient."""


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_transform_has_the_dense_results_and_no_warning(name):
    recipe = Recipe(logged=() if name in OVER_ALL_ROWS else (name,), between=(name,))
    close(recipe.results(OURS), recipe.results(PLAIN), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in TRANSFORMS if x in MAY_BE_DENSE])
def test_a_transform_that_mixes_rows_has_the_dense_results(name):
    """A rule that claims too much would put it on rows, with other numbers."""
    recipe = Recipe(between=(name,))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "jit: .* densely")
        close(recipe.results(OURS), recipe.results(PLAIN), 1e-4)
