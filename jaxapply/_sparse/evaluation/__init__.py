"""Builds the program on rows that a plan describes.

values       computes a value on demand, whole or at some rows
wanted       makes a selection of the distinct rows that some accesses name
together     does that for many tables at once, on an accelerator
reductions   reduces over all the rows, from the written ones and one idle row
relocation   carries a gradient to other rows, to other devices or out of a loop, as ids and rows
steps        runs the equations of a step, or of a loop's body, that cannot wait
results      stores its results over the arrays that they replace, and keeps the ledgers
schedules    runs the sections of a step one after another
on_devices   does that on each device of a `shard_map`
"""

from .steps import Behind, StepResults, run

__all__ = ["Behind", "StepResults", "run"]
