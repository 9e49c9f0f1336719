"""Runs a dense training step on the rows that it uses, by interpreting its jaxpr.

`interpreter` takes a step through these stages. Each takes one value and returns another.

    tracing      function       -> jaxpr
    inlining     jaxpr          -> StepGraph     opens the calls that hide a table (`graph`)
    analysis     StepGraph      -> RowAnalysis   learns how each value as tall as a table is made
    planning     RowAnalysis    -> RowPlan       decides which of those are never built
    evaluation/  RowPlan        -> jaxpr         builds the program on rows
    checking/    jaxpr          -> Passes        finds the lookups and the passes of any program
    findings     all of those   -> Finding       says how each table is stepped (`diagnosis`)

`decorator` is `sparse`, and `report` words the findings. The stages rest on:

    rules/       what each primitive does to rows
    ledger/      the formulas of idle rows, and how those rows catch up
    groups       which arrays catch up together
    profit       when rows are quicker than a pass, with `bags`
    phases       whether an equation is part of the loss, of the optimizer, or of neither
    obstacles    what can keep a table dense, each with its remedy
    selection    some rows of a table, on the devices that own them, with `sharding`
    messages     the user's own line of code
"""

from .decorator import sparse

__all__ = ["sparse"]
