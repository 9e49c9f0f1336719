"""Runs the elementwise part of a traced step as native loops, on one CPU device.

Each function here is given the plain JAX code that defines its result, and that runs everywhere
else. This package knows jaxprs, and nothing of optimizers.

    tail          finds the part of a whole step that is worth a `fuse`
    primitive     carries a jaxpr to the lowering, which chooses between it and a rewrite
    moves         the ways to read and write rows, which a jaxpr has as equations of their own
    graph         which values of the jaxpr a loop can compute, by the list in `operations`
    fusion        groups its results into loops
    terms         finds the sums of rows that a loop can add up as it goes
    calls         turns a group into a `program`, and a custom call
    readers       what that call must wait for, so that XLA copies nothing around it
    elementwise   a program, as vector instructions
    body          those for some elements, or for a row
    loops         the dense and row loops around a body
    hashing       the loops that find distinct ids, and where each lies
    runtime       compiles a loop and runs it on XLA's threads, with `ir` and `abi`
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from .._trees import Skeleton, split
from . import hashing
from .calls import gathering
from .fusion import with_loops
from .graph import Graph
from .moves import Mask, Put, SomeMove, Sums, Take
from .primitive import Rewrite, eager, may_apply, rewritable

__all__ = [
    "distinct",
    "eager",
    "fuse",
    "fuse_anew",
    "fuse_with_extras",
    "in_order",
    "mask",
    "put",
    "sums",
    "take",
]


State = TypeVar("State")
Extras = TypeVar("Extras")


def fuse(step: Callable[[State], State], state: State, *, has_weights: bool = False) -> State:
    """`step(state)`, whose leaves are written over those of `state`.

    If that `has_weights`, which a loss may read, it gets no loops where XLA would copy them.
    """
    return fuse_with_extras(lambda state: (step(state), None), state, has_weights=has_weights)[0]


def fuse_with_extras(
    step: Callable[[State], tuple[State, Extras]], state: State, *, has_weights: bool = False
) -> tuple[State, Extras]:
    """Like `fuse`, for a step that has other results too."""
    old, old_rest = split(state, _is_array)
    if not may_apply(old):
        return step(state)
    new_rests: list[Skeleton] = []

    def flat(arrays: list[Array]) -> list[Array]:
        new, new_rest = split(step(old_rest.fill(arrays)), _is_array)
        new_rests.append(new_rest)
        return new

    def rewrite(jaxpr: Any) -> Any:
        graph = Graph(jaxpr)
        before = dict(zip(old_leaves, graph.inputs, strict=False))
        after = zip(new_leaves, graph.outputs, strict=True)
        return with_loops(graph, {x: before[leaf] for leaf, x in after if leaf in before})

    results = rewritable("fuse", flat, old, rewrite, range(len(old) if has_weights else 0))
    old_leaves, new_leaves = old_rest.holes(), new_rests[-1].holes()
    return new_rests[-1].fill(results)


def fuse_anew(function: Callable[[Any], Sequence[Array]], operands: Any) -> Sequence[Array]:
    """`function(operands)`, whose results are written to new arrays."""

    def rewrite(jaxpr: Any) -> Any:
        graph = Graph(jaxpr)
        return with_loops(graph, dict.fromkeys(graph.outputs))

    return rewritable("fuse", function, operands, rewrite)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Array | jax.core.Tracer)


def take(plain: Callable[[Array, Array], Array], table: Array, ids: Array) -> Array:
    """`plain(table, ids)`, which must be a `Take`."""
    return _moved(lambda x: plain(x.table, x.ids), Take(table, ids), gathering)


def put(
    plain: Callable[[Array, Array, Array, tuple[Array, ...]], Array],
    table: Array,
    ids: Array,
    rows: Array,
    *,
    readers: Sequence[Array] = (),
) -> Array:
    """`plain(table, ids, rows, readers)`, which must be a `Put`.

    Under `fuse`, this and what feeds it visit each row once.
    """
    return _moved(lambda x: plain(*x), Put(table, ids, rows, tuple(readers)))


def mask(plain: Callable[[Array, Array], Array], table: Array, ids: Array, rows: Array) -> Array:
    """`plain(ids, rows)`, which must be a `Mask`.

    Under `fuse`, this and what feeds it visit each row once, and skip those outside the table.
    """
    return _moved(lambda x: plain(x.ids, x.rows), Mask(table, ids, rows))


def sums(plain: Callable[[Array, Array], Array], values: Array, places: Array) -> Array:
    """`plain(values, places)`, which must be `Sums`.

    Under `fuse`, each is added up as its row is visited, from whatever the values are made of.
    """

    def moved(move: Sums) -> list[Array]:
        return [_moved(lambda x: plain(*x), move)]

    return rewritable("fuse", moved, Sums(values, places), lambda x: with_loops(Graph(x), {}))[0]


def _moved(
    plain: Callable[[SomeMove], Array], move: SomeMove, alone: Rewrite | None = None
) -> Array:
    """A move, which has the rewrite `alone` unless it joins a loop of a `fuse`."""
    return rewritable("move", lambda x: [plain(x)], move, alone)[0]


def in_order(
    plain: Callable[..., Any], once: Callable[..., Any], tables: Sequence[Array], *operands: Any
) -> Any:
    """`plain(tables, *operands)`: for each id in turn, what `once` does for distinct ids.

    `once` has the same arguments, does its work with `take` and `put`, and closes over no array.
    """
    arguments = tables, *operands
    if not may_apply(jax.tree.leaves(arguments)):
        return plain(*arguments)
    traced = jax.make_jaxpr(once)(*arguments)  # Now, since `jax_enable_x64` may change later.

    def rewrite(_: Any) -> Any:
        return with_loops(Graph(traced), {}, in_order=True)

    return rewritable("in order", lambda x: list(plain(*x)), arguments, rewrite)


def distinct(plain: Callable[[Array], Any], ids: Array) -> Any:
    """`plain(ids)`: the distinct ids in order of appearance and then -1, and each id's place there.

    `ids` is a vector of int32, and a negative one has the place -1.
    """
    return rewritable("distinct", plain, ids, _distinct)


def _distinct(jaxpr: Any) -> Callable[..., Any]:
    room = jaxpr.out_avals[0].size
    buckets = jax.ShapeDtypeStruct((2 * room,), jnp.int32)
    call = jax.ffi.ffi_call(hashing.distinct(), [*jaxpr.out_avals, buckets])
    return lambda ids: call(ids)[:2]
