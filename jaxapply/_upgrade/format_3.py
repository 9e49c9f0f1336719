"""Takes the steps that rows owe to the `catch_up` of jaxapply 0.3.

Each table has an int32 stamp for each row, an age, and a ledger. The ledger is a dict with one key,
the text of its layout, and under that a tuple of vectors, which a stamp indexes.

The layout says which features each array is made of after any run of idle steps. For Adam it reads
`0=quotient_2_3+x_0,2=x_2,3=x_3`. Array 0 is the table, and array `n` is leaf `n` of the inner
state, counted from 1. So the table keeps a share of itself and gains a quotient of two slots, which
only decay.
"""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from .._core import checks
from .._core.paths import StringPath, ends_with
from .._core.rounding import round_square
from .._sparse.ledger import basis as live
from .._sparse.ledger.catching_up import up_to_date
from .._sparse.ledger.classes import RowClasses
from .._sparse.ledger.entries import Field, Lost, Note, Share, blank_entry
from .checkpoint import OP, Arrays, Wrapper, dotted, mismatch, other_shape, tables_of

StoredFeature = tuple[str, tuple[int, ...]]
"""A feature's kind, and the numbers of the arrays that it reads."""

StoredLayout = tuple[tuple[int, tuple[StoredFeature, ...]], ...]
"""The number of each array, with its features."""

VectorName = tuple[Any, ...]
"""What a vector of the ledger holds, as `_vector_names` lists them."""

# How many terms the coefficient of each kind of feature has. A quotient's is a polynomial.
_TERMS = {"x": 1, "one": 1, "sign": 1, "quotient": 6, "peak": 0}
_FEATURE = rf"({'|'.join(_TERMS)})(_\d+)*"
_ARRAY = rf"\d+={_FEATURE}(\+{_FEATURE})*"


def take_owed_steps(wrapper: Wrapper, params: Arrays) -> tuple[Arrays, Arrays]:
    """Returns `params` and the wrapper's inner state, with every row up to date.

    The inner state must be in the order of the optimizer's own, since a layout counts its leaves.
    """
    params, inner = dict(params), dict(wrapper.inner)
    if all(checks.concrete(age) == 0 for age in wrapper.clocks.values()):
        # Nothing is owed. The stamps need not fit `params` then, as under `optax.flatten`.
        return params, inner
    tables = tables_of(wrapper, params)
    if len(wrapper.clocks) != len(tables):
        raise mismatch(f"{len(wrapper.clocks)} ledgers for {len(tables)} tables")

    for position, table in enumerate(tables):
        layout, vectors = _ledger(wrapper.history, position)
        slot_paths = _slot_paths(layout, inner, table, params)
        slots = [inner[path] for path in slot_paths]
        if any(np.shape(slot) != np.shape(params[table]) for slot in slots):
            raise other_shape(table)
        params[table], slots = _up_to_date(
            layout, params[table], slots, wrapper.stamps[table], vectors
        )
        inner.update(zip(slot_paths, slots, strict=True))
    return params, inner


def _ledger(ledgers: Arrays, position: int) -> tuple[StoredLayout, list[Array]]:
    """The layout and the vectors of the ledger at this position among a wrapper's."""
    own = {path[1:]: vector for path, vector in ledgers.items() if path[0] == str(position)}
    texts = {path[0] for path in own}
    if len(texts) != 1:
        raise _damaged(f"{len(texts)} layouts for ledger {position}")
    (text,) = texts
    layout = _parsed(text)
    paths = [(text, str(index)) for index in range(len(_vector_names(layout)))]
    if set(paths) != set(own):
        raise _damaged(f"{len(own)} vectors in place of {len(paths)} for the layout `{text}`")
    return layout, [own[path] for path in paths]


def _parsed(text: str) -> StoredLayout:
    """The layout that a ledger's key spells."""
    if not text.startswith("0=") or not re.fullmatch(f"{_ARRAY}(,{_ARRAY})*", text):
        raise _damaged(f"the unknown layout `{text}`")

    def feature(word: str) -> StoredFeature:
        kind, *numbers = word.split("_")
        return kind, tuple(int(number) for number in numbers)

    layout = []
    for equation in text.split(","):
        number, features = equation.split("=")
        layout.append((int(number), tuple(feature(word) for word in features.split("+"))))
    return tuple(layout)


def _vector_names(layout: StoredLayout) -> list[VectorName]:
    """The names of a ledger's vectors, in their stored order.

    "sum", i, feature, k    term `k` of the coefficient of a feature in array `i`
    "lost", i, feature, k   what rounding has dropped from that term
    "note", feature, k      of a quotient, the `c`, `d` and `e` of the divisor `sqrt(c * v + d) + e`
                            and the factor of `v` in any peak; of a peak, the largest such factor
    """
    terms = [
        (number, feature, k)
        for number, features in layout
        for feature in features
        for k in range(_TERMS[feature[0]])
    ]
    names: list[VectorName] = [("sum", *term) for term in terms]
    names += [("lost", *term) for term in terms]
    distinct = sorted({feature for _, features in layout for feature in features})
    for kind, arrays in distinct:
        if kind == "quotient":
            names += [("note", (kind, arrays), k) for k in range(len(arrays) + 1)]
    names += [("note", (kind, arrays), 0) for kind, arrays in distinct if kind == "peak"]
    return names


def _slot_paths(
    layout: StoredLayout, inner: Arrays, table: StringPath, params: Arrays
) -> list[StringPath]:
    """Where the arrays that follow the table in its layout are in the inner state."""

    def is_another_parameters(slot: StringPath) -> bool:
        owners = [path for path in params if ends_with(slot, path)]
        return bool(owners) and table not in owners

    by_number = dict(enumerate(inner, start=1))
    paths = []
    for number, _ in layout[1:]:
        if number not in by_number or is_another_parameters(by_number[number]):
            name = dotted(("params", *table))
            raise mismatch(f"a ledger for other slots than those of `{name}`")
        paths.append(by_number[number])
    return paths


def _damaged(found: str) -> ValueError:
    wanted = "hold the whole of each ledger that `catch_up` saved"
    return ValueError(checks.must(OP, "saved", wanted, found))


@jax.jit(static_argnums=0)
def _up_to_date(
    layout: StoredLayout,
    table: Array,
    slots: Sequence[Array],
    stamps: Array,
    vectors: Sequence[Array],
) -> tuple[Array, list[Array]]:
    """A table and its slots after the steps that each row has missed, in their own dtypes."""
    sharding = jax.typeof(stamps).sharding
    options = {"out_sharding": sharding} if sharding.mesh.explicit_axes else {}
    entries = {
        name: vector.at[stamps].get(mode="clip", **options)
        for name, vector in zip(_vector_names(layout), vectors, strict=True)
    }
    new_table, *new_slots = _by_live_formula(layout, [table, *slots], entries)
    features = [feature for _, own in layout for feature in own]
    divisors = {x for kind, arrays in features if kind == "quotient" for x in arrays[1:]}
    rounded = [
        round_square(new, old.dtype) if number in divisors else new.astype(old.dtype)
        for (number, _), new, old in zip(layout[1:], new_slots, slots, strict=True)
    ]
    return new_table.astype(table.dtype), rounded


def _by_live_formula(
    layout: StoredLayout, arrays: Sequence[Array], entries: dict[VectorName, Array]
) -> list[Array]:
    """The arrays of a layout up to date, given each row's entry in each vector of its ledger.

    This is the only function here that knows today's ledger, and it changes when that does.
    """
    places = {number: place for place, (number, _) in enumerate(layout)}
    kinds = {"x": live.LINEAR, "one": live.CONSTANT, "peak": live.MAXIMUM}

    def feature(stored: StoredFeature) -> live.Feature:
        kind, numbers = stored
        return live.Feature(kinds.get(kind, kind), tuple(places[x] for x in numbers))

    def field(name: VectorName) -> Field:
        if name[0] == "note":
            return Note(feature(name[1]), name[2])
        share = Share(places[name[1]], feature(name[2]), name[3])
        return Lost(share) if name[0] == "lost" else share

    features = tuple(tuple(map(feature, own)) for _, own in layout)
    basis = live.RecurrenceBasis(features, RowClasses.by([], len(arrays[0])))
    by_field = {field(name): x for name, x in entries.items()}
    return up_to_date(basis, arrays, [by_field[x] for x in blank_entry(basis)])
