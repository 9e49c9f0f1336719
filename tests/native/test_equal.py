"""Native loops against plain JAX, on random programs, shapes and dtypes, and on special values."""

import re
from functools import cache, partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import loops, native_only
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from jaxapply._core.repeats import distinct
from jaxapply._core.rows import put_distinct, take_or_zero
from jaxapply._native import fuse

pytestmark = native_only
each = pytest.mark.parametrize
quick = settings(derandomize=True, database=None, deadline=None, max_examples=6)
seeds = st.integers(0, 2**31)
FLOATS = "float32", "float64", "bfloat16", "float16"


EXACT = {
    **{x: getattr(lax, x) for x in ("add", "sub", "mul", "div", "min", "max")},
    **{x: lambda a, b, x=x: getattr(lax, x)(a) for x in ("neg", "abs", "sign", "sqrt", "square")},
    **{
        x: lambda a, b, x=x: jnp.where(getattr(lax, x)(a, b), a, -b)
        for x in ("eq", "ne", "lt", "le", "gt", "ge")
    },
    "finite": lambda a, b: jnp.where(jnp.isfinite(a) & ~(b > 0) | (a == b) ^ (b < a), a, b),
    "clamp": lambda a, b: lax.clamp(-b, a, b),
    "truth": lambda a, b: jnp.where(a.astype(bool), b, -b),
    # A product with the bare cast differs between compiled and eager JAX, and has its own test.
    "count": lambda a, b: 1 - (a > b).astype(a.dtype),
    "powers": lambda a, b: a**1 - b**2,
    "bfloat16": lambda a, b: (
        jnp.float32(a).astype(jnp.bfloat16).astype(jnp.float32).astype(a.dtype)
    ),
    "float16": lambda a, b: jnp.float32(a).astype(jnp.float16).astype(jnp.float32).astype(a.dtype),
}
INEXACT = {
    **{x: lambda a, b, x=x: getattr(lax, x)(a) for x in ("rsqrt", "exp", "expm1")},
    "pow": lax.pow,
}
INTEGER = {
    "arithmetic": lambda a, b: a * b - a + b,
    "logic": lambda a, b: (a & b) ^ (~a | b),
    "shifts": lambda a, b: lax.shift_left(a, b) + lax.shift_right_logical(a, b),
    "signs": lambda a, b: -lax.shift_right_arithmetic(a, b),
    "bounds": lambda a, b: lax.min(a, b) - lax.max(a, ~b) + lax.clamp(b, a, ~b),
    "types": lambda a, b: (a.astype("int32") + b.astype(bool)).astype("uint32").astype(a.dtype),
    "order": lambda a, b: jnp.where((a < b) ^ (a >= 7) ^ (a == b), a, b),
}


def special(dtype):
    info = jnp.finfo(dtype)
    sizes = [
        0,
        1,
        0.5,
        3,
        1 + info.eps,
        1 + 2**-8,
        1 + 3 * 2**-8,
        65520,
        info.tiny,
        info.max,
        np.inf,
    ]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *(-float(x) for x in sizes), np.nan], float).astype(dtype)


def draw(random, shape, dtype):
    ordinary = random.normal(size=shape).astype(dtype)
    return jnp.asarray(
        np.where(random.rand(*shape) < 0.1, random.choice(special(dtype), shape), ordinary)
    )


def natively(step, *state):
    """`step` returns new values for the first two of its arguments."""

    def fused(state, others):
        return fuse(lambda state: step(*state, *others), state)

    compiled = jax.jit(fused).lower(state[:2], state[2:]).compile()
    assert "jaxapply_" in compiled.as_text()
    return compiled(state[:2], state[2:])


def assert_identical(actual, expected):
    for new, old in zip(actual, expected, strict=True):
        assert new.dtype == old.dtype
        new, old = np.float64(new), np.float64(old)
        np.testing.assert_array_equal(new, old)
        np.testing.assert_array_equal(np.signbit(new[new == 0]), np.signbit(old[new == 0]))


@cache
def on_all_pairs(dtype):
    """Each primitive's native and eager results, by name. One loop computes all of them."""
    functions = EXACT | INEXACT

    def step(state):
        return [function(*state[:2]) for function in functions.values()]

    with jax.enable_x64(dtype == "float64"):
        a, b = (jnp.asarray(x) for x in np.meshgrid(*[special(dtype)] * 2))
        fused, state = jax.jit(partial(fuse, step)), [a] + [b] * (len(functions) - 1)
        on_arrays = re.findall(rf"stablehlo\.(\w+).*<{len(a)}x", fused.lower(state).as_text())
        assert on_arrays == ["custom_call"]
        results = zip(fused(state), step(state), strict=True)
    return dict(zip(functions, results, strict=True))


@pytest.mark.thorough
@each("name", [*EXACT, *INEXACT])
@each("dtype", FLOATS)
def test_each_primitive_on_all_pairs_of_special_values(name, dtype):
    actual, expected = on_all_pairs(dtype)[name]
    if name in EXACT:
        assert_identical([actual], [expected])
    else:
        np.testing.assert_allclose(*np.float64([actual, expected]), 2 * float(jnp.finfo(dtype).eps))


@each("dtype", ["float32", "float64"])
def test_exponentials_over_their_whole_range(dtype):
    info = np.finfo(dtype)
    ends = np.log(info.tiny) + 0.01, np.log(info.max) - 0.01
    x = np.concatenate([np.linspace(*ends, 9999), np.geomspace(info.tiny, 2, 999) * -1])
    with jax.enable_x64(dtype == "float64"):
        x = x.astype(dtype)
        exp, expm1 = natively(lambda a, b: (lax.exp(a), lax.expm1(a)), *jnp.array([x, x]))
    np.testing.assert_allclose(exp, np.exp(np.float64(x)), 2 * info.eps)
    np.testing.assert_allclose(expm1, np.expm1(np.float64(x)), 3 * info.eps)


@pytest.mark.thorough
@each("dtype", ["int32", "uint32"])
@each("name", INTEGER)
def test_integers(name, dtype):
    def step(a, b):
        new = INTEGER[name](a, lax.bitcast_convert_type(b, dtype))
        return new, new.astype(jnp.float32)

    a, b = np.meshgrid(
        *[np.array([0, 1, 7, 31, 32, 33, -1, 2**31 - 1, -(2**31)]).astype(dtype)] * 2
    )
    state = jnp.asarray(a), jnp.asarray(b.view(np.float32))
    assert_identical(natively(step, *state), step(*state))


@each("dtype", FLOATS)
def test_a_product_with_a_mask_is_that_of_compiled_jax(dtype):
    def step(a, b):
        masked = (b > 0).astype(a.dtype) * a
        return masked, masked + b

    with jax.enable_x64(dtype == "float64"):
        a, b = jnp.array([[jnp.inf, jnp.nan, -1, 2], [-1, -1, -1, 1]], dtype)
        assert_identical(natively(step, a, b), jax.jit(step)(a, b))


@pytest.mark.thorough
@each("dtype", FLOATS)
@quick
@given(
    st.lists(st.tuples(st.sampled_from(sorted(EXACT)), seeds, seeds), min_size=2, max_size=12),
    st.sampled_from([(1,), (5, 3), (17, 2, 2), (70_001,)]),
    seeds,
)
def test_random_programs(dtype, program, shape, seed):
    def step(a, b, c, scalar, for_each_row):
        row = jnp.expand_dims(for_each_row, range(1, len(shape)))
        values = [a, b, c, c * scalar, a + row if seed % 2 else a]
        for name, i, j in program:
            values.append(EXACT[name](values[~(i % len(values))], values[j % len(values)]))
        return values[-1] - b, values[-2] * b

    with jax.enable_x64(dtype == "float64"):
        random = np.random.RandomState(seed)
        inputs = [draw(random, x, dtype) for x in (shape, shape, shape, (), shape[:1])]
        assert_identical(natively(step, *inputs), step(*inputs))


@each("side", [False, True])
@each("choice", [False, True])
def test_a_scalar_chooses_between_a_power_and_a_root(side, choice):
    def step(a, b, choice):
        sides = lax.pow(a, b), jnp.sqrt(a)
        return jnp.where(choice, sides[side], sides[not side]), a + b

    new, _ = natively(step, jnp.full(20, 4.0), jnp.full(20, 3.0), choice)
    np.testing.assert_array_equal(new, 64 if side != choice else 2)


@pytest.mark.thorough
@each("shape", [(70_001,), (37, 1), (9001, 11), (3, 40), (5, 7, 19), (2, 3, 2, 5)])
@each("with_vectors", [False, True])
def test_positions_are_counted_inside_the_loop(shape, with_vectors):
    def step(state, row):
        code = 0
        for axis in range(len(shape)):
            code = code * 101 + lax.broadcasted_iota("int32", shape, axis)
        if with_vectors:
            code += row[None] * lax.broadcast(row, shape[:1])
        return state[0] + code, state[1] - state[0] * code

    state, row = (jnp.ones(shape, "int32"),) * 2, jnp.arange(np.prod(shape[1:], dtype=int))
    arguments = state, row.reshape(shape[1:])
    lowered = jax.jit(lambda x, row: fuse(partial(step, row=row), x)).lower(*arguments)
    assert "jaxapply_" in lowered.as_text() and "iota" not in lowered.as_text()
    assert_identical(lowered.compile()(*arguments), step(*arguments))


def test_every_thread_flushes_subnormals_as_xla_does():
    tiny = jnp.full(2**21, np.finfo(np.float32).tiny)
    assert_identical(
        natively(lambda a, b: (a * 0.5, a * -0.5), tiny, tiny), [0 * tiny, -0.0 * tiny]
    )


def test_a_reduction_between_two_loops():
    def step(state, grad):
        def both(state):
            m, v = state[0] + grad, state[1] + grad * grad
            scale = jnp.mean(m * v)
            return m, v, state[2] - m * scale, state[3] + m / scale

        return fuse(both, state)

    state, grad = tuple(np.float32(np.arange(400).reshape(4, 100) % 7)), jnp.ones(100)
    assert loops(step, state, grad) == 2
    chex.assert_trees_all_close(jax.jit(step)(state, grad), step(state, grad), rtol=1e-6)


@pytest.mark.thorough
@each("width", [(), (3,), (2, 8), (50,)])
@each("dtype", ["float32", "bfloat16"])
def test_rows_are_gathered_and_updated_as_numpy_would(width, dtype):
    @jax.jit
    def step(table, ids):
        def double(table):
            return put_distinct([table], ids, [2 * take_or_zero(table, ids)])[0]

        return take_or_zero(table, ids), fuse(double, table)

    random = np.random.RandomState(0)
    table = random.randint(1, 99, (5000, *width)).astype(dtype)
    ids = np.int32([*random.permutation(7000) - 1000, 2**31 - 1, -(2**31)])
    inside = (ids >= 0) & (ids < 5000)
    rows, doubled = step(table, ids)
    np.testing.assert_array_equal(rows[inside], table[ids[inside]])
    assert not rows[~inside].any()
    np.testing.assert_array_equal(doubled, 2 * table)


@each("row", [(1,), (5,), (3, 11)])
def test_one_loop_steps_tables_of_several_widths_that_read_one_another(row):
    def new_rows(wide, pairs, sums):
        total = wide.sum(tuple(range(1, wide.ndim)))
        scale = jnp.expand_dims(pairs[:, 1] + sums, range(1, wide.ndim))
        return wide * scale, pairs - total[:, None], total + pairs[:, 0]

    def step(tables, ids):
        def update(tables):
            new = new_rows(*(take_or_zero(x, ids) for x in tables))
            return put_distinct(tables, ids, new)

        return fuse(update, tables)

    random = np.random.RandomState(0)
    tables = [np.float32(random.randint(-9, 9, (4000, *x))) for x in (row, (2,), ())]
    ids = np.int32(random.permutation(4100) - 50)
    assert loops(step, tables, ids) == 1
    assert_identical(jax.jit(step)(tables, ids), new_rows(*tables))


@each("on_rows", [False, True])
@each(
    "score",
    [jnp.exp, lambda x: x**3.0, lambda x: x * 0.1 * 0.3, lambda x: x.sum(1, keepdims=True)],
    ids=["exp", "pow", "products", "sum"],
)
def test_a_value_equals_its_own_maximum_even_if_it_is_written_twice(score, on_rows):
    def below(x):
        return (jnp.broadcast_to(score(x).max(0, keepdims=True), x.shape) > score(x)) * 1.0

    @jax.jit
    def step(x, ids):
        if on_rows:
            return fuse(lambda x: put_distinct([x], ids, [below(take_or_zero(x, ids))])[0], x)
        return fuse(lambda both: (below(both[0]), both[0] + both[1]), (x, x))[0]

    for x in np.float32(np.random.RandomState(0).rand(8, 20, 99)):
        np.testing.assert_array_equal(np.min(step(x, np.arange(20, dtype=np.int32)), 0), 0)


@quick
@given(seeds, st.integers(1, 3000), st.sampled_from([1, 2**10, 2**19]))
def test_both_paths_number_ids_in_order_of_appearance(seed, count, stride):
    ids = np.maximum(np.random.RandomState(seed).randint(0, count, 2000, np.int32) * stride - 1, -1)
    expected = [x for x in dict.fromkeys(ids.tolist()) if x >= 0]
    for find in jax.jit(distinct, static_argnums=1), _plain_distinct:
        origins, places = find(ids, 2001)
        np.testing.assert_array_equal(origins, expected + [-1] * (2001 - len(expected)))
        np.testing.assert_array_equal(np.asarray(origins)[places], ids)


@partial(jax.jit, static_argnums=1)
def _plain_distinct(ids, room):
    return [x[0] for x in jax.vmap(distinct, (0, None))(ids[None], room)]
