"""Says which tables step densely and why, and when the order of the results costs a copy."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from .._jaxpr import Equation, Var, dtype, nested, reachable, shape
from .graph import Graph
from .messages import is_library
from .plan import Plan, gains
from .tall import Obstacle

_OTHER_OPTIMIZER = "give the table another optimizer with `optax.partition`"
_TEXTS = {
    "reads": (
        "{} needs all of its rows",
        "Use only the rows that you look up, as a sampled softmax or a penalty on those rows does. "
        f"If the optimizer is the cause, {_OTHER_OPTIMIZER}",
    ),
    "makes": (
        "{} makes a new array with all of its rows",
        "Keep the table as one array, and add noise or dropout to the rows that you look up",
    ),
    "returns": (
        "the step returns its whole gradient, from {}",
        "Apply the gradient inside the step, and return only its norm",
    ),
    "moves": (
        "{} changes the rows that the batch does not use",
        "For an optimizer such as Adam, use `ja.jit` outermost, in place of `jax.jit` and "
        "`sparse`, or scan several steps. To leave those rows as they are, wrap it in `ja.lazy`",
    ),
    "wanders": (
        "{} changes the rows that the batch does not use, in a way that they cannot catch up on",
        f"Wrap the optimizer in `ja.lazy`, or {_OTHER_OPTIMIZER}",
    ),
    "strays": (
        "{} returns its unused rows in another form than the table and its slots",
        "Return the table and its slots once each, and compute anything else from them outside",
    ),
    "sums": (
        "{} gathers its gradient in a way that is not a plain sum",
        "Add up the gradients in a `scan`, or a `fori_loop` of fixed length, and divide afterwards",
    ),
    "cond": (
        "{} takes all of it into a branch",
        "Look up its rows before the `cond`, and keep prints and other callbacks out of a branch "
        "that updates it",
    ),
    "hides": (
        "{} hides its lookup, or does not pick its rows by their first axis",
        "Look up whole rows of one table, as in `table[ids]`, with a batch of a fixed size. Put "
        "`sparse` inside any `vmap`, `shard_map` or `pmap` of the step",
    ),
}
_LOOKUPS = "gather", "dynamic_slice"


def cause(graph: Graph, obstacle: Obstacle) -> tuple[str, str]:
    """What stands in the way and where, and a remedy."""
    kind, equation = obstacle
    text, remedy = _TEXTS["cond" if equation and equation.primitive.name == "cond" else kind]
    if equation is None:
        return text.format("the step"), remedy
    calls = graph.callers.get(equation.outvars[0], ()) if equation.outvars else ()
    places = (source_info_util.summarize(x.source_info, 100) for x in (equation, *calls))
    lines = [line for place in places for line in reversed(place.splitlines())]
    line = next((x for x in lines if not is_library(x)), lines[0] if lines else "")
    return text.format(f"`{equation.primitive.name}`" + (line and f" at {line}")), remedy


def namer(plan: Plan, names: Callable[[], Sequence[str]]) -> Callable[[Var], str]:
    """What a message calls a variable, given the `names` of the step's first inputs."""

    def name(var: Var) -> str:
        return dict(zip(plan.graph.top.inputs, names(), strict=False)).get(
            var, var.aval.str_short()
        )

    return name


def dense_tables(plan: Plan, name: Callable[[Var], str]) -> str:
    """The tables that would gain from running on rows but cannot, or an empty text."""
    obstacles: dict[Var, Obstacle] = {}
    for starts, gradient, obstacle in _dense_gradients(plan):
        table = _table(plan.graph, starts, gradient)
        if table is not None and (obstacle.kind != "hides" or _is_trained_densely(plan, table)):
            obstacles.setdefault(table, obstacle)
    tables = defaultdict(list)
    for table, obstacle in obstacles.items():
        tables[cause(plan.graph, obstacle)].append(f"`{name(table)}`")
    return " ".join(
        f"{', '.join(names)} {'step' if names[1:] else 'steps'} densely, because {why}. {remedy}."
        for (why, remedy), names in tables.items()
    )


def _is_trained_densely(plan: Plan, table: Var) -> bool:
    """Unlike a batch of inputs, or a table on rows whose activations are picked from."""
    carried = (x for loop in plan.loops for x in loop.carries if x in plan.on_rows)
    on_rows = table in plan.on_rows or table in map(plan.graph.origin, carried)
    endings = (shape(x)[-len(shape(table)) :] for x in plan.graph.top.outputs)
    return not on_rows and shape(table) in endings


def _dense_gradients(plan: Plan) -> Iterator[tuple[list[Var], Var, Obstacle]]:
    """Each large gradient of a few rows that is built whole, with where to look for its table."""
    graph = plan.graph
    equations = [x for scope in (graph.top, *(x.body for x in plan.loops)) for x in scope.equations]

    def looked_up(gradient: Var) -> list[Var]:
        tables = (x.invars[0] for x in equations if x.primitive.name in _LOOKUPS)
        return [x for x in tables if shape(x) == shape(gradient)[-len(shape(x)) :]]

    for head, family in plan.families.items():
        if family.gradients and family.gains and (obstacle := plan.obstacle(head)):
            gradient, members = family.gradients[0].table, family.members
            read = [x for x in looked_up(gradient) if x in members] or looked_up(gradient)
            yield [*read, *members], gradient, obstacle
    for outer in (x for x in equations if x not in graph.loops):
        for inner in filter(_is_sparse_sum, nested([outer])):
            if inner is not outer or inner.outvars[0] not in plan.derived:
                read, operands = looked_up(inner.outvars[0]), outer.invars * (inner is not outer)
                yield read + operands, [*read, inner.outvars[0]][0], Obstacle("hides", outer)


def _is_sparse_sum(equation: Equation) -> bool:
    if equation.primitive.name != "scatter-add":
        return False
    table: Var
    updates: Var
    table, _, updates = equation.invars
    if jax.export.is_symbolic_dim(table.aval.size):
        return False
    few = jax.export.is_symbolic_dim(updates.aval.size) or 64 * updates.aval.size < table.aval.size
    return few and gains(table, 0)


def _table(graph: Graph, starts: Iterable[Var], gradient: Var) -> Var | None:
    """The argument from which one of `starts` comes, through values as large as `gradient`."""

    def large(variables: Iterable[Var]) -> list[Var]:
        sized = (x for x in variables if shape(x) and isinstance(x.aval.size, int))
        floats = (x for x in sized if jnp.issubdtype(dtype(x), jnp.inexact))
        return [graph.origin(x) for x in floats if 4 * x.aval.size >= gradient.aval.size]

    def earlier(var: Var) -> list[Var]:
        made = graph.maker.get(var)
        mixes = made and made.primitive.name in ("dot_general", "conv_general_dilated", *_LOOKUPS)
        return large(made.invars) if made and not mixes else []

    found = [x for x in reachable(large(starts), earlier) if x in graph.top.inputs]
    carried = {graph.origin(x) for loop in graph.loops.values() for x in loop.carries}
    return next(iter(found + [x for x in large(starts) if x in carried]), None)


def copied_tables(plan: Plan, name: Callable[[Var], str]) -> str:
    """The first table whose result JAX would put into the memory of another, or an empty text."""
    bases = plan.replaced()
    # JAX gives each result the first donated argument of its type that is still free.
    free = [x for x in plan.graph.top.inputs if x in bases.values()]
    for base in bases.values():
        first = next((x for x in free if x.aval.str_short() == base.aval.str_short()), base)
        if first is not base and base in free:
            return (
                f"if `{name(base)}` is donated, JAX will copy it, because the step returns it "
                f"before `{name(first)}` and takes it after. Return the results in the order of "
                "the arguments."
            )
        free = [x for x in free if x is not base]
    return ""
