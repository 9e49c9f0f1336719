"""`select_rows` and `update_rows`, against dense Optax on the rows that a batch touches."""

from functools import partial

import cases
import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimizers
import pytest
from compiled import HEIGHT, LITTLE, scratch, table

import jaxapply as ja

each = pytest.mark.parametrize
RANDOM = np.random.RandomState(0)
SHAPES = {"wide": (50,), "embedding": (40, 2, 3), "dense": (40,)}
PARAMS = {name: cases.draw(RANDOM, shape, np.float32) for name, shape in SHAPES.items()}
IDS = {"wide": np.array([[7, 49], [7, -1]]), "embedding": (np.array([3, 0, 3]), np.array(39))}
TOUCHED = {"wide": [7, 49], "embedding": [0, 3, 39], "dense": list(range(40))}

WRAPPED = {
    "optax.adamw": optax.adamw(0.1),
    "clip": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0, 0.9)),
    "partition": optax.partition(
        {"wide": ja.ftrl(0.1, l1=0.1), "embedding": ja.adagrad(0.1), "dense": optax.adafactor(0.1)},
        {name: name for name in SHAPES},
    ),
    "masked": optax.masked(optax.adam(0.1), lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)),
    "inject": optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0.01, 3)),
    "finite": optax.apply_if_finite(ja.adam(0.1), 3),
}
OURS = {str(optimizer): optimizer(0.1) for optimizer in optimizers.ALL}
TRANSFORMS = WRAPPED | OURS


def loss(params, ids):
    features = [params["embedding"][x].sum() for x in ids["embedding"]]
    wide = (params["wide"][ids["wide"]] * (ids["wide"] >= 0)).sum()
    return jnp.sin(wide + features[0] * features[1]) + jnp.cos(params["dense"]).sum()


def step(tx, loss, params, state, ids):
    rows = ja.select_rows(params, ids)
    return ja.update_rows(tx, jax.grad(loss)(rows.params, rows.ids), state, params, rows)


def touched(tree):
    return {name: np.asarray(x)[TOUCHED[name]] for name, x in tree.items()}


SELECT, GRADIENT = jax.jit(ja.select_rows), jax.jit(jax.grad(loss))  # Compiled once for all.


@pytest.mark.thorough
@each("name", [*WRAPPED, *(pytest.param(x, marks=pytest.mark.slow) for x in OURS)])
def test_equals_a_dense_step_on_the_touched_rows_and_leaves_the_rest(name):
    tx = TRANSFORMS[name]
    params, state = PARAMS, tx.init(PARAMS)
    small, small_state = touched(PARAMS), tx.init(touched(PARAMS))
    renumbered = {"wide": np.array([[0, 1], [0, -1]]), "embedding": (np.array([1, 0, 1]), 2)}
    on_rows, dense = (jax.jit(partial(x, tx)) for x in (ja.update_rows, optimizers.step))
    for _ in range(3):
        rows = SELECT(params, IDS)
        params, state = on_rows(GRADIENT(rows.params, rows.ids), state, params, rows)
        small, small_state = dense(small, small_state, GRADIENT(small, renumbered))
    chex.assert_trees_all_close(touched(params), small, rtol=1e-4, atol=1e-6)

    before = PARAMS, tx.init(PARAMS)
    chex.assert_trees_all_equal_shapes_and_dtypes((params, state), before)
    for new, old in zip(*map(jax.tree.leaves, ((params, state), before)), strict=True):
        for table_name in "wide", "embedding":
            if new.shape == SHAPES[table_name]:
                new, old = (np.delete(x, TOUCHED[table_name], 0) for x in (new, old))
                assert new.tobytes() == old.tobytes()


def total(small, ids):
    return small[ids].sum()


@each("name", ["ftrl", "adagrad_da", "clip"])
def test_padding_makes_no_nan_and_writes_nothing(name):
    tx, params = TRANSFORMS[name], jnp.ones(9)
    with jax.debug_nans():  # Eagerly, so that the padding's own values are checked.
        new, _ = step(tx, total, params, tx.init(params), [-1, -5, 2, 2])
    np.testing.assert_array_equal(np.flatnonzero(new != 1), [2])


@each(
    "ids",
    [
        np.zeros((0, 2), np.int32),
        np.int8([[127, 0], [127, -128]]),
        np.uint8([255, 255, 3]),
        np.uint32([299]),
        np.int64(5),
        np.arange(1000) % 170,
        np.arange(299),
        np.full(64, 7),
    ],
    ids=lambda x: f"{x.dtype}{x.shape}",
)
def test_ids_of_any_shape_and_type(ids):
    tx, params = optax.sgd(-1.0), jnp.zeros(300)
    new, _ = jax.jit(partial(step, tx, total))(params, tx.init(params), ids)
    np.testing.assert_array_equal(new, np.bincount(np.ravel(ids[ids >= 0]), minlength=300))


def test_traced_ids_past_the_end_are_counted_padding():
    with jax.enable_x64():
        rows = jax.jit(ja.select_rows)(jnp.arange(1.0, 10), np.array([9, 2**32 + 1, -1, 8]))
        np.testing.assert_array_equal(rows.params[rows.ids], [0, 0, 0, 9])
    assert rows.out_of_range == 2
    ids = [np.array([3, 4, 0]), np.array([9])]
    assert jax.jit(ja.select_rows)([jnp.ones(3), jnp.ones(9)], ids).out_of_range == 3


def test_ids_mirror_any_tree():
    params = [{"a": jnp.arange(9.0), "b": jnp.ones(9)}, (jnp.ones(9), 2 * jnp.arange(9.0))]
    rows = ja.select_rows(params, [{"a": [4], "b": None}, (None, ([1], [2, 3]))])
    assert rows.params[0]["a"][rows.ids[0]["a"]] == 4
    np.testing.assert_array_equal(rows.params[1][1][rows.ids[1][1][1]], [4, 6])
    assert rows.params[0]["b"] is params[0]["b"]


def test_a_rejected_step_changes_no_row():
    tx = TRANSFORMS["finite"]
    diverged = jax.jit(partial(step, tx, lambda *x: loss(*x) * jnp.inf))
    params, state = diverged(PARAMS, tx.init(PARAMS), IDS)
    chex.assert_trees_all_equal((params, state.inner_state), (PARAMS, tx.init(PARAMS).inner_state))


def test_none_gradient_leaves_a_table_alone():
    tx, rows = ja.ftrl(0.1), ja.select_rows(PARAMS, IDS)
    grads = GRADIENT(rows.params, rows.ids) | {"wide": None}
    params, _ = jax.jit(partial(ja.update_rows, tx))(grads, tx.init(PARAMS), PARAMS, rows)
    np.testing.assert_array_equal(params["wide"], PARAMS["wide"])
    assert (params["embedding"][3] != PARAMS["embedding"][3]).all()


def test_none_for_a_whole_subtree_does_not_hide_a_fault():
    tx = optax.chain(ja.momentum(0.1), optax.clip_by_global_norm(0.1))
    params = {"table": PARAMS["wide"], "frozen": PARAMS}

    def one_step(params):
        rows = ja.select_rows(params, {"table": [1]})
        return ja.update_rows(tx, rows.params | {"frozen": None}, tx.init(params), params, rows)

    with pytest.raises(ValueError, match="a statistic of its whole update"):
        jax.eval_shape(one_step, params)


def test_numpy_float64_table():
    tx, params = ja.momentum(1.0, 0.9), np.zeros(4)
    rows = ja.select_rows(params, [1, 1])
    grads = jax.grad(lambda small: small[rows.ids].sum())(rows.params)
    params, _ = ja.update_rows(tx, grads, tx.init(params), params, rows)
    np.testing.assert_array_equal(params, np.float32([0, -2, 0, 0]), strict=True)


def test_table_without_rows_is_refused():
    with pytest.raises(ValueError, match=r"`params\['table'\]` must have a row"):
        ja.select_rows({"table": np.zeros((0, 2))}, {"table": [-1]})


def test_dense_and_row_steps_share_a_state():
    tx, ids = ja.adagrad(0.1), np.array([1, 1, 5])
    dense = mixed = jnp.ones(9), tx.init(jnp.ones(9))
    for turn in range(3):
        grads = jax.grad(total)(dense[0], ids)
        dense = optimizers.step(tx, *dense, grads)
        mixed = step(tx, total, *mixed, ids) if turn % 2 else optimizers.step(tx, *mixed, grads)
    chex.assert_trees_all_close(mixed, dense)


@pytest.mark.thorough
@each("name, dtype", [("ftrl", "bfloat16"), ("optax.adamw", "float32"), ("finite", "float32")])
def test_no_scratch_grows_with_the_table(name, dtype):
    tx, params = TRANSFORMS[name], table(dtype)
    state, ids = jax.eval_shape(tx.init, params), np.arange(0, HEIGHT, HEIGHT // 64)
    assert scratch(lambda both, ids: step(tx, total, *both, ids), (params, state), ids) < LITTLE


def test_the_derivative_is_that_of_a_lazy_dense_step():
    def dense(tx, loss, params, state, ids):
        return optimizers.step(ja.lazy(tx), params, state, jax.grad(loss)(params, ids))

    def after(step, rate, table):
        tx = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(rate))
        new, _ = step(tx, lambda x, i: jnp.sin(x[i]).sum(), table, tx.init(table), np.array([1, 1]))
        return jnp.square(new).sum()

    slopes = (jax.jit(jax.grad(partial(after, x), (0, 1))) for x in (step, dense))
    chex.assert_trees_all_close(*(x(0.1, PARAMS["wide"]) for x in slopes), rtol=1e-5)


def test_leaves_that_are_not_arrays_pass_through():
    tx, params = optax.sgd(1.0), {"table": jnp.zeros(3), "activation": jnp.tanh}
    rows = ja.select_rows(params, {"table": [1]})
    grads = {"table": jnp.ones_like(rows.params["table"]), "activation": None}
    new, _ = ja.update_rows(tx, grads, tx.init(grads), params, rows)
    assert new["activation"] is jnp.tanh and new["table"].tolist() == [0, -1, 0]


@each(
    "ids, error, message",
    [
        ({"wid": [1]}, ValueError, r"`ids\['wid'\]` must name a parameter \(.*\['wide'\]"),
        ({"wide": [1.0]}, TypeError, r"`ids\['wide'\]` must have an integer dtype"),
        ({"wide": ([1], [50])}, ValueError, r"`ids\['wide'\]\[1\]` must be in \[0, 50\), got 50"),
        ({"wide": np.array([2**32 + 1])}, ValueError, "got 4294967297"),
    ],
)
def test_wrong_ids(ids, error, message):
    with pytest.raises(error, match=message):
        ja.select_rows(PARAMS, ids)


@each("size", [1, 48, 49, 50, 51])
def test_full_size_gradient_is_refused_whatever_the_batch(size):
    tx, rows = optax.sgd(0.1), ja.select_rows(PARAMS, {"wide": np.zeros(size, int)})
    with pytest.raises(ValueError, match=r"`grads\['wide'\]` must be the gradient with respect to"):
        ja.update_rows(tx, PARAMS, tx.init(PARAMS), PARAMS, rows)


@each("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@each("height", [20, 60])
def test_table_of_another_height_is_refused(wrap, height):
    tx, rows = optax.sgd(0.1), wrap(ja.select_rows)(PARAMS, IDS)
    other = PARAMS | {"wide": np.zeros(height, np.float32)}
    with pytest.raises(ValueError, match=rf"`params\['wide'\]`.*50 rows, got {height} rows"):
        wrap(partial(ja.update_rows, tx))(rows.params, tx.init(other), other, rows)


def test_two_selections_both_count():
    tx, params = optax.sgd(1.0), jnp.zeros(9)
    for rows in [ja.select_rows(params, ids) for ids in ([1, 2], [2, 3])]:
        params, _ = ja.update_rows(tx, jnp.ones_like(rows.params), tx.init(params), params, rows)
    np.testing.assert_array_equal(params[:5], [0, -1, -2, -1, 0])


def tall(tree):
    return jax.tree.map(lambda x: len(x) > 1000, tree)


@each(
    "make",
    [
        lambda labels: optax.partition({True: optax.adam(0.1), False: optax.sgd(0.1)}, labels),
        lambda labels: optax.partition({True: optax.sgd(0.1), False: optax.sgd(1.0)}, labels),
        lambda labels: optax.adamw(0.1, weight_decay=1.0, mask=labels),
        lambda labels: optax.apply_if_finite(optax.masked(optax.scale(-0.5), labels), 1),
    ],
    ids=["with state", "without state", "mask", "in a cond"],
)
def test_labels_that_go_by_size_see_the_full_table(make):
    params = {"table": jnp.ones(2000)}

    def one_step(tx):
        on_rows = partial(step, tx, lambda small, ids: total(small["table"], ids["table"]))
        return jax.jit(on_rows)(params, tx.init(params), {"table": np.array([3])})[0]["table"]

    dense, _ = optimizers.step(make(tall), params, make(tall).init(params), params)
    np.testing.assert_allclose(one_step(make(tall))[3], dense["table"][3], 1e-6)


def test_monitor_is_refused_by_name():
    tx = optax.chain(optax.monitor({"norm": optax.tree.norm}), optax.sgd(0.1))
    with pytest.raises(ValueError, match=r"`tx` must keep the structure.*`optax\.monitor`"):
        jax.eval_shape(lambda x: step(tx, total, x, tx.init(x), [1]), jnp.ones(9))


@each("tx", [optax.adam(0.1), ja.rowwise_adagrad(0.1)])
def test_state_from_before_the_table_grew_is_refused(tx):
    with pytest.raises(ValueError, match=r"have shape \(12,.*if the table grew.*got \(9,"):
        jax.eval_shape(lambda x: step(tx, total, x, tx.init(x[:9]), [1]), jnp.ones((12, 2)))


def test_named_features_share_a_table():
    features = {"history": np.array([[1, 2]]), "candidate": {"first": np.array(2)}}
    rows = ja.select_rows({"t": jnp.arange(9.0), "u": jnp.ones(2)}, {"t": features})
    looked_up = jax.tree.map(lambda ids: rows.params["t"][ids], rows.ids["t"])
    chex.assert_trees_all_equal(looked_up, features)
    assert rows.ids["t"]["history"][0, 1] == rows.ids["t"]["candidate"]["first"]


def test_symbolic_batch_size_is_refused():
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2"), jnp.int32)
    with pytest.raises(ValueError, match=r"select_rows: `ids` must have a fixed shape.*batch"):
        jax.export.export(jax.jit(lambda ids: ja.select_rows(jnp.ones(9), ids).params))(ids)


def test_small_state_or_parameters_are_refused():
    tx, rows = optax.adam(0.1), ja.select_rows(PARAMS, IDS)
    with pytest.raises(ValueError, match=r"`opt_state.*must come from `tx\.init\(params\)`"):
        ja.update_rows(tx, rows.params, tx.init(rows.params), PARAMS, rows)
    with pytest.raises(ValueError, match=r"`params\['embedding'\]` must be the full table"):
        ja.update_rows(optax.sgd(1), rows.params, optax.sgd(1).init(PARAMS), rows.params, rows)
