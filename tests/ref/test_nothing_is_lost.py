"""Signals, errors, threads and forks leave a variable and its slots whole."""

import gc
import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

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


def step(var, accum, grad):
    """With a gradient of ones, it adds 1 to `accum` and then takes 1 from `var`."""
    raw_ops.ResourceApplyAdagradV2(var=var, accum=accum, lr=2.0**60, epsilon=2.0**60, grad=grad)


class Stop(Exception):
    pass


def stop(number, frame):
    raise Stop


@pytest.fixture
def send():
    """A function that sends this process a signal after some seconds."""
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
    previous, timers = [signal.getsignal(x) for x in numbers], []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)

    gc.disable()  # Python drops an exception that a handler raises inside a collector's callback.

    def later(gate, number, delay):
        with gate:
            time.sleep(delay)
            os.kill(os.getpid(), number)

    def send(number, delay):
        with (gate := threading.Lock()):  # Starting a thread does not survive an interruption.
            timers.append(threading.Thread(target=later, args=(gate, number, delay)))
            timers[-1].start()

    yield send
    gc.enable()
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)
    for timer in timers:
        timer.join()
    for number, handler in zip(numbers, previous, strict=True):
        signal.signal(number, handler)
    sys.setswitchinterval(interval)


def busy_calls(size):
    """Two `Ref`s whose sum is always zero, and calls of each kind on them."""
    var, accum, ones = ja.Ref(np.zeros(size)), ja.Ref(np.zeros(size)), jnp.ones(size)
    compiled, total = ja.function(step), ja.function(lambda: (var + accum).sum())
    calls = [
        lambda: step(var, accum, ones),
        lambda: compiled(var, accum, ones),
        lambda: (jnp.sum(var), step(var, accum, ones)),
        lambda: (total(), var.value(), accum[3], var.numpy(), compiled(var, accum, ones)),
    ]
    for call in calls:
        call()
    return var, accum, calls


def moments(count):
    return enumerate(np.random.default_rng(0).uniform(1e-3, 2e-3, count))


@pytest.mark.thorough
@posix
@each("size", [SMALL, LARGE])
@each("name, error", [("SIGINT", KeyboardInterrupt), ("SIGTERM", Stop), ("SIGUSR1", Stop)])
def test_a_handler_that_raises(send, name, error, size):
    var, accum, calls = busy_calls(size)
    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGUSR1, stop)
    for trial, delay in moments(200):
        with pytest.raises(error):
            send(getattr(signal, name), delay)
            for _ in range(100_000):
                calls[trial % len(calls)]()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.getsignal(signal.SIGTERM) is signal.getsignal(signal.SIGUSR1) is stop
        assert not (var.numpy() + accum.numpy()).any()
    assert accum[0] > 4
    with ThreadPoolExecutor(1) as pool:  # No lock was left held.
        pool.submit(calls[0]).result(60)


def test_structures_are_compared_without_running_python():
    """JAX would turn a handler's exception in there into a `ValueError`."""
    first, second = (jax.tree.structure(ja.Ref(1.0, name=x)) for x in "ab")
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    same = first == second and hash(first) == hash(second)
    sys.setprofile(None)
    assert same
    assert "call" not in events


@pytest.mark.thorough
@posix
@each("size", [SMALL, LARGE])
def test_a_handler_that_saves(send, size):
    (var, accum, calls), saved = busy_calls(size), []
    signal.signal(signal.SIGTERM, lambda *_: saved.append((var.numpy() + accum.numpy()).any()))
    for trial, delay in moments(200):
        send(signal.SIGTERM, delay)
        while len(saved) == trial:
            calls[trial % len(calls)]()
    assert saved == [False] * 200


@posix
def test_a_handler_that_interrupts_a_trace_runs_at_once_and_sees_values(send):
    ref, seen = ja.Ref(1.0), []
    signal.signal(signal.SIGTERM, lambda *_: seen.append(float(ref)))

    @ja.function
    def slow():
        ref.assign_add(1.0)
        signal.raise_signal(signal.SIGTERM)
        seen.append("traced")

    slow()
    assert seen == [1, "traced"] and ref == 2


class Meanwhile:
    """An operand of ones that runs `action` in the middle of the call that takes it."""

    def __init__(self, action):
        self.action = action

    def __array__(self, dtype=None, copy=None):
        self.action()
        return np.ones(2, np.float32)


@posix
def test_every_handler_runs_once_after_the_call_even_if_one_raises(send):
    ref, seen = ja.Ref([0.0, 0.0]), []
    signal.signal(signal.SIGTERM, lambda number, frame: seen.append((number, float(ref[0]))))
    with pytest.raises(KeyboardInterrupt):
        ref[:] = Meanwhile(lambda: [*map(signal.raise_signal, [signal.SIGINT, signal.SIGTERM])])
    assert seen == [(signal.SIGTERM, 1)]


@posix
def test_ctrl_c_arrives_from_a_call_that_is_refused(send):
    with pytest.raises(KeyboardInterrupt):
        ja.Ref([0.0])[:] = Meanwhile(lambda: signal.raise_signal(signal.SIGINT))


@each("wrap", [lambda f: f, ja.function], ids=["eager", "compiled"])
@each("checking, bad", [(jax.debug_nans, np.nan), (jax.debug_infs, np.inf)])
@each("trials", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_debugging_checks_raise_and_change_nothing(trials, checking, bad, wrap):
    var, accum = ja.Ref(np.zeros(SMALL)), ja.Ref(np.zeros(SMALL))
    spoilt = ja.Ref(np.full(SMALL, bad))
    add = wrap(lambda x: raw_ops.ApplyMomentum(var=var, accum=accum, lr=1.0, grad=x, momentum=0.5))
    add(jnp.zeros(SMALL))  # What is already compiled must not skip the check.
    with checking(True):
        for fails in np.random.default_rng(0).random(trials) < 0.8:
            before, grad = [var.numpy(), accum.numpy()], np.ones(SMALL, np.float32)
            if fails:
                with pytest.raises(FloatingPointError):
                    add(grad * bad)
                assert_array_equal([var, accum], before)
            else:
                assert_array_equal(add(grad), before[0] - (before[1] / 2 + 1))
        assert_array_equal(spoilt, bad)
        assert_array_equal(spoilt.assign(var), var)


def refuse(x):
    if np.any(x < 0):
        raise ValueError("negative")
    return x


@pytest.mark.thorough
@each("call", [jax.debug.callback, lambda f, x: jax.pure_callback(f, x, x)])
def test_an_error_while_the_program_runs_changes_nothing(call):
    a, b = ja.Ref(np.zeros(LARGE)), ja.Ref(0)

    @ja.function
    def add(x):
        a.assign_add(jnp.ones(LARGE))
        b.assign_add(1)
        return call(refuse, x)

    signs = np.random.default_rng(0).choice([-1.0, 1.0], 200)
    for x in signs:
        with pytest.raises(Exception, match="negative") if x < 0 else nullcontext():
            add(x)
    add(1.0)  # JAX would repeat the last error at exit.
    assert a[0] == b == (signs > 0).sum() + 1


def test_a_callback_may_read_the_value_from_before_the_call():
    ref, seen = ja.Ref(np.zeros(LARGE)), []

    def look():
        with ThreadPoolExecutor(1) as pool:  # JAX may run a callback on any thread.
            seen.append(pool.submit(ref.numpy).result(60)[0])

    add = ja.function(lambda: (ref.assign_add(jnp.ones(LARGE)), jax.debug.callback(look)))
    add(), add()
    assert seen == [0, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems may grant any allocation.")
def test_too_little_memory_changes_nothing():
    def greedy(x):
        return jnp.sort(jnp.arange(2.0**24)[:, None] * jnp.full((1, 2**24), x[0]), 0)[5, :LARGE]

    ref = ja.Ref(np.ones(LARGE))
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory"):
        ja.function(lambda: ref.assign(greedy(ref)))()
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory"):
        ref.assign(jax.jit(greedy)(jnp.sort(ref.value())))
    assert_array_equal(ref, 1)


def test_an_error_in_the_trace_changes_nothing():
    ref = ja.Ref(1)
    with pytest.raises(ZeroDivisionError):
        ja.function(lambda: (ref.assign(2), 1 / 0))()
    assert ref.assign_add(1) == 2


@each("wrap", [lambda f: f, ja.function], ids=["eager", "compiled"])
def test_a_large_ref_is_updated_in_place(wrap):
    ref, accum, ones = ja.Ref(np.zeros(LARGE)), ja.Ref(np.ones(LARGE)), jnp.ones(LARGE)

    def address():
        ref.numpy(), ref.value(), jnp.sum(ref)
        return ref._cell.array.unsafe_buffer_pointer()

    first = address()
    for update in ref.assign_add, partial(step, ref, accum), lambda x: ref.__setitem__(3, x[0]):
        wrap(update)(ones)
        assert address() == first


def test_threads_see_whole_calls():
    var, accum, calls = busy_calls(SMALL)
    total, start = ja.function(lambda: abs(var + accum).sum()), float(accum[0])

    def work(call):
        return [call() for _ in range(500)]

    with ThreadPoolExecutor(6) as pool:
        *_, sums, totals = pool.map(work, [*calls, lambda: jnp.sum(var), total], timeout=120)
    assert accum[0] == -var[0] == start + 2000
    assert not np.any(totals) and (np.diff(sums) <= 0).all()


def test_threads_may_take_the_same_refs_in_either_order():
    a, b = ja.Ref([0.0]), ja.Ref([0.0])

    def work(var, accum):
        for _ in range(200):
            raw_ops.ResourceApplyAdagradV2(var=var, accum=accum, lr=0.0, epsilon=1.0, grad=[1.0])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [a, b, a], [b, a, b], timeout=60))
    assert (a[0], b[0]) == (200, 400)


def test_a_thread_may_trace_while_another_updates():
    ref = ja.Ref(0)
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(lambda: [ref.assign_add(1) for _ in range(500)])
        for _ in range(5):
            ja.function(lambda: ref.assign_add(1))()
        adding.result(60)
    assert ref == 505


@pytest.fixture
def busy():
    """A `Ref` of zeros, on which another thread is in the middle of a call."""
    ref, begun, done = ja.Ref([0.0, 0.0]), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(ref.__setitem__, ..., Meanwhile(lambda: (begun.set(), done.wait(60))))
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
