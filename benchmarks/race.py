"""Times contenders in turn, in one process, once their results agree."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

US, BASELINE = "jaxapply", "version 0.1"


@dataclass
class Settings:
    """A `scale` above 1 shrinks every array by that factor, to try the benchmark itself."""

    rounds: int = 9
    scale: int = 1
    baseline: ModuleType | None = None

    def size(self, full):
        return max(full // self.scale, 8)


settings = Settings()


@dataclass
class Contender:
    """`step()` takes a step and waits for it. `result()` is given if the formula is ours."""

    step: Callable
    result: Callable | None = None
    compiles: bool = False


@dataclass
class Race:
    """Seconds a step for each contender in each round. The first is the one that is judged."""

    work: str
    seconds: dict

    def median(self):
        return np.median(self.seconds[US])

    def speed(self, peer):
        """The quartiles of our speed over the peer's, paired by round."""
        return np.percentile(np.divide(self.seconds[peer], self.seconds[US]), [25, 50, 75])


def values(shape, dtype=np.float32, seed=0):
    """A short random pattern, repeated. It avoids 0, where slots would decay into denormals."""
    random = np.random.default_rng(seed)
    pattern = random.uniform(0.5, 1.5, 4099) * random.choice([-1, 1], 4099)
    size = int(np.prod(shape))
    return np.tile(pattern.astype(dtype), size // 4099 + 1)[:size].reshape(shape)


def jitted(function, state, *operands, batches=((),), donate=True, agrees=True):
    """A JAX contender: `state = function(state, *operands, *batch)`, with each batch in turn."""
    function = jax.jit(function, donate_argnums=0 if donate else ())
    state = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.array(x), state)
    operands, batches = jax.device_put((operands, batches))
    batches = itertools.cycle(batches)

    def step():
        nonlocal state
        state = jax.block_until_ready(function(state, *operands, *next(batches)))

    return Contender(step, (lambda: jax.tree.leaves(state)[0]) if agrees else None)


def compiling(function, state, *operands):
    """A contender that traces and compiles `function` with JAX's caches empty."""

    def step():
        jax.clear_caches()
        jax.jit(function, donate_argnums=0).lower(state, *operands).compile()

    return Contender(step, compiles=True)


def race(work, contenders):
    """Peers that are not installed are given as None."""
    contenders = {name: x for name, x in contenders.items() if x}
    if contenders[US].compiles:
        rounds, calls = min(settings.rounds, 3), dict.fromkeys(contenders, 1)
    else:
        _compare_first_steps(work, contenders)
        rounds, calls = settings.rounds, {name: _calls(x.step) for name, x in contenders.items()}
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            seconds[name].append(_seconds(contender.step, calls[name]))
    return Race(work, seconds)


def _compare_first_steps(work, contenders):
    samples = {}
    for name, contender in contenders.items():
        contender.step()
        if contender.result:
            result = np.asarray(contender.result()).ravel()
            samples[name] = result[:: result.size // 2**20 | 1].astype(np.float32)
            tolerance = 1e-3 if result.itemsize > 2 else 1e-2
            np.testing.assert_allclose(
                samples[name], samples[US], tolerance, tolerance, False, f"{work}: {name}"
            )


def _calls(step):
    """A turn lasts long enough for the last contender's spinning threads not to matter."""
    return int(0.05 / settings.scale / min(_seconds(step, 1) for _ in range(2))) + 1


def _seconds(step, calls):
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - start) / calls
