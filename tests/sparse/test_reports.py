"""What cannot run on rows is right, and says why once."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from steps import (
    BATCHES,
    HEIGHT,
    IDS,
    PARAMS,
    TABLE,
    close,
    loss,
    scanned,
    start,
    stepper,
    strictly,
)

import jaxapply as ja

each = pytest.mark.parametrize
SGD = optax.sgd(0.1)


def penalised(params, ids):
    return loss(params, ids) + jnp.abs(params["table"]).sum() / HEIGHT


def softmax(params, ids):
    return -jax.nn.log_softmax(params["table"][ids] @ params["table"].T)[:, 0].mean()


def dropped_out(params, ids):
    kept = jax.random.bernoulli(jax.random.key(0), 0.9, TABLE.shape)
    return (params["table"] * kept)[ids].sum()


def transposed(params, ids):
    return params["table"].T[:, ids].sum()


def branching(params, ids):
    def noisy(table):
        jax.debug.callback(lambda: None)
        return table[ids].sum()

    return jax.lax.cond(ids[0] > 0, noisy, lambda table: 0.0, params["table"])


DENSE = {
    "penalty": (SGD, penalised, "`reduce_sum` .*penalised.* into the loss. Penalise only"),
    "softmax": (SGD, softmax, "`transpose` .*softmax.* multiplies all.*sampled softmax"),
    "dropout": (SGD, dropped_out, "dropped_out.* makes a new array"),
    "transposed": (SGD, transposed, "transposed.* first axis"),
    "cond with effects": (SGD, branching, "`cond` .*branching.* takes all of it in"),
    "lamb": (optax.lamb(0.1), loss, "`reduce_sum` at .*steps.py.*optax.partition"),
    "adam": (optax.adam(0.1), loss, "`mul` at .*steps.py.* does not use.*`ja.jit`.*scan"),
}


@pytest.mark.thorough
@each("name", DENSE)
def test_a_dense_step_is_right_and_gives_one_warning(name):
    tx, loss, cause = DENSE[name]
    step, state = stepper(tx, loss), start(tx)
    message = rf"^sparse: `state\[0\]\['table'\]` steps densely, because .*{cause}"
    with pytest.warns(UserWarning, match=message) as caught:
        actual = jax.jit(ja.sparse(step))(state, IDS)
    assert len(caught) == 1
    close(actual, jax.jit(step)(state, IDS))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(strictly(step), state, IDS)


def test_the_line_is_the_users():
    line = inspect.getsourcelines(penalised)[1] + 1
    with pytest.raises(ValueError, match=rf"at \S*test_reports.py:{line}:"):
        jax.eval_shape(strictly(stepper(SGD, jax.jit(penalised))), start(SGD), IDS)


def test_a_scan_names_what_cannot_catch_up():
    tx = optax.adadelta(1.0)
    with pytest.raises(ValueError, match=r"\['table'\]` steps densely.* cannot catch up on. Wrap"):
        jax.eval_shape(
            strictly(scanned(stepper(optax.adamax(0.1)))), start(optax.adamax(0.1)), BATCHES
        )
    jax.eval_shape(strictly(scanned(stepper(ja.lazy(tx)))), start(tx), BATCHES)


def test_jit_names_what_cannot_catch_up():
    tx = optax.adamax(0.1)
    with pytest.raises(ValueError, match=r"^jit: .*\]` steps densely.* cannot catch up on. Wrap"):
        ja.jit(stepper(tx), donate_argnums=0, strict=True).lower(start(tx), IDS)


def test_a_returned_gradient_is_dense():
    with pytest.raises(ValueError, match=r"`params\['table'\]` .* returns its whole gradient"):
        jax.eval_shape(strictly(jax.grad(loss)), PARAMS, IDS)


def test_one_dense_table_leaves_the_other_on_rows():
    def step(tables, ids):
        grads = jax.grad(lambda x: (x["a"][ids] * x["b"][ids]).sum() + x["b"].std())(tables)
        return optax.tree.sub(tables, grads)

    tables = {"a": TABLE, "b": TABLE}
    with pytest.warns(UserWarning, match=r"^sparse: `tables\['b'\]` steps") as caught:
        close(jax.jit(ja.sparse(step))(tables, IDS), jax.jit(step)(tables, IDS))
    assert "['a']" not in str(caught[0].message)


@each("rows, ids", [(100, IDS % 100), (HEIGHT, np.arange(HEIGHT))], ids=["short", "covered"])
def test_a_table_that_would_not_gain_runs_as_it_was_written(rows, ids):
    tx = optax.adam(0.1)
    step, state = stepper(tx), start(tx, PARAMS | {"table": TABLE[:rows]})
    programs = (jax.jit(x).lower(state, ids).as_text() for x in (strictly(step), step))
    assert len(set(programs)) == 1


def test_picking_from_activations_is_no_table():
    def step(weights, x, labels):
        def loss(weights):
            return optax.softmax_cross_entropy_with_integer_labels(x @ weights, labels).sum()

        return 0.9 * weights - jax.grad(loss)(weights)

    jax.eval_shape(strictly(step), np.ones((64, HEIGHT)), np.ones((64, 64)), np.arange(64))


def test_picking_from_looked_up_rows_is_no_table():
    def step(table, ids):
        def loss(table):
            return jnp.tanh(table[ids])[np.arange(len(ids)), ids[:, 0] % 200].sum()

        return table - jax.grad(loss)(table)

    table, ids = jax.ShapeDtypeStruct((2**15, 64), np.float32), np.zeros((40, 256), np.int32)
    jax.eval_shape(strictly(step), table, ids)


@each("wrap", [lambda step: step, scanned], ids=["one step", "scan"])
def test_a_table_that_is_quantised_is_dense(wrap):
    def step(table, ids):
        table -= jax.grad(lambda x: x[ids].sum())(table)
        return (table * 16).astype(jnp.float8_e4m3fn).astype(jnp.float32) / 16, None

    with pytest.warns(UserWarning, match="steps densely"):
        close(*(jax.jit(x)(TABLE, BATCHES[:2]) for x in (ja.sparse(wrap(step)), wrap(step))))


def test_a_symbolic_batch_size_is_dense():
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch"), jnp.int32)
    with pytest.warns(UserWarning, match="a batch of a fixed size"):
        exported = jax.export.export(jax.jit(ja.sparse(stepper(SGD))))(start(SGD), ids)
    close(exported.call(start(SGD), IDS), stepper(SGD)(start(SGD), IDS))


@each("loop", [False, True])
def test_results_in_another_order_than_the_arguments_warn_of_a_copy(loop):
    tx = optax.adagrad(0.1)

    def step(opt_state, params):
        state = params, opt_state
        return (scanned(stepper(tx))(state, BATCHES) if loop else stepper(tx)(state, IDS))[0]

    with pytest.warns(UserWarning, match=r"^sparse: if `params\['table'\]` is donated.*order"):
        jax.eval_shape(ja.sparse(step), tx.init(PARAMS), PARAMS)
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(ja.sparse(lambda x, y: step(x, y)[::-1]), tx.init(PARAMS), PARAMS)


def test_wrong_arguments():
    with pytest.raises(TypeError, match="sparse: `step` must be a function, got bool"):
        ja.sparse(True)
    with pytest.raises(TypeError, match="sparse: `strict`"):
        ja.sparse(strict="no")
