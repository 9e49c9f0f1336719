"""A primitive that computes its jaxpr, and that may be lowered to native loops on a CPU."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import jax
from jax.extend import core
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe

from .._jaxpr import Equation, evaluate, is_plain, opened
from . import runtime
from .readers import are_out_of_sight

Kind = Literal["fuse", "in order", "move", "distinct"]
"""What an equation stands for."""

Rewrite = Callable[[Any], Callable[..., Any] | None]
"""From a jaxpr, a function of its arguments that calls native loops, or None to keep the jaxpr."""

Operands = TypeVar("Operands")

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
    return _staged(values) and may_serve([jax.typeof(x) for x in values])


def may_serve(types: Sequence[Any]) -> bool:
    """Whether loops may serve a step on arrays of these types."""
    if os.environ.get("JAXAPPLY_NATIVE") == "0":
        return False
    if not all(isinstance(x, jax.core.ShapedArray) for x in types):
        return False
    symbolic = any(jax.export.is_symbolic_dim(n) for x in types for n in x.shape)
    return not symbolic and all(x.sharding.mesh.empty for x in types)


class _Native(core.Primitive):
    multiple_results = True

    def bind(self, *args: Any, **params: Any) -> Any:
        # A transformation sees the plain jaxpr, so none needs a rule for this primitive.
        if _staged(args):
            return super().bind(*args, **params)
        return evaluate(params["jaxpr"], *args)


native_p = _Native("native")
native_p.def_abstract_eval(lambda *_, jaxpr, **unused: jaxpr.out_avals)


def rewritable(
    kind: Kind,
    plain: Callable[[Operands], Sequence[Any]],
    operands: Operands,
    rewrite: Rewrite | None = None,
    weights: range = range(0),
) -> Sequence[Any]:
    """`plain(operands)`, from a tree of arrays to a list. What it closes over comes after those.

    The rewrite is given up if it cannot see what else reads the leaves at the positions `weights`.
    """
    args, tree = jax.tree.flatten(operands)
    if not may_apply(args):
        return plain(operands)
    traced = jax.make_jaxpr(jax.jit(plain))(operands)
    count, values = len(args), [*args, *opened(traced)[1]]

    def closed(*values: Any) -> Any:
        return evaluate(traced, *values[:count], constants=values[count:])

    # Unless it is returned, this is dead code, but `checkify` finds its checks in it.
    results = closed(*values)
    if not is_plain(traced):
        return results
    jaxpr = jax.make_jaxpr(closed)(*values)
    return native_p.bind(
        *values, kind=kind, tree=tree, jaxpr=jaxpr, rewrite=rewrite, weights=weights
    )


def kind_of(equation: Equation) -> Kind | None:
    return equation.params["kind"] if equation.primitive is native_p else None


def operands_of(equation: Equation) -> Any:
    """The `operands` of the `rewritable` that made an equation, as variables."""
    tree = equation.params["tree"]
    return tree.unflatten(equation.invars[: tree.num_leaves])


def _lower(
    context: Any, *args: Any, jaxpr: Any, rewrite: Rewrite | None, weights: range, **unused: Any
) -> Any:
    def lower(function: Callable[..., Any] | None) -> Any:
        function = function or partial(evaluate, jaxpr)
        return mlir.lower_fun(function, multiple_results=True)(context, *args)

    try:
        serves = rewrite and _is_for_one_cpu(context) and runtime.available()
        serves = serves and not are_out_of_sight(context.module_context, [args[i] for i in weights])
        return lower(rewrite(jaxpr) if rewrite and serves else None)
    except Exception as error:
        results = lower(None)  # If this fails too, the loops are not to blame.
        runtime.turn_off(error)
        return results


def _is_for_one_cpu(context: Any) -> bool:
    """XLA cannot partition a custom call, and an exported program must run in any process."""
    module = context.module_context
    return (
        tuple(module.platforms) == ("cpu",)
        and getattr(module.axis_context, "num_devices", None) == 1
        and not module.lowering_parameters.for_export
        and all(x.sharding.mesh.empty for x in (*context.avals_in, *context.avals_out))
    )


# JAX lowers a cacheable primitive apart from the program, where `readers` would find nothing.
mlir.register_lowering(native_p, _lower, cacheable=False)
