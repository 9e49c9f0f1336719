"""Whole training steps as users write them, with the loss and its gradient in the same `jit`."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax

import jaxapply as ja

from . import models, peer_models
from .problems import LAYOUTS, Problem
from .race import US, jitted
from .rows import ACCUMULATOR, ADAGRAD, RATE
from .transforms import in_one_call, in_two_calls

ADAMW = optax.adamw(1e-3)


def _contender(model, tx, update, jit):
    def step(state, *batch):
        loss, grads = jax.value_and_grad(model.loss)(state[0], *batch)
        return update(tx, state, grads), loss

    state = model.params, jax.jit(tx.init)(model.params)
    return jitted(step, state, batches=model.batches, has_aux=True, jit=jit)


def _by_its_change(model, contender):
    """A step moves a weight so little that only the move itself can show a difference."""

    def change():
        moved = np.asarray(contender.result()) - jax.tree.leaves(model.params)[0]
        return moved / np.abs(moved).max()

    return contender and replace(contender, result=change)


def _race(make_model, tx, in_pytorch=None):
    model = make_model()
    contenders = {
        (US, "`apply_gradients`"): _contender(model, tx, in_one_call, jax.jit),
        (US, "`ja.jit`"): _contender(model, tx, in_two_calls, ja.jit),
        "Optax": _contender(model, tx, in_two_calls, jax.jit),
        "PyTorch with FBGEMM": in_pytorch and in_pytorch(model),
    }
    return {name: _by_its_change(model, x) for name, x in contenders.items()}


def whole():
    """Whole steps, against plain Optax under `jax.jit`"""
    for name, make_model in {
        "MLP of 12 x 1,024², 4 examples": partial(models.mlp, 12, 1024, 4),
        "MLP of 12 x 1,024², 16 examples": partial(models.mlp, 12, 1024, 16),
        "MLP of 48 x 256², 16 examples": partial(models.mlp, 48, 256, 16),
        "30 tiny leaves": partial(models.mlp, 15, 8, 16),
        "transformer": models.transformer,
    }.items():
        yield f"AdamW, {name}", partial(_race, make_model, ADAMW)
    in_pytorch = partial(peer_models.dlrm, learning_rate=RATE, accumulator=ACCUMULATOR)
    yield "Adagrad, DLRM", partial(_race, models.dlrm, ADAGRAD, in_pytorch)


def keras():
    """A step of Keras's `fit` under `jit_keras`"""

    def build():
        problem = Problem(*LAYOUTS["embedding"])
        return {
            US: peer_models.keras_fit(problem, 100, partial(ja.jit_keras, strict=True)),
            "plain Keras": peer_models.keras_fit(problem, 3),
        }

    if peer_models.HAS_KERAS:
        yield "Adam, embedding", build
