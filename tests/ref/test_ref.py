"""`Ref` and the calling convention of `raw_ops`."""

import copy
import pickle
import pydoc
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxapply as ja
from jaxapply import raw_ops


def test_surface():
    ref = ja.Ref([[1, 2], [3, 4]], np.float16)
    assert (ref.shape, ref.dtype, ref.handle) == ((2, 2), np.float16, ref)
    for value in ref.read_value(), ref.numpy(), np.asarray(ref), list(ref), ref[[0, 1]]:
        assert_array_equal(value, [[1, 2], [3, 4]])
    assert ref[1, 0] == 3
    assert (int(ja.Ref(3, name="step")), float(ja.Ref(0.5))) == (3, 0.5)
    assert repr(ja.Ref([1, 2])) == "Ref([1, 2], dtype=int32)"


def test_assignments_chain():
    ref = ja.Ref(1)
    assert raw_ops.AssignAdd(ref=raw_ops.AssignAdd(ref=ref, value=2), value=ja.Ref(3)) is ref
    assert ref.numpy() == 6
    assert ref.assign(10).assign_add(5, use_locking=True).assign_sub(1).numpy() == 14


def test_values_read_or_given_earlier_do_not_change():
    initial, assigned = jnp.ones(3), jnp.full(3, 5.0)
    ref = ja.Ref(initial)
    earlier, twin = ref.read_value(), copy.deepcopy(ref)
    ref.assign_add(initial).assign(assigned).assign_add(initial)
    assert_array_equal([initial, earlier, twin.numpy(), assigned - 4, ref[:] - 5], np.ones((5, 3)))


def test_compiled_calls_see_the_current_value():
    ref = ja.Ref(0.0)
    closing = ja.function(lambda: ref.assign_add(1.0).read_value())
    taking = ja.function(lambda ref: ref.assign_add(10.0).read_value())
    assert [closing(), taking(ref), closing(), taking(ref)] == [1, 11, 12, 22]


def test_shape_and_dtype_never_change():
    ref = ja.Ref([1.0, 2.0])
    with pytest.raises(ValueError, match=r"AssignVariableOp: `value` must have shape \(2,\)"):
        raw_ops.AssignVariableOp(resource=ref, value=[1.0])
    with pytest.raises(TypeError, match=r"Ref\.assign: `value` must have .* float32, got int32"):
        ref.assign(jnp.array([1, 2]))
    assert_array_equal(ref, [1, 2])


def test_threads_lose_no_step():
    def fresh():
        return {"var": ja.Ref(np.ones(100)), "accum": ja.Ref(np.ones(100))}

    def steps(refs, count):
        for _ in range(count):
            raw_ops.ResourceApplyAdagrad(**refs, lr=0.1, grad=np.ones(100), use_locking=False)

    shared, alone = fresh(), fresh()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(steps, [shared] * 4, [200] * 4))
    steps(alone, 800)
    assert_array_equal(shared["accum"], np.full(100, 801))
    assert_array_equal(shared["var"], alone["var"])


def test_wrong_calls():
    ref = ja.Ref([1.0])
    with pytest.raises(TypeError, match="ResourceApplyAdagrad: `accum` must be a Ref, got list"):
        raw_ops.ResourceApplyAdagrad(var=ref, accum=[1.0], lr=0.1, grad=[1.0])
    with pytest.raises(ValueError, match="`accum` must be a Ref of its own, got the same as `var`"):
        raw_ops.ResourceApplyAdagrad(var=ref, accum=ref, lr=0.1, grad=[1.0])
    with pytest.raises(TypeError, match=r"AssignAdd: .* it takes the keywords ref, value"):
        raw_ops.AssignAdd(ref, [1.0])
    assert_array_equal(ref, [1])


def test_help_shows_keywords_and_equation():
    text = pydoc.plain(pydoc.render_doc(raw_ops.ResourceApplyAddSign))
    assert "sign_decay" in text.partition(")")[0]
    assert "m = beta * m + (1 - beta) * grad" in text


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, bool, np.complex64])
def test_pickle(dtype):
    ref = pickle.loads(pickle.dumps(ja.Ref(np.ones(2, dtype))))
    assert_array_equal(ref.numpy(), np.ones(2, dtype), strict=True)
    assert_array_equal(ref.assign(np.zeros(2, dtype)), np.zeros(2, dtype))


@pytest.mark.parametrize(
    "release, labels", [("0.1", ("Variable:0", True)), ("0.2", ("w:0", False))]
)
def test_pickles_that_releases_wrote(release, labels):
    refs = pickle.loads((Path(__file__).parent / f"saved/refs-{release}.pickle").read_bytes())
    assert refs["tied"] is refs["w"] and (refs["w"].name, refs["w"].trainable) == labels
    ja.function(lambda: (refs["w"].assign_add(refs["w"]), refs["step"].assign_add(1)))()
    assert_array_equal(refs["w"].numpy(), np.float32([[4, 6], [8, 10]]), strict=True)
    assert_array_equal(refs["step"].numpy(), np.int32(8), strict=True)
    assert_array_equal(refs["half"].numpy(), np.array([0.5, -3], jnp.bfloat16), strict=True)
    assert_array_equal(refs["mask"].numpy(), [True, False], strict=True)


TABLE = np.arange(12.0).reshape(3, 4)
INDICES = [
    *(1, -1, None, [], [2, -3], [[0], [1]], [True, False, True], TABLE > 4, np.uint8(2)),
    *(np.s_[::-1], np.s_[1:, None, -1], np.s_[[0, 2], [1, 3]], np.s_[..., 0], np.int64([2])),
]


@pytest.mark.thorough
@pytest.mark.parametrize("index", INDICES)
def test_indexing_is_numpys(index):
    ref, expected = ja.Ref(TABLE), np.float32(TABLE)[index]
    assert_array_equal(ref[index], expected, strict=True)
    assert_array_equal(ja.function(lambda: ref[index])(), expected, strict=True)


def test_index_may_be_traced_or_a_ref():
    ref = ja.Ref(TABLE)
    assert_array_equal(ja.function(lambda i: ref[i])(jnp.array([2, -3])), TABLE[[2, 0]])
    assert ja.function(lambda i: ref[i, 1])(2) == ref[ja.Ref(2), 1] == 9


@pytest.mark.parametrize("index", [3, -4, [0, 7], (0, 4), 1.5, np.array([2**32 + 1]), jnp.array(7)])
def test_bad_index_is_refused(index):
    with pytest.raises(IndexError, match=r"^Ref\[index\]: "):
        ja.Ref(TABLE)[index]


def test_equality_compares_values_and_hashing_identity():
    step, twin = ja.Ref(3), ja.Ref(3)
    assert_array_equal([step == 3, step == twin, step != 4, step != np.int64(3)], [1, 1, 1, 0])
    assert_array_equal(ja.Ref([1, 2]) == [1, 3], [True, False])
    assert step not in (None, "3") and len({step, twin, step}) == 2


def test_keywords_of_ported_code():
    var, accum = ja.Ref([1.0]), ja.Ref([0.0], trainable=False)
    accum.assign_add([2.0], read_value=False)
    raw_ops.ResourceApplyMomentum(
        var=var, accum=accum, lr=1.0, grad=[1.0], momentum=0.5, use_nesterov=None
    )
    assert var.numpy() == -1


def test_a_numpy_buffer_may_be_refilled_as_soon_as_the_call_returns():
    memory = np.zeros(2**20 + 16, np.float32)
    grad = memory[-memory.ctypes.data % 64 // 4 :][: 2**20]  # JAX borrows only aligned memory.
    var, pure = ja.Ref(grad), jnp.zeros_like(grad)
    for value in range(1, 21):
        grad[:] = value
        raw_ops.ResourceApplyGradientDescent(var=var, alpha=1.0, delta=grad)
        pure = ja.assign_sub(pure, grad)
    assert (var.numpy() == -210).all() and (pure == -210).all()


@pytest.mark.thorough
@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("wrap", [lambda f: f, ja.function], ids=["eager", "jit"])
def test_assigning_to_an_index_is_numpys(index, wrap):
    ref, expected = ja.Ref(TABLE), np.float32(TABLE)
    expected[index] = value = -1 - expected[index]
    wrap(lambda: ref.__setitem__(index, value))()
    assert_array_equal(ref, expected)


def test_assigning_broadcasts_and_skips_a_traced_index_out_of_range():
    ref = ja.Ref(np.zeros((2, 2)))
    ref[:, 1] = 5
    ja.function(lambda i: ref.__setitem__(i, [1.0, 2.0]))(jnp.array([1, 7]))
    assert_array_equal(ref, [[0, 5], [1, 2]])


def test_what_is_read_may_be_donated():
    ref = ja.Ref([1.0, 2.0])
    for value in ref.read_value(), ref[...], ref[:], ref[()], +ref, jnp.asarray(ref):
        value.delete()
    assert_array_equal(ref, [1, 2])


def test_mapping_over_a_ref_makes_a_new_one():
    ref, ones = ja.Ref([1.0, 2.0], name="w"), jnp.ones(2)
    (zeros,), (given,) = (jax.tree.map(f, [ref]) for f in (jnp.zeros_like, lambda _: ones))
    ja.function(lambda x: x.assign_add(ones)[0])(zeros.assign_add(ref))
    inside = ja.function(lambda x: jax.tree.map(jnp.zeros_like, x).assign_sub(x).value())(ref)
    assert_array_equal([ref, zeros, given.assign_add(ones), ones], [[1, 2], [2, 3], [2, 2], [1, 1]])
    assert_array_equal(inside, [-1, -2])


def test_refs_with_other_labels_have_the_same_structure():
    weight, average = ja.Ref(1.0, name="weight"), ja.Ref(3.0, name="average", trainable=False)
    total = jax.tree.map(lambda x, y: x[...] + y[...], average, weight)
    assert (total.numpy(), total.name, total.trainable) == (4, "average:0", False)
    traces = []
    double = jax.jit(lambda ref: traces.append(None) or 2 * ref)
    assert (double(weight), double(average), len(traces)) == (2, 6, 1)
    assert double.lower(weight).compile()(average) == 6


def test_numpy_keeps_its_dtypes_and_adds_in_place():
    totals = [np.int64([2**40])]
    for total in totals:
        total += ja.Ref([1])
    assert_array_equal(totals[0], np.int64([2**40 + 1]), strict=True)
    assert float(np.float64(1e-12) + ja.Ref(1.0)) == 1 + 1e-12


def test_a_leaf_that_is_no_array_passes_through():
    ref = ja.Ref([1.0, 2.0])
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), ref)
    assert repr(abstract) == "Ref(shape=(2,), dtype=float32)"
    assert jax.tree.leaves(jax.tree.map(lambda _: "label", [ref])) == ["label"]


def test_a_snapshot_is_a_deep_copy():
    tree = {"v": ja.Ref([1.0], name="v", trainable=False)}
    snapshot = copy.deepcopy(tree)["v"]
    tree["v"].assign([2.0])
    assert (snapshot[0], snapshot.name, snapshot.trainable) == (1, "v:0", False)


def test_a_replicated_ref_stays_replicated_under_a_sharded_gradient():
    mesh = jax.make_mesh((4,), "x", (jax.sharding.AxisType.Auto,))
    whole, split = (
        jax.device_put(jnp.ones(8), jax.NamedSharding(mesh, x)) for x in (jax.P(), jax.P("x"))
    )
    assert ja.Ref(whole).assign_add(split).read_value().sharding.is_fully_replicated


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_assigning_to_an_index_keeps_the_sharding(axis_type):
    mesh = jax.make_mesh((4,), "x", (getattr(jax.sharding.AxisType, axis_type),))
    with jax.set_mesh(mesh):
        ref = ja.Ref(jax.device_put(np.zeros((4, 2), np.float32), jax.P("x")))
        ref[:, 1] = 1.0
        ref[[0, 3]] = [2.0, 3.0]
        assert ref.read_value().sharding.spec[0] == "x"
        assert_array_equal(ref, [[2, 3], [0, 1], [0, 1], [2, 3]])


KINDS = (
    "ApplyAdam|SparseApplyFtrl(,mul.*True)?|ApplyProximalAdagrad|AssignAdd.*|Scatter(Add|Div|NdAdd)"
)
SOME = [case for case in cases.ALL if re.fullmatch(KINDS, str(case))]


@pytest.mark.parametrize("case", SOME, ids=str)
def test_jax_arrays_are_checked_like_any_other(case):
    """They take a shorter path with checks of its own, which a subclass of NumPy's does not."""

    def outcome(convert, fault):
        refs = {name: ja.Ref(x) for name, x in case.state().items()}
        given = case.operands() | case.settings | fault
        given = {name: convert(x) if isinstance(x, np.ndarray) else x for name, x in given.items()}
        try:
            getattr(raw_ops, case.name)(**case.raw_keywords(raw_ops, refs), **given)
        except (TypeError, ValueError) as error:
            return str(error)
        return np.array(list(refs.values()))

    faults = [{name: -1.0} for name in case.settings] + [{"lr_power": 1.0}, {"lr": np.array(0.0)}]
    for name, x in case.operands().items():
        x = x.astype(np.int32) if name == "indices" else x
        faults += [{name: y} for y in (x[1:], x.astype(np.float16), -abs(x) - 1, x + 5, x * 0)]
    for fault in faults:
        expected, actual = outcome(np.ma.asarray, fault), outcome(jnp.asarray, fault)
        if isinstance(expected, str):
            assert actual.partition(", got")[0] == expected.partition(", got")[0]
        else:
            np.testing.assert_allclose(actual, expected, 1e-5, 1e-6)


def test_beside_jax_arrays_a_weak_integer_must_fit_and_a_flag_be_a_bool():
    with pytest.raises(ValueError, match="`value` must fit in int8, got 300"):
        ja.Ref(1, np.int8).assign_add(jnp.asarray(300))
    var, accum = ja.Ref([1.0]), ja.Ref([1.0])
    with pytest.raises(TypeError, match=r"`update_slots` must be True or False .* got 1$"):
        raw_ops.ApplyAdagrad(var=var, accum=accum, lr=1.0, grad=jnp.ones(1), update_slots=1)


def test_new_hyperparameters_do_not_trace_again():
    var, grad = ja.Ref([1.0]), jnp.ones(1)
    raw_ops.ResourceApplyGradientDescent(var=var, alpha=0.5, delta=grad)
    with jax.no_tracing():
        for alpha in 0.25, 2, np.float32(4), np.float64(8):
            raw_ops.ResourceApplyGradientDescent(var=var, alpha=alpha, delta=grad)
    assert var.numpy() == -13.75


def test_hyperparameters_that_come_back_often_keep_their_sign_and_precision():
    grad = jnp.ones(1)
    for rate in [0.0] * 40 + [-0.0] * 40:
        new = ja.apply_gradient_descent(-jnp.zeros(1), rate, grad)
        assert np.signbit(new[0]) != np.signbit(rate)
    for wide in False, True:
        with jax.enable_x64(wide):
            zero, one = jnp.zeros(1), jnp.ones(1)
            for _ in range(40):
                assert ja.apply_gradient_descent(zero, 0.1, one) == -0.1
                assert ja.apply_momentum(zero, zero, 0.1, one, 0.9)[0] == -0.1
