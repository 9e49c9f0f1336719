"""Corners of `Ref`: the shorter path of small variables, and assigning to an index."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxapply as ja


def test_a_small_numpy_buffer_may_be_refilled_while_the_step_waits_for_its_rate():
    slow_one = jax.jit(lambda x: (x @ x @ x).max() + 1)
    memory = np.zeros(2**10 + 16, np.float32)
    grad = memory[-memory.ctypes.data % 64 // 4 :][: 2**10]  # JAX borrows only aligned memory.
    var, zeros = ja.Ref(grad), jnp.zeros((512, 512))
    for value in range(1, 11):
        grad[:] = value
        ja.raw_ops.ResourceApplyGradientDescent(var=var, alpha=slow_one(zeros), delta=grad)
    assert (var.numpy() == -55).all()


def test_a_value_with_more_axes_than_its_place_is_refused():
    ref = ja.Ref(np.zeros((2, 2)))
    with pytest.raises(ValueError, match=r"must broadcast to shape \(2,\), got shape \(3, 2\)"):
        ref[0] = np.ones((3, 2), np.float32)
