"""Every transform of Optax gives the values of its dense step on rows, or is refused."""

import re
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import survey
from steps import HEIGHT, TABLE, close, in_calls, scanned, strictly

import jaxapply as ja
from jaxapply._sparse.obstacles import Cause

each = pytest.mark.parametrize
PARAMS = {"dense": np.float32([1, -2, 0.5, 1]), "embedding": TABLE}
BATCHES = np.int32([[0, 5, 5, 11], [2, 5, 7, 3], [11, 0, 8, 8], [4, 2, 9, 5], [1, 7, 5, 1]])
NAMES = sorted(survey.FACTORIES.keys() - survey.PER_EXAMPLE - {"lookahead", "monitor"})

# What runs on rows: under `sparse` at one step a call; in a scan or under `ja.jit`; under `lazy`.
# Each way also takes the lists before its own, and refuses all else.
LEAVE_ROWS = """adagrad backtracking_linesearch centralize clip clip_by_block_rms
    clip_by_global_norm freeze identity normalize normalize_by_update_norm polyak_sgd
    reduce_on_plateau scale scale_by_learning_rate scale_by_polyak scale_by_rss scale_by_schedule
    scale_by_sign selective_transform set_to_zero sgd sign_sgd snapshot stateless
    stateless_with_tree_map zero_nans"""
CATCH_UP = """adadelta adam adamw add_decayed_weights ademamix adopt amsgrad apply_every
    apply_if_finite chain conditionally_mask conditionally_transform ema factored_rms
    inject_hyperparams inject_stateful_hyperparams lion masked measure_with_ema multi_transform
    nadam nadamw named_chain novograd optimistic_adam optimistic_adam_v2 optimistic_gradient
    optimistic_gradient_descent partition radam rms rmsprop rprop sam schedule_free
    schedule_free_adamw schedule_free_sgd signum simplified_ademamix split_real_and_imaginary stddev
    trace with_extra_args_support yogi"""
ROW_BY_ROW = """MultiSteps acprop adabelief adamax adamaxw adan belief cocob keep_params_nonnegative
    madgrad"""
# `update_rows` takes the same and noise, but no step that spans calls or that needs the loss.
NOISY = "add_noise noisy_sgd"
SPAN_CALLS = "MultiSteps apply_every sam"
NEED_THE_LOSS = survey.NEED_THE_LOSS | survey.LINE_SEARCHES | {"lbfgs"}
# Why each of the others is dense in every way.
NEED_ALL_ROWS = {
    Cause.WEIGHT_STATISTIC: """adaptive_grad_clip distance_over_gradients dog dowg fromage lamb lars
        mechanize param_block_norm param_block_rms trust_ratio""",
    Cause.UPDATE_STATISTIC: "dadapt_adamw lbfgs momo momo_adam sm3",
    Cause.MAY_BE_NAN: "adafactor prodigy",
    Cause.NEW_ARRAY: f"{NOISY} hutchinson_estimator_diag_hessian sophia",
    Cause.NO_RULE: "flatten galore muon zoom_linesearch",
}
# `update_rows` drops the unused rows, so it meets another obstacle first in these.
BY_HAND = {"adafactor": Cause.WEIGHT_STATISTIC, "prodigy": Cause.UPDATE_STATISTIC}


def among(name, *lists):
    return any({name, name.removeprefix("scale_by_")} & {*x.split()} for x in lists)


def why_all_rows(name):
    (cause,) = (cause for cause, names in NEED_ALL_ROWS.items() if among(name, names))
    return cause


def pattern(cause):
    """Matches the text of a cause, whatever the operation."""
    return "because " + re.escape(cause.text).replace(re.escape("{}"), ".*")


@pytest.fixture(autouse=True)
def _as_optax_needs():
    """In float64, rounding cannot hide a difference, nor flip a sign or a branch."""
    with jax.enable_x64(), jax.numpy_rank_promotion("allow"), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


def loss(params, ids):
    return jnp.square(params["embedding"][ids] @ params["dense"] - 1).mean()


def arguments(name, params, ids):
    """The gradient, and what else the optimizer of this name needs."""
    (value, grads), function = jax.value_and_grad(loss)(params, ids), partial(loss, ids=ids)
    if name in survey.LINE_SEARCHES | {"lbfgs"}:
        return grads, {"value": value, "grad": grads, "value_fn": function}
    if name in survey.NEED_THE_LOSS:
        return grads, {"obj_fn": function}
    return grads, {"value": value} if name in survey.NEED_THE_VALUE else {}


def dense_step(name, tx, both, ids):
    grads, extra = arguments(name, both[0], ids)
    updates, state = tx.update(grads, both[1], both[0], **extra)
    return (optax.apply_updates(both[0], updates), state), loss(both[0], ids)


def row_step(name, tx, both, ids):
    rows = ja.select_rows(both[0], {"embedding": ids})
    grads, extra = arguments(name, rows.params, rows.ids["embedding"])
    return ja.update_rows(tx, grads, both[1], both[0], rows, **extra)


def start(tx):
    params = jax.tree.map(jnp.float64, PARAMS)
    return params, tx.init(params)


def check_update_rows(tx, name=""):
    """From the state of a dense run, the selected rows agree, and the other rows stay."""

    def compare(both, ids):
        new = dense_step(name, tx, both, ids)[0]
        rows = row_step(name, tx, both, ids)
        used = jnp.zeros(HEIGHT, bool).at[ids].set(True)

        def lazily(new, old):
            return jnp.where(used, new.T, old.T).T if new.shape[:1] == (HEIGHT,) else new

        return new, (rows, jax.tree.map(lazily, new, both))

    close(*jax.lax.scan(compare, start(tx), BATCHES)[1], 1e-8)


@each("name", NAMES)
@pytest.mark.slow
def test_update_rows(name):
    tx = survey.build(name)
    if among(name, SPAN_CALLS):
        refused(tx, "`tx` must finish each step in one call", name)
    elif name in NEED_THE_LOSS:
        refused(tx, "`(value|obj)_fn` must be left out", name)
    elif among(name, LEAVE_ROWS, CATCH_UP, ROW_BY_ROW, NOISY):
        check_update_rows(tx, name)
    else:
        refused(tx, ".*" + pattern(BY_HAND.get(name) or why_all_rows(name)), name)


def in_one_call(train):
    """Runs `train(step)` on all the batches under `jax.jit`."""
    return lambda step, both, batches: jax.jit(train(step))(both, batches)[0]


STEP_BY_STEP = in_one_call(lambda step: scanned(strictly(step)))
IN_A_SCAN = in_one_call(lambda step: strictly(scanned(step)))


def check_runs(tx, name, *runs, tolerance=1e-6):
    step = partial(dense_step, name, tx)
    expected, _ = jax.lax.scan(step, start(tx), BATCHES)
    for run in runs:
        close(run(step, start(tx), BATCHES), expected, tolerance)


def check_refusals(tx, name, message, *runs):
    for run in runs:
        with pytest.raises(ValueError, match=message):
            run(partial(dense_step, name, tx), start(tx), BATCHES)


def why_dense(name):
    if name == "MultiSteps":
        return Cause.ACCUMULATES
    return Cause.CANNOT_CATCH_UP if among(name, ROW_BY_ROW) else why_all_rows(name)


def is_a_part(name):
    """Whether another name stands for this transform with a learning rate."""
    return name.startswith("scale_by_") and name.removeprefix("scale_by_") in NAMES


@each("name", [x for x in NAMES if not is_a_part(x)])
@pytest.mark.slow
def test_sparse_and_jit(name):
    tx = survey.build(name)
    if among(name, LEAVE_ROWS):
        check_runs(tx, name, STEP_BY_STEP, in_calls)
    elif among(name, CATCH_UP):
        check_refusals(tx, name, pattern(Cause.MOVES_BETWEEN_CALLS), STEP_BY_STEP)
        check_runs(tx, name, IN_A_SCAN, in_calls)
    else:
        check_refusals(tx, name, pattern(why_dense(name)), STEP_BY_STEP, IN_A_SCAN, in_calls)


@each("name", [x for x in NAMES if not is_a_part(x)])
@pytest.mark.slow
def test_lazy_under_sparse(name):
    tx = ja.lazy(survey.build(name))
    if among(name, SPAN_CALLS):
        check_refusals(tx, name, "lazy: `tx` must finish each step in one call", STEP_BY_STEP)
    elif among(name, LEAVE_ROWS, CATCH_UP, ROW_BY_ROW):
        check_runs(tx, name, STEP_BY_STEP, tolerance=1e-8)
    elif name == "flatten":
        check_refusals(tx, name, "lazy: `tx` must keep its slots row by row", STEP_BY_STEP)
    else:
        check_refusals(tx, name, pattern(why_all_rows(name)), STEP_BY_STEP)


RATE, CLIP = optax.linear_schedule(0.1, 0.01, 4), optax.clip_by_global_norm(0.01)
COMBINED = {
    "a schedule after clipping": optax.chain(CLIP, optax.adamw(RATE)),
    "a decay mask": optax.adamw(0.1, weight_decay=1.0, mask={"dense": False, "embedding": True}),
    "a partition beside LAMB": optax.partition(
        {"embedding": ja.adam(RATE), "dense": optax.lamb(0.1)}, {x: x for x in PARAMS}
    ),
    "injected schedules": optax.inject_hyperparams(optax.adamw)(RATE, weight_decay=RATE),
    "decay of an unused gradient": optax.chain(
        optax.set_to_zero(), optax.add_decayed_weights(-0.1)
    ),
}


@each("name", COMBINED)
@pytest.mark.slow
def test_combinations(name):
    check_update_rows(COMBINED[name])
    check_runs(COMBINED[name], "", IN_A_SCAN, in_calls)


def leafwise(function):
    return optax.stateless_with_tree_map(function)


OWN_TRANSFORMS = {
    "clip after Adagrad": optax.chain(ja.adagrad(0.1), CLIP),
    "clip after row-wise Adagrad": optax.chain(ja.rowwise_adagrad(0.1), CLIP),
    "clip after clips": optax.chain(optax.zero_nans(), optax.clip(0.5), CLIP, CLIP),
    "clip in a cond": optax.apply_if_finite(optax.chain(CLIP, ja.ftrl(0.1)), 2),
    "checks after Adam": optax.chain(
        survey.ADAM, optax.zero_nans(), survey.build("apply_if_finite")
    ),
    "largest gradient": leafwise(lambda g, w: g / jnp.abs(g).max()),
    "gradient dot weights": leafwise(lambda g, w: g * jnp.vdot(g, w)),
    "count of gradients": leafwise(lambda g, w: g / (g != 0).sum()),
    "along each row": leafwise(lambda g, w: g * w.mean(range(1, w.ndim), keepdims=True)),
    "mean of the gradient": leafwise(lambda g, w: g - g.mean(0)),
    "sum of a shifted gradient": leafwise(lambda g, w: g / (jnp.abs(g) + 1).sum()),
    "by position": leafwise(lambda g, w: g * jax.lax.broadcasted_iota(int, g.shape, 0) / len(g)),
    "first row": leafwise(lambda g, w: g + w[:1]),
}


@each("name", OWN_TRANSFORMS)
@pytest.mark.slow
def test_update_rows_takes_what_the_other_rows_cannot_change(name):
    check_update_rows(OWN_TRANSFORMS[name])


def looping(g, w):
    return jax.lax.fori_loop(0, 2, lambda _, x: x * w.sum(), g)


REFUSED = {
    **{x: (survey.build(x), why_all_rows(x)) for x in ("lamb", "dowg", "sm3", "flatten", "muon")},
    "prodigy": (survey.build("prodigy"), Cause.UPDATE_STATISTIC),
    "clip after decay": (optax.chain(optax.add_decayed_weights(0.5), CLIP), Cause.UPDATE_STATISTIC),
    "clip after momentum": (optax.chain(ja.momentum(0.1, 0.9), CLIP), Cause.UPDATE_STATISTIC),
    "in a cond": (optax.apply_if_finite(optax.lars(0.1), 2), Cause.WEIGHT_STATISTIC),
    "in a loop": (leafwise(looping), Cause.WEIGHT_STATISTIC),
    "in a remat": (leafwise(jax.checkpoint(lambda g, w: g * w.max())), Cause.WEIGHT_STATISTIC),
    "cumulative sum": (leafwise(lambda g, w: g.cumsum(0)), Cause.NO_RULE),
    "a kept norm": (optax.chain(survey.ADAM, survey.build("snapshot")), Cause.LOGGED),
}


def refused(tx, message, name=""):
    with pytest.raises(ValueError, match="update_rows: " + message) as caught:
        jax.eval_shape(lambda: row_step(name, tx, start(tx), BATCHES[0]))
    return str(caught.value)


@pytest.mark.thorough
@each("name", REFUSED)
def test_update_rows_refuses_with_the_table_the_cause_and_a_remedy_that_works(name):
    tx, cause = REFUSED[name]
    table = r"`tx` cannot run on the rows of `params\['embedding'\]`"
    message = refused(tx, f"{table}, {pattern(cause)}.*`optax.partition`")
    assert not re.search("lazy|[Ll]ook|jit|scan|sparse|jnp", message.splitlines()[0])
    tx = optax.partition({"embedding": survey.ADAM, "dense": tx}, {x: x for x in PARAMS})
    jax.eval_shape(lambda: row_step(name, tx, start(tx), BATCHES[0]))


@each("name", ["MultiSteps", "apply_every", "sam"])
def test_update_rows_refuses_a_step_that_spans_calls_unless_it_is_off_the_tables(name):
    refused(survey.build(name), "`tx` must finish each step in one call")
    tx = optax.masked(survey.build(name), {x: x == "dense" for x in PARAMS})
    jax.eval_shape(lambda: row_step(name, tx, start(tx), BATCHES[0]))


@each("name", ["lbfgs", "sophia"])
def test_update_rows_refuses_to_pass_on_the_loss(name):
    refused(survey.build(name), "`(value|obj)_fn` must be left out", name)
