"""Valid JAX that is unusual around a table gives the dense results, whether on rows or not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from steps import BATCHES, HEIGHT, IDS, TABLE, WIDTH, close, scanned, start, stepper

import jaxapply as ja

each = pytest.mark.parametrize
each_decorator = each(
    "decorator", [lambda x: jax.jit(ja.sparse(x)), ja.jit(donate_argnums=0)], ids=["sparse", "jit"]
)
IS_BANNED = np.arange(HEIGHT) % 3 > 0
# Whether these warn is the subject of other tests. Here, any other warning is a failure.
pytestmark = pytest.mark.filterwarnings("ignore:(sparse|jit). .* densely, because")


def gradient(table, ids):
    return jax.grad(lambda x: jnp.sin(x[ids]).sum())(table)


def assert_as_dense(decorator, step, *batch):
    close(decorator(step)(jnp.array(TABLE), *batch), jax.jit(step)(TABLE, *batch), 1e-4)


def next_allowed(table, is_banned, i):
    """Rejection sampling, whose condition reads an array as tall as the table."""
    return lax.while_loop(lambda i: is_banned[i], lambda i: (i + 1) % HEIGHT, i)


def next_positive(table, is_banned, i):
    return lax.while_loop(lambda i: table[i, 0] < 0, lambda i: (i + 1) % HEIGHT, i)


def walked(table, is_banned, i):
    """The body reads the table, for a number of rounds that differs between the items."""
    return lax.fori_loop(0, i % 4, lambda _, j: jnp.argmax(table[j]) + j // 2, i)


def nested(table, is_banned, i):
    return jax.vmap(lambda j: next_allowed(table, is_banned, j))(i // jnp.arange(1, 3)).min()


def in_a_scan(table, is_banned, i):
    return lax.scan(lambda i, _: (next_allowed(table, is_banned, i // 2), None), i, length=2)[0]


@pytest.mark.thorough
@each_decorator
@each("sample", [next_allowed, next_positive, walked, nested, in_a_scan])
def test_vmap_of_a_while_loop(decorator, sample):
    def step(table, is_banned, ids):
        negatives = jax.vmap(lambda i: sample(table, is_banned, i))(ids)
        return table - gradient(table, jnp.concatenate([ids, negatives])), negatives

    assert_as_dense(decorator, step, IS_BANNED, IDS)


def test_vmap_of_a_while_loop_of_steps():
    def train(table, steps):
        return lax.fori_loop(0, steps, lambda i, x: x - gradient(x, IDS + i), table)

    assert_as_dense(lambda x: jax.jit(ja.sparse(x)), jax.vmap(train, (None, 0)), np.int32([1, 3]))


SHAPES = {
    "flat": (jnp.ravel, lambda x: x.reshape(HEIGHT, WIDTH)),
    "pairs of rows": (lambda x: x.reshape(HEIGHT // 2, -1), lambda x: x.reshape(HEIGHT, WIDTH)),
    "halves of rows": (lambda x: x.reshape(HEIGHT * 2, -1), lambda x: x.reshape(HEIGHT, WIDTH)),
    "transposed": (jnp.transpose, jnp.transpose),
}
CARRIES = {
    "a total": lambda carried, new: carried + new,
    "the last": lambda carried, new: new,
}


@pytest.mark.thorough
@each_decorator
@each("name, carry", [*((x, "a total") for x in SHAPES), ("flat", "the last")])
def test_a_scan_that_carries_a_gradient_in_another_shape(decorator, name, carry):
    there, back = SHAPES[name]

    def step(table, batches):
        def add(carried, ids):
            return CARRIES[carry](carried, there(gradient(table, ids))), None

        return table - back(lax.scan(add, there(gradient(table, IDS)), batches)[0])

    assert_as_dense(decorator, step, BATCHES[:3])


@pytest.mark.thorough
@each_decorator
@each("name", SHAPES)
def test_a_scan_that_carries_the_table_in_another_shape(decorator, name):
    there, back = SHAPES[name]

    def train(table, batches):
        def step(carried, ids):
            return 0.9 * carried - there(gradient(back(carried), ids)), None

        return back(lax.scan(step, there(table), batches)[0])

    assert_as_dense(decorator, train, BATCHES[:3])


def accumulated(state, batches):
    table, opt_state = state
    zeros = jnp.zeros_like(table)
    total, _ = lax.scan(lambda x, ids: (x + gradient(table, ids), None), zeros, batches)
    return ja.apply_gradients(ADAMW, total, opt_state, table)


ADAMW = optax.adamw(0.01, eps=1e-3, weight_decay=0.1)
STEPS = scanned(stepper(ADAMW, lambda table, ids: jnp.sin(table[ids]).sum()))


@pytest.mark.thorough
@each("decorator", [ja.sparse, ja.jit], ids=["sparse", "jit"])
@each(
    "function, sizes",
    [(STEPS, "steps, 6"), (STEPS, "steps, batch"), (accumulated, "parts, 6")],
    ids=["steps", "steps and batch", "micro-batches"],
)
def test_export_with_symbolic_sizes(decorator, function, sizes):
    state = start(ADAMW, TABLE)
    batches = jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), np.int32)
    exported = jax.export.export(jax.jit(decorator(function)))(state, batches)
    close(exported.call(state, BATCHES[:3]), jax.jit(function)(state, BATCHES[:3]), 1e-4)


@each("decorator", [ja.sparse, ja.jit], ids=["sparse", "jit"])
def test_export_with_a_symbolic_number_of_rows(decorator):
    def step(table, ids):
        return table - gradient(table, ids)

    table = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), np.float32)
    exported = jax.export.export(jax.jit(decorator(step)))(table, IDS)
    close(exported.call(TABLE, IDS), step(TABLE, IDS))


def spread(x, *axes, shape=(HEIGHT, WIDTH)):
    return lax.broadcast_in_dim(x, shape, axes)


BROADCASTS = {
    "a transposed table": lambda g: g * spread(jnp.asarray(TABLE.T), 1, 0),
    "a transposed gradient": lambda g: spread(g.T, 1, 0),
    "a transposed column": lambda g: g * spread(TABLE[:WIDTH, :1], 1, 0),
    "a transposed row": lambda g: g * spread(TABLE[:, :1].T, 1, 0),
    "within a row": lambda g: spread(g.reshape(-1, 2, 2), 0, 2, 1, shape=(HEIGHT, 2, 2)),
    "rows last": lambda g: spread(g, 1, 0, shape=(WIDTH, HEIGHT)).T,
}


@pytest.mark.thorough
@each_decorator
@each("name", BROADCASTS)
def test_a_broadcast_that_permutes_its_axes(decorator, name):
    def step(table, ids):
        return table - BROADCASTS[name](gradient(table, ids)).reshape(table.shape)

    assert_as_dense(decorator, step, IDS)


@each_decorator
def test_a_broadcast_that_transposes_a_square_table(decorator):
    def step(table, ids):
        return spread(table, 1, 0, shape=table.shape) - gradient(table, ids)

    table = np.resize(TABLE, (256, 256))
    close(decorator(step)(jnp.array(table), IDS[:1]), step(table, IDS[:1]))
