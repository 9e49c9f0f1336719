"""Transforms with `apply_updates`, against Optax's namesakes and our own ops."""

import jax
import numpy as np
import optax

import jaxapply as ja
from tests.helpers import cases, optimizers

from . import ops, peers
from .race import US, Contender, donating, race, settings

# The op behind each transform, and the Optax optimizer that does the same work.
TWINS = {
    "gradient_descent": ("GradientDescent", optax.sgd(0.01)),
    "proximal_gradient_descent": ("ProximalGradientDescent", None),
    "momentum": ("Momentum", optax.sgd(0.01, 0.9)),
    "keras_momentum": ("KerasMomentum", optax.sgd(0.01, 0.9)),
    "adagrad": ("AdagradV2", optax.adagrad(0.01)),
    "proximal_adagrad": ("ProximalAdagrad", None),
    "adagrad_da": ("AdagradDA", None),
    "adadelta": ("Adadelta", optax.adadelta(0.01)),
    "rmsprop": ("RMSProp", optax.rmsprop(0.01, eps=1e-10, initial_scale=1, momentum=0.0)),
    "ftrl": ("FtrlV2", None),
    "adam": ("Adam", optax.adam(0.01)),
    "adamax": ("AdaMax", optax.adamax(0.01)),
    "add_sign": ("AddSign", None),
    "power_sign": ("PowerSign", None),
}
OTHER_FORMULA = {"adadelta", "adam"}


def _step(tx):
    return lambda state, grads: optimizers.step(tx, *state, grads)


def stepping(tx, params, grads, **options):
    return tx and donating(_step(tx), (params, tx.init(params)), grads, **options)


def transforms():
    """Transform and `apply_updates`, 2^24 float32"""
    shape = (settings.size(2**24),)
    for name, (op, namesake) in TWINS.items():
        case = ops.CASES["Apply" + op]
        state, operands = case.state(shape=shape), case.operands(shape=shape)
        arrays = state["var"], *operands.values()
        unchecked = {"result": None} if name in OTHER_FORMULA else {}
        contenders = {
            US: stepping(getattr(ja, name)(0.01), *arrays),
            "Optax": stepping(namesake, *arrays, **unchecked),
            "our op": Contender(ops.ours(case, state, operands).step),
        }
        yield race(f"`{name}`", contenders)


def _model():
    """The 196 leaves of a 12-layer transformer of width 256: 12 million weights."""
    width = settings.size(256)
    attention = [(width, width), (width,)] * 4
    layer = [*attention, (width, 4 * width), (4 * width,), (4 * width, width), *[(width,)] * 5]
    shapes = [(32 * width, width), (2 * width, width), *layer * 12, (width,), (width,)]
    random = np.random.RandomState(0)
    return [[cases.draw(random, shape, np.float32) for shape in shapes] for _ in range(2)]


def _tf_function(optimizer, params, grads):
    tf = peers.tf
    variables, grads = [tf.Variable(x) for x in params], [tf.constant(x) for x in grads]
    optimizer = getattr(tf.compat.v1.train, optimizer)(0.01)

    @tf.function(autograph=False)
    def step():
        optimizer.apply_gradients(zip(grads, variables, strict=True))

    return Contender(peers.waiting(step), variables[0].numpy)


def tree():
    """A model's 196 leaves, 12 million float32"""
    params, grads = _model()
    for name in "momentum", "adam", "ftrl":
        optimizer = next(x for x in optimizers.DEFAULTS if x.name == name)
        contenders = {
            US: stepping(optimizer(), params, grads),
            "Optax": stepping(TWINS[name][1], params, grads, result=None),
        }
        if peers.tf and name != "momentum":
            contenders["TensorFlow"] = _tf_function(optimizer.witness, params, grads)
        yield race(f"`{name}`, step", contenders)

    def compiling(tx):
        def step():
            jax.clear_caches()
            jax.jit(_step(tx), donate_argnums=0).lower(state, grads).compile()

        state = params, jax.eval_shape(tx.init, params)
        return Contender(step)

    for name in "momentum", "adam":
        contenders = {US: compiling(getattr(ja, name)(0.01)), "Optax": compiling(TWINS[name][1])}
        yield race(f"`{name}`, trace and compile", contenders)
