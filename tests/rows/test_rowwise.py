"""State with one entry for each row, and `rowwise_adagrad` against FBGEMM."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimizers
import pytest
from compiled import HEIGHT, LITTLE, scratch, table

import jaxapply as ja

START = np.arange(12, dtype=np.float32).reshape(3, 4) / 8
BATCHES = [[0, 2, 2], [2, 0, 0], [2, 2, 2]]
# FBGEMM 1.8.0's table and accumulators after `by_fbgemm(START, BATCHES)`.
RECORDED = (
    [
        [0.2246799, 0.3215949, 0.4185099, 0.5154249],
        [0.5, 0.625, 0.75, 0.875],
        [1.0, 1.0288279, 1.0576559, 1.0864837],
    ],
    [2.7858434, 0.0, 0.34337124],
)


def step(tx, params, state, ids):
    rows = ja.select_rows(params, ids)
    grads = jax.grad(lambda small: ((small[rows.ids] - 1) ** 2).sum() / 2)(rows.params)
    return ja.update_rows(tx, grads, state, params, rows)


def by_jaxapply(start, batches):
    tx = ja.rowwise_adagrad(0.1, eps=0.01)
    both = start, tx.init(start)
    params, state = jax.lax.scan(lambda x, i: (step(tx, *x, i), None), both, np.array(batches))[0]
    return params, state.accum


def by_fbgemm(start, batches):
    torch = pytest.importorskip("torch")
    fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    embedding = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*start.shape, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.1,
        eps=0.01,
    )
    (weights,), ((accum,),) = (
        embedding.split_embedding_weights(),
        embedding.split_optimizer_states(),
    )
    weights.copy_(torch.from_numpy(start))
    for ids in batches:
        rows = embedding(torch.tensor(ids), torch.arange(len(ids) + 1))
        rows.backward(rows.detach() - 1)
    return weights.numpy(), accum.numpy()


def test_gives_fbgemms_recorded_numbers():
    chex.assert_trees_all_close(by_jaxapply(START, BATCHES), tuple(map(np.float32, RECORDED)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Those of importing FBGEMM.
def test_gives_fbgemms_numbers():
    random = np.random.RandomState(0)
    run = np.float32(random.normal(size=(200, 16))), random.zipf(1.2, (100, 32)) % 200
    chex.assert_trees_all_close(by_jaxapply(*run), by_fbgemm(*run), rtol=1e-5, atol=1e-6)
    chex.assert_trees_all_close(by_fbgemm(START, BATCHES), tuple(map(np.float32, RECORDED)))


@pytest.mark.parametrize("shape", [(), (3,)])
def test_rows_of_one_element_take_adagrads_step(shape):
    params, grads = jnp.ones(shape), jnp.full((2, *shape), 3.0)
    ours, plain = ja.rowwise_adagrad(0.1, 0.5, 0.25), ja.adagrad(0.1, 0.5, 0.25)
    chex.assert_trees_all_close(*(optimizers.train(x, params, grads) for x in (ours, plain)))


def test_zero_accumulator_needs_an_epsilon():
    with pytest.raises(ValueError, match="`initial_accumulator_value` must be positive"):
        ja.rowwise_adagrad(0.1, eps=0)


@pytest.mark.thorough
@pytest.mark.parametrize("trailing", [(), (1,)])
def test_any_transform_may_keep_one_entry_for_each_row(trailing):
    def update(grads, visits, params):
        visits += jnp.any(grads != 0, 1, keepdims=bool(trailing)).astype(jnp.int32)
        return -grads / jnp.maximum(visits, 1).reshape(-1, 1).astype(grads.dtype), visits

    tx = optax.GradientTransformation(lambda x: jnp.zeros((len(x), *trailing), jnp.int32), update)
    both = jnp.zeros((9, 2)), tx.init(jnp.zeros((9, 2)))
    for ids in [1, 1, 4], [1, 7, 7]:
        both = step(tx, *both, ids)
    np.testing.assert_array_equal(both[1].ravel(), [0, 2, 0, 0, 1, 0, 0, 1, 0])
    np.testing.assert_array_equal(both[0][:, 0], [0, 1.5, 0, 0, 1, 0, 0, 2, 0])


def test_no_scratch_grows_with_the_table():
    tx, ids = ja.rowwise_adagrad(0.1), np.arange(0, HEIGHT, HEIGHT // 64)
    both = table(), jax.eval_shape(tx.init, table())
    assert scratch(lambda both, ids: step(tx, *both, ids), both, ids) < LITTLE


def test_the_mean_of_a_very_wide_row_is_accurate():
    @jax.jit
    def step(table):
        tx, rows = ja.rowwise_adagrad(0.1), ja.select_rows(table, [0])
        return ja.update_rows(tx, rows.params, tx.init(table), table, rows)[1].accum

    np.testing.assert_allclose(step(np.full((1, 10**5), 0.1, np.float32)), 0.01, rtol=1e-5)
