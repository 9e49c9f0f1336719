"""Seeded random training steps, for tables of any height.

A step is drawn from the dictionaries of parts below. To add a family of steps, add an entry to the
dictionary of its role. A part that may cost a pass in even the plainest step goes in `MAY_BE_DENSE`
too; every other part is tested to stay on rows.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import PartitionSpec
from steps import BATCHES, HEIGHT, TABLE

import jaxapply as ja


class Given(NamedTuple):
    """What a part may use beside its operand: a traced scalar, and a column of counts from 0."""

    scalar: jax.Array
    counts: jax.Array


def rows_of(x):
    return jnp.arange(len(x))[:, None]


# From the table, its gradient or anything else of that shape, to another such array.
TRANSFORMS = {
    "scaled": lambda x, given: x * given.scalar,
    "negated": lambda x, given: -x / 3,
    "shifted": lambda x, given: x + given.scalar,
    "tanh": lambda x, given: jnp.tanh(x),
    "shortened": lambda x, given: x / jnp.sqrt(1 + jnp.square(x).sum(1, keepdims=True)),
    "centred": lambda x, given: x - x.mean(1, keepdims=True),
    "mirrored": lambda x, given: x[:, ::-1],
    "columns joined": lambda x, given: jnp.concatenate([x[:, 2:], 2 * x[:, :2]], 1),
    "projected": lambda x, given: x @ TABLE[:4] / 2,
    "shuffled": lambda x, given: x.reshape(-1, 2, 2).transpose(0, 2, 1).reshape(x.shape),
    "flattened": lambda x, given: (x.ravel() * 2).reshape(x.shape),
    "times counts": lambda x, given: x * given.counts / 4,
    "over counts, at least 1": lambda x, given: x / jnp.maximum(given.counts, 1),
    "over counts, guarded": lambda x, given: x / jnp.where(given.counts == 0, 2, given.counts),
    "odd rows": lambda x, given: x * (rows_of(x) % 2),
    "columns weighted": lambda x, given: x * jnp.arange(4.0)[None],
    "where": lambda x, given: jnp.where(given.scalar > 0, x, 0),
    "clipped": lambda x, given: jnp.clip(x, -0.5, 0.5),
    "cond": lambda x, given: lax.cond(given.scalar > 0, lambda x: x / 2, jnp.sin, x),
    "switch": lambda x, given: lax.switch(
        jnp.int32(given.scalar * 9) % 3, [jnp.negative, jnp.tanh, jnp.zeros_like], x
    ),
    "vmap of cond": lambda x, given: jax.vmap(
        lambda row: lax.cond(row[0] > 0, jnp.tanh, jnp.negative, row)
    )(x),
    "jit": lambda x, given: jax.jit(jax.nn.leaky_relu)(x),
    "checkpoint": lambda x, given: jax.checkpoint(jnp.sin)(x),
    "over the norm": lambda x, given: x / jnp.maximum(1, jnp.sqrt(jnp.square(x).sum() + 1) / 99),
    "over the largest": lambda x, given: x / (1 + jnp.abs(x).max()),
    "a row set": lambda x, given: x.at[5].set(given.scalar),
    "a row added to": lambda x, given: x.at[np.array([977, 977])].add(given.scalar),
    "first rows frozen": lambda x, given: jnp.where(rows_of(x) < 1000, 0, x),
    "a long slice halved": lambda x, given: x.at[1000:].multiply(0.5),
    "a short slice doubled": lambda x, given: x.at[:3].add(x[:3]),
    "first row replaced": lambda x, given: jnp.concatenate([jnp.zeros((1, 4)), x[1:]]),
    "rolled": lambda x, given: jnp.roll(x, 1, 0),
    "upside down": lambda x, given: x[::-1],
    "plus the mean": lambda x, given: x.T.T + x.mean(0)[None],
    "cumsum": lambda x, given: jnp.cumsum(x, 1),
    "regrouped": lambda x, given: x.reshape(4, -1).T,
    "plus a product": lambda x, given: x + (x.T @ x).mean() / len(x),
    "in a loop": lambda x, given: lax.fori_loop(0, 2, lambda _, x: x * 0.9, x),
    "vmap of a loop": lambda x, given: jax.vmap(
        lambda row: lax.fori_loop(0, 2, lambda _, row: jnp.sin(row), row)
    )(x),
}


def in_a_shard_map(x, ids):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "batch")
    whole, split = PartitionSpec(), PartitionSpec("batch")
    look_up = jax.shard_map(lambda x, i: x[i], mesh=mesh, in_specs=(whole, split), out_specs=split)
    return look_up(x, ids)


def walk(x, i):
    return lax.scan(lambda total, j: (jnp.tanh(total + x[j]), None), x[i], i // np.int32([2, 3]))[0]


# From such an array and ids, to a few of its elements.
LOOKUPS = {
    "subscript": lambda x, ids: x[ids],
    "negative ids": lambda x, ids: x[ids - 1000],
    "fill": lambda x, ids: x.at[ids * 2].get(mode="fill", fill_value=0.5),
    "clip": lambda x, ids: jnp.take(x, ids * 2, axis=0, mode="clip"),
    "single rows": lambda x, ids: x[ids[0]] * x[977],
    "elements": lambda x, ids: x[ids, ids % 4],
    "vmap": lambda x, ids: jax.vmap(lambda i: x[i])(ids),
    "map": lambda x, ids: lax.map(lambda i: x[i], ids),
    "a window": lambda x, ids: lax.dynamic_slice(x, (ids[0], 1), (3, 2)),
    "vmap of a scan": lambda x, ids: jax.vmap(lambda i: walk(x, i))(ids),
    "vmap of cond on rows": lambda x, ids: jax.vmap(
        lambda i: lax.cond(i % 2, jnp.sin, jnp.cos, x[i])
    )(ids),
    "inside vmap of cond": lambda x, ids: jax.vmap(
        lambda i: lax.cond(i % 2, lambda: x[i], lambda: -x[i // 2])
    )(ids),
    "inside shard_map": in_a_shard_map,
    "as a stack": lambda x, ids: x.reshape(2, -1, 4)[ids % 2, ids // 2],
    "level by level": lambda x, ids: sum(y[ids // 2] for y in x.reshape(2, -1, 4)),
    "padded": lambda x, ids: jnp.pad(x, ((2, 1), (0, 0)))[ids],
    "joined": lambda x, ids: jnp.concatenate([TABLE[:3], x])[ids],
    "in two slices": lambda x, ids: x[:3000][ids // 3] * x[3000:][ids // 2],
    "many times": lambda x, ids: sum(x[ids // n] for n in range(1, 7)),
}


def next_counted(i, given):
    return lax.while_loop(lambda i: given.counts[i, 0] == 0, lambda i: i // 2 + 3, i)


# From a batch, to the ids to train on.
SAMPLERS = {
    "the batch": lambda ids, given: ids,
    "vmap of a while_loop": lambda ids, given: jax.vmap(lambda i: next_counted(i, given))(ids),
}


def added_up(there, back):
    """Adds up the gradients of two micro-batches, in a scan that carries `there(total)`."""

    def gradient(loss, table, ids):
        def add(total, ids):
            value, grads = jax.value_and_grad(loss)(table, ids)
            return total + there(grads), value

        total, values = lax.scan(add, there(jnp.zeros_like(table)), jnp.stack([ids, ids // 2]))
        return values.sum(), back(total)

    return gradient


def by_example(combine):
    def gradient(loss, table, ids):
        values, grads = jax.vmap(jax.value_and_grad(loss), (None, 0))(
            table, jnp.stack([ids, ids // 2])
        )
        return values.sum(), combine(grads)

    return gradient


def over_devices(loss, table, ids):
    def on_each(table, ids):
        return lax.pmean(jax.value_and_grad(loss)(table, ids[0]), "batch")

    mesh, whole = jax.sharding.Mesh(jax.devices()[:2], "batch"), PartitionSpec()
    specs = {"in_specs": (whole, PartitionSpec("batch")), "out_specs": whole}
    return jax.shard_map(on_each, mesh=mesh, check_vma=False, **specs)(
        table, jnp.stack([ids, ids // 2])
    )


# From a loss, the table and ids, to the value and the gradient.
GRADIENTS = {
    "grad": lambda loss, table, ids: jax.value_and_grad(loss)(table, ids),
    "added up": added_up(lambda x: x, lambda x: x),
    "added up flat": added_up(jnp.ravel, lambda x: x.reshape(-1, 4)),
    "by example": by_example(lambda grads: grads.mean(0)),
    "clipped by example": by_example(lambda x: optax.per_example_global_norm_clip([x], 2.0)[0][0]),
    "pmean": over_devices,
}

# From the gradient, to a scalar. It is logged, and the step is skipped if it is not finite.
STATISTICS = {
    "none": lambda g, given: None,
    "norm": lambda g, given: jnp.linalg.norm(g),
    "deviation": lambda g, given: g.std(),
    "share of zeros": lambda g, given: (g == 0).mean(),
    "largest of a flat vector": lambda g, given: jnp.append(g, given.scalar).max(),
    "nansum": lambda g, given: jnp.nansum(jnp.abs(g) / given.scalar),
    "nanmax, with eps": lambda g, given: jnp.nanmax(g / (jnp.abs(g) + 1e-3)),
    "nanmean, over at least 1": lambda g, given: jnp.nanmean(g**2 / jnp.maximum(given.counts, 1)),
    "count of 0 / 0": lambda g, given: jnp.isnan(g / (0 * given.scalar)).mean(),
    "nanmean, over counts": lambda g, given: jnp.nanmean(jnp.tanh(jnp.abs(g) / given.counts)),
    "sum, over counts": lambda g, given: jnp.tanh(g / given.counts).sum(),
    "nanmin, over itself": lambda g, given: jnp.nanmin((g + given.counts) / (g + given.counts)),
}

STILL = {
    "sgd": optax.sgd(0.1),
    "adagrad": optax.adagrad(0.1),
    "rowwise_adagrad": ja.rowwise_adagrad(0.1),
    "lazy": ja.lazy(optax.adamw(0.01, eps=1e-3)),
}
"""The optimizers that leave idle rows alone."""
OPTIMIZERS = STILL | {
    "momentum": optax.sgd(0.05, 0.5),
    "adamw": optax.adamw(0.01, eps=1e-3, weight_decay=1.0),
    "apply_if_finite": optax.apply_if_finite(optax.rmsprop(0.01, eps=1e-3, momentum=0.5), 1),
    "adadelta": optax.adadelta(1.0),
    "lars": optax.lars(0.1),
}


class Decorators(NamedTuple):
    sparse: Callable
    jit: Callable


OURS, PLAIN = Decorators(ja.sparse, ja.jit), Decorators(lambda step: step, jax.jit)


def in_a_scan(step):
    return lambda state, counts, batches: lax.scan(
        lambda state, ids: step(state, counts, ids), state, batches
    )


def mutating(step, decorators):
    """Two steps that store their results in the containers that they are given."""

    def store(box, counts, ids):
        box["state"], log = in_a_scan(step)(box.pop("state"), counts, ids[None])
        box["logs"].append(log)

    def train(state, counts, batches):
        logs = []
        box = {"state": state, "logs": logs}
        for ids in batches[:2]:
            decorators.sparse(store)(box, counts, ids)
        return box["state"], logs

    return jax.jit(train, donate_argnums=0)


def unrolled(step, decorators):
    def train(state, counts, batches):
        state, first = step(state, counts, batches[0])
        state, second = step(state, counts, batches[1])
        return state, (first, second)

    return decorators.jit(train, donate_argnums=0)


def beside_an_unused_table(step, decorators):
    """The state has a second table with the same optimizer, whose gradient is zero."""
    tx = OPTIMIZERS[step.__self__.optimizer]

    def train(states, counts, batches):
        used, (table, opt_state) = states
        used, log = step(used, counts, batches[0])
        updates, opt_state = tx.update(jnp.zeros_like(table), opt_state, table)
        return (used, (table + updates, opt_state)), log

    return decorators.jit(train, donate_argnums=0)


# From a step and `Decorators`, to a jitted function of the state, the counts and some batches.
FORMS = {
    "sparse in a scan": lambda step, x: jax.jit(in_a_scan(x.sparse(step)), donate_argnums=0),
    "sparse around a scan": lambda step, x: jax.jit(x.sparse(in_a_scan(step)), donate_argnums=0),
    "mutated containers": mutating,
    "unrolled": unrolled,
    "beside an unused table": beside_an_unused_table,
    "an ensemble": lambda step, x: x.jit(jax.vmap(step, (0, None, 0)), donate_argnums=0),
    "jit": lambda step, x: x.jit(
        lambda state, counts, batches: step(state, counts, batches[0]), donate_argnums=0
    ),
}

MAY_BE_DENSE = {
    *("rolled", "upside down", "plus the mean", "cumsum", "regrouped", "plus a product"),
    *("in a loop", "vmap of a loop", "inside vmap of cond", "added up flat"),
    *("nanmean, over counts", "sum, over counts", "nanmin, over itself", "adadelta", "lars"),
}


@dataclass(frozen=True)
class Recipe:
    """The names of a step's parts. The defaults make the plainest step.

    Attributes:
        before, between, after: The `TRANSFORMS` of the table before it is looked up, of its
            gradient, and of the table after its update.
        logged, last: Those of the new table, and then the lookup in it, whose result is logged.
    """

    before: tuple[str, ...] = ()
    between: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    logged: tuple[str, ...] = ()
    lookups: tuple[str, ...] = ("subscript",)
    last: str = "subscript"
    sampler: str = "the batch"
    gradient: str = "grad"
    statistic: str = "none"
    optimizer: str = "sgd"
    form: str = "jit"

    def step(self, state, counts, ids):
        table, opt_state = state
        given = Given(jnp.sin(ids.sum() % 10 + 1), counts)

        def transformed(x, names):
            for name in names:
                x = TRANSFORMS[name](x, given)
            return x

        def loss(table, ids):
            table = transformed(table, self.before)
            return sum(jnp.sin(LOOKUPS[x](table, ids) + 1).sum() for x in self.lookups)

        value, grads = GRADIENTS[self.gradient](loss, table, SAMPLERS[self.sampler](ids, given))
        statistic = STATISTICS[self.statistic](grads, given)
        tx = OPTIMIZERS[self.optimizer]
        updates, opt_state = tx.update(transformed(grads, self.between), opt_state, table)
        new = transformed(table + updates, self.after), opt_state
        if statistic is not None:
            new = optax.tree.where(jnp.isfinite(statistic), new, state)
        return new, (
            value,
            statistic,
            LOOKUPS[self.last](transformed(new[0], self.logged), ids + 1),
        )

    def program(self, decorators):
        return FORMS[self.form](self.step, decorators)

    def arguments(self):
        """The first arguments of its `program`, with a state that may be donated."""
        table = jnp.array(TABLE)
        state = jax.tree.map(jnp.copy, (table, OPTIMIZERS[self.optimizer].init(table)))
        if self.form == "beside an unused table":
            state = state, jax.tree.map(jnp.copy, state)
        if self.form == "an ensemble":
            state = jax.tree.map(lambda x: jnp.stack([x, x]), state)
        return state, np.int32(np.arange(HEIGHT) % 5)[:, None], BATCHES[:2]

    def results(self, decorators):
        """The state and the logs after three calls of its `program`."""
        program, logs = self.program(decorators), []
        state, counts, _ = self.arguments()
        for batches in BATCHES[:6].reshape(3, 2, -1):
            state, log = program(state, counts, batches)
            logs.append(log)
        return state, logs


def recipes(seed):
    """An endless stream of random recipes, in which a part that may be dense is rarer."""
    draw = random.Random(seed)

    def some(parts, *counts):
        weights = [0.3 if name in MAY_BE_DENSE else 1 for name in parts]
        return tuple(draw.choices(list(parts), weights, k=draw.choice(counts)))

    def one(parts):
        return some(parts, 1)[0]

    while True:
        form = one(FORMS)
        recipe = Recipe(
            before=some(TRANSFORMS, 0, 0, 1, 2),
            between=some(TRANSFORMS, 0, 1, 2),
            after=some(TRANSFORMS, 0, 0, 0, 0, 0, 1),
            logged=some(TRANSFORMS, 0, 1),
            lookups=some(LOOKUPS, 1, 2),
            last=one(LOOKUPS),
            sampler=one(SAMPLERS),
            gradient=one(GRADIENTS),
            statistic=one(STATISTICS),
            optimizer=one(STILL if form == "sparse in a scan" else OPTIMIZERS),
            form=form,
        )
        if recipe.gradient != "pmean" or "inside shard_map" not in recipe.lookups:
            yield recipe  # One `shard_map` cannot lie in another on the same axis.
