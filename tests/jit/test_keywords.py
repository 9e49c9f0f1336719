"""Every keyword of `jax.jit`, given to it and to `ja.jit` and `ja.function` side by side."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxapply as ja

each = pytest.mark.parametrize
ours = each("ours", [ja.jit, ja.function])


def mesh():
    return jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices()[:2])


def split():
    return NamedSharding(mesh(), P("x"))


def by_columns():
    return Format(Layout((1, 0)), jnp.ones(()).sharding)


def step(a, b, unused, scale=2):
    return a * scale, {"b": b["x"] + isinstance(scale, int)}


# Each is a function, since an iterator is used up and a mesh may not fit the machine.
TAKEN = {
    "in_shardings": lambda: {"in_shardings": split()},
    "in_shardings by argument": lambda: {"in_shardings": [split(), {"x": None}, None]},
    "out_shardings": lambda: {"out_shardings": (None, {"b": split()})},
    "a layout": lambda: {"out_shardings": by_columns()},
    "a scalar array": lambda: {"donate_argnums": np.array(0)},
    "an iterator": lambda: {"donate_argnums": iter([1])},
    "both ways to donate": lambda: {"donate_argnums": 0, "donate_argnames": "b"},
    "keep_unused": lambda: {"keep_unused": True},
    "device": lambda: {"device": jax.devices()[-1], "in_shardings": None},
    "backend": lambda: {"backend": "cpu"},
    "inline": lambda: {"inline": True},
    "compiler_options": lambda: {"compiler_options": {"xla_embed_ir_in_executable": True}},
    "None": lambda: dict.fromkeys(["static_argnums", "donate_argnames", "device", "out_shardings"]),
}
STATIC = {
    "a NumPy integer": lambda: {"static_argnums": np.int64(3)},
    "a generator": lambda: {"static_argnames": (x for x in ["scale"])},
}
REFUSED = {
    "too few in_shardings": lambda: {"in_shardings": (split(),)},
    "out_shardings of another tree": lambda: {"out_shardings": [split(), None]},
    "a spec without a mesh": lambda: {"out_shardings": P("x")},
    "an unknown backend": lambda: {"backend": "abacus"},
    "an unknown compiler option": lambda: {"compiler_options": {"abacus": 1}},
}


def outcome(jit, options, **keywords):
    """All that a caller can see of a call: results, deleted arguments and the program's inputs."""
    arguments = jnp.ones((2, 2)), {"x": jnp.ones((2, 4))}, jnp.ones((2, 7))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jitted = jit(step, **options)
        keeps_unused = "2x7xf32" in jitted.lower(*arguments, **keywords).as_text()
        results = jitted(*arguments, **keywords)
    return (
        jax.tree.map(lambda x: (x.tolist(), x.format, x.committed), results),
        [x.is_deleted() for x in jax.tree.leaves(arguments)],
        keeps_unused,
        {x.category for x in caught},
    )


def test_every_keyword_has_a_case():
    keywords = inspect.signature(jax.jit).parameters.keys() - {"fun"}
    assert keywords == {key for options in (TAKEN | STATIC).values() for key in options()}


@pytest.mark.thorough
@ours
@each("name", TAKEN)
def test_the_outcome_is_the_same(name, ours):
    assert outcome(ours, TAKEN[name]()) == outcome(jax.jit, TAKEN[name]())


@ours
@each("name", STATIC)
def test_the_same_argument_is_static(name, ours):
    assert outcome(ours, STATIC[name](), scale=3) == outcome(jax.jit, STATIC[name](), scale=3)


@ours
def test_specs_refer_to_the_current_mesh(ours):
    options = {"in_shardings": P(), "out_shardings": P(None, "x")}
    with jax.set_mesh(mesh()):
        assert outcome(ours, options) == outcome(jax.jit, options)


@ours
@each("name", REFUSED)
def test_the_same_options_are_refused(name, ours):
    with pytest.raises((ValueError, RuntimeError)) as expected:
        outcome(jax.jit, REFUSED[name]())
    with pytest.raises(expected.type):
        outcome(ours, REFUSED[name]())


@each("jit", [jax.jit, ja.jit, ja.function])
def test_in_shardings_refuses_even_a_static_keyword(jit):
    with pytest.raises(ValueError, match="in_shardings"):
        outcome(jit, {"in_shardings": split(), "static_argnames": "scale"}, scale=3)


@ours
def test_compiler_options_inside_another_call(ours):
    def nested(jit):
        try:
            return int(jit(jit(lambda x: x + 1, **TAKEN["compiler_options"]()))(1))
        except ValueError as error:  # JAX 0.10 takes them only in the outermost call.
            return "compiler_options" in str(error)

    assert nested(ours) == nested(jax.jit)


@pytest.mark.filterwarnings("ignore:backend and device argument:DeprecationWarning")
def test_a_ref_is_updated_under_a_backend():
    total = ja.Ref(1)
    ja.function(lambda: total.assign_add(2), backend=jax.default_backend())()
    assert total == 3
