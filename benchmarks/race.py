"""Times contenders in turn, in one process, once their results agree."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

import jax
import jax.numpy as jnp
import numpy as np

US = "jaxapply"
ON_CPU = jax.default_backend() == "cpu"


@dataclass
class Settings:
    """A `scale` above 1 shrinks every array by that factor, to try the benchmark itself."""

    rounds: int = 9
    scale: int = 1

    def size(self, full):
        return max(full // self.scale, 8)


settings = Settings()


def _wait_for_jax():
    """An accelerator works in order, so it has done everything when it has done one more thing."""
    jnp.zeros(()).block_until_ready()


@dataclass
class Contender:
    """`step()` takes so many `steps`. `result()` is given if the formula is ours.

    On a CPU, `step()` returns when it is done. An accelerator may run behind until `wait()`.
    """

    step: Callable
    result: Callable | None = None
    wait: Callable = _wait_for_jax
    steps: int = 1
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


def jitted(
    function,
    state,
    *operands,
    batches=((),),
    has_aux=False,
    steps=1,
    donate=True,
    agrees=True,
    jit=jax.jit,
):
    """A JAX contender: `state = function(state, *operands, *batch)`, with each batch in turn.

    With `has_aux`, the function returns the state and something else. A step waits for its results
    and never reads them, because under `ja.jit` a read would cost a pass over the table.
    """
    function = jit(function, donate_argnums=0 if donate else (), keep_unused=True)
    state = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.array(x), state)
    operands, batches = jax.device_put((operands, batches))
    batches = itertools.cycle(batches)

    def step():
        nonlocal state
        results = function(state, *operands, *next(batches))
        state = results[0] if has_aux else results
        if ON_CPU:
            jax.block_until_ready(results)

    result = (lambda: jax.tree.leaves(state)[0]) if agrees else None
    return Contender(step, result, lambda: jax.block_until_ready(state), steps)


def compiling(function, state, *operands, jit=jax.jit):
    """A contender that traces and compiles `function` with JAX's caches empty."""

    def step():
        jax.clear_caches()
        jit(function, donate_argnums=0).lower(state, *operands).compile()

    return Contender(step, compiles=True)


def race(work, contenders):
    """A `Race` for each of our contenders, against all the peers, from the same rounds.

    Ours come first. If there are several, each has the key `(US, how)`. A peer that is not
    installed is given as None.
    """
    contenders = {name: x for name, x in contenders.items() if x}
    seconds = _rounds(work, contenders)
    ours = {name: f"{work}, {name[1]}" for name in contenders if isinstance(name, tuple)}
    ours = ours or {US: work}
    theirs = {name: x for name, x in seconds.items() if name not in ours}
    return [Race(label, {US: seconds[name], **theirs}) for name, label in ours.items()]


def _rounds(work, contenders):
    compiles = any(x.compiles for x in contenders.values())
    if compiles:
        rounds, calls = min(settings.rounds, 3), dict.fromkeys(contenders, 1)
    else:
        _compare_first_steps(work, contenders)
        rounds, calls = settings.rounds, {name: _calls(x) for name, x in contenders.items()}
    seconds = {name: [] for name in contenders}
    for number in range(rounds):
        # Whoever follows a dense step finds the machine slower, so the order changes.
        for name, contender in Random(number).sample(list(contenders.items()), len(calls)):
            if calls[name] > 1:  # The last contender has emptied the caches.
                _seconds(contender, calls[name] // 4 + 1)
            seconds[name].append(_seconds(contender, calls[name]) / contender.steps)
        if compiles and sum(map(sum, seconds.values())) > 5:
            break
    return seconds


def _compare_first_steps(work, contenders):
    samples = []
    for name, contender in contenders.items():
        _seconds(contender, 1)
        if contender.result:
            result = np.asarray(contender.result()).ravel()
            samples.append(result[:: result.size // 2**20 | 1].astype(np.float32))
            tolerance = 1e-3 if result.itemsize > 2 else 1e-2
            np.testing.assert_allclose(
                samples[-1], samples[0], tolerance, tolerance, False, f"{work}: {name}"
            )


def _calls(contender):
    """A turn lasts long enough for the last contender's spinning threads not to matter."""
    turn, seconds = 0.05 / settings.scale, _seconds(contender, 1)
    return 1 if seconds > 2 * turn else int(turn / min(seconds, _seconds(contender, 1))) + 1


def _seconds(contender, calls):
    start = time.perf_counter()
    for _ in range(calls):
        contender.step()
    if not ON_CPU:
        contender.wait()
    return (time.perf_counter() - start) / calls
