"""TensorFlow's training and variable-update ops for JAX: pure ops, Optax transforms and `Ref`."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _upgrade, raw_ops
from ._from_tensorflow import from_keras_config, from_tensorflow
from ._function import function
from ._jit import explain, jit, jit_keras
from ._optimizers.adadelta import AdadeltaState, adadelta, apply_adadelta, sparse_apply_adadelta
from ._optimizers.adagrad import (
    AdagradState,
    adagrad,
    apply_adagrad,
    apply_adagrad_v2,
    rowwise_adagrad,
    sparse_apply_adagrad,
    sparse_apply_adagrad_v2,
)
from ._optimizers.adagrad_da import (
    AdagradDAState,
    adagrad_da,
    apply_adagrad_da,
    sparse_apply_adagrad_da,
)
from ._optimizers.adam import (
    AdamState,
    adam,
    adamax,
    apply_ada_max,
    apply_adam,
    apply_adam_with_amsgrad,
)
from ._optimizers.ftrl import (
    FtrlState,
    apply_ftrl,
    apply_ftrl_v2,
    ftrl,
    sparse_apply_ftrl,
    sparse_apply_ftrl_v2,
)
from ._optimizers.gradient_descent import (
    GradientDescentState,
    apply_gradient_descent,
    gradient_descent,
)
from ._optimizers.momentum import (
    MomentumState,
    apply_keras_momentum,
    apply_momentum,
    keras_momentum,
    momentum,
    sparse_apply_keras_momentum,
    sparse_apply_momentum,
)
from ._optimizers.proximal import (
    apply_proximal_adagrad,
    apply_proximal_gradient_descent,
    proximal_adagrad,
    proximal_gradient_descent,
    sparse_apply_proximal_adagrad,
    sparse_apply_proximal_gradient_descent,
)
from ._optimizers.rmsprop import (
    RMSPropState,
    apply_centered_rms_prop,
    apply_rms_prop,
    rmsprop,
    sparse_apply_centered_rms_prop,
    sparse_apply_rms_prop,
)
from ._optimizers.sign import (
    SignState,
    add_sign,
    apply_add_sign,
    apply_power_sign,
    power_sign,
    scale_by_add_sign,
    scale_by_power_sign,
)
from ._optimizers.sign_decay import cosine_sign_decay, linear_sign_decay, restart_sign_decay
from ._optimizers.weight_decay import with_weight_decay
from ._ref import Ref
from ._rows import Rows, lazy, select_rows, update_rows
from ._sparse import sparse
from ._state_ops import (
    assign,
    assign_add,
    assign_sub,
    count_up_to,
    scatter_add,
    scatter_div,
    scatter_max,
    scatter_min,
    scatter_mul,
    scatter_nd_add,
    scatter_nd_max,
    scatter_nd_min,
    scatter_nd_sub,
    scatter_nd_update,
    scatter_sub,
    scatter_update,
)
from ._step import apply_gradients
from ._upgrade import upgrade

__version__ = "0.4.0"

__all__ = [
    "AdadeltaState",
    "AdagradDAState",
    "AdagradState",
    "AdamState",
    "FtrlState",
    "GradientDescentState",
    "MomentumState",
    "RMSPropState",
    "Ref",
    "Rows",
    "SignState",
    "adadelta",
    "adagrad",
    "adagrad_da",
    "adam",
    "adamax",
    "add_sign",
    "apply_ada_max",
    "apply_adadelta",
    "apply_adagrad",
    "apply_adagrad_da",
    "apply_adagrad_v2",
    "apply_adam",
    "apply_adam_with_amsgrad",
    "apply_add_sign",
    "apply_centered_rms_prop",
    "apply_ftrl",
    "apply_ftrl_v2",
    "apply_gradient_descent",
    "apply_gradients",
    "apply_keras_momentum",
    "apply_momentum",
    "apply_power_sign",
    "apply_proximal_adagrad",
    "apply_proximal_gradient_descent",
    "apply_rms_prop",
    "assign",
    "assign_add",
    "assign_sub",
    "cosine_sign_decay",
    "count_up_to",
    "explain",
    "from_keras_config",
    "from_tensorflow",
    "ftrl",
    "function",
    "gradient_descent",
    "jit",
    "jit_keras",
    "keras_momentum",
    "lazy",
    "linear_sign_decay",
    "momentum",
    "power_sign",
    "proximal_adagrad",
    "proximal_gradient_descent",
    "raw_ops",
    "restart_sign_decay",
    "rmsprop",
    "rowwise_adagrad",
    "scale_by_add_sign",
    "scale_by_power_sign",
    "scatter_add",
    "scatter_div",
    "scatter_max",
    "scatter_min",
    "scatter_mul",
    "scatter_nd_add",
    "scatter_nd_max",
    "scatter_nd_min",
    "scatter_nd_sub",
    "scatter_nd_update",
    "scatter_sub",
    "scatter_update",
    "select_rows",
    "sparse",
    "sparse_apply_adadelta",
    "sparse_apply_adagrad",
    "sparse_apply_adagrad_da",
    "sparse_apply_adagrad_v2",
    "sparse_apply_centered_rms_prop",
    "sparse_apply_ftrl",
    "sparse_apply_ftrl_v2",
    "sparse_apply_keras_momentum",
    "sparse_apply_momentum",
    "sparse_apply_proximal_adagrad",
    "sparse_apply_proximal_gradient_descent",
    "sparse_apply_rms_prop",
    "update_rows",
    "upgrade",
    "with_weight_decay",
]

# A pickle records the module of a class. Name the public one, so that private files can be moved.
for _name in __all__:
    if isinstance(_public := globals()[_name], type):
        _public.__module__ = __name__
del _name, _public

if not _TYPE_CHECKING:  # Or a type checker would accept every misspelt name.

    def __getattr__(name: str) -> type:
        """Finds the class that the pickles of 0.2 and 0.3 name, which is not public."""
        if name == "CatchUpState":
            return _upgrade.CatchUpState
        hint = ". Use `jit`, as the changelog says" * (name in ("catch_up", "settle"))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
