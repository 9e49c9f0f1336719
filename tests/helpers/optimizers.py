"""The table of transforms, each with the TensorFlow optimizer or op that it follows."""

import math
from dataclasses import dataclass, field

import jax
import numpy as np
import optax

import jaxapply as ja


@dataclass(frozen=True, eq=False)
class Optimizer:
    """A factory with options, and its witness: a v1 class, or an op where v1 has no such class.

    An op's slots start at 0 or at `starts`, and its settings may be functions of the step.
    """

    name: str
    witness: str
    theirs: dict = field(default_factory=dict)
    ours: dict = field(default_factory=dict)
    starts: dict = field(default_factory=dict)

    def __str__(self):
        return ",".join([self.name, *self.ours])

    @property
    def factory(self):
        return getattr(ja, self.name)

    def __call__(self, learning_rate=0.01, **options):
        if self.name.startswith("scale_by"):
            rate = optax.scale_by_learning_rate(learning_rate)
            return optax.chain(self.factory(**self.ours | options), rate)
        return self.factory(learning_rate, **self.ours | options)


V1_PENALTIES = {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.1}
PENALTIES = {"l1": 0.01, "l2": 0.1}
ADAM = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
SIGN = {"sign_decay": 1.0, "beta": 0.9}

DEFAULTS = [
    Optimizer("gradient_descent", "GradientDescentOptimizer"),
    Optimizer("proximal_gradient_descent", "ProximalGradientDescentOptimizer"),
    Optimizer("momentum", "MomentumOptimizer", {"momentum": 0.9}),
    Optimizer("keras_momentum", "ResourceApplyKerasMomentum", {"momentum": 0.9}),
    Optimizer("adagrad", "AdagradOptimizer"),
    Optimizer("proximal_adagrad", "ProximalAdagradOptimizer"),
    Optimizer("adagrad_da", "AdagradDAOptimizer"),
    Optimizer("adadelta", "AdadeltaOptimizer"),
    Optimizer("rmsprop", "RMSPropOptimizer"),
    Optimizer("ftrl", "FtrlOptimizer"),
    Optimizer("adam", "AdamOptimizer"),
    Optimizer("adamax", "ResourceApplyAdaMax", ADAM),
    Optimizer("add_sign", "ResourceApplyAddSign", {**SIGN, "alpha": 1.0}),
    Optimizer("power_sign", "ResourceApplyPowerSign", {**SIGN, "logbase": 1.0}),
]
VARIANTS = [
    Optimizer(
        "proximal_gradient_descent", "ProximalGradientDescentOptimizer", V1_PENALTIES, PENALTIES
    ),
    Optimizer("proximal_adagrad", "ProximalAdagradOptimizer", V1_PENALTIES, PENALTIES),
    Optimizer("adagrad_da", "AdagradDAOptimizer", V1_PENALTIES, PENALTIES),
    Optimizer(
        "momentum", "MomentumOptimizer", {"momentum": 0.9, "use_nesterov": True}, {"nesterov": True}
    ),
    Optimizer(
        "adagrad",
        "ResourceApplyAdagradV2",
        {"epsilon": 1e-7},
        {"initial_accumulator_value": 0, "eps": 1e-7},
    ),
    Optimizer("rmsprop", "RMSPropOptimizer", *[{"centered": True, "momentum": 0.5}] * 2),
    Optimizer(
        "ftrl",
        "FtrlOptimizer",
        {
            **V1_PENALTIES,
            "l2_shrinkage_regularization_strength": 0.2,
            "beta": 0.3,
            "learning_rate_power": -0.4,
        },
        {**PENALTIES, "l2_shrinkage": 0.2, "beta": 0.3, "lr_power": -0.4},
    ),
    Optimizer(
        "ftrl",
        "ResourceApplyFtrl",
        {**PENALTIES, "lr_power": -0.5, "multiply_linear_by_lr": True},
        {**PENALTIES, "initial_accumulator_value": 0, "multiply_linear_by_lr": True},
    ),
    Optimizer("adam", "ResourceApplyAdam", {**ADAM, "use_nesterov": True}, {"nesterov": True}),
    Optimizer("adam", "ResourceApplyAdamWithAmsgrad", ADAM, {"amsgrad": True}),
]
ALL = DEFAULTS + VARIANTS

# The arguments that `ALL` leaves at their defaults. These change numbers and not the program, so
# they are compared with TensorFlow and spared the contracts.
V1_START = {"initial_accumulator_value": 0.02}
BETAS = {"beta1": 0.7, "beta2": 0.95, "epsilon": 1e-3}, {"b1": 0.7, "b2": 0.95, "eps": 1e-3}
ADD_SIGN = (
    {"alpha": 1.5, "beta": 0.6, "sign_decay": lambda count: max(1 - count / 80, 0.0)},
    {"alpha": 1.5, "beta": 0.6, "sign_decay": ja.linear_sign_decay(80)},
)
POWER_SIGN = (
    {"logbase": math.log(2), "beta": 0.6, "sign_decay": lambda count: math.cos(count / 50) ** 2},
    {"base": 2.0, "beta": 0.6, "sign_decay": ja.cosine_sign_decay(100, 2 / math.pi)},
)
TUNED = [
    Optimizer("momentum", "MomentumOptimizer", *[{"momentum": 0.6}] * 2),
    Optimizer(
        "keras_momentum",
        "ResourceApplyKerasMomentum",
        {"momentum": 0.6, "use_nesterov": True},
        {"momentum": 0.6, "nesterov": True},
    ),
    Optimizer("proximal_adagrad", "ProximalAdagradOptimizer", V1_START, V1_START),
    Optimizer(
        "adagrad_da",
        "AdagradDAOptimizer",
        {"initial_gradient_squared_accumulator_value": 0.02},
        V1_START,
    ),
    Optimizer(
        "adadelta", "AdadeltaOptimizer", {"rho": 0.7, "epsilon": 1e-3}, {"rho": 0.7, "eps": 1e-3}
    ),
    Optimizer(
        "rmsprop",
        "ResourceApplyRMSProp",
        {"rho": 0.7, "momentum": 0.0, "epsilon": 1e-3},
        {"decay": 0.7, "eps": 1e-3, "initial_scale": 0.3},
        {"ms": 0.3},
    ),
    Optimizer("adam", "AdamOptimizer", *BETAS),
    Optimizer("adamax", "ResourceApplyAdaMax", *BETAS),
    Optimizer("add_sign", "ResourceApplyAddSign", *ADD_SIGN),
    Optimizer("scale_by_add_sign", "ResourceApplyAddSign", *ADD_SIGN),
    Optimizer("scale_by_add_sign", "ResourceApplyAddSign", {**SIGN, "alpha": 1.0}),
    Optimizer("power_sign", "ResourceApplyPowerSign", *POWER_SIGN),
    Optimizer("scale_by_power_sign", "ResourceApplyPowerSign", *POWER_SIGN),
    Optimizer("scale_by_power_sign", "ResourceApplyPowerSign", {**SIGN, "logbase": 1.0}),
]
WITNESSED = ALL + TUNED

# One column for each size of gradient. Weights start near 0, where small steps still show.
SCALES = np.float32([1e-6, 1e-4, 1e-2, 1])
GRADIENTS = np.float32(np.random.RandomState(0).normal(0.3, 1, (100, 4, 4))) * SCALES
START = GRADIENTS[-1] / 100


def step(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train(tx, params, gradients):
    """The parameters and state after one step on each of the stacked `gradients`."""
    start = params, tx.init(params)
    return jax.lax.scan(lambda carry, grads: (step(tx, *carry, grads), None), start, gradients)[0]
