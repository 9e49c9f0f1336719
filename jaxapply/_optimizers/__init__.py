"""One family of optimizers a file: its rule, ops, transform and state."""
