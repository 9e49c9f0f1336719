"""Every op in every form against TensorFlow's recorded results, and corners by pencil."""

import inspect

import cases
import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from recorded import recorded

import jaxapply as ja

each = pytest.mark.parametrize
TYPED = [(case, dtype) for case in cases.ALL for dtype in cases.dtypes(case)]
RAW = [
    (case, name, jit)
    for case in cases.plain(cases.ALL)
    for name in (case.name, case.name.removeprefix("Resource").removesuffix("VariableOp"))
    for jit in (False, True)
    if name in ja.raw_ops.__all__ and (name == case.name or not jit)
]


@pytest.mark.thorough
@each("case, dtype", TYPED, ids=str)
def test_pure_op_follows_tensorflow(case, dtype):
    with jax.enable_x64(dtype in ("float64", "complex128", "int64", "uint64")):
        history = cases.run(case, dtype, case.step)
    cases.assert_close(history[[0, -1]], recorded()[f"{case}/{dtype}"])


@each("case, name, jit", RAW, ids=str)
def test_raw_op_follows_tensorflow(case, name, jit):
    refs = {key: ja.Ref(x) for key, x in case.state().items()}

    def call(operands):
        keywords = case.raw_keywords(ja.raw_ops, refs, name)
        result = getattr(ja.raw_ops, name)(**keywords, **operands, **case.settings, name="any")
        assert result is (None if name == case.name else next(iter(refs.values())))

    call = ja.function(call) if jit else call
    history = cases.run(case, "float32", lambda _, operands: call(operands) or refs)
    cases.assert_close(history[[0, -1]], recorded()[f"{case}/float32"])


@pytest.mark.thorough
@each("dtype", cases.HALVES)
@each("case", cases.plain(cases.DENSE + cases.SPARSE), ids=str)
def test_half_types_are_float32_rounded_once(case, dtype):
    """On distinct ids: each occurrence of a repeated one is a step, and is rounded."""
    half = case.step(case.state(dtype), case.operands(1, dtype))
    single = case.step(jax.tree.map(np.float32, case.state(dtype)), case.operands(1))
    chex.assert_trees_all_equal(half, jax.tree.map(lambda x: x.astype(dtype), single), strict=True)


DIVISORS = cases.SQUARES - {"accum_update"}  # Adadelta multiplies by that one.


@each("case", [x for x in cases.plain(cases.DENSE) if DIVISORS & {*x.state_names}], ids=str)
def test_no_float16_divisor_rounds_to_zero(case):
    state = jax.tree.map(np.zeros_like, case.state(np.float16))
    new = case.step(state, {"grad": np.full(cases.SHAPE, 1e-4, np.float16)})
    assert all(np.asarray(new[name]).all() for name in DIVISORS & {*new})


@pytest.mark.thorough
@each("dtype", cases.HALVES)
@each("case", cases.STATE, ids=str)
def test_state_ops_on_half_types(case, dtype):
    new = case.step(case.state(dtype), case.operands(0, dtype))["ref"]
    assert new.dtype == dtype
    tolerance = 2 * float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(
        np.float32(new), recorded()[f"{case}/float32"][0, 0], *[tolerance] * 2
    )


@pytest.mark.thorough
@each("case", cases.plain(cases.DENSE), ids=str)
def test_dense_op_takes_pytrees(case):
    def tree(x):
        return {"a": x[0], "b": (x[1:], x[0, 0])}

    new = case.step(*jax.tree.map(tree, (case.state(), case.operands())))
    expected = dict(zip(case.state_names, map(tree, recorded()[f"{case}/float32"][0]), strict=True))
    chex.assert_trees_all_close(new, expected, atol=1e-5)


@each("case", cases.plain(cases.DENSE + cases.SPARSE), ids=str)
def test_nan_gradient_shows_in_the_variable(case):
    operands = case.operands()
    operands.get("grad", operands.get("delta"))[0, 0] = np.nan
    assert np.isnan(case.step(case.state(), operands)["var"]).sum() == 1


@pytest.mark.thorough
@each("case", cases.plain(cases.ALL), ids=str)
def test_inputs_survive_and_use_locking_changes_nothing(case):
    state, operands = jax.tree.map(jnp.asarray, (case.state(), case.operands()))
    locked, free = (case.step(state, operands, use_locking=x) for x in (True, False))
    chex.assert_trees_all_equal(locked, free)
    chex.assert_trees_all_equal(state, case.state())


@each("case", cases.plain(cases.SPARSE + cases.STATE[3:]), ids=str)
def test_empty_indices_do_nothing(case):
    operands = {name: x[:0] for name, x in case.operands().items()}
    chex.assert_trees_all_equal(case.step(case.state(), operands), case.state())


class TestByPencil(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    def test_add_sign_uses_the_new_average(self):
        var, m = self.variant(ja.apply_add_sign)(1.0, -0.01, 0.1, 1.0, 1.0, 0.9, 1.0)
        np.testing.assert_allclose([var, m], [0.8, 0.091], rtol=1e-6)

    @chex.all_variants(with_pmap=False)
    def test_ftrl(self):
        # linear = 4 - (5 - 3) / 0.5 * 2 = -4; var = (4 - 1) / (5 / 0.5 + 2 * 1)
        new = self.variant(ja.apply_ftrl)(2.0, 9.0, 0.0, 4.0, 0.5, 1.0, 1.0, -0.5)
        np.testing.assert_allclose(new, [0.25, 25, -4], rtol=1e-6)

    @chex.all_variants(with_pmap=False)
    def test_gradient_descent_and_assign_add(self):
        assert self.variant(ja.apply_gradient_descent)(1.0, 0.25, 2.0) == 0.5
        assert self.variant(ja.assign_add)(np.int8(127), np.int8(1)) == -128
        assert self.variant(ja.assign_add)(1 + 2j, 1j) == 1 + 3j


def test_ftrl_is_zero_where_nothing_has_accumulated():
    assert ja.apply_ftrl(1.0, 0.0, 0.0, 0.0, 0.1, 0.0, 0.0, -0.5)[0] == 0
    assert ja.sparse_apply_ftrl([1.0], [0.0], [0.0], [0.0], [0], 0.1, 0.0, 0.0, -0.5)[0] == 0


@each(
    "case", [x for x in cases.plain(cases.SPARSE) if "Ftrl" in x.name or "delta" in x.name], ids=str
)
@pytest.mark.slow
def test_sparse_derivatives_match_finite_differences(case):
    @jax.jit
    @jax.value_and_grad
    def final(settings):
        return case.step(case.state(float), case.operands(0, float), **settings)["var"].sum()

    with jax.enable_x64():
        for name, slope in final(case.settings)[1].items():
            moved = (case.settings | {name: case.settings[name] + h} for h in (1e-6, -1e-6))
            ends = [final(settings)[0] for settings in moved]
            np.testing.assert_allclose(slope, (ends[0] - ends[1]) / 2e-6, rtol=1e-6)


def test_negative_l1_is_no_penalty():
    (case,) = (x for x in cases.DENSE if str(x) == "ApplyAdagradDA,l1=0.0")
    history = cases.run(case, "float32", lambda *x: case.step(*x, l1=-1.0))
    cases.assert_close(history[[0, -1]], recorded()[f"{case}/float32"])


def test_tiny_signs_still_agree():
    var, _ = ja.apply_add_sign(0.0, 1e-30, 1.0, 1.0, 1.0, 0.5, 1e-30)
    np.testing.assert_allclose(var, -2e-30, rtol=1e-6)


def test_nan_stays_out_of_running_maxima():
    assert ja.apply_ada_max(1.0, 0.0, 4.0, 0.5, 0.1, 0.5, 0.5, 0.0, np.nan)[2] == 2


def test_scatter_corners():
    nan, equal = np.nan, np.testing.assert_array_equal
    equal(ja.scatter_min([1.0, nan], [0, 1], [nan, 0.0]), [1, nan])
    equal(ja.scatter_nd_max([1.0, nan], [[0], [1]], [nan, 0.0]), [1, nan])
    equal(ja.scatter_div([-7, 7], [0, 1, 1], [2, -2, 2]), [-3, -1])
    equal(ja.scatter_add([[0, 0], [0, 0]], [[1, 1], [1, 0]], 5), [[5, 5], [15, 15]])
    equal(ja.scatter_update([[0, 0], [0, 0]], 1, [3, 4]), [[0, 0], [3, 4]])
    equal(
        ja.scatter_nd_add([0, 0], [[5], [1], [-1]], [1, 2, 3], bad_indices_policy="IGNORE"), [0, 2]
    )


def test_count_up_to():
    counter = ja.Ref(0)
    assert ja.raw_ops.CountUpTo(ref=counter, limit=2) == 0
    assert ja.raw_ops.ResourceCountUpTo(resource=counter, limit=2, T=np.int32) == 1
    with pytest.raises(ValueError, match="CountUpTo: `ref` must be below the limit 2, got 2"):
        ja.raw_ops.CountUpTo(ref=counter, limit=2)
    assert counter.numpy() == 2
    assert jax.jit(ja.count_up_to)(2, 2) == 2
    assert ja.count_up_to(0, 2**40) == 1


SIGN_DECAYS = [
    (ja.linear_sign_decay, (4,), [1, 0.75, 0.5, 0.25, 0, 0]),
    (ja.cosine_sign_decay, (3,), [1, 0.75, 0.25, 0, 0, 0]),
    (ja.cosine_sign_decay, (4, 1), [1, 0.5, 0, 0.5, 1, 1]),
    (ja.cosine_sign_decay, (4, 1, 0.5), [1, 0.5, 0, 0, 0, 0]),
    (ja.restart_sign_decay, (3,), [1, 0.75, 0.25, 1, 1, 1]),
    (ja.restart_sign_decay, (4, 2), [1, 0.5, 1, 0.5, 1, 1]),
    (ja.restart_sign_decay, (4, 2, 2), [1, 0.5, 1, 0.5, 0, 0]),
]


@each("factory, arguments, expected", SIGN_DECAYS)
def test_sign_decays(factory, arguments, expected):
    names = "decay_steps", "num_periods", "zero_after"
    schedule = factory(**dict(zip(names, arguments, strict=False)))
    np.testing.assert_allclose([schedule(i) for i in range(6)], expected, atol=1e-6)
    np.testing.assert_allclose(jax.jit(schedule)(jnp.arange(6)), expected, atol=1e-6)


def test_every_argument_of_every_sign_decay_leaves_its_default_in_some_case():
    for name, factory in inspect.getmembers(ja, inspect.isfunction):
        signature = inspect.signature(factory)
        if signature.return_annotation == optax.Schedule:
            given = [signature.bind(*x).arguments for made, x, _ in SIGN_DECAYS if made is factory]
            for key, x in signature.parameters.items():
                assert any(case.get(key, x.default) != x.default for case in given), (name, key)
