"""Stores the results of a step, or of a round of a loop, over the arrays that they replace."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._core.rounding import Seed
from .._jaxpr import Var, shape
from .._native import fuse_with_extras
from . import ledger
from .coefficients import evaluator
from .devices import Picked, whole
from .lags import Lag
from .ledger import Book
from .values import Values


def finish(
    values: Values, outputs: Sequence[Var], inputs: Sequence[Var], lags: Sequence[Lag]
) -> tuple[list[Any], list[Book]]:
    """The `outputs`, and the book of each lag once it has recorded the step."""
    results, stamps = _stored(values, outputs, inputs, lags)
    books = []
    for lag, own in zip(lags, stamps, strict=True):
        old = values.book(lag)._replace(stamps=own)
        number = evaluator(values.value, old.ledger[0].dtype)
        new, due = ledger.recorded(lag.layout, old, lag.step or {}, number)
        books.append(new._replace(stamps=sweep(results, lag, old, due, seed(values, lag, outputs))))
    return results, books


def _stored(
    values: Values, outputs: Sequence[Var], inputs: Sequence[Var], lags: Sequence[Lag]
) -> tuple[list[Any], list[Array]]:
    """The `outputs` and the stamps of each lag, from one `fuse`. The keys here are positions."""
    plan = values.plan
    olds = {i: x for lag in lags for i, x in zip(lag.positions, lag.arrays, strict=True)}
    rest = {i: x for i, x in enumerate(outputs) if i not in olds}
    ready = {i: values.known[x] for i, x in rest.items() if x in values.known}
    written_alike, dense = defaultdict(list), {}
    for i, x in rest.items():
        if i not in ready and values.is_unbuilt(x):
            olds[i] = plan.base(x)
            written_alike[frozenset(plan.writes[x]), plan.head[x]].append(i)
        elif i not in ready:
            dense[i] = x
    olds |= _replaced(values, dense, inputs)

    def step(state: tuple[dict[int, Array], list[Array]]) -> Any:
        arrays, stamps = dict(state[0]), [*state[1]]
        inner = values.fork((olds[i], x) for i, x in arrays.items())
        for lag, own in zip(lags, stamps, strict=True):
            inner.fall_behind(lag, values.book(lag)._replace(stamps=own))
        for k, lag in enumerate(lags):
            old, now = [*(arrays[i] for i in lag.positions), stamps[k]], values.book(lag).age + 1
            *new, stamps[k] = inner.put([outputs[i] for i in lag.positions], old, now)
            arrays.update(zip(lag.positions, new, strict=True))
        for group in written_alike.values():
            new = inner.put([outputs[i] for i in group], [arrays[i] for i in group])
            arrays.update(zip(group, new, strict=True))
        arrays |= {i: inner.value(x) for i, x in dense.items()}
        in_place = {i: arrays.pop(i) for i in olds}
        return (in_place, stamps), arrays

    start = {i: values.value(x) for i, x in olds.items()}, [values.book(x).stamps for x in lags]
    (in_place, stamps), others = fuse_with_extras(step, start)
    results = ready | in_place | others
    return [results[i] for i in range(len(outputs))], stamps


def _replaced(values: Values, outputs: dict[int, Var], inputs: Sequence[Var]) -> dict[int, Var]:
    """For each dense output, the first input like it that it is about to be computed from."""
    free, found = {x: i for i, x in enumerate(inputs) if x not in values.plan.on_rows}, {}
    for i, var in outputs.items():
        behind = values.missing(var, lambda x: values.maker[x].invars if shape(x) else ())
        read = (y for x in behind if shape(x) for y in values.maker[x].invars)
        if alike := [x for x in read if x in free and x.aval == var.aval]:
            found[i] = min(alike, key=free.__getitem__)
            del free[found[i]]
    return found


def random_bits(values: Values, lag: Lag, outputs: Sequence[Var]) -> Var | None:
    """The bits by which the step rounds one of the lag's arrays at random, if it does."""
    calls = filter(None, (values.plan.rounding(outputs[i]) for i in lag.positions))
    return next((bits for call in calls for bits in call.invars[1:]), None)


def seed(values: Values, lag: Lag, outputs: Sequence[Var]) -> Seed | None:
    """Two words of those, so that the rows that catch up are rounded at random too."""
    if (bits := random_bits(values, lag, outputs)) is None:
        return None
    picked = Picked(values.head(lag.arrays).aval, jnp.arange(2, dtype=jnp.int32))
    words = whole(picked.collect(picked.zeroed(values.rows(bits, picked))), picked.table)
    return words[0].ravel()[0], words[1].ravel()[0] | 1


def sweep(results: list[Any], lag: Lag, book: Book, due: Array, seed: Seed | None) -> Array:
    """If `due`, brings the arrays of `lag` among the `results` up to date. Returns the stamps."""
    arrays, stamps = ledger.swept(lag.layout, [results[i] for i in lag.positions], book, due, seed)
    for i, x in zip(lag.positions, arrays, strict=True):
        results[i] = x
    return stamps
