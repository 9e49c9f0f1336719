"""A converted run must follow the TensorFlow run that it came from."""

import re
import subprocess
import sys
import warnings
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxapply as ja

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
tf_keras = pytest.importorskip("tf_keras")

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="orbax")
    import orbax.checkpoint as ocp

pytestmark = pytest.mark.tensorflow

v1, legacy, k3 = tf.compat.v1.train, tf_keras.optimizers.legacy, keras.optimizers
SHAPES = {"bias": (3,), "table": (6, 2)}
START = {name: np.random.default_rng(0).normal(size=shape) for name, shape in SHAPES.items()}
TARGETS = {name: np.random.default_rng(1).normal(size=(97, *s)) for name, s in SHAPES.items()}


def adagrad_da(rate):
    step = tf.Variable(0, dtype=tf.int64, trainable=False)
    return v1.AdagradDAOptimizer(rate, step, 0.2, 0.01, 0.02)


def without_decay_on_bias(make):
    optimizer = make(0.05, weight_decay=0.3)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


# No value is a default, and epsilon is large, so that a misplaced one shows.
PENALTIES = dict(l1_regularization_strength=0.05, l2_regularization_strength=0.1)
FTRL = dict(
    PENALTIES,
    learning_rate_power=-0.4,
    initial_accumulator_value=0.3,
    l2_shrinkage_regularization_strength=0.02,
    beta=0.5,
)
BETAS = dict(beta_1=0.8, beta_2=0.95, epsilon=0.01)
RMS = dict(rho=0.8, epsilon=0.01)
BOTH_KERAS = {
    "SGD": {},
    "SGD momentum": dict(momentum=0.8),
    "SGD nesterov": dict(momentum=0.8, nesterov=True),
    "Adagrad": dict(initial_accumulator_value=0.3, epsilon=0.05),
    "Adadelta": RMS,
    "Adam": BETAS,
    "Adam amsgrad": dict(BETAS, amsgrad=True),
    "Adamax": BETAS,
    "RMSprop": RMS,
    "RMSprop centered": dict(RMS, centered=True),
    "RMSprop momentum": dict(RMS, momentum=0.5),
    "RMSprop centered momentum": dict(RMS, momentum=0.5, centered=True),
    "Ftrl": FTRL,
}
PLAIN = {
    "v1 GradientDescent": partial(v1.GradientDescentOptimizer, 0.05),
    "v1 ProximalGradientDescent": partial(v1.ProximalGradientDescentOptimizer, 0.05, **PENALTIES),
    "v1 Momentum": partial(v1.MomentumOptimizer, 0.05, 0.8),
    "v1 Momentum nesterov": partial(v1.MomentumOptimizer, 0.05, 0.8, use_nesterov=True),
    "v1 Adagrad": partial(v1.AdagradOptimizer, 0.05, 0.3),
    "v1 ProximalAdagrad": partial(v1.ProximalAdagradOptimizer, 0.05, 0.3, **PENALTIES),
    "v1 AdagradDA": partial(adagrad_da, 0.5),
    "v1 Adadelta": partial(v1.AdadeltaOptimizer, 0.5, 0.8, 0.01),
    "v1 Adam": partial(v1.AdamOptimizer, 0.05, 0.8, 0.95, 0.01),
    "v1 RMSProp": partial(v1.RMSPropOptimizer, 0.05, 0.8, 0.5, 0.01),
    "v1 RMSProp centered": partial(v1.RMSPropOptimizer, 0.05, 0.8, 0.5, 0.01, centered=True),
    "v1 Ftrl": partial(v1.FtrlOptimizer, 0.05, **FTRL),
    "legacy Nadam": partial(legacy.Nadam, 0.05, schedule_decay=0.5, **BETAS),
    **{
        f"{family} {name}": partial(getattr(module, name.split()[0]), 0.05, **options)
        for family, module in {"legacy": legacy, "keras": k3}.items()
        for name, options in BOTH_KERAS.items()
    },
}
FORMULAS = {x: make for x, make in PLAIN.items() if not re.search("nesterov|amsgrad|centered", x)}
CASES = PLAIN | {
    "v1 Adam without beta1": partial(v1.AdamOptimizer, 0.05, 0.0),
    "v1 tensor rate": lambda: v1.MomentumOptimizer(tf.constant(0.05), tf.constant(0.8)),
    "v1 variable rate": lambda: v1.AdagradOptimizer(tf.Variable(0.05)),
    "legacy decay": partial(legacy.Adam, 0.05, decay=0.1),
    "legacy Ftrl decay": partial(legacy.Ftrl, 0.05, decay=0.1, **FTRL),
    "legacy clipvalue clipnorm": partial(legacy.SGD, 0.05, clipvalue=0.3, clipnorm=0.6),
    "legacy clipvalue global": partial(legacy.Adam, 0.05, clipvalue=0.3, global_clipnorm=0.9),
    "keras clipvalue": partial(k3.SGD, 0.05, clipvalue=0.3),
    "keras clipnorm": partial(k3.SGD, 0.05, clipnorm=0.6),
    "keras clipnorm zero": partial(k3.SGD, 0.05, clipnorm=0.0),
    "keras AdamW": partial(k3.AdamW, 0.05, 0.3, global_clipnorm=0.9),
    "keras AdamW excluding": partial(without_decay_on_bias, k3.AdamW),
    "keras Ftrl weight_decay": partial(k3.Ftrl, 0.05, weight_decay=0.3, **FTRL),
    "keras Adagrad from zero": partial(k3.Adagrad, 0.05, 0.0, 0.05),
}


def gradient(weights, step):
    """Of a bowl that moves at each step, for arrays of NumPy or JAX."""
    targets = jax.tree.map(lambda x: x[step % 97], TARGETS)
    return jax.tree.map(lambda w, t: 0.3 * (w - t.astype(w.dtype)), weights, targets)


class Run:
    """Two variables and an optimizer in eager TensorFlow."""

    def __init__(self, make, dtype="float32"):
        self.optimizer = make()
        variable = keras.Variable if isinstance(self.optimizer, k3.Optimizer) else tf.Variable
        self.variables = {
            name: variable(x.astype(dtype), dtype=dtype, name=name) for name, x in START.items()
        }

    def weights(self):
        return {name: x.numpy() for name, x in self.variables.items()}

    def apply(self, grads):
        self.optimizer.apply_gradients([(grads[name], x) for name, x in self.variables.items()])
        if isinstance(self.optimizer, v1.AdagradDAOptimizer):
            self.optimizer._global_step.assign_add(1)

    def train(self, first, steps, apply=None):
        for step in range(first, first + steps):
            (apply or self.apply)(jax.tree.map(tf.constant, gradient(self.weights(), step)))
        return self

    def checkpoint(self):
        extra = {}
        if isinstance(self.optimizer, v1.AdagradDAOptimizer):
            extra["step"] = self.optimizer._global_step
        return tf.train.Checkpoint(optimizer=self.optimizer, **self.variables, **extra)

    def restore(self, path):
        if isinstance(self.optimizer, k3.Optimizer):
            self.optimizer.build(list(self.variables.values()))
        self.checkpoint().read(path).expect_partial()
        return self

    def convert(self, **options):
        return ja.from_tensorflow(self.optimizer, self.variables, **options)


def train_jax(tx, params, state, first, steps=50):
    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for i in range(first, first + steps):
        params, state = step(params, state, gradient(jax.tree.map(np.array, params), i))
    return params


def gap(ours, theirs):
    return max(np.abs(np.asarray(ours[name]) - theirs[name]).max() for name in theirs)


def assert_continues(run, converted, first, steps=50, tolerance=1e-5):
    ours = train_jax(*converted, first, steps)
    assert gap(ours, run.train(first, steps).weights()) < tolerance


def test_importing_jaxapply_loads_no_tensorflow():
    check = "import sys, jaxapply; assert not {'tensorflow', 'keras', 'tf_keras'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("case", CASES)
def test_a_restored_checkpoint_continues(case, tmp_path):
    run = Run(CASES[case]).train(0, 7)
    path = run.checkpoint().write(str(tmp_path / "run"))
    tx, params, state = Run(CASES[case]).restore(path).convert()
    chex.assert_trees_all_equal_structs(state, tx.init(params))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    assert_continues(run, (tx, params, state), 7)


@pytest.mark.parametrize("case", [*FORMULAS, "keras AdamW excluding"])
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


# Schedules

SCHEDULE = optax.exponential_decay(0.1, 10, 0.5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: k3.AdamW(k3.schedules.ExponentialDecay(0.1, 10, 0.5), 0.3),
        lambda: k3.SGD(k3.schedules.ExponentialDecay(0.1, 10, 0.5), 0.8),
        lambda: legacy.SGD(tf_keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5), decay=0.1),
    ],
)
def test_a_keras_schedule_resumes(make):
    run = Run(make).train(0, 7)
    with pytest.raises(ValueError, match=r"`learning_rate` must .* is a ExponentialDecay"):
        run.convert()
    assert_continues(run, run.convert(learning_rate=SCHEDULE), 7)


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


# Graph mode


def train_in_graph(make, path, resource, **options):
    """The gap after a restore from a name-based checkpoint into a new session."""
    with tf.Graph().as_default() as graph:
        variables = {
            name: tf.compat.v1.Variable(x.astype("float32"), name=name, use_resource=resource)
            for name, x in START.items()
        }
        grads = {name: tf.compat.v1.placeholder("float32", s) for name, s in SHAPES.items()}
        step = v1.get_or_create_global_step()
        optimizer = make()
        with tf.control_dependencies(
            [optimizer.apply_gradients([(grads[name], x) for name, x in variables.items()])]
        ):
            train = step.assign_add(1)
        initialize, saver = tf.compat.v1.global_variables_initializer(), v1.Saver()
    graph.finalize()

    def run(session, first, steps):
        for i in range(first, first + steps):
            values = gradient(session.run(variables), i)
            session.run(train, {grads[name]: x for name, x in values.items()})
        return session.run(variables)

    with tf.compat.v1.Session(graph=graph) as session:
        session.run(initialize)
        run(session, 0, 7)
        saver.save(session, str(path / "run"), write_meta_graph=False)
        theirs = run(session, 7, 50)
    with pytest.raises(ValueError, match="`session` must be given"):
        ja.from_tensorflow(optimizer, variables, **options)
    with tf.compat.v1.Session(graph=graph) as session:
        saver.restore(session, str(path / "run"))
        converted = ja.from_tensorflow(optimizer, variables, session=session, step=step, **options)
    return gap(train_jax(*converted, 7), theirs)


IN_GRAPH = {name: make for name, make in FORMULAS.items() if name.startswith("v1")} | {
    "v1 AdagradDA": lambda: v1.AdagradDAOptimizer(0.5, v1.get_global_step(), 0.2, 0.01, 0.02),
    **{x: CASES[x] for x in ("v1 tensor rate", "v1 variable rate", "legacy Nadam", "legacy decay")},
}


@pytest.mark.parametrize(
    ("case", "resource"), [*((case, True) for case in IN_GRAPH), ("v1 Adam", False)]
)
def test_graph_mode(case, resource, tmp_path):
    assert train_in_graph(IN_GRAPH[case], tmp_path, resource) < 1e-5


def test_a_name_based_checkpoint_restored_eagerly_is_refused(tmp_path):
    train_in_graph(v1.AdamOptimizer, tmp_path, True)
    with pytest.raises(ValueError, match="restore a `Saver` checkpoint in a graph"):
        Run(v1.AdamOptimizer).restore(str(tmp_path / "run")).convert()


def test_a_schedule_in_a_graph(tmp_path):
    def make():
        return v1.MomentumOptimizer(v1.exponential_decay(0.1, v1.get_global_step(), 10, 0.5), 0.8)

    with pytest.raises(ValueError, match="`learning_rate` must be given"):
        train_in_graph(make, tmp_path, True)
    assert train_in_graph(make, tmp_path, True, learning_rate=SCHEDULE) < 1e-5


# Sparse gradients: the table of docs/converting.md

DISTINCT = [[0, 3], [1, 4], [5, 0]]
REPEATED = [[0, 0, 3], [1, 4, 1], [5, 0, 5]]


def sparse_way(case, repeats):
    """What the manual promises: "rows", "dense" or "neither"."""
    if "clip" in case and repeats:
        return "neither"
    if case.startswith("keras"):
        return "neither" if repeats and case.split()[1] != "SGD" else "dense"
    if case == "legacy RMSprop" or case.split()[1] == "Adam":
        return "dense"
    return "neither" if case == "legacy Nadam" else "rows"


SPARSE = FORMULAS | {
    "legacy Adagrad clipnorm": partial(legacy.Adagrad, 0.05, clipnorm=0.6),
    "legacy Adagrad clipvalue": partial(legacy.Adagrad, 0.05, clipvalue=0.3),
    "legacy Adagrad global_clipnorm": partial(legacy.Adagrad, 0.05, global_clipnorm=0.6),
    "keras SGD clipnorm": CASES["keras clipnorm"],
    "keras SGD clipvalue": CASES["keras clipvalue"],
    "keras AdamW": CASES["keras AdamW"],
}


@pytest.mark.parametrize("case", SPARSE)
def test_sparse_gradients(case):
    run = Run(SPARSE[case]).train(0, 2)
    tx = run.convert()[0]

    @jax.jit
    def dense(params, state, ids, values):
        grads = {"bias": jnp.ones(3), "table": jnp.zeros((6, 2)).at[ids].add(values)}
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    @jax.jit
    def by_rows(params, state, ids, values):
        rows = ja.select_rows(params, {"table": ids})
        table = jnp.zeros_like(rows.params["table"]).at[rows.ids["table"]].add(values)
        return ja.update_rows(tx, {"bias": jnp.ones(3), "table": table}, state, params, rows)

    for batches in DISTINCT, REPEATED:
        way = sparse_way(case, batches is REPEATED)
        steps = {"rows": [by_rows], "dense": [dense], "neither": [by_rows, dense]}[way]
        ours = [run.convert()[1:] for _ in steps]
        for i, ids in enumerate(batches):
            # Padded to one length, so that each step compiles once.
            padded = np.array(ids + ids[:1] * (3 - len(ids)))
            values = np.float32(TARGETS["table"][i, :3] * (np.arange(3) < len(ids))[:, None])
            ours = [step(*x, padded, values) for step, x in zip(steps, ours, strict=True)]
            slices = tf.IndexedSlices(*map(tf.constant, (values[: len(ids)], ids, (6, 2))))
            run.apply({"bias": tf.ones(3), "table": slices})
        gaps = [gap(params, run.weights()) for params, _ in ours]
        assert min(gaps) > 1e-4 if way == "neither" else max(gaps) < 1e-5, way


# What is refused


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
        (k3.Lion, TypeError, "got keras.*Lion"),
        (k3.Nadam, TypeError, "got keras.*Nadam"),
        (tf_keras.optimizers.Adam, TypeError, "got tf_keras.*Adam"),
        (lambda: "adam", TypeError, "got builtins.str"),
        (lambda: k3.LossScaleOptimizer(k3.SGD()), TypeError, "LossScaleOptimizer"),
        (lambda: tf_keras.mixed_precision.LossScaleOptimizer(legacy.SGD()), TypeError, "LossScale"),
        (Halved, TypeError, "step of Adam, got Halved, which overrides `update_step`"),
        (Mixed, TypeError, "Mixed, which overrides `apply_gradients`"),
        (Warming, TypeError, "Warming, which overrides `beta_1`"),
        (patched, TypeError, "SGD, which overrides `_decayed_lr`"),
        (partial(k3.Adam, use_ema=True), ValueError, "use_ema"),
        (partial(k3.Adam, gradient_accumulation_steps=2), ValueError, "accumulation_steps=2"),
        (partial(k3.Adam, loss_scale_factor=8.0), ValueError, "loss_scale_factor"),
        (partial(legacy.SGD, gradient_transformers=[list]), ValueError, "gradient_transformers"),
        (partial(legacy.SGD, gradient_aggregator=list), ValueError, "gradient_aggregator"),
        (partial(legacy.Adam, beta_1=lambda: 0.9), ValueError, "`optimizer.beta_1` must be a num"),
        (partial(v1.AdagradDAOptimizer, 0.1, 5), ValueError, "global_step"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(make, error, words):
    with pytest.raises(error, match=f"^from_tensorflow: .*{words}"):
        Run(make).convert()


@pytest.mark.parametrize("case", ["v1 Adam", "legacy Adam", "keras Adam", "keras SGD"])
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


def test_a_keras_optimizer_restored_before_it_was_built_is_refused(tmp_path):
    path = Run(k3.Adam).train(0, 3).checkpoint().write(str(tmp_path / "run"))
    run = Run(k3.Adam)
    run.checkpoint().read(path).expect_partial()
    with pytest.raises(ValueError, match=r"build it on the variables.* none after 3 steps"):
        run.convert()
