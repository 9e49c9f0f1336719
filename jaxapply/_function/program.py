"""Traces a function that uses cells, and compiles it as a pure function of their values."""

import gc
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.core import Tracer
from jax.extend import core

from .. import _jaxpr
from .._native import eager
from .._ref.cell import ESCAPED, SCOPE, Cell, Traced, staged
from .._ref.commit import debugging, donating, on_copies, turn_of
from .._ref.variable import Ref
from .._trees import spread
from .loops import repaired

# With any other kind, `checkpoint` would read and write again in the backward pass.
_new_reference = partial(jax.new_ref, kind="no_grad_no_remat")

_OPTIONS_THAT_NEED_A_CALL = "in_shardings", "out_shardings", "device", "backend", "compiler_options"

_CHOSEN: ContextVar[Any] = ContextVar("chosen", default=None)


class WrongGuess(Exception):
    """A program met arrays or settings that it has not been chosen for."""


class Scope:
    """One trace, in which a `jax.Ref` stands for each cell, so that loops and branches can write.

    `used` lists the cells from outside, and `made` those that last for one call. `zero` is a
    tracer, so that not even `ensure_compile_time_eval` takes a reference for a constant.
    """

    def __init__(self, passed: Sequence[Cell], zero: Array) -> None:
        self.outer, self.zero = core.find_top_trace(()), zero
        self.used, self.made, self.written = [*passed], list[Cell](), set[Cell]()
        self.references: dict[Cell, Any] = {}

    def reference(self, cell: Cell) -> Any:
        """What stands for `cell`. It belongs to an outer trace, wherever it is first needed."""
        if cell not in self.references:
            explicit = cell.type.sharding if cell.type.sharding.mesh.explicit_axes else None
            with core.set_current_trace(self.outer):
                zeros = jax.lax.full(cell.shape, self.zero, cell.dtype, sharding=explicit)
                self.references[cell] = _new_reference(zeros)
            self.used += [cell] * (cell not in self.used)
        return self.references[cell]

    def adopt(self, cell: Cell, value: Array) -> None:
        self.references[cell] = _new_reference(value)
        self.made.append(cell)

    def is_outside(self, x: Any) -> bool:
        """Whether `x` is a `Ref` that exists before the call."""
        return isinstance(x, Ref) and _is_live(x._cell) and x._cell not in self.made


def _is_live(cell: Cell) -> bool:
    """Whether it is a variable, and not a value that JAX has rebuilt as a `Ref`."""
    return type(cell) is not Traced or cell.array is None


class RefProgram:
    """One trace of a function. Its cells are those that the call passes, and then `captured`."""

    structure: Any

    def __init__(
        self, fun: Callable[..., Any], arrays: Any, passed: list[Cell], options: dict[str, Any]
    ) -> None:
        jax.make_jaxpr(lambda zero: self._trace(fun, arrays, Scope(passed, zero)))(False)
        self.captured, self.may_fail = self.cells[len(passed) :], _calls_out(self.jaxpr)
        self.is_safe = False
        self.inlines = all(options.get(x) is None for x in _OPTIONS_THAT_NEED_A_CALL)
        kept = [self.cells[i].sharding for i in self.written]
        wanted = spread(options.get("out_shardings"), self.structure)
        results = [x for place, x in enumerate(wanted) if place not in self.returned]
        options = dict(options)
        if jax.tree.leaves(kept + results):  # `device` and `backend` refuse even a list of None.
            options["out_shardings"] = kept + results
        else:
            options.pop("out_shardings", None)
        skipped = 1 + len(self.read)
        options["donate_argnums"] = 0, *(skipped + i for i in options["donate_argnums"])
        if "in_shardings" in options:
            options["in_shardings"] = *[None] * skipped, *options["in_shardings"]

        def pure(written: list[Array], *arrays: Any) -> list[Array]:
            if _CHOSEN.get() is not self:
                raise WrongGuess
            if eager():  # JAX's checks have found something, and are running the function again.
                raise FloatingPointError(
                    f"function: `{name}` gave a NaN or an infinity, and no `Ref` has changed; "
                    "call it under `jax.disable_jit()` to find the operation"
                )
            values = zip(self.written + self.read, [*written, *arrays], strict=False)
            references = {i: x if isinstance(x, jax.Ref) else _new_reference(x) for i, x in values}
            results = self._apply(references, arrays[len(self.read) :])
            return [jax.freeze(references[i]) for i in self.written] + results

        pure.__name__ = name = fun.__name__
        self.in_place = jax.jit(pure, **options)
        del options["donate_argnums"]
        self.copying = jax.jit(pure, **options)

    def _trace(self, fun: Callable[..., Any], arrays: Any, scope: Scope) -> None:
        def flat(*arrays: Any) -> list[Any]:
            leaves, self.structure = jax.tree.flatten(fun(*arrays), scope.is_outside)
            self.returned: dict[int, int] = {}  # For each `Ref` among the leaves, its cell.
            for i, x in enumerate(leaves):
                if isinstance(x, Ref):
                    scope.reference(x._cell)
                    self.returned[i] = scope.used.index(x._cell)
            return [x for x in leaves if not isinstance(x, Ref)]

        with SCOPE(scope):
            jaxpr, values = _jaxpr.opened(jax.make_jaxpr(flat)(*arrays))
        # The constants become inputs, since they include the tracers that stood for cells.
        self.jaxpr = repaired(jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]))
        if any(x.owner() is not None for x in scope.made):
            gc.collect()  # It may be held by no more than a cycle.
            if any(x.owner() is not None for x in scope.made):
                raise TypeError(ESCAPED)
        self.cells = scope.used
        places = {id(scope.references.get(x)): i for i, x in enumerate(self.cells)}
        self.constants: list[Any] = [places.get(id(x), [x]) for x in values]
        self.written = [i for i, x in enumerate(self.cells) if x in scope.written]
        self.read = [x for x in self.constants if type(x) is int and x not in self.written]
        vars(scope).clear()  # JAX's caches keep the scope, and must not keep its cells.

    def _apply(self, references: Any, arrays: Any) -> list[Any]:
        constants = [references[x] if type(x) is int else x[0] for x in self.constants]
        return jax.core.eval_jaxpr(self.jaxpr, [], *constants, *arrays)

    def chosen(self, method: Callable[..., Any], cells: list[Cell], arrays: list[Any]) -> Any:
        """Calls `run` or `lower`, which may now trace. Alone, they only repeat such a call."""
        token = _CHOSEN.set(self)
        try:
            return method(self, cells, arrays)
        finally:
            _CHOSEN.reset(token)

    def run(self, cells: list[Cell], arrays: list[Any]) -> Any:
        """Updates `cells`, and returns what the function does."""
        results: list[Any]
        cell = cells.__getitem__
        written, read = [*map(cell, self.written)], [*map(cell, self.read)]
        if may_donate() and Traced not in map(type, cells):
            safe = self.is_safe or not written or self._is_light(cells, arrays)
            results = (donating if safe else on_copies)(self.in_place, written, read, arrays)
            self.is_safe = not self.may_fail
        elif (scope := SCOPE.value) and self.inlines and all(map(_is_live, cells)):
            scope.written.update(written)  # `vmap` would copy new references for each item.
            results = written + self._apply([*map(scope.reference, cells)], arrays)
        else:
            jitted = self.copying if eager() or staged() else self._transformed
            results = on_copies(jitted, written, read, arrays)
        del results[: len(written)]
        for place, i in self.returned.items():
            results.insert(place, cells[i].owner())
        return self.structure.unflatten(results)

    def _transformed(self, written: list[Array], *inputs: Any) -> list[Array]:
        """Makes the references to read outside `vmap`, which would copy them for each item."""
        read, arrays = inputs[: len(self.read)], inputs[len(self.read) :]
        with jax.core.eval_context():
            references = [x if isinstance(x, Tracer) else _new_reference(x) for x in read]
        return self.copying(written, *references, *arrays)

    def lower(self, cells: list[Cell], arrays: list[Any]) -> jax.stages.Lowered:
        with turn_of(cells):
            written, read = ([cells[i].array for i in x] for x in (self.written, self.read))
            return self.in_place.lower(written, *read, *arrays)

    def _is_light(self, cells: list[Cell], arrays: list[Any]) -> bool:
        """Whether a first call may donate. JAX deletes a donated array even if the call fails.

        It may find too little memory, so it works on copies unless they would outweigh the rest.
        """
        if self.may_fail:
            return False
        use: Any = self.lower(cells, arrays).compile().memory_analysis()
        copies = use and use.alias_size_in_bytes
        return not use or use.temp_size_in_bytes + use.output_size_in_bytes - copies <= copies


def may_donate() -> bool:
    return eager() and not debugging()


def _calls_out(jaxpr: Any) -> bool:
    """Whether it calls code that can raise while the program runs."""
    names = (x.primitive.name for x in _jaxpr.nested(jaxpr.eqns))
    return any(x.endswith(("callback", "ffi_call")) for x in names)
