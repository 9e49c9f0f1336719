"""Shows what an optimizer's step computes from what, for questions about any Optax transform."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from .._jaxpr import Equation, Flat, Var, body, evaluate, jaxpr_of
from .._trees import Skeleton, split
from .types import Tree


def arrays_of(tree: Tree) -> tuple[list[Any], Skeleton]:
    """The leaves that JAX can trace, unlike Equinox's functions, and the rest of the tree."""
    return split(tree, lambda x: hasattr(x, "dtype") or isinstance(x, int | float | complex))


@dataclass(frozen=True)
class TreeTrace:
    """The trace of a function from one tree to another.

    Attributes:
        jaxpr: From the `arrays` to the arrays of the result.
        arrays: Those of the argument.
        argument, result: The two trees without their arrays.
    """

    jaxpr: Any
    arrays: list[Any]
    argument: Skeleton
    result: Skeleton

    @classmethod
    def of(cls, function: Callable[[Tree], Tree], tree: Tree) -> "TreeTrace":
        arrays, argument = arrays_of(tree)
        skeletons = []

        def flat(*arrays: Any) -> list[Any]:
            results, skeleton = arrays_of(function(argument.fill(arrays)))
            skeletons.append(skeleton)
            return results

        jaxpr = jax.make_jaxpr(flat)(*arrays)
        return cls(jaxpr, arrays, argument, skeletons[0])


class Dataflow(Flat):
    """A jaxpr as one list of equations, to be read and never run.

    Each `cond` has become all of its branches, and a `select_n` for each of its results.

    Attributes:
        readers: The equations that have each variable among their operands.
    """

    def __init__(self, jaxpr: Any, whole_calls: tuple[str, ...] = ()) -> None:
        """The jitted functions that are named in `whole_calls` stay one equation each."""

        def expand(equation: Equation) -> Any:
            if equation.primitive.name == "cond":
                return _all_branches(equation)
            return None if operation(equation) in whole_calls else body(equation)

        super().__init__(jaxpr, expand)
        self.readers: dict[Var, list[Equation]] = defaultdict(list)
        for equation in self.equations:
            for operand in equation.invars:
                self.readers[operand].append(equation)

    def number(self, var: Var) -> Any:
        """The value of a variable that is a real constant of one element. Otherwise None."""
        value = self.constants.get(var)
        if value is None or isinstance(value, jax.core.Tracer) or np.shape(value):
            return None
        is_real = not jax.dtypes.issubdtype(var.aval.dtype, np.complexfloating)
        is_number = not jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.extended)
        return np.asarray(value).item() if is_real and is_number else None


def operation(equation: Equation) -> str:
    """The name of an equation's primitive, or of the jitted function that it calls."""
    name = equation.primitive.name
    return equation.params["name"] if name == "jit" else name


def _all_branches(equation: Equation) -> Any:
    def chosen(index: Array, *operands: Any) -> list[Array]:
        results = [evaluate(branch, *operands) for branch in equation.params["branches"]]
        return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]

    return jaxpr_of(chosen, equation.invars)
