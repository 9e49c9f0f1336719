"""Puts the steps of a Keras model under `jit`, through Keras's public attributes alone.

Keras builds `train_function` around `train_step`, and compiles it unless `run_eagerly` is set. So
it is asked for an eager function around a step that is already compiled. Keras still feeds that
step, and keeps its results in the model's variables, which it does without reading them.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from .._calls.leaves import is_keras_model, keras_state
from .._core import checks
from .advice import Adviser
from .jitted import jit

Model = TypeVar("Model")

_NOT_COMPILED = (
    "the Keras model trains densely, because it has `run_eagerly=True` or `jit_compile=False`. "
    "Pass `jit_compile=True` to its `compile`, and leave out `run_eagerly`."
)


def jit_keras(model: Model, /, *, strict: bool = False) -> Model:
    """Makes a Keras 3 model on JAX train under `jit`, with Keras's own optimizers.

    `fit` and `train_on_batch` then compute only the rows of a table that a batch uses, also with
    Adam and AdamW, and `evaluate` looks rows up without a pass over the table. Whatever else reads
    the weights or the optimizer's variables finds them up to date.

    Call it before or after `compile`. It changes this object alone, so a model that is saved,
    pickled or cloned is plain Keras.

    Args:
        model: A `keras.Model`.
        strict: Raise a `ValueError` in place of each warning that a table costs a pass.

    Returns:
        The same model.

    Examples:
        ```python
        model.compile(keras.optimizers.AdamW(1e-3), "mse")
        ja.jit_keras(model).fit(x, y)
        ```
    """
    strict = checks.flag("jit_keras", "strict", strict)
    _check(model)
    for phase in "train", "test":
        maker = partial(_make_function, model, phase, strict, Adviser(strict))
        setattr(model, f"make_{phase}_function", maker)
        setattr(model, f"{phase}_function", None)
    return model


def _check(model: Any) -> None:
    if not is_keras_model(model):
        found = f"{type(model).__module__}.{type(model).__qualname__}".removeprefix("builtins.")
        raise TypeError(checks.must("jit_keras", "model", "be a `keras.Model` of Keras 3", found))
    config = sys.modules["keras"].config
    if config.backend() != "jax":
        raise ValueError(
            f"jit_keras: Keras must run on JAX, got the back end {config.backend()!r}. "
            "Set `KERAS_BACKEND=jax` before importing Keras."
        )
    if hasattr(config, "is_nnx_enabled") and config.is_nnx_enabled():
        raise ValueError(
            "jit_keras: Keras must not be in its NNX mode. Set `KERAS_NNX_ENABLED=false`, or "
            "write the step yourself and put it under `ja.jit`."
        )


def _make_function(
    model: Any, phase: str, strict: bool, adviser: Adviser, force: bool = False
) -> None:
    """Stands for the model's `make_train_function` or `make_test_function`, by the `phase`."""
    if getattr(model, f"{phase}_function") is not None and not force:
        return
    make_as_keras_does = partial(getattr(type(model), f"make_{phase}_function"), model, force)
    if model.run_eagerly or not model.jit_compile:
        if phase == "train":
            adviser.advise(_NOT_COMPILED)
        make_as_keras_does()
        return
    step = getattr(model, f"{phase}_step")
    jitted = jit(step, strict=strict, donate_argnums=0, out_shardings=_shardings(model, phase))
    with _eager_around(model, f"{phase}_step", jitted):
        make_as_keras_does()


def _shardings(model: Any, phase: str) -> Any:
    """Under a distribution, a step returns its logs and then each variable split as it was."""
    if sys.modules["keras"].distribution.distribution() is None:
        return None
    groups = keras_state(model, with_optimizer=phase == "train")
    shardings: list[Any] = [[x.value.sharding for x in group] for group in groups]
    if phase == "test":
        shardings[0] = None  # The weights come back as they are. To place a table would read it.
    return None, tuple(shardings)


@contextmanager
def _eager_around(model: Any, name: str, step: Any) -> Iterator[None]:
    """A block in which the model runs eagerly, and has this `step` as its method of that name."""
    attributes = vars(model)
    own_step = attributes.get(name)
    attributes[name], model.run_eagerly = step, True
    try:
        yield
    finally:
        model.run_eagerly = False
        if own_step is None:
            del attributes[name]
        else:
            attributes[name] = own_step
