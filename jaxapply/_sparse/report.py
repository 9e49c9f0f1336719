"""Words the findings of a step: as a warning, and as the report of `explain`."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._jaxpr import source_lines
from .checking import Site, Table
from .findings import Finding
from .interpreter import Interpretation
from .messages import is_keras, is_library, listed
from .obstacles import Cause


@dataclass(frozen=True)
class TableReport:
    """How one large array that a step looks up is stepped.

    Attributes:
        path: The array's place among the arguments, or else its dtype and shape.
        shape: Its shape.
        rows: How many of its rows a step visits, counting repeats, or None if that is symbolic.
        on_rows: Whether a step makes no pass over it.
        catches_up: Whether its other rows move too, and take their missed steps later.
        donated: Whether it is donated, or None under `sparse`, which cannot see that.
        cause: Why it is not on rows, or None if it is.
        line: The line of your code that causes that, or None if there is none.
        remedy: What would put it on rows, or None if it is.
    """

    path: str
    shape: tuple[int, ...]
    rows: int | None
    on_rows: bool
    catches_up: bool
    donated: bool | None
    cause: str | None
    line: str | None
    remedy: str | None


@dataclass(frozen=True, repr=False)
class Report:
    """What `explain` returns. It prints as a table.

    Attributes:
        tables: A record for each large array that the step looks up, in the order of the arguments.
        failure: What went wrong if jaxapply failed to interpret the step, or else None.
    """

    tables: tuple[TableReport, ...]
    failure: str | None = None

    def __repr__(self) -> str:
        if self.failure:
            return textwrap.fill(self.failure, 100)
        if not self.tables:
            return "The step looks up no large array."
        lines = [("table", "shape", "rows a step", "runs", "donated"), *map(_cells, self.tables)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        notes = defaultdict(list)
        for table in self.tables:
            if table.cause:
                notes[table.cause, table.line, table.remedy].append(table.path)
        for (cause, line, remedy), paths in notes.items():
            text += ["", listed(paths)]
            for label, note in ("cause", cause), ("line", line), ("remedy", remedy):
                text += _labelled(label, note) if note else []
        return "\n".join(text)


def _cells(table: TableReport) -> tuple[str, ...]:
    runs = "on rows, catching up" if table.catches_up else "on rows"
    return (
        table.path,
        " x ".join(f"{n:,}" for n in table.shape),
        "unknown" if table.rows is None else f"{table.rows:,}",
        runs if table.on_rows else "densely",
        {True: "yes", False: "no", None: "unknown"}[table.donated],
    )


def _labelled(label: str, note: str) -> list[str]:
    first = f"  {label + ':':<8}"
    indents = {"initial_indent": first, "subsequent_indent": " " * len(first)}
    return textwrap.wrap(note, 100, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def report_of(
    step: Interpretation, names: Sequence[str], donated: Sequence[bool] | None = None
) -> Report:
    """The report of a step whose first arguments have these `names`."""

    def record(finding: Finding) -> TableReport:
        table, cause = finding.table, finding.cause
        is_donated = None
        if donated is not None:
            is_donated = table.position is not None and donated[table.position]
        return TableReport(
            path=name_of(table, names),
            shape=table.shape,
            rows=finding.rows,
            on_rows=cause is None,
            catches_up=finding.catches_up,
            donated=is_donated,
            cause=cause and cause.text.format(_operation(finding.site)),
            line=_line_to_blame(finding.site),
            remedy=cause and _remedy(cause, finding.site),
        )

    return Report(tuple(map(record, step.findings)), _failure(step))


def name_of(table: Table, names: Sequence[str]) -> str:
    if table.position is not None and table.position < len(names):
        return names[table.position]
    return f"{table.dtype}[{','.join(map(str, table.shape))}]"


def dense_tables(step: Interpretation, names: Sequence[str]) -> str:
    """A text on the tables that are looked up in a few places and cost a pass, or an empty one."""
    if failure := _failure(step):
        return failure
    by_cause: dict[Any, list[Finding]] = defaultdict(list)
    for finding in step.findings:
        if finding.is_needlessly_dense:
            by_cause[finding.cause].append(finding)
    sentences = []
    for cause, findings in by_cause.items():
        tables = listed([name_of(x.table, names) for x in findings])
        verb = "steps" if len(findings) == 1 else "step"
        site = findings[0].site
        sentences.append(f"{tables} {verb} densely, because {why(cause, site)}.")
        sentences.append(f"{_remedy(cause, site)}.")
    return " ".join(sentences)


def _failure(step: Interpretation) -> str | None:
    if step.failure is None:
        return None
    error = f"{type(step.failure).__name__}: {textwrap.shorten(str(step.failure), 200)}"
    return f"{Cause.FAILED.text} ({error}). {Cause.FAILED.remedy}."


def why(cause: Cause, site: Site | None) -> str:
    """The text of a cause, with the operation to blame and the user's line."""
    line = _line_to_blame(site)
    where = _operation(site) + (f" at {line}" if line else "")
    return cause.text.format(where)


def _operation(site: Site | None) -> str:
    return f"`{site.name}`" if site else "the step"


def _remedy(cause: Cause, site: Site | None) -> str:
    return cause.keras_remedy if any(map(is_keras, _lines(site))) else cause.remedy


def _line_to_blame(site: Site | None) -> str | None:
    return next((x for x in _lines(site) if not is_library(x)), None)


def _lines(site: Site | None) -> list[str]:
    """The lines of code that led to an equation, innermost first."""
    equations = (site.equation, *site.callers) if site else ()
    return [line for equation in equations for line in source_lines(equation)]


def copied_tables(step: Interpretation, types: Sequence[Any], names: Sequence[str]) -> str:
    """A text on the first table whose result JAX would put into another's memory, or an empty one.

    JAX gives each result the first donated argument of its type that is still free.
    """
    free = sorted(i for i in step.in_place.values() if i < len(names))
    for position in step.in_place.values():
        if position not in free:
            continue
        first = next(i for i in free if types[i].str_short() == types[position].str_short())
        if first != position:
            return (
                f"if `{names[position]}` is donated, JAX will copy it, because the step returns it "
                f"before `{names[first]}` and takes it after. Return the results in the order of "
                "the arguments, or use `ja.jit`, which takes any order."
            )
        free.remove(position)
    return ""
