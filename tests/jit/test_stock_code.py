"""Stock code of Flax, Equinox and NumPyro, with `ja.jit` in place of the library's own `jit`."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from behind import ADAMW, on_rows, passes, train
from flax.training.train_state import TrainState
from nnx_changes import assert_no_change_is_lost, each_change, import_nnx
from steps import BATCHES, HEIGHT, IDS, WIDTH, close

import jaxapply as ja

KEY = jax.random.key(0)
STEPS = BATCHES[:8]
each, slow = pytest.mark.parametrize, pytest.mark.slow


def error(guesses, ids):
    return jnp.square(guesses[:, 0] - ids % 3).mean()


def assert_caught_up(actual, expected):
    """The results are the dense ones, and it takes one pass to read them, so they were behind."""
    with passes(1):
        close(actual, expected, 1e-4)


@pytest.mark.thorough
def test_a_linen_train_state():
    model = nn.Sequential([nn.Embed(HEIGHT, WIDTH), nn.tanh, nn.Dense(1)])

    def step(state, ids):
        loss, grads = jax.value_and_grad(lambda x: error(state.apply_fn(x, ids), ids))(state.params)
        return state.apply_gradients(grads=grads), loss

    def run(jit):
        state = TrainState.create(apply_fn=model.apply, params=model.init(KEY, IDS), tx=ADAMW)
        state = train(jit(step, donate_argnums=0), state, STEPS)
        return state, jit(lambda state: state.apply_fn(state.params, STEPS[0]))(state)

    with passes(0):
        actual = run(partial(ja.jit, strict=True))
    assert_caught_up(actual, run(jax.jit))


@pytest.fixture(scope="module")
def nnx():
    return import_nnx()


@pytest.fixture(scope="module")
def make(nnx):
    """Makes a model with dropout, batch statistics and a tied table, its optimizer and a metric."""

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(HEIGHT, WIDTH, rngs=rngs)
            self.tied = nnx.Embed(HEIGHT, WIDTH, rngs=rngs)
            self.tied.embedding = self.embed.embedding
            self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)
            self.head = nnx.Linear(WIDTH, 1, rngs=rngs)

        def __call__(self, ids):
            return self.head(self.dropout(self.norm(self.embed(ids) + self.tied(ids // 2))))

    def make():
        model = Model(nnx.Rngs(0))
        metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
        return model, nnx.Optimizer(model, ADAMW, wrt=nnx.Param), metrics

    return make


def nnx_step(model, optimizer, metrics, ids):
    loss, grads = import_nnx().value_and_grad(lambda model: error(model(ids), ids))(model)
    optimizer.update(model, grads)
    metrics.update(loss=loss)
    return loss


@pytest.fixture(scope="module")
def steps(nnx):
    """Our step and NNX's."""
    return on_rows(nnx_step, (0, 1, 2)), nnx.jit(nnx_step)


def trained(step, objects):
    for ids in STEPS:
        step(*objects, ids)
    return objects


@pytest.mark.thorough
def test_nnx_objects_are_updated_in_place(nnx, make, steps):
    model, *_ = objects = make()
    table = model.embed.embedding
    with passes(0):
        trained(steps[0], objects)
        state = nnx.state(objects)
    assert model.embed.embedding is table and model.tied.embedding is table
    assert_caught_up(state, nnx.state(trained(steps[1], make())))


@pytest.mark.thorough
@each("donated", [(), (0, 1)], ids=["kept", "donated"])
def test_an_nnx_evaluation_makes_no_pass(nnx, make, steps, donated):
    def evaluate(model, metrics, ids):
        metrics.update(loss=error(model(ids), ids))

    def run(step, jit):
        model, _, metrics = objects = make()
        evaluation, losses = jit(evaluate, donate_argnums=donated), []
        for _ in range(2):
            model.train()
            trained(step, objects)
            model.eval()
            metrics.reset()
            for ids in STEPS[:2]:
                evaluation(model, metrics, ids)
            losses.append(metrics.compute())
        return losses, nnx.state(objects)

    with passes(0):
        actual = run(steps[0], partial(ja.jit, strict=True))
    assert_caught_up(actual, run(steps[1], nnx.jit))


def test_a_donated_nnx_object_that_does_not_change_stays_readable(nnx):
    def follow(student, teacher):
        student.kernel[...] = (student.kernel[...] + teacher.kernel[...]) / 2

    def run(jit):
        modules = [nnx.Linear(2, 2, rngs=nnx.Rngs(i)) for i in range(2)]
        for _ in range(2):
            jit(follow, donate_argnums=(0, 1))(*modules)
        return nnx.state(modules)

    close(run(ja.jit), run(nnx.jit))


@pytest.mark.thorough
@each("between", ["state", "split", "clone", "pure", "call", "nnx.jit", "orbax"])
def test_nnx_functions_between_calls(nnx, make, steps, between, tmp_path):
    def through_orbax(objects):
        state = nnx.state(objects, nnx.Not(nnx.RngKey))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "state", state, force=True)
            checkpointer.wait_until_finished()
            nnx.update(objects, checkpointer.restore(tmp_path / "state", state))

    actions = {  # Each with the passes that it costs. It may return objects to go on from.
        "state": (0, lambda x: nnx.update(x, nnx.state(x))),
        "split": (0, lambda x: nnx.merge(*nnx.split(x, nnx.Param, ...))),
        "clone": (0, nnx.clone),
        "pure": (0, lambda x: nnx.update(x, nnx.to_pure_dict(nnx.state(x)))),
        "call": (1, lambda x: x[2].update(loss=error(x[0](STEPS[0]), STEPS[0]))),
        "nnx.jit": (1, lambda x: trained(steps[1], x)),
        "orbax": (1, through_orbax),
    }
    cost, action = actions[between]

    def run(step):
        objects = trained(step, make())
        return nnx.state(trained(step, action(objects) or objects))

    with passes(cost):
        actual = run(steps[0])
    assert_caught_up(actual, run(steps[1]))


def test_nnx_cached_partial(nnx, make, steps):
    objects = make()
    with passes(0):
        trained(nnx.cached_partial(steps[0], *objects), ())
    assert_caught_up(nnx.state(objects), nnx.state(trained(steps[1], make())))


def test_nnx_without_donation_warns_once_and_keeps_a_clone_readable(nnx, make, steps):
    step = ja.jit(nnx_step)
    text = (
        r"copies `model.embed.embedding`, `optimizer.opt_state\[0\].mu.embed.embedding`.*\(0, 1\)"
    )
    with pytest.warns(UserWarning, match=text) as caught:
        objects = trained(step, make())
        clone = nnx.clone(objects)
        trained(step, objects)
    assert len(caught) == 1
    expected = trained(steps[1], make())
    assert_caught_up(nnx.state(clone), nnx.state(expected))
    assert_caught_up(nnx.state(objects), nnx.state(trained(steps[1], expected)))


def functional_step(graph, state, ids):
    nnx = import_nnx()
    objects = nnx.merge(graph, state)
    nnx_step(*objects, ids)
    return nnx.state(objects)


@pytest.mark.thorough
def test_nnx_split_and_merge_around_a_step(nnx, make):
    def run(jit):
        graph, state = nnx.split(make())
        step = jit(functional_step, donate_argnums=1)
        for ids in STEPS:
            state = step(graph, state, ids)
        return state

    with passes(0):
        actual = run(partial(ja.jit, strict=True))
    assert_caught_up(actual, run(jax.jit))


def test_an_nnx_state_that_is_returned_is_a_value_as_in_jax_jit(nnx):
    def doubled(graph, state):
        model = nnx.merge(graph, state)
        model.kernel[...] *= 2
        return nnx.state(model)

    def run(jit):
        graph, first = nnx.split(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
        second = jit(doubled)(graph, first)
        return first, second, jit(doubled)(graph, second)

    close(run(ja.jit), run(jax.jit))


def test_an_nnx_state_that_is_not_returned_is_updated_as_in_nnx_jit(nnx):
    def double(state):
        state["kernel"][...] *= 2

    def run(jit):
        state = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
        jit(double)(state)
        return state

    close(run(ja.jit), run(nnx.jit))


def test_nnx_modules_are_created_returned_and_have_methods(nnx):
    def run(jit):
        class Counter(nnx.Module):
            def __init__(self, rngs):
                self.linear, self.calls = nnx.Linear(2, 2, rngs=rngs), nnx.Variable(0)

            @jit
            def wrapped(self):
                self.calls[...] += 1
                return self, nnx.Sequential(self.linear, nnx.relu)

        rngs, create = nnx.Rngs(0), jit(lambda rngs: Counter(rngs))
        first, second = create(rngs), create(rngs)
        for counter in first, first, second:
            same, wrapper = counter.wrapped()
            assert same is counter and wrapper.layers[0] is counter.linear
        return nnx.state((first, second, rngs))

    close(run(ja.jit), run(nnx.jit))


@pytest.mark.thorough
@each_change
@each("donated", [(), (0, 1)], ids=["kept", "donated"])
def test_no_change_to_an_nnx_object_is_lost(change, donated):
    assert_no_change_is_lost(partial(ja.jit, donate_argnums=donated), change)


class Tower(eqx.Module):
    embed: eqx.nn.Embedding
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    repeats: int

    def __init__(self):
        self.embed = eqx.nn.Embedding(HEIGHT, WIDTH, key=KEY)
        self.mlp = eqx.nn.MLP(WIDTH, 1, 3, 1, jax.nn.tanh, key=KEY)
        self.dropout, self.repeats = eqx.nn.Dropout(0.1), 2

    def __call__(self, ids, key=None):
        rows = jax.vmap(self.embed)(ids)
        for _ in range(self.repeats):
            rows = jnp.sin(rows)
        return jax.vmap(self.mlp)(self.dropout(rows, key=key))

    ours = ja.jit(__call__, strict=True)
    theirs = eqx.filter_jit(__call__)


@pytest.mark.thorough
def test_equinox_modules():
    def step(model, opt_state, ids, key):
        grads = eqx.filter_grad(lambda model: error(model(ids, key), ids))(model)
        updates, opt_state = ADAMW.update(grads, opt_state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), opt_state

    def run(step):
        model = Tower()
        opt_state = ADAMW.init(eqx.filter(model, eqx.is_array))
        for ids, key in zip(STEPS, jax.random.split(KEY, len(STEPS)), strict=True):
            model, opt_state = step(model, opt_state, ids, key)
        return eqx.nn.inference_mode(model), opt_state

    expected = run(eqx.filter_jit(step))
    with passes(0):
        actual = run(on_rows(step, (0, 1)))
        close(actual[0].ours(STEPS[0]), expected[0].theirs(STEPS[0]), 1e-4)
    assert actual[0].mlp.activation is jax.nn.tanh and type(actual[0].repeats) is int
    assert_caught_up(*eqx.filter((actual, expected), eqx.is_array))


def test_a_bound_method_of_an_equinox_module():
    model = eqx.nn.inference_mode(Tower())
    close(ja.jit(model)(IDS), eqx.filter_jit(model)(IDS))
    close(ja.jit(model.__call__)(IDS), eqx.filter_jit(model.__call__)(IDS))


def test_an_equinox_state():
    norm = eqx.nn.make_with_state(eqx.nn.BatchNorm)

    def step(layer, state, x):
        return jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, state)

    def run(jit):
        layer, state = norm(2, "batch", mode="ema")
        for scale in 1, 2:
            y, state = jit(step)(layer, state, scale * jnp.eye(2))
        return y, jax.tree.leaves(state)

    close(run(ja.jit), run(eqx.filter_jit))


@pytest.mark.thorough
@each("optimizer", ["optax", pytest.param("numpyro", marks=slow)])
@each("method", ["update", pytest.param("stable_update", marks=slow)])
def test_numpyro_svi(optimizer, method):
    numpyro = pytest.importorskip("numpyro")
    normal = numpyro.distributions.Normal

    def model(ids):
        with numpyro.plate("batch", len(ids)):
            effect = numpyro.sample("effect", normal(0, 1))
            numpyro.sample("seen", normal(effect, 1), obs=ids % 3)

    def guide(ids):
        table = numpyro.param("table", jnp.zeros((HEIGHT, WIDTH)))
        rows = table[ids]
        with numpyro.plate("batch", len(ids)):
            numpyro.sample("effect", normal(rows[:, 0], jnp.exp(rows[:, 1])))

    tx = ADAMW if optimizer == "optax" else numpyro.optim.Adam(0.05, eps=1e-3)
    svi = numpyro.infer.SVI(model, guide, tx, numpyro.infer.Trace_ELBO())

    def run(update):
        return train(update, svi.init(jax.random.key(0), IDS), STEPS)

    with passes(0):
        state = run(on_rows(getattr(svi, method)))
    with passes(1):
        close(svi.get_params(state), svi.get_params(run(jax.jit(getattr(svi, method)))), 1e-4)
