"""The dense ops against TensorFlow's kernels, and what an eager call costs."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxapply as ja
from tests.helpers import cases

from . import peers
from .race import US, Contender, donating, race, settings

CASES = {str(case): case for case in cases.plain(cases.ALL)}
FUSED = {
    "ApplyGradientDescent": ("SGD", {}),
    "ApplyMomentum": ("SGD", {"momentum": 0.9}),
    "ApplyAdagrad": ("Adagrad", {}),
    "ApplyAdam": ("Adam", {}),
    "ApplyAdamWithAmsgrad": ("Adam", {"amsgrad": True}),
}


def ours(case, state, operands):
    """The op with its hyperparameters traced, as they are under a schedule."""
    return donating(
        lambda state, operands, numbers: case.step(state, operands, **numbers),
        state,
        operands,
        case.settings,
        result=lambda state: state[case.state_names[0]],
    )


def _race(name, size, dtype=np.float32, work=None):
    case, shape = CASES[name], (settings.size(size),)
    state, operands = case.state(dtype, shape), case.operands(0, dtype, shape)
    (grad,), exact = operands.values(), dtype == np.float32  # TensorFlow rounds halves more often.
    contenders = {
        US: ours(case, state, operands),
        "TensorFlow": peers.raw_op(case, state, operands, agrees=exact),
    }
    if name in FUSED and exact:
        optimizer, options = FUSED[name]
        fused = not (peers.ON_GPU and optimizer == "Adagrad")
        contenders["torch fused"] = peers.torch_optimizer(
            optimizer, state["var"], grad, lr=0.1, fused=fused, **options
        )
    return race(work or name, contenders, (2 * len(state) + 1) * grad.nbytes)


def dense():
    """Dense ops, 2^24 float32"""
    x = np.zeros(settings.size(2**26), np.float32)
    yield race("In-place `x + 1`, 2^26", {US: donating(lambda x: x + 1, x)}, 2 * x.nbytes)
    for case in [*cases.plain(cases.DENSE), CASES["AssignAddVariableOp"]]:
        yield _race(str(case), 2**24)


def bfloat16():
    """Dense ops, 2^24 bfloat16"""
    for name in "ApplyGradientDescent", "ApplyAddSign", "ApplyAdam", "ApplyFtrl":
        yield _race(name, 2**24, jnp.bfloat16)


def sizes():
    """Dense ops by size, float32"""
    for name in "ApplyAdam", "ApplyFtrl":
        for power in range(10, 27, 4):
            yield _race(name, 2**power, work=f"{name}, 2^{power}")


def _eager(name):
    case = CASES[name]
    host = case.state(shape=(1000,)), case.operands(shape=(1000,))
    state, operands = jax.tree.map(jnp.asarray, host)
    arguments = state | operands | case.settings
    bare = jax.jit(case.pure)  # The same program, with the checks traced away.
    refs = arguments | {key: ja.Ref(x) for key, x in state.items()}
    raw, theirs = getattr(ja.raw_ops, case.name), {"TensorFlow": peers.raw_op(case, *host)}
    positional = [arguments[key] for key in case.arguments]
    pure = Contender(lambda: jax.block_until_ready(case.pure(*positional)))
    unchecked = Contender(lambda: jax.block_until_ready(bare(*positional)))
    yield race(f"{name}, pure", {US: pure, "bare `jit`": unchecked, **theirs})
    yield race(f"{name}, on `Ref`s", {US: Contender(lambda: raw(**refs))} | theirs)


def eager():
    """An eager call on 1,000 elements"""
    for name in "ApplyGradientDescent", "ApplyAdam", "ApplyFtrl":
        yield from _eager(name)
