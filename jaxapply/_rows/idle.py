"""Takes all the idle steps that a row has missed at once.

With a zero gradient, slots decay geometrically, and the weight coasts: it keeps moving by steps
that shrink geometrically. The distance that it has left to coast is a function of its slots, times
the `tail`, a weighted sum of the future rates. Between two steps the weight therefore moves by what
it had left then, less what it has left now.

A stamp is eight numbers. Four look back: the steps taken, the sum of `log(1 - lr * weight_decay)`,
and what rounding has dropped from each of those two sums. Four look ahead: the tail, and the
epsilon and the `bend` that go with it. A clock is the current stamp, followed by what lay ahead of
its first step, which applies to every row whose stamp is still zero. `settle` sets stamps and
clocks to zero, so that the next step may bring another learning rate.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from .._core import checks
from .._core.numerics import along_rows, sqrt, wide
from .._core.rounding import round_square
from .._core.types import Tree
from .._native import fuse
from .bend import correction
from .state import like

STAMP_SIZE, CLOCK_SIZE = 8, 12
Slots = dict[str, Array]


class CatchUpState(NamedTuple):
    """The state of `catch_up`.

    Attributes:
        inner: The wrapped optimizer's state. Each row is as of the last step that touched it.
        stamps: Has the structure of the parameters. Each row has eight numbers, which were copied
            from its parameter's clock when the row was last updated.
        clocks: For each leaf, twelve numbers that sum up the run since it was last settled.
        decays: What an idle step multiplies each slot by, grouped by the slot's part in the step.
    """

    inner: Any
    stamps: Tree
    clocks: Array
    decays: dict[str, dict[str, Array]]


def tick(clocks: Array, log_kept: Any, before: Array, after: Array) -> Array:
    """`clocks` a step later, given what lies ahead `before` that step and `after` it.

    The sums are compensated, to stay exact over billions of steps.
    """
    sums, dropped = clocks[:, :2], clocks[:, 2:4]
    gain = jnp.array([[1, log_kept]], clocks.dtype) + dropped
    total = sums + gain
    first = jnp.where(sums[:, :1] == 0, before[None], clocks[:, STAMP_SIZE:])
    after = jnp.broadcast_to(after, first.shape)
    return jnp.concatenate([total, gain - (total - sums), after, first], axis=1)


class Lag(NamedTuple):
    """How far behind the rows of one leaf are, with the slots that decay meanwhile."""

    slots: Slots
    stamps: Array
    clock: Array
    decays: Mapping[str, Mapping[str, Array]]

    def select(self, take: Callable[[Array], Array]) -> "Lag":
        """The lag of the rows that `take` picks."""
        return self._replace(slots=jax.tree.map(take, self.slots), stamps=take(self.stamps))

    def weights(self, var: Array) -> Array:
        """`var` up to date, in at least float32."""
        var = var.astype(wide(var.dtype))
        return var + self.movement(var)

    @jax.jit
    def movement(self, var: Array) -> Array:
        """What the missed steps add to `var`, which is at least float32."""

        def spread(x: Array) -> Array:
            return along_rows(x, var).astype(var.dtype)

        def left_to_coast(slots: Slots, ahead: Sequence[Array], kept: Any = 1) -> Array:
            (pushes,) = self.decays["pushes"]
            distance = spread(ahead[0] * kept) * slots[pushes].astype(var.dtype)
            for name in self.decays["divides"]:
                epsilon, *bend = map(spread, ahead[1:])
                size = sqrt(slots[name].astype(var.dtype)) + epsilon
                inverse = 1 / jnp.where(size == 0, 1, size)
                distance *= inverse * correction(bend, epsilon * inverse)
            return distance

        log_kept = self._since(1)
        moved = spread(jnp.expm1(log_kept)) * var
        if self.decays["pushes"]:
            blank, ahead = self.stamps[..., 0] == 0, range(4, STAMP_SIZE)
            stamped = [jnp.where(blank, self.clock[i + 4], self.stamps[..., i]) for i in ahead]
            then = left_to_coast(self.slots, stamped, jnp.exp(log_kept))
            moved += left_to_coast(self._decayed(), [self.clock[i] for i in ahead]) - then
        return jnp.where(spread(self._since(0)) != 0, moved, 0)

    @jax.jit
    def current_slots(self) -> Slots:
        """The slots up to date, in their own dtypes."""
        return {
            name: x.astype(self.slots[name].dtype)
            if name in self.decays["pushes"]
            else round_square(x, self.slots[name].dtype)
            for name, x in self._decayed().items()
        }

    def _since(self, column: int) -> Array:
        whole, rest = (self.clock[i] - self.stamps[..., i] for i in (column, column + 2))
        return whole + rest

    def _decayed(self) -> Slots:
        steps, result = self._since(0), {}
        for group in self.decays.values():
            for name, decay in group.items():
                slot = self.slots[name].astype(wide(self.slots[name].dtype))
                kept = jnp.exp(steps * jnp.where(steps > 0, jnp.log(decay), 0))
                result[name] = slot * along_rows(kept, slot).astype(slot.dtype)
        return result


def split(state: CatchUpState) -> list[Lag]:
    """The lag of each leaf that `state` covers."""
    names = _names(state)
    slots = {name: jax.tree.leaves(getattr(state.inner, name)) for name in names}
    return [
        Lag({name: slots[name][i] for name in names}, stamps, state.clocks[i], state.decays)
        for i, stamps in enumerate(jax.tree.leaves(state.stamps))
    ]


def with_slots(state: CatchUpState, slots: list[Slots]) -> Any:
    """The inner state, with the given slots for each leaf."""
    new = {name: like(state.stamps, [leaf[name] for leaf in slots]) for name in _names(state)}
    return state.inner._replace(**new)


def _names(state: CatchUpState) -> list[str]:
    return [name for group in state.decays.values() for name in group]


def stamp(stamps: Array, clock: Array) -> Array:
    """The stamp of `clock`, for every row of `stamps`."""
    clock = jnp.zeros_like(stamps) + jnp.expand_dims(clock[:STAMP_SIZE], range(stamps.ndim - 1))
    # Reading the old stamps makes XLA keep their sharding, and overwrite them only afterwards.
    return jnp.where(stamps == clock, stamps, clock)


def is_state(node: Any) -> bool:
    """Whether this part of an optimizer's state belongs to a `catch_up`."""
    return isinstance(node, CatchUpState)


def _nodes(op: str, opt_state: Any) -> tuple[list[Any], Any]:
    """Flattens `opt_state` down to the states of `catch_up`, which must still have their type."""

    def ends(node: Any) -> bool:
        if isinstance(node, Mapping) and node.keys() >= {"inner", "stamps", "clocks"}:
            wanted = (
                "keep its types (restore a checkpoint with `tx.init(params)` as its target, and "
                "read an NNX optimizer with `nnx.as_pure(optimizer.opt_state)`)"
            )
            raise TypeError(checks.must(op, "opt_state", wanted, "a dict for a CatchUpState"))
        return is_state(node)

    return jax.tree.flatten(opt_state, ends)


def words(path: Any) -> tuple[str, ...]:
    """A path in a tree, spelt so that a dict's key can stand for an attribute."""
    return tuple(keystr((key,), simple=True) for key in path)


def _covered(op: str, params: Tree, state: CatchUpState) -> Iterator[int]:
    """For each leaf that `state` covers, its position among the leaves of `params`."""
    leaves = {words(path): (i, x) for i, (path, x) in enumerate(jax.tree.leaves_with_path(params))}
    for path, stamps in jax.tree.leaves_with_path(state.stamps):
        position, param = leaves.get(words(path), (-1, None))
        if param is None or np.shape(param)[:1] != stamps.shape[:-1]:
            found = None if param is None else f"shape {np.shape(param)}"
            wanted = "be the whole parameter that `opt_state` was made for"
            raise ValueError(checks.must(op, "params" + keystr(path), wanted, found))
        yield position


def lags(op: str, params: Tree, opt_state: Any) -> dict[int, Lag]:
    """The lag of each leaf of `params` that a `catch_up` covers, keyed by its position."""
    return {
        position: lag
        for state in filter(is_state, _nodes(op, opt_state)[0])
        for position, lag in zip(_covered(op, params, state), split(state), strict=True)
    }


def settle(params: Tree, opt_state: optax.OptState) -> tuple[Tree, optax.OptState]:
    """Brings every row that `catch_up` covers up to date. Returns `(params, opt_state)`.

    Call it before you evaluate or export the weights. It makes one pass over each table; to save
    memory, call it in a `jit` that donates both arguments. To change the learning rate or to
    unfreeze a table, train on from the new pair. Otherwise the old pair gives the same result. Do
    not mix settled weights with the old state, or the reverse.

    Args:
        params: The full parameters.
        opt_state: Their optimizer's state. Without a `catch_up` in it, nothing changes.

    Examples:
        >>> params, tx = jnp.ones(3), ja.catch_up(ja.gradient_descent(0.5), weight_decay=1.0)
        >>> rows = ja.select_rows(params, [1], opt_state := tx.init(params))
        >>> params, opt_state = ja.update_rows(tx, 0 * rows.params, opt_state, params, rows)
        >>> print(params, ja.settle(params, opt_state)[0])
        [1.  0.5 1. ] [0.5 0.5 0.5]
    """
    leaves, structure = jax.tree.flatten(params)
    nodes, state_structure = _nodes("settle", opt_state)
    for i, state in enumerate(nodes):
        if is_state(state):
            covered = list(_covered("settle", params, state))
            settled, nodes[i] = _settle([leaves[position] for position in covered], state)
            for position, param in zip(covered, settled, strict=True):
                leaves[position] = param
    return jax.tree.unflatten(structure, leaves), jax.tree.unflatten(state_structure, nodes)


@jax.jit
def _settle(params: list[Array], state: CatchUpState) -> tuple[list[Array], CatchUpState]:
    def step(both: tuple[list[Array], CatchUpState]) -> tuple[list[Array], CatchUpState]:
        params, state = both
        behind = split(state)
        stamps = [stamp(lag.stamps, jnp.zeros_like(lag.clock)) for lag in behind]
        return [
            lag.weights(x).astype(x.dtype) for lag, x in zip(behind, params, strict=True)
        ], state._replace(
            inner=with_slots(state, [lag.current_slots() for lag in behind]),
            stamps=like(state.stamps, stamps),
            clocks=jnp.zeros_like(state.clocks),
        )

    return fuse(step, (params, state))
