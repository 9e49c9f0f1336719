"""What the compiler makes of the ops: scratch memory, compilations and loops."""

import re

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optimizers
import pytest
from compiled import HEIGHT, LITTLE, as_for_users, cpu_only, scratch, table

import jaxapply as ja

each = pytest.mark.parametrize


def numbers(case):
    return {name: x for name, x in case.settings.items() if not isinstance(x, bool)}


@pytest.mark.thorough
@each("case", cases.DENSE + cases.STATE[:3], ids=str)
def test_dense_op_needs_no_scratch(case):
    def step(state, operands, traced):
        return case.step(state, operands, **traced)

    state, operands = (dict.fromkeys(x, table()) for x in (case.state(), case.operands()))
    assert scratch(step, state, operands, numbers(case)) < LITTLE


@pytest.mark.thorough
@each("case", cases.plain(cases.DENSE) + cases.STATE[1:2], ids=str)
def test_op_on_refs_needs_no_scratch(case):
    def step(refs, operands):
        getattr(ja.raw_ops, case.name)(**refs, **operands, **case.settings)

    refs = {name: ja.Ref(jnp.zeros((HEIGHT, 3))) for name in case.state_names}
    arguments = case.raw_keywords(ja.raw_ops, refs), dict.fromkeys(case.operands(), table())
    assert as_for_users(ja.function(step), *arguments).memory_analysis().temp_size_in_bytes < LITTLE


@pytest.mark.thorough
@each("dtype", ["float32", "bfloat16"])
@each("case", cases.plain(cases.SPARSE) + cases.STATE[3:], ids=str)
def test_indexed_op_needs_no_scratch_for_the_table(case, dtype):
    state = dict.fromkeys(case.state_names, table(dtype))
    assert scratch(case.step, state, case.operands(0, jnp.dtype(dtype))) < LITTLE


def transform_scratch(tx, params):
    state = params, jax.eval_shape(tx.init, params)
    return scratch(lambda state, grads: optimizers.step(tx, *state, grads), state, params)


@pytest.mark.thorough
@each("optimizer", optimizers.ALL, ids=str)
def test_transform_needs_no_scratch(optimizer):
    assert transform_scratch(optimizer(), table()) < LITTLE


@each("factory", [ja.adam, ja.adadelta, ja.ftrl])
def test_half_precision_needs_no_scratch_with_wide_slots(factory):
    assert transform_scratch(factory(0.1, state_dtype=jnp.float32), table("float16")) < LITTLE


@pytest.mark.thorough
@each("case", cases.plain(cases.DENSE + cases.SPARSE), ids=str)
def test_new_hyperparameters_do_not_trace_again(case):
    state, operands = jax.tree.map(jnp.asarray, (case.state(), case.operands()))
    case.step(state, operands)
    with jax.no_tracing():
        for convert in float, np.float32, round:
            case.step(
                state,
                operands,
                **{k: convert(2 * x + x / abs(x)) for k, x in numbers(case).items()},
            )


@pytest.mark.thorough
@cpu_only
@each("name", ["SparseApplyAdagrad", "ScatterUpdate", "ScatterAdd", "ScatterMul", "ScatterMax"])
def test_no_loop_converts_a_whole_bfloat16_batch(name):
    """That would make the time grow with the square of the number of ids."""
    (case,) = (x for x in cases.ALL if str(x) == name)
    mesh = jax.make_mesh((2,), ("columns",), (jax.sharding.AxisType.Auto,))
    split = jax.NamedSharding(mesh, jax.P(None, "columns"))
    rows = jax.ShapeDtypeStruct((1001, 32), jnp.bfloat16, sharding=split)
    state = dict.fromkeys(case.state_names, rows.update(shape=(20000, 32)))
    operands = dict.fromkeys(case.operands(), rows) | {"indices": np.arange(1001)}
    text = as_for_users(jax.jit(case.step), state, operands).as_text()
    computations = dict(re.findall(r"^(%\S+) .*{\n((?:  .*\n)*)", text, re.MULTILINE))

    def within(name):
        called = computations.keys() & re.findall(r"%[\w.-]+", computations[name])
        return computations[name] + "".join(map(within, called))

    loops = [within(body) for body in re.findall(r"body=(%[\w.-]+)", text)]
    assert loops and not re.search(r"\[(1001|20000),\S* convert\(", "".join(loops))
