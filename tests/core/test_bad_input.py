"""Input as users have it gives the clean result; bad input gets a message that names the cause."""

import cases
import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimizers
import pytest
from compiled import cpu_only
from jax.experimental import checkify

import jaxapply as ja

each = pytest.mark.parametrize
TRAINING = cases.plain(cases.DENSE + cases.SPARSE)
INDEXED = [case for case in cases.plain(cases.ALL) if "indices" in case.arguments]
ONE = jnp.ones(3)


def refused(case, error, name, received, **changes):
    arguments = case.state() | case.operands() | case.settings | changes
    with pytest.raises(error, match=f"^{case.pure.__name__}: `{name}` must .*, got .*{received}"):
        case.pure(**arguments)


@each("case", TRAINING, ids=str)
def test_hyperparameters_are_scalars(case):
    for name in case.settings:
        refused(case, ValueError, name, r"shape \(1,\)", **{name: [0.1]})
        refused(case, TypeError, name, "None", **{name: None})
        refused(case, TypeError, name, "complex", **{name: 1j})


@each("case", cases.plain(cases.ALL), ids=str)
def test_nothing_broadcasts_and_nothing_is_cast(case):
    for name, x in list((case.state() | case.operands()).items())[1:]:
        if name != "indices":
            refused(case, ValueError, name, r"shape \(1,", **{name: x[:1]})
            refused(case, TypeError, name, "float16", **{name: x.astype(np.float16)})
            refused(case, TypeError, name, "'text'", **{name: "text"})


@each("case", TRAINING, ids=str)
def test_variable_has_a_dtype_that_the_op_takes(case):
    for dtype in ["int32"] + ["complex64"] * (not case.complex):
        refused(case, TypeError, "var", dtype, **case.state(dtype))


@each("case", [x for x in TRAINING if "Ftrl" in x.name or "ProximalAdagrad" in x.name], ids=str)
def test_ranges(case):
    for name in case.settings:
        for value in 1.0 if name == "lr_power" else -1.0, np.nan:
            for convert in float, np.float32, jnp.asarray:
                refused(case, ValueError, name, value, **{name: convert(value)})
    refused(case, ValueError, "lr", 0.0, lr=0)


def test_trees_must_match():
    with pytest.raises(
        ValueError, match="apply_add_sign: `grad` must have the tree structure of `m`"
    ):
        ja.apply_add_sign({"a": ONE}, {"b": ONE}, 0.1, 1, 1, 0.9, {"a": ONE})
    with pytest.raises(
        ValueError, match=r"`delta\['a'\]` must have shape \(3,\), got shape \(2,\)"
    ):
        ja.apply_gradient_descent({"a": ONE}, 0.1, {"a": ONE[:2]})


def with_first_index(case, value, dtype=np.int64):
    ids = case.operands()["indices"].astype(dtype)
    ids.flat[0] = value
    return ids


@each("case", INDEXED, ids=str)
def test_concrete_bad_indices_are_refused(case):
    for bad in -1, cases.SHAPE[0], 2**32 + 1:
        refused(case, ValueError, "indices", bad, indices=with_first_index(case, bad))
        refused(case, ValueError, "indices", bad, indices=with_first_index(case, bad).tolist())
    refused(case, TypeError, "indices", "float", indices=with_first_index(case, 1, np.float32))


@pytest.mark.thorough
@each("case", INDEXED, ids=str)
def test_traced_bad_indices_are_skipped_and_never_wrap(case):
    with jax.enable_x64():
        step = jax.jit(lambda ids: case.step(case.state(), case.operands() | {"indices": ids}))
        # No other id names the last row. So a step there, undone, is a step that was skipped.
        aside = step(with_first_index(case, cases.SHAPE[0] - 1))
        expected = {
            k: np.vstack([np.asarray(aside[k])[:-1], x[-1]]) for k, x in case.state().items()
        }
        for axis in range(2 if "Nd" in case.name else 1):
            for bad in -1, cases.SHAPE[axis], 2**32 + 1:
                ids = with_first_index(case, 1)
                ids.flat[axis] = bad
                chex.assert_trees_all_close(step(ids), expected, atol=1e-6)


@pytest.mark.thorough
@cpu_only
@each("case", [cases.SPARSE[0], cases.STATE[3], cases.STATE[4], cases.STATE[-1]], ids=str)
def test_checkify_reports_traced_bad_indices_only(case):
    def step(ids):
        return case.step(case.state(), case.operands() | {"indices": ids})

    checked = jax.jit(checkify.checkify(step, checkify.index_checks))
    assert checked(with_first_index(case, 0))[0].get() is None
    for bad in -1, cases.SHAPE[0]:
        assert "out-of-bounds" in checked(with_first_index(case, bad))[0].get()


@pytest.mark.thorough
@each("dtype", cases.INTEGERS)
@each("convert", [np.asarray, jnp.asarray])
def test_any_integer_type_indexes_a_taller_table(dtype, convert):
    with jax.enable_x64("64" in dtype):
        ids = convert(np.array([127, 0, 127], dtype))
        for scatter in ja.scatter_add, jax.jit(ja.scatter_add):
            new = scatter(jnp.zeros(300, jnp.float32), ids, 1.0)
            assert (new[0], new[127], new.sum()) == (1, 2, 3)


@each("convert", [np.ndarray.tolist, np.float64, jnp.asarray])
@each("number", [float, np.float64, np.float32, np.array, jnp.asarray])
def test_lists_numpy_and_jax_give_the_same(convert, number):
    case = cases.DENSE[-1]
    state, operands = jax.tree.map(convert, (case.state(), case.operands()))
    new = case.step(state, operands, **jax.tree.map(number, case.settings))
    chex.assert_trees_all_equal(new, case.step(case.state(), case.operands()), strict=True)


def test_a_list_of_arrays_is_stacked_for_one_variable():
    rows = [np.float32([1, 2]), jnp.array([3.0, 4.0])]
    assert ja.scatter_add(jnp.zeros((2, 2)), [1, 0], rows).tolist() == [[3, 4], [1, 2]]
    assert ja.apply_gradient_descent(jnp.zeros((2, 2)), -1, rows).tolist() == [[1, 2], [3, 4]]
    assert jax.jit(lambda i: ja.scatter_add(ONE, [i, 2], 1))(1).tolist() == [1, 2, 2]


@each(
    "call, error, message",
    [
        (
            lambda: ja.apply_gradient_descent([ONE], 1, [[1, 1, 1]]),
            ValueError,
            "`delta` must be a seq",
        ),
        (lambda: ja.Ref(0.0, False), TypeError, "Ref: `dtype` must be a dtype, got False"),
        (lambda: ja.adam(state_dtype="half!"), TypeError, "adam: `state_dtype` must be a dtype"),
        (
            lambda: ja.adam(amsgrad=True).update(ONE, ja.adam().init(ONE)),
            ValueError,
            "`state`.*without `vhat`",
        ),
        (
            lambda: ja.adam().update(ONE, ja.adam(amsgrad=True).init(ONE)),
            ValueError,
            "`state`.*with `vhat`",
        ),
        (lambda: ja.assign_add([1, 2], [0.5, 0.5]), TypeError, "`value` must have .* int32"),
        (
            lambda: ja.assign_add(np.int8([1]), [300]),
            ValueError,
            "`value` must fit in int8, got 300",
        ),
        (lambda: ja.assign_add([2**40], [1]), ValueError, "`ref` must fit in int32"),
        (lambda: ja.assign_add([[1], [1, 2]], 1), ValueError, "`ref` must be rectangular"),
        (lambda: ja.assign_add(ja.Ref(1), 1), TypeError, "`ref` must be an array.*raw_ops"),
        (lambda: ja.assign(ONE, ONE[:2], validate_shape=False), ValueError, "must have shape"),
        (lambda: ja.scatter_div(ONE, [0], 0), ValueError, "`updates` must be non-zero"),
        (lambda: ja.scatter_add(1.0, [0], 1), ValueError, "`ref` must have rank 1 or more"),
        (lambda: ja.scatter_nd_add(ONE, [[0]], 1), ValueError, "`updates` must have shape"),
        (lambda: ja.scatter_nd_add(ONE, [[0, 0]], [1]), ValueError, "`indices` must have a last"),
        (lambda: ja.scatter_nd_add(ONE, [2, 0], [1, 1]), ValueError, "and another before it"),
        (lambda: ja.count_up_to(1.0, 3), TypeError, "`ref` must have a dtype that is integer"),
        (lambda: ja.count_up_to([1], 3), ValueError, "`ref` must be a scalar"),
        (
            lambda: ja.scatter_nd_add(ONE, [[0]], [1], bad_indices_policy="ignore"),
            ValueError,
            "`bad_indices_policy` must be one of",
        ),
        (lambda: ja.sparse_apply_adagrad(ONE, ONE, 1, [[1]], [[0]]), ValueError, "have rank 1"),
        (
            lambda: ja.sparse_apply_adagrad(ONE, ONE, 1, [1], [0], duplicates="mean"),
            ValueError,
            "'sum'",
        ),
        (
            lambda: ja.apply_momentum(ONE, ONE, 1, ONE, 1, use_nesterov="no"),
            TypeError,
            "True or False",
        ),
        (lambda: ja.ftrl(0.1, l1=-1), ValueError, "ftrl: `l1` must be non-negative, got -1"),
        (lambda: ja.adam([0.1, 0.2]), ValueError, "adam: `learning_rate` must be a real scalar"),
        (lambda: ja.adam(state_dtype=int), TypeError, "adam: `state_dtype` must be a floating"),
        (lambda: ja.adagrad(0.1, 0), ValueError, "`initial_accumulator_value` must be positive"),
        (lambda: ja.adagrad_da(0.1, 0), ValueError, "`initial_accumulator_value` must be positive"),
        (lambda: ja.proximal_adagrad(0.1, 0), ValueError, "`initial_accumulator_value` must be"),
        (lambda: ja.ftrl(0.1, -0.5, -1), ValueError, "`initial_accumulator_value` must be non-neg"),
        (lambda: ja.power_sign(base=0), ValueError, "power_sign: `base` must be positive"),
        (lambda: ja.scale_by_power_sign(0), ValueError, "`base` must be positive"),
        (
            lambda: ja.ftrl(lambda count: -1).update(ONE, ja.ftrl(1).init(ONE), ONE),
            ValueError,
            "ftrl: `learning_rate` must be non-negative, got -1",
        ),
        (lambda: ja.linear_sign_decay(0), ValueError, "`decay_steps` must be positive"),
        (lambda: ja.adam().init({"n": "1"}), TypeError, r"adam: `params\['n'\]` must be an array"),
        (lambda: ja.adam().update(ONE, optax.EmptyState()), TypeError, "must be the AdamState"),
    ],
)
def test_message(call, error, message):
    with pytest.raises(error, match=message):
        call()


@each("optimizer", optimizers.DEFAULTS, ids=str)
def test_transform_checks_its_updates(optimizer):
    tx, params = optimizer(), {"w": ONE}
    for error, grads in [
        (ValueError, {"w": ONE[:1]}),
        (ValueError, {"other": ONE}),
        (TypeError, {"w": ONE.astype(jnp.bfloat16)}),
    ]:
        with pytest.raises(error, match=f"^{optimizer.name}: `updates"):
            tx.update(grads, tx.init(params), params)


@each("optimizer", optimizers.DEFAULTS, ids=str)
def test_params_are_needed_only_where_the_new_value_is_computed(optimizer):
    tx = optimizer()
    if optimizer.name.startswith(("ftrl", "proximal", "adagrad_da")):
        with pytest.raises(ValueError, match=f"^{optimizer.name}: `params` must be passed"):
            tx.update(ONE, tx.init(ONE))
    else:
        chex.assert_trees_all_equal(tx.update(ONE, tx.init(ONE)), tx.update(ONE, tx.init(ONE), ONE))


@each("optimizer", optimizers.DEFAULTS, ids=str)
def test_extra_arguments_are_ignored_as_in_optax(optimizer):
    tx = optimizer()
    arguments = ONE, tx.init(ONE), ONE
    chex.assert_trees_all_equal(tx.update(*arguments, value=1.0), tx.update(*arguments))
