"""Seeded random sequences of what users do between calls, under `ja.jit` and under `jax.jit`."""

import pickle
import random
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from behind import ADAMW, fresh
from steps import BATCHES, close, loss, stepper

import jaxapply as ja

OTHER_RATE = optax.adamw(0.01, eps=1e-3, weight_decay=1.0)
MOMENTUM = optax.sgd(0.02, 0.8)


def averaged(tx):
    def step(params, opt_state, average, ids):
        (params, opt_state), _ = stepper(tx)((params, opt_state), ids)
        return params, opt_state, optax.incremental_update(params, average, 0.2)

    return step


def alone(tx):
    return lambda params, opt_state, ids: stepper(tx)((params, opt_state), ids)[0]


@cache
def compiled(jit):
    return {
        "step": jit(averaged(ADAMW), donate_argnums=(0, 1, 2)),
        "other rate": jit(averaged(OTHER_RATE), donate_argnums=(0, 1, 2)),
        "copying": jit(averaged(ADAMW)),
        "donating the slots": jit(averaged(ADAMW), donate_argnums=1),
        "no average": jit(alone(ADAMW), donate_argnums=(0, 1)),
        "momentum": jit(alone(MOMENTUM), donate_argnums=(0, 1)),
        "evaluate": jit(loss),
        "distil": jit(lambda ours, theirs, ids: loss(ours, ids) - 2 * loss(theirs, ids)),
    }


class Run:
    """A user's program. Each method is one thing that it may do, given a batch."""

    def __init__(self, jit):
        self.compiled = compiled(jit)
        (self.params, self.slots), self.average = fresh(), fresh()[0]
        self.momentum, self.kept, self.seen = MOMENTUM.init(self.params), [], []

    def _step(self, name, ids):
        new = self.compiled[name](self.params, self.slots, self.average, ids)
        self.params, self.slots, self.average = new

    def step(self, ids):
        self._step("step", ids)

    def step_a_smaller_batch(self, ids):
        self._step("step", ids[:2])

    def step_at_another_rate(self, ids):
        self._step("other rate", ids)

    def step_and_keep_the_old_state(self, ids):
        self.kept.append((self.params, self.slots, self.average))
        self._step("copying", ids)

    def step_and_keep_the_old_weights(self, ids):
        self.seen.append(self.params)
        self._step("donating the slots", ids)

    def step_and_drop_the_new_weights(self, ids):
        self.slots = self.compiled["copying"](self.params, self.slots, self.average, ids)[1]

    def step_without_the_average(self, ids):
        self.params, self.slots = self.compiled["no average"](self.params, self.slots, ids)

    def step_with_another_optimizer(self, ids):
        self.params, self.momentum = self.compiled["momentum"](self.params, self.momentum, ids)

    def step_under_jax_jit(self, ids):
        new = compiled(jax.jit)["step"](self.params, self.slots, self.average, ids)
        self.params, self.slots, self.average = new

    def go_back(self, ids):
        if self.kept:
            self.params, self.slots, self.average = self.kept.pop()

    def go_back_with_the_slots_alone(self, ids):
        if self.kept:
            params, self.slots, _ = self.kept.pop()
            self.seen.append(params)

    def swap_with_the_average(self, ids):
        self.params, self.average = self.average, self.params

    def reset_the_optimizer(self, ids):
        self.slots = ADAMW.init(self.params)

    def reset_the_average(self, ids):
        self.average = jax.tree.map(jnp.copy, self.params)

    def zero_some_rows(self, ids):
        self.params = self.params | {"table": self.params["table"].at[ids].set(0)}

    def halve_the_momentum(self, ids):
        adam, *rest = self.slots
        self.slots = adam._replace(mu=optax.tree.scale(0.5, adam.mu)), *rest

    def save_and_restore(self, ids):
        self.params, self.slots = pickle.loads(pickle.dumps((self.params, self.slots)))

    def evaluate(self, ids):
        self.seen.append(self.compiled["evaluate"](self.average, ids))

    def evaluate_both(self, ids):
        self.seen.append(self.compiled["distil"](self.params, self.average, ids))

    def read_a_slot(self, ids):
        self.seen.append(np.array(self.slots[0].nu["table"]))


ACTIONS = [x for name, x in vars(Run).items() if not name.startswith("_")]


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:jit. each call copies", "ignore:jit.*nearly every step")
@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=[pytest.mark.slow] * (x >= 10)) for x in range(60)]
)
def test_a_random_program(seed):
    draw, runs = random.Random(seed), [Run(ja.jit), Run(jax.jit)]
    for _ in range(40):
        action, ids = draw.choice([Run.step, draw.choice(ACTIONS)]), draw.choice(BATCHES)
        for run in runs:
            action(run, ids)
    close(*([x.params, x.slots, x.average, x.momentum, x.kept, x.seen] for x in runs), 1e-3)
