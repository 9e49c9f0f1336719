"""The ops of `tf.raw_ops`, with the same names, keywords and defaults. They update `Ref`s in place.

Arguments are keyword-only. The ops with `Resource` or `VariableOp` in their name return None, and
the others return the `Ref` that they updated. Both counting ops return the old count instead.
`use_locking` and `name` are accepted and do nothing.

Examples:
    >>> var = ja.Ref([1.0, 2.0])
    >>> ja.raw_ops.ResourceApplyGradientDescent(var=var, alpha=0.5, delta=[1.0, 1.0])
    >>> ja.raw_ops.AssignAdd(ref=var, value=[1.0, 1.0])
    Ref([1.5, 2.5], dtype=float32)
"""

from jax import Array

from . import _state_ops as state
from ._optimizers import (
    adadelta,
    adagrad,
    adagrad_da,
    adam,
    ftrl,
    gradient_descent,
    momentum,
    proximal,
    rmsprop,
    sign,
)
from ._ref import Ref
from ._ref.raw import assign, count, scatter, training

# Editors and type checkers read raw_ops.pyi. To renew it, run tests/ref/test_signatures.py.
# fmt: off
_FAMILIES = [
    training("GradientDescent", gradient_descent.GRADIENT_DESCENT,
             gradient_descent.apply_gradient_descent),
    training("ProximalGradientDescent", proximal.PROXIMAL_GRADIENT_DESCENT,
             proximal.apply_proximal_gradient_descent,
             proximal.sparse_apply_proximal_gradient_descent),
    training("Momentum", momentum.MOMENTUM,
             momentum.apply_momentum, momentum.sparse_apply_momentum),
    training("KerasMomentum", momentum.KERAS_MOMENTUM,
             momentum.apply_keras_momentum, momentum.sparse_apply_keras_momentum, ref_forms=False),
    training("Adagrad", adagrad.ADAGRAD, adagrad.apply_adagrad, adagrad.sparse_apply_adagrad),
    training("AdagradV2", adagrad.ADAGRAD,
             adagrad.apply_adagrad_v2, adagrad.sparse_apply_adagrad_v2),
    training("ProximalAdagrad", proximal.PROXIMAL_ADAGRAD,
             proximal.apply_proximal_adagrad, proximal.sparse_apply_proximal_adagrad),
    training("AdagradDA", adagrad_da.ADAGRAD_DA,
             adagrad_da.apply_adagrad_da, adagrad_da.sparse_apply_adagrad_da),
    training("Adadelta", adadelta.ADADELTA,
             adadelta.apply_adadelta, adadelta.sparse_apply_adadelta),
    training("RMSProp", rmsprop.RMS_PROP, rmsprop.apply_rms_prop, rmsprop.sparse_apply_rms_prop),
    training("CenteredRMSProp", rmsprop.CENTERED_RMS_PROP,
             rmsprop.apply_centered_rms_prop, rmsprop.sparse_apply_centered_rms_prop),
    training("Ftrl", ftrl.FTRL, ftrl.apply_ftrl, ftrl.sparse_apply_ftrl),
    training("FtrlV2", ftrl.FTRL, ftrl.apply_ftrl_v2, ftrl.sparse_apply_ftrl_v2),
    training("Adam", adam.ADAM, adam.apply_adam),
    training("AdamWithAmsgrad", adam.AMSGRAD, adam.apply_adam_with_amsgrad, ref_forms=False),
    training("AdaMax", adam.ADA_MAX, adam.apply_ada_max),
    training("AddSign", sign.ADD_SIGN, sign.apply_add_sign),
    training("PowerSign", sign.POWER_SIGN, sign.apply_power_sign),
    assign("Assign", state.assign, "update", validate_shape=False),
    assign("AssignAdd", state.assign_add, "add"),
    assign("AssignSub", state.assign_sub, "sub"),
    scatter("Update", state.scatter_update, state.scatter_nd_update),
    scatter("Add", state.scatter_add, state.scatter_nd_add),
    scatter("Sub", state.scatter_sub, state.scatter_nd_sub),
    scatter("Min", state.scatter_min, state.scatter_nd_min),
    scatter("Max", state.scatter_max, state.scatter_nd_max),
    scatter("Mul", state.scatter_mul),
    scatter("Div", state.scatter_div),
]
# fmt: on


def CountUpTo(*, ref: Ref, limit: int, name: str | None = None) -> Array:
    """Runs `jaxapply.count_up_to` in place, and returns the old count."""
    return count("CountUpTo", "ref", ref, limit)


def ResourceCountUpTo(*, resource: Ref, limit: int, T: object, name: str | None = None) -> Array:
    """Runs `jaxapply.count_up_to` in place, and returns the old count, whose dtype must be `T`."""
    return count("ResourceCountUpTo", "resource", resource, limit, T)


_OPS = {op.__name__: op for family in _FAMILIES for op in family}
globals().update(_OPS)
__all__ = sorted([*_OPS, "CountUpTo", "ResourceCountUpTo"])


def __dir__() -> list[str]:
    return __all__
