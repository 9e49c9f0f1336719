"""Tables split by rows over a mesh, in one process and in two."""

import cases
import chex
import jax
import numpy as np
import optimizers
import pytest
import sharded
from jax.sharding import PartitionSpec as P

import jaxapply as ja

each = pytest.mark.parametrize
SHAPE = sharded.HEIGHT, 3
SOME = ["ApplyFtrl", "ApplyAdam", "SparseApplyFtrl", "AssignVariableOp", "ScatterUpdate"]
SOME += ["ScatterAdd", "ScatterMul", "ScatterMin", "ScatterNdUpdate", "ScatterNdAdd"]
CASES = [case for case in cases.ALL if str(case) in SOME]


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    return sharded.make_mesh(request.param)


@pytest.mark.thorough
def test_rows(mesh):
    sharded.check_rows(mesh)


@pytest.mark.thorough
@each("case", CASES, ids=str)
def test_op(mesh, case):
    batches = [case.operands(step, shape=SHAPE) for step in range(2)]
    sharded.check(mesh, case.step, case.state(shape=SHAPE), batches)


def test_summed_duplicates(mesh):
    case = cases.SPARSE[0]
    arguments = case.state(shape=SHAPE), [case.operands(shape=SHAPE)]
    sharded.check(mesh, lambda *x: case.step(*x, duplicates="sum"), *arguments)


@each("tx", [ja.adadelta(), ja.ftrl(0.1), ja.adam(amsgrad=True)], ids=["adadelta", "ftrl", "adam"])
def test_transform(mesh, tx):
    table = sharded.PARAMS["table"]
    sharded.check(mesh, lambda x, g: optimizers.step(tx, *x, g), (table, tx.init(table)), [table])
    table = sharded.split(mesh, table)
    assert all(
        x.sharding.is_equivalent_to(table.sharding, 2) for x in jax.tree.leaves(tx.init(table)[1:])
    )


@pytest.mark.thorough
@each("case", CASES, ids=str)
def test_ref(mesh, case):
    state, operands = case.state(shape=SHAPE), case.operands(shape=SHAPE)
    placed, expected = sharded.split(mesh, state), case.step(state, operands)
    with jax.set_mesh(mesh):
        refs = {name: ja.Ref(x) for name, x in placed.items()}
        getattr(ja.raw_ops, case.name)(
            **case.raw_keywords(ja.raw_ops, refs), **operands, **case.settings
        )
        for name, ref in refs.items():
            assert ref.read_value().sharding.is_equivalent_to(placed[name].sharding, 2)
            np.testing.assert_allclose(ref, expected[name], 1e-5, 1e-6)


def check_shard_map(function, state, batches, axis):
    """Devices have a batch each, and a state each too if `axis` is 0, as `vmap` would do it."""
    mesh = sharded.make_mesh("Auto")
    batches = jax.tree.map(lambda *x: np.stack(x), *map(batches, range(mesh.size)))
    if axis == 0:
        state = jax.tree.map(lambda x: np.stack([x] * mesh.size), state)

    def local(state, batch):
        batch = jax.tree.map(lambda x: x[0], batch)
        state = jax.tree.map(lambda x: x[0], state) if axis == 0 else state
        return jax.tree.map(lambda x: x[None], function(state, batch))

    specs = P("rows") if axis == 0 else P(), P("rows")
    mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P("rows"))
    expected = jax.jit(jax.vmap(function, (axis, 0)))(state, batches)
    chex.assert_trees_all_close(jax.jit(mapped)(state, batches), expected, rtol=1e-5, atol=1e-6)


@each("axis", [0, None])
@each("case", CASES, ids=str)
@pytest.mark.slow
def test_op_under_shard_map(case, axis):
    check_shard_map(case.step, case.state(), case.operands, axis)


def test_a_learning_rate_for_each_device():
    (case,) = (case for case in CASES if "Sparse" in case.name)
    check_shard_map(
        lambda state, lr: case.step(state, case.operands(), lr=lr), case.state(), np.float32, None
    )


@pytest.mark.thorough
def test_rows_under_shard_map():
    state = sharded.PARAMS, sharded.TX.init(sharded.PARAMS)
    check_shard_map(sharded.by_hand, state, lambda device: sharded.BATCHES[device % 3], 0)


@pytest.mark.slow
def test_two_processes():
    sharded.in_two_processes(sharded.check_both_kinds_of_axes)
