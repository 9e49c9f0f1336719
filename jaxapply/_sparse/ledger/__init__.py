"""How idle rows move, and how they catch up on the steps that they have missed.

A row is *idle* in a step that adds no gradient to it. Before the step runs:

coefficients   the scalars in a formula, some of which only the running step has
formulas       what a value's idle rows are, in terms of the arrays that the step was given
classes        the sets of rows for which those scalars are the same
basis          which terms any number of such steps can make each array of

While it runs:

entries        the ledger: for each past step, the coefficient of each of those terms since then
sharing        the ledgers of several tables, which have one history if they take the same steps
recording      enters one more step
catching_up    brings some rows up to date
sweep          brings all rows up to date, in place
"""
