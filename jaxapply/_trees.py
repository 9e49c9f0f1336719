"""Takes the arrays out of a tree, and puts others back in their places."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import jax


@dataclass(frozen=True, eq=False)
class Skeleton:
    """A tree from which some leaves have been taken out.

    Attributes:
        structure: The structure of the whole tree.
        others: The leaves that were left in, by their positions among all the leaves, in order.
    """

    structure: Any
    others: dict[int, Any]

    def fill(self, leaves: Iterable[Any]) -> Any:
        """The tree, with these leaves in place of those that were taken out."""
        return self.structure.unflatten(self.leaves(leaves))

    def leaves(self, taken: Iterable[Any]) -> list[Any]:
        """All the leaves, with these in place of those that were taken out."""
        leaves = list(islice(taken, self.structure.num_leaves - len(self.others)))
        for position, leaf in self.others.items():
            leaves.insert(position, leaf)
        return leaves

    def holes(self) -> list[int]:
        """The position, among all the leaves, of each leaf that was taken out."""
        return [i for i in range(self.structure.num_leaves) if i not in self.others]

    def paths(self) -> list[Any]:
        """The path of each leaf that was taken out."""
        numbered = self.structure.unflatten(range(self.structure.num_leaves))
        paths = [path for path, _ in jax.tree.leaves_with_path(numbered)]
        return [paths[i] for i in self.holes()]

    def spread(self, prefix: Any) -> list[Any]:
        """For each leaf that was taken out, its entry in a prefix of the tree."""
        entries = spread(prefix, self.structure)
        return [entries[i] for i in self.holes()]


def split(
    tree: Any, is_wanted: Callable[[Any], bool], is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Skeleton]:
    """The leaves of `tree` that are wanted, and the rest of it."""
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    return split_leaves(leaves, structure, [is_wanted(x) for x in leaves])


def split_leaves(
    leaves: Sequence[Any], structure: Any, wanted: Sequence[bool]
) -> tuple[list[Any], Skeleton]:
    """Like `split`, for a tree that is already flat and a flag for each of its leaves."""
    others = {i: x for i, x in enumerate(leaves) if not wanted[i]}
    return [x for i, x in enumerate(leaves) if wanted[i]], Skeleton(structure, others)


def spread(prefix: Any, structure: Any) -> list[Any]:
    """For each leaf of `structure`, its entry in `prefix`, in which None counts as an entry."""
    top: Any
    entries, top = jax.tree.flatten(prefix, lambda x: x is None)
    parts = top.flatten_up_to(structure.unflatten([0] * structure.num_leaves))
    return [x for x, part in zip(entries, parts, strict=True) for _ in jax.tree.leaves(part)]
