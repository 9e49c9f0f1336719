"""Checks that take over a process's signals. Its arguments name those to run, one after another."""

import asyncio
import ctypes
import faulthandler
import gc
import os
import signal
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import reached_preemption_sync_point

import jaxapply as ja
from jaxapply._jit.deferred import Deferred

LIBC = ctypes.CDLL(None)
# Handlers in C that are safe at any moment. The second passes its signal on to Python.
SETS_THE_UMASK, CHAINS = LIBC.umask, ctypes.pythonapi.PyErr_SetInterruptEx


class Sigaction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint32 * (32 if sys.platform == "linux" else 1)),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def sigaction(number):
    action = Sigaction()
    assert LIBC.sigaction(number, None, ctypes.byref(action)) == 0
    return action


def change_from_c(number, handler=None, also_blocked=None):
    action = sigaction(number)
    if handler:
        action.handler = ctypes.cast(handler, ctypes.c_void_p)
    if also_blocked:
        action.mask[0] |= 1 << (also_blocked - 1)
    assert LIBC.sigaction(number, ctypes.byref(action), None) == 0


def dispositions():
    """All that Python and the system know of each signal. Linux fills 64 bits of a mask."""
    numbers = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    actions = {number: sigaction(number) for number in numbers}
    known = {n: (signal.getsignal(n), x.handler, x.mask[:2], x.flags) for n, x in actions.items()}
    return known, signal.pthread_sigmask(signal.SIG_BLOCK, [])


class Stop(Exception):
    pass


def stop(number, frame):
    raise Stop


class Signalling:
    """An operand of ones that raises a signal in the middle of the call that takes it."""

    def __init__(self, number, then=tuple):
        self.number, self.then = number, then

    def __array__(self, dtype=None, copy=None):
        signal.raise_signal(self.number)
        self.then()
        return np.ones(2, np.float32)


@contextmanager
def dumps_on(number, chain):
    """Registers `faulthandler`, and gives a function that counts the tracebacks it has written."""
    with tempfile.TemporaryFile() as file:
        faulthandler.register(number, file, all_threads=False, chain=chain)
        yield lambda: os.pread(file.fileno(), 2**20, 0).count(b"most recent call first")
        faulthandler.unregister(number)


@ja.jit(donate_argnums=0, strict=True)
def decay_and_add(table, ids):
    """A step on rows. The steps of other tests would start JAX before `distributed.initialize`."""
    return 0.5 * table + jax.grad(lambda x: x[ids].sum())(table)


def use_everything():
    ref = ja.Ref([0.0, 0.0])
    ref.assign_add(jnp.ones(2))
    ja.function(lambda: ref.assign_add(jnp.ones(2)))()
    assert ref.numpy().tolist() == ref.value().tolist() == [2, 2]
    table = jnp.full((2**13, 4), 4.0)
    for row in range(2):
        table = decay_and_add(table, jnp.array([row]))
    assert type(table) is Deferred and np.asarray(table)[:3, 0].tolist() == [1.5, 2, 1]


def every_disposition_is_kept():
    for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP:
        signal.signal(number, stop)
    change_from_c(signal.SIGTERM, SETS_THE_UMASK, also_blocked=signal.SIGHUP)
    change_from_c(signal.SIGHUP, also_blocked=signal.SIGTERM)
    signal.siginterrupt(signal.SIGINT, False)
    loop = asyncio.new_event_loop()
    loop.add_signal_handler(signal.SIGWINCH, print)  # It sets `SA_RESTART`.
    with dumps_on(signal.SIGUSR1, chain=True), dumps_on(signal.SIGUSR2, chain=False):
        before = dispositions()
        use_everything()
        assert dispositions() == before
    loop.close()


def a_call_changes_no_disposition_even_while_it_runs():
    ref, seen = ja.Ref([0.0, 0.0]), []
    signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.siginterrupt(signal.SIGUSR1, False)
    ref[:] = Signalling(signal.SIGUSR1, lambda: seen.append(dispositions()))
    assert seen == [dispositions()]


def a_c_handler_runs_during_the_call_and_a_chained_one_after_it():
    for chain in False, True:
        ref, seen = ja.Ref([0.0, 0.0]), []
        signal.signal(signal.SIGUSR1, lambda *_, ref=ref, seen=seen: seen.append(ref.numpy()[0]))
        with dumps_on(signal.SIGUSR1, chain) as dumps:
            ref[:] = Signalling(signal.SIGUSR1, lambda seen=seen: seen.append(f"{dumps()} dump"))
        assert seen == (["1 dump", 1] if chain else ["1 dump"])


def a_trace_keeps_c_handlers_and_flags():
    ref, seen = ja.Ref(1.0), []

    def read_outside_the_trace(number, frame):
        with jax.core.eval_context():
            seen.append(float(ref))

    @ja.function
    def interrupted():
        ref.assign_add(1.0)
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
        seen.append(sigaction(signal.SIGUSR2).flags)

    signal.signal(signal.SIGUSR1, read_outside_the_trace)
    signal.signal(signal.SIGUSR2, lambda *_: seen.append(float(ref)))
    signal.siginterrupt(signal.SIGUSR2, False)
    flags = sigaction(signal.SIGUSR2).flags
    with dumps_on(signal.SIGUSR1, chain=True) as dumps:
        interrupted()
        assert dumps() == 1
    assert seen == [1, 1, flags] and ref == 2


def a_handler_that_is_set_during_a_trace_stays():
    signal.signal(signal.SIGUSR1, print)
    ja.function(lambda: signal.signal(signal.SIGUSR1, stop) and None)()
    assert signal.getsignal(signal.SIGUSR1) is stop


def asyncio_hears_of_a_signal_in_a_call():
    async def main():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)
        ja.Ref([0.0, 0.0])[:] = Signalling(signal.SIGUSR1)
        await asyncio.wait_for(heard.wait(), 60)

    asyncio.run(main())


def busy_calls():
    """Two `Ref`s whose sum is always zero, and a function that makes calls of each kind on them."""
    up, down, ones = ja.Ref([0.0, 0.0]), ja.Ref([0.0, 0.0]), jnp.ones(2)
    move = ja.function(lambda: up.assign_add(ones) + down.assign_sub(ones))

    def calls():
        move()
        up.assign_add(0 * ones)
        down.numpy()

    calls()
    return up, down, calls


def moments():
    """Delays for the system's timer, whose signal can arrive between any two instructions."""
    return np.random.default_rng(0).uniform(1e-5, 5e-4, 500)


def no_signal_misses_its_c_handler():
    *_, calls = busy_calls()
    signal.signal(signal.SIGALRM, stop)  # It would get any signal that missed.
    change_from_c(signal.SIGALRM, SETS_THE_UMASK)
    umask = os.umask(0)
    for delay in moments():
        signal.setitimer(signal.ITIMER_REAL, delay)
        while os.umask(0) != signal.SIGALRM:
            calls()
    os.umask(umask)


def a_chained_handler_that_reads_and_raises_finds_whole_calls():
    (up, down, calls), sums = busy_calls(), []

    def read_and_stop(number, frame):
        sums.append((up.numpy() + down.numpy()).tolist())
        raise Stop

    signal.signal(signal.SIGALRM, read_and_stop)
    change_from_c(signal.SIGALRM, CHAINS)
    for delay in moments():
        with suppress(Stop):
            signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                calls()
    assert sums == [[0, 0]] * len(moments()) and up[0] > 1


def a_first_call_in_another_thread_leaves_the_main_one_atomic():
    ref, seen = ja.Ref([0.0, 0.0]), []
    signal.signal(signal.SIGUSR1, lambda *_: seen.append(ref.numpy()[0]))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ref.numpy).result()
        ref[:] = Signalling(signal.SIGUSR1, lambda: pool.submit(ja.Ref(0.0).numpy).result())
    assert seen == [1]


def jax_hears_of_a_preemption():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    signal.signal(signal.SIGTERM, stop)
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 1, 0, **options)
    before = dispositions()
    use_everything()
    assert dispositions() == before and not reached_preemption_sync_point(0)
    ja.Ref([0.0, 0.0])[:] = Signalling(signal.SIGTERM)
    for step in range(1, 600):
        if reached_preemption_sync_point(step):
            return jax.distributed.shutdown()
        time.sleep(0.05)
    raise AssertionError("The notice was lost.")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    gc.disable()  # Python drops an exception that a handler raises inside a collector's callback.
    for name in sys.argv[1:]:
        globals()[name]()
        print("passed", name, flush=True)
