"""Which transform continues each optimizer, and where its arguments and slots come from."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .._optimizers.adadelta import adadelta
from .._optimizers.adagrad import adagrad
from .._optimizers.adagrad_da import adagrad_da
from .._optimizers.adam import adam, adamax
from .._optimizers.ftrl import ftrl
from .._optimizers.gradient_descent import gradient_descent
from .._optimizers.momentum import keras_momentum, momentum
from .._optimizers.proximal import proximal_adagrad, proximal_gradient_descent
from .._optimizers.rmsprop import rmsprop
from .transforms import keras_adagrad, legacy_nadam, legacy_rmsprop


class Recipe(NamedTuple):
    """One row of a table. Keys are our names and values are TensorFlow's.

    Attributes:
        factory: Makes the transform from the learning rate and `arguments`.
        arguments: The attribute of the optimizer that holds each argument.
        slots: The optimizer's slot for each field of the state.
        adjust: Finishes the carried state, given a function that reads a number by attribute.
    """

    factory: Callable[..., optax.GradientTransformation]
    arguments: Mapping[str, str] = {}
    slots: Mapping[str, str] = {}
    adjust: Callable[[Any, Callable[[str], Any]], Any] = lambda state, read: state


def _add_epsilon(state: Any, read: Callable[[str], Any]) -> Any:
    epsilon = read("epsilon")
    return state._replace(accum=jax.tree.map(lambda accum: accum + epsilon, state.accum))


def _carry_m_cache(state: Any, read: Callable[[str], Any]) -> Any:
    return state._replace(m_cache=jnp.full_like(state.m_cache, read("_m_cache")))


_V1_PENALTIES = dict(l1="_l1_regularization_strength", l2="_l2_regularization_strength")

V1 = {
    "GradientDescentOptimizer": Recipe(gradient_descent),
    "ProximalGradientDescentOptimizer": Recipe(proximal_gradient_descent, _V1_PENALTIES),
    "MomentumOptimizer": Recipe(
        momentum,
        dict(momentum="_momentum", nesterov="_use_nesterov"),
        dict(accum="momentum"),
    ),
    "AdagradOptimizer": Recipe(
        adagrad,
        dict(initial_accumulator_value="_initial_accumulator_value"),
        dict(accum="accumulator"),
    ),
    "ProximalAdagradOptimizer": Recipe(
        proximal_adagrad,
        dict(_V1_PENALTIES, initial_accumulator_value="_initial_accumulator_value"),
        dict(accum="accumulator"),
    ),
    "AdagradDAOptimizer": Recipe(
        adagrad_da,
        dict(
            _V1_PENALTIES, initial_accumulator_value="_initial_gradient_squared_accumulator_value"
        ),
        dict(
            gradient_accumulator="gradient_accumulator",
            gradient_squared_accumulator="gradient_squared_accumulator",
        ),
    ),
    "AdadeltaOptimizer": Recipe(
        adadelta,
        dict(rho="_rho", eps="_epsilon"),
        dict(accum="accum", accum_update="accum_update"),
    ),
    "AdamOptimizer": Recipe(
        adam,
        dict(b1="_beta1", b2="_beta2", eps="_epsilon"),
        dict(m="m", v="v"),
    ),
    "RMSPropOptimizer": Recipe(
        rmsprop,
        dict(decay="_decay", momentum="_momentum", eps="_epsilon", centered="_centered"),
        dict(ms="rms", mom="momentum", mg="mg"),
    ),
    "FtrlOptimizer": Recipe(
        ftrl,
        dict(
            _V1_PENALTIES,
            lr_power="_learning_rate_power",
            initial_accumulator_value="_initial_accumulator_value",
            l2_shrinkage="_l2_shrinkage_regularization_strength",
            beta="_beta",
        ),
        dict(accum="accum", linear="linear"),
    ),
}

# Both generations of Keras use these names.
_MOMENTUM = dict(momentum="momentum", nesterov="nesterov")
_ADADELTA = dict(rho="rho", eps="epsilon")
_BETAS = dict(b1="beta_1", b2="beta_2", eps="epsilon")
_RMSPROP = dict(decay="rho", eps="epsilon", centered="centered")
_FTRL = dict(
    lr_power="learning_rate_power",
    l1="l1_regularization_strength",
    l2="l2_regularization_strength",
    beta="beta",
)

LEGACY = {
    "SGD": Recipe(gradient_descent),
    "SGD with momentum": Recipe(keras_momentum, _MOMENTUM, dict(accum="momentum")),
    "Adagrad": Recipe(
        adagrad,
        dict(initial_accumulator_value="_initial_accumulator_value", eps="epsilon"),
        dict(accum="accumulator"),
    ),
    "Adadelta": Recipe(adadelta, _ADADELTA, dict(accum="accum_grad", accum_update="accum_var")),
    "Adam": Recipe(adam, dict(_BETAS, amsgrad="amsgrad"), dict(m="m", v="v", vhat="vhat")),
    "Adamax": Recipe(adamax, _BETAS, dict(m="m", v="v")),
    "Nadam": Recipe(
        legacy_nadam,
        dict(_BETAS, schedule_decay="_initial_decay"),
        dict(m="m", v="v"),
        _carry_m_cache,
    ),
    "RMSprop": Recipe(legacy_rmsprop, _RMSPROP, dict(ms="rms", mg="mg")),
    "RMSprop with momentum": Recipe(
        partial(rmsprop, initial_scale=0.0),
        dict(_RMSPROP, momentum="momentum"),
        dict(ms="rms", mom="momentum", mg="mg"),
    ),
    "Ftrl": Recipe(
        ftrl,
        dict(
            _FTRL,
            initial_accumulator_value="_initial_accumulator_value",
            l2_shrinkage="_l2_shrinkage_regularization_strength",
        ),
        dict(accum="accumulator", linear="linear"),
    ),
}

# A Keras 3 slot is an attribute that lists one variable for each of the model's. AdamW is a
# subclass of Adam that only switches weight decay on.
KERAS = {
    "SGD": Recipe(gradient_descent),
    "SGD with momentum": Recipe(keras_momentum, _MOMENTUM, dict(accum="momentums")),
    "Adagrad": Recipe(
        keras_adagrad,
        dict(initial_accumulator_value="initial_accumulator_value", eps="epsilon"),
        dict(accum="_accumulators"),
        _add_epsilon,
    ),
    "Adadelta": Recipe(
        adadelta,
        _ADADELTA,
        dict(accum="_accumulated_grads", accum_update="_accumulated_delta_vars"),
    ),
    "Adam": Recipe(
        adam,
        dict(_BETAS, amsgrad="amsgrad"),
        dict(m="_momentums", v="_velocities", vhat="_velocity_hats"),
    ),
    "Adamax": Recipe(adamax, _BETAS, dict(m="_m", v="_u")),
    "RMSprop": Recipe(
        partial(rmsprop, initial_scale=0.0),
        _RMSPROP,
        dict(ms="_velocities", mg="_average_gradients"),
    ),
    "RMSprop with momentum": Recipe(
        partial(rmsprop, initial_scale=0.0),
        dict(_RMSPROP, momentum="momentum"),
        dict(ms="_velocities", mom="_momentums", mg="_average_gradients"),
    ),
    "Ftrl": Recipe(
        ftrl,
        dict(
            _FTRL,
            initial_accumulator_value="initial_accumulator_value",
            l2_shrinkage="l2_shrinkage_regularization_strength",
        ),
        dict(accum="_accumulators", linear="_linears"),
    ),
}
