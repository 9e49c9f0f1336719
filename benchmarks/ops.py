"""The dense ops against TensorFlow's and PyTorch's kernels, and what an eager call costs."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxapply as ja
from jaxapply._native import fuse

from . import peers
from .race import ON_CPU, US, Contender, jitted, settings, values

# One op for each formula. The variants that are left out differ by an operation or two.
DENSE = [
    "AssignAddVariableOp",
    *("ApplyGradientDescent", "ApplyProximalGradientDescent", "ApplyMomentum", "ApplyAdagrad"),
    *("ApplyProximalAdagrad", "ApplyAdagradDA", "ApplyAdadelta", "ApplyRMSProp", "ApplyFtrl"),
    *("ApplyAdam", "ApplyAdaMax", "ApplyAddSign", "ApplyPowerSign"),
]
FUSED = {
    "ApplyGradientDescent": ("SGD", {}),
    "ApplyMomentum": ("SGD", {"momentum": 0.9}),
    "ApplyAdagrad": ("Adagrad", {}),
    "ApplyAdam": ("Adam", {}),
}
NUMBERS = {
    **{"lr": 0.1, "alpha": 0.1, "momentum": 0.9, "rho": 0.8, "epsilon": 0.01, "global_step": 3},
    **{"l1": 0.3, "l2": 0.2, "l2_shrinkage": 0.1, "lr_power": -0.5},
    **{"beta1": 0.9, "beta2": 0.99, "beta1_power": 0.81, "beta2_power": 0.98},
    **{"beta": 0.6, "sign_decay": 0.7, "logbase": 0.8},
}


class Op:
    """An op by TensorFlow's name, with its arguments sorted into state, numbers and gradient."""

    def __init__(self, name):
        self.resource_name = name if name.endswith("VariableOp") else "Resource" + name
        letters = name.removesuffix("VariableOp").lower()
        self.name = next(x for x in ja.__all__ if x.replace("_", "") == letters)
        parameters = inspect.signature(getattr(ja, self.name)).parameters.values()
        self.arguments = [x.name for x in parameters if x.default is x.empty]
        self.numbers = {x: NUMBERS[x] for x in self.arguments if x in NUMBERS}
        *self.state, self.grad = (x for x in self.arguments if x not in {*NUMBERS, "indices"})

    def inputs(self, shape, dtype=np.float32, grad_shape=None):
        """The state, as a list, and the other operands by name."""
        state = [values(shape, dtype), *[np.full(shape, 0.5, dtype)] * (len(self.state) - 1)]
        return state, self.numbers | {self.grad: values(grad_shape or shape, dtype, seed=1)}

    def contender(self, state, operands, **options):
        """The op with its hyperparameters traced, as they are under a schedule."""

        def step(state, operands, ids=None):
            operands = operands if ids is None else operands | {"indices": ids}
            return jax.tree.leaves(getattr(ja, self.name)(*state, **operands))

        return jitted(step, state, operands, **options)


def _only_adding(state, grad):
    """The least that a step over these arrays can cost."""
    return fuse(lambda state: [x + grad for x in state], state)


def _copying(state):
    """A copy within the device, of as many bytes as a step reads and writes with its gradient."""
    size = (2 * len(state) + 1) * state[0].size // 2
    return jitted(lambda _, source: jnp.copy(source), jnp.zeros(size), values(size), agrees=False)


def _float32(name, size, floor=False):
    op = Op(name)
    state, operands = op.inputs(settings.size(size))
    contenders = {
        US: op.contender(state, operands),
        "TensorFlow": peers.tf_op(op, state, operands),
    }
    if floor and ON_CPU:
        contenders["only adding"] = jitted(_only_adding, state, operands[op.grad], agrees=False)
    elif floor:
        contenders["a copy"] = _copying(state)
    if name in FUSED:
        optimizer, options = FUSED[name]
        contenders["PyTorch"] = peers.torch_fused(
            optimizer, state[0], operands[op.grad], lr=0.1, **options
        )
    return contenders


def dense():
    """Dense ops, 2^24 float32"""
    for name in DENSE:
        yield name, partial(_float32, name, 2**24, floor=True)


def sizes():
    """Dense ops by size, float32"""
    for power in range(14, 23, 2):
        yield f"ApplyAdam, 2^{power}", partial(_float32, "ApplyAdam", 2**power)


def bfloat16():
    """Dense ops, 2^24 bfloat16"""

    def build(op):
        inputs = op.inputs(settings.size(2**24), jnp.bfloat16)
        return {
            US: op.contender(*inputs),
            "TensorFlow": peers.tf_op(op, *inputs, agrees=False),  # It rounds more often.
        }

    for name in "ApplyGradientDescent", "ApplyAdam":
        yield name, partial(build, Op(name))


def undonated():
    """Dense ops without donation, 2^24 float32"""

    def build(op):
        inputs = op.inputs(settings.size(2**24))
        return {US: op.contender(*inputs, donate=False), "donating": op.contender(*inputs)}

    yield "ApplyAdam", partial(build, Op("ApplyAdam"))


def _eager(op, on_refs):
    ids = np.arange(0, 1000, 10, np.int32) if "indices" in op.arguments else None
    state, operands = op.inputs(1000, grad_shape=ids is not None and len(ids))
    batches = None if ids is None else [ids]
    theirs = {"TensorFlow": peers.tf_op(op, state, operands, batches, agrees=False)}
    arguments = operands | {op.grad: jnp.array(operands[op.grad])}
    arguments |= {} if ids is None else {"indices": jnp.array(ids)}
    for name, x in zip(op.state, state, strict=True):
        arguments[name] = ja.Ref(x) if on_refs else jnp.array(x)
    if on_refs:
        return {US: Contender(partial(getattr(ja.raw_ops, op.resource_name), **arguments))} | theirs

    def calling(function):
        positional = [arguments[name] for name in op.arguments]
        return Contender(lambda: jax.block_until_ready(function(*positional)))

    pure = getattr(ja, op.name)  # Under `jit` it is the same program, with the checks traced away.
    return {US: calling(pure), "bare `jit`": calling(jax.jit(pure))} | theirs


def _compiled(op):
    """A step that takes the gradient, and returns the sum of the variable."""
    state, operands = op.inputs(1000)
    refs = dict(zip(op.state, map(ja.Ref, state), strict=True))
    grad = jnp.array(operands[op.grad])

    @ja.function
    def step(grad):
        getattr(ja.raw_ops, op.resource_name)(**refs, **op.numbers, **{op.grad: grad})
        return jnp.sum(refs["var"])

    return {
        US: Contender(lambda: step(grad).block_until_ready(), refs["var"].numpy),
        "TensorFlow": peers.tf_function(op, state, operands[op.grad]),
    }


def eager():
    """An eager call on 1,000 elements"""
    for name in "ApplyGradientDescent", "ApplyAdam", "ApplyFtrl", "SparseApplyAdagrad":
        yield f"{name}, pure", partial(_eager, Op(name), on_refs=False)
        yield f"{name}, on Refs", partial(_eager, Op(name), on_refs=True)
    for name in "ApplyGradientDescent", "ApplyAdam":
        yield f"{name}, in a function", partial(_compiled, Op(name))
