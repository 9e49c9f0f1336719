"""For each cause of a dense step, programs that provoke it and the same after its remedy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from steps import HEIGHT, PARAMS, TABLE, WIDTH, loss, start, stepper

import jaxapply as ja
from jaxapply._sparse.obstacles import Cause

SGD, ADAM = optax.sgd(0.1), optax.adam(0.1, eps=1e-3)
CLIP = optax.clip_by_global_norm(0.5)


@dataclass(frozen=True)
class Program:
    """A step from a state and ids to a new state and one more result. The weights come first."""

    step: Callable[..., Any]
    state: Any


@dataclass(frozen=True)
class Case:
    """A dense program and its remedy.

    Attributes:
        blamed: Part of the line that the warning names, or None if no line is to blame.
        is_the_same: Whether the remedy leaves the weights of a run as they were.
    """

    cause: Cause
    blamed: str | None
    dense: Program
    mended: Program
    is_the_same: bool = False


def trained(loss=loss, tx=SGD, params=PARAMS):
    return Program(stepper(tx, loss), start(tx, params))


def looking_up(lookup, params=PARAMS):
    """The usual step, with `lookup(table, ids)` in place of `table[ids]`."""

    def loss(params, ids):
        return jnp.square(lookup(params["table"], ids) @ params["head"] - ids % 3).mean()

    return trained(loss, params=params)


def by_hand(step, table=TABLE):
    """The program of a `step` from a table and ids to a new table and one more result."""

    def with_a_state(state, ids):
        table, result = step(state[0], ids)
        return (table,), result

    return Program(with_a_state, (table,))


def gradient(table, ids):
    return jax.grad(lambda table: jnp.sin(table[ids]).sum())(table)


def descended(table, ids):
    return table - 0.1 * gradient(table, ids)


def beside(tx, for_the_table=ADAM):
    return trained(tx=optax.partition({"head": tx, "table": for_the_table}, {x: x for x in PARAMS}))


def of_optimizer(cause, tx, mended):
    return Case(cause, ".update(", trained(tx=tx), mended)


def unit(rows):
    return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)


def rows_of(table, ids):
    return table[ids]


PLAIN = looking_up(rows_of)
UNIT_TABLE = TABLE / np.linalg.norm(TABLE, axis=1, keepdims=True)


def sorted_first(table, ids):
    return jnp.sort(table, axis=1)[ids]


def full_softmax(params, ids):
    scores = params["table"][ids] @ params["table"].T
    return -jax.nn.log_softmax(scores)[:, 0].mean()


def sampled_softmax(params, ids):
    candidates = jax.random.randint(jax.random.key(ids.sum()), (5,), 0, HEIGHT)
    scores = params["table"][ids] @ params["table"][candidates].T
    return -jax.nn.log_softmax(scores)[:, 0].mean()


def penalised(params, ids):
    penalty = 0.05 * jnp.square(params["table"]).sum()
    return loss(params, ids) + penalty


def rows_penalised(params, ids):
    return loss(params, ids) + 0.05 * jnp.square(params["table"][ids]).sum()


def logging(table, ids):
    return descended(table, ids), jnp.linalg.norm(table)


def logging_from_the_loss(table, ids):
    def loss(table):
        size = jnp.vdot(table, table)
        return jnp.sin(table[ids]).sum(), size

    grads, size = jax.grad(loss, has_aux=True)(table)
    return table - 0.1 * grads, size


def skipping(scale):
    """A step of `scale(gradient, squared weights)`, which is skipped unless that is finite."""

    def step(table, ids):
        update = scale(gradient(table, ids), jnp.square(table))
        is_finite = jnp.isfinite(update).all()
        return table - jnp.where(is_finite, update, 0), is_finite

    return by_hand(step)


def dropout(x):
    return x * jax.random.bernoulli(jax.random.key(0), 0.9, x.shape)


def renormalised_rows(table, ids):
    table = descended(table, ids)
    return table.at[ids].set(unit(table[ids])), None


def clipped(table, ids):
    return jnp.clip(descended(table, ids), -1, 1), None


def clipped_rows(table, ids):
    table = descended(table, ids)
    return table.at[ids].set(jnp.clip(table[ids], -1, 1)), None


def accumulating(state, ids):
    """One step of Adam on the mean gradient of two halves of the batch."""

    def add(total, half):
        return optax.tree.add(total, jax.grad(loss)(state[0], half)), None

    total, _ = lax.scan(add, optax.tree.zeros_like(state[0]), ids.reshape(2, -1))
    updates, opt_state = ADAM.update(optax.tree.scale(0.5, total), state[1])
    return (optax.apply_updates(state[0], updates), opt_state), None


def descend(state, grads):
    updates, opt_state = ADAM.update(grads, state[1])
    return optax.apply_updates(state[0], updates), opt_state


def two_steps(state, ids):
    """Both are by the gradients at the start."""
    first, second = (jax.grad(loss)(state[0], x) for x in (ids, ids + 1))
    return descend(descend(state, first), second), None


def two_steps_in_a_scan(state, ids):
    return lax.scan(stepper(ADAM), state, jnp.stack([ids, ids + 1]))


def summed_in_a_while_loop(table, ids):
    def add(carry):
        return carry[0] + 1, carry[1] + gradient(table, ids[carry[0], None])

    _, total = lax.while_loop(lambda carry: carry[0] < len(ids), add, (0, jnp.zeros_like(table)))
    return table - total / len(ids), None


def summed_in_a_scan(table, ids):
    def add(total, one):
        return total + gradient(table, one), None

    return table - lax.scan(add, jnp.zeros_like(table), ids[:, None])[0] / len(ids), None


def announced(rows):
    jax.debug.callback(lambda: None)
    return rows


def looked_up_in_a_branch(table, ids):
    return lax.cond(ids[0] > 0, lambda: announced(table[ids]), lambda: 2 * table[ids])


def looked_up_before_a_branch(table, ids):
    return lax.cond(ids[0] > 0, announced, lambda rows: 2 * rows, table[ids])


def updated_in_a_branch(announce):
    def step(table, ids):
        return lax.cond(ids[0] > 0, lambda: announce(descended(table, ids)), lambda: table), None

    return by_hand(step)


def looked_up_in_each_items_branch(table, ids):
    def one(i):
        return lax.cond(i % 2 == 0, lambda: table[i], lambda: jnp.ones(WIDTH))

    return jax.vmap(one)(ids)


def looked_up_before_each_items_branch(table, ids):
    def one(i):
        return lax.cond(i % 2 == 0, lambda row: row, lambda row: jnp.ones(WIDTH), table[i])

    return jax.vmap(one)(ids)


def median_of_examples(table, ids):
    grads = jax.vmap(gradient, (None, 0))(table, ids[:, None])
    return table - jnp.median(grads, 0), None


def largest_of_each_example(table, ids):
    grads = jax.vmap(gradient, (None, 0))(table, ids[:, None])
    return descended(table, ids), jnp.sort(grads, 1)[:, -1]


def largest_of_each_examples_rows(table, ids):
    grads = jax.vmap(jax.grad(lambda row: jnp.sin(row).sum()))(table[ids])
    return descended(table, ids), jnp.maximum(grads, 0)


def one_hot(table, ids):
    return jax.nn.one_hot(ids, HEIGHT) @ table


def joined_and_turned(table, ids):
    joined = jnp.concatenate([jnp.zeros((1, WIDTH)), table])
    return joined.T[:, ids].T


def shifted(table, ids):
    return jnp.where(ids[:, None] > 0, table[ids - 1], 0)


def by_columns(table, ids):
    return table.T[ids]


ALONG_ROWS = optax.stateless_with_tree_map(lambda grads, _: grads.cumsum(0))
DECAY = optax.add_decayed_weights(0.1, {"table": True, "head": False})
ADAPTIVE = optax.chain(optax.adaptive_grad_clip(0.1), ADAM)
QUIET = by_hand(lambda table, ids: (descended(table, ids), None))
MAY_BE_NAN = partial(Case, Cause.MAY_BE_NAN, "isfinite", skipping(lambda g, v: g / jnp.sqrt(v)))
RENORMALISED = by_hand(lambda table, ids: (unit(descended(table, ids)), None), UNIT_TABLE)
CLIPPED_TABLE = np.clip(TABLE, -1, 1)

CASES = {
    "a sort before the lookup": Case(
        Cause.NO_RULE,
        "jnp.sort",
        looking_up(sorted_first),
        looking_up(lambda table, ids: jnp.sort(table[ids], axis=1)),
        is_the_same=True,
    ),
    "an optimizer that mixes rows": Case(
        Cause.NO_RULE, "cumsum", trained(tx=ALONG_ROWS), beside(ALONG_ROWS)
    ),
    "a full softmax": Case(
        Cause.FULL_PRODUCT, "scores =", trained(full_softmax), trained(sampled_softmax)
    ),
    "a penalty, then on rows": Case(
        Cause.PENALTY, "penalty =", trained(penalised), trained(rows_penalised)
    ),
    "a penalty, then weight decay": Case(
        Cause.PENALTY,
        "penalty =",
        trained(penalised),
        trained(tx=optax.chain(DECAY, SGD)),
        is_the_same=True,
    ),
    "a logged norm": Case(Cause.LOGGED, "linalg.norm", by_hand(logging), QUIET, is_the_same=True),
    "a norm logged from the loss": Case(
        Cause.LOGGED, "vdot", by_hand(logging_from_the_loss), QUIET, is_the_same=True
    ),
    "adaptive clipping, first in its chain": of_optimizer(
        Cause.WEIGHT_STATISTIC, ADAPTIVE, beside(ADAPTIVE, optax.chain(CLIP, ADAM))
    ),
    "clipping after Adam": of_optimizer(
        Cause.UPDATE_STATISTIC, optax.chain(ADAM, CLIP), trained(tx=optax.chain(CLIP, ADAM))
    ),
    "SM3": of_optimizer(Cause.UPDATE_STATISTIC, optax.sm3(0.1), beside(optax.sm3(0.1))),
    "0 / 0, then an epsilon": MAY_BE_NAN(skipping(lambda g, v: g / (jnp.sqrt(v) + 1e-8))),
    "0 / 0, then a maximum": MAY_BE_NAN(skipping(lambda g, v: g / jnp.maximum(jnp.sqrt(v), 1))),
    "0 / 0, then a where": MAY_BE_NAN(skipping(lambda g, v: jnp.where(g != 0, g / jnp.sqrt(v), 0))),
    "dropout of the table": Case(
        Cause.NEW_ARRAY,
        "bernoulli",
        looking_up(lambda table, ids: dropout(table)[ids]),
        looking_up(lambda table, ids: dropout(table[ids])),
    ),
    "noisy SGD": of_optimizer(
        Cause.NEW_ARRAY, optax.noisy_sgd(0.1, key=0), beside(optax.noisy_sgd(0.1, key=0))
    ),
    "Adamax, then lazy": of_optimizer(
        Cause.CANNOT_CATCH_UP, optax.adamax(0.1), trained(tx=ja.lazy(optax.adamax(0.1)))
    ),
    "Adamax, then a partition": of_optimizer(
        Cause.CANNOT_CATCH_UP, optax.adamax(0.1), beside(optax.adamax(0.1))
    ),
    "renormalised, then the batch's rows": Case(
        Cause.TRANSFORMED,
        "linalg.norm",
        RENORMALISED,
        by_hand(renormalised_rows, UNIT_TABLE),
        is_the_same=True,
    ),
    "renormalised before the step, then as it is looked up": Case(
        Cause.TRANSFORMED,
        "linalg.norm",
        by_hand(lambda table, ids: (descended(unit(table), ids), None)),
        looking_up(lambda table, ids: unit(table[ids])),
    ),
    "clipped": Case(
        Cause.TRANSFORMED,
        "jnp.clip",
        by_hand(clipped, CLIPPED_TABLE),
        by_hand(clipped_rows, CLIPPED_TABLE),
        is_the_same=True,
    ),
    "MultiSteps": of_optimizer(
        Cause.ACCUMULATES, optax.MultiSteps(ADAM, 2), Program(accumulating, start(ADAM))
    ),
    "MultiSteps with clipping": of_optimizer(
        Cause.ACCUMULATES,
        optax.MultiSteps(optax.chain(CLIP, ADAM), 2),
        Program(accumulating, start(ADAM)),
    ),
    "two steps in a call": Case(
        Cause.SEVERAL_STEPS,
        "apply_updates",
        Program(two_steps, start(ADAM)),
        Program(two_steps_in_a_scan, start(ADAM)),
    ),
    "a returned gradient": Case(
        Cause.RETURNS_GRADIENT,
        "jax.grad",
        by_hand(lambda table, ids: (descended(table, ids), gradient(table, ids))),
        by_hand(lambda table, ids: (descended(table, ids), optax.tree.norm(gradient(table, ids)))),
        is_the_same=True,
    ),
    "the old table, returned too": Case(
        Cause.RETURNS_MORE,
        None,
        by_hand(lambda table, ids: (descended(table, ids), table)),
        QUIET,
        is_the_same=True,
    ),
    "a sum in a while loop": Case(
        Cause.NOT_A_SUM,
        "while_loop",
        by_hand(summed_in_a_while_loop),
        by_hand(summed_in_a_scan),
        is_the_same=True,
    ),
    "a lookup in a branch with a callback": Case(
        Cause.ENCLOSED,
        "lax.cond",
        looking_up(looked_up_in_a_branch),
        looking_up(looked_up_before_a_branch),
        is_the_same=True,
    ),
    "an update in a branch with a callback": Case(
        Cause.ENCLOSED,
        "lax.cond",
        updated_in_a_branch(announced),
        updated_in_a_branch(lambda table: table),
        is_the_same=True,
    ),
    "a branch for each item": Case(
        Cause.COPIED_BY_VMAP,
        "lax.cond",
        looking_up(looked_up_in_each_items_branch),
        looking_up(looked_up_before_each_items_branch),
        is_the_same=True,
    ),
    "the median of the examples' gradients": Case(
        Cause.PER_EXAMPLE, "table[ids]", by_hand(median_of_examples), PLAIN
    ),
    "a statistic of each example's gradient": Case(
        Cause.PER_EXAMPLE,
        "table[ids]",
        by_hand(largest_of_each_example),
        by_hand(largest_of_each_examples_rows),
        is_the_same=True,
    ),
    "one-hot": Case(Cause.ONE_HOT, "one_hot", looking_up(one_hot), PLAIN, is_the_same=True),
    "joined and turned": Case(
        Cause.JOINED,
        "concatenate",
        looking_up(joined_and_turned),
        looking_up(shifted),
        is_the_same=True,
    ),
    "a lookup in the transpose": Case(
        Cause.OTHER_AXIS,
        "table.T[ids]",
        looking_up(by_columns, PARAMS | {"table": TABLE.T}),
        PLAIN,
    ),
}
