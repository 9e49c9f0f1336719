"""Runs Keras in another process, since this one may have it on TensorFlow."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


def run_python(*arguments, **environment):
    if not find_spec("keras"):
        pytest.skip("needs Keras")
    environment = os.environ | {"KERAS_BACKEND": "jax"} | environment
    subprocess.run([sys.executable, *arguments], env=environment, check=True)


def run_keras(*checks):
    """Runs the functions of `keras_fit.py` that have these names."""
    script = Path(__file__).with_name("keras_fit.py")
    run_python(script, *checks, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
