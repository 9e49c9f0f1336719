"""`update_rows` warns when the rows outside a batch would change the step, and only then."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from survey import (
    ADAM,
    FACTORIES,
    HEIGHT,
    LINE_SEARCHES,
    NEED_THE_LOSS,
    NEED_THE_VALUE,
    PARAMS,
    PER_EXAMPLE,
    SHAPES,
    build,
)

import jaxapply as ja

each = pytest.mark.parametrize
BATCHES = np.array([[0, 5, 5, 11], [2, 5, 7, 3], [11, 0, 8, 8], [4, 2, 9, 5]])


def loss(params, ids):
    rows = params["embedding"][ids["embedding"]] @ params["dense"]
    return jnp.square(rows - 1).mean()


value_and_grad = jax.jit(jax.value_and_grad(loss))


def arguments(params, ids, keywords):
    """The gradient, and the `keywords` that an optimizer needs beside it."""
    (value, grads), function = value_and_grad(params, ids), partial(loss, ids=ids)
    extra = {"value": value, "grad": grads, "value_fn": function, "obj_fn": function}
    return grads, {key: extra[key] for key in keywords}


def row_step(tx, params, state, ids, keywords=()):
    rows = ja.select_rows(params, ids)
    grads, extra = arguments(rows.params, rows.ids, keywords)
    return ja.update_rows(tx, grads, state, params, rows, **extra)


def dense_step(tx, params, state, ids, keywords):
    grads, extra = arguments(params, ids, keywords)
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def agree(batch, x, y):
    """On the batch's rows, if these are tables. The others are left alone by design."""
    if jax.dtypes.issubdtype(jnp.result_type(x), jax.dtypes.prng_key):
        return x == y
    seen = batch if np.shape(x)[:1] == (HEIGHT,) else ...
    return np.allclose(np.array(x)[seen], np.array(y)[seen], 1e-9, 1e-20)


def run(tx, keywords=(), batches=BATCHES):
    """Whether a row step ever differs from a dense one from the same state, and the warnings."""
    differs = False
    with (
        jax.enable_x64(),
        jax.numpy_rank_promotion("allow"),  # Some of Optax relies on it.
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        params = jax.tree.map(jnp.float64, PARAMS)
        both = params, tx.init(params)
        for batch in batches:
            ids = {"embedding": batch}
            dense, both = (step(tx, *both, ids, keywords) for step in (dense_step, row_step))
            differs |= not jax.tree.all(jax.tree.map(partial(agree, batch), both, dense))
    return differs, [str(x.message) for x in caught]


BRANCHING = {"apply_if_finite", "conditionally_mask", "conditionally_transform", "galore"}
BRANCHING |= {"novograd", "reduce_on_plateau", "scale_by_galore", "scale_by_novograd"}
REFUSED = {
    *("MultiSteps", "apply_every", "flatten", "adafactor", "scale_by_factored_rms", "sm3"),
    *("scale_by_sm3", "lbfgs", "scale_by_lbfgs", "muon", "scale_by_muon", "monitor"),
}
TESTED_BELOW = REFUSED | LINE_SEARCHES | PER_EXAMPLE | {"lookahead", "sam"}


@each("name", sorted(FACTORIES.keys() - TESTED_BELOW))
@pytest.mark.slow
def test_all_of_optax_agrees_with_a_dense_step_or_warns_once(name):
    if name in NEED_THE_LOSS:
        differs, said = run(build(name), ["obj_fn"], BATCHES[:1])
    else:
        tx = build(name)
        if name in BRANCHING:  # Eagerly, their `cond` would compile at every step.
            tx = tx._replace(update=jax.jit(tx.update))
        differs, said = run(tx, ["value"] * (name in NEED_THE_VALUE))
    assert len(said) == differs


@each("name", sorted(REFUSED))
def test_state_that_does_not_fit_rows_is_refused(name):
    tx, rows = build(name), ja.select_rows(PARAMS, {"embedding": BATCHES[0]})
    with pytest.raises(ValueError, match=r"update_rows: `(opt_state|tx` must keep the structure)"):
        ja.update_rows(tx, rows.params, tx.init(PARAMS), PARAMS, rows)


@each("name", sorted(PER_EXAMPLE))
def test_gradients_for_each_example_are_refused(name):
    tx, rows = build(name), ja.select_rows(PARAMS, {"embedding": BATCHES[0]})
    grads = jax.tree.map(lambda x: jnp.stack([x, x]), rows.params)
    with pytest.raises(ValueError, match="update_rows: `grads"):
        ja.update_rows(tx, grads, tx.init(PARAMS), PARAMS, rows)


def test_lookahead_is_refused():
    tx, params = build("lookahead"), optax.LookaheadParams.init_synced(PARAMS)
    rows = ja.select_rows(params, {half: {"embedding": BATCHES[0]} for half in ("fast", "slow")})
    with pytest.raises(ValueError, match="update_rows: "):
        ja.update_rows(tx, rows.params.fast, tx.init(params), params, rows)


def said_when_traced(tx, keywords=()):
    """The warnings of a step under a trace, as in a `jit`."""
    ids = {"embedding": BATCHES[0]}
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.eval_shape(partial(row_step, tx, keywords=keywords), PARAMS, tx.init(PARAMS), ids)
    return [str(x.message) for x in caught]


@each("name", sorted(LINE_SEARCHES))
def test_line_search_cannot_be_checked(name):
    (message,) = said_when_traced(build(name), ["value", "grad", "value_fn"])
    assert "cannot be checked" in message


def test_sam_warns_unless_it_is_kept_off_the_tables():
    (message,) = said_when_traced(optax.chain(optax.clip(1.0), build("sam")))
    assert "SAM" in message
    assert not said_when_traced(optax.masked(build("sam"), {x: x == "dense" for x in SHAPES}))


def leafwise(function):
    return optax.stateless_with_tree_map(function)


def by_size(limit):
    return optax.adamw(0.1, mask=lambda tree: jax.tree.map(lambda x: len(x) > limit, tree))


CLIP = optax.clip_by_global_norm(0.01)
MIXING = {
    "clip after decay": (optax.chain(optax.add_decayed_weights(0.5), CLIP), "reduces"),
    "clip after momentum": (optax.chain(ja.momentum(0.1, 0.9), CLIP), "reduces"),
    "clip after noise": (optax.chain(optax.add_noise(0.1, 0.1, 0), CLIP), "noise"),
    "in a cond": (optax.apply_if_finite(optax.lars(0.1), 2), "reduces"),
    "in a loop": (
        leafwise(lambda g, w: jax.lax.fori_loop(0, 2, lambda _, x: x * w.sum(), g)),
        "reduces",
    ),
    "in a remat": (leafwise(jax.checkpoint(lambda g, w: g * w.max())), "reduces"),
    "sum of a shifted gradient": (leafwise(lambda g, w: g / (jnp.abs(g) + 1).sum()), "reduces"),
    "mean of the gradient": (leafwise(lambda g, w: g - g.mean(0)), "height"),
    "scaled by the height": (leafwise(lambda g, w: g / len(g) ** 0.5), "height"),
    "cumulative sum": (leafwise(lambda g, w: g.cumsum(0)), "`cumsum`"),
    "first row": (leafwise(lambda g, w: g + w[:1]), "`slice`"),
    "by position": (leafwise(lambda g, w: (g.T * jnp.arange(len(g))).T), "`iota`"),
    "scan over rows": (
        leafwise(lambda g, w: jax.lax.scan(lambda c, x: (c + x, c), 0 * g.sum(0), g)[1]),
        "`scan`",
    ),
}
ROW_BY_ROW = {
    "clip after Adagrad": optax.chain(ja.adagrad(0.1), CLIP),
    "clip after Optax's Adagrad": optax.chain(optax.adagrad(0.1), CLIP),
    "clip after clips": optax.chain(optax.zero_nans(), optax.clip(0.5), CLIP, CLIP),
    "clip in a cond": optax.apply_if_finite(optax.chain(CLIP, ja.ftrl(0.1)), 2),
    "checks after Adam": optax.chain(ADAM, optax.zero_nans(), optax.apply_if_finite(ADAM, 2)),
    "largest gradient": leafwise(lambda g, w: g / jnp.abs(g).max()),
    "gradient dot weights": leafwise(lambda g, w: g * jnp.vdot(g, w)),
    "count of gradients": leafwise(lambda g, w: g / (g != 0).sum()),
    "clip after row-wise Adagrad": optax.chain(ja.rowwise_adagrad(0.1), CLIP),
    "along each row": leafwise(lambda g, w: g * w.mean(range(1, w.ndim), keepdims=True)),
    "masked by a size that no table has": by_size(1000),
    "lamb off the tables": optax.masked(optax.lamb(0.1), {x: x == "dense" for x in SHAPES}),
}


@each("name", MIXING)
def test_warning_gives_the_cause_and_the_remedy(name):
    tx, cause = MIXING[name]
    differs, (message,) = run(tx, batches=BATCHES[:2])
    assert differs
    assert cause in message and "optax.partition" in message


@each("name", ROW_BY_ROW)
def test_what_absent_rows_cannot_change_is_quiet(name):
    assert run(ROW_BY_ROW[name], batches=BATCHES[:1]) == (False, [])


def test_mask_by_size_is_refused_once_a_batch_falls_on_the_other_side():
    tx = by_size(8)
    assert run(tx, batches=[np.arange(10)]) == (False, [])
    with pytest.raises(ValueError, match="chooses by size"):
        run(tx)


def test_another_batch_length_does_not_warn_again():
    _, said = run(optax.lars(0.1), batches=[BATCHES[0], np.arange(10)])
    assert len(said) == 1


def test_later_eager_steps_trace_nothing():
    traced = []
    tx = leafwise(lambda g, w: traced.append(isinstance(g, jax.core.Tracer)) or g)
    run(tx, batches=BATCHES[:1])
    first = sum(traced)
    run(tx)
    assert sum(traced) == first > 0
