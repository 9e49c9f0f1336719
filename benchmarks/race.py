"""Times contenders in turn, in one process, once their results agree."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

US = "jaxapply"


@dataclass
class Settings:
    """A `scale` above 1 shrinks every array by that factor, to try the benchmark itself."""

    rounds: int = 15
    scale: int = 1

    def size(self, full):
        return max(full // self.scale, 8)


settings = Settings()


@dataclass
class Contender:
    """`step()` takes a step and waits for it. `result()` is given if the formula is ours."""

    step: Callable
    result: Callable | None = None


@dataclass
class Race:
    """Seconds a step for each contender in each round. The first is the one that is judged."""

    work: str
    seconds: dict
    traffic: int | None = None
    """The bytes that a step must read and write."""

    def median(self, name=None):
        return np.median(self.seconds[name or next(iter(self.seconds))])

    def speed(self, peer):
        """The quartiles of our speed over the peer's, paired by round."""
        ours = next(iter(self.seconds.values()))
        return np.percentile(np.divide(self.seconds[peer], ours), [25, 50, 75])


def donating(function, state, *operands, result=lambda state: jax.tree.leaves(state)[0]):
    """A JAX contender: `state = function(state, *operands)`, jitted, with the state donated."""
    jitted = jax.jit(function, donate_argnums=0)
    state, operands = jax.tree.map(jax.numpy.array, (state, operands))

    def step():
        nonlocal state
        state = jax.block_until_ready(jitted(state, *operands))

    return Contender(step, result and (lambda: result(state)))


def _seconds(step, calls):
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - start) / calls


def race(work, contenders, traffic=None):
    """Peers that are not installed are given as None."""
    contenders = {name: x for name, x in contenders.items() if x}
    for contender in contenders.values():
        contender.step()
    results = [np.array(x.result(), np.float32) for x in contenders.values() if x.result]
    for other in results[1:]:
        np.testing.assert_allclose(other, results[0], 1e-3, 1e-3, equal_nan=False, err_msg=work)
    # A turn lasts long enough for the last contender's spinning threads not to matter.
    turn = 0.05 / settings.scale
    calls = {name: int(turn / _seconds(x.step, 2)) + 1 for name, x in contenders.items()}
    seconds = {name: [] for name in contenders}
    for _ in range(settings.rounds):
        for name, contender in contenders.items():
            seconds[name].append(_seconds(contender.step, calls[name]))
    return Race(work, seconds, traffic)
