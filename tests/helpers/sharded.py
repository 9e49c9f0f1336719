"""A run with the table and the batch split over every device. As a script, one process of two."""

import inspect
import re
import runpy
import socket
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxapply as ja

HEIGHT = 2**14
RANDOM = np.random.RandomState(0)
PARAMS = {"table": np.float32(RANDOM.normal(size=(HEIGHT, 3))), "dense": np.ones(3, np.float32)}
BATCHES = np.int32(RANDOM.zipf(1.3, (3, 16, 2)) * 977 % (HEIGHT + 1) - 1)
TX = optax.chain(optax.clip_by_global_norm(5.0), ja.scale_by_add_sign(), ja.ftrl(0.1, l1=0.01))


def split(mesh, tree):
    """Everything with more than a few rows is split by rows."""

    def place(x):
        sharding = NamedSharding(mesh, P("rows") if x.ndim and len(x) > 3 else P())
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    return jax.tree.map(place, tree)


def loss(params, ids):
    sharding = jax.typeof(ids).sharding
    explicit = {"out_sharding": sharding} if sharding.mesh.explicit_axes else {}
    return jnp.sin(params["table"].at[ids].get(**explicit) @ params["dense"]).sum()


def by_hand(state, ids):
    params, opt_state = state
    rows = ja.select_rows(params, {"table": ids})
    grads = jax.grad(loss)(rows.params, rows.ids["table"])
    return ja.update_rows(TX, grads, opt_state, params, rows)


def step(tx, state, ids):
    return ja.apply_gradients(tx, jax.grad(loss)(state[0], ids), state[1], state[0])


def steps(tx, state, ids):
    batches = jnp.stack([ids, ids // 2, ids // 3])
    return jax.lax.scan(lambda *x: (step(tx, *x), None), state, batches)[0]


def check(mesh, function, state, batches, decorator=lambda x: x):
    """`function(state, batch)` gives one device's result, keeps shardings and moves no table."""
    plain, jitted = jax.jit(function), jax.jit(decorator(function))
    expected, actual = state, split(mesh, state)
    shardings = [x.sharding for x in jax.tree.leaves(actual)]
    for batch in batches:
        expected, batch = plain(expected, batch), split(mesh, batch)
        with jax.set_mesh(mesh):
            compiled = jitted.lower(actual, batch).compile()
            actual = jitted(actual, batch)
    assert re.search(rf"\[{HEIGHT // mesh.size}[],]", compiled.as_text())
    assert not re.search(rf"\[{HEIGHT}[],]", compiled.as_text().partition("\n")[2])
    for new, old, sharding in zip(
        *map(jax.tree.leaves, (actual, expected)), shardings, strict=True
    ):
        assert new.sharding.is_equivalent_to(sharding, new.ndim)
        for shard in new.addressable_shards:
            np.testing.assert_allclose(shard.data, np.asarray(old)[shard.index], 1e-5, 1e-6)


def check_rows(mesh):
    check(mesh, by_hand, (PARAMS, TX.init(PARAMS)), BATCHES)


def check_sparse(mesh):
    for form, tx in (step, ja.lazy(TX)), (steps, optax.adamw(0.01, eps=1e-3)):
        check(mesh, partial(form, tx), (PARAMS, tx.init(PARAMS)), BATCHES, ja.sparse(strict=True))


def make_mesh(kind):
    return jax.make_mesh((4,), ("rows",), (AxisType[kind],), devices=jax.devices()[:4])


def check_both_kinds_of_axes():
    for kind in "Auto", "Explicit":
        check_rows(make_mesh(kind))
        check_sparse(make_mesh(kind))


def in_two_processes(check, *arguments):
    """Calls a module's function with these strings in two processes that share four devices."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    call = inspect.getfile(check), check.__name__, *arguments
    commands = [[sys.executable, __file__, address, number, *call] for number in "01"]
    processes = [subprocess.Popen(x, stdout=subprocess.PIPE, text=True) for x in commands]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert all("checked on 4 devices in 2 processes" in output for output in outputs)


if __name__ == "__main__":
    address, process, module, name, *arguments = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, int(process), **options)
    runpy.run_path(module)[name](*arguments)
    print(f"checked on {jax.device_count()} devices in {jax.process_count()} processes")
