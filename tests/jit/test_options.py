"""`ja.jit` takes its options and its arguments as `jax.jit` does."""

import copy
import dataclasses
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from behind import ADAMW, DENSE_STEP, ROW_STEP, fresh, on_rows, passes, train
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from steps import IDS, close, stepper

import jaxapply as ja

each = pytest.mark.parametrize


def three(a, b, c=2, *, d=3):
    seen = [isinstance(x, jax.core.Tracer) for x in (c, d)]
    return a * c, b * d, jnp.array(seen)


OPTIONS = [
    {},
    {"static_argnums": 2},
    {"static_argnums": np.int64(2)},
    {"static_argnums": -1},
    {"donate_argnums": -3},
    {"static_argnames": "c"},
    {"static_argnames": ["c", "d"], "donate_argnums": 1},
    {"static_argnums": 2, "static_argnames": "d"},
    {"donate_argnums": 0},
    {"donate_argnames": "b"},
    {"donate_argnums": 0, "donate_argnames": "b"},
    {"donate_argnums": range(2), "keep_unused": True, "inline": True},
    {"compiler_options": {"xla_embed_ir_in_executable": True}},
]
CALLS = {
    "by position": lambda f, a, b: f(a, b, 5, d=7),
    "by keyword": lambda f, a, b: f(a, b=b, c=5),
}


@pytest.mark.thorough
@each("options", OPTIONS, ids=str)
@each("call", CALLS)
@each("ours", [ja.jit, ja.function])
def test_the_same_arguments_are_static_and_donated(ours, call, options):
    def outcome(jit):
        a, b = jnp.ones(2), jnp.ones(3)
        try:
            results = CALLS[call](jit(three, **options), a, b)
        except ValueError:  # An array has become a static argument.
            return "refused"
        return [x.tolist() for x in results], a.is_deleted(), b.is_deleted()

    assert outcome(ours) == outcome(jax.jit)


@each("options", [{"donate": 0}, {"static_argnums": 0, "donate_argnums": 0}, {"static_argnums": 9}])
def test_bad_options_are_refused_at_once(options):
    with pytest.raises((TypeError, ValueError)) as expected:
        jax.jit(three, **options)
    with pytest.raises(expected.type):
        ja.jit(three, **options)


def test_wrong_arguments():
    with pytest.raises(TypeError, match="jit: `fun` must be a function, got int"):
        ja.jit(0)
    with pytest.raises(TypeError, match="jit: `strict`"):
        ja.jit(strict="no")
    with pytest.raises(ValueError, match=r"jit: an argument must be .*hashable.*got set"):
        ja.jit(lambda x: 1)({1})


def test_the_errors_of_jax_name_the_function_and_its_arguments():
    @ja.jit
    def predict(batch, is_training):
        return batch["ids"] if is_training else 0

    wanted = "function predict at .*test_options.py.* the argument is_training"
    with pytest.raises(jax.errors.TracerBoolConversionError, match=wanted):
        predict({"ids": IDS}, True)
    with pytest.raises(TypeError, match=r"at path batch\['words'\]"):
        predict({"ids": IDS, "words": np.array(["a"])}, True)


def test_numbers_are_traced_and_equal_static_values_of_two_types_differ():
    traces = []
    double = ja.jit(lambda x, mode: traces.append(mode) or (2 * x, 1, mode))
    results = [double(x, mode) for x, mode in [(1, "a"), (2, "a"), (np.int32(3), "b")]]
    assert results == [(2, 1, "a"), (4, 1, "a"), (6, 1, "b")] and traces == ["a", "b"]
    assert isinstance(results[0][1], jax.Array)
    static = ja.jit(jnp.asarray, static_argnums=0)
    assert [static(x).dtype for x in (1, 1.0, True)] == ["int32", "float32", "bool"]


def test_settings_of_jax_lead_to_a_new_trace():
    ones = ja.jit(lambda: jnp.ones(1))
    assert ones().dtype == "float32"
    with jax.enable_x64():
        assert ones().dtype == "float64"


def test_containers_are_not_changed_and_mutable_arrays_are():
    @ja.jit
    def add(log, ref):
        log["seen"] = ref[...]
        ref[...] += 1

    log, ref = {}, jax.new_ref(jnp.zeros(()))
    add(log, ref), add(log, ref)
    assert (log, ref[...]) == ({}, 2)


def test_a_ref_can_be_read_and_not_updated():
    ref = ja.Ref([1.0, 2.0])
    assert ja.jit(lambda x: x * 2)(ref).tolist() == [2, 4]
    for update in lambda: ja.jit(lambda x: x.assign_add(x))(ref), ja.jit(lambda: ref.assign(ref)):
        with pytest.raises(TypeError, match=r"ja\.function"):
            update()
    assert ref.numpy().tolist() == [1, 2]


def test_keys_effects_and_no_jit():
    seen = []

    @ja.jit
    def draw(key):
        jax.debug.callback(seen.append, 1)
        return jax.random.split(key)

    close(draw(jax.random.key(0)), jax.random.split(jax.random.key(0)))
    jax.effects_barrier()
    assert seen == [1]
    with jax.disable_jit():
        assert ja.jit(lambda x: type(x))(1) is int


@dataclasses.dataclass(frozen=True)
class Trainer:
    @ja.jit(static_argnums=0, donate_argnames="state", strict=True)
    def step(self, state, ids):
        """One step."""
        return stepper(ADAMW)(state, ids)

    @partial(ja.jit, donate_argnums=1, strict=True)
    def plain_step(self, state, ids):
        return stepper(ADAMW)(state, ids)


@each("name", ["step", "plain_step"])
def test_on_a_method(name):
    with passes(0):
        actual = train(getattr(Trainer(), name))
    close(actual, train(DENSE_STEP), 1e-4)


def test_it_looks_like_its_function():
    assert (Trainer.step.__name__, Trainer.step.__doc__) == ("step", "One step.")
    assert pickle.loads(pickle.dumps(Trainer.step)) is copy.deepcopy(Trainer.step) is Trainer.step


def test_lower_and_eval_shape_run_nothing():
    state = train(ROW_STEP)
    structs = jax.eval_shape(lambda *x: x, state, IDS)
    with passes(0):
        texts = {ROW_STEP.lower(*x).as_text() for x in (structs, (state, IDS), (fresh(), IDS))}
        assert ROW_STEP.eval_shape(*structs) == DENSE_STEP.eval_shape(*structs)
    assert len(texts) == 1 and "@jit_step" in texts.pop()
    close(state, train(DENSE_STEP), 1e-4)


@pytest.mark.thorough
def test_in_and_out_shardings():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices()[:2])
    shardings = jax.tree.map(
        lambda x: NamedSharding(mesh, P("x") if x.ndim == 2 else P()), jax.eval_shape(fresh)
    )
    options = {"in_shardings": (shardings, None), "out_shardings": (shardings, None)}
    with passes(0):
        actual = train(on_rows(stepper(ADAMW), **options), jax.device_get(fresh()))
    close(actual, train(DENSE_STEP), 1e-4)
    assert jax.tree.map(lambda x: jnp.asarray(x).sharding, actual) == shardings
    with pytest.raises(ValueError, match="`in_shardings` must have an entry for each of the 2"):
        ja.jit(stepper(ADAMW), in_shardings=(None,))(fresh(), IDS)
