"""A run of AdamW under `ja.jit` whose rows are behind, beside the same run under `jax.jit`."""

from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import optax
from steps import BATCHES, PARAMS, start, stepper

import jaxapply as ja
from jaxapply._jit.advice import PassCounter

ADAMW = optax.adamw(0.05, eps=1e-3, weight_decay=0.1)
DENSE_STEP = jax.jit(stepper(ADAMW), donate_argnums=0)


def on_rows(step, donate_argnums=0, **options):
    return ja.jit(step, donate_argnums=donate_argnums, strict=True, **options)


ROW_STEP = on_rows(stepper(ADAMW))


def fresh(tx=ADAMW, params=PARAMS):
    """A first state that may be donated."""
    return start(tx, jax.tree.map(jnp.array, params))


def train(step, state=None, batches=BATCHES[:12]):
    state = fresh() if state is None else state
    for batch in batches:
        state, _ = step(state, batch)
    return state


def both_runs():
    """A state that is behind, and the dense one that it stands for."""
    return train(ROW_STEP), train(DENSE_STEP)


def table_of(state):
    return state[0]["table"]


@contextmanager
def passes(expected):
    """Asserts how often the block brings a whole table up to date between calls."""
    with mock.patch.object(PassCounter, "count_pass") as counted:
        yield
    assert counted.call_count == expected
