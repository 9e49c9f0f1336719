"""What XLA makes of whole steps under `ja.jit` for an H100."""

import h100
import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxapply as ja
from jaxapply._jit.backlog import _in_place
from jaxapply._sparse.ledger.entries import new_ledger
from jaxapply._sparse.profit import rounds_of_a_sweep

pytestmark = h100.needs_plugin
each = pytest.mark.parametrize

HEIGHT, WIDTH, BATCH = 10**7, 64, 8192
BYTES_OF_THE_TABLE = 4 * HEIGHT * WIDTH
ADAGRAD, ADAMW = optax.adagrad(0.1), optax.adamw(0.1)


def stepper(tx, **lookup):
    def loss(tables, all_ids, targets):
        pairs = zip(tables, all_ids, strict=True)
        return jnp.sin(sum(table.at[ids].get(**lookup) for table, ids in pairs) - targets).sum()

    def step(state, batch):
        tables, opt_state = state
        updates, opt_state = tx.update(jax.grad(loss)(tables, *batch), opt_state, tables)
        return optax.apply_updates(tables, updates), opt_state

    return step


def arguments(tx, shapes, batch):
    tables = [h100.array(shape) for shape in shapes]
    state = tables, h100.placed(jax.eval_shape(tx.init, tables))
    return state, ([h100.array([batch], "int32")] * len(shapes), h100.array([batch, shapes[0][1]]))


def compiled_step(tx, shapes, batch, jit=ja.jit):
    return h100.compiled(jit(stepper(tx), donate_argnums=0), *arguments(tx, shapes, batch))


def launches_without_a_sweep(program):
    """The sweep's loop then has no turn, and launches only its test."""
    return len(program.own_launches) + len(program.loops)


def test_adamw_takes_few_launches_and_one_wait():
    program = compiled_step(ADAMW, [(HEIGHT, WIDTH)], BATCH)
    assert launches_without_a_sweep(program) <= 30
    assert program.waits == len(program.all_loops) == 1
    assert program.scratch + program.new_bytes <= BYTES_OF_THE_TABLE / 10
    assert_has_64_rounds(program.all_loops[0])


def assert_has_64_rounds(sweep):
    """A turn makes a block of a 64th of the rows, and the loop takes only as many as it needs."""
    assert any(f"f32[{HEIGHT // 64}," in launch.type for launch in sweep.turn.launches)
    assert rounds_of_a_sweep(HEIGHT, "gpu") == 64


def test_adamw_for_26_tables_takes_one_sort_and_one_wait():
    program = compiled_step(ADAMW, [(10**6 + 1000 * (k % 2), WIDTH) for k in range(26)], 4096)
    assert launches_without_a_sweep(program) <= 350
    assert program.waits == len(program.all_loops) == 1
    assert program.text.count(" sort(") == 1
    assert program.scratch + program.new_bytes <= 26 * 4 * 10**6 * WIDTH / 10


def test_a_read_sweeps_in_place():
    step = ja.jit(stepper(ADAMW), donate_argnums=0)
    trace, arrays = step.traced(arguments(ADAMW, [(HEIGHT, WIDTH)], BATCH), {})
    (group,) = trace._programs_for(arrays).plain.interpretation.groups
    table, stamps = h100.array([HEIGHT, WIDTH]), h100.array([HEIGHT], "int32")
    history = h100.placed(jax.eval_shape(lambda x: new_ledger(group.basis, [x]), table).history)
    settle = _in_place(group.basis, "gpu", (table.sharding,) * 4)
    program = h100.compiled(settle, [table, table, table, stamps], history, None)
    assert program.scratch + program.new_bytes <= BYTES_OF_THE_TABLE / 10
    assert_has_64_rounds(*program.all_loops)


@each("tx", [ADAGRAD, ADAMW], ids=["Adagrad", "AdamW"])
def test_small_tables_step_densely_and_give_no_warning(tx):
    ours, dense = (compiled_step(tx, [(50_000, 16)] * 26, 4096, x) for x in (ja.jit, jax.jit))
    assert len(ours.launches) <= 1.5 * len(dense.launches) and not ours.waits


@each("tx", [ADAGRAD, ADAMW], ids=["Adagrad", "AdamW"])
def test_rows_on_automatic_axes_send_no_more_than_on_explicit_ones(tx):
    def traffic(kind):
        mesh = h100.mesh(kind)
        by_rows, whole = NamedSharding(mesh, P("x")), NamedSharding(mesh, P())
        state, batch = jax.tree.map(
            lambda x: h100.array(x.shape, x.dtype, by_rows if x.shape else whole),
            arguments(tx, [(HEIGHT, WIDTH)], BATCH),
        )
        step = stepper(tx, out_sharding=by_rows if kind == "Explicit" else None)
        program = h100.compiled(ja.jit(step, donate_argnums=0, strict=True), state, batch)
        assert program.scratch + program.new_bytes <= BYTES_OF_THE_TABLE / 8 / 10
        return program.collective_bytes

    assert 0 < traffic("Auto") <= traffic("Explicit") <= 2.1 * 4 * BATCH * WIDTH
