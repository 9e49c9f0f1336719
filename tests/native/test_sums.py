"""Sums by id, bags and lookups inside the row loops, against NumPy. Small integers add exactly."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import as_for_users, loops, native_only, scratch
from jax import lax
from numpy.testing import assert_array_equal

from jaxapply._core.repeats import distinct
from jaxapply._core.rows import put_distinct, sums, take_or_zero
from jaxapply._native import fuse, fuse_with_extras

pytestmark = native_only
each = pytest.mark.parametrize
RANDOM = np.random.RandomState(0)
BAGS, LENGTH, HEIGHT, WIDTH = 300, 7, 900, 72
FULL = BAGS, LENGTH, WIDTH
TERMS = 4 * np.prod(FULL)
"""The bytes that the terms would take in memory."""


def numbers(*shape):
    return np.float32(RANDOM.randint(-4, 5, shape))


def some_ids(*shape):
    return np.int32(RANDOM.zipf(1.2, shape) * 977 % (HEIGHT + 2) - 1)


def added(table, ids, values):
    table, inside = table.copy(), (ids >= 0) & (ids < len(table))
    np.add.at(table, ids[inside], np.asarray(values)[inside])
    return table


def add(table, ids, values):
    rows, places = distinct(ids.ravel(), ids.size)
    new = take_or_zero(table, rows) + sums(values, places.reshape(ids.shape), ids.size)
    return put_distinct([table], rows, [new])[0]


def spread(x, *axes):
    return lax.broadcast_in_dim(x, FULL, axes)


IN_PLACE = {
    "a bag's gradient": (lambda g, m: g[:, None] * m[..., None], (BAGS, WIDTH), FULL[:2]),
    "a mean": (lambda g, n: spread(g, 0, 2) / (2**n)[:, None, None], (BAGS, WIDTH), (BAGS,)),
    "a choice": (lambda g, m: jnp.where(m > 0, g, 0), (BAGS, 1, WIDTH), (*FULL[:2], 1)),
    "by position": (lambda g, w: spread(g, 1, 2) - spread(w, 1), FULL[1:], (LENGTH,)),
    "one row": (lambda g, s: -spread(g, 2) * s, (WIDTH,), ()),
    "reshaped": (lambda g, m: (g * m).reshape(FULL), (1, WIDTH), (BAGS * LENGTH, 1)),
    "bfloat16": (lambda g, m: jnp.bfloat16(g) * jnp.bfloat16(m), (BAGS, 1, WIDTH), (1, LENGTH, 1)),
}
STORED = {
    "regrouped": (lambda g, m: (g * m).reshape(FULL), (LENGTH, 1, WIDTH), (1, BAGS, 1)),
    "part of a row": (lambda g, m: (g * m).reshape(FULL), (BAGS, 1, 8, 1), (1, LENGTH, 1, 9)),
    "transposed": (lambda g: lax.reshape(g, FULL, (1, 0, 2)), (LENGTH, BAGS, WIDTH)),
    "permuted": (lambda g: spread(g, 1, 0), (LENGTH, BAGS)),
    "unknown": (lambda g: jnp.floor(spread(g, 0, 2) / 2), (BAGS, WIDTH)),
}


@pytest.mark.thorough
@each("name", IN_PLACE | STORED)
def test_terms_are_added_up_as_their_row_is_visited(name):
    function, *shapes = (IN_PLACE | STORED)[name]
    table, ids = numbers(HEIGHT, WIDTH), some_ids(BAGS, LENGTH)
    parts = [numbers(*x) for x in shapes]

    def step(table, ids, *parts):
        return fuse(lambda table: add(table, ids, function(*parts)), table)

    compiled = as_for_users(jax.jit(step, donate_argnums=0), table, ids, *parts)
    expected = added(table, ids, np.float32(function(*map(jnp.asarray, parts))))
    assert_array_equal(compiled(jnp.array(table), ids, *parts), expected)
    assert compiled.memory_analysis().temp_size_in_bytes < TERMS * (1.2 if name in STORED else 0.2)


@each("batch", [(1,), (50,), (3, 1, 5), (0,)])
@each("row", [(), (3,), (8,), (2, 65)])
def test_sums_on_their_own_drop_places_outside(batch, row):
    places = np.int32(RANDOM.choice([-(2**31), -1, 0, 0, 2, 4, 5, 2**31 - 1], batch))
    values = numbers(*batch, *row)
    assert_array_equal(sums(values, places, 5), added(np.zeros((5, *row)), places, values))


def test_terms_keep_their_order_in_float64():
    values, places = RANDOM.normal(size=(3000, 9)), some_ids(3000)
    with jax.enable_x64():
        actual = sums(values, places, HEIGHT)
    assert_array_equal(actual, added(np.zeros((HEIGHT, 9)), places, values))


def test_a_sum_that_xla_needs_too_and_one_made_of_the_table_itself():
    def step(table, ids):
        def update(table):
            rows, places = distinct(ids, len(ids))
            grad = sums(2 * table, places, len(ids))
            new = take_or_zero(table, rows) + grad * (grad != 0).sum()
            return put_distinct([table], rows, [new])[0]

        return fuse(update, table)

    table, ids = numbers(HEIGHT, 8), some_ids(HEIGHT) % HEIGHT
    grad = added(0 * table, ids, 2 * table)
    actual = jax.jit(step, donate_argnums=0)(jnp.array(table), ids)
    np.testing.assert_allclose(actual, table + grad * (grad != 0).sum(), 1e-6)


def bag(table, ids, weights, axes):
    rows = take_or_zero(table, ids.ravel()).reshape(*ids.shape, WIDTH)
    return (rows * weights[..., None]).sum(axes)


@each(
    "batch, axes, in_place",
    [
        (FULL[:2], (1,), True),
        ((30, 10, LENGTH), (2,), True),
        ((30, 10, LENGTH), (1, 2), True),
        (FULL[:2], (0, 1), True),
        (FULL[:2], (0,), False),
        (FULL[:2], (1, 2), False),
        ((30, 10, LENGTH), (0, 2), False),
    ],
)
def test_a_bag_is_one_loop_that_comes_before_the_write(batch, axes, in_place):
    def step(table, ids, weights):
        def both(table):
            ones = jnp.ones((*batch, WIDTH))
            return add(table, ids, ones), bag(table, ids, weights, axes)

        return fuse_with_extras(both, table)

    table, ids, weights = numbers(HEIGHT, WIDTH), some_ids(*batch), numbers(*batch)
    new, bags = jax.jit(step, donate_argnums=0)(jnp.array(table), ids, weights)
    padded = np.concatenate([table, np.zeros((2, WIDTH))])
    assert_array_equal(bags, (padded[ids] * weights[..., None]).sum(axes))
    assert_array_equal(new, added(table, ids, np.ones((*batch, WIDTH))))
    if in_place:
        tall = jax.ShapeDtypeStruct((100 * HEIGHT, WIDTH), "float32")
        assert scratch(step, tall, ids, weights) < bags.nbytes + TERMS * 0.2


@each("entry", [(), (5,)])
def test_one_loop_looks_up_an_entry_by_each_rows_stamp(entry):
    def new_rows(take, table, stamps, ledger):
        found = take(ledger, stamps)
        factor = lax.index_in_dim(found, 3, 1, keepdims=False) if entry else found
        return [table * factor[:, None], stamps + 1]

    def step(state, ids, ledger):
        def update(state):
            rows = (take_or_zero(x, ids) for x in state)
            return put_distinct(state, ids, new_rows(take_or_zero, *rows, ledger))

        return fuse(update, state)

    state = [numbers(HEIGHT, 20), np.int32(RANDOM.choice([-9, -1, 0, 3, 5, 6, 2**30], HEIGHT))]
    ids, ledger = np.int32(RANDOM.permutation(HEIGHT + 9) - 4), numbers(6, *entry)
    take = partial(jnp.take, axis=0, fill_value=0)
    expected = new_rows(lambda x, i: take(x, np.where(i < 0, 6, i)), *state, ledger)
    assert loops(step, state, ids, ledger) == 1
    for pair in zip(jax.jit(step)(state, ids, ledger), expected, strict=True):
        assert_array_equal(*pair)


@each("reduction", ["any", "all"])
@each("width", [1, 3, 16, 37])
def test_one_loop_asks_whether_a_row_has_any_or_all(reduction, width):
    def new_rows(table):
        return jnp.where(getattr(table != 0, reduction)(1)[:, None], table + 1, table)

    def step(table, ids):
        return fuse(lambda x: put_distinct([x], ids, [new_rows(take_or_zero(x, ids))])[0], table)

    eye = np.eye(width + 1, width, dtype=np.float32)
    table, ids = np.concatenate([eye, 1 - eye]), np.arange(2 * width + 2, dtype=np.int32)
    assert loops(step, table, ids) == 1
    assert_array_equal(jax.jit(step)(table, ids), new_rows(table))
