"""Lets the rows that a step does not use take that step later."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from .._core import checks
from .._core.numerics import wide
from .._core.rounding import check_key, seed_of
from .._core.skipping import skipping_none
from .._core.transform import Transform, check_params, check_state, hyper, value_at
from .._core.types import ScalarOrSchedule, Tree, is_none
from .._sparse.ledger import new_book
from .._sparse.marks import settled, up_to_date, with_missed
from .._sparse.state import (
    Account,
    CatchUpState,
    accounts,
    by_path,
    ends_with,
    is_state,
    states_in,
    with_books,
    words,
)
from .tables import layouts

_OP = "catch_up"


def catch_up(
    tx: optax.GradientTransformation, weight_decay: ScalarOrSchedule = 0.0
) -> optax.GradientTransformation:
    """Wraps `tx` so that one step a call can run on rows, and still give the dense results.

    A dense step also moves the rows outside the batch: momentum carries them on, their slots decay
    and weight decay shrinks them. Under `sparse`, the state records each such step, and a row takes
    all those that it missed when it is next read. Call `settle` before you read a table elsewhere.

    `init(params, inner=state)` goes on from the `state` of a dense run of `tx`.

    Args:
        tx: An elementwise optimizer, such as `optax.adamw`, with any schedules, masks and clipping.
            `init` refuses one whose unused rows cannot catch up.
        weight_decay: For jaxapply's own optimizers, which have none. Each step also subtracts
            `learning_rate * weight_decay` times the weight.

    Examples:
        >>> table, tx = jnp.zeros(100_000), ja.catch_up(optax.sgd(1.0, momentum=0.5))
        >>> @jax.jit(donate_argnums=(0, 1))
        ... @ja.sparse
        ... def step(table, opt_state, row):
        ...     grads = jax.grad(lambda table: -table[row])(table)
        ...     return ja.apply_gradients(tx, grads, opt_state, table)
        >>> opt_state = tx.init(table)
        >>> for row in 0, 1, 2:
        ...     table, opt_state = step(table, opt_state, row)
        >>> print(table[:3], ja.settle(table, opt_state)[0][:3])
        [1. 1. 1.] [1.75 1.5  1.  ]
    """
    inner = optax.with_extra_args_support(checks.transform(_OP, "tx", tx))
    if callable(weight_decay) or checks.concrete(weight_decay) != 0:
        inner = _decaying(tx, hyper(_OP, "weight_decay", weight_decay, checks.NON_NEGATIVE))
    return optax.GradientTransformationExtraArgs(partial(_init, inner), partial(_update, inner))


def _decaying(tx: Any, weight_decay: Any) -> optax.GradientTransformationExtraArgs:
    if not isinstance(tx, Transform):
        wanted = (
            "be 0 unless `tx` is one of jaxapply's optimizers, whose rate is known (use "
            "`optax.adamw`, or put `optax.add_decayed_weights` in `tx`)"
        )
        raise TypeError(checks.must(_OP, "weight_decay", wanted, weight_decay))
    factors = tx.learning_rate, weight_decay

    def update(updates: Tree, state: Any, params: Tree, **extra_args: Any) -> tuple[Tree, Any]:
        rate, decay = (value_at(x, state.count) for x in factors)

        def decayed(step: Any, param: Any) -> Any:
            if step is None:
                return None
            dtype = wide(step.dtype)
            loss = jnp.asarray(rate * decay, dtype) * jnp.asarray(param, dtype)
            return (step.astype(dtype) - loss).astype(step.dtype)

        steps, state = tx.update(updates, state, params, **extra_args)
        return jax.tree.map(decayed, steps, params, is_leaf=is_none), state

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _init(tx: Any, params: Tree, inner: Any = None) -> CatchUpState:
    if inner is None:
        inner = tx.init(params)
    elif _form(inner) != (form := _form(jax.eval_shape(tx.init, params))):
        wanted = f"be the wrapped optimizer's state for `params`, a {form}"
        raise TypeError(checks.must(_OP, "inner", wanted, _form(inner)))
    if any(map(is_state, jax.tree.leaves(inner, is_state))):
        raise TypeError(checks.must(_OP, "tx", "be wrapped only once", "a `catch_up` already"))
    leaves, structure = jax.tree.flatten(params)
    found = layouts(tx, params, inner)
    books = [
        (x, new_book(x, [checks.template(_OP, "params", leaves[i], "f")])) for i, x in found.items()
    ]
    tables = jax.tree.unflatten(structure, [i if i in found else None for i in range(len(leaves))])
    return with_books(inner, tables, books)


def _form(state: Any) -> str:
    """Has shapes and no structure, because NNX wraps each array in a variable."""
    return f"{type(state).__name__} of shapes {[np.shape(x) for x in jax.tree.leaves(state)]}"


def _update(tx: Any, updates: Tree, state: Any, params: Tree = None, **extra_args: Any) -> Any:
    """The missed steps and then this one, for every row. `sparse` sees that it can skip most."""
    states_in(_OP, state)
    check_state(_OP, state, CatchUpState)
    check_params(_OP, params, "missed steps change them")
    current, state = _caught_up(_OP, params, state, lambda _, *x: up_to_date(*x), by_path(updates))
    update, shown = partial(tx.update, **extra_args), _with_frozen(current, state)
    steps, inner = skipping_none(update, updates, state.inner, shown)
    steps = jax.tree.map(with_missed, steps, current, params, is_leaf=is_none)
    return steps, state._replace(inner=inner)


def _with_frozen(params: Tree, state: CatchUpState) -> Tree:
    """`apply_gradients` hides frozen parameters, but Optax needs one wherever it has slots."""
    if not any(map(is_none, jax.tree.leaves(params, is_none))):
        return params
    slots = sorted(by_path(state.inner).items(), key=lambda x: len(x[0]))

    def stand_in(path: Any, _: Any) -> Any:
        return next((jnp.zeros_like(x) for own, x in slots if ends_with(own, words(path))), None)

    stand_ins = jax.tree.map_with_path(stand_in, state.stamps, is_leaf=is_none)
    return jax.tree.map(lambda x, y: y if x is None else x, params, stand_ins, is_leaf=is_none)


def _caught_up(op: str, params: Tree, state: CatchUpState, how: Any, only: Any) -> Any:
    """`(params, state)` after `how(position, layout, arrays, book)` for `only` these paths."""
    (leaves, structure), (slots, slots_structure) = map(jax.tree.flatten, (params, state.inner))
    books = []
    for account in accounts(op, state):
        path, layout, places, book = account
        if only is None or words(path) in only:
            i = _position(op, params, account)
            (leaves[i], *new), book = how(i, layout, [leaves[i], *(slots[k] for k in places)], book)
            for k, x in zip(places, new, strict=True):
                slots[k] = x
        books.append((layout, book))
    inner = jax.tree.unflatten(slots_structure, slots)
    return jax.tree.unflatten(structure, leaves), with_books(inner, state.stamps, books)


def _position(op: str, params: Tree, account: Account) -> int:
    """Where the table of an account lies among the leaves of `params`."""
    leaves, path = by_path(params), words(account.path)
    if np.shape(leaves.get(path, 0))[:1] != np.shape(account.book.stamps):
        wanted = "be the whole parameter that `opt_state` was made for"
        found = f"shape {np.shape(leaves[path])}" if path in leaves else None
        raise ValueError(checks.must(op, "params" + keystr(account.path), wanted, found))
    return [*leaves].index(path)


def lagging(op: str, params: Tree, opt_state: Any) -> dict[int, tuple[Account, list[Array]]]:
    """The account and the slots of each table that may be behind, by its position in `params`."""
    tables = {}
    for state in filter(is_state, states_in(op, opt_state)[0]):
        slots = jax.tree.leaves(state.inner)
        for account in accounts(op, state):
            if (position := _position(op, params, account)) in tables:
                wanted, found = "have one `catch_up` for each table", keystr(account.path)
                raise ValueError(checks.must(op, "opt_state", wanted, f"two for `params{found}`"))
            tables[position] = account, [slots[i] for i in account.slots]
    return tables


def settle(
    params: Tree, opt_state: optax.OptState, *, rounding_key: Array | None = None
) -> tuple[Tree, optax.OptState]:
    """Brings every row that `catch_up` covers up to date. Returns `(params, opt_state)`.

    Call it before you evaluate or export the weights. It makes one pass over each table, which is
    in place in a `jit` that donates both arguments. Train on from both results or from neither:
    settled weights with the old state would take the missed steps twice.

    Args:
        params: The full parameters.
        opt_state: Their optimizer's state. Without a `catch_up` in it, nothing changes.
        rounding_key: A new random key, to round half-precision rows at random, as in
            `apply_gradients`.

    Examples:
        >>> params, tx = jnp.ones(3), ja.catch_up(ja.gradient_descent(0.5), weight_decay=1.0)
        >>> rows = ja.select_rows(params, [1], opt_state := tx.init(params))
        >>> params, opt_state = ja.update_rows(tx, 0 * rows.params, opt_state, params, rows)
        >>> print(params, ja.settle(params, opt_state)[0])
        [1.  0.5 1. ] [0.5 0.5 0.5]
    """
    check_key("settle", rounding_key)
    for account, _ in lagging("settle", params, opt_state).values():
        if hasattr(account.book.age, "get_metadata"):  # It is one of NNX's variables.
            wanted = "hold plain arrays (with NNX, pass both arguments through `nnx.as_pure`)"
            raise TypeError(checks.must("settle", "opt_state", wanted, "NNX's variables"))

    def how(position: int, layout: Any, arrays: Any, book: Any) -> Any:
        seed = None if rounding_key is None else seed_of(jax.random.fold_in(rounding_key, position))
        return settled(layout, arrays, book, seed)

    nodes, structure = states_in("settle", opt_state)
    for i, state in enumerate(nodes):
        if is_state(state):
            params, nodes[i] = _caught_up("settle", params, state, how, None)
    return params, jax.tree.unflatten(structure, nodes)
