"""What `catch_up` cannot follow is refused by name."""

from functools import partial

import jax
import optax
import pytest
from zipf_runs import (
    AROUND,
    COSINE,
    IDS,
    PARAMS,
    STEPPED,
    TABLE,
    adamw,
    row_step,
)

import jaxapply as ja

each = pytest.mark.parametrize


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
