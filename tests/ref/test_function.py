"""`function`: how it finds `Ref`s, its options, and when it traces."""

import copy
import dataclasses
import gc
import pickle
import weakref
from functools import partial
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import HEIGHT, LITTLE, as_for_users, native_only
from numpy.testing import assert_array_equal

import jaxapply as ja

each = pytest.mark.parametrize


def counted(fun, **options):
    """The compiled function, and a list that grows with each trace."""
    traces = []
    return ja.function(lambda *x, **y: traces.append(None) or fun(*x, **y), **options), traces


class Counter:
    def __init__(self):
        self.total, self.traces = ja.Ref(0), 0

    @ja.function
    def add(self, x):
        """Adds."""
        self.traces += 1
        return self.total.assign_add(x).value()

    @ja.function(static_argnums=(0, 1))
    def repeat(self, times):
        for _ in range(times):
            self.add(1)


class AllEqual(Counter):
    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


@dataclasses.dataclass
class Unhashable:
    ref: ja.Ref


@dataclasses.dataclass(frozen=True)
class Frozen:
    ref: ja.Ref


class Module(eqx.Module):
    ref: ja.Ref
    activation: object = jax.nn.relu


@each("kind", [Counter, AllEqual])
def test_methods(kind):
    a, b = kind(), kind()
    assert [a.add(1), b.add(10), a.add(x=2), a.add(3), b.add(10)] == [1, 10, 3, 6, 20]
    assert (a.traces, b.traces, a.add.__doc__) == (2, 1, "Adds.")
    assert pickle.loads(pickle.dumps(a.add))(1) == 7 and a.total == 6


def test_a_nested_function_is_traced_once():
    counter = Counter()
    counter.repeat(5), counter.repeat(5)
    assert counter.total == 10 and counter.traces == 1


@each("holder", [SimpleNamespace, Unhashable, Frozen, Module])
def test_refs_inside_objects(holder):
    a, b = holder(ref=ja.Ref(1.0)), holder(ref=ja.Ref(1.0))
    add, traces = counted(lambda x: x["a"][0].ref.assign_add(1.0))
    assert [add({"a": [x]}) is x.ref for x in (a, b, a, a)] == [True] * 4
    assert (a.ref, b.ref, len(traces)) == (4, 2, 1 if holder is Module else 2)


def test_only_new_types_and_static_values_trace_again():
    add, traces = counted(lambda ref, x, mode: ref.assign_add(x * len(mode)))
    refs = [ja.Ref([0.0], name=x) for x in "ab"]
    for ref in refs:
        add(ref, np.float32([1]), "ab".upper())
        ref.assign_add([1.0]), jax.tree.leaves(ref)
        add(ref, jnp.ones(1), "ab".upper())
    assert len(traces) == 1 and refs[0] == refs[1] == 5
    add(refs[0], jnp.ones(1), "abc"), add(ja.Ref([0.0, 0.0]), jnp.ones(2), "abc")
    assert len(traces) == 3 and refs[0] == 8
    with jax.default_matmul_precision("bfloat16"):
        add(refs[0], jnp.ones(1), "abc")
    assert len(traces) == 4


@each("change", ["shape", "dtype", "setting"])
def test_a_warm_function_notices_what_is_new(change):
    ref = ja.Ref(0)

    @ja.function
    def add(x):
        return ref.assign_add(x.nbytes + jax.config.jax_enable_x64).value()

    x = jnp.ones(2)
    assert [add(x), add(x)] == [8, 16]
    with jax.enable_x64(change == "setting"):
        y = {"shape": jnp.ones(1, "float32"), "dtype": jnp.ones(2, "int16"), "setting": x}[change]
        assert add(y) == (25 if change == "setting" else 20)


def test_one_ref_may_arrive_by_several_ways():
    a, b, c = ja.Ref(1), ja.Ref(1), ja.Ref(1)
    step = ja.function(lambda x, y: [r.assign(2 * r).value() for r in (x, y, c)])
    assert step(a, b) == [2, 2, 2]
    assert step(a, a) == [4, 8, 4]
    assert step(c, b) == [8, 4, 16]
    assert step(b, a) == [8, 16, 32]


def test_a_function_may_ask_which_ref_it_has():
    a, b, c = ja.Ref(0.0, name="a"), ja.Ref(0.0, name="bb", trainable=False), ja.Ref(0.0)
    slots, c.rate = {a: ja.Ref(1.0), b: ja.Ref(2.0)}, 5.0
    inner = ja.function(lambda x: slots.get(x, 0.0) * 1)
    for fun, expected in [
        (lambda x: inner(x), [1, 2, 0]),
        (lambda x: len(x.name) * x.trainable, [3, 0, 10]),
        (lambda x: getattr(x, "rate", 1.0), [1, 1, 5]),
    ]:
        compiled, traces = counted(fun)
        assert [compiled(x) for x in (a, b, c, a, b, c)] == expected * 2 and len(traces) <= 4


@pytest.mark.thorough
def test_a_ref_that_is_replaced_is_forgotten_and_nothing_is_kept_alive():
    counter = Counter()
    counter.add(1)
    old, counter.total = weakref.ref(counter.total._cell), ja.Ref(10)
    assert counter.add(1) == counter.total == 11
    watched = [old, weakref.ref(counter), weakref.ref(counter.total._cell)]
    del counter
    gc.collect(), gc.collect()
    assert [x() for x in watched] == [None] * 3


def test_refs_that_a_function_makes_last_for_one_call():
    @ja.function
    def total(xs):
        local = ja.Ref(0.0)
        jax.lax.fori_loop(0, 3, lambda i, _: (local.assign_add(xs[i]), None)[1], None)
        return local

    first, second = total(jnp.ones(3)), total(jnp.full(3, 2.0))
    assert (first.assign_add(1.0), second) == (4, 6)
    kept = []
    with pytest.raises(TypeError, match="make it before the call"):
        ja.function(lambda: kept.append(ja.Ref(0.0)))()
    with pytest.raises(TypeError, match="make it before the call"):
        kept[0].value()


@each("options", [{"static_argnums": 1}, {"static_argnums": -1}, {"static_argnames": ["shape"]}])
def test_static_arguments(options):
    ref = ja.Ref(1)
    fill = ja.function(**options)(lambda x, shape: jnp.full(shape, ref.assign_add(x).value()))
    assert [fill(1, shape).tolist() for shape in ((1,), 2)] == [[2], [3, 3]]
    if options != {"static_argnums": -1}:
        assert fill(1, shape=(2,)).tolist() == [4, 4]


@each("options", [{"donate_argnums": 1}, {"donate_argnames": "state"}])
def test_donation_takes_arrays_and_spares_refs(options):
    scale, count, kept, given = ja.Ref(2.0), ja.Ref(0), jnp.ones(3), jnp.ones(3)

    def step(x, state):
        state["count"].assign_add(1)
        return state | {"x": x + state["x"] * state["scale"] * scale2}

    scale2 = ja.Ref(1.0)
    state = ja.function(step, **options)(kept, {"scale": scale, "count": count, "x": given})
    assert given.is_deleted() and not kept.is_deleted()
    assert state["scale"] is scale and (scale, count, state["x"][0]) == (2, 1, 3)


def test_other_options():
    with pytest.raises(ValueError, match="a static argument must be hashable, got list"):
        ja.function(len, static_argnums=0)([1])
    with pytest.raises(TypeError, match="bogus"):
        ja.function(abs, bogus=1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="bogus"):
        ja.function(abs, compiler_options={"bogus": 1})(1)
    assert ja.function(partial(max, 1), static_argnums=0, inline=True, keep_unused=True)(2) == 2


def test_a_numpy_argument_may_be_refilled_at_once():
    memory = np.zeros(2**20 + 16, np.float32)
    x = memory[-memory.ctypes.data % 64 // 4 :][: 2**20]  # JAX borrows only aligned memory.
    add = ja.function((ref := ja.Ref(x)).assign_add)
    for value in range(1, 21):
        x[:] = value
        add(x)
    assert_array_equal(ref, 210)


def test_no_tracer_leaks():
    counter = Counter()
    with jax.checking_leaks():
        assert counter.add(1) == 1


def test_disable_jit_runs_the_python():
    counter = Counter()
    with jax.disable_jit():
        assert [counter.add(1), counter.add(1), counter.traces] == [1, 2, 2]


@pytest.mark.thorough
@each("axis_type", ["Auto", "Explicit"])
@each("passed", [False, True])
def test_shardings(axis_type, passed):
    mesh = jax.make_mesh((4,), "x", (getattr(jax.sharding.AxisType, axis_type),))
    whole, split = (jax.NamedSharding(mesh, x) for x in (jax.P(), jax.P("x")))
    table = ja.Ref(jax.device_put(np.zeros((8, 2), np.float32), split))
    bias, count = ja.Ref(jax.device_put(np.zeros(2, np.float32), whole)), ja.Ref(0)

    def step(times, x, table=table, bias=bias, count=count):
        for _ in range(times):
            table.assign_add(x), bias.assign_add(x.sum(0)), count.assign_add(1)
        table.scatter_add(SimpleNamespace(indices=[1, 1], values=1.0))
        return table, {"sum": table.value().sum()}

    refs = [table, bias, count] * passed
    options = {"in_shardings": (split, *[None] * len(refs)), "out_shardings": (None, whole)}
    compiled, traces = counted(step, static_argnums=0, **options)
    with jax.set_mesh(mesh):
        ones = jax.device_put(np.ones((8, 2), np.float32), split)
        sums = [compiled(2, ones, *refs)[1]["sum"] for _ in range(3)]
    assert sums == [36, 72, 108] and sums[0].sharding == whole and len(traces) == 1
    assert table.value().sharding.is_equivalent_to(split, 2)
    assert bias.value().sharding.is_equivalent_to(whole, 1)
    assert bias.numpy().tolist() == [48, 48] and count.assign_add(1) == 7


LOOPS = {
    "once": lambda f: f(),
    "nested": lambda f: ja.function(f)(),
    "scan": lambda f: jax.lax.scan(lambda *_: (f(), None), None, length=3),
    "while": lambda f: jax.lax.while_loop(lambda i: i < 3, lambda i: (f(), i + 1)[1], 0),
    "cond": lambda f: jax.lax.cond(jax.random.bits(jax.random.key(0)) > 1, f, lambda: None),
}


@pytest.mark.thorough
@native_only
@each("loop", LOOPS)
@each("sparse", [False, True])
def test_updates_are_native_and_need_no_scratch(sparse, loop):
    var, accum, grad = (ja.Ref(jnp.ones((HEIGHT, 3))) for _ in range(3))

    def step(ids):
        state = {"var": var, "accum": accum, "lr": 0.1}
        if sparse:
            ja.raw_ops.ResourceSparseApplyAdagrad(**state, grad=grad[ids] * var[ids], indices=ids)
        else:
            ja.raw_ops.ResourceApplyAdagrad(**state, grad=grad)

    program = as_for_users(ja.function(lambda x: LOOPS[loop](partial(step, x))), jnp.arange(8))
    use = program.memory_analysis()
    assert use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes < LITTLE
    assert "jaxapply_" in program.as_text()


@each("way", ["x", "x.ref", "x.inner", "x.inner['a'][0]", "x.bound.keywords['ref']"])
@each("passed", [False, True])
def test_a_function_follows_a_name_that_is_bound_anew(way, passed):
    def made(value):
        inner, bound = {"a": [ja.Ref(value)]}, partial(dict, ref=ja.Ref(value))
        return SimpleNamespace(ref=ja.Ref(value), inner=inner, bound=bound)

    def refs(x):
        return [x.ref, x.inner["a"][0], x.bound()["ref"]]

    names = {"x": made(0), "new": made(10), "refs": refs}
    names["x"].cycle = names["x"]
    add = eval(f"lambda {'x' * passed}: sum(r.assign_add(1) for r in refs(x))", names)
    step, traces = counted(add)
    old = refs(names["x"])
    assert [step(*[names["x"]] * passed) for _ in range(3)] == [3, 6, 9]
    exec(f"{way} = new{way[1:]}", names)
    expected = sum(int(x) + 1 for x in refs(names["x"]))
    assert [step(*[names["x"]] * passed) for _ in range(2)] == [expected, expected + 3]
    assert sum(x == 3 for x in old) == (3 if way == "x" else 1) and len(traces) == 2


def test_a_function_follows_a_variable_of_its_closure_through_another_function():
    old = ref = ja.Ref(0)
    inner = ja.function(lambda: ref.assign_add(1).value())
    outer = ja.function(lambda: inner())
    assert [outer(), outer()] == [1, 2]
    ref = ja.Ref(10)
    assert [outer(), inner(), old] == [11, 12, 2]


def test_a_deep_copy_updates_its_own_refs():
    first = Counter()
    first.step = ja.function(first.repeat, static_argnums=0)
    first.step(1)
    second = copy.deepcopy(first)
    second.step(2)
    assert (first.total, second.total) == (1, 3)
