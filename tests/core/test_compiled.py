"""What the compiler makes of the ops: scratch memory, compilations and other platforms."""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optimizers
import pytest
from compiled import HEIGHT, LITTLE, as_for_users, scratch, table
from recorded import recorded

import jaxapply as ja

each = pytest.mark.parametrize


def numbers(case):
    return {name: x for name, x in case.settings.items() if not isinstance(x, bool)}


@each("case", cases.DENSE + cases.STATE[:3], ids=str)
def test_dense_op_needs_no_scratch(case):
    def step(state, operands, traced):
        return case.step(state, operands, **traced)

    state, operands = (dict.fromkeys(x, table()) for x in (case.state(), case.operands()))
    assert scratch(step, state, operands, numbers(case)) < LITTLE


@each("case", cases.plain(cases.DENSE) + cases.STATE[1:2], ids=str)
def test_op_on_refs_needs_no_scratch(case):
    def step(refs, operands):
        getattr(ja.raw_ops, case.name)(**refs, **operands, **case.settings)

    refs = {name: ja.Ref(jnp.zeros((HEIGHT, 3))) for name in case.state_names}
    arguments = case.raw_keywords(ja.raw_ops, refs), dict.fromkeys(case.operands(), table())
    assert as_for_users(jax.jit(step), *arguments).memory_analysis().temp_size_in_bytes < LITTLE


@each("dtype", ["float32", "bfloat16"])
@each("case", cases.plain(cases.SPARSE) + cases.STATE[3:], ids=str)
def test_indexed_op_needs_no_scratch_for_the_table(case, dtype):
    state = dict.fromkeys(case.state_names, table(dtype))
    assert scratch(case.step, state, case.operands(0, jnp.dtype(dtype))) < LITTLE


def transform_scratch(tx, params):
    state = params, jax.eval_shape(tx.init, params)
    return scratch(lambda state, grads: optimizers.step(tx, *state, grads), state, params)


@each("optimizer", optimizers.ALL, ids=str)
def test_transform_needs_no_scratch(optimizer):
    assert transform_scratch(optimizer(), table()) < LITTLE


@each("factory", [ja.adam, ja.adadelta, ja.ftrl])
def test_half_precision_needs_no_scratch_with_wide_slots(factory):
    assert transform_scratch(factory(0.1, state_dtype=jnp.float32), table("float16")) < LITTLE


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


@each("platform", ["cpu", "cuda", "tpu"])
def test_only_the_cpu_gets_its_hashing(platform):
    def lowered(name):
        case = next(case for case in cases.ALL if str(case) == name)
        export = jax.export.export(jax.jit(case.step), platforms=[platform])
        return export(case.state(), case.operands()).mlir_module()

    for name in "ApplyFtrl", "ApplyAdadelta":
        text = lowered(name)
        assert "custom_call" not in text
        assert "optimization_barrier" not in text and "stablehlo.while" not in text
    text = lowered("ScatterUpdate")
    assert ("stablehlo.while" in text, "stablehlo.sort" in text) == (
        platform == "cpu",
        platform != "cpu",
    )


@each("case", cases.plain(cases.ALL), ids=str)
def test_op_exports_for_accelerators(case):
    export = jax.export.export(jax.jit(case.step), platforms=["cuda", "tpu"])
    exported = export(case.state(), case.operands())
    assert [x.shape for x in exported.out_avals] == [cases.SHAPE] * len(case.state_names)


@each("dtype", ["float32", "bfloat16", "int32"])
@each("case", cases.STATE[3:], ids=str)
def test_no_scatter_runs_id_by_id_on_an_accelerator(case, dtype):
    export = jax.export.export(jax.jit(case.step), platforms=["cuda", "tpu"])
    exported = export(case.state(jnp.dtype(dtype)), case.operands(0, jnp.dtype(dtype)))
    assert "stablehlo.while" not in exported.mlir_module()


@each(
    "how, dtype",
    {
        "Mul": "float32",
        "Div": "float32",
        "Min": "bfloat16",
        "Max": "bfloat16",
        "NdAdd": "bool",
        "NdSub": "bool",
    }.items(),
)
def test_what_accelerators_run_instead_follows_tensorflow(how, dtype, monkeypatch):
    (case,) = (x for x in cases.STATE if str(x) == "Scatter" + how)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
    with jax.disable_jit():
        new = case.step(case.state(jnp.dtype(dtype)), case.operands(0, jnp.dtype(dtype)))["ref"]
    expected = recorded()[f"{case}/{dtype.replace('bfloat16', 'float32')}"][0, 0]
    cases.assert_close(new.astype(expected.dtype), expected)


@each("dtype", ["int8", "uint8", "int32"])
def test_accelerators_divide_integers_as_if_one_by_one(dtype, monkeypatch):
    random, info = np.random.RandomState(0), np.iinfo(dtype)
    divisors = random.choice([2, 3, 16, info.max, -2, -3, info.min or 1], 600).astype(dtype)
    ids, table = random.randint(0, 400, 600), random.choice([info.min, info.max, 0, 99, -99], 400)
    expected = table.astype(dtype).tolist()
    for i, divisor in zip(ids, divisors.tolist(), strict=True):
        expected[i] = int(expected[i] / divisor)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
    divide = jax.jit(jax.vmap(ja.scatter_div, (0, None, None)))  # Batched, it has no native loop.
    assert divide(table.astype(dtype)[None], ids, divisors)[0].tolist() == expected
