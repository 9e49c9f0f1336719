"""The optimizers to convert, and a small run of each in TensorFlow and in JAX."""

import re
from functools import partial

import jax
import numpy as np
import optax
import pytest

import jaxapply as ja

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
tf_keras = pytest.importorskip("tf_keras")

v1, legacy = tf.compat.v1.train, tf_keras.optimizers.legacy
k2, k3 = tf_keras.optimizers, keras.optimizers
SHAPES = {"bias": (3,), "table": (6, 2)}
START = {name: np.random.default_rng(0).normal(size=shape) for name, shape in SHAPES.items()}
TARGETS = {name: np.random.default_rng(1).normal(size=(97, *s)) for name, s in SHAPES.items()}


def adagrad_da(rate):
    step = tf.Variable(0, dtype=tf.int64, trainable=False)
    return v1.AdagradDAOptimizer(rate, step, 0.2, 0.01, 0.02)


def without_decay_on_bias(make):
    optimizer = make(0.05, weight_decay=0.3)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


# No value is a default, and epsilon is large, so that a misplaced one shows.
PENALTIES = dict(l1_regularization_strength=0.05, l2_regularization_strength=0.1)
FTRL = dict(
    PENALTIES,
    learning_rate_power=-0.4,
    initial_accumulator_value=0.3,
    l2_shrinkage_regularization_strength=0.02,
    beta=0.5,
)
BETAS = dict(beta_1=0.8, beta_2=0.95, epsilon=0.01)
RMS = dict(rho=0.8, epsilon=0.01)
EVERY_KERAS = {
    "SGD": {},
    "SGD momentum": dict(momentum=0.8),
    "SGD nesterov": dict(momentum=0.8, nesterov=True),
    "Adagrad": dict(initial_accumulator_value=0.3, epsilon=0.05),
    "Adadelta": RMS,
    "Adam": BETAS,
    "Adam amsgrad": dict(BETAS, amsgrad=True),
    "Adamax": BETAS,
    "RMSprop": RMS,
    "RMSprop centered": dict(RMS, centered=True),
    "RMSprop momentum": dict(RMS, momentum=0.5),
    "RMSprop centered momentum": dict(RMS, momentum=0.5, centered=True),
    "Ftrl": FTRL,
}
NEWER_KERAS = EVERY_KERAS | {
    "Nadam": BETAS,
    "Lion": dict(beta_1=0.7, beta_2=0.9),
    "Adafactor": dict(beta_2_decay=-0.6, epsilon_1=0.01, epsilon_2=0.6, clip_threshold=0.9),
}
FAMILIES = {
    "legacy": (legacy, EVERY_KERAS),
    "keras2": (k2, NEWER_KERAS),
    "keras": (k3, NEWER_KERAS | {"Lamb": BETAS}),
}
PLAIN = {
    "v1 GradientDescent": partial(v1.GradientDescentOptimizer, 0.05),
    "v1 ProximalGradientDescent": partial(v1.ProximalGradientDescentOptimizer, 0.05, **PENALTIES),
    "v1 Momentum": partial(v1.MomentumOptimizer, 0.05, 0.8),
    "v1 Momentum nesterov": partial(v1.MomentumOptimizer, 0.05, 0.8, use_nesterov=True),
    "v1 Adagrad": partial(v1.AdagradOptimizer, 0.05, 0.3),
    "v1 ProximalAdagrad": partial(v1.ProximalAdagradOptimizer, 0.05, 0.3, **PENALTIES),
    "v1 AdagradDA": partial(adagrad_da, 0.5),
    "v1 Adadelta": partial(v1.AdadeltaOptimizer, 0.5, 0.8, 0.01),
    "v1 Adam": partial(v1.AdamOptimizer, 0.05, 0.8, 0.95, 0.01),
    "v1 RMSProp": partial(v1.RMSPropOptimizer, 0.05, 0.8, 0.5, 0.01),
    "v1 RMSProp centered": partial(v1.RMSPropOptimizer, 0.05, 0.8, 0.5, 0.01, centered=True),
    "v1 Ftrl": partial(v1.FtrlOptimizer, 0.05, **FTRL),
    "legacy Nadam": partial(legacy.Nadam, 0.05, schedule_decay=0.5, **BETAS),
    **{
        f"{family} {name}": partial(getattr(module, name.split()[0]), 0.05, **options)
        for family, (module, classes) in FAMILIES.items()
        for name, options in classes.items()
    },
}
FORMULAS = {x: make for x, make in PLAIN.items() if not re.search("nesterov|amsgrad|centered", x)}
CASES = PLAIN | {
    "v1 Adam without beta1": partial(v1.AdamOptimizer, 0.05, 0.0),
    "v1 tensor rate": lambda: v1.MomentumOptimizer(tf.constant(0.05), tf.constant(0.8)),
    "v1 variable rate": lambda: v1.AdagradOptimizer(tf.Variable(0.05)),
    "legacy decay": partial(legacy.Adam, 0.05, decay=0.1),
    "legacy Ftrl decay": partial(legacy.Ftrl, 0.05, decay=0.1, **FTRL),
    "legacy clipvalue clipnorm": partial(legacy.SGD, 0.05, clipvalue=0.3, clipnorm=0.6),
    "legacy clipvalue global": partial(legacy.Adam, 0.05, clipvalue=0.3, global_clipnorm=0.9),
    "keras clipvalue": partial(k3.SGD, 0.05, clipvalue=0.3),
    "keras clipnorm": partial(k3.SGD, 0.05, clipnorm=0.6),
    "keras clipnorm zero": partial(k3.SGD, 0.05, clipnorm=0.0),
    "keras AdamW": partial(k3.AdamW, 0.05, 0.3, global_clipnorm=0.9),
    "keras AdamW excluding": partial(without_decay_on_bias, k3.AdamW),
    "keras Ftrl weight_decay": partial(k3.Ftrl, 0.05, weight_decay=0.3, **FTRL),
    "keras Lamb excluding": partial(without_decay_on_bias, k3.Lamb),
    "keras Adafactor weight_decay": partial(
        k3.Adafactor, 0.3, weight_decay=0.1, relative_step=False
    ),
    "keras Adagrad from zero": partial(k3.Adagrad, 0.05, 0.0, 0.05),
    "keras2 Adam adaptive_epsilon": partial(k2.Adam, 0.05, adaptive_epsilon=True, **BETAS),
    "keras2 AdamW": partial(k2.AdamW, 0.05, 0.3, amsgrad=True, global_clipnorm=0.9),
    "keras2 AdamW excluding": partial(without_decay_on_bias, k2.AdamW),
    "keras2 Lion weight_decay": partial(k2.Lion, 0.05, weight_decay=0.3),
    "keras2 clipnorm clipvalue": partial(k2.SGD, 0.05, clipnorm=0.6, clipvalue=0.1),
}
SCHEDULE = optax.exponential_decay(0.1, 10, 0.5)


def gradient(weights, step):
    """Of a bowl that moves at each step, for arrays of NumPy or JAX."""
    targets = jax.tree.map(lambda x: x[step % 97], TARGETS)
    return jax.tree.map(lambda w, t: 0.3 * (w - t.astype(w.dtype)), weights, targets)


class Run:
    """Two variables and an optimizer in eager TensorFlow."""

    def __init__(self, make, dtype="float32"):
        self.optimizer = make()
        variable = keras.Variable if isinstance(self.optimizer, k3.Optimizer) else tf.Variable
        self.variables = {
            name: variable(x.astype(dtype), dtype=dtype, name=name) for name, x in START.items()
        }

    def weights(self):
        return {name: x.numpy() for name, x in self.variables.items()}

    def apply(self, grads):
        self.optimizer.apply_gradients([(grads[name], x) for name, x in self.variables.items()])
        if isinstance(self.optimizer, v1.AdagradDAOptimizer):
            self.optimizer._global_step.assign_add(1)

    def train(self, first, steps, apply=None):
        slow = isinstance(self.optimizer, (k2.Optimizer, k3.Optimizer)) and steps >= 50
        # Keras 2's Nadam counts in Python, and so takes other steps in a graph.
        if slow and not apply and not isinstance(self.optimizer, k2.Nadam):
            apply = tf.function(self.apply, autograph=False)
        for step in range(first, first + steps):
            (apply or self.apply)(jax.tree.map(tf.constant, gradient(self.weights(), step)))
        return self

    def checkpoint(self):
        extra = {}
        if isinstance(self.optimizer, v1.AdagradDAOptimizer):
            extra["step"] = self.optimizer._global_step
        return tf.train.Checkpoint(optimizer=self.optimizer, **self.variables, **extra)

    def restore(self, path):
        if isinstance(self.optimizer, (k2.Optimizer, k3.Optimizer)):
            self.optimizer.build(list(self.variables.values()))
        self.checkpoint().read(path).expect_partial()
        return self

    def convert(self, **options):
        return ja.from_tensorflow(self.optimizer, self.variables, **options)


def train_jax(tx, params, state, first, steps=50):
    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for i in range(first, first + steps):
        params, state = step(params, state, gradient(jax.tree.map(np.array, params), i))
    return params


def gap(ours, theirs):
    return max(np.abs(np.asarray(ours[name]) - theirs[name]).max() for name in theirs)


def assert_continues(run, converted, first, steps=50, tolerance=1e-5):
    ours = train_jax(*converted, first, steps)
    assert gap(ours, run.train(first, steps).weights()) < tolerance
