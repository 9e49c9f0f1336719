"""`Ref` and the calling convention of `raw_ops`."""

import copy
import pickle
import pydoc
from concurrent.futures import ThreadPoolExecutor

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


def test_jit_and_scan_see_the_current_value():
    ref = ja.Ref(0.0)
    closing = jax.jit(lambda: ref.assign_add(1.0).read_value())
    taking = jax.jit(lambda ref: ref.assign_add(10.0).read_value())
    assert [closing(), taking(ref), closing(), taking(ref)] == [1, 11, 12, 22]
    jax.lax.scan(lambda _, x: (None, ref.assign_add(x)[...]), None, jnp.arange(4.0))
    assert ref.numpy() == 28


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


TABLE = np.arange(12.0).reshape(3, 4)


@pytest.mark.parametrize(
    "index",
    [
        *(1, -1, None, [], [2, -3], [[0], [1]], [True, False, True], TABLE > 4, np.uint8(2)),
        *(np.s_[::-1], np.s_[1:, None, -1], np.s_[[0, 2], [1, 3]], np.s_[..., 0], np.int64([2])),
    ],
)
def test_indexing_is_numpys(index):
    ref, expected = ja.Ref(TABLE), np.float32(TABLE)[index]
    assert_array_equal(ref[index], expected, strict=True)
    assert_array_equal(jax.jit(lambda: ref[index])(), expected, strict=True)


def test_index_may_be_traced_or_a_ref():
    ref = ja.Ref(TABLE)
    assert_array_equal(jax.jit(lambda i: ref[i])(jnp.array([2, -3])), TABLE[[2, 0]])
    assert jax.jit(lambda i: ref[i, 1])(2) == ref[ja.Ref(2), 1] == 9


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
