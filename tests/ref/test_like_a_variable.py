"""One table of expressions, run on a `tf.Variable` and on a `Ref`."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxapply as ja

each = pytest.mark.parametrize
MATRIX = np.float32([[1.5, -2], [3, 4]])
STARTS = {"v": MATRIX, "w": MATRIX.T + 1, "s": np.float32(2.5), "n": np.int32(1), "b": MATRIX > 2}
OPERANDS = (
    "v {} w",
    "v {} v",
    "v {} 3",
    "3.0 {} v",
    "v {} [1.0, 3.0]",
    "a {} v",
    "v {} t",
    "t {} v",
)
SLICES = "Slices(xp.zeros((3, 2)) + w[0], xp.constant([1, 0, 1]))"

# `xp` is TensorFlow or `jax.numpy`, `t` one of its arrays, and `a` NumPy's.
ANYWHERE = [
    *(form.format(x) for x in ("+", "-", "*", "/", "<", "==") for form in OPERANDS),
    *(
        form.format(x)
        for x in ("//", "%", "<=", ">", ">=", "!=")
        for form in ("v {} w", "3.0 {} v")
    ),
    *("v @ w", "v @ v", "a @ v", "t @ v", "v @ a", "v ** 2", "2.0 ** v", "s * v", "sum([v, w])"),
    *("-v", "abs(v)", "~b", "b & b", "b | True", "True ^ b", "n + 1", "n % 2", "7 // n", "n > 0"),
    *("xp.exp(v)", "xp.square(v)", "xp.maximum(v, w)", "xp.matmul(v, w)", "xp.transpose(v)"),
    *("xp.stack([v, w])", "xp.where(b, v, w)", "xp.zeros_like(v)", "xp.reshape(v, [4])"),
    *("xp.sum(v)", "xp.asarray(v)", "xp.asarray([s, s])", "xp.einsum('ij,jk', v, w)"),
    *("v.value()", "v.read_value()", "v[0]", "v[:, 1]", "v[n]", "v[-1, ::-1]", "list(v)"),
    *("v.sparse_read([1, 1, 0])", "v.sparse_read([[1], [0]])", "v.sparse_read(n)"),
    *("v.assign(w)", "v.assign_add(v)", "v.assign_sub(0.1 * w)", "v.assign([w[1], w[0]])"),
    *("n.assign_add(1) * 2", "v[0] + s.assign(s * s)"),
    *(f"v.scatter_{x}({SLICES})" for x in ("update", "add", "sub", "mul", "div", "min", "max")),
    *(f"v.scatter_nd_{x}([[0, 1], [1, 0]], [5.0, 2.0])" for x in ("update", "add", "sub")),
    *(f"v.scatter_nd_{x}([[0], [1]], w)" for x in ("min", "max")),
    *("put(v, s_[:, 1], [0.0, 7.0])", "put(v, 0, w[1])", "put(v, s_[n, -1], s)", "put(v, ..., w)"),
    *("Variable(initial_value=[1, 2]) + n", "Variable(lambda: a) * 2", "Variable(v).assign_add(w)"),
]
LABELS = ["v.name == 'v:0'", "v.trainable", "n.trainable", "tuple(v.shape)"]
EAGERLY = [
    *("float(s)", "int(s)", "complex(s)", "bool(n)", "bool(v[0, 0] > s)"),
    *("v[n:]", "v.numpy()", "np.asarray(v)", "np.mean(v)", "'%.2f' % s"),
    *(
        "Variable(1.0).name",
        "Variable(1.0, name='w').name",
        "Variable(1.0, trainable=None).trainable",
    ),
    "Variable(1.0, constraint=None)",
]
JNP = SimpleNamespace(**vars(jnp), constant=jnp.asarray)


def variables(make, expression):
    used = [name for name in STARTS if re.search(rf"\b{name}\b", expression)]
    return {name: make(STARTS[name], name=name, trainable=name != "n") for name in used}


def evaluate(expression, made, xp, **names):
    """The result, and the value of each variable afterwards."""
    result = eval(
        expression, dict(made, xp=xp, np=np, s_=np.s_, a=MATRIX, t=xp.constant(MATRIX) * 2, **names)
    )
    values = [result, *made.values()]
    return [x.read_value() if hasattr(x, "read_value") else x for x in values]


def ours(expression, made):
    def put(ref, index, value):
        ref[index] = value
        return ref

    def slices(values, indices):
        return SimpleNamespace(values=values, indices=indices)

    with jax.numpy_rank_promotion("allow"):
        return evaluate(expression, made, JNP, Variable=ja.Ref, Slices=slices, put=put)


def theirs(expression):
    tf = pytest.importorskip("tensorflow")
    xp = SimpleNamespace(**vars(tf), sum=tf.reduce_sum, asarray=tf.convert_to_tensor)

    def put(variable, index, value):
        return variable[index].assign(value)

    made = variables(tf.Variable, expression)
    return evaluate(expression, made, xp, Variable=tf.Variable, Slices=tf.IndexedSlices, put=put)


def assert_same(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        x, y = np.asarray(x), np.asarray(y)
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(x, y, 1e-6) if y.dtype.kind == "f" else np.testing.assert_equal(
            x, y
        )


@pytest.mark.tensorflow
@each("expression", ANYWHERE + LABELS + EAGERLY)
def test_eagerly(expression):
    expected = theirs(expression)
    assert_same(ours(expression, variables(ja.Ref, expression)), expected)


@pytest.mark.thorough
@each("passed", [False, True], ids=["closed over", "passed"])
def test_compiled(passed):
    """The whole table in one program, each line on new variables, against the eager results."""
    table = ANYWHERE if passed else ANYWHERE + LABELS[:3]
    made = [variables(ja.Ref, expression) for expression in table]

    def run(made):
        return [ours(expression, x)[0] for expression, x in zip(table, made, strict=True)]

    results = ja.function(run)(made) if passed else ja.function(lambda: run(made))()
    for expression, result, refs in zip(table, results, made, strict=True):
        assert_same([result, *refs.values()], ours(expression, variables(ja.Ref, expression)))


@pytest.mark.tensorflow
def test_tensorflows_own_slices_and_dtypes():
    tf = pytest.importorskip("tensorflow")
    slices = tf.IndexedSlices(tf.constant([5.0, 6.0]), tf.constant([1, 1], tf.int64))
    assert ja.Ref([0.0, 1.0]).scatter_add(slices).numpy().tolist() == [0, 12]
    with pytest.raises(TypeError, match=re.escape('write `Ref(..., dtype="int32")`')):
        ja.Ref(0, dtype=tf.int64)


def test_an_integer_is_an_index():
    assert list(range(ja.Ref(2))) == [0, 1]


def test_formatting():
    assert f"{ja.Ref(0.125):.1%} {ja.Ref(7):03d} {ja.Ref(7)}" == "12.5% 007 Ref(7, dtype=int32)"
    assert f"{ja.Ref(0.5, jnp.bfloat16):.2f}" == "0.50"


@each(
    "line, error, remedy",
    [
        ("ja.Ref(0, dtype=np.int64)", TypeError, 'Ref(..., dtype="int32")'),
        ("ja.Ref(0, dtype=np.float64)", TypeError, 'jax.config.update("jax_enable_x64", True)'),
        ("ja.Ref(1.0, constraint=abs)", TypeError, "ref.assign(constraint(ref.value()))"),
        ("ja.Ref(1.0, aggregation=1)", TypeError, "`aggregation=` is not offered; leave it out"),
        ("ja.Ref(1.0, initial_value=2.0)", TypeError, "`value` must be given once"),
        ("v += 1", TypeError, "write `ref.assign_add(x)`"),
        ("v *= 2", TypeError, "write `ref.assign(ref * x)`"),
        ("jax.jit(lambda x: x.trainable)(v)", AttributeError, "use `jaxapply.function`"),
        ("jax.jit(lambda x: x.name)(v)", AttributeError, "use `jaxapply.function`"),
        ("v.get_shape()", AttributeError, "write `ref.shape`"),
        ("v.scatter_add([0])", TypeError, "SimpleNamespace(indices=..., values=...)"),
        ("v.sparse_read([-1])", ValueError, "`indices` must be in [0, 2)"),
        ("v[2] = 0.0", IndexError, "index 2 is out of bounds"),
        ("v[0] = [1.0, 2.0, 3.0]", ValueError, "`value` must broadcast to shape (2,)"),
        ("v[0] = jnp.int32(1)", TypeError, "`value` must have the variable's dtype"),
    ],
)
def test_what_is_refused_says_what_to_write(line, error, remedy):
    v = ja.Ref(MATRIX)
    with pytest.raises(error, match=re.escape(remedy)):
        exec(line, globals(), {"v": v})
    np.testing.assert_array_equal(v, MATRIX)
