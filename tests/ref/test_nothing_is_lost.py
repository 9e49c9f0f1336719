"""Ctrl-C, errors, threads and forks leave a variable and its slots whole."""

import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxapply as ja
from jaxapply import raw_ops

each = pytest.mark.parametrize
posix = pytest.mark.skipif(sys.platform == "win32", reason="It needs signals or `fork`.")
SMALL, LARGE = 8, 2**18


def make(value, captured):
    ref = ja.Ref(value)
    if captured:
        jax.jit(lambda: ref.read_value()).trace()
    return ref


def step(var, accum, grad):
    """With a gradient of ones, it adds 1 to `accum` and then takes 1 from `var`."""
    raw_ops.ResourceApplyAdagradV2(var=var, accum=accum, lr=2.0**60, epsilon=2.0**60, grad=grad)


@pytest.fixture
def ctrl_c():
    """A function that sends this process SIGINT after some seconds."""
    previous, timers = signal.signal(signal.SIGINT, signal.default_int_handler), []

    def send(delay):
        timers.append(threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)))
        timers[-1].start()

    yield send
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for timer in timers:
        timer.join()
    signal.signal(signal.SIGINT, previous)


@posix
@each("captured", [False, True])
@each("size", [SMALL, LARGE])
def test_ctrl_c(ctrl_c, size, captured):
    var, accum = (make(np.zeros(size), captured) for _ in range(2))
    count, ones = make(0, captured), jnp.ones(size)
    calls = [
        lambda: step(var, accum, ones),
        lambda: step(var, accum, ones),
        lambda: (var.read_value(), accum[3], var.numpy(), var * 2),
        lambda: (count.assign_add(1), raw_ops.CountUpTo(ref=count, limit=2**30)),
    ]
    for call in calls:
        call()
    for trial, delay in enumerate(np.random.default_rng(0).uniform(2e-3, 4e-3, 100)):
        with pytest.raises(KeyboardInterrupt):
            ctrl_c(delay)
            for _ in range(100_000):
                calls[trial % len(calls)]()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert_array_equal(var, -accum.numpy()[0])
        assert_array_equal(accum, accum.numpy()[0])
    assert accum[0] > 2 and count > 2
    with ThreadPoolExecutor(1) as pool:  # No lock was left held.
        pool.submit(step, var, accum, ones).result(60)


class Meanwhile:
    """An operand of ones that runs `action` in the middle of the call that takes it."""

    def __init__(self, action):
        self.action = action

    def __array__(self, dtype=None, copy=None):
        self.action()
        return np.ones(2, np.float32)


@posix
def test_a_handler_of_your_own_runs_once_after_the_call(ctrl_c):
    ref, seen = ja.Ref([0.0, 0.0]), []
    signal.signal(signal.SIGINT, lambda number, frame: seen.append((number, float(ref[0]))))
    ref.assign_add(Meanwhile(lambda: signal.raise_signal(signal.SIGINT)))
    assert seen == [(signal.SIGINT, 1)]


@posix
def test_ctrl_c_arrives_from_a_call_that_is_refused(ctrl_c):
    with pytest.raises(KeyboardInterrupt):
        ja.Ref([0.0]).assign_add(Meanwhile(lambda: signal.raise_signal(signal.SIGINT)))


@each("captured", [False, True])
@each("size", [SMALL, LARGE])
@each("checking, bad", [(jax.debug_nans, np.nan), (jax.debug_infs, np.inf)])
def test_debugging_checks_raise_and_change_nothing(checking, bad, size, captured):
    ref, spoilt = make(np.ones(size), captured), make(np.full(size, bad), captured)
    ref.assign_add(np.ones(size))  # What is already compiled must not skip the check.
    with checking(True):
        with pytest.raises(FloatingPointError):
            ref.assign_add(np.full(size, bad))
        assert_array_equal(ref.assign_add(np.ones(size)), 3)
        assert_array_equal(spoilt, bad)
        assert_array_equal(spoilt.assign(ref), 3)


@each("captured", [False, True])
def test_a_large_ref_is_updated_in_place(captured):
    ref, ones = make(np.zeros(LARGE), captured), jnp.ones(LARGE)

    def address():
        ref.numpy()
        return ref._cell.content.unsafe_buffer_pointer()

    first = ref.assign_add(ones)[0] and address()
    assert ref.assign_add(ones) is ref and address() == first
    step(ref, ja.Ref(ones), ones)
    assert address() == first
    ref[3:5] = 0.0
    assert address() == first


def test_threads_may_take_the_same_refs_in_either_order():
    a, b = ja.Ref([0.0]), make([0.0], captured=True)
    (alias,) = jax.tree.map(lambda leaf: leaf, [b])

    def work(var, accum):
        for _ in range(200):
            raw_ops.ResourceApplyAdagradV2(var=var, accum=accum, lr=0.0, epsilon=1.0, grad=[1.0])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [a, b, a], [b, a, alias], timeout=60))
    assert (a[0], b[0]) == (200, 400)


def test_a_thread_may_capture_a_ref_while_another_updates_it():
    ref = ja.Ref(0)
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(lambda: [ref.assign_add(1) for _ in range(500)])
        read = jax.jit(lambda: ref.read_value()).lower().compile()
        adding.result(60)
    assert read() == 500


@pytest.fixture
def busy():
    """A `Ref` of zeros, on which another thread is in the middle of a call."""
    ref, begun, done = ja.Ref([0.0, 0.0]), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(ref.assign_add, Meanwhile(lambda: (begun.set(), done.wait(60))))
        begun.wait()
        yield ref
        assert not call.done()
        done.set()


def test_a_slow_call_delays_no_other_ref(busy):
    assert ja.Ref(1).assign_add(1) == 2


@posix
def test_a_forked_child_can_read(busy):
    other = ja.Ref(5.0)
    assert other.numpy() == 5
    with warnings.catch_warnings(action="ignore"):  # JAX and Python both advise against this.
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            os._exit(int(other.numpy() + busy.numpy().sum()))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
