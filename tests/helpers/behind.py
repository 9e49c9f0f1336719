"""A state of `catch_up` whose rows are behind."""

from functools import cache

import optax
from steps import BATCHES, loss, one_by_one, start, stepper, strictly

import jaxapply as ja

ADAMW = optax.adamw(0.05, weight_decay=0.1)
TX = ja.catch_up(ADAMW)


@cache
def states():
    """One that is behind, and the dense one that it stands for."""
    behind = one_by_one(strictly(stepper(TX)), start(TX), BATCHES[:10])
    return behind, one_by_one(stepper(ADAMW), start(ADAMW), BATCHES[:10])


def evaluate(state, ids):
    return loss(state[0], ids)
