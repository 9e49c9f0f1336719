"""Optax transforms, ours and Optax's own, on gradients that are given."""

from functools import partial

import jax
import jax.numpy as jnp
import optax

import jaxapply as ja

from .race import US, jitted, settings, values

RATE = 0.01
OPTIMIZERS = {
    "optax.adamw": optax.adamw(RATE),
    "optax.adabelief": optax.adabelief(RATE),
    "ja.adam": ja.adam(RATE),
}
# The Optax optimizer that does the same work as each of ours.
NAMESAKES = {
    "adagrad": optax.adagrad(RATE),
    "adadelta": optax.adadelta(RATE),
    "adam": optax.adam(RATE),
}


def in_one_call(tx, state, grads):
    return ja.apply_gradients(tx, grads, state[1], state[0])


def in_two_calls(tx, state, grads):
    updates, opt_state = tx.update(grads, state[1], state[0])
    return optax.apply_updates(state[0], updates), opt_state


def _stepping(how, tx, params, grads, **options):
    params = jax.tree.map(jnp.array, params)
    return jitted(partial(how, tx), (params, jax.jit(tx.init)(params)), grads, **options)


def _one_leaf():
    return [values(settings.size(2**24), seed=seed) for seed in range(2)]


def apply_gradients():
    """The update alone: `apply_gradients` against Optax's two calls, 2^24 float32"""

    def build(tx):
        arrays = _one_leaf()
        return {
            US: _stepping(in_one_call, tx, *arrays),
            "Optax": _stepping(in_two_calls, tx, *arrays),
        }

    for name, tx in OPTIMIZERS.items():
        yield name, partial(build, tx)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), OPTIMIZERS["optax.adamw"])
    yield "optax.adamw, clipped", partial(build, clipped)


def two_calls():
    """Our transforms through `tx.update` and `optax.apply_updates`, 2^24 float32"""

    def build(name):
        arrays = _one_leaf()
        ours = _stepping(in_two_calls, getattr(ja, name)(RATE), *arrays)
        namesake = _stepping(in_two_calls, NAMESAKES[name], *arrays, agrees=name != "adadelta")
        return {US: ours, "Optax": namesake}

    for name in NAMESAKES:
        yield name, partial(build, name)


def rounding():
    """Adam on 2^24 bfloat16 weights with `rounding_key`, against the same step in float32"""

    def rounded(tx, state, grads):
        key = jax.random.fold_in(jax.random.key(0), optax.tree.get(state[1], "count"))
        return ja.apply_gradients(tx, grads, state[1], state[0], rounding_key=key)

    def build(half, full):
        arrays = _one_leaf()
        return {
            US: _stepping(rounded, half, *(x.astype(jnp.bfloat16) for x in arrays)),
            "float32": _stepping(in_one_call, full, *arrays, agrees=False),
        }

    adam, adamw = OPTIMIZERS["ja.adam"], OPTIMIZERS["optax.adamw"]
    yield "ja.adam, bfloat16 slots", partial(build, ja.adam(RATE, state_dtype=jnp.bfloat16), adam)
    yield "optax.adamw", partial(build, adamw, adamw)
