"""Ordinary models whose tables are stacked, joined, partly frozen or differentiated by example.

Each is a function from a number of rows and an optimizer to the shapes of its parameters and a
step. So the same model can be trained with small tables, and compiled with very large ones.
"""

import itertools

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax

LEVELS, WIDTH = 3, 4
MODELS = {}


def score(rows):
    return jnp.sin(rows * 3 + 1).sum() / 4


def step_of(tx, gradient, change=lambda old, updates: optax.apply_updates(old, updates)):
    def step(state, ids):
        params, opt_state = state
        log, grads = gradient(params, ids)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (change(params, updates), opt_state), log

    return step


def looking_up(name, shapes, lookup):
    """Adds the model whose loss has the rows that `lookup(params, ids)` gives."""
    gradient = jax.value_and_grad(lambda params, ids: score(lookup(params, ids)))
    MODELS[name] = lambda height, tx: (shapes(height), step_of(tx, gradient))


def plain(height):
    return height, WIDTH


def stack(height):
    return LEVELS, height, WIDTH


def by_level(ids):
    return jnp.stack([ids // (level + 1) for level in range(LEVELS)])


def corners(grid, ids):
    x, y, z = ids % 15, ids // 15 % 15, ids % (grid.shape[2] - 1)
    return sum(grid[x + i, y + j, z + k] for i, j, k in itertools.product((0, 1), repeat=3))


def cubes(grid, ids):
    cube = lambda i: jax.lax.dynamic_slice(grid, (i % 16, i % 7, i, 0), (2, 2, 2, WIDTH))  # noqa: E731
    return jax.vmap(cube)(ids[:3])


levels = np.arange(LEVELS)[:, None]
for name, lookup in {
    "index_arrays": lambda t, ids: t[levels, by_level(ids)],
    "index_arrays_out_of_range": lambda t, ids: t.at[levels + 1, by_level(ids) * 2].get(
        mode="fill", fill_value=0.5
    ),
    "index_arrays_clamped": lambda t, ids: t[jnp.asarray(levels) + 1, by_level(ids) * 2],
    "one_row_of_a_stack": lambda t, ids: t[ids[0] % LEVELS, ids[1]],
    "part_of_each_row": lambda t, ids: t[levels, by_level(ids), 1:3] + t[1, ids, ids % 4].sum(),
    "the_same_ids_at_each_level": lambda t, ids: t[:, ids],
    "take_along_axis": lambda t, ids: jnp.take_along_axis(t, by_level(ids)[..., None], axis=1),
    "vmap_over_levels": lambda t, ids: jax.vmap(lambda x, i: x[i])(t, by_level(ids)),
    "loop_over_indices": lambda t, ids: jnp.stack([t[i][ids // (i + 1)] for i in range(LEVELS)]),
    "loop_over_the_array": lambda t, ids: sum(x[i] for x, i in zip(t, by_level(ids), strict=True)),
    "unstacked": lambda t, ids: sum(x[ids] for x in jnp.unstack(t)),
    "reshaped_to_one_table": lambda t, ids: t.reshape(-1, WIDTH)[ids * LEVELS],
    "scaled_by_level": lambda t, ids: (t * jnp.arange(1.0, 4)[:, None, None])[levels, ids[None]],
}.items():
    looking_up(name, stack, lookup)
looking_up(
    "reshaped_to_a_stack",
    lambda height: (LEVELS * height, WIDTH),
    lambda t, ids: t.reshape(LEVELS, -1, WIDTH)[levels, by_level(ids)],
)
looking_up("grid_by_corners", lambda height: (16, 16, height // 64, WIDTH), corners)
looking_up("grid_by_windows", lambda height: (16, 16, height // 64, WIDTH), cubes)

zero_row = np.zeros((1, WIDTH), np.float32)
for name, lookup in {
    "first_row_replaced": lambda t, ids: jnp.concatenate([zero_row, t[1:]])[ids],
    "padding_row_joined": lambda t, ids: jnp.concatenate([jnp.zeros((1, WIDTH)), t])[ids],
    "padding_row_padded": lambda t, ids: jnp.pad(t, ((1, 2), (0, 0)), constant_values=1)[ids - 1],
    "set_below_a_padding_row": lambda t, ids: jnp.zeros((len(t) + 1, WIDTH)).at[1:].set(t)[ids],
    "first_rows_overridden": lambda t, ids: t.at[:500].set(np.tile(zero_row, (500, 1)))[ids],
    "a_fixed_dynamic_slice": lambda t, ids: jax.lax.dynamic_slice_in_dim(t, 9, len(t) // 2)[
        ids // 2
    ],
    "padded_and_scaled": lambda t, ids: (2 * jnp.pad(t, ((1, 0), (0, 0))))[ids],
    "two_slices": lambda t, ids: t[: len(t) // 4][ids // 4] * t[len(t) // 4 :][ids // 2],
    "two_parts": lambda t, ids: sum(x[ids // 2] for x in jnp.split(t, 2)),
    "a_function_of_a_slice": lambda t, ids: jnp.tanh(t[5:])[ids // 2],
    "many_lookups": lambda t, ids: sum(t[ids // (i + 1)] * i for i in range(7)),
}.items():
    looking_up(name, plain, lookup)
looking_up(
    "two_tables_joined",
    lambda height: [(height, WIDTH), (2 * height, WIDTH)],
    lambda tables, ids: jnp.concatenate(tables)[ids * 3],
)
looking_up(
    "a_few_rows_joined",
    lambda height: [(5, WIDTH), (height, WIDTH)],
    lambda tables, ids: jnp.concatenate(tables)[jnp.append(ids, 2)],
)
looking_up(
    "frozen_joined_to_trained",
    lambda height: [(2 * height, WIDTH), (height, WIDTH)],
    lambda x, ids: jnp.concatenate([jax.lax.stop_gradient(x[0]), x[1]])[ids * 3],
)
looking_up("stacked_in_the_step", lambda n: [plain(n)] * 2, lambda x, i: jnp.stack(x)[i % 2, i])
looking_up("a_table_not_looked_up", lambda n: [plain(n), plain(2 * n)], lambda x, ids: x[0][ids])


def task_by_cond(tables, ids):
    head = jnp.linspace(-1, 1, WIDTH)
    return jax.lax.cond(ids[0] % 2, lambda: tables[0][ids] @ head, lambda: tables[1][ids] @ -head)


looking_up("a_task_chosen_by_cond", lambda n: [plain(n), plain(2 * n)], task_by_cond)

FROZEN = 1000
"""The rows before this one are frozen."""
gradient = jax.value_and_grad(lambda table, ids: score(table[ids]))


def trained(table):
    return (jnp.arange(len(table)) >= FROZEN)[:, None]


FREEZES = {
    "update_by_where": lambda t, u: t + jnp.where(trained(t), u, 0),
    "update_multiplied": lambda t, u: t + u * trained(t),
    "update_by_a_numpy_mask": lambda t, u: t + u * np.float32(np.arange(len(t)) >= FROZEN)[:, None],
    "update_by_a_set_mask": lambda t, u: t + u * jnp.ones((len(t), 1)).at[:FROZEN].set(0),
    "update_by_a_joined_mask": lambda t, u: (
        t + u * jnp.concatenate([jnp.zeros((FROZEN, 1)), jnp.ones((len(t) - FROZEN, 1))])
    ),
    "weights_by_where": lambda t, u: jnp.where(trained(t), t + u, t),
    "update_of_a_short_slice": lambda t, u: t.at[-4:].add(u[-4:]),
    "update_of_a_long_slice": lambda t, u: t.at[FROZEN:].add(u[FROZEN:]),
    "frozen_rows_put_back": lambda t, u: (t + u).at[:FROZEN].set(t[:FROZEN]),
    "frozen_rows_joined": lambda t, u: jnp.concatenate([t[:FROZEN], t[FROZEN:] + u[FROZEN:]]),
}
for name, change in FREEZES.items():
    MODELS[name] = lambda height, tx, change=change: (plain(height), step_of(tx, gradient, change))

of_a_stack = jax.value_and_grad(lambda t, ids: score(t[levels, by_level(ids)]))
MODELS["first_level_frozen"] = lambda height, tx: (
    stack(height),
    step_of(tx, of_a_stack, lambda t, u: t.at[1:].add(u[1:])),
)


def with_gradient(name, function):
    """Adds the model of one table whose log and gradient are `function(table, ids)`."""
    MODELS[name] = lambda height, tx: (plain(height), step_of(tx, function))


def then(function):
    return lambda table, ids: function(gradient(table, ids)[1])


def by_example(function, examples=lambda ids: ids.reshape(3, 2)):
    def combined(table, ids):
        values, grads = jax.vmap(gradient, (None, 0))(table, examples(ids))
        return values, function(grads)

    return combined


def clipped_by_hand(grads):
    norms = jnp.linalg.norm(grads.reshape(len(grads), -1), axis=1)
    return (grads / jnp.maximum(norms, 1)[:, None, None]).mean(0)


def clipped_one_by_one(grads):
    return jax.vmap(lambda x: optax.clip_by_global_norm(1.0).update(x, ())[0])(grads).sum(0)


def flat(grads):
    return jax.flatten_util.ravel_pytree([jnp.ones(3), grads, jnp.zeros(2)])[0]


for name, function in {
    "gradient_by_where": then(lambda g: (0.0, jnp.where(trained(g), g, 0))),
    "gradient_multiplied": then(lambda g: (0.0, g * trained(g))),
    "examples_summed": by_example(lambda g: g.sum(0)),
    "examples_of_one_id": by_example(lambda g: g.mean(0), lambda ids: ids),
    "examples_clipped_by_optax": by_example(
        lambda g: optax.per_example_global_norm_clip([g], 1.0)[0][0]
    ),
    "examples_clipped_by_hand": by_example(clipped_by_hand),
    "examples_clipped_one_by_one": by_example(clipped_one_by_one),
    "examples_clipped_by_value": by_example(lambda g: jnp.clip(g, -0.1, 0.1).mean(0)),
    "deviation": then(lambda g: (g.std() * 100, g)),
    "share_of_zeros": then(lambda g: (((g == 0).mean(), jnp.count_nonzero(g)), g)),
    "flat_finiteness": then(lambda g: (0.0, jnp.where(jnp.isfinite(flat(g)).all(), g, 0))),
    "flat_statistics": then(lambda g: ((jnp.linalg.norm(flat(g)), flat(g).std() * 100), g)),
}.items():
    with_gradient(name, function)
