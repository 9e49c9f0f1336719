"""`lazy` against PyTorch's `SparseAdam` and TensorFlow's sparse FTRL."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from steps import TABLE, one_by_one, start, stepper, strictly

import jaxapply as ja

START = np.float32([[1, -2], [0.5, 3], [-1, 0.25], [2, 2]])
IDS = np.array([[0, 2, 2], [1, 0, 0], [2, 2, 1], [0, 1, 1]])
WEIGHTS = np.ones(IDS.shape, np.float32)
# Row 0 is looked up in the last step, but its gradient is zero.
MASKED = np.float32([[1, 1, 1]] * 3 + [[0, 1, 1]])
# PyTorch 2.13.0's tables after `by_torch(WEIGHTS)` and `by_torch(MASKED)`.
RECORDED = [
    [[0.7647473, -1.7432572], [0.3273762, 2.7682481], [-0.8370408, 0.1326581], [2.0, 2.0]],
    [[0.7799432, -1.7597505], [0.3273762, 2.7682481], [-0.8370408, 0.1326581], [2.0, 2.0]],
]
ADAM, FTRL = ja.adam(0.1, eps=0.01), ja.ftrl(0.1, l1=0.1, l2=0.1)


def by_jaxapply(tx, weights, decorate=lambda step: step):
    def loss(table, batch):
        return (jnp.square(table[batch[0]]) * batch[1][:, None]).sum() / 2

    tx, table = ja.lazy(tx), jnp.concatenate([START, TABLE[:, :2], TABLE[:, 2:]])
    both = one_by_one(decorate(stepper(tx, loss)), start(tx, table), zip(IDS, weights, strict=True))
    np.testing.assert_array_equal(both[0][3:], table[3:])
    return np.asarray(both[0][:4])


def by_torch(weights):
    torch = pytest.importorskip("torch")
    table = torch.nn.Embedding.from_pretrained(torch.tensor(START), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters(), 0.1, eps=0.01)
    for ids, weight in zip(torch.tensor(IDS), torch.tensor(weights), strict=True):
        optimizer.zero_grad()
        ((table(ids) ** 2 * weight[:, None]).sum() / 2).backward()
        optimizer.step()
    return table.weight.detach().numpy()


def by_tensorflow(weights):
    tf = pytest.importorskip("tensorflow")
    table = tf.Variable(START)
    optimizer = tf.compat.v1.train.FtrlOptimizer(0.1, -0.5, 0.1, 0.1, 0.1)
    for ids, weight in zip(IDS, weights, strict=True):
        gradient = tf.IndexedSlices(tf.gather(table, ids) * weight[:, None], tf.constant(ids))
        optimizer.apply_gradients([(gradient, table)])
    return table.numpy()


@pytest.mark.parametrize("decorate", [lambda step: step, strictly], ids=["dense", "sparse"])
def test_gives_the_recorded_numbers_of_sparse_adam(decorate):
    np.testing.assert_allclose(by_jaxapply(ADAM, WEIGHTS, decorate), RECORDED[0], atol=1e-5)


def test_sparse_adam_also_steps_a_row_that_was_looked_up_without_a_gradient():
    differs = np.abs(by_jaxapply(ADAM, MASKED) - RECORDED[1]).max(1)
    assert differs[0] > 0.01 and differs[1:].max() < 1e-5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Those of importing PyTorch.
def test_the_recorded_numbers_are_pytorchs():
    np.testing.assert_allclose([by_torch(WEIGHTS), by_torch(MASKED)], RECORDED, atol=1e-6)


@pytest.mark.tensorflow
def test_gives_the_numbers_of_tensorflows_sparse_ftrl():
    np.testing.assert_allclose(by_jaxapply(FTRL, WEIGHTS), by_tensorflow(WEIGHTS), atol=1e-6)


@pytest.mark.tensorflow
def test_sparse_ftrl_also_rebuilds_a_row_that_was_looked_up_without_a_gradient():
    weights = np.float32(IDS != 0)
    ours, theirs = by_jaxapply(FTRL, weights), by_tensorflow(weights)
    np.testing.assert_allclose(ours[1:], theirs[1:], atol=1e-6)
    assert (ours[0] == START[0]).all() and not theirs[0].any()


def test_the_state_is_the_wrapped_one_and_unused_slots_stay():
    tx, params = (
        optax.adam(0.1),
        {"a": {"w": jnp.ones((2, 3))}, "w": jnp.ones(2), "x": jnp.ones(())},
    )
    grads = {"a": {"w": jnp.eye(2, 3, 2)}, "w": jnp.array([0.0, 1]), "x": jnp.zeros(())}
    _, old = tx.update(params, ja.lazy(tx).init(params))
    (new, _), (dense, _) = (x.update(grads, old)[1] for x in (ja.lazy(tx), tx))
    chex.assert_trees_all_equal(
        (new.mu["a"]["w"][0], new.mu["w"][1], new.mu["x"], new.count),
        (dense.mu["a"]["w"][0], dense.mu["w"][1], dense.mu["x"], dense.count),
    )
    assert new.mu["a"]["w"][1, 0] == new.mu["w"][0] == old[0].mu["w"][0]


def test_slots_without_rows_are_refused():
    tx, params = ja.lazy(optax.flatten(optax.adam(0.1))), jnp.ones((3, 2))
    with pytest.raises(ValueError, match="lazy: `tx` must keep its slots row by row"):
        jax.eval_shape(tx.update, params, tx.init(params))
