"""Runs a dense training step on the rows that it uses, by interpreting its jaxpr.

`docs/interpreter.md` follows one step through the stages, and defines the terms.

`interpreter` takes a step through these stages, of which `schedule` strings together those up to
the plan. Each takes one value and returns another.

    tracing      function     -> jaxpr
    devices      jaxpr        -> PerDevice     if a `shard_map` hides a table, one device's jaxpr
    survey       jaxpr        -> TableShapes   finds the shapes that may be those of tables
    inlining     jaxpr        -> StepGraph     opens the calls that hide a table (`graph`)
    rewrites/    StepGraph    -> StepGraph     makes each lookup one of whole rows of a plain table
    analysis     StepGraph    -> RowAnalysis   learns how each value as tall as a table is made
    sections     RowAnalysis  -> StepGraphs    cuts steps in a Python loop apart, to plan each one
    planning     RowAnalysis  -> RowPlan       decides which of those values are never built
    evaluation/  RowPlan      -> jaxpr         builds the program on rows
    checking/    jaxpr        -> Passes        finds the lookups and the passes of any program
    findings     all of those -> Finding       says how each table is stepped

`decorator` is `sparse`, and `report` words the findings. The stages rest on:

    rules/       what each primitive does to rows
    idle         what is known of each value's idle rows, by those rules
    ledger/      the formulas of idle rows, and how those rows catch up
    groups       which arrays catch up together
    accumulation which values a loop only adds gradients to
    stacks       the shapes of a table whose rows are named by several axes
    profit       when rows are quicker than a pass, with `bags`
    obstacles    what can keep a table dense, each with its remedy
    diagnosis    which of those it is in the user's terms, by its `phases`
    selection    some rows of a table, on the devices that own them, with `sharding`
    messages     the user's own line of code
"""

from .decorator import sparse

__all__ = ["sparse"]
