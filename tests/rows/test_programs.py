"""What a row step compiles to: native loops here, and unique writes on accelerators."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from behind import on_rows
from compiled import HEIGHT, allocated, as_for_users, native_only, table

import jaxapply as ja

each = pytest.mark.parametrize
IDS = np.arange(0, HEIGHT, HEIGHT // 64)
OPTIMIZERS = {
    "adagrad": ja.adagrad(0.1),
    "ftrl": ja.ftrl(0.1, l1=0.1),
    "optax.adam": optax.adam(0.1),
    "with_weight_decay": ja.with_weight_decay(ja.adam(0.1), 0.1),
    "rowwise_adagrad": ja.rowwise_adagrad(0.1),
}


def step(tx, both, ids, dtype=None, rounding_key=None):
    params, opt_state = both
    rows = ja.select_rows(params, {"table": ids}, dtype=dtype)

    def loss(small):
        return jnp.sin(small["table"][rows.ids["table"]]).sum() * jnp.sum(small.get("dense", 1))

    value, grads = jax.value_and_grad(loss)(rows.params)
    return ja.update_rows(tx, grads, opt_state, params, rows, rounding_key=rounding_key), value


def with_state(tx, **params):
    return params, jax.eval_shape(tx.init, params)


@pytest.mark.thorough
@native_only
@each("name", OPTIMIZERS)
def test_only_native_loops_touch_the_table_and_its_slots(name):
    tx = OPTIMIZERS[name]
    jitted, both = jax.jit(partial(step, tx), donate_argnums=0), with_state(tx, table=table())
    assert not re.search(rf"stablehlo.gather.*tensor<{HEIGHT}x", jitted.lower(both, IDS).as_text())
    text = as_for_users(jitted, both, IDS).as_text()
    makers = set(re.findall(rf"= [^=]*\[{HEIGHT}[],][^=]*? ([a-z-]+)\(", text))
    assert makers - {"parameter", "tuple", "get-tuple-element"} == {"custom-call"}
    assert text.count('custom_call_target="jaxapply_') == 3  # Distinct ids, gather and update.


@each("name, platform", [*((x, "cuda") for x in OPTIMIZERS), ("ftrl", "tpu")])
def test_writes_are_marked_unique_on_accelerators(name, platform):
    tx = OPTIMIZERS[name]
    both = with_state(tx, table=table())
    text = jax.export.export(jax.jit(partial(step, tx)), platforms=[platform])(both, IDS)
    scatters = re.findall(
        r'stablehlo.scatter".*?unique_indices = (\w+).*?\}\) : \(tensor<(\d+)x',
        text.mlir_module(),
        re.DOTALL,
    )
    assert {unique for unique, height in scatters if int(height) == HEIGHT} == {"true"}


def assert_little_scratch(function, tx, dtype="float32", jit=jax.jit):
    """Less than a bit a row. A ledger and a block of rows that catch up have a fixed size."""
    tall = table(dtype).update(shape=(2**26, 3))
    both = with_state(tx, table=tall, dense=np.ones(3, "f4"))
    assert allocated(jit(function, donate_argnums=0), both, IDS) < 2**23


@each("name, dtype", [("with_weight_decay", "bfloat16"), ("rowwise_adagrad", "float32")])
def test_no_scratch_grows_with_the_table(name, dtype):
    tx = optax.chain(optax.clip_by_global_norm(1.0), OPTIMIZERS[name])
    wide = partial(step, tx, dtype=jnp.float32, rounding_key=jax.random.key(0))
    assert_little_scratch(wide, tx, dtype)


def selected_ahead(tx, both, ids):
    for rows in [ja.select_rows(both[0], {"table": x}) for x in (ids, ids + 1)]:
        both = ja.update_rows(tx, jax.tree.map(jnp.sin, rows.params), both[1], both[0], rows)
    return both


def logged_and_skipped(tx, both, ids):
    def dense_step(both, ids):
        grads = jax.grad(lambda x: jnp.sin(x["table"][ids] @ x["dense"]).sum())(both[0])
        new = ja.apply_gradients(tx, grads, both[1], both[0])
        finite = jnp.isfinite(optax.tree.norm(grads))
        return optax.tree.where(finite, new, both), both[0]["table"][ids].sum()

    return ja.sparse(dense_step, strict=True)(both, ids)


@pytest.mark.slow
@each("steps", [selected_ahead, logged_and_skipped])
def test_other_reads_of_the_old_table_copy_nothing(steps):
    tx = ja.lazy(optax.adam(0.1))
    assert_little_scratch(partial(steps, tx), tx)


@pytest.mark.slow
def test_other_reads_of_the_old_table_copy_nothing_under_jit():
    tx = optax.adam(0.1)
    assert_little_scratch(partial(logged_and_skipped, tx), tx, jit=on_rows)
