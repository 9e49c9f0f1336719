"""Makes any optimizer leave alone the rows whose gradient is zero."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from .._core import checks
from .._core.numerics import along_rows
from .._core.paths import leaves_by_path, path_strings
from .._core.types import Tree
from .cycles import refusal, spread_over_calls


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wraps `tx` so that a row whose gradient is all zero keeps its weights and its slots.

    A row is an entry along the first axis of any parameter. The state is that of `tx`, whose step
    count advances for all rows together. The results are the same with or without `sparse`.

    `torch.optim.SparseAdam` and TensorFlow's sparse optimizers do the same, except that they also
    step a row that was looked up but whose gradient is zero.

    Args:
        tx: Any Optax transform whose slots have the structure of the parameters. One that spreads
            a step over several calls is refused, since a row would miss the call that finishes
            it. Put `lazy` inside such a wrapper, as in `optax.MultiSteps(ja.lazy(tx), k)`.

    Examples:
        >>> params, tx = jnp.ones(3), ja.lazy(optax.adamw(0.5, weight_decay=1.0))
        >>> grads = jnp.array([0.0, -1e-12, 0.0])
        >>> print(ja.apply_gradients(tx, grads, tx.init(params), params)[0].round(2))
        [1.  0.5 1. ]
    """
    inner = optax.with_extra_args_support(checks.transform("lazy", "tx", tx))
    checked = set()  # The structures of the calls so far, so that eager steps are traced once.

    def update(updates: Tree, state: Any, params: Tree = None, **extra_args: Any) -> Any:
        grads = {path: x for path, x in leaves_by_path(updates).items() if np.ndim(x)}
        used = {key: jnp.any(jnp.asarray(x) != 0, range(1, np.ndim(x))) for key, x in grads.items()}
        old = dict(jax.tree.leaves_with_path(state))
        steps, new_state = inner.update(updates, state, params, **extra_args)
        leaves, structure = jax.tree.flatten((updates, state))
        form = structure, *map(np.shape, leaves)
        if form not in checked:
            _check_one_call(lambda *both: inner.update(*both, params, **extra_args), updates, state)
            checked.add(form)

        def chosen(path: Any, new: Any, unused: Any) -> Any:
            rows = _rows_of(path_strings(path), new, used)
            return new if rows is None else jnp.where(along_rows(rows, new), new, unused)

        def slot(path: Any, new: Any) -> Any:
            joined = np.shape(new) == (sum(map(np.size, jax.tree.leaves(updates))),)
            if joined and grads and _rows_of(path_strings(path), new, used) is None:
                wanted = "keep its slots row by row (put `optax.flatten` on the other parameters)"
                raise ValueError(checks.must("lazy", "tx", wanted, f"one vector, `{keystr(path)}`"))
            return chosen(path, new, old.get(path, new))

        steps = jax.tree.map_with_path(lambda path, x: chosen(path, x, jnp.zeros_like(x)), steps)
        return steps, jax.tree.map_with_path(slot, new_state)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _check_one_call(update: Any, grads: Tree, state: Any) -> None:
    for path in spread_over_calls(update, grads, state):
        outside = "accumulate outside it, as in `optax.MultiSteps(ja.lazy(tx), k)`"
        raise refusal("lazy", path, f"{outside}, or, to stay on rows,")


def _rows_of(path: tuple[str, ...], leaf: Any, used: dict[tuple[str, ...], Array]) -> Array | None:
    """Which rows are used of the parameter with this leaf's height, whose path ends the leaf's."""
    endings = (used.get(path[start:]) for start in range(len(path) + 1))
    return next((x for x in endings if x is not None and x.shape == np.shape(leaf)[:1]), None)
