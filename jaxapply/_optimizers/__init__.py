"""Each file has one family of optimizers: its rule, ops, transform and state."""
