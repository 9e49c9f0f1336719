"""Runs the elementwise part of a traced step as native loops, on one CPU device.

Each function here is given the plain JAX code that defines its result, and that runs everywhere
else. This package knows jaxprs, and nothing of optimizers.

    primitive     carries a jaxpr to the lowering, which chooses between it and a rewrite
    graph         flattens the jaxpr
    fusion        groups its results into loops
    calls         turns a group into a program, and a custom call
    elementwise   a program, as vector instructions
    loops         the dense and row loops around those
    hashing       the loop that finds distinct ids
    runtime       compiles a loop and runs it on XLA's threads, with `ir` and `abi`
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from . import hashing
from .calls import gathering
from .fusion import with_loops
from .primitive import eager, either, may_apply

__all__ = ["distinct", "eager", "fuse", "fuse_with_extras", "in_order", "mask", "put", "take"]


State = TypeVar("State")
Extras = TypeVar("Extras")


def fuse(step: Callable[[State], State], state: State) -> State:
    """`step(state)`, whose leaves are written over those of `state`."""
    return fuse_with_extras(lambda state: (step(state), None), state)[0]


def fuse_with_extras(
    step: Callable[[State], tuple[State, Extras]], state: State
) -> tuple[State, Extras]:
    """Like `fuse`, for a step that has other results too."""
    old, with_arrays = _split(state)
    if not may_apply(list(old.values())):
        return step(state)
    replaces: dict[int, int] = {}
    rebuilders = []

    def flat(*arrays: Array) -> list[Array]:
        new, rebuild = _split(step(with_arrays(arrays)))
        argument = {leaf: i for i, leaf in enumerate(old)}
        replaces.update({i: argument[leaf] for i, leaf in enumerate(new) if leaf in argument})
        rebuilders.append(rebuild)
        return list(new.values())

    results = either("fuse", flat, *old.values(), rewrite=partial(with_loops, replaces=replaces))
    return rebuilders[0](results)


def _split(tree: Any) -> tuple[dict[int, Array], Callable[[Sequence[Array]], Any]]:
    """The JAX arrays among the leaves, by position, and a function that puts others there."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree)
    others = {i: x for i, x in enumerate(leaves) if not isinstance(x, Array)}

    def rebuild(arrays: Sequence[Array]) -> Any:
        given = iter(arrays)
        return structure.unflatten(
            others[i] if i in others else next(given) for i in range(structure.num_leaves)
        )

    return {i: x for i, x in enumerate(leaves) if i not in others}, rebuild


def take(plain: Callable[..., Array], table: Array, ids: Array) -> Array:
    """`plain(table, ids)`: the rows at a vector of ids, and zeros for those outside the table.

    Here and in `put`, a row is any number of last axes, and an id counts through all the others.
    """
    return either("take", lambda *args: [plain(*args)], table, ids, rewrite=gathering)[0]


def put(
    plain: Callable[..., Array], table: Array, ids: Array, rows: Array, *readers: Array
) -> Array:
    """`plain(table, ids, rows, *readers)`: the table with `rows` at the distinct ids inside it.

    Under `fuse`, this and what feeds it visit each row once. `readers` were taken from the table
    outside the `fuse`, and are named so that XLA need not copy the table for them.
    """
    return either("put", lambda *args: [plain(*args)], table, ids, rows, *readers)[0]


def mask(plain: Callable[..., Array], table: Array, ids: Array, rows: Array) -> Array:
    """`plain(ids, rows)`: the rows, with zeros where the id lies outside the table.

    Under `fuse`, this and what feeds it visit each row once, and skip those outside.
    """
    return either("mask", lambda _, *args: [plain(*args)], table, ids, rows)[0]


def in_order(
    plain: Callable[..., Any], once: Callable[..., Any], tables: Sequence[Array], *operands: Any
) -> Any:
    """`plain(tables, *operands)`: for each id in turn, what `once` does for distinct ids.

    `once` has the same arguments, does its work with `take` and `put`, and closes over no array.
    """
    structure: Any
    leaves, structure = jax.tree.flatten((tables, *operands))

    def flat(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arrays: list(function(*structure.unflatten(arrays)))

    if not may_apply(leaves):
        return plain(tables, *operands)
    traced = jax.make_jaxpr(flat(once))(*leaves)  # Now, since `jax_enable_x64` may change later.
    return either(
        "in order", flat(plain), *leaves, rewrite=lambda _: with_loops(traced, {}, in_order=True)
    )


def distinct(plain: Callable[[Array], Any], ids: Array) -> Any:
    """`plain(ids)`: the distinct ids in order of appearance and then -1, and each id's place there.

    `ids` is a vector of int32, and a negative one has the place -1.
    """
    return either("distinct", plain, ids, rewrite=_distinct)


def _distinct(jaxpr: Any) -> Callable[..., Any]:
    room = jaxpr.out_avals[0].size
    buckets = jax.ShapeDtypeStruct((2 * room,), jnp.int32)
    call = jax.ffi.ffi_call(hashing.distinct(), [*jaxpr.out_avals, buckets])
    return lambda ids: call(ids)[:2]
