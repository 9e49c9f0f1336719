"""Runs a dense training step on the rows that it uses, by interpreting its jaxpr.

The files, in the order of the work:

    decorator      traces the step, and warns, with `report` and `messages`
    graph          flattens the jaxpr, with `loops`
    tall, plan     decide which values as tall as a table are never built
    access, rules  what each primitive does to rows, with `bags`
    idle           formulas for the rows that the step does not use, with `coefficients`
    values, run    compute the plan, with `devices` and `results`
    ledger         lets unused rows catch up, with `layout` and `lags`
    derivative     differentiates the step as it was written
"""

from .decorator import sparse

__all__ = ["sparse"]
