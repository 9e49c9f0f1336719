"""A table that every device holds, whose gradient goes through `psum` or `pmean`."""

import math
import re
from functools import partial

import jax
import numpy as np
import optax
import pytest
import sharded
from compiled import as_for_users
from jax import P
from jax.experimental import multihost_utils
from jax.sharding import AxisType
from steps import (
    BATCHES,
    HEIGHT,
    PARAMS,
    TABLE,
    close,
    in_calls,
    loss,
    one_by_one,
    scanned,
    strictly,
)

import jaxapply as ja
from jaxapply._sparse.ledger.entries import LENGTH

DEVICES = 3
ADAGRAD, ADAMW = optax.adagrad(0.1), optax.adamw(0.02, eps=1e-3, weight_decay=0.5)
OPTIMIZERS = {"adagrad": ADAGRAD, "adamw": ADAMW}
STEPS = BATCHES[:6]
slow = pytest.mark.slow


@pytest.fixture
def mesh(request):
    with jax.set_mesh(mesh := jax.make_mesh((DEVICES,), ("data",), (AxisType[request.param],))):
        yield mesh


def averaged_gradient(params, ids):
    return jax.lax.pmean(jax.value_and_grad(loss)(params, ids), "data")


def step_of(tx, gradient=averaged_gradient):
    def step(state, ids):
        value, grads = gradient(state[0], ids)
        updates, opt_state = tx.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), value

    return step


def mapped(function, batch=P("data"), **options):  # noqa: B008
    on_each = jax.shard_map(function, in_specs=(P(), batch), out_specs=P(), **options)
    is_explicit = lambda: jax.sharding.get_abstract_mesh().explicit_axes  # noqa: E731
    return lambda x, ids: on_each(x, jax.sharding.reshard(ids, batch) if is_explicit() else ids)


def clipped_on_each_device(params, ids):
    value, grads = jax.value_and_grad(loss)(jax.lax.pcast(params, "data", to="varying"), ids)
    grads, _ = optax.clip_by_global_norm(1.0).update(grads, ())
    return jax.lax.psum((value, jax.tree.map(lambda x: x / (1 + ids[0] % 3), grads)), "data")


LAYOUTS = {
    "the step": lambda tx: mapped(step_of(tx)),
    "the step, unchecked": lambda tx: mapped(step_of(tx), check_vma=False),
    "the gradient": lambda tx: step_of(tx, mapped(averaged_gradient)),
    "the loss": lambda tx: step_of(
        tx, jax.value_and_grad(mapped(lambda *x: jax.lax.pmean(loss(*x), "data")))
    ),
    "local clipping": lambda tx: mapped(step_of(tx, clipped_on_each_device)),
}
"""Steps that have a `shard_map` around more or less of them."""


def first_state(tx):
    return jax.device_put((PARAMS, tx.init(PARAMS)), P())


def assert_replicas_agree(tree):
    for x in jax.tree.leaves(tree):
        first, *others = (np.asarray(shard.data) for shard in x.addressable_shards)
        assert len(others) == DEVICES - 1
        for other in others:
            np.testing.assert_array_equal(first, other)


def most_exchanged(jitted, *arguments):
    """The most elements that any collective of the compiled program returns.

    Under `pmap`, the devices also gather their histories, whose size is fixed. That counts as one
    vector of it.
    """
    text = as_for_users(jitted, *arguments).as_text()
    results = re.findall(r"= (.*) (?:all-\w+|collective-permute|reduce-scatter)(?:-start)?\(", text)
    shapes = [x for result in results for x in re.findall(r"\[([\d,]*)\]", result)]
    shapes = [re.sub(rf"^\d+,(?={DEVICES * LENGTH}$)", "", x) for x in shapes]
    return max(math.prod(int(n) for n in x.split(",") if n) for x in shapes)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("mesh", "layout", "tx"),
    [
        ("Explicit", "the step", "adamw"),
        pytest.param("Auto", "the step", "adagrad", marks=slow),
        pytest.param("Auto", "the step, unchecked", "adamw", marks=slow),
        pytest.param("Auto", "the gradient", "adamw", marks=slow),
        pytest.param("Explicit", "the loss", "adagrad", marks=slow),
        pytest.param("Explicit", "local clipping", "adagrad", marks=slow),
    ],
    indirect=["mesh"],
)
def test_the_decorator_outside_a_shard_map(mesh, layout, tx):
    step, state = LAYOUTS[layout](OPTIMIZERS[tx]), first_state(OPTIMIZERS[tx])
    expected = jax.jit(scanned(step))(state, STEPS)
    for actual in in_calls(step, state, STEPS), jax.jit(strictly(scanned(step)))(state, STEPS)[0]:
        close(actual, expected[0], 1e-4)
        assert_replicas_agree(actual)
    assert most_exchanged(ja.jit(step, donate_argnums=0), state, STEPS[0]) < 100


@pytest.mark.parametrize(
    ("mesh", "check_vma", "tx"),
    [
        ("Explicit", True, "adagrad"),
        pytest.param("Auto", True, "adamw", marks=slow),
        pytest.param("Explicit", False, "adamw", marks=slow),
    ],
    indirect=["mesh"],
)
def test_sparse_inside_a_shard_map(mesh, check_vma, tx):
    run, state = scanned(step_of(OPTIMIZERS[tx])), first_state(OPTIMIZERS[tx])
    on_rows, dense = (
        jax.jit(mapped(x, P(None, "data"), check_vma=check_vma)) for x in (strictly(run), run)
    )
    actual = on_rows(state, STEPS)
    close(actual, dense(state, STEPS), 1e-4)
    assert_replicas_agree(actual)
    assert most_exchanged(on_rows, state, STEPS) < 100


@pytest.mark.thorough
@pytest.mark.parametrize("tx", [pytest.param(ADAGRAD, marks=slow), ADAMW], ids=["adagrad", "adamw"])
def test_pmap_inside_and_outside(tx):
    def pmapped(function, **options):
        return jax.pmap(function, "data", devices=jax.devices()[:DEVICES], **options)

    state = pmapped(lambda _: (PARAMS, tx.init(PARAMS)))(np.arange(DEVICES))
    step, batches = step_of(tx), STEPS.reshape(len(STEPS), DEVICES, -1)
    expected = one_by_one(pmapped(step), state, batches)
    by_device = batches.swapaxes(0, 1)
    for actual in (
        pmapped(strictly(scanned(step)))(state, by_device)[0],
        jax.jit(strictly(pmapped(scanned(step))))(state, by_device)[0],
        in_calls(pmapped(step), state, batches),
    ):
        close(actual, expected, 1e-4)
        table = np.asarray(actual[0]["table"])
        np.testing.assert_array_equal(table[1:], table[:-1])
    assert most_exchanged(ja.jit(pmapped(step), donate_argnums=0), state, batches[0]) < HEIGHT


@pytest.mark.parametrize("mesh", ["Explicit"], indirect=True)
def test_a_callback_beside_a_shard_map_runs_once_a_step(mesh):
    plain, state, losses = LAYOUTS["the gradient"](ADAGRAD), first_state(ADAGRAD), []

    def step(state, ids):
        state, value = plain(state, ids)
        jax.debug.callback(lambda x: losses.append(float(x)), value)
        return state, value

    jax.block_until_ready(in_calls(step, state, STEPS[:2]))
    jax.effects_barrier()
    np.testing.assert_allclose(losses, jax.jit(scanned(plain))(state, STEPS[:2])[1], 1e-5)


def in_a_stack(stack, ids):
    return stack.at[ids % 2, ids].get(out_sharding=P("data"))


def after_padding(table, ids):
    return jax.numpy.pad(table, ((1, 0), (0, 0))).at[ids].get(out_sharding=P("data"))


@pytest.mark.thorough
@pytest.mark.parametrize("mesh", ["Explicit"], indirect=True)
@pytest.mark.parametrize(
    ("lookup", "table"),
    [(in_a_stack, np.stack([TABLE, -TABLE])), (after_padding, TABLE)],
    ids=["stacked", "padded"],
)
def test_a_split_batch_on_explicit_axes_with_no_shard_map(mesh, lookup, table):
    step = step_of(ADAMW, jax.value_and_grad(lambda x, ids: (lookup(x, ids) ** 2).sum()))
    state = jax.device_put((table, ADAMW.init(table)), P())
    batches = [jax.device_put(x, P("data")) for x in STEPS]
    close(in_calls(step, state, batches), one_by_one(step, state, batches), 1e-4)
    assert most_exchanged(ja.jit(step, donate_argnums=0), state, batches[0]) < 100


@slow
def test_two_processes():
    sharded.in_two_processes(check_as_one_of_two_processes)


def check_as_one_of_two_processes():
    mesh, batches = jax.make_mesh((4,), ("data",)), STEPS[:, :4]

    def spread(x, spec):
        x = np.asarray(x)
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

    def train(jit, tx):
        step = jax.shard_map(step_of(tx), mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
        step = jit(step, donate_argnums=0)
        state = jax.tree.map(lambda x: spread(x, P()), (PARAMS, tx.init(PARAMS)))
        for ids in batches:
            state, _ = step(state, spread(ids, P("data")))
        return state

    for tx in ADAGRAD, ADAMW:
        actual, expected = train(partial(ja.jit, strict=True), tx), train(jax.jit, tx)
        close(jax.device_get(actual), jax.device_get(expected), 1e-4)
        own = np.stack([shard.data for shard in actual[0]["table"].addressable_shards])
        copies = multihost_utils.process_allgather(own, tiled=True)
        assert len(copies) == 4
        np.testing.assert_array_equal(copies[1:], copies[:-1])
