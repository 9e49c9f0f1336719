"""What XLA makes of the ops, and of Adagrad on rows, for an H100."""

import cases
import h100
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxapply as ja

pytestmark = h100.needs_plugin
each = pytest.mark.parametrize

NAMED = {str(case): case for case in cases.ALL}
HEIGHT, WIDTH, BATCH = 10**7, 64, 8192
BYTES_OF_ROWS = 4 * BATCH * WIDTH


def compiled_op(case, dtype="float32", **options):
    """The program of an op on a large table, with its state donated."""
    table = h100.array([HEIGHT, WIDTH], dtype)
    operands = dict.fromkeys(case.operands(), table)
    if "indices" in operands:
        operands = dict.fromkeys(operands, h100.array([BATCH, WIDTH], dtype))
        operands["indices"] = h100.array([BATCH], "int32")
    state = dict.fromkeys(case.state_names, table)
    return h100.compiled(jax.jit(case.step, donate_argnums=0), state, operands, **options)


@each("case", cases.plain(cases.DENSE) + cases.STATE[1:3], ids=str)
def test_a_dense_op_is_one_pass_in_place(case):
    program = compiled_op(case)
    assert [launch.opcode for launch in program.launches] == ["fusion"]
    assert not program.all_loops
    pointers = 8 * len(case.state_names)  # XLA lists the results of a fusion, and of the program.
    assert program.scratch <= pointers and program.new_bytes <= pointers


def test_a_turn_of_the_loop_over_repeats_takes_few_launches():
    """`test_accelerators.py` runs the loop, and counts its turns."""
    program = compiled_op(NAMED["SparseApplyAdagrad"])
    (loop,) = program.all_loops
    assert len(loop.turn.launches) <= 6
    assert not loop.turn.copies and not loop.turn.waits
    assert len(program.launches) <= 28
    assert program.scratch + program.new_bytes <= 7 * BYTES_OF_ROWS


@each("dtype", ["float32", "bfloat16"])
@each("name", ["ScatterMin", "ScatterMax"])
def test_a_scatter_of_extremes_is_one_launch(name, dtype):
    program = compiled_op(NAMED[name], dtype)
    assert len(program.launches) == 1
    assert program.scratch == program.new_bytes == 0


def test_sums_in_a_fixed_order_take_no_loop():
    program = compiled_op(NAMED["ScatterAdd"], xla_gpu_deterministic_ops=True)
    assert 1 < len(program.launches) <= 11
    assert not program.all_loops


def jit_of_sparse(step, **options):
    return jax.jit(ja.sparse(step), **options)


@each("jit", [ja.jit, jit_of_sparse], ids=["jit", "sparse"])
def test_adagrad_on_rows_takes_few_launches_and_no_loop(jit):
    tx = optax.adagrad(0.1)

    def step(state, ids):
        table, opt_state = state
        grad = jax.grad(lambda table: jnp.sin(table[ids]).sum())(table)
        updates, opt_state = tx.update(grad, opt_state)
        return optax.apply_updates(table, updates), opt_state

    table = h100.array([HEIGHT, WIDTH])
    state = table, h100.placed(jax.eval_shape(tx.init, table))
    program = h100.compiled(jit(step, donate_argnums=0), state, h100.array([BATCH], "int32"))
    assert len(program.launches) <= 14
    assert not program.all_loops and not program.waits
    assert program.scratch + program.new_bytes <= 5 * BYTES_OF_ROWS
