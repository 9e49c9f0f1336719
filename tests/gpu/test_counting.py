"""The counts that the other tests here rely on, for programs whose counts are known by pencil."""

import h100
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

pytestmark = h100.needs_plugin


def test_loops_and_conditionals():
    def program(x, n):
        x = jax.lax.fori_loop(0, 7, lambda _, x: jnp.sin(x), x)
        return jax.lax.cond(
            n > 3, lambda: jax.lax.fori_loop(0, n, lambda _, x: jnp.cos(x), x), lambda: -x
        )

    program = h100.compiled(jax.jit(program), h100.array([4096]), h100.array([], "int32"))
    assert [loop.length for loop in program.all_loops] == [7, None]
    assert program.waits == 2
    # A turn steps `x` and the counter, and tests the counter if the length is unknown.
    assert [len(loop.turn.launches) for loop in program.all_loops] == [2, 3]


def test_a_write_copies_an_array_that_is_not_donated():
    def write(x, ids):
        return x.at[ids].add(1, wrap_negative_indices=False)

    arguments = h100.array([1000, 8], "bfloat16"), h100.array([4], "int32")
    program = h100.compiled(jax.jit(write), *arguments)
    assert [copy.bytes for copy in program.copies] == [program.new_bytes] == [16_000]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_bytes_of_collectives(kind):
    mesh = h100.mesh(kind)
    whole = NamedSharding(mesh, P())
    x = h100.array([64, 100], sharding=NamedSharding(mesh, P("x")))
    y = h100.array([80], "int32", NamedSharding(mesh, P("x")))
    program = h100.compiled(jax.jit(lambda x, y: (x.sum(0), y), out_shardings=whole), x, y)
    assert program.collective_bytes == 4 * 100 + 4 * 80
