"""Builds a transform from a serialized Keras optimizer, without Keras."""

import inspect
import reprlib
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import optax

from .._core import checks
from .._core.types import ScalarOrSchedule, Tree
from . import exclusions, table
from .plan import Plan
from .refusal import BY_HAND, refusal
from .schedules import SCHEDULES

OP = "from_keras_config"

_BETAS = dict(learning_rate=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-7)
_DEFAULTS: dict[str, dict[str, Any]] = {
    "SGD": dict(learning_rate=0.01, momentum=0.0, nesterov=False),
    "Adagrad": dict(learning_rate=0.001, initial_accumulator_value=0.1, epsilon=1e-7),
    "Adadelta": dict(learning_rate=0.001, rho=0.95, epsilon=1e-7),
    "Adam": dict(_BETAS, amsgrad=False),
    "AdamW": dict(_BETAS, amsgrad=False, weight_decay=0.004),
    "Adamax": _BETAS,
    "Nadam": _BETAS,
    "RMSprop": dict(learning_rate=0.001, rho=0.9, momentum=0.0, epsilon=1e-7, centered=False),
    "Ftrl": dict(
        learning_rate=0.001,
        learning_rate_power=-0.5,
        initial_accumulator_value=0.1,
        l1_regularization_strength=0.0,
        l2_regularization_strength=0.0,
        l2_shrinkage_regularization_strength=0.0,
        beta=0.0,
    ),
    "Lion": dict(learning_rate=0.001, beta_1=0.9, beta_2=0.99),
    "Lamb": _BETAS,
    "Adafactor": dict(
        learning_rate=0.001,
        beta_2_decay=-0.8,
        epsilon_1=1e-30,
        epsilon_2=0.001,
        clip_threshold=1.0,
        relative_step=True,
    ),
}
_OTHER_DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {
    (table.LEGACY.title, "Nadam"): dict(decay=0.004),
    (table.KERAS_2.title, "Adam"): dict(adaptive_epsilon=False),
    (table.KERAS_2.title, "Lion"): dict(learning_rate=0.0001),
}
# Keys that have no effect on the step.
_INERT = "name", "jit_compile", "is_legacy_optimizer"
_SCALING = "name", "dynamic", "initial_scale", "dynamic_growth_steps", "loss_scale", "ema_momentum"
# Keys in files from before TensorFlow 2, and what they were renamed to.
_RENAMED = {"lr": "learning_rate", "schedule_decay": "decay"}
_ENVELOPE = "module", "registered_name", "shared_object_id", "__passive_serialization__"

_SCALERS = "LossScaleOptimizer", "LossScaleOptimizerV3"
_REQUIRED = inspect.Parameter.empty


def from_keras_config(
    config: Mapping[str, Any], *, exclude_from_weight_decay: Tree = None
) -> optax.GradientTransformation:
    """The Optax transform that takes the same steps as a Keras optimizer.

    It needs neither TensorFlow nor Keras. To continue a run with its slots, use `from_tensorflow`.

    Args:
        config: The dict that `keras.optimizers.serialize` writes, in Keras 2 or 3. Missing keys
            take Keras's defaults. The learning rate is a number, one of Keras's built-in schedules
            in serialized form, or an Optax schedule.
        exclude_from_weight_decay: The parameters that do not decay, which Keras leaves out of a
            config. Pass regular expressions to search for in paths such as `dense/bias`, or a tree
            like the parameters' that holds True for each of them.

    Raises:
        TypeError: `config` is not such a dict, or a setting is not a number.
        ValueError: A class or a key is unknown, or an option cannot be reproduced.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx = ja.from_keras_config({"class_name": "SGD", "config": {"learning_rate": 0.5}})
        >>> updates, opt_state = tx.update(jnp.array([1.0, 2.0]), tx.init(jnp.zeros(2)))
        >>> print(updates)
        [-0.5 -1. ]
    """
    where = "config"
    name, given = _open(where, config, [*_DEFAULTS, *_SCALERS], BY_HAND)
    if name in _SCALERS:
        where, config = "inner_optimizer", _inner_optimizer(name, given)
        name, given = _open(where, config, _DEFAULTS, BY_HAND)

    family = _family(name, config.get("module") or "", given)
    if family is table.LEGACY:
        given = _modernized(name, given)
    defaults = {key: 0.99 if key == "ema_momentum" else None for key in family.options}
    defaults |= _DEFAULTS[name]
    defaults |= _OTHER_DEFAULTS.get((family.title, name), {})
    settings = _complete(where, name, given, defaults, _INERT)
    rate = _rate(settings.pop("learning_rate"))
    settings = {key: _number(key, x, key in family.options) for key, x in settings.items()}
    clips = [key for key in table.CLIPS if settings[key] is not None]
    if family is table.KERAS_3 and len(clips) > 1:  # Keras refuses too. Only one would apply.
        remedy = "Keep one, and put the other in front with `optax.chain`"
        raise ValueError(refusal(OP, where, "clip in one way", " and ".join(clips), remedy))

    recipe = family.recipe(name, lambda: settings["momentum"])
    patterns, decays = exclusions.parse(OP, exclude_from_weight_decay)
    tx = Plan(OP, family, recipe, settings, decays, patterns).build(rate)
    return exclusions.checking(OP, tx, decays, patterns)


def _inner_optimizer(name: str, given: Mapping[str, Any]) -> Any:
    """The entry of the optimizer inside a `LossScaleOptimizer`."""
    # Older releases of Keras 3 wrote an optimizer's options for the wrapper too, all of them unset.
    given = {key: x for key, x in given.items() if x or key not in table.KERAS_3.options}
    if "optimizer" in given:  # The key up to TensorFlow 2.3.
        given["inner_optimizer"] = given.pop("optimizer")
    scaler = _complete("config", name, given, {"inner_optimizer": _REQUIRED}, _SCALING)
    return scaler["inner_optimizer"]


def _modernized(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A legacy optimizer's settings, as its class reads those of older releases."""
    settings = dict(given)
    for old, new in _RENAMED.items():
        if old in settings and (old == "lr" or name == "Nadam"):
            settings[new] = settings.pop(old)
    if "epsilon" in settings and settings["epsilon"] is None:
        del settings["epsilon"]
    return settings


def _open(
    where: str, entry: Any, classes: Collection[str], remedy: str
) -> tuple[str, dict[str, Any]]:
    """Returns an entry's class name and settings. It must name one of Keras's own `classes`."""
    given = entry.get("config", {}) if isinstance(entry, Mapping) else None
    if not isinstance(given, Mapping) or not isinstance(entry.get("class_name"), str):
        wanted = 'be a dict like {"class_name": ..., "config": {...}}'
        remedy = "Pass what Keras's `serialize` returns, through `json.loads` if it is text"
        raise TypeError(refusal(OP, where, wanted, reprlib.repr(entry), remedy))
    if stray := [key for key in entry if key not in ("class_name", "config", *_ENVELOPE)]:
        wanted = 'keep its settings under "config"'
        raise ValueError(refusal(OP, where, wanted, f"the key {stray[0]!r}", "Move it there"))

    name, module = entry["class_name"], entry.get("module")
    if "is_legacy_optimizer" in given and "module" not in entry:  # Keras 2's `.h5` files.
        name = name.removeprefix("Custom>")
    known = {x.lower(): x for x in classes}
    custom = not str(module).startswith(("keras.", "tf_keras.")) and (
        module or entry.get("registered_name")
    )
    if name.lower() not in known or custom:
        wanted = f"name one of Keras's own {', '.join(classes)}"
        received = f"the custom class {name}" if custom else name
        raise ValueError(refusal(OP, where, wanted, received, remedy))
    return known[name.lower()], dict(given)


def _family(name: str, module: str, given: Mapping[str, Any]) -> table.Generation:
    """The generation of Keras that wrote a config. If nothing tells, it is Keras 3."""
    if name not in table.KERAS_2.recipes:
        return table.KERAS_3
    if given.get("is_legacy_optimizer") is False or "jit_compile" in given:
        return table.KERAS_2
    legacy = "legacy" in module or (
        not module and not given.keys().isdisjoint({"decay", *_RENAMED})
    )
    if legacy and name in table.LEGACY.recipes:
        return table.LEGACY
    return table.KERAS_2 if module.startswith("tf_keras.") else table.KERAS_3


def _complete(
    where: str,
    name: str,
    given: Mapping[str, Any],
    defaults: Mapping[str, Any],
    inert: Collection[str],
) -> dict[str, Any]:
    """A value for each key of `defaults`. Of other keys, only `inert` ones may be given."""
    if unknown := [key for key in given if key not in defaults and key not in inert]:
        wanted = f"have only keys that {name} takes ({', '.join(defaults)})"
        received = ", ".join(map(repr, unknown))
        raise ValueError(refusal(OP, where, wanted, received, "Correct or remove what is unknown"))
    settings = {key: given.get(key, default) for key, default in defaults.items()}
    if missing := [key for key, x in settings.items() if x is _REQUIRED]:
        wanted, remedy = f"give {name} its {', '.join(missing)}", "Keras has no default, so add it"
        raise ValueError(refusal(OP, where, wanted, f"the keys {list(given)}", remedy))
    return settings


def _unwrap(value: Any) -> Any:
    """The content of a serialized array or tuple."""
    wrappers = "__numpy__", "__tensor__", "__tuple__"
    if isinstance(value, Mapping) and value.get("class_name") in wrappers:
        return value["items"] if "items" in value else value["config"]["value"]
    return value


def _number(key: str, value: Any, optional: bool = False) -> Any:
    value = _unwrap(value)
    if isinstance(value, (bool, np.bool_)) or (optional and value is None):
        return value
    return checks.scalar(OP, key, value)


def _rate(rate: Any) -> ScalarOrSchedule:
    remedy = "Put an Optax schedule under that key"
    if callable(rate) and not hasattr(rate, "get_config"):
        return rate
    if not callable(rate) and not isinstance(_unwrap(rate), Mapping):
        return _number("learning_rate", rate)

    name, given = _open("learning_rate", rate, SCHEDULES, remedy)
    _, *keywords = inspect.signature(SCHEDULES[name]).parameters.values()
    defaults = {keyword.name: keyword.default for keyword in keywords}
    settings = _complete("learning_rate", name, given, defaults, ("name",))
    if name == "PiecewiseConstantDecay":
        return partial(SCHEDULES[name], **_pieces(**settings))
    settings = {key: _number(key, x, defaults[key] is None) for key, x in settings.items()}
    for key in {"decay_steps", "first_decay_steps"} & set(settings):
        checks.scalar(OP, key, settings[key], checks.POSITIVE)
    return partial(SCHEDULES[name], **settings)


def _pieces(**lists: Any) -> dict[str, list[float]]:
    pieces = {
        key: [_number(key, x) for x in np.array(_unwrap(items), object, ndmin=1)]
        for key, items in lists.items()
    }
    if len(pieces["values"]) != len(pieces["boundaries"]) + 1:
        wanted, remedy = "be one longer than `boundaries`", "Give a rate for each interval"
        raise ValueError(refusal(OP, "values", wanted, pieces, remedy))
    return pieces
