"""`jit_keras` gives what Keras gives. The checks are the functions of `helpers/keras_fit.py`."""

import pytest
from keras_process import run_keras, run_python
from nnx_changes import import_nnx

import jaxapply as ja

slow = pytest.mark.slow
GROUPS = {  # Few, since each process imports Keras.
    "training": [
        *("fit_with_validation", "on_batches", "several_steps_per_execution"),
        *("before_and_after_compile", "a_sequential_model_that_fit_builds", "distributions"),
    ],
    "reading": ["reads", "callbacks_that_keep_weights", "copies", "messages"],
}
REFUSED = """
import sys, keras, pytest, jaxapply as ja
with pytest.raises(ValueError, match=sys.argv[1]):
    ja.jit_keras(keras.Sequential())
"""


@slow
@pytest.mark.parametrize("group", GROUPS)
def test_like_keras(group):
    run_keras(*GROUPS[group])


def test_what_is_not_a_model_is_refused():
    with pytest.raises(TypeError, match=r"jit_keras: `model` must be a `keras.Model`.*, got dict"):
        ja.jit_keras({})
    with pytest.raises(TypeError, match="jit_keras: `strict` must be True or False"):
        ja.jit_keras({}, strict="yes")


@slow
def test_another_back_end_is_refused():
    run_python("-c", REFUSED, "got the back end 'numpy'. Set `KERAS_BACKEND", KERAS_BACKEND="numpy")


@slow
def test_the_nnx_mode_is_refused():
    import_nnx()
    run_python("-c", REFUSED, "must not be in its NNX mode", KERAS_NNX_ENABLED="true")


@slow
def test_the_package_imports_no_framework():
    frameworks = {"keras", "flax", "equinox", "numpyro"}
    run_python("-c", f"import sys, jaxapply; assert not {frameworks} & sys.modules.keys()")
