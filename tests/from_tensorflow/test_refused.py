"""What cannot be reproduced is refused by name."""

from functools import partial

import numpy as np
import pytest
from runs import CASES, Run, assert_continues, k3, legacy, tf, v1

import jaxapply as ja

pytestmark = pytest.mark.tensorflow


class Named(k3.Adam):
    def __init__(self):
        super().__init__(0.05, name="named")

    def get_config(self):
        return {}

    def describe(self):
        return self.name


class Halved(k3.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


class Clipping:
    def apply_gradients(self, pairs):
        return super().apply_gradients([(tf.sign(grad), x) for grad, x in pairs])


class Mixed(Clipping, v1.AdamOptimizer):
    pass


class Warming(k3.Adam):
    beta_1 = property(lambda self: 0.5 + 0.001 * float(self.iterations), lambda self, value: None)


class Unscaled(k3.LossScaleOptimizer):
    def check_finite(self, grads):
        return True


def patched():
    optimizer = legacy.SGD()
    optimizer._decayed_lr = lambda dtype: 0.5
    return optimizer


def test_a_subclass_that_keeps_the_step_is_converted():
    run = Run(Named).train(0, 3)
    assert_continues(run, run.convert(), 3, 5)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (k3.Muon, TypeError, "got keras.*Muon"),
        (lambda: "adam", TypeError, "got builtins.str"),
        (lambda: k3.LossScaleOptimizer(k3.Muon()), TypeError, "got keras.*Muon"),
        (lambda: Unscaled(k3.SGD()), TypeError, "Unscaled, which overrides `check_finite`"),
        (Halved, TypeError, "step of Adam, got Halved, which overrides `update_step`"),
        (Mixed, TypeError, "Mixed, which overrides `apply_gradients`"),
        (Warming, TypeError, "Warming, which overrides `beta_1`"),
        (patched, TypeError, "SGD, which overrides `_decayed_lr`"),
        (partial(k3.Adam, loss_scale_factor=8.0), ValueError, "loss_scale_factor"),
        (partial(legacy.SGD, gradient_transformers=[list]), ValueError, "gradient_transformers"),
        (partial(legacy.SGD, gradient_aggregator=list), ValueError, "gradient_aggregator"),
        (partial(legacy.Adam, beta_1=lambda: 0.9), ValueError, "`optimizer.beta_1` must be a num"),
        (partial(v1.AdagradDAOptimizer, 0.1, 5), ValueError, "global_step"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(make, error, words):
    with pytest.raises(error, match=f"^from_tensorflow: .*{words}") as caught:
        Run(make).convert()
    assert caught.match(r"\. [A-Z]\w+\b.+\.$")  # It ends with a sentence of advice.


@pytest.mark.parametrize(
    "case", ["v1 Adam", "legacy Adam", "keras2 Adam", "keras Adam", "keras SGD"]
)
def test_a_variable_that_is_not_held_is_refused(case):
    run = Run(CASES[case]).train(0, 1)
    stranger = Run(CASES[case]).variables["bias"]
    with pytest.raises(ValueError, match=r"`variables\[1\]` must be trained by .* got 'bias"):
        ja.from_tensorflow(run.optimizer, [run.variables, stranger])
    _, params, _ = ja.from_tensorflow(run.optimizer, run.variables["table"])
    np.testing.assert_array_equal(params, run.weights()["table"])


def test_a_layer_frozen_after_training_is_refused():
    run = Run(k3.Adam).train(0, 1)
    run.variables["bias"].trainable = False
    with pytest.raises(ValueError, match=r"`variables\['bias'\]` must be trained by"):
        run.convert()


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: [tf.Variable(1.0, trainable=False)], ValueError, "leave out frozen variables"),
        (lambda: [tf.Variable(1.0, constraint=tf.abs)], ValueError, "no `constraint`"),
        (lambda: [tf.Variable(1.0)] * 2, ValueError, r"\[1\]` must be listed once"),
        (lambda: {"w": tf.ones(2)}, TypeError, r"\['w'\]` must be a TensorFlow or Keras variable"),
        (list, ValueError, "hold a variable"),
    ],
)
def test_bad_variables(make, error, words):
    with pytest.raises(error, match=words):
        ja.from_tensorflow(v1.GradientDescentOptimizer(0.1), make())


def test_bad_arguments():
    run = Run(k3.SGD)
    for step in -1, 2**31, 1.5, [1]:
        with pytest.raises(ValueError, match="`step` must be an integer"):
            run.convert(step=step)
    with pytest.raises(TypeError, match="cannot trace a Keras schedule"):
        run.convert(learning_rate=k3.schedules.CosineDecay(0.1, 10))
    with pytest.raises(TypeError, match=r"`learning_rate` must .* takes the step count"):
        run.convert(learning_rate=lambda: 0.1)


@pytest.mark.parametrize(
    "make", [k3.Adam, partial(k3.SGD, use_ema=True), partial(k3.SGD, gradient_accumulation_steps=2)]
)
def test_a_keras_optimizer_restored_before_it_was_built_is_refused(make, tmp_path):
    path = Run(make).train(0, 3).checkpoint().write(str(tmp_path / "run"))
    run = Run(make)
    run.checkpoint().read(path).expect_partial()
    with pytest.raises(ValueError, match=r"build it on the variables.* none after 3 steps"):
        run.convert()
