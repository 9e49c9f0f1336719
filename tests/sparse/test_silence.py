"""A warning comes exactly when a few rows of a table cost a pass. These tests only trace."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from advised import ADAM, SGD, descended, gradient
from jax import lax
from jax.experimental.sparse import BCOO
from jax.sharding import AxisType, PartitionSpec
from steps import IDS, TABLE, assert_on_rows, scanned, stepper

import jaxapply as ja

each = pytest.mark.parametrize
cross_entropy = optax.softmax_cross_entropy_with_integer_labels
ROWS, WIDTH = 100_000, 16


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


LARGE, EIGHT = floats(ROWS, WIDTH), integers(8)


def training(loss, params, *batch, tx=ADAM):
    """A step of `loss(params, *batch)`, and its arguments."""
    step = stepper(tx, lambda params, batch: loss(params, *batch).sum())
    return step, (params, jax.eval_shape(tx.init, params)), batch


def looking_up(lookup, table=LARGE, ids=EIGHT):
    return training(lambda table, ids: jnp.sin(lookup(table, ids)), table, ids, tx=SGD)


def trace_strictly(function, *arguments):
    """Makes the program of a donating `ja.jit`, and raises where it would warn."""
    ja.jit(function, donate_argnums=0, strict=True).lower(*arguments)


def in_shard_map(table, ids):
    mesh = jax.make_mesh((1,), ("batch",), (AxisType.Auto,))
    whole, split = PartitionSpec(), PartitionSpec("batch")
    lookup = jax.shard_map(lambda x, i: x[i], mesh=mesh, in_specs=(whole, split), out_specs=split)
    return lookup(table, ids)


def mean_of_examples(table, ids):
    return table - jax.vmap(gradient, (None, 0))(table, ids).mean(0)


FIELDS = floats(26, 50_000, WIDTH), integers(26, 8)
EVERYDAY = {
    "gradients of single examples, averaged": (mean_of_examples, LARGE, EIGHT),
    "a lookup in shard_map": looking_up(in_shard_map),
    "fields in one array": looking_up(lambda x, i: x[jnp.arange(26)[:, None], i], *FIELDS),
    "a padding row": looking_up(lambda x, i: jnp.concatenate([jnp.zeros((1, WIDTH)), x[1:]])[i]),
    "an ensemble": (jax.vmap(descended), floats(3, ROWS, WIDTH), integers(3, 8)),
    "a frozen table times a trained matrix": training(
        lambda w, x, i: jnp.sin((x @ w)[i]), floats(WIDTH, WIDTH), LARGE, EIGHT
    ),
    "low rank": looking_up(lambda x, i: (x[0] @ x[1])[i], [floats(ROWS, 4), floats(4, WIDTH)]),
    "along the last axis": looking_up(lambda x, i: x[:, i], floats(WIDTH, ROWS)),
}


def assert_warns(step, *arguments):
    with pytest.raises(ValueError, match=r"steps? densely"):
        trace_strictly(step, *arguments)


def assert_is_on_rows(step, *arguments):
    tables = ja.explain(ja.jit(step), *arguments).tables
    assert tables and all(x.on_rows for x in tables), tables


@pytest.mark.thorough
@each("name", EVERYDAY)
def test_an_everyday_step_is_on_rows(name):
    assert_is_on_rows(*EVERYDAY[name])


def test_a_function_of_the_gradient_of_a_linear_loss_is_on_rows():
    def step(table, ids):
        return table - jnp.arctan(jax.grad(lambda x: x[ids].sum())(table)), None

    assert_on_rows(step, TABLE, IDS)


@pytest.mark.thorough
def test_a_decay_and_an_addition_by_hand_are_on_rows_in_a_scan():
    def step(table, ids):
        return (0.999 * table).at[ids].add(1.0), None

    assert_on_rows(scanned(step), TABLE, np.stack([IDS, IDS[::-1] // 2]), stamps=True)


def test_a_jit_that_does_not_donate_warns():
    with pytest.raises(ValueError, match=r"each call copies `table`.*`donate_argnums=0`"):
        ja.jit(descended, strict=True).lower(TABLE, IDS)
    trace_strictly(descended, TABLE, IDS)


def in_each_items_branch(table, ids):
    return jax.vmap(lambda i: lax.cond(i > 0, lambda: table[i].sum(), lambda: 0.0))(ids)


def by_platform(table, ids):
    return lax.platform_dependent(table, cpu=lambda x: x[ids], default=lambda x: 2 * x[ids])


def field_by_field(tables, ids):
    return lax.fori_loop(0, len(ids), lambda k, total: total + tables[k][ids[k]].sum(), 0.0)


def by_a_sparse_matrix(table, ids):
    return BCOO((jnp.ones(len(ids)), ids), shape=(4, ROWS)) @ table


def by_set_entries(table, ids):
    return jnp.zeros((len(ids), ROWS)).at[jnp.arange(len(ids)), ids].set(1) @ table


HIDDEN = {
    "in a vmapped cond": looking_up(in_each_items_branch),
    "in a vmapped cond, untrained": (in_each_items_branch, LARGE, EIGHT),
    "in platform_dependent": looking_up(by_platform),
    "in the transpose": looking_up(lambda x, i: x.T[i], floats(WIDTH, ROWS)),
    "fields in a scan": looking_up(lambda *both: lax.map(lambda x: x[0][x[1]], both), *FIELDS),
    "fields in a fori_loop": looking_up(field_by_field, *FIELDS),
    "one-hot": looking_up(lambda x, i: jax.nn.one_hot(i, ROWS) @ x),
    "one-hot, untrained": (lambda x, i: jax.nn.one_hot(i, ROWS) @ x, LARGE, EIGHT),
    "one-hot, broadcast": looking_up(lambda x, i: jax.nn.one_hot(i, ROWS)[..., None] * x[None]),
    "one-hot from NumPy": looking_up(lambda x, i: (i[:, None] == np.arange(ROWS)[None]) @ x),
    "rows of the identity": looking_up(lambda x, i: jnp.eye(4096)[i] @ x, floats(4096, WIDTH)),
    "entries that are set": looking_up(by_set_entries),
    "multi-hot": looking_up(lambda x, i: jax.nn.one_hot(i, ROWS).sum(1) @ x, ids=integers(8, 3)),
    "a sparse matrix": looking_up(by_a_sparse_matrix, ids=integers(8, 2)),
    "centred": looking_up(lambda x, i: (x - x.mean(0, keepdims=True))[i]),
    "centred, untrained": (lambda x, i: (x - x.mean(0, keepdims=True))[i], LARGE, EIGHT),
    "a sum along each row of a running sum": looking_up(lambda x, i: x.cumsum(0).sum(1)[i]),
    "sorted": looking_up(lambda x, i: jnp.sort(x, 0)[i]),
    "only its gradient is given": (lambda x, i: jnp.tanh(x) - gradient(x, i), LARGE, EIGHT),
    "only added to": (lambda x, i: jnp.tanh(x).at[i].add(1.0), LARGE, EIGHT),
}


@each("name", HIDDEN)
def test_a_pass_for_a_few_rows_warns(name):
    assert_warns(*HIDDEN[name])


def perceptron(weights, x, labels):
    return cross_entropy(jnp.tanh(x @ weights[0]) @ weights[1], labels)


def language_model(params, ids):
    hidden = params["words"][ids] + params["positions"][None, : ids.shape[1]]
    return cross_entropy(jnp.tanh(hidden) @ params.get("output", params["words"].T), ids)


def words(count):
    return {"words": floats(count, 128), "positions": floats(1024, 128)}


def masked_autoencoder(weights, patches, kept):
    seen = jnp.take_along_axis(patches, kept[..., None], 1)
    return jnp.square((seen @ weights).mean(1, keepdims=True) - patches)


def stacked_layers(weights, x):
    return lax.fori_loop(0, len(weights), lambda i, x: jnp.tanh(x @ weights[i]), x)


def decode(cache, x, position):
    cache = lax.dynamic_update_slice(cache, x[:, None], (0, position, 0))
    return cache, jnp.einsum("bd,btd->bt", x, cache)


def generate(table, token):
    def next_token(carry, position):
        cache = carry[0].at[position].set(table[carry[1]])
        return (cache, (table @ cache.sum(0)).argmax()), carry[1]

    return lax.scan(next_token, (jnp.zeros((4096, WIDTH)), token), jnp.arange(20))[1]


def neighbours(table, ids):
    table /= jnp.linalg.norm(table, axis=1, keepdims=True)
    return lax.top_k(table[ids] @ table.T, 10)


def with_a_median(weights, x):
    return weights - jax.grad(lambda w: (x @ w).sum())(weights), jnp.median(weights)


def cluster(centres, points):
    nearest = jax.nn.one_hot((points @ centres.T).argmax(1), len(centres))
    return nearest.T @ points


def scan_of_batches(weights, inputs, labels):
    def step(weights, batch):
        x, label = batch
        return weights - x.T @ (x @ weights), x[jnp.arange(len(x)), label]

    return lax.scan(step, weights, (inputs, labels))


def recurrent(weights, inputs, picked):
    def step(hidden, x):
        return jnp.tanh(hidden @ weights + x), hidden[picked]

    return lax.scan(step, jnp.zeros(inputs.shape[1:]), inputs)[1]


def biased(params, x, ids):
    """The gradient of the scores looks like a batch of gradients of the bias."""
    return cross_entropy(x @ params["output"], ids) + params["bias"][ids]


MATRIX, TOKENS = floats(784, 512), integers(4, 64)
ORDINARY = {
    "a perceptron": training(
        perceptron, [MATRIX, floats(512, 1000)], floats(128, 784), integers(128)
    ),
    "a convolution": training(
        lambda w, x: lax.conv(x, w, (1, 1), "SAME"), floats(128, 64, 3, 3), floats(8, 64, 32, 32)
    ),
    "a batch from a data set": training(
        lambda w, data, i: (data / 255)[i] @ w, MATRIX, floats(60_000, 784), integers(128)
    ),
    "patches of the inputs": training(
        masked_autoencoder, floats(768, 768), floats(32, 196, 768), integers(32, 49)
    ),
    "entries of batches in a scan": (
        scan_of_batches,
        MATRIX,
        floats(9, 128, 784),
        integers(9, 128),
    ),
    "stacked layers": training(stacked_layers, floats(12, 256, 256), floats(8, 256)),
    "a recurrent state": training(recurrent, floats(256, 256), floats(9, 512, 256), EIGHT),
    "evaluating a recurrent state": (recurrent, floats(256, 256), floats(9, 512, 256), EIGHT),
    "a bias beside scores": training(
        biased, {"bias": floats(ROWS), "output": floats(WIDTH, ROWS)}, floats(8, WIDTH), EIGHT
    ),
    "nearly half of the positions": training(
        lambda x, i: jnp.sin(lax.dynamic_slice_in_dim(x, i, 500)), floats(1024, 128), integers()
    ),
    "experts": training(lambda w, e: jnp.sin(w[e]), floats(8, 128, 128), integers(64)),
    "untied words": training(
        language_model, words(50_000) | {"output": floats(128, 50_000)}, TOKENS
    ),
    "tied letters": training(language_model, words(65), TOKENS),
    "tied bytes": training(language_model, words(256), TOKENS),
    "frozen tied words": training(
        lambda w, x, i: cross_entropy(x[i] @ w @ x.T, i), floats(WIDTH, WIDTH), LARGE, EIGHT
    ),
    "a softmax over another table": training(
        lambda x, i: cross_entropy(x[0][i] @ x[1].T, i), [LARGE, LARGE], EIGHT
    ),
    "evaluating tied words": (lambda ids, x: language_model(x, ids) > 0, TOKENS, words(50_000)),
    "the nearest rows": (lambda i, x: (i, neighbours(x, i)), EIGHT, LARGE),
    "the likelihood of given scores": (
        lambda i, x: (i, cross_entropy(x, i)),
        integers(32),
        floats(32, 50_000),
    ),
    "a cache of keys": (decode, floats(4, 2048, 64), floats(4, 64), integers()),
    "generating": (lambda i, x: (i, generate(x, i)), integers(), LARGE),
    "the median of the weights": (with_a_median, MATRIX, floats(8, 784)),
    "sums of clusters": (cluster, floats(8, WIDTH), LARGE),
}


@pytest.mark.thorough
@each("name", ORDINARY)
def test_an_ordinary_program_gives_no_warning(name):
    function, *arguments = ORDINARY[name]
    needs = {x.remedy for x in ja.explain(ja.jit(function), *arguments).tables}
    assert needs <= {None, "Nothing needs to change"}


def test_tied_words_warn_and_their_positions_stay_on_rows():
    step, *arguments = training(language_model, words(50_000), TOKENS)
    positions, tied = ja.explain(ja.jit(step), *arguments).tables
    assert positions.on_rows and "sampled softmax" in tied.remedy
