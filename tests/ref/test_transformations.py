"""`Ref`s under JAX's control flow, transformations and pytree functions."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxapply as ja

each = pytest.mark.parametrize
anyhow = each("wrap", [lambda f: f, ja.function], ids=["eager", "compiled"])


def test_control_flow():
    total, steps = ja.Ref(0), ja.Ref(0)

    def add(x):
        total.assign_add(x)

    @ja.function
    def run(n):
        _, seen = jax.lax.scan(lambda _, x: (add(x), total.value()), None, jnp.arange(1, 4))
        jax.lax.fori_loop(0, n, lambda i, _: add(10), None)
        jax.lax.while_loop(lambda _: steps < n, lambda _: add(100 * steps.assign_add(1)), None)
        jax.lax.cond(n > 2, add, lambda x: None, 1000)
        return seen

    assert run(2).tolist() == [1, 3, 6] and (total, steps) == (326, 2)
    assert run(3).tolist() == [327, 329, 332] and (total, steps) == (1662, 3)


@each("inside", [lambda f: f, jax.jit, ja.function, lambda f: lambda: jax.lax.cond(True, f, f)])
def test_the_condition_of_a_loop_may_update_too(inside):
    tests, steps = ja.Ref(0), ja.Ref(0)

    def more(i):
        return (tests.assign_add(1) + steps < 7) & (i < 100)

    def loop():
        return jax.lax.while_loop(more, lambda i: (steps.assign_add(1), i + 1)[1], 0)

    assert (ja.function(inside(loop))(), tests, steps) == (3, 4, 3)


@each("inside", [lambda f: f, ja.sparse], ids=["plain", "sparse"])
@each("reader", ["condition", "body", "both"])
def test_each_item_of_a_vmapped_loop_stops_in_its_own_time(reader, inside):
    def doubling(limit, factor):
        def loop(x, key):
            def double(carry):
                return carry[0] * factor(), jax.random.fold_in(carry[1], 0)

            x, key = jax.lax.while_loop(lambda carry: carry[0].sum() < limit(), double, (x, key))
            return x, jax.random.key_data(key)

        return jax.vmap(jax.vmap(loop, (0, None)), (0, None))

    limit, factor = ja.Ref(10.0).value, ja.Ref(2.0).value
    limit = (lambda: 10.0) if reader == "body" else limit
    factor = (lambda: 2.0) if reader == "condition" else factor
    arguments = np.float32([[[1, 0], [3, 0]], [[20, 1], [4, 2]]]), jax.random.key(0)
    values, keys = ja.function(inside(doubling(limit, factor)))(*arguments)
    assert values.tolist() == [[[16, 0], [12, 0]], [[20, 1], [8, 4]]]
    assert_array_equal(keys, doubling(lambda: 10.0, lambda: 2.0)(*arguments)[1])


def test_bodies_that_jax_has_cached_serve_other_functions_too():
    ref = ja.Ref(0)
    jitted = jax.jit(lambda: ref.assign_add(10).value())

    def body(carry, _):
        return carry, ref.assign_add(1).value()

    for expected in 12, 24:
        ja.function(lambda: (jax.lax.scan(body, 0, length=2), jitted()))()
        assert ref == expected
    with pytest.raises(TypeError, match=r"ja\.function"):
        jitted()


@each(
    "line",
    [
        "jax.jit(lambda: v.assign_add(1.0).value())()",
        "jax.jit(lambda: v * 2)()",
        "jax.jit(lambda: jnp.sum(v))()",
        "jax.jit(lambda: v.numpy())()",
        "jax.jit(lambda: v[...])()",
        "jax.jit(add)(v)",
        "jax.jit(lambda x: add(jax.tree.map(lambda y: y, x)))(v)",
        "jax.jit(lambda: ja.raw_ops.AssignAddVariableOp(resource=v, value=1.0))()",
        "jax.jit(ja.function(add))(v)",
        "jax.jit(ja.function(lambda: v * 2))()",
        "jax.lax.scan(lambda *_: (add(v), None), None, length=2)",
        "jax.vmap(lambda x, r: add(r), (0, None))(jnp.ones(2), v)",
        "jax.grad(jax.checkpoint(lambda x: (x * x * v.value(), v.assign_add(1.0))[0]))(2.0)",
        "ja.function(lambda: jax.jit(add)(v))()",
        "ja.function(lambda: jax.lax.cond(True, add, add, v))()",
        "ja.function(lambda: jax.jit(lambda x: add(jax.tree.map(lambda y: y, x)))(v))()",
    ],
)
def test_what_would_freeze_a_value_or_lose_an_update_is_refused(line):
    v = ja.Ref(1.0)
    with pytest.raises(TypeError, match=r"ja\.function"):
        exec(line, globals() | {"v": v, "add": lambda x: (x.assign_add(1.0), None)[1]})
    assert v == 1


def test_jit_may_read_an_argument_and_even_donate_it():
    ref = ja.Ref([1.0, 2.0])
    double = jax.jit(lambda x: ja.function(lambda y: 2 * y)(x), donate_argnums=0)
    assert_array_equal([double(ref), double(ref), ref], [[2, 4], [2, 4], [1, 2]])
    assert_array_equal(double(ref.assign_add(ref)), [4, 8])


@pytest.mark.thorough
@anyhow
@each("outside", [False, True])
@each("differentiate", [jax.grad, jax.jacrev])
def test_an_update_under_grad_happens_once(differentiate, outside, wrap):
    scale, total = ja.Ref(3.0), ja.Ref(0.0)

    def loss(x, scale):
        return scale * x * x + total.assign_add(x)  # As in TensorFlow, no gradient passes `total`.

    gradient = differentiate(wrap(loss)) if outside else wrap(differentiate(loss))
    assert [gradient(2.0, scale), gradient(1.0, scale), total] == [12, 6, 3]


@each("outside", [False, True])
@each("later", [False, True])
def test_checkpoint_neither_repeats_an_update_nor_sees_a_later_one(later, outside):
    ref = ja.Ref(1.0)

    def loss(x):
        y = jax.checkpoint(lambda x: (x * x * ref.value(), later or ref.assign_add(1.0))[0])(x)
        return (y, later and ref.assign_add(1.0))[0]

    gradient = jax.grad(ja.function(loss)) if outside else ja.function(jax.grad(loss))
    assert (gradient(2.0), ref) == (4, 2)


@anyhow
def test_the_gradient_of_a_ref_is_a_ref(wrap):
    weights = {"w": ja.Ref([1.0, 2.0])}

    def loss(weights):
        return jnp.sum(jax.tree.map(lambda x: 2 * x, weights)["w"] ** 2)

    wrap(lambda: weights["w"].assign_sub(jax.grad(loss)(weights)["w"]))()
    assert_array_equal(weights["w"], [-7, -14])


@anyhow
def test_vmap(wrap):
    ref = ja.Ref(2.0)
    scaled = jax.vmap(wrap(lambda x: x * ref))
    assert scaled(jnp.ones(2)).tolist() == ja.function(scaled)(jnp.ones(2)).tolist() == [2, 2]
    assert jax.hessian(wrap(lambda x: x**3 * ref))(1.0) == 12
    with pytest.raises(TypeError, match="cannot update it with a batch"):
        jax.vmap(wrap(lambda x: ref.assign_add(x).value()))(jnp.ones(2))
    assert ref == 2


READS = {
    "value": ja.Ref.value,
    "numpy": ja.Ref.numpy,
    "asarray": jnp.asarray,
    "sum": lambda x: jnp.sum(x, ()),
    "device_get": lambda x: jax.device_get({"v": x})["v"],
    "device_put": jax.device_put,
    "leaves": lambda x: jax.tree.leaves(x)[0],
    "view of a leaf": lambda x: np.asarray(jax.tree.leaves(x)[0]),
    "map": lambda x: jax.tree.map(lambda y: y, x),
    "map to NumPy": lambda x: jax.tree.map(np.array, x),
    "jit": jax.jit(lambda x: x),
    "function": ja.function(lambda x: x.value()),
    "function that writes": ja.function(lambda x: x.assign(x).value()),
    "residual": lambda x: jax.vjp(ja.function(lambda y: x * y), jnp.ones(x.shape))[1],
}


@pytest.mark.thorough
@anyhow
@each("read", READS)
def test_every_read_is_a_snapshot(read, wrap):
    ref, ones, seen = ja.Ref(np.zeros(64)), jnp.ones(64), []
    add = wrap(ref.assign_add)
    for _ in range(3):
        seen.append(READS[read](ref))
        add(ones)
    values = [x(ones)[0] if callable(x) else x for x in seen]
    assert_array_equal(np.array(values).T, [[0, 1, 2]] * 64)


def test_reads_inside_a_function_are_snapshots():
    ref = ja.Ref(1.0)

    @ja.function
    def step():
        (leaf,), twin, value = jax.tree.leaves(ref), jax.tree.map(lambda x: x, ref), ref.value()
        ref.assign_add(1.0)
        return leaf, value, twin.value(), twin.assign_add(10.0).value()

    assert (step(), step(), ref) == ((1, 1, 1, 11), (2, 2, 2, 12), 3)


def test_flattening_copies_once_between_updates():
    ref = ja.Ref(np.zeros(4))
    assert jax.tree.leaves(ref)[0] is jax.tree.leaves(ref)[0]


@each("wrap", [lambda f: f, jax.grad, ja.function])
@each("kind", [jax.custom_jvp, jax.custom_vjp])
def test_a_custom_rule_may_read_its_argument_but_not_update_that_copy(kind, wrap):
    def custom(body):
        f = kind(body)
        if kind is jax.custom_jvp:
            f.defjvp(lambda primals, tangents: (f(*primals), 3 * tangents[0]))
        else:
            f.defvjp(lambda *x: (f(*x), None), lambda _, g: (3 * g, None))
        return wrap(lambda x: f(x, ref))

    ref = ja.Ref(3.0)
    assert custom(lambda x, r: x * r)(1.0) == 3
    with pytest.raises(TypeError, match="close over the `Ref`"):
        custom(lambda x, r: x * r.assign_add(1.0))(1.0)
    assert ref == 3


@each("copy", [READS[x] for x in ("device_put", "map", "jit")] + [jax.device_get])
def test_a_copy_that_the_caller_keeps_may_be_updated(copy):
    ref = ja.Ref(1.0)
    assert [copy(ref).assign_add(1.0), copy(ref).assign_add(2.0), ref] == [2, 3, 1]


def test_compile_time_evaluation_neither_reads_zeros_nor_loses_an_update():
    ref = ja.Ref(5)

    @ja.function
    def step():
        with jax.ensure_compile_time_eval():
            return ref.assign_add(1).value()

    assert (step(), step(), ref) == (6, 7, 7)


def test_a_structure_can_be_pickled():
    structure = pickle.loads(pickle.dumps(jax.tree.structure(ja.Ref(1.0, name="w"))))
    ref = structure.unflatten([jnp.ones(())]).assign_add(1.0)
    assert (ref, ref.name) == (2, "w:0")
