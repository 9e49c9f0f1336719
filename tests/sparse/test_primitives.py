"""Each elementwise primitive of the installed JAX has a rule, and what that rule claims is true."""

import contextlib
import inspect
import itertools
import warnings
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from steps import IDS, TABLE, assert_on_rows, start, stepper

from jaxapply._jaxpr import Flat, bind, dtype, inner_jaxprs, shape, without_hijax
from jaxapply._sparse.ledger import formulas
from jaxapply._sparse.ledger.coefficients import Coefficient
from jaxapply._sparse.rules import rule_of
from jaxapply._sparse.rules.bounds import Bounds
from jaxapply._sparse.rules.rule import Certainty, IdleRows

SHAPE = 4, 4
BY_KIND = [-np.inf], [-40, -1, -0.3], [0], [0.3, 1, 40], [np.inf], [np.nan]


def public_functions():
    for module in jax.lax, jax.nn, jax.scipy.special:
        public = (x for name, x in vars(module).items() if not name.startswith("_"))
        yield from (x for x in public if callable(x) and not inspect.isclass(x))
    ufuncs = (name for name, x in vars(np).items() if isinstance(x, np.ufunc))
    yield from (getattr(jnp, name) for name in ufuncs if hasattr(jnp, name))
    yield lambda x: jax.lax.reduce_precision(x, 5, 10)


def jaxprs_of(function):
    """Its jaxpr for the first arrays that it takes, and that of its derivative."""

    def derivative(*operands):
        return jax.jvp(function, operands, operands)

    for kind, count in itertools.product((np.float32, np.int32), (1, 2, 3)):
        operands = [jax.ShapeDtypeStruct(SHAPE, kind)] * count
        with contextlib.suppress(Exception):  # Most functions want other arguments.
            yield jax.make_jaxpr(function)(*operands)
            with contextlib.suppress(Exception):
                yield jax.make_jaxpr(derivative)(*operands)
            return


def keeps_the_shape(equation):
    """Whether it makes one array of numbers from others of the same shape, or from scalars."""
    if len(equation.outvars) != 1 or equation.effects or inner_jaxprs(equation):
        return False
    shapes = {shape(x) for x in equation.invars}
    return shape(equation.outvars[0]) == SHAPE and shapes - {()} == {SHAPE}


@cache
def candidates():
    """For each primitive that keeps the shape of its operands, one equation."""
    found = {}
    with warnings.catch_warnings(action="ignore"):
        for jaxpr in (x for function in public_functions() for x in jaxprs_of(function)):
            for equation in filter(keeps_the_shape, Flat(without_hijax(jaxpr)).equations):
                found.setdefault(equation.primitive.name, equation)
    return found


def is_elementwise(equation):
    """Whether shuffling the elements of its operands shuffles those of its result."""
    random = np.random.RandomState(0)
    order = random.permutation(np.prod(SHAPE))
    operands = [np.asarray(random.uniform(1, 9, shape(x)), dtype(x)) for x in equation.invars]

    def shuffled(x):
        return np.ravel(x)[order].reshape(SHAPE) if np.ndim(x) else x

    (before,), (after,) = bind(equation, *operands), bind(equation, *map(shuffled, operands))
    return np.allclose(shuffled(before), after, equal_nan=True)


@pytest.mark.thorough
def test_the_search_tells_elementwise_primitives_from_others():
    found = candidates()
    assert len(found) > 70
    assert all(is_elementwise(found[x]) for x in ("tanh", "shift_left", "igamma_grad_a", "clamp"))
    assert not any(is_elementwise(found[x]) for x in ("cumsum", "sort", "dot_general"))


def test_every_elementwise_primitive_has_a_rule():
    without = [x for x in candidates().values() if rule_of(x).by_rows(x) is None]
    names = {x.primitive.name for x in without if is_elementwise(x)}
    assert names - {"optimization_barrier"} == set()  # Tables are led around a barrier instead.


def light_equations_on_floats():
    light = (x for x in candidates().values() if rule_of(x).is_light and rule_of(x).by_rows(x))
    return [x for x in light if all(dtype(y) == np.float32 for y in x.invars)]


def results_for(equation, columns):
    """What JAX makes of operands with these elements."""
    return np.asarray(bind(equation, *np.float32(columns))[0])


@pytest.mark.thorough
def test_no_result_lies_outside_its_bounds():
    for equation in light_equations_on_floats():
        count = len(equation.invars)
        if len(set(equation.invars)) < count:
            continue
        groups = list(itertools.product(BY_KIND, repeat=count))
        operands = [
            [IdleRows(None, Certainty.LOOSE, Bounds.of_values(x)) for x in group]
            for group in groups
        ]
        claims = [rule_of(equation).bounds(equation, x).kinds for x in operands]
        if not any(~x for x in claims):
            continue
        samples = [list(itertools.product(*group)) for group in groups]
        results = results_for(equation, np.concatenate(samples).T)
        pieces = np.split(results, np.cumsum([len(x) for x in samples]))
        for group, claim, piece in zip(groups, claims, pieces, strict=False):
            assert Bounds.of_values(piece).kinds in claim, (equation.primitive.name, group, piece)


@pytest.mark.slow
def test_constants_are_folded_as_jax_computes_them():
    for equation in light_equations_on_floats():
        samples = list(itertools.product([-2.5, 0, 0.75, np.nan], repeat=len(equation.invars)))
        for numbers, expected in zip(
            samples, results_for(equation, np.transpose(samples)), strict=True
        ):
            operands = [
                IdleRows(formulas.uniform(Coefficient(x)), Certainty.EXACT, Bounds.of_values(x))
                for x in numbers
            ]
            folded = formulas.number(rule_of(equation).formula(equation, operands))
            if folded is not None:
                assert np.isclose(folded, expected, equal_nan=True), (equation, numbers)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "function",
    [jnp.tanh, lambda x: jnp.log2(x + 1), jax.nn.gelu, lambda x: jnp.arcsin(jnp.sin(x) / 2)],
    ids=["tanh", "log2", "gelu", "arcsin"],
)
def test_a_function_of_the_whole_table_before_the_lookup(function):
    tx = optax.adagrad(0.1)
    step = stepper(tx, lambda table, ids: jnp.sin(function(table)[ids]).sum())
    assert_on_rows(step, start(tx, np.abs(TABLE)), IDS)
