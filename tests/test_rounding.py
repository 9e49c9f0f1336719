"""What `rounding_key` draws: no bias, no pattern, and the same bits however the step runs."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiled import LITTLE, loops, native_only, scratch, table
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jaxapply as ja
from jaxapply._core.rounding import round_randomly, seed_of
from jaxapply._step import stepped

each = pytest.mark.parametrize
halves = each("dtype", ["bfloat16", "float16"])
KEY = jax.random.key(0)
# It adds the gradient to the weight and to a slot, so nothing rounds but what is being tested.
ADDING = optax.GradientTransformation(
    optax.tree.zeros_like, lambda grads, sums, _: (grads, optax.tree.add(sums, grads))
)


@jax.jit
def add(params, updates, key=KEY):
    tx = optax.identity()
    return ja.apply_gradients(tx, updates, tx.init(params), params, rounding_key=key)[0]


def add_to_both(state, grads, key=KEY):
    return ja.apply_gradients(ADDING, grads, state[1], state[0], rounding_key=key)


def inputs(shape, dtype):
    *state, grads = np.float32(np.random.RandomState(0).normal(size=(3, *shape)))
    return tuple(jnp.asarray(x, dtype) for x in state), grads


@partial(jax.jit, static_argnums=(1, 2))
def coins(key, shape, leaves=1):
    """For each weight and then each slot, -1 or 1: the way that a value halfway was rounded."""
    ones = [jnp.ones(shape, jnp.bfloat16)] * leaves
    new = add_to_both((ones, ones), [jnp.full(shape, 2.0**-8)] * leaves, key)
    return jnp.where(jnp.stack(jax.tree.leaves(new)) > 1, 1.0, -1.0)


def assert_fair(tosses):
    """Each row's sum is within five standard errors of 0, and the sums spread as chance would."""
    scores = np.float64([x.sum() / np.sqrt(x.size) for x in map(np.asarray, tosses)])
    assert abs(scores).max() < 5
    assert abs((scores**2).mean() - 1) < 5 * np.sqrt(2 / len(scores))


def pairs(tosses):
    return [x * y for i, x in enumerate(tosses) for y in tosses[:i]]


@each(
    "dtype, value",
    [
        *((x, y) for x in ("bfloat16", "float16") for y in (1.001, -1.9999, 1234.5, 1e-6, -2e-8)),
        *(("float8_e4m3fn", y) for y in (0.3, -1e-3)),
    ],
)
def test_rounding_is_unbiased_between_the_two_neighbours(dtype, value):
    rounded = np.float64(add(jnp.zeros(40_000, dtype), jnp.full(40_000, value, jnp.float32)))
    low, high = np.unique(rounded)
    assert low < value < high == np.nextafter(np.array(low, dtype), jnp.finfo(dtype).max)
    assert abs(rounded.mean() - value) < 0.01 * (high - low)  # Four standard errors.


@halves
def test_rounding_leaves_every_representable_value_alone(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        wide = np.float32(values)
        # XLA reads float32's subnormal numbers, which bfloat16 shares, as 0.
        keep = ~((wide != 0) & (abs(wide) < np.finfo(np.float32).tiny))
    rounded = np.float32(add(values[keep], jnp.full(keep.sum(), -0.0, jnp.float32)))
    assert_array_equal(rounded, wide[keep])
    assert_array_equal(np.signbit(rounded[rounded == 0]), [False, True])


@halves
def test_noise_does_not_carry_out_of_a_nan(dtype):
    full = np.tile(np.uint32([0x7FFFFFFF, 0xFFFFFFFF]), 50).view(np.float32)
    state = (jnp.zeros(100, dtype),) * 2
    assert jnp.isnan(jnp.stack(jax.jit(add_to_both)(state, full))).all()


@each("shape", [(2**16,), (256, 256), (2**14, 3), (16, 64, 64)])
def test_neighbours_are_uncorrelated(shape):
    tosses = np.asarray(coins(KEY, shape)[0])
    lags = [(axis, x) for axis, n in enumerate(shape) for x in (*range(1, 17), 32, 64) if x < n / 2]
    diagonal = np.roll(tosses, 1, range(len(shape)))
    assert_fair([tosses, tosses * diagonal, *(tosses * np.roll(tosses, x, i) for i, x in lags)])


def test_leaves_and_their_slots_are_uncorrelated():
    tosses = np.asarray(coins(KEY, (128, 128), 12))
    assert_fair(pairs(tosses))
    assert_fair(pairs(tosses[1:]) * tosses[:1])  # Nor do two of them give away a third.


@each(
    "make",
    [jax.random.key, jax.random.PRNGKey, partial(jax.random.fold_in, KEY)],
    ids=["key", "PRNGKey", "fold_in"],
)
def test_consecutive_keys_are_uncorrelated(make):
    tosses = np.stack([coins(make(i), (1024,))[0] for i in range(300)])
    assert_fair(pairs(tosses[:30]))
    assert_fair(tosses[1:, 1:] * tosses[:-1, :-1])  # A step is no shifted copy of the last one.
    assert_fair(tosses.T)  # Over time, each element is fair,
    assert_fair((tosses[:, 1:] * tosses[:, :-1]).T)  # and goes its own way.


def test_a_key_gives_the_same_bits_in_either_form_and_leaves_float32_alone():
    params = [jnp.ones(100, jnp.bfloat16), jnp.ones(100)]
    updates = [jnp.full(100, 0.003, jnp.float32)] * 2
    half, full = add(params, updates)
    assert_array_equal(add(params, updates, jax.random.PRNGKey(0))[0], half)
    assert_array_equal(full, np.float32(1) + np.float32(0.003))


@pytest.mark.thorough
@native_only
@halves
@each("shape", [(70_001,), (1001, 67), (5, 7, 19)])
def test_the_native_loop_draws_the_bits_of_plain_jax(shape, dtype):
    state, grads = inputs(shape, dtype)
    plain = jax.jit(lambda state, grads: stepped(ADDING, grads, state[1], state[0], KEY, {}))
    assert (loops(add_to_both, state, grads), loops(plain, state, grads)) == (1, 0)
    chex.assert_trees_all_equal(jax.jit(add_to_both)(state, grads), plain(state, grads))


@pytest.mark.thorough
@each("kind", [AxisType.Auto, AxisType.Explicit])
@each("spec", [P("x"), P(None, "y"), P("y", "x")])
def test_any_sharding_draws_the_same_bits(kind, spec):
    if jax.device_count() < 4:
        pytest.skip("needs several devices")
    arguments, mesh = inputs((16, 12), "bfloat16"), jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2)
    expected, sharding = jax.jit(add_to_both)(*arguments), NamedSharding(mesh, spec)
    with jax.set_mesh(mesh):
        actual = jax.jit(add_to_both)(*jax.device_put(arguments, sharding))
    assert all(x.sharding.is_equivalent_to(sharding, 2) for x in actual)
    chex.assert_trees_all_equal(*jax.device_get((actual, expected)))


def test_some_rows_draw_the_bits_of_the_whole_table():
    (zeros, _), values = inputs((50, 7), "bfloat16")
    ids = jnp.array([41, 3, 17])
    rows = round_randomly(values[np.asarray(ids)], jnp.bfloat16, seed_of(KEY), 0, rows=ids)
    assert_array_equal(rows, add(0 * zeros, values)[ids])


@pytest.mark.thorough
@native_only
@halves
@each("make", [lambda _: ja.adam(), lambda x: ja.adam(state_dtype=x), lambda _: optax.adamw(0.1)])
def test_a_rounded_step_is_one_loop_without_scratch(make, dtype):
    tx, params = make(dtype), table(dtype)

    def step(state, grads, key):
        return ja.apply_gradients(tx, grads, state[1], state[0], rounding_key=key)

    state = params, jax.eval_shape(tx.init, params)
    assert loops(step, state, params, KEY) == 1
    assert scratch(step, state, params, KEY) < LITTLE


def test_the_derivative_is_that_of_a_cast():
    def total(updates):
        return add(jnp.ones(3, jnp.bfloat16), 2 * updates).sum(dtype=jnp.float32)

    assert_array_equal(jax.grad(total)(jnp.full(3, 0.001)), [2, 2, 2])


@each("key", [0, jax.random.split(KEY), jnp.zeros(2)])
def test_what_is_not_one_key_is_refused(key):
    with pytest.raises(TypeError, match="apply_gradients: `rounding_key` must be one random key"):
        add(jnp.ones(2), jnp.ones(2), key)
