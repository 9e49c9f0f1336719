"""Which parameters are excluded from weight decay.

They are known by their paths, since `optax.partition` hides leaves.
"""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.tree_util import keystr

from .._core.types import Tree
from .refusal import refusal

ARGUMENT = "exclude_from_weight_decay"


def parse(op: str, excluded: Any) -> tuple[list[re.Pattern[str]], dict[str, bool]]:
    """The argument's patterns, or for each of its paths whether that parameter decays."""
    leaves = jax.tree.leaves_with_path(list(excluded) if isinstance(excluded, set) else excluded)
    if all(isinstance(x, (bool, np.bool_)) for _, x in leaves):
        return [], {keystr(path): not x for path, x in leaves}
    try:
        if not isinstance(excluded, Mapping) and all(isinstance(x, str) for _, x in leaves):
            return [re.compile(x) for _, x in leaves], {}
    except re.error as error:
        remedy = "Put a backslash before a character that is meant literally"
        wanted, received = "hold regular expressions", f"{error.pattern!r} ({error})"
        raise ValueError(refusal(op, ARGUMENT, wanted, received, remedy)) from None
    wanted = "be a list of names, or a tree like the parameters' with a bool for each"
    raise TypeError(refusal(op, ARGUMENT, wanted, reprlib.repr(excluded), 'Pass, say, ["bias"]'))


def name_of(path: Any) -> str:
    """A path as users' patterns see it, such as `dense/bias`."""
    return keystr(path, simple=True, separator="/")


def matches(patterns: Iterable[re.Pattern[str]], *names: str) -> bool:
    """Whether any of the patterns occurs in any of the names."""
    return any(pattern.search(name) for pattern in patterns for name in names)


def check_names(op: str, patterns: Sequence[re.Pattern[str]], names: Sequence[str]) -> None:
    """Refuses patterns that exclude nothing. Some may be unused, as in a list shared by models."""
    if patterns and not matches(patterns, *names):
        wanted = f"match one of the parameters {reprlib.repr(names)}"
        remedy = "Correct the names, or pass a tree of bools"
        raise ValueError(refusal(op, ARGUMENT, wanted, [x.pattern for x in patterns], remedy))


def checking(
    op: str,
    tx: optax.GradientTransformation,
    decays: Mapping[str, bool],
    patterns: Sequence[re.Pattern[str]],
) -> optax.GradientTransformation:
    """`tx`, whose `init` refuses exclusions that were meant for other parameters."""

    def init(params: Tree, *args: Any, **kwargs: Any) -> optax.OptState:
        mask_for(op, params, decays)
        leaves = jax.tree.leaves_with_path(params, _is_hidden)
        if not any(_is_hidden(x) for _, x in leaves):  # Or a name may be that of a hidden one.
            check_names(op, patterns, [name_of(path) for path, _ in leaves])
        return tx.init(params, *args, **kwargs)

    return tx._replace(init=init) if decays or patterns else tx


def _is_hidden(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def mask_for(
    op: str, params: Tree, decays: Mapping[str, bool], patterns: Sequence[re.Pattern[str]] = ()
) -> Tree:
    """Whether each parameter decays: as `decays` says of it or its subtree, unless it is named."""
    everywhere = all(decays.values())

    def listed(path: Any) -> bool:
        for length in range(len(path), -1, -1):
            if (key := keystr(path[:length])) in decays:
                return decays[key]
        wanted = "be in the tree that says which parameters are excluded from weight decay"
        remedy = f"Give any converted variables and `{ARGUMENT}` the tree structure that you train"
        raise ValueError(refusal(op, "params" + keystr(path), wanted, "another path", remedy))

    return jax.tree.map_with_path(
        lambda path, _: (everywhere or listed(path)) and not matches(patterns, name_of(path)),
        params,
    )
