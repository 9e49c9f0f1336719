"""`catch_up` and `settle`, against dense runs."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimizers
import orbax.checkpoint as ocp
import pytest
from compiled import HEIGHT, LITTLE, as_for_users, scratch, table
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxapply as ja

each = pytest.mark.parametrize
RANDOM = np.random.RandomState(0)
IDS = np.int32(RANDOM.zipf(1.3, (2000, 8)) % 500)  # The last 100 rows are never seen.
TARGET = RANDOM.normal(size=(600, 2))
TABLE = np.float32(RANDOM.normal(size=(600, 2)) / 10)
PARAMS = {"table": TABLE, "bias": np.zeros(2, np.float32), "scale": np.float32(1)}
COSINE = optax.warmup_cosine_decay_schedule(0, 3e-3, 100, 2000)
STEPPED = optax.piecewise_constant_schedule(3e-3, {500: 0.1, 900: 5.0})


def loss(params, where, ids):
    dense = {"bias": jnp.zeros(2), "scale": 1} | params
    guess = params["table"][where] * dense["scale"] + dense["bias"][None]
    return ((guess - jnp.asarray(TARGET, guess.dtype)[ids]) ** 2).mean()


def row_step(tx, state, ids, loss=loss):
    params, opt_state = state
    rows = ja.select_rows(params, {"table": ids}, opt_state)
    grads = jax.grad(loss)(rows.params, rows.ids["table"], ids)
    return ja.update_rows(tx, grads, opt_state, params, rows)


def dense_step(tx, state, ids):
    return optimizers.step(tx, *state, jax.grad(loss)(state[0], ids, ids))


def run(step, tx, params=PARAMS, ids=IDS, opt_state=None):
    start = params, tx.init(params) if opt_state is None else opt_state
    return jax.lax.scan(lambda state, ids: (step(tx, state, ids), None), start, ids)[0]


def with_decay(make, rate, weight_decay):
    """`make(rate)` with AdamW's decay, from Optax's own parts."""
    inner = make(rate)
    decay = optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(rate))

    def update(grads, state, params):
        step, first = inner.update(grads, state[0], params)
        shrink, second = decay.update(optax.tree.zeros_like(grads), state[1], params)
        return optax.tree.add(step, shrink), (first, second)

    return optax.GradientTransformation(lambda x: (inner.init(x), decay.init(x)), update)


def error(actual, expected, start=TABLE):
    """The distance between two tables, as a share of the distance moved."""
    norm = np.linalg.norm
    return norm(actual["table"] - expected["table"]) / norm(expected["table"] - start)


CASES = {
    "adam": (ja.adam, 1e-3, 0.0),
    "adamw, cosine": (ja.adam, COSINE, 0.1),
    "nesterov adam, stepped": (partial(ja.adam, nesterov=True), STEPPED, 0.01),
    "amsgrad": (partial(ja.adam, amsgrad=True), COSINE, 0.1),
    "b1=0.99": (partial(ja.adam, b1=0.99), COSINE, 0.1),
    "b1=0": (partial(ja.adam, b1=0), COSINE, 0.1),
    "b2=0.95": (partial(ja.adam, b2=0.95), COSINE, 0.1),
    "eps near the root": (partial(ja.adam, eps=3e-3), STEPPED, 0.0),
    "eps near the root, b2=0.95": (partial(ja.adam, b2=0.95, eps=3e-3), STEPPED, 0.0),
    "momentum": (ja.momentum, STEPPED, 0.1),
    "nesterov": (partial(ja.momentum, nesterov=True), 0.02, 0.1),
    "keras_momentum": (partial(ja.keras_momentum, nesterov=True), STEPPED, 0.1),
    "rmsprop": (partial(ja.rmsprop, eps=1e-4), COSINE, 0.0),
    "centered": (partial(ja.rmsprop, momentum=0.5, eps=1e-4, centered=True), COSINE, 0.1),
    "add_sign": (partial(ja.add_sign, sign_decay=ja.linear_sign_decay(1500)), 0.01, 0.1),
    "power_sign": (ja.power_sign, STEPPED, 0.1),
    "adagrad": (ja.adagrad, 0.05, 0.01),
    "rowwise_adagrad": (ja.rowwise_adagrad, STEPPED, 0.1),
    "gradient_descent": (ja.gradient_descent, COSINE, 0.1),
}


@pytest.mark.slow
@each("name", CASES)
def test_follows_the_dense_run(name):
    make, rate, weight_decay = CASES[name]
    start = {"table": TABLE}
    expected, (slots, _) = run(dense_step, with_decay(make, rate, weight_decay), start)
    actual, state = ja.settle(*run(row_step, ja.catch_up(make(rate), weight_decay), start))
    assert error(actual, expected) < 1e-3
    for ours, dense in zip(*map(jax.tree.leaves, (state.inner, slots)), strict=True):
        assert np.linalg.norm(ours - dense) <= 1e-3 * np.linalg.norm(dense)


@each("dtype, tolerance", [("float32", 1e-4), ("float64", 1e-8)])
def test_follows_optax_adamw_with_dense_leaves(dtype, tolerance):
    """The two put `eps` in different places, so it is too small to matter here."""
    with jax.enable_x64(dtype == "float64"):
        params = optax.tree.cast(jax.tree.map(jnp.asarray, PARAMS), dtype)
        expected, _ = run(dense_step, optax.adamw(COSINE, eps=1e-20, weight_decay=0.1), params)
        tx = ja.catch_up(ja.adam(COSINE, eps=1e-20), 0.1)
        actual, _ = ja.settle(*run(row_step, tx, params))
        assert error(actual, expected) < tolerance
        chex.assert_trees_all_close(actual, expected, atol=10 * tolerance, rtol=0)
        chex.assert_trees_all_equal_dtypes(actual, params)


def test_follows_optax_adamw_with_schedules_for_weight_decay_and_optaxs_eps():
    start, decay = {"table": TABLE}, optax.linear_schedule(0.5, 0, 2000)
    expected, _ = run(dense_step, optax.adamw(COSINE, eps=3e-3, weight_decay=decay), start)
    inner = ja.adam(COSINE, eps=lambda count: 3e-3 * jnp.sqrt(1 - 0.999 ** (count + 1)))
    actual, _ = ja.settle(*run(row_step, ja.catch_up(inner, decay), start))
    assert error(actual, expected) < 1e-4


@each("b2", [0.999, 0.95])
def test_the_first_steps_follow_optaxs_eps_too(b2):
    """There the schedule changes fastest, and no warm-up hides it."""
    start, ids = {"table": TABLE}, IDS[:30]
    expected, _ = run(dense_step, optax.adam(0.01, b2=b2, eps=0.03), start, ids)
    inner = ja.adam(0.01, b2=b2, eps=lambda count: 0.03 * jnp.sqrt(1 - b2 ** (count + 1)))
    actual, _ = ja.settle(*run(row_step, ja.catch_up(inner), start, ids))
    assert error(actual, expected) < 2e-3


@each("make", [ja.momentum, ja.adam, partial(ja.adam, eps=0)])
def test_a_rate_of_zero_makes_no_nan_on_the_way(make):
    tx, params = ja.catch_up(make(lambda count: 0.0 * count)), jnp.ones(2)
    with jax.debug_nans(True), jax.debug_infs(True):
        np.testing.assert_array_equal(tx.update(params, tx.init(params), params)[0], 0)


@each("rate, eps, bound", [(1e-3, 3e-3, 0.018), (0.1, 10, 1e-3)], ids=["eps near", "eps far above"])
def test_a_warning_bounds_the_error_when_the_root_decays_fast(rate, eps, bound):
    inner, start = ja.adam(rate, b2=0.9, eps=eps), {"table": TABLE}
    with pytest.warns(UserWarning, match=r"catch_up: .*up to 1\.\d%.*Raise `b2`") as warned:
        tx = ja.catch_up(inner)
    assert warned[0].filename == __file__
    actual, _ = ja.settle(*run(row_step, tx, start))
    assert error(actual, run(dense_step, inner, start)[0]) < bound
    ja.catch_up(ja.adam(b2=0.9, eps=1e-16))  # This `eps` is too small to matter, so it is quiet.


@each("dtype", ["float32", "bfloat16"])
@each("make", [ja.adam, ja.rowwise_adagrad, ja.momentum])
def test_row_steps_under_strict_promotion(make, dtype):
    tx, params = ja.catch_up(make(0.01), 0.1), jnp.asarray(TABLE, dtype)

    def step(params, state):
        rows = ja.select_rows(params, IDS[0], state, dtype=jnp.float32)
        key = jax.random.key(0)
        return ja.settle(*ja.update_rows(tx, rows.params, state, params, rows, rounding_key=key))

    with jax.numpy_dtype_promotion("strict"):
        result = jax.jit(step)(params, state := tx.init(params))
    chex.assert_trees_all_equal_shapes_and_dtypes(result, (params, state))


@pytest.mark.slow
def test_rows_idle_for_a_million_steps_or_never_seen():
    """Row 0 is used in the first step alone. Dense float32 would itself drift by rounding."""
    rate, weight_decay, steps = 1e-3, 1e-3, 1_000_000
    tx = ja.catch_up(ja.adam(rate, b1=0.5), weight_decay)

    def step(_, state):
        params, opt_state = state
        rows = ja.select_rows(params, jnp.where(opt_state.inner.count == 0, 0, -1), opt_state)
        return ja.update_rows(tx, jnp.ones_like(rows.params), opt_state, params, rows)

    settled, _ = ja.settle(*jax.lax.fori_loop(0, steps, step, (jnp.ones(3), tx.init(jnp.ones(3)))))
    t, kept = np.arange(1, 200), 1 - rate * weight_decay
    m, v = 0.5**t, 0.001 * 0.999 ** (t - 1)
    moves = rate * m / (1 - 0.5**t) / np.sqrt(v / (1 - 0.999**t))
    expected = kept**steps - np.array([(moves * kept ** (steps - t)).sum(), 0, 0])
    np.testing.assert_allclose(settled, expected, rtol=1e-6)


def adamw(**options):
    return ja.catch_up(ja.adam(0.01, eps=1e-20, **options), 0.1)


LABELS = {"table": "rows", "bias": "dense", "scale": "dense"}
AROUND = {
    "clip": lambda tx: optax.chain(optax.clip_by_global_norm(0.1), tx),
    "partition": lambda tx: optax.partition({"rows": tx, "dense": optax.lion(0.01)}, LABELS),
    "finite": lambda tx: optax.apply_if_finite(
        optax.named_chain(("z", optax.clip(1)), ("a", tx)), 1
    ),
}


@each("name", AROUND)
def test_inside_other_transforms(name):
    dense = AROUND[name](optax.adamw(0.01, eps=1e-20, weight_decay=0.1))
    expected, _ = run(dense_step, dense, ids=IDS[:100])
    actual, _ = ja.settle(*run(row_step, AROUND[name](adamw()), ids=IDS[:100]))
    chex.assert_trees_all_close(actual, expected, atol=1e-4)


def test_settling_saving_and_dense_steps_change_nothing_later(tmp_path):
    tx = AROUND["partition"](adamw())
    on_rows = jax.jit(lambda state, ids: run(row_step, tx, state[0], ids, state[1]))
    middle = on_rows((PARAMS, tx.init(PARAMS)), IDS[:50])
    end = on_rows(middle, IDS[50:100])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", middle[1])
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", tx.init(PARAMS))
    chex.assert_trees_all_equal(on_rows((middle[0], restored), IDS[50:100]), end)

    expected, settled = ja.settle(*end)[0], ja.settle(*middle)
    chex.assert_trees_all_equal(ja.settle(*settled), settled)
    chex.assert_trees_all_close(ja.settle(*on_rows(settled, IDS[50:100]))[0], expected, atol=1e-6)

    grads = jax.grad(loss)(settled[0], IDS[50], IDS[50])
    stale, fresh = (jax.jit(partial(optimizers.step, tx))(*x, grads) for x in (middle, settled))
    chex.assert_trees_all_close(stale[0], fresh[0], atol=1e-6)
    chex.assert_trees_all_close(ja.settle(*stale), ja.settle(*fresh), atol=1e-6)
    rest = np.append(IDS[51:100], IDS[:1], axis=0)
    chex.assert_trees_all_close(
        ja.settle(*on_rows(stale, rest))[0],
        ja.settle(*jax.jit(partial(row_step, tx))(end, IDS[0]))[0],
        atol=1e-6,
    )


def test_goes_on_from_the_state_of_a_dense_run():
    inner, start = ja.adam(COSINE), {"table": TABLE}
    params, state = run(dense_step, inner, start, IDS[:150])
    expected, _ = run(dense_step, inner, params, IDS[150:300], state)
    tx = ja.catch_up(inner)
    actual, _ = ja.settle(*run(row_step, tx, params, IDS[150:300], tx.init(params, inner=state)))
    assert error(actual, expected, params["table"]) < 1e-4


@each("old, new", [(1e-2, 1e-3), (1e-3, 1e-2)])
def test_a_settled_run_goes_on_at_another_rate(old, new):
    ours = dense = {"table": TABLE}, None
    for rate, ids in (old, IDS[:100]), (new, IDS[100:200]):
        tx = AROUND["clip"](ja.catch_up(ja.adam(rate, eps=1e-20), 0.1))
        peer = AROUND["clip"](optax.adamw(rate, eps=1e-20, weight_decay=0.1))
        ours = ja.settle(*run(row_step, tx, ours[0], ids, ours[1]))
        dense = run(dense_step, peer, dense[0], ids, dense[1])
    assert error(ours[0], dense[0]) < 1e-4


def test_a_settled_table_goes_on_after_it_was_frozen():
    """Adam's bias correction has moved on meanwhile, which changes the rate."""

    def frozen_step(tx, state, ids):
        return ja.apply_gradients(tx, {"table": None}, state[1], state[0])

    def train(step, tx):
        params, state = run(step, tx, {"table": TABLE}, IDS[:50])
        params, state = ja.settle(*run(frozen_step, tx, params, IDS[:500], state))
        return ja.settle(*run(step, tx, params, IDS[50:100], state))[0]

    inner = ja.adam(0.01)
    assert error(train(row_step, ja.catch_up(inner)), train(dense_step, inner)) < 1e-4


def test_goes_on_from_optaxs_state_only_once_it_is_converted():
    peer, tx = optax.adamw(0.01, eps=1e-20, weight_decay=0.1), adamw()
    params, state = run(dense_step, peer, {"table": TABLE}, IDS[:50])
    for unconverted in state, state[0], ja.adam(amsgrad=True).init(params):
        with pytest.raises(TypeError, match=r"`inner` must be jaxapply's AdamState\(count, m, v\)"):
            tx.init(params, inner=unconverted)
    start = tx.init(params, inner=ja.AdamState(*state[0]))
    actual, _ = ja.settle(*run(row_step, tx, params, IDS[50:100], start))
    assert error(actual, run(dense_step, peer, params, IDS[50:100], state)[0]) < 1e-4


def test_goes_on_from_an_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model, tx = nnx.Embed(6, 2, rngs=nnx.Rngs(0)), ja.catch_up(ja.momentum(1.0, 0.5))
    start, grads = model.embedding[...], nnx.grad(lambda x: x.embedding[...].sum())(model)
    dense = nnx.Optimizer(model, ja.momentum(1.0, 0.5), wrt=nnx.Param)
    dense.update(model, grads)
    optimizer, params = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.as_pure(nnx.state(model))
    state = tx.init(params, inner=nnx.as_pure(dense.opt_state))
    nnx.update(optimizer.opt_state, nnx.state(state))
    rows = ja.select_rows(params, {"embedding": [0]}, state := nnx.as_pure(optimizer.opt_state))
    end, _ = ja.settle(*ja.update_rows(tx, optax.tree.ones_like(rows.params), state, params, rows))
    np.testing.assert_allclose((start - end["embedding"])[:2, 0], [1 + 1.5, 1 + 0.5], rtol=1e-6)


@each("other", [{"table": TABLE}, PARAMS | {"table": TABLE[:5]}], ids=["fewer", "shorter"])
def test_the_dense_state_of_other_parameters_is_refused(other):
    with pytest.raises(ValueError, match=r"`inner.m` must belong to `params`.*\(600, 2\)"):
        adamw().init(PARAMS, inner=ja.adam().init(other))


def test_a_state_restored_without_a_target_is_refused(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", AROUND["clip"](adamw()).init(PARAMS))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run")
    with pytest.raises(TypeError, match=r"settle: `opt_state` must .*as its target"):
        ja.settle(PARAMS, restored)
    with pytest.raises(TypeError, match=r"select_rows: `opt_state` must .*as its target"):
        ja.select_rows(PARAMS, {"table": IDS[0]}, restored)
    del restored[1]["decays"]  # NNX leaves out a field that is empty.
    with pytest.raises(TypeError, match="as its target"):
        ja.settle(PARAMS, restored)


def test_a_rate_that_rises_exponentially_needs_an_end():
    rising, start = partial(optax.exponential_decay, 1e-7, 100, 1e6), {"table": TABLE}
    ends_as_nan, late = lambda t: rising()(t) * COSINE(t), rising(transition_begin=10**6)
    for rate in rising(), ends_as_nan, late:
        with pytest.raises(ValueError, match=r"`learning_rate` must not soar \(hold"):
            ja.catch_up(ja.momentum(rate))
    rate = rising(end_value=0.1)
    actual, _ = ja.settle(*run(row_step, ja.catch_up(ja.momentum(rate)), start, IDS[:100]))
    assert error(actual, run(dense_step, optax.sgd(rate, 0.9), start, IDS[:100])[0]) < 1e-4


@each(
    "inner",
    [
        ja.keras_momentum(optax.exponential_decay(1e-7, 100, 1e6)),  # Its slot holds the rate.
        ja.adam(optax.exponential_decay(1e-3, 1000, 1.05)),
        ja.adam(lambda t: 0.01 * (1 - t / 1000) ** 8),
        ja.adam(lambda t: 0.01 * jnp.minimum(t // 20 / 5, 1) * (1 - t / 2000) ** 2, b1=0.99),
        ja.adam(optax.linear_schedule(0, 2000, 100)),
    ],
)
def test_a_harmless_rise_needs_no_end(inner):
    start, ids = {"table": TABLE}, IDS[:100]
    actual, _ = ja.settle(*run(row_step, ja.catch_up(inner), start, ids))
    assert error(actual, run(dense_step, inner, start, ids)[0]) < 1e-4


@each("momentum, steps, power", [(0.99, 100, 4), (0.99, 300, 8), (0.9, 30, 8)])
def test_a_polynomial_that_soars_after_the_run_needs_an_end(momentum, steps, power):
    with pytest.raises(ValueError, match="`learning_rate` must not soar"):
        ja.catch_up(ja.momentum(lambda t: 0.01 * (1 - t / steps) ** power, momentum))


@each("weight_decay", [0, 0.1])
@each(
    "factor",
    [lambda t: 0.95 ** (t * 256 / 50_000), lambda t: 0.5 ** (t * 2**24 / 4e7)],
    ids=["late, to infinity", "at step 128, to 1e16"],
)
def test_a_schedule_may_overflow_int32_after_the_run(factor, weight_decay):
    start, ids, rate = {"table": TABLE}, IDS[:100], lambda t: 0.01 * factor(t)
    actual, _ = ja.settle(*run(row_step, ja.catch_up(ja.momentum(rate), weight_decay), start, ids))
    expected, _ = run(dense_step, with_decay(ja.momentum, rate, weight_decay), start, ids)
    assert error(actual, expected) < 1e-4


def test_the_warning_counts_weight_decay():
    ja.catch_up(ja.adam(0.01, b1=0.99), 0.1)
    with pytest.warns(UserWarning, match="lower .*`weight_decay`"):
        ja.catch_up(ja.adam(0.01, b1=0.99), 0.9)


def test_a_schedule_that_is_nan_after_the_run():
    inner, start = ja.adam(lambda count: 0.01 * (1 - count / 100) ** 0.9), {"table": TABLE}
    expected, _ = run(dense_step, inner, start, IDS[:100])
    assert (
        error(ja.settle(*run(row_step, ja.catch_up(inner), start, IDS[:100]))[0], expected) < 1e-4
    )


def test_a_leaf_without_a_gradient_stays_frozen():
    tx, params = adamw(), {"frozen": jnp.ones(4), "table": jnp.ones(4)}
    rows = ja.select_rows(params, {"frozen": [1], "table": [1]}, state := tx.init(params))
    step = jax.jit(partial(ja.update_rows, tx))
    settled, _ = ja.settle(*step(rows.params | {"frozen": None}, state, params, rows))
    np.testing.assert_array_equal(settled["frozen"], 1)
    np.testing.assert_allclose(settled["table"], [0.999, 0.989, 0.999, 0.999], 1e-6)


@pytest.mark.slow
@each("kind", ["Auto", "Explicit"])
@each("make", [ja.adam, ja.rowwise_adagrad])
def test_split_by_rows(kind, make):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(AxisType[kind],))
    tx, start = ja.catch_up(make(0.01), 0.1), {"table": TABLE}
    step = partial(row_step, loss=lambda small, where, _: jnp.cos(small["table"][where]).sum())
    train = jax.jit(lambda *x: ja.settle(*run(step, tx, x[0], IDS[:20], x[1])))
    params = jax.device_put(start, NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        state = tx.init(params)
        compiled = as_for_users(train, params, state)
        actual = compiled(params, state)
    assert "[600" not in compiled.as_text().partition("\n")[2]
    for x in jax.tree.leaves((state, actual)):
        assert x.shape[:1] != (600,) or x.addressable_shards[0].data.shape[0] == 150
    chex.assert_trees_all_close(jax.device_get(actual), train(start, tx.init(start)), atol=1e-6)


def test_no_scratch_grows_with_the_table():
    tx, params = adamw(), {"table": table()}
    state = params, jax.eval_shape(tx.init, params)
    step = partial(row_step, tx, loss=lambda small, where, _: (small["table"][where] ** 2).sum())
    assert scratch(step, state, np.arange(0, HEIGHT, HEIGHT // 64)) < LITTLE


def test_settling_copies_no_table():
    params = jax.ShapeDtypeStruct((HEIGHT, 64), jnp.float32)
    state = params, jax.eval_shape(adamw().init, params)
    assert scratch(lambda both: ja.settle(*both), state) < 64 * HEIGHT  # A quarter of the table.


@each("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_rows_selected_without_the_state_are_refused(wrap):
    tx, rows = adamw(), wrap(ja.select_rows)(PARAMS, {"table": IDS[0]})
    with pytest.raises(ValueError, match=r"`rows` must come from `select_rows\(params, ids, opt_"):
        wrap(partial(ja.update_rows, tx))(rows.params, tx.init(PARAMS), PARAMS, rows)


def test_state_of_other_parameters_is_refused():
    with pytest.raises(ValueError, match=r"settle: `params\['table'\]` must be the whole param"):
        ja.settle({"table": TABLE[:5]}, adamw().init({"table": TABLE}))


@each(
    "make, message",
    [
        (lambda: ja.catch_up(ja.ftrl(0.1)), "`tx` must be jaxapply's adam.*got ftrl"),
        (lambda: ja.catch_up(ja.adamax()), "got adamax"),
        (lambda: ja.catch_up(optax.adam(0.1)), "got chain"),
        (lambda: ja.catch_up(optax.inject_hyperparams(ja.gradient_descent)(0.1)), "got inject_"),
        (
            lambda: optax.inject_hyperparams(lambda x: ja.catch_up(ja.adam(x)))(0.1).init(TABLE),
            "`learning_rate` must be a Python number or a schedule",
        ),
        (
            lambda: jax.jit(lambda x: ja.catch_up(ja.adam(lambda count: x)).init(TABLE))(0.1),
            "`learning_rate` must be a Python number or a schedule",
        ),
        (lambda: ja.catch_up(ja.adam(b1=COSINE)), "slot `m` by a constant.*got a schedule"),
        (
            lambda: jax.jit(lambda x: ja.catch_up(ja.adam(eps=lambda count: x)).init(TABLE))(0.1),
            "`eps` must be a Python number or a schedule",
        ),
        (lambda: ja.catch_up(ja.adam(eps=lambda t: 1e-3 / (t + 1))), "`eps` .*0.0005 at count 1$"),
        (lambda: ja.catch_up(ja.adam(eps=lambda t: 1e-8 * (t + 1))), "`eps` must .*no faster"),
        (lambda: ja.catch_up(adamw()), "got a `catch_up` already"),
        (lambda: ja.catch_up(ja.adam(b1=0.99, b2=0.9)), "come to rest.*got 1.04"),
        (lambda: ja.catch_up(ja.momentum(STEPPED, 0.99), 10), "come to rest.*got 1.02"),
        (lambda: ja.catch_up(ja.adagrad(1.0), 1.0), "must be below 1.*got 1 at count 0"),
        (lambda: ja.catch_up(ja.adam(lambda t: (1 - t / 99) ** 2), 0.1), "hold a schedule const"),
        (lambda: ja.catch_up(ja.adam(), -1), "`weight_decay` must be non-negative"),
    ],
)
def test_what_cannot_be_followed_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=f"catch_up: .*{message}"):
        make()


@each(
    "around, message",
    [
        (lambda tx: optax.chain(tx, optax.scale(0.5)), "a transform after it"),
        (lambda tx: optax.chain(AROUND["partition"](tx), optax.clip(1)), "a transform after it"),
        (lambda tx: optax.contrib.schedule_free(tx, 0.1), "ScheduleFreeState around it"),
        (lambda tx: optax.chain(optax.add_decayed_weights(0.1), tx), "an earlier transform"),
        (lambda tx: optax.chain(optax.trace(0.9), tx), "an earlier transform"),
    ],
)
def test_neighbours_that_would_move_idle_rows_are_refused(around, message):
    tx = around(ja.catch_up(ja.gradient_descent(0.1)))
    with pytest.raises(ValueError, match=f"update_rows: `tx` must .*{message}"):
        jax.eval_shape(lambda x: row_step(tx, (x, tx.init(x)), IDS[0]), PARAMS)


def test_a_transform_with_a_replaced_part_is_refused_by_catch_up():
    with pytest.raises(TypeError, match="be jaxapply's adam"):
        ja.catch_up(ja.adam()._replace(init=print))
