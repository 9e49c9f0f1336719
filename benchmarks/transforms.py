"""Whole dense steps of Optax transforms, ours and Optax's own."""

from functools import partial

import jax
import jax.numpy as jnp
import optax

import jaxapply as ja

from . import peers
from .race import US, compiling, jitted, settings, values

RATE = 0.01
OPTIMIZERS = {
    "optax.adamw": optax.adamw(RATE),
    "optax.adabelief": optax.adabelief(RATE),
    "ja.adam": ja.adam(RATE),
}
# The Optax optimizer that does the same work as each of ours.
NAMESAKES = {
    "momentum": optax.sgd(RATE, 0.9),
    "adagrad": optax.adagrad(RATE),
    "adadelta": optax.adadelta(RATE),
    "rmsprop": optax.rmsprop(RATE, eps=1e-10, initial_scale=1, momentum=0.0),
    "adam": optax.adam(RATE),
    "ftrl": None,
    "add_sign": None,
}


def in_one_call(tx, state, grads):
    return ja.apply_gradients(tx, grads, state[1], state[0])


def in_two_calls(tx, state, grads):
    updates, opt_state = tx.update(grads, state[1], state[0])
    return optax.apply_updates(state[0], updates), opt_state


def _stepping(how, tx, params, grads, **options):
    params = jax.tree.map(jnp.array, params)
    return tx and jitted(partial(how, tx), (params, jax.jit(tx.init)(params)), grads, **options)


def _one_leaf():
    return [values(settings.size(2**24), seed=seed) for seed in range(2)]


def apply_gradients():
    """`apply_gradients` against `tx.update` and `optax.apply_updates`, 2^24 float32"""

    def build(tx):
        arrays = _one_leaf()
        return {
            US: _stepping(in_one_call, tx, *arrays),
            "Optax": _stepping(in_two_calls, tx, *arrays),
        }

    for name, tx in OPTIMIZERS.items():
        yield name, partial(build, tx)
        yield f"{name}, clipped", partial(build, optax.chain(optax.clip_by_global_norm(1.0), tx))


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

    def build(half, full, shape=-1):
        arrays = [x.reshape(shape) for x in _one_leaf()]
        return {
            US: _stepping(rounded, half, *(x.astype(jnp.bfloat16) for x in arrays)),
            "float32": _stepping(in_one_call, full, *arrays, agrees=False),
        }

    adam, adamw = OPTIMIZERS["ja.adam"], OPTIMIZERS["optax.adamw"]
    yield "ja.adam", partial(build, adam, adam)
    yield "ja.adam, a matrix", partial(build, adam, adam, (settings.size(4096), -1))
    yield "ja.adam, bfloat16 slots", partial(build, ja.adam(RATE, state_dtype=jnp.bfloat16), adam)
    yield "optax.adamw", partial(build, adamw, adamw)


def _model():
    """The 196 leaves of a 12-layer transformer of width 256, and their gradients."""
    width = settings.size(256)
    attention = [(width, width), (width,)] * 4
    layer = [*attention, (width, 4 * width), (4 * width,), (4 * width, width), *[(width,)] * 5]
    shapes = [(32 * width, width), (2 * width, width), *layer * 12, (width,), (width,)]
    return [[values(shape, seed=seed) for shape in shapes] for seed in range(2)]


def tree():
    """`apply_gradients` on a model's 196 leaves, 12 million float32"""

    def step(ours, theirs, in_tensorflow):
        arrays = _model()
        return {
            US: _stepping(in_one_call, ours, *arrays),
            "Optax": _stepping(in_two_calls, theirs, *arrays),
            "TensorFlow": in_tensorflow and peers.tf_tree(in_tensorflow, RATE, *arrays),
        }

    def compile_time(ours, theirs):
        params, grads = _model()
        return {
            name: compiling(partial(how, tx), (params, jax.eval_shape(tx.init, params)), grads)
            for name, how, tx in [(US, in_one_call, ours), ("Optax", in_two_calls, theirs)]
        }

    for name, theirs, in_tensorflow in [
        ("optax.adamw", OPTIMIZERS["optax.adamw"], None),
        ("ja.adam", NAMESAKES["adam"], "AdamOptimizer"),
    ]:
        yield f"{name}, step", partial(step, OPTIMIZERS[name], theirs, in_tensorflow)
        yield f"{name}, trace and compile", partial(compile_time, OPTIMIZERS[name], theirs)
