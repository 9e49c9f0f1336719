"""Makes row steps follow the dense run of an optimizer."""

import math
import warnings
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from .._core import checks
from .._core.numerics import divide, scalar_dtype, wide
from .._core.rule import Idle
from .._core.transform import Transform, hyper, per_row
from .._core.types import ScalarOrSchedule, Tree
from . import bend, schedules
from .idle import CLOCK_SIZE, STAMP_SIZE, CatchUpState, split, stamp, tick, with_slots
from .state import like

_OP = "catch_up"
_SLOWEST = 0.9999
"""The largest ratio of one idle step's length to the last one's. Its tail has 160,000 terms."""


class Echo(NamedTuple):
    """Replaces a `CatchUpState` during a check, and records the gradient that reaches it."""

    heard: Array


def catch_up(
    tx: optax.GradientTransformation, weight_decay: ScalarOrSchedule = 0.0
) -> optax.GradientTransformation:
    """Wraps `tx` so that row steps give the results of its dense run, with AdamW's weight decay.

    A dense step also moves the rows outside the batch: momentum carries them on, their slots
    decay and weight decay shrinks them. Here a row takes all those steps at once when it is next
    used. Pass `opt_state` to `select_rows`, and call `settle` before you read a whole table.

    Args:
        tx: jaxapply's `adam`, `momentum`, `keras_momentum`, `rmsprop`, `add_sign`, `power_sign`,
            `adagrad`, `rowwise_adagrad` or `gradient_descent`. Its rate is a Python number or a
            schedule, because a row's future steps must be known.
        weight_decay: Each step also subtracts `learning_rate * weight_decay` times the weight.

    Examples:
        >>> params, tx = jnp.zeros(3), ja.catch_up(ja.momentum(1.0, 0.5))
        >>> opt_state = tx.init(params)
        >>> for row in 0, 1, 2:
        ...     rows = ja.select_rows(params, [row], opt_state)
        ...     grads = jax.grad(lambda small: -small[rows.ids].sum())(rows.params)
        ...     params, opt_state = ja.update_rows(tx, grads, opt_state, params, rows)
        >>> print(params, *(f"{x:.2f}" for x in ja.settle(params, opt_state)[0]))
        [1. 1. 1.] 1.75 1.50 1.00
    """
    if not isinstance(tx, Transform) or tx.idle is None:
        wanted = (
            "be jaxapply's adam, momentum, keras_momentum, rmsprop, add_sign, power_sign, adagrad, "
            "rowwise_adagrad or gradient_descent itself (put `optax.chain` or `optax.partition` "
            "around `catch_up`, use a schedule in place of `optax.inject_hyperparams`, and "
            "convert a Keras optimizer with `catch_up=True`)"
        )
        made_by = getattr(getattr(tx, "update", None), "__qualname__", type(tx).__name__)
        found = getattr(tx, "op", made_by.split(".")[0].replace("_Plan", "a `catch_up` already"))
        raise TypeError(checks.must(_OP, "tx", wanted, found))
    plan = _Plan(tx, hyper(_OP, "weight_decay", weight_decay, checks.NON_NEGATIVE))
    return optax.GradientTransformationExtraArgs(plan.init, plan.update)


class _Plan:
    """What every step of a run will do to an idle row."""

    def __init__(self, tx: Transform, weight_decay: Any) -> None:
        self.tx = tx
        self.hypers = {**tx.hypers, "weight_decay": weight_decay}
        self.decays_weights = callable(weight_decay) or checks.concrete(weight_decay) != 0
        for name, value in self.hypers.items():
            if isinstance(value, Array):
                raise schedules.injected(name)
        jax.eval_shape(self._read_decays, jnp.int32(0))

        last, climbs = schedules.last_usable(partial(self._value, "lr", jnp.float32))
        self.end = schedules.FOREVER if climbs else last
        peak = schedules.peak_share(partial(self._share, jnp.float32), self.end)

        self.pushes = max(self.decays["pushes"].values(), default=0.0)
        self.root = math.sqrt(max(self.decays["divides"].values(), default=1.0))
        self.slowest = self.pushes and self.pushes / max(self.root * (1 - peak), 1e-30)
        if self.slowest > _SLOWEST:
            wanted = (
                "let an idle row come to rest: its momentum (`b1 / sqrt(b2)` for Adam), divided by "
                f"`1 - learning_rate * weight_decay`, can be at most {_SLOWEST}"
            )
            raise ValueError(checks.must(_OP, "tx", wanted, f"{self.slowest:.6g}"))
        idle = partial(self._idle, jnp.float32)
        if self.pushes and self.decays["divides"]:
            self._warn_about(schedules.final_epsilon(lambda count: idle(count).epsilon))
        if self.pushes and climbs:
            schedules.check_rise(lambda count: idle(count).rate, last, self._length(jnp.float32))

    def _warn_about(self, epsilon: float) -> None:
        error = bend.largest_error(self.slowest, self.root, epsilon, self._length(jnp.float32))
        if error > 1e-3:
            warnings.warn(
                f"{_OP}: with these settings, a row's missed steps can differ from dense ones by "
                f"up to {error:.1%}. Raise `b2`, or lower `b1`, `eps` or `weight_decay`.",
                stacklevel=4,
            )

    def _read_decays(self, count: Array) -> None:
        idle = self._idle(jnp.float32, count)
        self.decays = {x: dict(getattr(idle, x)) for x in ("pushes", "divides", "fades")}
        for slot, decay in (idle.pushes | idle.divides | idle.fades).items():  # type: ignore[operator]
            if type(decay) is not float or not 0 <= decay <= 1:
                found = decay if type(decay) is float else "a schedule"
                wanted = f"decay its slot `{slot}` by a constant in [0, 1]"
                raise ValueError(checks.must(_OP, "tx", wanted, found))

    def _length(self, dtype: Any) -> int:
        """The idle steps after which a row has come to rest."""
        return math.ceil(math.log(jnp.finfo(dtype).eps, self.slowest))

    def _value(self, name: str, dtype: Any, count: Array) -> Any:
        x = self.hypers[name]
        return jnp.asarray(x(count)).astype(dtype) if callable(x) else x

    def _share(self, dtype: Any, count: Array) -> Array:
        """The share of each weight that decays in the step after `count` finished ones."""
        rate, decay = (self._value(x, dtype, count) for x in ("lr", "weight_decay"))
        return jnp.asarray(rate * decay, dtype)

    def _idle(self, dtype: Any, count: Array) -> Idle:
        values = {name: self._value(name, dtype, count) for name in self.tx.hypers}
        assert self.tx.idle
        return self.tx.idle(count.astype(dtype) + 1, **values)

    def _ahead(self, dtype: Any, count: Array) -> tuple[Any, ...]:
        """The tail after `count` steps, with its epsilon and bend."""
        if not self.pushes:
            return 0.0, 0.0, 0.0, 0.0
        later = jnp.arange(self._length(dtype), dtype=jnp.int32)
        counts = count + jnp.minimum(later, np.int32(schedules.FOREVER) - count)
        idle = jax.vmap(partial(self._idle, dtype))(counts)

        def powers(x: float) -> Array:
            return jnp.exp((later + 1).astype(dtype) * math.log(x))

        # The slots decay by the rounded factors, and the tail is sensitive to the difference.
        pushes, squared = (float(np.array(x, dtype)) for x in (self.pushes, self.root**2))
        terms = idle.rate.astype(dtype) * powers(pushes / math.sqrt(squared))
        if self.decays_weights:
            shares = jax.vmap(partial(self._share, dtype))(counts)
            terms *= jnp.exp(-jnp.cumsum(jnp.log1p(-shares)))
        terms = jnp.where(jnp.isfinite(terms) & (counts <= self.end), terms, 0)
        if not self.decays["divides"]:
            return terms.sum(), 0.0, 0.0, 0.0
        sizes, epsilons = jnp.abs(terms), idle.epsilon.astype(dtype)
        shares = jnp.where(sizes.any(), divide(sizes, sizes.sum()), (later == 0).astype(dtype))
        fading = powers(self.root) * (1 - divide(epsilons - epsilons[0], epsilons))
        return terms.sum(), epsilons[0] / (shares * fading).sum(), *bend.fit(shares, fading)

    def init(self, params: Tree, inner: Any = None) -> CatchUpState:
        """A fresh state, or one that goes on from `inner`, the state of a dense run."""
        if inner is None:
            inner = self.tx.init(params)
        else:
            _check_inner(inner, jax.eval_shape(self.tx.init, params))
        params = jax.tree.map(lambda x: checks.template(_OP, "params", x, "fc"), params)
        dtype = scalar_dtype(params)
        clocks = jnp.zeros((len(jax.tree.leaves(params)), CLOCK_SIZE), dtype)
        stamps = jax.tree.map(lambda x: per_row(x, 0, dtype, STAMP_SIZE), params)
        decays = jax.tree.map(lambda x: jnp.asarray(x, dtype), self.decays)
        return CatchUpState(inner, stamps, clocks, decays)

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **unused: Any
    ) -> tuple[Tree, Any]:
        """The missed steps and then this one, for every row that it is given."""
        if isinstance(state, Echo):
            heard = sum(
                jnp.abs(x).sum().astype(state.heard.dtype) for x in jax.tree.leaves(updates)
            )
            return updates, Echo(state.heard + heard)
        if not isinstance(state, CatchUpState):
            wanted = "be the CatchUpState from `init`"
            raise TypeError(checks.must(_OP, "state", wanted, type(state).__name__))
        if params is None:
            wanted = "be passed to `update`, since missed steps change them"
            raise ValueError(checks.must(_OP, "params", wanted, None))
        trees = {"params": params, "state.stamps": state.stamps}
        structure, leaves = checks.aligned(_OP, "updates", updates, trees)
        # A leaf whose gradient is None is frozen, and its clock stops.
        active = [
            grad is not None for _, grad, x in leaves for _ in jax.tree.leaves(x["state.stamps"])
        ]
        behind = split(state)
        slots = [x.current_slots() if on else x.slots for x, on in zip(behind, active, strict=True)]
        steps: Any
        inner: Any
        steps, inner = self.tx.update(updates, with_slots(state, slots), params)

        dtype = state.clocks.dtype
        share = self._share(dtype, state.inner.count)
        counts = jnp.stack([state.inner.count, inner.count])
        ahead = jax.vmap(lambda count: jnp.array(self._ahead(dtype, count), dtype))(counts)
        clocks = tick(state.clocks, jnp.log1p(-share), *ahead)
        clocks = jnp.where(np.array(active, bool)[:, None], clocks, state.clocks)

        moving = iter(np.flatnonzero(active))
        stamps, new = [lag.stamps for lag in behind], []
        for (_, _, parts), step in zip(leaves, structure.flatten_up_to(steps), strict=True):
            if step is not None:
                i = next(moving)
                var = jnp.asarray(parts["params"])
                var = var.astype(wide(var.dtype))
                missed = behind[i].movement(var)
                own = step.astype(var.dtype)
                if self.decays_weights:
                    own -= share.astype(var.dtype) * (var + missed)
                step, stamps[i] = (missed + own).astype(step.dtype), stamp(stamps[i], clocks[i])
            new.append(step)
        return structure.unflatten(new), CatchUpState(
            inner,
            like(state.stamps, stamps),
            clocks,
            jax.tree.map(jnp.full_like, state.decays, self.decays),
        )


def _check_inner(inner: Any, fresh: Any) -> None:
    """Compares shapes and not structures, because NNX wraps each array in a variable."""
    if _form(inner) != _form(fresh):
        raise TypeError(checks.must(_OP, "inner", f"be jaxapply's {_form(fresh)}", _form(inner)))
    for name, *both in zip(fresh._fields, inner, fresh, strict=True):
        found, wanted = ([np.shape(x) for x in jax.tree.leaves(field)] for field in both)
        if found != wanted:
            text = f"belong to `params`, with shapes {wanted} (pass only the leaves that it covers)"
            raise ValueError(checks.must(_OP, f"inner.{name}", text, f"shapes {found}"))


def _form(state: Any) -> str:
    """The type of `state` and the fields that it uses, such as `AdamState(count, m, v)`."""
    fields = [x for x in getattr(state, "_fields", ()) if getattr(state, x) is not None]
    return type(state).__name__ + (f"({', '.join(fields)})" if fields else "")
