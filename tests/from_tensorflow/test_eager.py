"""A converted run must follow the TensorFlow run that it came from."""

import subprocess
import sys
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from runs import (
    CASES,
    FORMULAS,
    SCHEDULE,
    TARGETS,
    Run,
    assert_continues,
    gap,
    gradient,
    k2,
    k3,
    keras,
    legacy,
    tf,
    train_jax,
    v1,
)

import jaxapply as ja

pytestmark = pytest.mark.tensorflow


def test_importing_jaxapply_loads_no_tensorflow_and_touches_no_device():
    check = (
        "import sys, jax; jax.config.update('jax_platforms', 'absent'); import jaxapply;"
        "assert not {'tensorflow', 'keras', 'tf_keras'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("case", CASES)
def test_a_restored_checkpoint_continues(case, tmp_path):
    run = Run(CASES[case]).train(0, 7)
    path = run.checkpoint().write(str(tmp_path / "run"))
    tx, params, state = Run(CASES[case]).restore(path).convert()
    chex.assert_trees_all_equal_structs(state, tx.init(params))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    assert_continues(run, (tx, params, state), 7)


@pytest.mark.parametrize("case", [*FORMULAS, "keras AdamW excluding", "keras2 AdamW excluding"])
def test_an_optimizer_that_took_no_step_gives_a_fresh_state(case):
    run = Run(CASES[case])
    tx, params, state = run.convert()
    chex.assert_trees_all_equal(state, tx.init(params))
    assert_continues(run, (tx, params, state), 0, 3)


@pytest.mark.parametrize("make", [v1.AdamOptimizer, legacy.Adam, k3.Adam])
def test_adam_continues_past_2000_steps(make, tmp_path):
    run = Run(partial(make, 0.01)).train(0, 1)
    noise = {name: tf.constant(x, "float32") for name, x in TARGETS.items()}

    def body(i):
        run.apply({name: x - noise[name][i % 97] for name, x in run.variables.items()})
        return [i + 1]

    tf.function(lambda: tf.while_loop(lambda i: i < 2100, body, [1]), autograph=False)()
    path = run.checkpoint().write(str(tmp_path / "run"))
    converted = Run(partial(make, 0.01)).restore(path).convert()
    assert converted[2].count == 2100
    assert_continues(run, converted, 2100)


def test_v1_adam_with_both_powers_underflowed():
    run = Run(partial(v1.AdamOptimizer, 0.05, 0.3, 0.5)).train(0, 150)
    assert not any(x.numpy() for x in run.optimizer._get_beta_accumulators())
    with pytest.raises(ValueError, match="`step` must say where the schedule resumes"):
        run.convert(learning_rate=optax.constant_schedule(0.05))
    assert run.convert(step=150)[2].count == 150
    assert_continues(run, run.convert(), 150)


def test_v1_adam_restored_under_other_betas_is_refused(tmp_path):
    path = Run(CASES["v1 Adam"]).train(0, 7).checkpoint().write(str(tmp_path / "run"))
    with pytest.raises(ValueError, match="beta powers that come from its betas"):
        Run(v1.AdamOptimizer).restore(path).convert()


def test_a_rate_that_was_changed_comes_from_the_checkpoint(tmp_path):
    run = Run(CASES["legacy SGD"]).train(0, 3)
    run.optimizer.learning_rate = 0.2
    path = run.checkpoint().write(str(tmp_path / "run"))
    assert_continues(run, Run(CASES["legacy SGD"]).restore(path).convert(), 3)


@pytest.mark.parametrize(
    "case",
    ["v1 Adam", "v1 Momentum", "legacy Nadam", "legacy decay", "keras Adagrad", "keras AdamW"],
)
def test_float64(case):
    run = Run(CASES[case], "float64").train(0, 7)
    with pytest.raises(ValueError, match=r"`variables\['bias'\]` must .* `jax_enable_x64`"):
        run.convert()
    with jax.enable_x64():
        converted = run.convert()
        assert converted[1]["table"].dtype == jnp.float64
        # These two Adams take their beta powers through float32.
        tolerance = 1e-5 if case in ("v1 Adam", "keras AdamW") else 1e-8
        assert_continues(run, converted, 7, 10, tolerance)


@pytest.mark.parametrize(
    "case", ["v1 Adam", "legacy Nadam", "legacy RMSprop", "keras AdamW", "keras Ftrl"]
)
def test_orbax_round_trip(case, tmp_path):
    run = Run(CASES[case]).train(0, 7)
    tx, params, state = run.convert()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", (params, state))
        checkpointer.wait_until_finished()
        blank = jax.tree.map(jnp.zeros_like, params)
        restored = checkpointer.restore(tmp_path / "run", (blank, tx.init(blank)))
    chex.assert_trees_all_equal(restored, (params, state))
    assert_continues(run, (tx, *restored), 7, 5)


def test_a_saved_keras_model(tmp_path):
    x = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    model.compile(k3.AdamW(0.05, 0.3), "mse", run_eagerly=True)
    for _ in range(3):
        model.train_on_batch(x, x[:, :2])
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")

    tx, params, state = ja.from_tensorflow(loaded.optimizer, loaded.trainable_variables)
    grads = jax.grad(lambda p: ((x @ p[0] + p[1][None] - x[:, :2]) ** 2).mean())(params)
    params = optax.apply_updates(params, tx.update(grads, state, params)[0])
    model.train_on_batch(x, x[:, :2])
    chex.assert_trees_all_close(params, model.get_weights(), atol=1e-5)


def test_exclusions_that_a_saved_model_forgets_can_be_given_again(tmp_path):
    x = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, bias_initializer="ones")])
    model.compile(CASES["keras AdamW excluding"](), "mse", run_eagerly=True)
    model.train_on_batch(x, x[:, :2])
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    model.train_on_batch(x, x[:, :2])

    convert = partial(ja.from_tensorflow, loaded.optimizer, loaded.trainable_variables)
    for excluded in None, ["bias"], [False, True]:
        tx, params, state = convert(exclude_from_weight_decay=excluded)
        grads = jax.grad(lambda p: ((x @ p[0] + p[1][None] - x[:, :2]) ** 2).mean())(params)
        kernel, bias = optax.apply_updates(params, tx.update(grads, state, params)[0])
        np.testing.assert_allclose(kernel, model.get_weights()[0], atol=1e-5)
        assert np.allclose(bias, model.get_weights()[1], atol=1e-5) == bool(excluded)
    with pytest.raises(ValueError, match="`exclude_from_weight_decay` must match"):
        convert(exclude_from_weight_decay=["gamma"])


@pytest.mark.parametrize("module", [legacy, k2, k3], ids=["legacy", "keras2", "keras"])
@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_clipping_of_extreme_gradients(module, clip):
    for extreme in 0, 1e30, np.inf, np.nan:
        run = Run(partial(module.SGD, 0.5, **{clip: 0.5}))
        tx, params, state = run.convert()
        grads = {"bias": np.float32([extreme, 0, 0]), "table": np.eye(6, 2, dtype="float32")}
        params, _ = ja.apply_gradients(tx, grads, state, params)
        run.apply(jax.tree.map(tf.constant, grads))
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-6), params, run.weights())


@pytest.mark.parametrize("make", [k3.Lamb, k3.Adafactor, k2.Adafactor])
def test_variables_of_any_rank_and_of_zeros(make):
    shapes = [(), (3,), (2, 3, 4)]
    variables = [tf.Variable(tf.zeros(shape)) for shape in shapes]
    if make is not k2.Adafactor:
        variables = [keras.Variable(x) for x in variables]
    optimizer, rng = make(0.5), np.random.default_rng(0)
    for step in range(6):
        if step == 2:
            tx, params, state = ja.from_tensorflow(optimizer, variables)
        grads = [np.array(rng.normal(size=shape) * step, "float32") for shape in shapes]
        grads[2] += 0.1
        optimizer.apply_gradients(zip(map(tf.constant, grads), variables, strict=True))
        if step >= 2:
            params, state = ja.apply_gradients(tx, grads, state, params)
    chex.assert_trees_all_close(params, [x.numpy() for x in variables], rtol=1e-4, atol=1e-9)


def test_adafactor_stays_finite_where_keras_underflows():
    run = Run(partial(k3.Adafactor, 0.1))
    tx, params, state = run.convert()
    grads = {"bias": np.ones(3, "float32"), "table": np.zeros((6, 2), "float32")}
    grads["table"][0, 0] = 1
    updates, _ = tx.update(grads, state, params)
    run.apply(jax.tree.map(tf.constant, grads))
    assert np.isnan(run.weights()["table"]).all()
    size = np.sqrt(np.mean(params["table"] ** 2))
    np.testing.assert_allclose(updates["table"], -0.1 * size * grads["table"], rtol=1e-5)


def test_weight_decay_keeps_exact_zeros_and_skips_a_missing_gradient():
    run = Run(partial(k3.Ftrl, 0.05, weight_decay=0.3, l1_regularization_strength=4.0))
    tx, params, state = run.convert()
    grads = dict(gradient(run.weights(), 0), bias=None)
    updates, _ = jax.jit(tx.update)(grads, state, params)
    run.optimizer.apply([tf.constant(grads["table"])], [run.variables["table"]])
    zeros = run.weights()["table"] == 0
    assert zeros.any() and not zeros.all()
    np.testing.assert_array_equal(params["table"] + updates["table"] == 0, zeros)
    assert updates["bias"] is None
    with pytest.raises(ValueError, match="`params` must be passed"):
        tx.update(grads, state)


def test_weight_decay_works_inside_partition():
    run = Run(CASES["keras AdamW excluding"]).train(0, 7)
    variables = dict(run.variables, extra=optax.MaskedNode())
    adamw, params, carried = ja.from_tensorflow(run.optimizer, variables)
    params["extra"] = jnp.ones(2)
    labels = {"bias": "adamw", "table": "adamw", "extra": "sgd"}
    tx = optax.partition({"adamw": adamw, "sgd": optax.sgd(0.5)}, labels)
    state = tx.init(params)
    state.inner_states["adamw"] = optax.MaskedState(carried)
    grads = dict(gradient(run.weights(), 7), extra=jnp.ones(2))
    params, _ = ja.apply_gradients(tx, grads, state, params)
    assert gap(params, dict(run.train(7, 1).weights(), extra=0.5)) < 1e-6


@pytest.mark.parametrize(("label", "moves"), [("table", -0.015), ("bias", 0)])
def test_partition_may_hide_converted_variables_but_not_rename_them(label, moves):
    adamw, params, _ = Run(CASES["keras AdamW excluding"]).convert()
    labels = {name: name == label for name in params}
    tx = optax.partition({True: adamw, False: optax.set_to_zero()}, labels)
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    np.testing.assert_allclose(updates[label], moves * params[label], atol=1e-6)
    with pytest.raises(ValueError, match=r"`params\[0\]\['bias'\]` must be in the tree"):
        adamw.update([params], adamw.init([params]), [params])


@pytest.mark.parametrize(
    ("make", "ahead"),
    [
        (v1.GradientDescentOptimizer, 0),
        (v1.AdagradOptimizer, 0),
        (v1.AdamOptimizer, 0),
        (v1.AdamOptimizer, 12),
        (legacy.Adam, 12),
    ],
)
def test_a_schedule_of_the_global_step_resumes(make, ahead):
    step = tf.Variable(ahead, trainable=False)
    run = Run(partial(make, lambda: 0.1 * 0.5 ** (tf.cast(step, tf.float32) / 10)))

    def apply(grads):
        run.apply(grads)
        step.assign_add(1)

    run.train(0, 7, apply)
    with pytest.raises(ValueError, match="`learning_rate` must be given"):
        run.convert()
    if make in (v1.GradientDescentOptimizer, v1.AdagradOptimizer):
        with pytest.raises(ValueError, match="`step` must say where the schedule resumes"):
            run.convert(learning_rate=SCHEDULE)
    counts = make is v1.AdamOptimizer and not ahead
    ours = train_jax(*run.convert(learning_rate=SCHEDULE, step=None if counts else step), 7)
    assert gap(ours, run.train(7, 50, apply).weights()) < 1e-5
