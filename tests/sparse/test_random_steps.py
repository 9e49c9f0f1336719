"""`sparse` and `ja.jit` as compilers: random steps give their dense results, and warn of a pass."""

import warnings
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import jax
import pytest
import random_steps
from compiled import as_for_users, cpu_only
from random_steps import MAY_BE_DENSE, OURS, PLAIN, Recipe, recipes
from steps import close, taller

TALL = 2**26
ROLES = {
    "between": [(x,) for x in random_steps.TRANSFORMS],
    "lookups": [(x,) for x in random_steps.LOOKUPS],
    "sampler": random_steps.SAMPLERS,
    "gradient": random_steps.GRADIENTS,
    "statistic": random_steps.STATISTICS,
    "optimizer": random_steps.OPTIMIZERS,
    "form": random_steps.FORMS,
}


@contextmanager
def warnings_of_a_pass():
    """Yields a list of those that the block gives. Any other warning is still an error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "(sparse|jit): .* densely")
        yield caught


def warns(recipe):
    with warnings_of_a_pass() as caught:
        recipe.program(OURS).lower(*jax.eval_shape(recipe.arguments))
    return bool(caught)


def makes_a_pass(compiled):
    """Whether XLA says that a program has memory or arithmetic for each of `TALL` rows.

    A row has 16 bytes. Each scan that catches up may have a stamp of 4 for it, and a spare one.
    """
    memory, cost = compiled.memory_analysis(), compiled.cost_analysis()
    allocated = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return allocated >= 16 * TALL or cost.get("flops", 0) + cost.get("transcendentals", 0) >= TALL


def assert_right(recipe, is_dense):
    with warnings_of_a_pass() as caught:
        actual = recipe.results(OURS)
    assert bool(caught) == is_dense
    close(actual, recipe.results(PLAIN), 1e-3)
    with warnings_of_a_pass() as caught:
        compiled = as_for_users(recipe.program(OURS), *taller(recipe.arguments(), TALL))
    assert bool(caught) == makes_a_pass(compiled) == is_dense


def seeds(quick, slow):
    return [pytest.param(x, marks=[pytest.mark.slow] * (x >= quick)) for x in range(quick + slow)]


def first_recipe(seed, is_dense):
    recipe = next(x for x in islice(recipes(f"{seed} {is_dense}"), 40) if warns(x) == is_dense)
    print(recipe)
    return recipe


@pytest.mark.thorough
@cpu_only
@pytest.mark.parametrize("seed", seeds(4, 12))
def test_a_random_step_that_gives_no_warning(seed):
    assert_right(first_recipe(seed, is_dense=False), is_dense=False)


@pytest.mark.thorough
@cpu_only
@pytest.mark.parametrize("seed", seeds(2, 6))
def test_a_random_step_that_warns(seed):
    assert_right(first_recipe(seed, is_dense=True), is_dense=True)


@pytest.mark.slow
@pytest.mark.parametrize("role", ROLES)
def test_each_part_alone_is_on_rows(role):
    """Otherwise it would drop out of the steps that give no warning, unnoticed."""
    parts = [x for x in ROLES[role] if MAY_BE_DENSE.isdisjoint(jax.tree.leaves(x))]
    assert [x for x in parts if warns(replace(Recipe(), **{role: x}))] == []
