"""The arguments and results of a compiled call, for `jit`, `sparse` and `function`.

options   which arguments `jax.jit`'s options make static, donate or shard
leaves    which leaves are traced, and what a message calls each
nnx       carries Flax NNX's objects through a call
changes   carries what a function changes in its arguments back to the caller
atomic    keeps other threads and signal handlers out of a call that overwrites arrays
handlers  lets a signal handler that interrupts a trace run outside it
"""
