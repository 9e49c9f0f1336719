"""A call goes straight to the last one's program only if `jax.jit` would use that one too."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from behind import ADAMW, DENSE_STEP, fresh, on_rows, passes, train
from steps import BATCHES, close, stepper

import jaxapply as ja
from jaxapply._jit.compiled import CompiledStep
from jaxapply._jit.traces import Signature


def described(x, label="first"):
    """All that a trace can depend on, as numbers."""
    is_high = jax.config.jax_default_matmul_precision == "high"
    return 2 * x, len(x), x.dtype.itemsize, jax.typeof(x).weak_type, len(label), is_high


def after_two_calls(jit):
    function = jit(described, **({} if jit is ja.jit else {"static_argnums": 1}))
    for _ in range(2):
        function(jnp.ones(3), "first")
    return function


def with_another_precision(function):
    with jax.default_matmul_precision("high"):
        return function(jnp.ones(3), "first")


OTHER_CALLS = {
    "shape": lambda f: f(jnp.ones(4), "first"),
    "dtype": lambda f: f(jnp.ones(3, jnp.float16), "first"),
    "weak type": lambda f: f(jnp.full(3, 1.0), "first"),
    "static leaf": lambda f: f(jnp.ones(3), "another"),
    "setting": with_another_precision,
    "derivative": lambda f: jax.grad(lambda x: f(x, "first")[0].sum())(jnp.ones(3)),
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_a_call_that_differs(name):
    actual, expected = (OTHER_CALLS[name](after_two_calls(jit)) for jit in (ja.jit, jax.jit))
    close(actual, expected)


def test_a_loop_looks_for_its_trace_only_until_its_table_is_behind():
    step = on_rows(stepper(ADAMW))
    watched = {"autospec": True, "side_effect": Signature.trace_for}
    with mock.patch.object(Signature, "trace_for", **watched) as spy:
        actual = train(step)
    assert spy.call_count == 2
    close(actual, train(DENSE_STEP))


@pytest.mark.thorough
def test_another_batch_size_loses_no_donated_array_and_costs_no_pass():
    batches = [x[: 4 if i % 5 == 4 else 6] for i, x in enumerate(BATCHES[:12])]
    with passes(0):
        actual = train(on_rows(stepper(ADAMW)), fresh(), batches)
    close(actual, train(DENSE_STEP, fresh(), batches))


def test_clearing_the_cache_traces_again():
    traces = []
    function = ja.jit(lambda x: traces.append(x) or -x)
    for _ in range(3):
        function(jnp.ones(2))
    function.clear_cache()
    np.testing.assert_array_equal(function(jnp.ones(2)), [-1, -1])
    assert len(traces) == 2


def test_a_call_from_inside_another_functions_first_call():
    """A handler of warnings or a callback may make one, while that other function may trace."""
    function, results = after_two_calls(ja.jit), []

    def run(compiled, arrays, real=CompiledStep.run):
        if not results:
            results.append(None)
            results[0] = function(jnp.ones(4), "first")
        return real(compiled, arrays)

    with mock.patch.object(CompiledStep, "run", run):
        ja.jit(jnp.negative)(jnp.ones(2))
    close(results[0], jax.jit(described)(jnp.ones(4)))
