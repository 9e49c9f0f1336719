"""Which transform continues each optimizer, and where its arguments and slots come from."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import optax

from .._optimizers.adadelta import adadelta
from .._optimizers.adafactor import adafactor
from .._optimizers.adagrad import adagrad
from .._optimizers.adagrad_da import adagrad_da
from .._optimizers.adam import adam, adamax
from .._optimizers.ftrl import ftrl
from .._optimizers.gradient_descent import gradient_descent
from .._optimizers.keras_variants import add_epsilon, keras2_adam, keras_adagrad
from .._optimizers.lamb import lamb
from .._optimizers.legacy_rmsprop import legacy_rmsprop
from .._optimizers.lion import lion
from .._optimizers.momentum import keras_momentum, momentum
from .._optimizers.nadam import nadam, restore_product
from .._optimizers.proximal import proximal_adagrad, proximal_gradient_descent
from .._optimizers.rmsprop import rmsprop


class Recipe(NamedTuple):
    """How to convert one optimizer. In each mapping, keys are our names and values TensorFlow's.

    Attributes:
        factory: Makes the transform from the learning rate and `arguments`.
        arguments: The setting for each argument: a key of Keras's config, or a v1 attribute.
        slots: The optimizer's slot for each field of the state.
        scalars: The optimizer's attribute for each field that all variables share.
        adjust: Finishes the carried state, given the factory's arguments.
    """

    factory: Callable[..., optax.GradientTransformation]
    arguments: Mapping[str, str] = {}
    slots: Mapping[str, str] = {}
    scalars: Mapping[str, str] = {}
    adjust: Callable[..., Any] = lambda state, **arguments: state


class Generation(NamedTuple):
    """One generation of optimizers.

    Attributes:
        title: Tells it apart from the other generations.
        recipes: A recipe for each class, and a second one where momentum changes the transform.
        options: The settings that all of its classes have.
    """

    title: str
    recipes: Mapping[str, Recipe]
    options: tuple[str, ...] = ()

    @property
    def classes(self) -> list[str]:
        """The names of the classes that convert."""
        return [name for name in self.recipes if " " not in name]

    def recipe(self, name: str, has_momentum: Callable[[], Any]) -> Recipe:
        """The recipe for a class. `has_momentum` is called only if the class has two recipes."""
        variant = f"{name} with momentum"
        return self.recipes[variant if variant in self.recipes and has_momentum() else name]


_V1_PENALTIES = dict(l1="_l1_regularization_strength", l2="_l2_regularization_strength")

_V1 = {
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

# Every generation of Keras uses these names.
_MOMENTUM = dict(momentum="momentum", nesterov="nesterov")
_ADAGRAD = dict(initial_accumulator_value="initial_accumulator_value", eps="epsilon")
_ADADELTA = dict(rho="rho", eps="epsilon")
_BETAS = dict(b1="beta_1", b2="beta_2", eps="epsilon")
_ADAM = dict(_BETAS, amsgrad="amsgrad")
_LION = dict(b1="beta_1", b2="beta_2")
_ADAFACTOR = dict(
    b2_decay="beta_2_decay", eps1="epsilon_1", eps2="epsilon_2", clip_threshold="clip_threshold"
)
_RMSPROP = dict(decay="rho", eps="epsilon", centered="centered")
_FTRL = dict(
    lr_power="learning_rate_power",
    initial_accumulator_value="initial_accumulator_value",
    l1="l1_regularization_strength",
    l2="l2_regularization_strength",
    l2_shrinkage="l2_shrinkage_regularization_strength",
    beta="beta",
)

_keras_rmsprop = partial(rmsprop, initial_scale=0.0)

_LEGACY = {
    "SGD": Recipe(gradient_descent),
    "SGD with momentum": Recipe(keras_momentum, _MOMENTUM, dict(accum="momentum")),
    "Adagrad": Recipe(adagrad, _ADAGRAD, dict(accum="accumulator")),
    "Adadelta": Recipe(adadelta, _ADADELTA, dict(accum="accum_grad", accum_update="accum_var")),
    "Adam": Recipe(adam, _ADAM, dict(m="m", v="v", vhat="vhat")),
    "Adamax": Recipe(adamax, _BETAS, dict(m="m", v="v")),
    "Nadam": Recipe(
        nadam, dict(_BETAS, schedule_decay="decay"), dict(m="m", v="v"), dict(m_cache="_m_cache")
    ),
    "RMSprop": Recipe(legacy_rmsprop, _RMSPROP, dict(ms="rms", mg="mg")),
    "RMSprop with momentum": Recipe(
        _keras_rmsprop,
        dict(_RMSPROP, momentum="momentum"),
        dict(ms="rms", mom="momentum", mg="mg"),
    ),
    "Ftrl": Recipe(ftrl, _FTRL, dict(accum="accumulator", linear="linear")),
}

# In Keras 2 and 3, a slot is an attribute that lists one variable for each of the model's.
_MOMENTS = dict(m="_momentums", v="_velocities")
_ADAM_SLOTS = dict(_MOMENTS, vhat="_velocity_hats")

_KERAS = {
    "SGD": Recipe(gradient_descent),
    "SGD with momentum": Recipe(keras_momentum, _MOMENTUM, dict(accum="momentums")),
    "Adagrad": Recipe(keras_adagrad, _ADAGRAD, dict(accum="_accumulators"), adjust=add_epsilon),
    "Adadelta": Recipe(
        adadelta,
        _ADADELTA,
        dict(accum="_accumulated_grads", accum_update="_accumulated_delta_vars"),
    ),
    "Adam": Recipe(adam, _ADAM, _ADAM_SLOTS),
    "AdamW": Recipe(adam, _ADAM, _ADAM_SLOTS),  # `weight_decay` is an option of every class.
    "Adamax": Recipe(adamax, _BETAS, dict(m="_m", v="_u")),
    "Nadam": Recipe(nadam, _BETAS, _MOMENTS, dict(m_cache="_u_product"), restore_product),
    "RMSprop": Recipe(_keras_rmsprop, _RMSPROP, dict(ms="_velocities", mg="_average_gradients")),
    "RMSprop with momentum": Recipe(
        _keras_rmsprop,
        dict(_RMSPROP, momentum="momentum"),
        dict(ms="_velocities", mom="_momentums", mg="_average_gradients"),
    ),
    "Ftrl": Recipe(ftrl, _FTRL, dict(accum="_accumulators", linear="_linears")),
    "Lion": Recipe(lion, _LION, dict(m="_momentums")),
    "Adafactor": Recipe(adafactor, _ADAFACTOR, dict(r="_r", c="_c", v="_v")),
}

_KERAS_3 = _KERAS | {"Lamb": Recipe(lamb, _BETAS, _MOMENTS)}

_KERAS_2 = _KERAS | {
    "Adam": Recipe(keras2_adam, dict(_ADAM, adaptive_eps="adaptive_epsilon"), _ADAM_SLOTS),
    "Lion": Recipe(lion, _LION, dict(m="momentums")),
}

CLIPS = "clipnorm", "global_clipnorm", "clipvalue"
_AVERAGE = "use_ema", "ema_momentum", "ema_overwrite_frequency"

V1 = Generation("v1", _V1)
LEGACY = Generation("legacy", _LEGACY, (*CLIPS, "decay"))
KERAS_2 = Generation("Keras 2", _KERAS_2, (*CLIPS, "weight_decay", *_AVERAGE))
KERAS_3 = Generation(
    "Keras 3", _KERAS_3, (*KERAS_2.options, "gradient_accumulation_steps", "loss_scale_factor")
)
