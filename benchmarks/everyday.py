"""Steps that are not one lookup in one table: stacks, devices, long programs and dense ones."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxapply as ja

from .problems import LAYOUTS, Problem
from .race import US, compiling, jitted, settings, values
from .rows import ADAGRAD, ADAMW, UNDECORATED

OPTIMIZERS = {"Adagrad": ADAGRAD, "AdamW": ADAMW}
ON_ROWS = partial(ja.jit, strict=True)


def _step(tx, gradient, state, batch):
    updates, opt_state = tx.update(gradient(state[0], batch), state[1], state[0])
    return optax.apply_updates(state[0], updates), opt_state


def _contender(step, tx, shape, batches, place=lambda tree: tree, **options):
    table = jnp.asarray(values(shape))
    state = place((table, jax.jit(tx.init)(table)))
    return jitted(step, state, batches=[(x,) for x in batches], **options)


def _random_ids(height, *shape):
    """So many batches that their rows have left the cache when the first comes round again."""
    return np.random.default_rng(0).integers(height, size=(32, *shape), dtype=np.int32)


def _hash_grid(tx):
    """Each of 1,024 points mixes the 8 corners of its cell at each of 16 levels."""
    levels, rows, points = 16, settings.size(2**19), settings.size(1024)
    batches, weights = _random_ids(rows, levels, points, 8), values((levels, points, 8, 1))

    def contender(shape, look_up, **options):
        def loss(grid, ids):
            return jnp.square((look_up(grid, ids) * weights).sum(2) - 1).sum()

        return _contender(partial(_step, tx, jax.grad(loss)), tx, shape, batches, **options)

    def stacked(grid, ids):
        return jax.vmap(lambda table, own: table[own])(grid, ids)

    def flat(grid, ids):
        return grid[ids + rows * np.arange(levels)[:, None, None]]

    return {
        US: contender((levels, rows, 2), stacked, jit=ON_ROWS),
        "stored flat": contender((levels * rows, 2), flat, jit=ON_ROWS),
        UNDECORATED: contender((levels, rows, 2), stacked),
    }


def _data_parallel(tx):
    problem = Problem(*LAYOUTS["embedding"])
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    whole, split = PartitionSpec(), PartitionSpec("data")

    def gradient(table, ids):
        own = jax.lax.pcast(table, "data", to="varying")
        grads = jax.grad(lambda table: jnp.square(table[ids] - 1).sum())(own)
        return jax.lax.pmean(grads, "data")

    step = partial(_step, tx, gradient)
    step = jax.shard_map(step, mesh=mesh, in_specs=(whole, split), out_specs=whole)
    batches = jax.device_put(problem.batches, NamedSharding(mesh, split))
    place = partial(jax.device_put, device=NamedSharding(mesh, whole))
    contender = partial(_contender, step, tx, problem.shapes[0], batches, place)
    return {US: contender(jit=ON_ROWS), UNDECORATED: contender()}


def everyday():
    """A stacked hash grid, and a table on each device, under `ja.jit`"""
    for name, tx in OPTIMIZERS.items():
        yield f"{name}, a hash grid of 16 x 2¹⁹ x 2", partial(_hash_grid, tx)
    yield "AdamW, the embedding, by `pmean` over all devices", partial(_data_parallel, ADAMW)


def _squares(table, ids):
    return jnp.square(table[ids] - 1).sum()


def _many_lookups(tx, state, batches):
    return _step(tx, jax.grad(lambda x, _: sum(_squares(x, ids) for ids in batches)), state, None)


def _many_steps(tx, state, batches):
    for ids in batches:
        state = _step(tx, jax.grad(_squares), state, ids)
    return state


def growth():
    """AdamW with ten times as many parts, under `ja.jit`. A speed of 0.1 is in proportion"""

    def build(program, few, measures_compiling):
        shape = settings.size(10**6), 16

        def contender(count):
            step, batches = (
                partial(program, ADAMW),
                _random_ids(shape[0], count, settings.size(256)),
            )
            if not measures_compiling:
                return _contender(step, ADAMW, shape, batches, jit=ON_ROWS, agrees=False)
            table = jax.ShapeDtypeStruct(shape, jnp.float32)
            state = table, jax.eval_shape(ADAMW.init, table)
            return compiling(step, state, batches[0], jit=ON_ROWS)

        return {US: contender(10 * few), "the short program": contender(few)}

    yield "100 lookups against 10, running", partial(build, _many_lookups, 10, False)
    yield "30 unrolled steps against 3, compiling", partial(build, _many_steps, 3, True)


def by_nature():
    """AdamW steps that need the whole of a 10⁵ x 64 table, under `ja.jit`"""

    def softmax(table, ids):
        scores = table[ids] @ table.T
        return optax.softmax_cross_entropy_with_integer_labels(scores, ids[::-1]).mean()

    def penalty(table, ids):
        return _squares(table, ids) + 1e-4 * jnp.abs(table).sum()

    def constrained(state, ids):
        table, opt_state = _step(ADAMW, jax.grad(_squares), state, ids)
        return table / jnp.linalg.norm(table, axis=1, keepdims=True), opt_state

    def build(step):
        shape = settings.size(10**5), 64
        contender = partial(_contender, step, ADAMW, shape, _random_ids(shape[0], 64))
        return {US: contender(jit=ja.jit), UNDECORATED: contender()}

    yield "a full softmax", partial(build, partial(_step, ADAMW, jax.grad(softmax)))
    yield "an L1 penalty", partial(build, partial(_step, ADAMW, jax.grad(penalty)))
    yield "rows of length 1", partial(build, constrained)
