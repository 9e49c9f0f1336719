"""Each transform of the random steps is on rows by itself, on a table and on its gradient."""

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
