"""The contracts that every transform meets."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optimizers import ALL, DEFAULTS, GRADIENTS, START, WITNESSED, step, train
from recorded import recorded

import jaxapply as ja

each = pytest.mark.parametrize
every = each("optimizer", DEFAULTS, ids=str)
every_variant = each("optimizer", ALL, ids=str)
FEW = GRADIENTS[:4]


def close(actual, expected, rtol=1e-5):
    chex.assert_trees_all_close(actual, expected, rtol=rtol, atol=1e-12)


def trained(tx, gradients=FEW):
    return train(tx, START, gradients)[0]


def stepped(tx, gradients=FEW, params=START):
    """`trained` by eager steps, which share one compilation among all the tests."""
    state = tx.init(params)
    for grads in gradients:
        params, state = step(tx, params, state, grads)
    return params


def takes(optimizer, argument):
    return argument in inspect.signature(optimizer.factory).parameters


@each("optimizer", WITNESSED, ids=str)
def test_follows_tensorflow_for_100_steps(optimizer):
    expected = recorded()[str(optimizer)]
    error = np.abs(trained(optimizer(), GRADIENTS) - expected).max(0)
    # Each size of gradient is held to the distance that its own weights moved.
    assert (error <= 2e-5 * np.abs(expected - START).max(0)).all()


def test_every_argument_of_every_factory_leaves_its_default_in_some_case():
    """Each case sets `learning_rate`, and `state_dtype` has a test of its own."""
    elsewhere = {"lazy", "rowwise_adagrad", "from_keras_config", "with_weight_decay"}
    unset = set()
    for name, factory in inspect.getmembers(ja, inspect.isfunction):
        signature = inspect.signature(factory)
        if signature.return_annotation is optax.GradientTransformation and name not in elsewhere:
            given = [x.ours for x in WITNESSED if x.name == name]
            assert {} in given, f"{name} has no case with its defaults"
            unset |= {
                f"{name}({key})"
                for key, x in signature.parameters.items()
                if key not in ("learning_rate", "state_dtype")
                and all(options.get(key, x.default) == x.default for options in given)
            }
    assert not unset
    assert len(set(map(str, WITNESSED))) == len(WITNESSED)  # The names key the recording.


@each("name", ["adadelta", "adam", "adamax", "add_sign", "power_sign"])
def test_default_rate_is_tensorflows(name):
    factory, rate = getattr(ja, name), 0.1 if "sign" in name else 0.001
    close(*(step(tx, START, tx.init(START), FEW[0]) for tx in (factory(), factory(rate))))


@pytest.mark.thorough
@every
def test_runs_with_jit_disabled(optimizer):
    tx = optimizer()
    with jax.disable_jit():
        actual = step(tx, START, tx.init(START), FEW[0])
    close(actual, step(tx, START, tx.init(START), FEW[0]))


@pytest.mark.thorough
@every
def test_inside_optaxs_wrappers_and_beside_a_none_parameter(optimizer):
    """All at once, so that one program is compiled."""
    params = {"ours": START, "masked": START, "other": START, "none": None}
    masked = optax.masked(optimizer(), {name: name != "masked" for name in params})
    labels = {name: name != "other" for name in params}
    tx = optax.chain(
        optax.clip(0.01), optax.partition({True: masked, False: optax.identity()}, labels)
    )
    twice = jax.tree.map(lambda _: FEW.repeat(2, axis=0), params)
    with jax.numpy_dtype_promotion("standard"):  # `MultiSteps` itself mixes integers and floats.
        actual, _ = train(optax.MultiSteps(tx, 2), params, twice)
    with jax.numpy_dtype_promotion("strict"):
        jax.eval_shape(lambda: step(tx, params, tx.init(params), params))
    clipped = FEW.clip(-0.01, 0.01)
    passed = dict.fromkeys(["masked", "other"], START + clipped.sum(0))
    close(actual, {"ours": stepped(optimizer(), clipped), "none": None, **passed})


@pytest.mark.thorough
@every_variant
def test_schedule_sees_finished_steps_from_zero_and_may_warm_up_from_zero(optimizer):
    scheduled = jax.jit(lambda rates: train(optimizer(lambda count: rates[count]), START, FEW))
    rates = [0.01, 0.03, 0.02, 0.005]
    params, state = START, optimizer().init(START)
    for rate, grads in zip(rates, FEW, strict=True):
        params, state = step(optimizer(rate), params, state, grads)
    close(scheduled(np.float32(rates))[0], params)
    chex.assert_tree_all_finite(scheduled(np.float32([0, 0.05, 0.1, 0.1])))


@each("multiply", [False, True])
def test_ftrl_rests_at_rate_zero(multiply):
    tx = ja.ftrl(0.0, l1=0.1, l2_shrinkage=0.2, multiply_linear_by_lr=multiply)
    params, state = step(tx, START, tx.init(START), FEW[0])
    chex.assert_trees_all_equal((params, state[1:]), (START, tx.init(START)[1:]))


@pytest.mark.thorough
@every_variant
def test_inject_hyperparams_without_static_args(optimizer):
    tx = optax.inject_hyperparams(optimizer.factory)(0.5, **optimizer.ours)
    params, state = START, tx.init(START)
    state.hyperparams["learning_rate"] = jnp.float32(0.01)
    params, _ = jax.jit(step, static_argnums=0)(tx, params, state, FEW[0])
    close(params, stepped(optimizer(), FEW[:1]))


@pytest.mark.thorough
@every
def test_vmap_over_learning_rates(optimizer):
    swept = jax.vmap(lambda rate: trained(optimizer(rate)))(jnp.array([0.5, 0.01]))
    close(swept[1], stepped(optimizer()))


@every_variant
@pytest.mark.slow
def test_derivatives_match_finite_differences(optimizer):
    @jax.jit
    @jax.value_and_grad
    def final(point):
        rate, params, gradients = point
        return train(optimizer(rate), params, gradients)[0].sum()

    with jax.enable_x64():
        point = np.float64(0.1), *(np.float64(x[..., -1]) for x in (GRADIENTS[5], FEW))
        for i, slope in enumerate(map(np.asarray, final(point)[1])):
            direction = np.cos(np.arange(slope.size)).reshape(slope.shape)
            ahead, behind = (
                final((*point[:i], point[i] + h * direction, *point[i + 1 :]))[0]
                for h in (1e-6, -1e-6)
            )
            numeric = (ahead - behind) / 2e-6
            np.testing.assert_allclose((slope * direction).sum(), numeric, rtol=1e-5, atol=1e-8)


@pytest.mark.thorough
@every_variant
def test_derivatives_are_finite_at_zero_gradient(optimizer):
    def final(rate, params, gradients):
        return stepped(optimizer(rate), gradients, params).sum()

    chex.assert_tree_all_finite(jax.jit(jax.grad(final, (0, 1, 2)))(0.1, START, 0 * FEW))


@every
def test_none_gradient_leaves_its_slots_alone(optimizer):
    tx, params = optimizer(), {"a": START, "b": START}
    updates, state = tx.update({"a": None, "b": FEW[0]}, tx.init(params), params)
    assert updates["a"] is None
    close(START + updates["b"], stepped(optimizer(), FEW[:1]))
    for new, old in zip(state[1:], tx.init(params)[1:], strict=True):
        chex.assert_trees_all_equal(new and new["a"], old and old["a"])


@pytest.mark.thorough
@every
def test_donated_steps_keep_dtypes_and_trace_once(optimizer):
    tx = optimizer(optax.linear_schedule(jnp.float32(0.1), 0.01, 10))
    params = {x: jnp.ones(3, x) for x in ("bfloat16", "float16", "float32")}
    state, grads = tx.init(params), jax.tree.map(jnp.ones_like, params)
    before = jax.eval_shape(lambda: (params, state))
    chex.clear_trace_counter()
    traced = chex.assert_max_traces(lambda *arguments: step(tx, *arguments), 1)
    donating = jax.jit(traced, donate_argnums=(0, 1))
    for _ in range(3):
        params, state = donating(params, state, grads)
    chex.assert_trees_all_equal_shapes_and_dtypes((params, state), before)
    assert state.count == 3


@each("optimizer", [x for x in WITNESSED if not x.ours and takes(x, "state_dtype")], ids=str)
def test_state_dtype_keeps_slots_in_full_precision(optimizer):
    params, gradients = jnp.zeros((4, 4), jnp.bfloat16), FEW[:1].astype(jnp.bfloat16)
    half, state = train(optimizer(state_dtype=jnp.float32), params, gradients)
    tx, params = optimizer(), jnp.float32(params)
    _, expected = step(tx, params, tx.init(params), jnp.float32(gradients[0]))
    assert half.dtype == jnp.bfloat16
    chex.assert_trees_all_equal_dtypes(state, expected)
    close(state, expected)


def test_small_half_precision_step_is_not_lost():
    tx, one = ja.add_sign(1e-3), jnp.ones((), jnp.bfloat16)
    assert tx.update(one, tx.init(one))[0] == jnp.bfloat16(-2e-3)


@pytest.mark.thorough
@every
def test_exports_for_every_platform(optimizer):
    tx = optimizer()
    function = jax.jit(lambda params, grads: step(tx, params, tx.init(params), grads)[0])
    exported = jax.export.export(function, platforms=["cpu", "cuda", "tpu"])(START, FEW[0])
    close(exported.call(START, FEW[0]), stepped(optimizer(), FEW[:1]))


@each("name", ["add_sign", "power_sign"])
def test_scale_by_form_is_the_optimizer_without_its_rate(name):
    options = {"beta": 0.5, "sign_decay": ja.linear_sign_decay(3)}
    tx = optax.chain(getattr(ja, f"scale_by_{name}")(**options), optax.scale_by_learning_rate(0.1))
    close(trained(tx), stepped(getattr(ja, name)(0.1, **options)))


def descended(tx, start, steps=20):
    """Where `tx` takes `start` on `abs(z) ** 2`, given the conjugate of JAX's gradient."""

    def descend(both, _):
        grad = jax.grad(lambda z: abs(z) ** 2)(both[0]).conj()
        return ja.apply_gradients(tx, grad, both[1], both[0]), None

    return jax.lax.scan(descend, (start, tx.init(start)), length=steps)[0][0]


ON_COMPLEX = {
    "adam": ja.adam(0.05),
    "nesterov with decay": ja.with_weight_decay(ja.adam(0.05, nesterov=True), 0.1),
    "adagrad": ja.adagrad(0.3),
    "adadelta": ja.adadelta(1.0, eps=1e-3),
    "centered rmsprop": ja.rmsprop(0.02, momentum=0.5, centered=True),
}


@pytest.mark.thorough
@each("name", ON_COMPLEX)
def test_a_complex_parameter_descends_as_a_real_one_of_its_size_does(name):
    size = descended(ON_COMPLEX[name], jnp.float32(2))
    assert abs(size) < 1.5
    z = descended(ON_COMPLEX[name], jnp.complex64(1.2 + 1.6j))
    np.testing.assert_allclose(z, (0.6 + 0.8j) * complex(size), 1e-4)


def test_adam_converges_on_a_complex_parameter():
    assert abs(descended(ja.adam(0.05), jnp.complex64(1 + 2j), 300)) < 1e-5


@each("optimizer", ALL, ids=str)
def test_complex_parameters_are_taken_or_refused_with_a_remedy(optimizer):
    tx, z = optimizer(), jnp.ones(2, jnp.complex64)
    takes = {
        "gradient_descent",
        "momentum",
        "keras_momentum",
        "adagrad",
        "adadelta",
        "rmsprop",
        "adam",
    }
    if optimizer.name not in takes or "amsgrad" in optimizer.ours:
        with pytest.raises(TypeError, match=r"must be real .*split_real_and_imaginary"):
            tx.update(z, tx.init(z), z)
        tx = optax.contrib.split_real_and_imaginary(tx)
    assert jax.eval_shape(lambda: tx.update(z, tx.init(z), z))[0].dtype == z.dtype


def test_a_converted_optimizer_squares_a_complex_gradient_as_tensorflow_does():
    settings = {"learning_rate": 1.0, "initial_accumulator_value": 3.0, "epsilon": 0.0}
    tx = ja.from_keras_config({"class_name": "Adagrad", "config": settings})
    params, _ = train(tx, jnp.complex64(0), jnp.complex64([2j]) * 2**-0.5)
    np.testing.assert_allclose(params, -(2**0.5) * 1j, rtol=1e-6)  # accum = 3 + g * g = 1
