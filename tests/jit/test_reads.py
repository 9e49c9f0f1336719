"""Every way to read an array that is behind gives the values of the dense run."""

import copy
import gc
import io
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.flax
from behind import ADAMW, ROW_STEP, both_runs, fresh, on_rows, passes, table_of, train
from steps import BATCHES, HEIGHT, IDS, TABLE, close, loss, stepper

import jaxapply as ja
from jaxapply._jit import backlog

each = pytest.mark.parametrize


def through_a_file(write, read):
    file = io.BytesIO()
    write(file)
    file.seek(0)
    return read(file)


def within(context, read):
    with context:
        return read()


def one_device():
    return jax.make_mesh((1,), ("x",), devices=jax.devices()[-1:])


READS = {
    "jit": lambda x: jax.jit(jnp.sin)(x),
    "jit that closes over it": lambda x: jax.jit(lambda ids: x[ids])(IDS),
    "jit that donates it": lambda x: jax.jit(jnp.sin, donate_argnums=0)(x),
    "compiled": lambda x: jax.jit(jnp.sin).lower(x).compile()(x),
    "ja.jit": lambda x: ja.jit(lambda x: x.sum(0))(x),
    "ja.jit that closes over it": lambda x: ja.jit(lambda ids: x[ids])(IDS),
    "ja.jit that returns it": lambda x: ja.jit(lambda x: x)(x),
    "ja.jit under grad": lambda x: jax.grad(ja.jit(lambda x: jnp.sin(x).sum()))(x),
    "sparse": lambda x: ja.sparse(lambda x: x[BATCHES[3]])(x),
    "function": lambda x: ja.function(jnp.sin)(x),
    "Ref": lambda x: ja.Ref(x).numpy(),
    "an op": lambda x: ja.scatter_add(x, [0], jnp.ones((1, 4))),
    "grad": lambda x: jax.grad(lambda x: jnp.sin(x).sum())(x),
    "jvp": lambda x: jax.jvp(jnp.sin, [x], [x]),
    "vmap": lambda x: jax.vmap(jnp.linalg.norm)(x),
    "vmap with a named axis that closes over it": lambda x: jax.vmap(lambda i: x[i], axis_name="i")(
        IDS
    ),
    "shard_map that closes over it": lambda x: within(
        jax.set_mesh(jax.make_mesh((1,), ("x",))),
        jax.jit(jax.shard_map(lambda: x[IDS], in_specs=(), out_specs=jax.P())),
    ),
    "scan over it": lambda x: jax.lax.scan(lambda c, x: (c, x.sum()), 0, x)[1],
    "loop that carries it": lambda x: jax.lax.fori_loop(0, 1, lambda _, x: x, x),
    "cond": lambda x: jax.lax.cond(True, jnp.sin, jnp.cos, x),
    "lax": lambda x: jax.lax.mul(x, x),
    "operators": lambda x: (2 * x - x / 3, -x, x**2, abs(x), np.ones(HEIGHT, "f4") @ x),
    "index": lambda x: (x[BATCHES[3]], x.at[0].set(0), x.T, next(iter(x))),
    "methods": lambda x: (x.mean(0), x.astype("float32"), x.copy(), np.float32(x.tolist())),
    "asarray": lambda x: (jnp.asarray(x), jnp.array(x), jnp.stack([x, x])),
    "numpy": lambda x: (np.array(x), np.sin(x), np.linalg.norm(x, axis=1)),
    "np.save": lambda x: through_a_file(lambda file: np.save(file, x), np.load),
    "device_get": jax.device_get,
    "device_put": lambda x: (jax.device_put(x), jax.device_put(x, jax.devices()[-1])),
    "shards": lambda x: x.addressable_shards[0].data,
    "new_ref": lambda x: jax.new_ref(x)[...],
    "copies": lambda x: (copy.copy(x), copy.deepcopy(x)),
    "dlpack": jnp.from_dlpack,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "flax": lambda x: flax.serialization.from_bytes(TABLE, flax.serialization.to_bytes(x)),
    "equinox": lambda x: through_a_file(
        lambda file: eqx.tree_serialise_leaves(file, x),
        lambda file: eqx.tree_deserialise_leaves(file, jnp.array(TABLE)),
    ),
    "safetensors": lambda x: safetensors.flax.load(safetensors.flax.save({"x": x})),
    "without jit": lambda x: within(jax.disable_jit(), lambda: np.array(x)),
    "with NaNs debugged": lambda x: within(jax.debug_nans(), lambda: np.array(x)),
    "in double precision": lambda x: within(jax.enable_x64(), lambda: np.array(x)),
    "on another mesh": lambda x: within(jax.set_mesh(one_device()), lambda: np.array(x)),
}


@each("name", READS)
def test_a_read_is_up_to_date_and_takes_one_pass(name):
    with passes(0):
        behind, dense = both_runs()
    assert isinstance(table_of(behind), jax.Array)
    assert jax.tree.structure(behind) == jax.tree.structure(dense)
    with passes(1):
        close(READS[name](table_of(behind)), READS[name](table_of(dense)), 1e-4)
        close(behind[1], dense[1], 1e-4)


def test_the_rows_were_far_behind():
    behind, dense = both_runs()
    assert np.abs(table_of(behind).stored() - table_of(dense)).max() > 0.1


def test_it_prints_as_a_plain_array():
    table = table_of(train(ROW_STEP))
    with passes(1):
        assert (repr(table), f"{table}") == (repr(table.copy()), f"{table.copy()}")


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python classes cannot be buffers")
def test_memoryview():
    behind, dense = both_runs()
    close(np.asarray(memoryview(table_of(behind))), table_of(dense), 1e-4)


def test_numpy_passes_on_the_error_of_a_strict_step():
    step, state = on_rows(stepper(ADAMW)), fresh()
    with pytest.raises(ValueError, match="brought up to date after nearly every step"):
        for ids in BATCHES:
            state, _ = step(state, ids)
            np.array(table_of(state))


def test_questions_about_an_array_make_no_pass():
    def describe(x):
        sizes = x.shape, x.dtype, x.ndim, x.size, x.nbytes, len(x), np.shape(x), jnp.result_type(x)
        places = x.sharding, x.device, x.devices(), x.committed, x.is_fully_addressable, x.format
        types = jax.typeof(x), jax.eval_shape(jnp.sin, x), hasattr(x, "get_metadata")
        return sizes, places, types, x.is_deleted(), jax.block_until_ready(x).is_ready()

    behind, dense = both_runs()
    with passes(0):
        assert describe(table_of(behind)) == describe(table_of(dense))
        train(ROW_STEP, jax.tree.map(lambda x: x, jax.block_until_ready(behind)))


@each("is_async", [False, True])
def test_orbax_saves_the_dense_run_while_training_goes_on(tmp_path, is_async):
    behind, dense = both_runs()
    kind = ocp.AsyncCheckpointer if is_async else ocp.Checkpointer
    with kind(ocp.StandardCheckpointHandler()) as checkpointer:
        checkpointer.save(tmp_path / "run", behind)
        train(ROW_STEP, behind)
    with ocp.StandardCheckpointer() as checkpointer:
        close(checkpointer.restore(tmp_path / "run", fresh()), dense, 1e-4)


@pytest.mark.slow
def test_a_pickle_loads_without_jaxapply():
    behind, dense = both_runs()
    program = (
        "import pickle, sys; state = pickle.load(sys.stdin.buffer); "
        "assert 'jaxapply' not in sys.modules; print(abs(state[0]['table']).sum())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(behind))
    np.testing.assert_allclose(float(printed), abs(table_of(dense)).sum(), 1e-5)


def test_a_read_writes_in_place_and_lets_go_of_the_slots():
    state = train(ROW_STEP)
    table, slot = table_of(state), state[1][0].mu["table"]
    address = table.stored().unsafe_buffer_pointer()
    assert table.unsafe_buffer_pointer() == address
    alive = weakref.ref(slot.stored())
    gc.disable()
    try:
        del state, slot
        assert alive() is None
    finally:
        gc.enable()


def test_a_donated_array_is_deleted_as_under_jax_jit():
    old = train(ROW_STEP)
    ROW_STEP(old, IDS)
    assert table_of(old).is_deleted()
    with pytest.raises(RuntimeError, match=r"Array has been deleted with shape=float32\[8192,4\]"):
        np.array(table_of(old))
    for use in jnp.sin, jax.block_until_ready, lambda _: ROW_STEP(old, IDS):
        with pytest.raises((RuntimeError, ValueError), match="deleted"):
            use(table_of(old))


def test_deleting_a_slot_leaves_the_table_right():
    behind, dense = both_runs()
    behind[1][0].mu["table"].delete()
    close(table_of(behind), table_of(dense), 1e-4)


def test_an_evaluation_that_looks_rows_up_makes_no_pass():
    def by_loop(params, batches):
        return jax.lax.map(lambda ids: loss(params, ids), batches)

    def normalised(state, ids):
        table = table_of(state)
        return (table / jnp.linalg.norm(table, axis=1, keepdims=True))[ids], state

    behind, dense = both_runs()
    with passes(0):
        close(ja.jit(loss)(behind[0], BATCHES[2]), loss(dense[0], BATCHES[2]), 1e-4)
        close(ja.jit(by_loop)(behind[0], BATCHES), by_loop(dense[0], BATCHES), 1e-4)
        rows, behind = on_rows(normalised)(behind, BATCHES[2])
        close(rows, normalised(dense, BATCHES[2])[0], 1e-4)
        slot = ja.jit(lambda state, ids: state[1][0].mu["table"][ids])(behind, BATCHES[2])
        close(slot, dense[1][0].mu["table"][BATCHES[2]], 1e-4)
        train(ROW_STEP, behind)


def test_a_copy_from_ja_jit_outlives_the_donation_of_its_original():
    behind, dense = both_runs()
    best = ja.jit(lambda state: state)(behind)
    train(ROW_STEP, behind)
    close(best, dense, 1e-4)


def test_two_threads_may_read_at_once():
    for _ in range(5):
        behind, dense = both_runs()
        leaves, together = jax.tree.leaves(behind), threading.Barrier(2)

        def read(order, leaves=leaves, together=together):
            together.wait()
            return [np.array(x) for x in leaves[::order]][::order]

        with passes(1), ThreadPoolExecutor(2) as pool:
            for values in pool.map(read, [1, -1]):
                close(values, jax.tree.leaves(dense), 1e-4)


@pytest.mark.filterwarnings("ignore:jit. each call copies", "ignore:jit.*nearly every step")
def test_a_thread_may_read_a_state_that_a_step_is_given():
    step, expected = ja.jit(stepper(ADAMW)), jax.jit(stepper(ADAMW))(both_runs()[1], IDS)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(10):
            behind = train(step)
            read = pool.submit(np.array, table_of(behind))
            close(step(behind, IDS), expected, 1e-4)
            close(read.result(), table_of(behind))


@each("reads_again", [False, True], ids=["Ctrl-C", "a handler that reads"])
def test_a_signal_just_after_the_pass_loses_nothing(monkeypatch, reads_again):
    """It arrives when JAX has deleted the old arrays and has not yet returned the new ones."""
    behind, dense = both_runs()
    in_place, seen = backlog._in_place, []

    def interrupted(*key):
        def settle(*operands):
            results = in_place(*key)(*operands)
            signal.raise_signal(signal.SIGINT)
            return results

        return settle

    def handler(*_):
        if reads_again:
            seen.append(np.array(table_of(behind)))
        raise KeyboardInterrupt

    monkeypatch.setattr(backlog, "_in_place", interrupted)
    before = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            np.array(table_of(behind))
    finally:
        signal.signal(signal.SIGINT, before)
    close((behind, seen), (dense, [table_of(dense)] * reads_again), 1e-4)
