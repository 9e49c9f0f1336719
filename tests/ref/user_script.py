"""What a user writes, for mypy to judge."""
# ruff: noqa: F403, F405

from types import SimpleNamespace
from typing import assert_type

import jax
import jax.numpy as jnp
import numpy as np

from jaxapply import *
from jaxapply.raw_ops import *

var, m, rate = Ref(initial_value=lambda: np.ones(2), name="w"), Ref([0.0, 0.0]), Ref(0.1)

assert_type(var.assign_add(m).assign_sub([1.0, 2.0], use_locking=True), Ref)
assert_type(var.scatter_add(SimpleNamespace(indices=[0], values=[1.0])), Ref)
assert_type(2 * var + m @ var - var[0], jax.Array)
assert_type(var < 1, jax.Array)
assert_type(jnp.sum(var.value()), jax.Array)
assert_type(float(rate), float)
var[0] = rate

raw_ops.ResourceApplyAddSign(
    var=var.handle, m=m, lr=rate, alpha=1, sign_decay=np.float32(1), beta=0.9, grad=[1.0, 2.0]
)
assert_type(ScatterAdd(ref=var, indices=[0], updates=jnp.ones(1), name="add"), Ref)
assert_type(raw_ops.CountUpTo(ref=Ref(0), limit=3), jax.Array)
assert_type(assign_add(jnp.ones(2), [1.0, 2.0]), jax.Array)


@function(static_argnums=1)
def scaled(x: jax.Array, factor: int) -> jax.Array:
    return var * x * factor


assert_type(scaled(jnp.ones(2), 2), jax.Array)
assert_type(function(jnp.sum)(jnp.ones(2)), jax.Array)


def wrong() -> None:
    raw_ops.ResourceApplyAddSign(bogus=3)  # type: ignore[call-arg]
    raw_ops.ResourceApplyGradientDescent(var=var, alpha=0.1)  # type: ignore[call-arg]
    raw_ops.AssignAdd(ref=jnp.ones(2), value=m)  # type: ignore[arg-type]
    raw_ops.AssignAdd(ref=var, value=m, use_locking="yes")  # type: ignore[arg-type]
    raw_ops.AssignAddVariableOp(resource=var, value=m).numpy()  # type: ignore
    raw_ops.ResourceApplyAdamW  # type: ignore[attr-defined]  # noqa: B018
    var.assign_ad(m)  # type: ignore[attr-defined]
    var.scatter_add([0])  # type: ignore[arg-type]
    Ref(1.0, constraint=abs)  # type: ignore[arg-type]
