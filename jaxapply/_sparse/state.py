"""The state of `catch_up`, and which arrays each of its books is for."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.tree_util import keystr

from .._core import checks
from .._core.types import Tree
from .layout import Layout
from .ledger import Book


class CatchUpState(NamedTuple):
    """The state of `catch_up`.

    Attributes:
        inner: The wrapped optimizer's state. Each row is as of the last step that touched it.
        stamps: Has the structure of the parameters. For each row of a table, an int32 says how many
            of the ledger's steps it has taken. A leaf that always steps densely has None.
        ages: For each table, how many steps its ledger holds.
        ledgers: For each table, what those steps did to an unused row, under a key that says which
            arrays it is about.
    """

    inner: Any
    stamps: Tree
    ages: tuple[Array, ...]
    ledgers: tuple[dict[str, tuple[Array, ...]], ...]


class Account(NamedTuple):
    """One table's part of a `CatchUpState`.

    Attributes:
        path: The table's path in the parameters.
        slots: The positions, among the leaves of `inner`, of the other arrays of the layout.
    """

    path: Any
    layout: Layout
    slots: list[int]
    book: Book


def accounts(op: str, state: CatchUpState) -> Iterator[Account]:
    if isinstance(state.ledgers, Mapping) and "pushes" in state.ledgers:
        raise _outdated(op)
    parts = jax.tree.leaves_with_path(state.stamps), state.ages, state.ledgers
    for (path, stamps), age, ledger in zip(*parts, strict=True):
        ((text, vectors),) = ledger.items()
        layout = Layout.parse(text)
        slots = [number - 1 for number in layout.features if number]
        yield Account(path, layout, slots, Book(stamps, age, tuple(vectors)))


def with_books(inner: Any, stamps: Tree, books: list[tuple[Layout, Book]]) -> CatchUpState:
    """The state that has these books, for the leaves that `stamps` has."""
    return CatchUpState(
        inner,
        jax.tree.unflatten(jax.tree.structure(stamps), [x.stamps for _, x in books]),
        tuple(x.age for _, x in books),
        tuple({str(layout): x.ledger} for layout, x in books),
    )


def is_state(node: Any) -> bool:
    return isinstance(node, CatchUpState)


def is_untyped(node: Any) -> bool:
    return isinstance(node, Mapping) and node.keys() >= {"inner", "stamps", "ledgers"}


def states_in(op: str, opt_state: Any) -> tuple[list[Any], Any]:
    """Flattens `opt_state` down to the states of `catch_up`, which must still have their type."""

    def ends(node: Any) -> bool:
        if isinstance(node, Mapping) and node.keys() >= {"inner", "stamps", "clocks"}:
            raise _outdated(op)
        if is_untyped(node):
            raise untyped(op)
        return is_state(node)

    return jax.tree.flatten(opt_state, ends)


def untyped(op: str) -> TypeError:
    wanted = (
        "keep its types (restore a checkpoint with `tx.init(params)` as its target; with NNX, give "
        "`sparse` the optimizer itself, and `settle` its `nnx.as_pure(optimizer.opt_state)`)"
    )
    return TypeError(checks.must(op, "opt_state", wanted, "a dict for a CatchUpState"))


def unsettled(purpose: str, found: str) -> ValueError:
    wanted = f"call `ja.settle(params, opt_state)` inside itself to {purpose}"
    return ValueError(checks.must("sparse", "step", wanted, found))


def _outdated(op: str) -> TypeError:
    wanted = "first pass through `params, opt_state = ja.upgrade(tx, params, opt_state)`"
    return TypeError(checks.must(op, "opt_state", wanted, "state that jaxapply 0.2 saved"))


def words(path: Any) -> tuple[str, ...]:
    """A path in a tree, spelt so that a dict's key can stand for an attribute."""
    return tuple(keystr((key,), simple=True) for key in path)


def by_path(tree: Tree, is_leaf: Any = None) -> dict[tuple[str, ...], Any]:
    return {words(path): x for path, x in jax.tree.leaves_with_path(tree, is_leaf)}


def ends_with(path: tuple[str, ...], ending: tuple[str, ...]) -> bool:
    """As the path of a slot does with that of its parameter."""
    return path[len(path) - len(ending) :] == ending
