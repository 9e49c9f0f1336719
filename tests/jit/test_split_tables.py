"""`ja.jit` on tables that are split over devices, in one process and in two.

What a step and a read send between devices is checked in `sparse/test_devices.py`.
"""

import re
import warnings
from contextlib import contextmanager, nullcontext
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sharded
from behind import ADAMW, on_rows, passes, train
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from steps import BATCHES, HEIGHT, TABLE, close, stepper

import jaxapply as ja

each, slow = pytest.mark.parametrize, pytest.mark.slow
IDS = BATCHES[:12, :4]
SPECS = {"rows": P(("x", "y")), "columns": P(None, ("x", "y")), "grid": P("x", "y"), "whole": P()}
QUICK = {("Explicit", "rows", False), ("Auto", "columns", False)}
every_layout = each(
    "kind, split, is_ambient",
    [
        pytest.param(kind, split, x, marks=[slow] * ((kind, split, x) not in QUICK))
        for kind in ("Explicit", "Auto")
        for split in SPECS
        for x in (False, True)
    ],
)


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("x", "y"), (AxisType[kind],) * 2, devices=jax.devices()[:4])


def rows_of(table, ids):
    mesh = jax.typeof(table).sharding.mesh
    return table.at[ids].get(out_sharding=NamedSharding(mesh, P()) if mesh.explicit_axes else None)


def loss(table, ids):
    return jnp.sin(rows_of(table, ids)).sum()


STEP = stepper(ADAMW, loss)


def first_state(tx=ADAMW):
    return jax.device_get((TABLE, tx.init(TABLE)))


@cache
def dense(steps, tx=ADAMW):
    """The state after so many steps on one device."""
    return jax.device_get(train(jax.jit(stepper(tx, loss)), first_state(tx), IDS[:steps]))


def shardings_for(mesh, split, slots_split=None, tx=ADAMW):
    def sharding(x, split):
        return NamedSharding(mesh, P(*SPECS[split][: x.ndim]))

    table, opt_state = first_state(tx)
    slots = jax.tree.map(lambda x: sharding(x, slots_split or split), opt_state)
    return sharding(table, split), slots


def placed(shardings, tx=ADAMW):
    def place(x, sharding):
        return jax.make_array_from_callback(x.shape, sharding, lambda index: np.array(x[index]))

    return jax.tree.map(place, first_state(tx), shardings)


def assert_placed(state, shardings):
    for x, sharding in zip(*map(jax.tree.leaves, (state, shardings)), strict=True):
        assert x.sharding.is_equivalent_to(sharding, x.ndim), (x.sharding, sharding)


def assert_own_shards(state, expected):
    for x, whole in zip(*map(jax.tree.leaves, (state, expected)), strict=True):
        for shard in x.addressable_shards:
            close(np.asarray(shard.data), whole[shard.index], 1e-4)


@contextmanager
def compilations():
    """Yields a list that gets the name of each program that the block compiles."""
    compiled = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def later_compilations(step, state):
    """The programs that a step compiles in its second and third calls, and in two after a read."""
    state = train(step, state, IDS[:1])
    with compilations() as before:
        state = train(step, state, IDS[1:3])
    np.array(state[0].addressable_shards[0].data)
    with compilations() as after:
        state = train(step, state, IDS[3:5])
    return before, after


def assert_holds_no_whole_table(program):
    assert not re.search(rf"\[{HEIGHT},4\]", program.compile().as_text().partition("\n")[2])


@pytest.mark.thorough
@every_layout
def test_steps_lookups_and_reads(kind, split, is_ambient):
    mesh = make_mesh(kind)
    step, look_up, shardings = on_rows(STEP), on_rows(rows_of, ()), shardings_for(mesh, split)
    expected = dense(6), dense(12)
    with jax.set_mesh(mesh) if is_ambient else nullcontext():
        assert later_compilations(step, placed(shardings)) == ([], [])
        with passes(0):
            state = train(step, placed(shardings), IDS[:6])
            assert_placed(state, shardings)
            close(look_up(state[0], IDS[1]), expected[0][0][IDS[1]], 1e-4)
            if split != "whole":
                assert_holds_no_whole_table(step.lower(state, IDS[0]))
                assert_holds_no_whole_table(look_up.lower(state[0], IDS[0]))
        with passes(1):
            assert_placed(jax.tree.map(jnp.asarray, state), shardings)
            assert_own_shards(state, expected[0])
        with passes(0):
            state = train(step, state, IDS[6:])
    assert_own_shards(state, expected[1])


@pytest.mark.thorough
@every_layout
def test_lower_takes_structs_with_shardings(kind, split, is_ambient):
    def struct(x):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)

    state = placed(shardings_for(mesh := make_mesh(kind), split))
    with jax.set_mesh(mesh) if is_ambient else nullcontext():
        abstract, real = (
            on_rows(STEP).lower(x, IDS[0]).as_text() for x in (jax.tree.map(struct, state), state)
        )
    assert abstract == real
    assert "mhlo.num_partitions = 4" in abstract


@pytest.mark.thorough
@each("kind", ["Auto", pytest.param("Explicit", marks=slow)])
@each("start", ["on the host", pytest.param("placed", marks=slow)])
@each("split", ["rows", pytest.param("columns", marks=slow)])
def test_in_and_out_shardings(split, start, kind):
    def begin():
        return placed(shardings) if start == "placed" else first_state()

    shardings = shardings_for(make_mesh(kind), split)
    options = dict.fromkeys(["in_shardings", "out_shardings"], (shardings, None))
    step, peer = on_rows(STEP, **options), jax.jit(STEP, donate_argnums=0, **options)
    ours, theirs = (later_compilations(x, begin()) for x in (step, peer))
    assert [x.count("jit(step)") for x in ours] == [len(x) for x in theirs]
    with passes(0):
        state = train(step, begin(), IDS)
        assert_holds_no_whole_table(step.lower(state, IDS[0]))
    assert_placed(jax.tree.map(jnp.asarray, state), shardings)
    assert_own_shards(state, dense(12))


@slow
@each("kind", ["Auto", "Explicit"])
@each("split, slots_split", [("whole", "rows"), ("grid", "whole")])
def test_slots_that_are_split_otherwise_than_their_table(split, slots_split, kind):
    with passes(0):
        state, shardings = train_with_slots_apart(make_mesh(kind), split, slots_split)
    assert_placed(jax.tree.map(jnp.asarray, state), shardings)
    assert_own_shards(state, dense(12))


def test_a_stack_that_is_split_by_its_inner_rows_stays_split():
    def step(stack, ids):
        return stack - jax.grad(lambda x: jnp.sin(x[jnp.arange(3), ids]).sum())(stack)

    sharding = NamedSharding(make_mesh("Auto"), P(None, ("x", "y")))
    stack, ids = np.stack([TABLE] * 3), np.int32([1, 2, HEIGHT - 1])
    with pytest.warns(UserWarning, match="`stack` steps densely"):
        new = ja.jit(step, donate_argnums=0)(jax.device_put(stack, sharding), ids)
    assert new.sharding.is_equivalent_to(sharding, 3)
    close(new, jax.jit(step)(stack, ids))


def train_with_slots_apart(mesh, split, slots_split):
    shardings = shardings_for(mesh, split, slots_split)
    step = ja.jit(STEP, donate_argnums=0, out_shardings=(shardings, None))
    return train(step, placed(shardings), IDS), shardings


@slow
@each("split", ["rows", "columns"])
def test_a_slot_with_one_number_for_each_row(split):
    tx = ja.with_weight_decay(ja.rowwise_adagrad(0.1), 0.1)
    shardings = shardings_for(make_mesh("Explicit"), split, tx=tx)
    with passes(0):
        state = train(on_rows(stepper(tx, loss)), placed(shardings, tx), IDS)
    assert_placed(jax.tree.map(jnp.asarray, state), shardings)
    assert_own_shards(state, dense(12, tx))


@slow
@each("kind", ["Auto", "Explicit"])
def test_two_processes(kind, tmp_path):
    sharded.in_two_processes(check_as_one_of_two_processes, kind, tmp_path)


def check_as_one_of_two_processes(kind, directory):
    mesh = make_mesh(kind)
    with warnings.catch_warnings(action="error"):
        for split in SPECS:
            check_reads_by_one_process_and_by_both(mesh, split)
        check_slots_apart(mesh)
        check_random_rounding(mesh)
    check_orbax(mesh, directory)


def check_reads_by_one_process_and_by_both(mesh, split):
    shardings, step = shardings_for(mesh, split), on_rows(STEP)
    assert later_compilations(step, placed(shardings)) == ([], [])
    with passes(0):
        state = train(step, placed(shardings), IDS[:3])
    for reader, steps in enumerate([3, 6]):
        if jax.process_index() == reader:
            assert_own_shards(state, dense(steps))
        with passes(0):
            rows = on_rows(rows_of, ())(state[0], IDS[1])
            assert_own_shards(rows, dense(steps)[0][IDS[1]])
            state = train(step, state, IDS[steps : steps + 3])
    everywhere = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))
    close(jax.device_get(everywhere(state)), dense(9), 1e-4)
    state = train(step, state, IDS[9:])
    assert_placed(jax.tree.map(jnp.asarray, state), shardings)
    assert_own_shards(state, dense(12))


def check_orbax(mesh, directory):
    import orbax.checkpoint as ocp

    shardings, step = shardings_for(mesh, "rows"), on_rows(STEP)
    state = train(step, placed(shardings), IDS[:6])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{directory}/run", state)
        state = train(step, state, IDS[6:])
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(f"{directory}/run", placed(shardings))
    assert_own_shards(restored, dense(6))
    assert_own_shards([state, train(step, restored, IDS[6:])], [dense(12)] * 2)


def check_random_rounding(mesh):
    """A process that settles its own rows rounds each as it would be rounded on one device."""
    tx = optax.chain(optax.add_decayed_weights(1e-3), optax.sgd(1.0))

    def step(table, ids):
        grads, key = jax.grad(loss)(table, ids), jax.random.key(ids.sum())
        return ja.apply_gradients(tx, grads, tx.init(table), table, rounding_key=key)[0], None

    ones = np.ones(TABLE.shape, jnp.bfloat16)
    split = jax.make_array_from_callback(
        ones.shape, NamedSharding(mesh, SPECS["rows"]), lambda index: ones[index].copy()
    )
    actual, expected = (train(on_rows(step), x, IDS[:3]) for x in (split, jnp.array(ones)))
    assert 0.1 < np.mean(np.asarray(expected) == 1) < 0.9
    assert_own_shards(actual, np.asarray(expected))


def check_slots_apart(mesh):
    """A process lacks the slots of some of its rows, so each step must settle them all."""
    with pytest.warns(UserWarning, match="brought up to date after nearly every step") as caught:
        state, shardings = train_with_slots_apart(mesh, "whole", "rows")
    assert len(caught) == 1
    if jax.process_index() == 1:
        assert_own_shards(state, dense(12))
    assert_placed(state, shardings)
