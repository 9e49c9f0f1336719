"""No scalar, decision or other row differs because an idle row would have held 0 / 0 or 0 * inf.

Each case computes something as tall as the table from its gradient, and takes statistics of that.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from steps import (
    BATCHES,
    HEIGHT,
    IDS,
    TABLE,
    assert_on_rows,
    close,
    in_calls,
    scanned,
    start,
    stepper,
    strictly,
)

import jaxapply as ja

each = pytest.mark.parametrize
each_decorator = each("decorator", [ja.sparse, ja.jit(donate_argnums=0)], ids=["sparse", "jit"])
IS_USED = np.isin(np.arange(HEIGHT), IDS)[:, None]
# Every array is harmless in the batch's rows, so that only an idle row can show a fault.
ARRAYS = {
    "table": np.where(IS_USED, np.abs(TABLE), TABLE),
    "seen": np.int32(IS_USED),
    "zeros": np.zeros_like(TABLE),
    "slot": np.square(TABLE),
    "banned": np.where(IS_USED | (TABLE > 0), TABLE, -np.inf),
}
SCALARS = np.float32([2, 0, np.inf, np.nan])


def statistics(x):
    x = x.astype(jnp.float32)
    return x.sum(), jnp.nanmean(x), jnp.nanmax(x), jnp.isnan(x).sum(), jnp.isfinite(x).all()


def step_with(function):
    """Gradient descent, which also logs `statistics` of a function of the arrays and a scalar."""

    def step(table, arrays, ids, scalar):
        g = jax.grad(lambda x: jnp.sin(x[ids]).sum())(table)
        given = SimpleNamespace(**arrays, table=table, g=g, scalar=scalar)
        return table - 0.1 * g, statistics(function(given))

    return step


def arguments(scalar=SCALARS[0]):
    others = {name: x for name, x in ARRAYS.items() if name != "table"}
    return jnp.array(ARRAYS["table"]), others, IDS, np.asarray(scalar)


def half(x):
    return x.astype(jnp.float16)


PLAINLY_ZERO = {
    "eps outside": lambda x: x.g / (jnp.sqrt(x.zeros + x.g * x.g) + 1e-8),
    "eps inside": lambda x: x.g * jax.lax.rsqrt(0.9 * x.zeros + x.g**2 + 1e-8),
    "at least one": lambda x: x.g / jnp.maximum(x.seen, 1),
    "guarded divisor": lambda x: x.g / jnp.where(x.seen == 0, 1, x.seen),
    "masked": lambda x: jnp.where(x.g != 0, x.g / x.seen, 0),
    "times the table": lambda x: x.g * (1 - jnp.square(x.table).sum(1, keepdims=True)) ** 2,
    "squashed": lambda x: x.g * jnp.tanh(x.banned),
    "scaled": lambda x: x.g * x.scalar,
    "divided by a scalar": lambda x: x.g / x.scalar,
    "scaled, eps outside": lambda x: (g := x.g * x.scalar) / (jnp.sqrt(x.slot + g * g) + 1e-8),
    "scaled, at least one": lambda x: x.g * x.scalar / jnp.maximum(x.seen, 1),
    "times a scaled table": lambda x: x.g * (x.table * x.scalar),
    "times a divided table": lambda x: x.g * (x.table / x.scalar),
    "times a clipped table": lambda x: x.g * jnp.clip(x.table, -x.scalar, x.scalar),
    "NaN replaced": lambda x: jnp.nan_to_num(x.g * x.scalar, nan=5, posinf=1, neginf=-1),
    "beyond an integer's range": lambda x: (x.g + 300).astype(jnp.int8),
    "below an integer's range": lambda x: (x.g - 3).astype(jnp.uint8),
    "0 / 0 everywhere": lambda x: x.g / jnp.abs(x.g),
    "a product with infinity": lambda x: x.g @ jnp.full((4, 2), jnp.inf),
}
MAY_BE_NAN = {
    "a count of zero": lambda x: jnp.abs(x.g).sum(1, keepdims=True) / x.seen,
    "no eps": lambda x: x.g / jnp.sqrt(x.zeros + x.g * x.g),
    "an eps that is traced": lambda x: x.g / (jnp.sqrt(x.zeros) + x.scalar),
    "an eps that is subnormal": lambda x: x.g / (jnp.sqrt(x.zeros) + 1e-40),
    "an eps that float16 drops": lambda x: half(x.g) / half(jnp.sqrt(x.zeros) + 1e-8),
    "a square that float16 drops": lambda x: half(x.g) / (jnp.abs(half(x.zeros)) + 1e-5) ** 2,
    "float16 overflows": lambda x: half(x.g) * half(x.table * 1e5),
    "exp overflows": lambda x: x.g * jnp.exp(x.table * 50),
    "times infinity": lambda x: x.g * x.banned,
    "a logarithm": lambda x: x.g * jnp.log(x.table),
    "a root of the table": lambda x: x.g / (jnp.sqrt(x.table) + 1),
    "a root of the table and more": lambda x: x.g / jnp.sqrt(x.table + 1),
    "a root of a difference": lambda x: x.g / jnp.sqrt(x.slot - x.table**4 + 1e-3),
    "a root of zero and more": lambda x: x.g / jnp.sqrt((x.seen - 1) + 1.0),
    "inf - inf": lambda x: x.g * jnp.tanh(x.banned - 2 * x.banned),
    "inf / inf": lambda x: x.g * jnp.tanh(x.banned / (1 + jnp.abs(x.banned))),
    "0 * inf": lambda x: x.g * jnp.tanh(x.banned * x.zeros),
    "a wave at infinity": lambda x: x.g / (1 + jnp.abs(jnp.sin(x.banned))),
    "a count that wraps": lambda x: x.g / (jnp.maximum(jnp.uint8(255 - x.seen), 1) + 1),
    "a count that is narrowed": lambda x: x.g / jnp.uint8(jnp.maximum(256 - x.seen, 1)),
    "integers": lambda x: jax.lax.div((9 * x.g[:, :1]).astype(jnp.int32), x.seen),
    "a product of rows": lambda x: (x.g * x.banned).sum(1),
    "a mask from a scaled gradient": lambda x: jnp.where(x.g * x.scalar != 0, x.table, 0),
    "a flag from a scaled gradient": lambda x: jnp.isnan(x.g * x.scalar) * x.table,
    "a test beside such a flag": lambda x: jnp.isnan(x.g * x.scalar) & (x.table > 0),
    "a divisor chosen by one": lambda x: x.g / jnp.where(jnp.isnan(x.g * x.scalar), x.seen, 1),
}


def assert_as_dense(ours, step):
    for scalar in SCALARS:
        close(ours(*arguments(scalar)), jax.jit(step)(*arguments(scalar)), 1e-4)


@pytest.mark.thorough
@each("name", PLAINLY_ZERO)
def test_idle_rows_that_are_all_alike_stay_on_rows(name):
    step = step_with(PLAINLY_ZERO[name])
    assert_as_dense(jax.jit(strictly(step)), step)


@each("name", MAY_BE_NAN)
def test_idle_rows_that_may_differ_are_computed(name):
    (table,) = ja.explain(ja.sparse(step_with(MAY_BE_NAN[name])), *arguments()).tables
    assert not table.on_rows


@each_decorator
def test_a_mean_that_skips_the_rows_of_no_count(decorator):
    step = step_with(MAY_BE_NAN["a count of zero"])
    with pytest.warns(UserWarning, match="0 / 0"):
        assert_as_dense(decorator(step), step)


@pytest.mark.thorough
@each_decorator
@each("eps", [0, 1e-8])
def test_a_step_is_skipped_if_any_row_of_its_update_is_nan(decorator, eps):
    def step(table, slot, ids):
        g = jax.grad(lambda x: jnp.sin(x[ids]).sum())(table)
        update = g / (jnp.sqrt(slot + g * g) + eps)
        return jnp.where(jnp.isfinite(update).all(), table - update, table)

    given = jnp.array(TABLE), ARRAYS["zeros"], IDS
    if eps:
        close(decorator(step)(*given), step(TABLE, *given[1:]))
    else:
        with pytest.warns(UserWarning, match="0 / 0"):
            assert (decorator(step)(*given) == TABLE).all()


def test_a_sum_over_more_rows_than_float16_can_count():
    def step(table, ids, scalar):
        g = scalar * jax.grad(lambda x: x[ids].sum())(table)
        return table - g, jnp.vdot(g, g)

    table, ids = np.zeros((2**17, 1), np.float16), np.int32([3, 3, 8])
    assert jax.jit(strictly(step))(table, ids, np.float16(2))[1] == 4**2 + 2**2


@pytest.mark.thorough
@each(
    "tx",
    [optax.adagrad(0.1), ja.adagrad(0.1, eps=1e-7), ja.rowwise_adagrad(0.1), optax.rmsprop(0.1)],
    ids=["optax.adagrad", "adagrad", "rowwise_adagrad", "rmsprop"],
)
def test_an_update_may_be_clipped_after_a_gradient_that_was(tx):
    tx = optax.chain(optax.clip_by_global_norm(0.1), tx, optax.clip_by_global_norm(0.01))
    expected, _ = jax.jit(scanned(stepper(tx)))(start(tx), BATCHES[:3])
    close(in_calls(stepper(tx), start(tx), BATCHES[:3]), expected, 1e-4)


@pytest.mark.thorough
@each("momentum", [1.1, -1.1])
def test_only_the_rows_with_momentum_overflow(momentum):
    tx, batches = optax.sgd(1e-3, momentum), np.tile(IDS, (1200, 1))
    step = stepper(tx, lambda table, ids: table[ids].sum())
    in_a_scan, _ = jax.jit(strictly(scanned(step)))(start(tx, TABLE), batches)
    for table, _ in in_a_scan, in_calls(step, start(tx, TABLE), batches):
        table = np.asarray(table)
        assert (np.isfinite(table) == ~IS_USED).all()
        assert (table == TABLE)[~IS_USED[:, 0]].all()


@pytest.mark.thorough
@pytest.mark.parametrize("scale", [2.0, np.inf])
def test_a_scalar_that_is_not_finite_reaches_the_idle_rows_of_a_sum(scale):
    """The sum is over the rounds of a scan, and then loses a padding row."""

    def step(table, ids, scale):
        def add(total, one):
            return total + scale * jax.grad(lambda x: jnp.sin(x[one]).sum())(padded), None

        padded = jnp.pad(table, ((1, 0), (0, 0)))
        total, _ = jax.lax.scan(add, jnp.zeros_like(padded), ids.reshape(2, -1))
        has_nan = jnp.isnan(total[1:]).any()
        return table - jnp.where(has_nan, 0, total[1:]), has_nan

    _, has_nan = assert_on_rows(step, TABLE, IDS, np.float32(scale))
    assert has_nan == (scale == np.inf)
