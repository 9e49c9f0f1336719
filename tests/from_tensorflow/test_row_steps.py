"""Row steps continue a run that TensorFlow takes on the whole table."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import CASES, TARGETS, Run, gap, k2, k3, tf

import jaxapply as ja

pytestmark = pytest.mark.tensorflow

RUNS = {
    "keras2 Adam": lambda: k2.Adam(0.05, clipvalue=0.3),
    "keras2 Adam adaptive_epsilon": lambda: k2.Adam(0.05, epsilon=1e-3, adaptive_epsilon=True),
    "keras AdamW cosine": lambda: k3.AdamW(k3.schedules.CosineDecay(0.05, 80), 0.3, clipnorm=0.6),
    **{
        case: CASES[case]
        for case in (
            "keras Lion",
            "keras Nadam",
            "keras2 AdamW",
            "keras AdamW excluding",
            "keras SGD nesterov",
            "keras2 RMSprop centered momentum",
            "legacy RMSprop centered",
            "legacy decay",
        )
    },
}
# The last row is never used again.
BATCHES = np.random.default_rng(0).integers(5, size=(50, 2))


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.slow] * ("AdamW" not in x)) for x in RUNS]
)
def test_row_steps_continue_the_dense_run(case):
    run = Run(RUNS[case]).train(0, 7)
    tx, params, state = run.convert()
    tx = ja.catch_up(tx)
    state = tx.init(params, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))

    @jax.jit
    def step(params, state, ids, targets):
        rows = ja.select_rows(params, {"table": ids}, state)

        def loss(small):
            errors = small["table"][rows.ids["table"]] - targets
            return ((errors**2).sum() + (small["bias"] ** 2).sum()) / 2

        return ja.update_rows(tx, jax.grad(loss)(rows.params), state, params, rows)

    for i, ids in enumerate(BATCHES):
        targets = np.float32(TARGETS["table"][i, :2])
        params, state = step(params, state, ids, targets)
        weights, table = run.weights(), np.zeros((6, 2), np.float32)
        np.add.at(table, ids, weights["table"][ids] - targets)
        run.apply({"bias": tf.constant(weights["bias"]), "table": tf.constant(table)})
    assert gap(ja.settle(params, state)[0], run.weights()) < 1e-4


def test_a_config_catches_up_with_its_clipping_and_decay():
    optimizer, variable = RUNS["keras AdamW cosine"](), tf.Variable(tf.ones((6, 2)))
    tx, params = ja.catch_up(ja.from_keras_config(k3.serialize(optimizer))), jnp.ones((6, 2))
    state = tx.init(params)
    for row in BATCHES[:8, 0]:
        rows = ja.select_rows(params, row, state)
        grads = jax.grad(lambda small, ids: small[ids].sum())(rows.params, rows.ids)
        params, state = ja.update_rows(tx, grads, state, params, rows)
        optimizer.apply_gradients([(tf.scatter_nd([[row]], tf.ones((1, 2)), (6, 2)), variable)])
    np.testing.assert_allclose(ja.settle(params, state)[0], variable.numpy(), atol=1e-5)


def test_a_config_without_clipping_or_decay_can_be_wrapped():
    tx = ja.with_weight_decay(ja.from_keras_config({"class_name": "SGD"}), 1.0)
    params = jnp.ones(2)
    np.testing.assert_allclose(tx.update(params, tx.init(params), params)[0], -0.02)
