"""Samples the schedules of a `catch_up`, and refuses those that its closed form cannot follow."""

import bisect
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._core import checks

_OP = "catch_up"
_HUGE = 1e10
"""A rate that no run uses. A schedule that reaches it was meant to stop earlier."""
FOREVER = 2**31 - 1
_COUNTS = np.geomspace(1, FOREVER, 4096).astype(np.int32) - 1
"""The steps at which schedules are checked."""


def peak_share(share: optax.Schedule, end: int) -> float:
    """The largest share of a weight that decays in one step, which must be below 1."""
    shares = _sampled("lr", share, np.minimum(_COUNTS, end))
    peak = float(np.max(shares, initial=0, where=np.isfinite(shares)))
    if peak >= 1:
        wanted = "be below 1 at every step (hold a schedule constant once the run is over)"
        i = (shares >= 1).argmax()
        found = f"{shares[i]:.3g} at count {_COUNTS[i]}"
        raise ValueError(checks.must(_OP, "learning_rate * weight_decay", wanted, found))
    return peak


def check_rise(rate: optax.Schedule, last: int, length: int) -> None:
    """Refuses a rate that climbs until `last`, too fast for a tail of this `length` to shrink."""
    now = np.minimum(_COUNTS, last)
    then = np.maximum(now - length, 10)  # A warm-up may start from zero.
    rates, earlier = np.split(np.abs(_sampled("lr", rate, np.concatenate([now, then]))), 2)
    last_fall = np.flatnonzero(rates[1:] < rates[:-1]).max(initial=0)
    soars = rates > 1e3 * np.maximum(earlier, rates[: last_fall + 1].max())
    if soars.any():
        wanted = "not soar (hold a rising schedule constant once the run is over)"
        found = f"one that has no limit, and rises a thousandfold by count {now[soars][0]}"
        raise ValueError(checks.must(_OP, "learning_rate", wanted, found))


def final_epsilon(epsilon: optax.Schedule) -> float:
    """The value that `epsilon` ends at. It may not fall, or rise fast."""
    values = _sampled("eps", epsilon)
    steady = values / np.sqrt(_COUNTS + 1.0)
    rises = values >= 0.99 * np.maximum.accumulate(values)
    fine = rises & (steady <= 1.01 * np.minimum.accumulate(steady))
    if not fine.all():
        wanted = "be non-negative, and constant or rising no faster than `sqrt(count + 1)`"
        i = fine.argmin()
        found = f"{values[0]:.3g} at first and {values[i]:.3g} at count {_COUNTS[i]}"
        raise ValueError(checks.must(_OP, "eps", wanted, found))
    return values[-1]


def _sampled(name: str, schedule: optax.Schedule, counts: np.ndarray = _COUNTS) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        values = checks.concrete(jax.jit(jax.vmap(schedule))(counts))
    if values is None:
        raise injected(name)
    return values


def last_usable(rate: optax.Schedule) -> tuple[int, bool]:
    """The last count before `rate` is huge or NaN, and whether it climbs there.

    A rate that jumps there has ended: it is undefined after the run, or overflows int32.
    """
    usable = np.abs(_sampled("lr", rate)) < _HUGE
    if usable.all() or not usable[0]:
        return FOREVER, False
    with jax.ensure_compile_time_eval():  # The whole climb can lie between two samples.
        counts = range(_COUNTS[usable.argmin()])
        last = bisect.bisect(counts, False, key=lambda x: not abs(rate(jnp.int32(x))) < _HUGE) - 1
        return last, bool(abs(rate(jnp.int32(last))) > math.sqrt(_HUGE))


def injected(name: str) -> TypeError:
    """The error for a setting that is known only at run time."""
    wanted = (
        "be a Python number or a schedule of the step alone, since a row's future steps must be "
        "known (`optax.inject_hyperparams` and other values set at run time cannot be followed)"
    )
    name = {"lr": "learning_rate", "epsilon": "eps"}.get(name, name)
    return TypeError(checks.must(_OP, name, wanted, "a JAX array"))
