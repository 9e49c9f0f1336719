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

from ._raw import count as _count
from ._raw import ref_form as _ref
from ._raw import resource_form as _resource
from ._raw import variable_form as _variable

ResourceApplyGradientDescent = _resource("ResourceApplyGradientDescent", _ja.apply_gradient_descent)
ResourceApplyProximalGradientDescent = _resource(
    "ResourceApplyProximalGradientDescent", _ja.apply_proximal_gradient_descent
)
ResourceApplyMomentum = _resource("ResourceApplyMomentum", _ja.apply_momentum)
ResourceApplyKerasMomentum = _resource("ResourceApplyKerasMomentum", _ja.apply_keras_momentum)
ResourceApplyAdagrad = _resource("ResourceApplyAdagrad", _ja.apply_adagrad)
ResourceApplyAdagradV2 = _resource("ResourceApplyAdagradV2", _ja.apply_adagrad_v2)
ResourceApplyProximalAdagrad = _resource("ResourceApplyProximalAdagrad", _ja.apply_proximal_adagrad)
ResourceApplyAdagradDA = _resource("ResourceApplyAdagradDA", _ja.apply_adagrad_da)
ResourceApplyAdadelta = _resource("ResourceApplyAdadelta", _ja.apply_adadelta)
ResourceApplyRMSProp = _resource("ResourceApplyRMSProp", _ja.apply_rms_prop)
ResourceApplyCenteredRMSProp = _resource(
    "ResourceApplyCenteredRMSProp", _ja.apply_centered_rms_prop
)
ResourceApplyFtrl = _resource("ResourceApplyFtrl", _ja.apply_ftrl)
ResourceApplyFtrlV2 = _resource("ResourceApplyFtrlV2", _ja.apply_ftrl_v2)
ResourceApplyAdam = _resource("ResourceApplyAdam", _ja.apply_adam)
ResourceApplyAdamWithAmsgrad = _resource(
    "ResourceApplyAdamWithAmsgrad", _ja.apply_adam_with_amsgrad
)
ResourceApplyAdaMax = _resource("ResourceApplyAdaMax", _ja.apply_ada_max)
ResourceApplyAddSign = _resource("ResourceApplyAddSign", _ja.apply_add_sign)
ResourceApplyPowerSign = _resource("ResourceApplyPowerSign", _ja.apply_power_sign)

ApplyGradientDescent = _ref("ApplyGradientDescent", _ja.apply_gradient_descent)
ApplyProximalGradientDescent = _ref(
    "ApplyProximalGradientDescent", _ja.apply_proximal_gradient_descent
)
ApplyMomentum = _ref("ApplyMomentum", _ja.apply_momentum)
ApplyAdagrad = _ref("ApplyAdagrad", _ja.apply_adagrad)
ApplyAdagradV2 = _ref("ApplyAdagradV2", _ja.apply_adagrad_v2)
ApplyProximalAdagrad = _ref("ApplyProximalAdagrad", _ja.apply_proximal_adagrad)
ApplyAdagradDA = _ref("ApplyAdagradDA", _ja.apply_adagrad_da)
ApplyAdadelta = _ref("ApplyAdadelta", _ja.apply_adadelta)
ApplyRMSProp = _ref("ApplyRMSProp", _ja.apply_rms_prop)
ApplyCenteredRMSProp = _ref("ApplyCenteredRMSProp", _ja.apply_centered_rms_prop)
ApplyFtrl = _ref("ApplyFtrl", _ja.apply_ftrl)
ApplyFtrlV2 = _ref("ApplyFtrlV2", _ja.apply_ftrl_v2)
ApplyAdam = _ref("ApplyAdam", _ja.apply_adam)
ApplyAdaMax = _ref("ApplyAdaMax", _ja.apply_ada_max)
ApplyAddSign = _ref("ApplyAddSign", _ja.apply_add_sign)
ApplyPowerSign = _ref("ApplyPowerSign", _ja.apply_power_sign)

ResourceSparseApplyProximalGradientDescent = _resource(
    "ResourceSparseApplyProximalGradientDescent", _ja.sparse_apply_proximal_gradient_descent
)
ResourceSparseApplyMomentum = _resource("ResourceSparseApplyMomentum", _ja.sparse_apply_momentum)
ResourceSparseApplyKerasMomentum = _resource(
    "ResourceSparseApplyKerasMomentum", _ja.sparse_apply_keras_momentum
)
ResourceSparseApplyAdagrad = _resource("ResourceSparseApplyAdagrad", _ja.sparse_apply_adagrad)
ResourceSparseApplyAdagradV2 = _resource(
    "ResourceSparseApplyAdagradV2", _ja.sparse_apply_adagrad_v2
)
ResourceSparseApplyProximalAdagrad = _resource(
    "ResourceSparseApplyProximalAdagrad", _ja.sparse_apply_proximal_adagrad
)
ResourceSparseApplyAdagradDA = _resource(
    "ResourceSparseApplyAdagradDA", _ja.sparse_apply_adagrad_da
)
ResourceSparseApplyAdadelta = _resource("ResourceSparseApplyAdadelta", _ja.sparse_apply_adadelta)
ResourceSparseApplyRMSProp = _resource("ResourceSparseApplyRMSProp", _ja.sparse_apply_rms_prop)
ResourceSparseApplyCenteredRMSProp = _resource(
    "ResourceSparseApplyCenteredRMSProp", _ja.sparse_apply_centered_rms_prop
)
ResourceSparseApplyFtrl = _resource("ResourceSparseApplyFtrl", _ja.sparse_apply_ftrl)
ResourceSparseApplyFtrlV2 = _resource("ResourceSparseApplyFtrlV2", _ja.sparse_apply_ftrl_v2)

SparseApplyProximalGradientDescent = _ref(
    "SparseApplyProximalGradientDescent", _ja.sparse_apply_proximal_gradient_descent
)
SparseApplyMomentum = _ref("SparseApplyMomentum", _ja.sparse_apply_momentum)
SparseApplyAdagrad = _ref("SparseApplyAdagrad", _ja.sparse_apply_adagrad)
SparseApplyAdagradV2 = _ref("SparseApplyAdagradV2", _ja.sparse_apply_adagrad_v2)
SparseApplyProximalAdagrad = _ref("SparseApplyProximalAdagrad", _ja.sparse_apply_proximal_adagrad)
SparseApplyAdagradDA = _ref("SparseApplyAdagradDA", _ja.sparse_apply_adagrad_da)
SparseApplyAdadelta = _ref("SparseApplyAdadelta", _ja.sparse_apply_adadelta)
SparseApplyRMSProp = _ref("SparseApplyRMSProp", _ja.sparse_apply_rms_prop)
SparseApplyCenteredRMSProp = _ref("SparseApplyCenteredRMSProp", _ja.sparse_apply_centered_rms_prop)
SparseApplyFtrl = _ref("SparseApplyFtrl", _ja.sparse_apply_ftrl)
SparseApplyFtrlV2 = _ref("SparseApplyFtrlV2", _ja.sparse_apply_ftrl_v2)

Assign = _ref("Assign", _ja.assign)
AssignAdd = _ref("AssignAdd", _ja.assign_add)
AssignSub = _ref("AssignSub", _ja.assign_sub)
AssignVariableOp = _variable("AssignVariableOp", _ja.assign, validate_shape=False)
AssignAddVariableOp = _variable("AssignAddVariableOp", _ja.assign_add)
AssignSubVariableOp = _variable("AssignSubVariableOp", _ja.assign_sub)

ScatterUpdate = _ref("ScatterUpdate", _ja.scatter_update)
ScatterAdd = _ref("ScatterAdd", _ja.scatter_add)
ScatterSub = _ref("ScatterSub", _ja.scatter_sub)
ScatterMul = _ref("ScatterMul", _ja.scatter_mul)
ScatterDiv = _ref("ScatterDiv", _ja.scatter_div)
ScatterMin = _ref("ScatterMin", _ja.scatter_min)
ScatterMax = _ref("ScatterMax", _ja.scatter_max)
ResourceScatterUpdate = _variable("ResourceScatterUpdate", _ja.scatter_update)
ResourceScatterAdd = _variable("ResourceScatterAdd", _ja.scatter_add)
ResourceScatterSub = _variable("ResourceScatterSub", _ja.scatter_sub)
ResourceScatterMul = _variable("ResourceScatterMul", _ja.scatter_mul)
ResourceScatterDiv = _variable("ResourceScatterDiv", _ja.scatter_div)
ResourceScatterMin = _variable("ResourceScatterMin", _ja.scatter_min)
ResourceScatterMax = _variable("ResourceScatterMax", _ja.scatter_max)

ScatterNdUpdate = _ref("ScatterNdUpdate", _ja.scatter_nd_update)
ScatterNdAdd = _ref("ScatterNdAdd", _ja.scatter_nd_add)
ScatterNdSub = _ref("ScatterNdSub", _ja.scatter_nd_sub)
ScatterNdMin = _ref("ScatterNdMin", _ja.scatter_nd_min)
ScatterNdMax = _ref("ScatterNdMax", _ja.scatter_nd_max)
ResourceScatterNdUpdate = _resource(
    "ResourceScatterNdUpdate", _ja.scatter_nd_update, use_locking=True
)
ResourceScatterNdAdd = _resource("ResourceScatterNdAdd", _ja.scatter_nd_add, use_locking=True)
ResourceScatterNdSub = _resource("ResourceScatterNdSub", _ja.scatter_nd_sub, use_locking=True)
ResourceScatterNdMin = _resource("ResourceScatterNdMin", _ja.scatter_nd_min, use_locking=True)
ResourceScatterNdMax = _resource("ResourceScatterNdMax", _ja.scatter_nd_max, use_locking=True)


def CountUpTo(*, ref: _ja.Ref, limit: int, name: str | None = None) -> _Array:
    """`jaxapply.count_up_to` in place. Returns the count from before."""
    return _count("CountUpTo", "ref", ref, limit)


def ResourceCountUpTo(
    *, resource: _ja.Ref, limit: int, T: object, name: str | None = None
) -> _Array:
    """`jaxapply.count_up_to` in place. Returns the count from before, whose dtype is `T`."""
    return _count("ResourceCountUpTo", "resource", resource, limit, T)


__all__ = [name for name in dir() if name[0].isupper()]
