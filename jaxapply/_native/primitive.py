"""A primitive that computes its jaxpr, and that may be lowered to native loops on a CPU."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax.extend import core
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe

from .runtime import available

Kind = Literal["fuse", "in order", "take", "put", "mask", "distinct"]
"""The function of this package that an equation comes from."""

Rewrite = Callable[[Any], Callable[..., Any] | None]
"""From a jaxpr, a function of its arguments that calls native loops, or None to keep the jaxpr."""


with jax.core.eval_context():
    _EAGER = core.get_opaque_trace_state()


def eager() -> bool:
    """Whether no transformation is at work. Under `grad` or `vmap`, only some work is traced."""
    return core.get_opaque_trace_state() == _EAGER


def _staged(values: Sequence[Any]) -> bool:
    """Whether `values` are being compiled, and not computed, differentiated or batched."""
    tracers = [x for x in values if isinstance(x, jax.core.Tracer)]
    return bool(tracers) and all(isinstance(x, pe.DynamicJaxprTracer) for x in tracers)


def may_apply(values: Sequence[Any]) -> bool:
    """Whether loops may serve a step on these arrays, as far as its trace can tell."""
    if os.environ.get("JAXAPPLY_NATIVE") == "0" or not _staged(values):
        return False
    types = [jax.typeof(x) for x in values]
    symbolic = any(jax.export.is_symbolic_dim(n) for x in types for n in x.shape)
    return not symbolic and all(x.sharding.mesh.empty for x in types)


class _Native(core.Primitive):
    multiple_results = True

    def bind(self, *args: Any, **params: Any) -> Any:
        # A transformation sees the plain jaxpr, so none needs a rule for this primitive.
        if _staged(args):
            return super().bind(*args, **params)
        return core.jaxpr_as_fun(params["jaxpr"])(*args)


native_p = _Native("native")
native_p.def_abstract_eval(lambda *_, jaxpr, **unused: jaxpr.out_avals)


def either(
    kind: Kind, plain: Callable[..., Sequence[Any]], *args: Any, rewrite: Rewrite | None = None
) -> Sequence[Any]:
    """`plain(*args)`, from arrays to a list of them. What it closes over joins the arguments."""
    if not may_apply(args):
        return plain(*args)
    traced = jax.make_jaxpr(jax.jit(plain))(*args)

    def closed(*values: Any) -> Any:
        return jax.core.eval_jaxpr(traced.jaxpr, values[len(args) :], *values[: len(args)])

    # Unless it is returned, this is dead code, but `checkify` finds its checks in it.
    results = closed(*args, *traced.consts)
    if traced.effects or not all(isinstance(x, jax.core.ShapedArray) for x in traced.out_avals):
        return results
    jaxpr = jax.make_jaxpr(closed)(*args, *traced.consts)
    return native_p.bind(*args, *traced.consts, kind=kind, jaxpr=jaxpr, rewrite=rewrite)


def _lower(context: Any, *args: Any, kind: Kind, jaxpr: Any, rewrite: Rewrite | None) -> Any:
    module = context.module_context
    # XLA cannot partition a custom call, and an exported program must run in any process.
    serves = (
        tuple(module.platforms) == ("cpu",)
        and getattr(module.axis_context, "num_devices", None) == 1
        and not module.lowering_parameters.for_export
        and all(x.sharding.mesh.empty for x in (*context.avals_in, *context.avals_out))
        and available()
    )
    function = (serves and rewrite and rewrite(jaxpr)) or core.jaxpr_as_fun(jaxpr)
    return mlir.lower_fun(function, multiple_results=True)(context, *args)


mlir.register_lowering(native_p, _lower)
