"""The programs that are lowered for a GPU or TPU: what they contain, and what they compute."""

import re
from functools import partial

import cases
import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sharded
from compiled import (
    as_on_a_gpu,
    assert_parallel,
    for_an_accelerator,
    jit_as_on_a_gpu,
    lowered,
    program_of_a_read,
)
from jax.tree_util import Partial
from recorded import recorded
from steps import in_calls

import jaxapply as ja
from jaxapply._core import sequence
from jaxapply._core.repeats import by_sorting, distinct

each = pytest.mark.parametrize
NAMED = {str(case): case for case in cases.ALL}


@each("case", cases.plain(cases.DENSE) + cases.STATE[:3], ids=str)
def test_dense_op_is_elementwise(case):
    text = lowered(case.step, case.state(), case.operands())
    assert not re.search("custom_call|optimization_barrier|stablehlo.while", text)


@pytest.mark.thorough
@each("dtype", ["float32", "bfloat16", "int32"])
@each("case", cases.STATE[3:], ids=str)
def test_scatter_op_loops_only_where_the_order_matters(case, dtype):
    arguments = case.state(jnp.dtype(dtype)), case.operands(0, jnp.dtype(dtype))
    ordered = str(case) in ("ScatterMul", "ScatterDiv") and dtype != "int32"
    assert lowered(case.step, *arguments).count("stablehlo.while") == ordered


@pytest.mark.thorough
@each("op, factor", [(ja.scatter_mul, 2), (ja.scatter_div, 0.5)])
def test_factors_whose_product_is_out_of_range_apply_one_by_one(op, factor):
    arguments = np.float32([0, 2.0**-100]), np.arange(320) % 2, np.float32(factor)
    assert as_on_a_gpu(op, *arguments).tolist() == [0, 2.0**60]


@each("platform", ["cpu", "cuda", "tpu"])
def test_only_the_cpu_hashes(platform):
    text = lowered(lambda ids: distinct(ids, 9), np.arange(8), platforms=[platform])
    assert ("stablehlo.while" in text) == ("stablehlo.sort" not in text) == (platform == "cpu")
    assert text.count('"stablehlo.scatter"') == 2


@pytest.mark.thorough
@each(
    "name, dtype",
    [(str(case), "float32") for case in cases.plain(cases.SPARSE) + cases.STATE[3:]]
    + [("ScatterMin", "bfloat16"), ("ScatterMax", "bfloat16")]
    + [("ScatterNdAdd", "bool"), ("ScatterNdSub", "bool")]
    + [(name, "complex128") for name in ("ScatterUpdate", "ScatterAdd", "SparseApplyMomentum")],
)
def test_indexed_op_follows_tensorflow(name, dtype):
    case, expected = NAMED[name], recorded()[f"{name}/{dtype.replace('bfloat16', 'float32')}"][0]
    with jax.enable_x64(dtype == "complex128"):
        arguments = case.state(jnp.dtype(dtype)), case.operands(0, jnp.dtype(dtype))
        new = as_on_a_gpu(case.step, *arguments)
    cases.assert_close(np.array([new[x] for x in case.state_names], expected.dtype), expected)


@pytest.mark.thorough
@each("dtype", ["int8", "uint8", "int32"])
def test_integers_are_divided_as_if_one_by_one(dtype):
    random, info = np.random.RandomState(0), np.iinfo(dtype)
    divisors = random.choice([2, 3, 16, info.max, -2, -3, info.min or 1], 600).astype(dtype)
    ids, table = random.randint(0, 400, 600), random.choice([info.min, info.max, 0, 99, -99], 400)
    expected = table.astype(dtype).tolist()
    for i, divisor in zip(ids, divisors.tolist(), strict=True):
        expected[i] = int(expected[i] / divisor)
    assert as_on_a_gpu(ja.scatter_div, table.astype(dtype), ids, divisors).tolist() == expected


def momentum_in_numpy(var, lr, grad, ids):
    var, accum = var.copy(), np.zeros_like(var)
    for i, g in zip(ids, grad, strict=True):
        if 0 <= i < len(var):
            accum[i] = 0.9 * accum[i] + g
            var[i] -= lr * accum[i]
    return var


def momentum(var, lr, grad, ids):
    return ja.sparse_apply_momentum(var, jnp.zeros_like(var), lr, grad, ids, 0.9)[0]


@pytest.mark.thorough
@each("width", [1, sequence._WINDOW // 7])
def test_rounds_keep_the_order_of_each_ids_steps(width):
    """The wider rows make a round take several windows. Two of the ids lie outside the table."""
    random, stretch = np.random.RandomState(0), sequence._STRETCH
    repeats = [3, 1, stretch - 1, stretch, 0, stretch + 1, 2 * stretch, 2, 1, 1, 2 * stretch + 1, 2]
    ids = random.permutation(np.arange(-1, 11, dtype="int32").repeat(repeats))
    var, grad = (cases.draw(random, (n, width), "float32") for n in (10, len(ids)))
    arguments = var, np.float32(0.1), grad, ids
    expected = momentum_in_numpy(*arguments)
    np.testing.assert_allclose(as_on_a_gpu(momentum, *arguments), expected, 1e-5, 1e-5)


@pytest.mark.thorough
def test_a_turn_takes_at_least_16_repeats(monkeypatch):
    turns, while_loop = [], jax.lax.while_loop

    def counting(goes_on, body, start):
        def counted(carry):
            jax.debug.callback(lambda: turns.append(None))
            return body(carry)

        return while_loop(goes_on, counted, start)

    @jax.jit
    def count_repeats(ids):
        ones, leader = jnp.ones((len(ids), 64)), by_sorting((ids,))
        add = Partial(lambda rows, x: [rows[0] + x])
        return sequence.in_rounds(add, [0 * ones], ones, leader)[0][leader, 0]

    monkeypatch.setattr(jax.lax, "while_loop", counting)
    ids = np.int32(np.random.RandomState(0).zipf(1.1, 8192) % 10**7)
    _, places, repeats = np.unique(ids, return_inverse=True, return_counts=True)
    np.testing.assert_array_equal(count_repeats(ids), repeats[places])
    jax.effects_barrier()
    assert 0 < len(turns) <= repeats.max() / 16


@pytest.mark.thorough
def test_only_the_longest_run_of_an_id_decides_the_rounds(monkeypatch):
    turns = []

    def counting(goes_on, body, carry):
        while goes_on(carry):
            turns.append(carry := body(carry))
        return carry

    monkeypatch.setattr(sequence, "_STRETCH", 2)
    monkeypatch.setattr(jax.lax, "while_loop", counting)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
    monkeypatch.setattr("jaxapply._core.checks.concrete", lambda x: None)  # Lets padding pass.
    ids = np.int32([*range(50), *range(20), 7, *[-1] * 29])
    with jax.disable_jit():
        var = momentum(np.zeros(50, "float32"), 1.0, np.ones(100, "float32"), ids)
    assert len(turns) == 2
    np.testing.assert_allclose(var[np.array([7, 8, 30])], [-5.61, -2.9, -1], rtol=1e-6)


def test_each_batch_under_vmap_has_its_own_rounds():
    ids = np.int32([np.arange(50) % 2, np.arange(50), np.zeros(50)])
    scale = jax.vmap(lambda ids: ja.scatter_mul(jnp.ones(50), ids, 2.0))
    assert as_on_a_gpu(scale, ids)[:, :2].tolist() == [[2**25, 2**25], [2, 2], [2**50, 1]]


@pytest.mark.thorough
@each("derivative", [jax.jacrev, jax.jacfwd, jax.hessian])
def test_derivatives_of_rounds_match_finite_differences(derivative):
    random = np.random.RandomState(0)
    ids, point = np.int32([3, 1, 3, 3, -1, 1, 0, 3]), random.uniform(0.5, 1.5, 17)

    def final(x):
        return ja.sparse_apply_adagrad(x[:4], x[4:8], x[8], x[9:], jnp.array(ids))[0].prod()

    with jax.enable_x64():
        lower = jax.jit(jax.grad(final) if derivative is jax.hessian else final)
        slopes = [(lower(point + h) - lower(point - h)) / 2e-6 for h in 1e-6 * np.eye(17)]
        np.testing.assert_allclose(as_on_a_gpu(derivative(final), point), slopes, 1e-6, 1e-8)


def test_rounds_take_a_batch_of_any_length():
    var, grad, ids = np.ones((5, 2), "float32"), np.ones((50, 2), "float32"), np.arange(50) % 2
    shapes = jax.export.symbolic_args_specs((grad, jnp.array(ids)), ("n, 2", "n"))
    step = for_an_accelerator(partial(momentum, var, 0.1), *shapes)
    np.testing.assert_allclose(step(grad, ids), momentum_in_numpy(var, 0.1, grad, ids), 1e-6)


@each("room", [41, 300])
def test_distinct_ids_come_in_ascending_order(room):
    ids = np.random.RandomState(0).randint(-1, 40, 300, np.int32)
    origins, places = as_on_a_gpu(lambda ids: distinct(ids, room), ids)
    expected = sorted(set(ids.tolist()) - {-1})
    assert origins.tolist() == expected + [-1] * (room - len(expected))
    assert places.tolist() == [expected.index(x) if x >= 0 else -1 for x in ids]


@pytest.mark.thorough
@each("kind", ["Auto", "Explicit"])
@each("name", ["SparseApplyFtrl", "ScatterUpdate", "ScatterMul", "ScatterNdUpdate"])
def test_a_split_table_stays_split(name, kind):
    case, shape, mesh = NAMED[name], (sharded.HEIGHT, 3), sharded.make_mesh(kind)
    arguments = case.state(shape=shape), case.operands(shape=shape)
    placed = sharded.split(mesh, arguments)
    with jax.set_mesh(mesh):
        new = as_on_a_gpu(case.step, *placed)
    chex.assert_trees_all_close(jax.device_get(new), case.step(*arguments), rtol=1e-5, atol=1e-6)
    assert all(x.addressable_shards[0].data.shape[0] == shape[0] // 4 for x in new.values())


TABLE = cases.draw(np.random.RandomState(0), (100_000, 3), "float32")
BATCHES = np.int32([[900, 3, 900, 41], [7, 7, 7, 7], [3, 99_999, 0, 900]])
ADAMW = optax.adamw(0.01, weight_decay=0.1)


def gradient(table, ids):
    return jax.grad(lambda table: jnp.sin(table[ids]).sum())(table)


def dense_step(tx, state, ids):
    updates, opt_state = tx.update(gradient(state[0], ids), state[1], state[0])
    return optax.apply_updates(state[0], updates), opt_state


def step_by_hand(tx, state, ids):
    rows = ja.select_rows(state[0], ids)
    return ja.update_rows(tx, gradient(rows.params, rows.ids), state[1], state[0], rows)


def sparse_step(tx, state, ids):
    return ja.sparse(partial(dense_step, tx), strict=True)(state, ids)


def trained(step, tx, table, batches):
    return jax.lax.scan(lambda *x: (step(tx, *x), None), (table, tx.init(table)), batches)[0]


@pytest.mark.thorough
@each("step", [step_by_hand, sparse_step])
def test_steps_on_rows_run_in_parallel_and_equal_dense_optax(step):
    tx = optax.adagrad(0.1)
    assert "stablehlo.while" not in lowered(partial(step, tx), (TABLE, tx.init(TABLE)), BATCHES[0])
    actual = as_on_a_gpu(lambda *x: trained(step, tx, *x)[0], TABLE, BATCHES)
    np.testing.assert_allclose(actual, trained(dense_step, tx, TABLE, BATCHES)[0], 1e-5, 1e-6)


@pytest.mark.thorough
def test_steps_under_jit_and_a_read_run_in_parallel_and_equal_dense_optax():
    def step(state, ids):
        return dense_step(ADAMW, state, ids), None

    with jit_as_on_a_gpu() as texts:
        actual, _ = in_calls(step, (TABLE, ADAMW.init(TABLE)), BATCHES)
    assert len(texts) == 1
    settle, arguments = program_of_a_read(actual)
    assert_parallel(lowered(settle, *arguments, platforms=["cuda"]))
    np.testing.assert_allclose(actual, trained(dense_step, ADAMW, TABLE, BATCHES)[0], 1e-5, 1e-6)


@pytest.mark.thorough
def test_a_scan_under_sparse_equals_dense_optax():
    train = partial(trained, dense_step, ADAMW)
    actual = as_on_a_gpu(lambda *x: ja.sparse(train, strict=True)(*x)[0], TABLE, BATCHES)
    np.testing.assert_allclose(actual, train(TABLE, BATCHES)[0], 1e-5, 1e-6)
