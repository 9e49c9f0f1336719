"""Everyday models run on rows, with the results of `jax.jit` and scratch that fits their batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from behind import passes
from compiled import allocated
from everyday import FREEZES, FROZEN, MODELS, score
from steps import BATCHES, HEIGHT, close, in_calls, one_by_one, scanned, strictly

import jaxapply as ja

OPTIMIZERS = {
    "adagrad": optax.adagrad(0.1),
    "adamw": optax.adamw(0.02, eps=1e-3, weight_decay=0.5),
}
QUICK = {
    "index_arrays_out_of_range",
    "loop_over_the_array",
    "frozen_joined_to_trained",
    "update_of_a_long_slice",
    "examples_clipped_by_optax",
}
"""One model of each kind is trained in every run, and the others among the slow tests."""
NAMES = [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in MODELS]


def first_state(shapes, tx):
    random = np.random.RandomState(1)
    tables = jax.tree.map(
        lambda x: np.float32(random.normal(size=x)), shapes, is_leaf=lambda x: type(x) is tuple
    )
    return tables, tx.init(tables)


def abstract_state(shapes, tx):
    tables = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x, jnp.float32), shapes, is_leaf=lambda x: type(x) is tuple
    )
    return tables, jax.eval_shape(tx.init, tables)


@pytest.mark.thorough
@pytest.mark.parametrize("name", MODELS)
def test_no_model_makes_a_pass(name):
    for form, tx in zip(("scan", "jit"), OPTIMIZERS.values(), strict=True):
        shapes, step = MODELS[name](HEIGHT, tx)
        function, batch = (scanned(step), BATCHES) if form == "scan" else (step, BATCHES[0])
        tables = ja.explain(ja.jit(function), abstract_state(shapes, tx), batch).tables
        assert tables
        assert all(x.on_rows for x in tables), tables


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_model_has_the_dense_results(name, tx):
    shapes, step = MODELS[name](HEIGHT, tx)
    state, batches = first_state(shapes, tx), BATCHES[:8]
    expected = jax.jit(scanned(step))(state, batches)
    close(jax.jit(strictly(scanned(step)))(state, batches), expected, 1e-4)
    close(in_calls(step, state, batches), expected[0], 1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
def test_a_step_needs_less_than_a_bit_for_each_row(name):
    tx, height = OPTIMIZERS["adamw"], 2**24
    shapes, step = MODELS[name](height, tx)
    jitted = ja.jit(step, donate_argnums=0, strict=True)
    assert allocated(jitted, abstract_state(shapes, tx), BATCHES[0]) < height / 8


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    [
        "weights_by_where",
        *(pytest.param(x, marks=pytest.mark.slow) for x in FREEZES if x != "weights_by_where"),
    ],
)
def test_frozen_rows_keep_their_bits_under_weight_decay(name):
    tx = OPTIMIZERS["adamw"]
    shapes, step = MODELS[name](HEIGHT, tx)
    state = first_state(shapes, tx)
    state[0][977] = -0.0  # A frozen row of most batches.
    state[0][3] = -0.0
    actual, expected = (train(step, state, BATCHES)[0] for train in (in_calls, one_by_one))
    bits = [np.asarray(x)[:FROZEN].view(np.uint32) for x in (actual, expected, state[0])]
    is_kept = bits[1] == bits[2]  # To add a zero may change the sign of one.
    assert is_kept.mean() > 0.99
    np.testing.assert_array_equal(bits[0][is_kept], bits[2][is_kept])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vmap_over_levels", "padding_row_joined", "weights_by_where"])
def test_an_evaluation_makes_no_pass(name):
    tx = OPTIMIZERS["adamw"]
    shapes, step = MODELS[name](HEIGHT, tx)
    actual, expected = (
        x(step, first_state(shapes, tx), BATCHES[:8]) for x in (in_calls, one_by_one)
    )

    def loss(table, ids):
        return step((table, tx.init(table)), ids)[1]

    with passes(0):
        close(ja.jit(loss, strict=True)(actual[0], BATCHES[9]), loss(expected[0], BATCHES[9]), 1e-4)


@pytest.mark.slow
def test_a_stack_in_half_precision_is_right_on_average():
    tx = optax.chain(optax.add_decayed_weights(1e-3), optax.sgd(1.0))

    def step(stack, ids):
        grads = jax.grad(lambda x: x[ids % 2, ids].astype("float32").sum() / 8)(stack)
        key = jax.random.key(ids.sum())
        return ja.apply_gradients(tx, grads, tx.init(stack), stack, rounding_key=key)[0], None

    stack = np.float32(in_calls(step, jnp.ones((2, HEIGHT, 4), jnp.bfloat16), BATCHES))
    unused = np.delete(stack, BATCHES.ravel(), axis=1)
    np.testing.assert_allclose(unused.mean(), 0.999 ** len(BATCHES), atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "index"),
    [((HEIGHT, 4), np.s_[FROZEN:]), ((2, HEIGHT, 4), (BATCHES[0] % 2, BATCHES[0]))],
    ids=["a slice", "a stack"],
)
def test_a_function_applied_at_some_rows_is_not_taken_for_a_set(shape, index):
    def step(table, ids):
        rows = lambda x: x[ids] if x.ndim == 2 else x[ids % 2, ids]  # noqa: E731
        return (table - jax.grad(lambda x: score(rows(x)))(table)).at[index].apply(jnp.sin)

    table, _ = first_state(shape, optax.identity())
    with pytest.warns(UserWarning, match="steps densely"):
        actual = jax.jit(ja.sparse(step))(table, BATCHES[0])
    close(actual, jax.jit(step)(table, BATCHES[0]))


def test_a_table_that_is_scattered_into_another_array_warns():
    def step(table, ids):
        return table - jax.grad(lambda x: score(jnp.insert(x, 0, 0, axis=0)[ids]))(table)

    table, _ = abstract_state((HEIGHT, 4), optax.identity())
    with pytest.raises(ValueError, match="joins, pads or slices it"):
        jax.eval_shape(strictly(step), table, BATCHES[0])


@pytest.mark.parametrize(
    ("lookup", "change"),
    [
        (lambda t, ids: t[ids], lambda t, u: t.at[FROZEN:].add(u[:-FROZEN])),
        (lambda t, ids: jax.lax.dynamic_slice_in_dim(t, ids[0], HEIGHT)[ids], jnp.add),
    ],
    ids=["added to", "read at a traced start"],
)
def test_a_long_slice_is_not_taken_for_a_large_batch(lookup, change):
    def step(table, ids):
        return change(table, jax.grad(lambda x: score(lookup(x, ids)))(table))

    table, _ = abstract_state((HEIGHT + 100, 4), optax.identity())
    with pytest.raises(ValueError, match="steps densely"):
        jax.eval_shape(strictly(step), table, BATCHES[0])
