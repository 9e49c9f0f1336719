"""`tf.raw_ops` on `Ref`s: the same names, keywords and defaults, updating in place.

Arguments are keyword-only. Resource forms return None, and ref forms return their `Ref`.
`use_locking` and `name` are accepted and do nothing.

Examples:
    >>> var = ja.Ref([1.0, 2.0])
    >>> ja.raw_ops.ResourceApplyGradientDescent(var=var, alpha=0.5, delta=[1.0, 1.0])
    >>> ja.raw_ops.AssignAdd(ref=var, value=[1.0, 1.0])
    Ref([1.5, 2.5], dtype=float32)
"""

from jax import Array as _Array

import jaxapply as _ja

from . import _state_ops as _ops
from ._optimizers import adadelta as _adadelta
from ._optimizers import adagrad as _adagrad
from ._optimizers import adagrad_da as _adagrad_da
from ._optimizers import adam as _adam
from ._optimizers import ftrl as _ftrl
from ._optimizers import gradient_descent as _gradient_descent
from ._optimizers import momentum as _momentum
from ._optimizers import proximal as _proximal
from ._optimizers import rmsprop as _rmsprop
from ._optimizers import sign as _sign
from ._raw import count as _count
from ._raw import dense as _dense
from ._raw import ref_form as _ref
from ._raw import resource_form as _resource
from ._raw import sparse as _sparse
from ._raw import state as _state
from ._raw import variable_form as _variable

ResourceApplyGradientDescent = _resource(
    "ResourceApplyGradientDescent",
    _ja.apply_gradient_descent,
    _dense(_gradient_descent.GRADIENT_DESCENT),
)
ResourceApplyProximalGradientDescent = _resource(
    "ResourceApplyProximalGradientDescent",
    _ja.apply_proximal_gradient_descent,
    _dense(_proximal.PROXIMAL_GRADIENT_DESCENT),
)
ResourceApplyMomentum = _resource(
    "ResourceApplyMomentum", _ja.apply_momentum, _dense(_momentum.MOMENTUM)
)
ResourceApplyKerasMomentum = _resource(
    "ResourceApplyKerasMomentum", _ja.apply_keras_momentum, _dense(_momentum.KERAS_MOMENTUM)
)
ResourceApplyAdagrad = _resource(
    "ResourceApplyAdagrad", _ja.apply_adagrad, _dense(_adagrad.ADAGRAD)
)
ResourceApplyAdagradV2 = _resource(
    "ResourceApplyAdagradV2", _ja.apply_adagrad_v2, _dense(_adagrad.ADAGRAD)
)
ResourceApplyProximalAdagrad = _resource(
    "ResourceApplyProximalAdagrad", _ja.apply_proximal_adagrad, _dense(_proximal.PROXIMAL_ADAGRAD)
)
ResourceApplyAdagradDA = _resource(
    "ResourceApplyAdagradDA", _ja.apply_adagrad_da, _dense(_adagrad_da.ADAGRAD_DA)
)
ResourceApplyAdadelta = _resource(
    "ResourceApplyAdadelta", _ja.apply_adadelta, _dense(_adadelta.ADADELTA)
)
ResourceApplyRMSProp = _resource(
    "ResourceApplyRMSProp", _ja.apply_rms_prop, _dense(_rmsprop.RMS_PROP)
)
ResourceApplyCenteredRMSProp = _resource(
    "ResourceApplyCenteredRMSProp", _ja.apply_centered_rms_prop, _dense(_rmsprop.CENTERED_RMS_PROP)
)
ResourceApplyFtrl = _resource("ResourceApplyFtrl", _ja.apply_ftrl, _dense(_ftrl.FTRL))
ResourceApplyFtrlV2 = _resource("ResourceApplyFtrlV2", _ja.apply_ftrl_v2, _dense(_ftrl.FTRL))
ResourceApplyAdam = _resource("ResourceApplyAdam", _ja.apply_adam, _dense(_adam.ADAM))
ResourceApplyAdamWithAmsgrad = _resource(
    "ResourceApplyAdamWithAmsgrad", _ja.apply_adam_with_amsgrad, _dense(_adam.AMSGRAD)
)
ResourceApplyAdaMax = _resource("ResourceApplyAdaMax", _ja.apply_ada_max, _dense(_adam.ADA_MAX))
ResourceApplyAddSign = _resource("ResourceApplyAddSign", _ja.apply_add_sign, _dense(_sign.ADD_SIGN))
ResourceApplyPowerSign = _resource(
    "ResourceApplyPowerSign", _ja.apply_power_sign, _dense(_sign.POWER_SIGN)
)

ApplyGradientDescent = _ref(
    "ApplyGradientDescent", _ja.apply_gradient_descent, _dense(_gradient_descent.GRADIENT_DESCENT)
)
ApplyProximalGradientDescent = _ref(
    "ApplyProximalGradientDescent",
    _ja.apply_proximal_gradient_descent,
    _dense(_proximal.PROXIMAL_GRADIENT_DESCENT),
)
ApplyMomentum = _ref("ApplyMomentum", _ja.apply_momentum, _dense(_momentum.MOMENTUM))
ApplyAdagrad = _ref("ApplyAdagrad", _ja.apply_adagrad, _dense(_adagrad.ADAGRAD))
ApplyAdagradV2 = _ref("ApplyAdagradV2", _ja.apply_adagrad_v2, _dense(_adagrad.ADAGRAD))
ApplyProximalAdagrad = _ref(
    "ApplyProximalAdagrad", _ja.apply_proximal_adagrad, _dense(_proximal.PROXIMAL_ADAGRAD)
)
ApplyAdagradDA = _ref("ApplyAdagradDA", _ja.apply_adagrad_da, _dense(_adagrad_da.ADAGRAD_DA))
ApplyAdadelta = _ref("ApplyAdadelta", _ja.apply_adadelta, _dense(_adadelta.ADADELTA))
ApplyRMSProp = _ref("ApplyRMSProp", _ja.apply_rms_prop, _dense(_rmsprop.RMS_PROP))
ApplyCenteredRMSProp = _ref(
    "ApplyCenteredRMSProp", _ja.apply_centered_rms_prop, _dense(_rmsprop.CENTERED_RMS_PROP)
)
ApplyFtrl = _ref("ApplyFtrl", _ja.apply_ftrl, _dense(_ftrl.FTRL))
ApplyFtrlV2 = _ref("ApplyFtrlV2", _ja.apply_ftrl_v2, _dense(_ftrl.FTRL))
ApplyAdam = _ref("ApplyAdam", _ja.apply_adam, _dense(_adam.ADAM))
ApplyAdaMax = _ref("ApplyAdaMax", _ja.apply_ada_max, _dense(_adam.ADA_MAX))
ApplyAddSign = _ref("ApplyAddSign", _ja.apply_add_sign, _dense(_sign.ADD_SIGN))
ApplyPowerSign = _ref("ApplyPowerSign", _ja.apply_power_sign, _dense(_sign.POWER_SIGN))

ResourceSparseApplyProximalGradientDescent = _resource(
    "ResourceSparseApplyProximalGradientDescent",
    _ja.sparse_apply_proximal_gradient_descent,
    _sparse(_proximal.PROXIMAL_GRADIENT_DESCENT),
)
ResourceSparseApplyMomentum = _resource(
    "ResourceSparseApplyMomentum", _ja.sparse_apply_momentum, _sparse(_momentum.MOMENTUM)
)
ResourceSparseApplyKerasMomentum = _resource(
    "ResourceSparseApplyKerasMomentum",
    _ja.sparse_apply_keras_momentum,
    _sparse(_momentum.KERAS_MOMENTUM),
)
ResourceSparseApplyAdagrad = _resource(
    "ResourceSparseApplyAdagrad", _ja.sparse_apply_adagrad, _sparse(_adagrad.ADAGRAD)
)
ResourceSparseApplyAdagradV2 = _resource(
    "ResourceSparseApplyAdagradV2", _ja.sparse_apply_adagrad_v2, _sparse(_adagrad.ADAGRAD)
)
ResourceSparseApplyProximalAdagrad = _resource(
    "ResourceSparseApplyProximalAdagrad",
    _ja.sparse_apply_proximal_adagrad,
    _sparse(_proximal.PROXIMAL_ADAGRAD),
)
ResourceSparseApplyAdagradDA = _resource(
    "ResourceSparseApplyAdagradDA", _ja.sparse_apply_adagrad_da, _sparse(_adagrad_da.ADAGRAD_DA)
)
ResourceSparseApplyAdadelta = _resource(
    "ResourceSparseApplyAdadelta", _ja.sparse_apply_adadelta, _sparse(_adadelta.ADADELTA)
)
ResourceSparseApplyRMSProp = _resource(
    "ResourceSparseApplyRMSProp", _ja.sparse_apply_rms_prop, _sparse(_rmsprop.RMS_PROP)
)
ResourceSparseApplyCenteredRMSProp = _resource(
    "ResourceSparseApplyCenteredRMSProp",
    _ja.sparse_apply_centered_rms_prop,
    _sparse(_rmsprop.CENTERED_RMS_PROP),
)
ResourceSparseApplyFtrl = _resource(
    "ResourceSparseApplyFtrl", _ja.sparse_apply_ftrl, _sparse(_ftrl.FTRL)
)
ResourceSparseApplyFtrlV2 = _resource(
    "ResourceSparseApplyFtrlV2", _ja.sparse_apply_ftrl_v2, _sparse(_ftrl.FTRL)
)

SparseApplyProximalGradientDescent = _ref(
    "SparseApplyProximalGradientDescent",
    _ja.sparse_apply_proximal_gradient_descent,
    _sparse(_proximal.PROXIMAL_GRADIENT_DESCENT),
)
SparseApplyMomentum = _ref(
    "SparseApplyMomentum", _ja.sparse_apply_momentum, _sparse(_momentum.MOMENTUM)
)
SparseApplyAdagrad = _ref("SparseApplyAdagrad", _ja.sparse_apply_adagrad, _sparse(_adagrad.ADAGRAD))
SparseApplyAdagradV2 = _ref(
    "SparseApplyAdagradV2", _ja.sparse_apply_adagrad_v2, _sparse(_adagrad.ADAGRAD)
)
SparseApplyProximalAdagrad = _ref(
    "SparseApplyProximalAdagrad",
    _ja.sparse_apply_proximal_adagrad,
    _sparse(_proximal.PROXIMAL_ADAGRAD),
)
SparseApplyAdagradDA = _ref(
    "SparseApplyAdagradDA", _ja.sparse_apply_adagrad_da, _sparse(_adagrad_da.ADAGRAD_DA)
)
SparseApplyAdadelta = _ref(
    "SparseApplyAdadelta", _ja.sparse_apply_adadelta, _sparse(_adadelta.ADADELTA)
)
SparseApplyRMSProp = _ref(
    "SparseApplyRMSProp", _ja.sparse_apply_rms_prop, _sparse(_rmsprop.RMS_PROP)
)
SparseApplyCenteredRMSProp = _ref(
    "SparseApplyCenteredRMSProp",
    _ja.sparse_apply_centered_rms_prop,
    _sparse(_rmsprop.CENTERED_RMS_PROP),
)
SparseApplyFtrl = _ref("SparseApplyFtrl", _ja.sparse_apply_ftrl, _sparse(_ftrl.FTRL))
SparseApplyFtrlV2 = _ref("SparseApplyFtrlV2", _ja.sparse_apply_ftrl_v2, _sparse(_ftrl.FTRL))

Assign = _ref("Assign", _ja.assign, _state(_ops.assign_call, "update"))
AssignAdd = _ref("AssignAdd", _ja.assign_add, _state(_ops.assign_call, "add"))
AssignSub = _ref("AssignSub", _ja.assign_sub, _state(_ops.assign_call, "sub"))
AssignVariableOp = _variable(
    "AssignVariableOp", _ja.assign, _state(_ops.assign_call, "update"), validate_shape=False
)
AssignAddVariableOp = _variable(
    "AssignAddVariableOp", _ja.assign_add, _state(_ops.assign_call, "add")
)
AssignSubVariableOp = _variable(
    "AssignSubVariableOp", _ja.assign_sub, _state(_ops.assign_call, "sub")
)

ScatterUpdate = _ref("ScatterUpdate", _ja.scatter_update, _state(_ops.scatter_call, "update"))
ScatterAdd = _ref("ScatterAdd", _ja.scatter_add, _state(_ops.scatter_call, "add"))
ScatterSub = _ref("ScatterSub", _ja.scatter_sub, _state(_ops.scatter_call, "sub"))
ScatterMul = _ref("ScatterMul", _ja.scatter_mul, _state(_ops.scatter_call, "mul"))
ScatterDiv = _ref("ScatterDiv", _ja.scatter_div, _state(_ops.scatter_call, "div"))
ScatterMin = _ref("ScatterMin", _ja.scatter_min, _state(_ops.scatter_call, "min"))
ScatterMax = _ref("ScatterMax", _ja.scatter_max, _state(_ops.scatter_call, "max"))
ResourceScatterUpdate = _variable(
    "ResourceScatterUpdate", _ja.scatter_update, _state(_ops.scatter_call, "update")
)
ResourceScatterAdd = _variable(
    "ResourceScatterAdd", _ja.scatter_add, _state(_ops.scatter_call, "add")
)
ResourceScatterSub = _variable(
    "ResourceScatterSub", _ja.scatter_sub, _state(_ops.scatter_call, "sub")
)
ResourceScatterMul = _variable(
    "ResourceScatterMul", _ja.scatter_mul, _state(_ops.scatter_call, "mul")
)
ResourceScatterDiv = _variable(
    "ResourceScatterDiv", _ja.scatter_div, _state(_ops.scatter_call, "div")
)
ResourceScatterMin = _variable(
    "ResourceScatterMin", _ja.scatter_min, _state(_ops.scatter_call, "min")
)
ResourceScatterMax = _variable(
    "ResourceScatterMax", _ja.scatter_max, _state(_ops.scatter_call, "max")
)

ScatterNdUpdate = _ref(
    "ScatterNdUpdate", _ja.scatter_nd_update, _state(_ops.scatter_nd_call, "update")
)
ScatterNdAdd = _ref("ScatterNdAdd", _ja.scatter_nd_add, _state(_ops.scatter_nd_call, "add"))
ScatterNdSub = _ref("ScatterNdSub", _ja.scatter_nd_sub, _state(_ops.scatter_nd_call, "sub"))
ScatterNdMin = _ref("ScatterNdMin", _ja.scatter_nd_min, _state(_ops.scatter_nd_call, "min"))
ScatterNdMax = _ref("ScatterNdMax", _ja.scatter_nd_max, _state(_ops.scatter_nd_call, "max"))
ResourceScatterNdUpdate = _resource(
    "ResourceScatterNdUpdate",
    _ja.scatter_nd_update,
    _state(_ops.scatter_nd_call, "update"),
    use_locking=True,
)
ResourceScatterNdAdd = _resource(
    "ResourceScatterNdAdd",
    _ja.scatter_nd_add,
    _state(_ops.scatter_nd_call, "add"),
    use_locking=True,
)
ResourceScatterNdSub = _resource(
    "ResourceScatterNdSub",
    _ja.scatter_nd_sub,
    _state(_ops.scatter_nd_call, "sub"),
    use_locking=True,
)
ResourceScatterNdMin = _resource(
    "ResourceScatterNdMin",
    _ja.scatter_nd_min,
    _state(_ops.scatter_nd_call, "min"),
    use_locking=True,
)
ResourceScatterNdMax = _resource(
    "ResourceScatterNdMax",
    _ja.scatter_nd_max,
    _state(_ops.scatter_nd_call, "max"),
    use_locking=True,
)


def CountUpTo(*, ref: _ja.Ref, limit: int, name: str | None = None) -> _Array:
    """`jaxapply.count_up_to` in place. Returns the count from before."""
    return _count("CountUpTo", "ref", ref, limit)


def ResourceCountUpTo(
    *, resource: _ja.Ref, limit: int, T: object, name: str | None = None
) -> _Array:
    """`jaxapply.count_up_to` in place. Returns the count from before, whose dtype is `T`."""
    return _count("ResourceCountUpTo", "resource", resource, limit, T)


__all__ = [name for name in dir() if name[0].isupper()]
