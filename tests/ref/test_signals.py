"""Calls leave every signal's disposition alone, and handlers from C miss no signal."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxapply._calls import atomic

SCRIPT = Path(__file__).parents[1] / "helpers" / "signalled.py"
CHECKS = [
    "a_first_call_in_another_thread_leaves_the_main_one_atomic",  # It must be the first.
    "every_disposition_is_kept",
    "a_call_changes_no_disposition_even_while_it_runs",
    "a_c_handler_runs_during_the_call_and_a_chained_one_after_it",
    "a_trace_keeps_c_handlers_and_flags",
    "a_handler_that_is_set_during_a_trace_stays",
    "asyncio_hears_of_a_signal_in_a_call",
    "no_signal_misses_its_c_handler",
    "a_chained_handler_that_reads_and_raises_finds_whole_calls",
]
posix = pytest.mark.skipif(sys.platform == "win32", reason="It needs `sigaction`.")


def assert_a_new_process_passes(*checks):
    direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = [sys.executable, SCRIPT, *checks]
    process = subprocess.run(command, env=direct, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.splitlines() == [f"passed {check}" for check in checks]


@pytest.mark.thorough
@posix
def test_signals_are_left_alone():
    """The checks share a process, since starting one takes longer than they do."""
    assert_a_new_process_passes(*CHECKS)


@posix
@pytest.mark.slow
def test_jax_hears_of_a_preemption_that_arrives_during_a_call():
    assert_a_new_process_passes("jax_hears_of_a_preemption")


def test_a_python_that_cannot_postpone_handlers_warns_once_and_still_runs(monkeypatch):
    monkeypatch.setattr(ctypes, "pythonapi", object())
    atomic._record_of_main_thread.cache_clear()
    try:
        with pytest.warns(RuntimeWarning, match="cannot postpone") as warned:
            for _ in range(2):
                with atomic.Atomic([]):
                    assert atomic.runs_handlers()
    finally:
        atomic._record_of_main_thread.cache_clear()
    assert len(warned) == 1
