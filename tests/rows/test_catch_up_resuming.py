"""A run with `catch_up` goes on after a save, a `settle` or a dense run."""

from functools import partial

import chex
import jax
import numpy as np
import optax
import optimizers
import orbax.checkpoint as ocp
import pytest
from zipf_runs import (
    AROUND,
    COSINE,
    IDS,
    PARAMS,
    TABLE,
    adamw,
    dense_step,
    error,
    loss,
    row_step,
    run,
)

import jaxapply as ja

each = pytest.mark.parametrize


def test_settling_saving_and_dense_steps_change_nothing_later(tmp_path):
    tx = AROUND["partition"](adamw())
    on_rows = jax.jit(lambda state, ids: run(row_step, tx, state[0], ids, state[1]))
    middle = on_rows((PARAMS, tx.init(PARAMS)), IDS[:50])
    end = on_rows(middle, IDS[50:100])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", middle[1])
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", tx.init(PARAMS))
    chex.assert_trees_all_equal(on_rows((middle[0], restored), IDS[50:100]), end)

    expected, settled = ja.settle(*end)[0], ja.settle(*middle)
    chex.assert_trees_all_equal(ja.settle(*settled), settled)
    chex.assert_trees_all_close(ja.settle(*on_rows(settled, IDS[50:100]))[0], expected, atol=1e-6)

    grads = jax.grad(loss)(settled[0], IDS[50], IDS[50])
    stale, fresh = (jax.jit(partial(optimizers.step, tx))(*x, grads) for x in (middle, settled))
    chex.assert_trees_all_close(stale[0], fresh[0], atol=1e-6)
    chex.assert_trees_all_close(ja.settle(*stale), ja.settle(*fresh), atol=1e-6)
    rest = np.append(IDS[51:100], IDS[:1], axis=0)
    chex.assert_trees_all_close(
        ja.settle(*on_rows(stale, rest))[0],
        ja.settle(*jax.jit(partial(row_step, tx))(end, IDS[0]))[0],
        atol=1e-6,
    )


def test_goes_on_from_the_state_of_a_dense_run():
    inner, start = ja.adam(COSINE), {"table": TABLE}
    params, state = run(dense_step, inner, start, IDS[:150])
    expected, _ = run(dense_step, inner, params, IDS[150:300], state)
    tx = ja.catch_up(inner)
    actual, _ = ja.settle(*run(row_step, tx, params, IDS[150:300], tx.init(params, inner=state)))
    assert error(actual, expected, params["table"]) < 1e-4


@each("old, new", [(1e-2, 1e-3), (1e-3, 1e-2)])
def test_a_settled_run_goes_on_at_another_rate(old, new):
    ours = dense = {"table": TABLE}, None
    for rate, ids in (old, IDS[:100]), (new, IDS[100:200]):
        tx = AROUND["clip"](ja.catch_up(ja.adam(rate, eps=1e-20), 0.1))
        peer = AROUND["clip"](optax.adamw(rate, eps=1e-20, weight_decay=0.1))
        ours = ja.settle(*run(row_step, tx, ours[0], ids, ours[1]))
        dense = run(dense_step, peer, dense[0], ids, dense[1])
    assert error(ours[0], dense[0]) < 1e-4


def test_a_settled_table_goes_on_after_it_was_frozen():
    """Adam's bias correction has moved on meanwhile, which changes the rate."""

    def frozen_step(tx, state, ids):
        return ja.apply_gradients(tx, {"table": None}, state[1], state[0])

    def train(step, tx):
        params, state = run(step, tx, {"table": TABLE}, IDS[:50])
        params, state = ja.settle(*run(frozen_step, tx, params, IDS[:500], state))
        return ja.settle(*run(step, tx, params, IDS[50:100], state))[0]

    inner = ja.adam(0.01)
    assert error(train(row_step, ja.catch_up(inner)), train(dense_step, inner)) < 1e-4


def test_goes_on_from_optaxs_state_only_once_it_is_converted():
    peer, tx = optax.adamw(0.01, eps=1e-20, weight_decay=0.1), adamw()
    params, state = run(dense_step, peer, {"table": TABLE}, IDS[:50])
    for unconverted in state, state[0], ja.adam(amsgrad=True).init(params):
        with pytest.raises(TypeError, match=r"`inner` must be jaxapply's AdamState\(count, m, v\)"):
            tx.init(params, inner=unconverted)
    start = tx.init(params, inner=ja.AdamState(*state[0]))
    actual, _ = ja.settle(*run(row_step, tx, params, IDS[50:100], start))
    assert error(actual, run(dense_step, peer, params, IDS[50:100], state)[0]) < 1e-4


def test_goes_on_from_an_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model, tx = nnx.Embed(6, 2, rngs=nnx.Rngs(0)), ja.catch_up(ja.momentum(1.0, 0.5))
    start, grads = model.embedding[...], nnx.grad(lambda x: x.embedding[...].sum())(model)
    dense = nnx.Optimizer(model, ja.momentum(1.0, 0.5), wrt=nnx.Param)
    dense.update(model, grads)
    optimizer, params = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.as_pure(nnx.state(model))
    state = tx.init(params, inner=nnx.as_pure(dense.opt_state))
    nnx.update(optimizer.opt_state, nnx.state(state))
    rows = ja.select_rows(params, {"embedding": [0]}, state := nnx.as_pure(optimizer.opt_state))
    end, _ = ja.settle(*ja.update_rows(tx, optax.tree.ones_like(rows.params), state, params, rows))
    np.testing.assert_allclose((start - end["embedding"])[:2, 0], [1 + 1.5, 1 + 0.5], rtol=1e-6)


@each("other", [{"table": TABLE}, PARAMS | {"table": TABLE[:5]}], ids=["fewer", "shorter"])
def test_the_dense_state_of_other_parameters_is_refused(other):
    with pytest.raises(ValueError, match=r"`inner.m` must belong to `params`.*\(600, 2\)"):
        adamw().init(PARAMS, inner=ja.adam().init(other))


def test_a_state_restored_without_a_target_is_refused(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", AROUND["clip"](adamw()).init(PARAMS))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run")
    with pytest.raises(TypeError, match=r"settle: `opt_state` must .*as its target"):
        ja.settle(PARAMS, restored)
    with pytest.raises(TypeError, match=r"select_rows: `opt_state` must .*as its target"):
        ja.select_rows(PARAMS, {"table": IDS[0]}, restored)
    del restored[1]["decays"]  # NNX leaves out a field that is empty.
    with pytest.raises(TypeError, match="as its target"):
        ja.settle(PARAMS, restored)
