"""The table of ops that every comparison and sweep runs on, and how to drive an op for many steps.

Operands are multiples of 1/64 from a frozen generator, so that any NumPy draws the same.
"""

import inspect
import re
from dataclasses import dataclass, field
from functools import cached_property

import jax.numpy as jnp
import numpy as np

import jaxapply as ja

STEPS = 12
SHAPE = (6, 3)
HALVES = (np.float16, jnp.bfloat16)
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

PENALTIES = {"l1": 0.3, "l2": 0.2}
FTRL = {"lr": 0.3, **PENALTIES, "lr_power": -0.5}
FTRL_VARIANTS = [{"lr_power": power} for power in (0.0, -0.3, -1.0)] + [
    {"multiply_linear_by_lr": True},
    {"multiply_linear_by_lr": True, "lr_power": -0.3},
]
MOMENTUM = {"lr": 0.1, "momentum": 0.9}
RMS = {**MOMENTUM, "rho": 0.8, "epsilon": 0.01}
ADA_MAX = {"beta1_power": 0.81, "lr": 0.1, "beta1": 0.9, "beta2": 0.99, "epsilon": 0.01}
ADAM = {**ADA_MAX, "beta2_power": 0.98}
SIGN = {"lr": 0.1, "sign_decay": 0.7, "beta": 0.6}

# TensorFlow's name: hyperparameters, variants of them, and whether complex variables work.
TRAINING = {
    "GradientDescent": ({"alpha": 0.1}, [], True),
    "ProximalGradientDescent": ({"alpha": 0.3, **PENALTIES}, [{"l1": 0.0}, {"l1": -1.0}], False),
    "Momentum": (MOMENTUM, [{"use_nesterov": True}], True),
    "KerasMomentum": (MOMENTUM, [{"use_nesterov": True}], True),
    "Adagrad": ({"lr": 0.1}, [{"update_slots": False}], True),
    "AdagradV2": ({"lr": 0.1, "epsilon": 0.01}, [{"update_slots": False}], True),
    "ProximalAdagrad": ({"lr": 0.3, **PENALTIES}, [{"l1": 0.0}], False),
    "AdagradDA": ({"lr": 0.3, **PENALTIES, "global_step": 3}, [{"l1": 0.0}], False),
    "Adadelta": ({"lr": 0.5, "rho": 0.8, "epsilon": 0.01}, [{"rho": 0.0}], True),
    "RMSProp": (RMS, [], True),
    "CenteredRMSProp": (RMS, [], True),
    "Ftrl": (FTRL, FTRL_VARIANTS, False),
    "FtrlV2": ({**FTRL, "l2_shrinkage": 0.1}, FTRL_VARIANTS, False),
    "Adam": (ADAM, [{"use_nesterov": True}], True),
    "AdamWithAmsgrad": (ADAM, [], False),
    "AdaMax": (ADA_MAX, [], False),
    "AddSign": ({**SIGN, "alpha": 1.1}, [], False),
    "PowerSign": ({**SIGN, "logbase": 0.8}, [], False),
}
DENSE_ONLY = {"GradientDescent", "Adam", "AdamWithAmsgrad", "AdaMax", "AddSign", "PowerSign"}
NOT_SLOTS = {"grad", "delta", "indices", "value", "updates"}
SQUARES = {"accum", "accum_update", "gradient_squared_accumulator", "ms", "v", "vhat"}


@dataclass(frozen=True)
class Case:
    """One op, by the name of its resource form, with one choice of its scalars and attrs."""

    name: str
    pure: object
    settings: dict = field(default_factory=dict)
    complex: bool = True
    label: str = ""

    def __str__(self):
        return self.name.removeprefix("Resource") + self.label

    @cached_property
    def arguments(self):
        parameters = inspect.signature(self.pure).parameters.values()
        return [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]

    @property
    def state_names(self):
        return [x for x in self.arguments if x not in self.settings and x not in NOT_SLOTS]

    def state(self, dtype=np.float32, shape=SHAPE):
        random = np.random.RandomState(0)
        return {
            name: draw(random, shape, dtype) + np.asarray(4 * (name in SQUARES), dtype)
            for name in self.state_names
        }

    def operands(self, step=0, dtype=np.float32, shape=SHAPE):
        """The gradient or update of a step. Indices repeat on even steps and miss the last row."""
        random, result = np.random.RandomState(1 + step), {}
        if "indices" in self.arguments:
            ids = random.permutation(shape[0] - 1)[:4]
            ids = ids if step % 2 else ids[[0, 1, 0, 0]]
            if "Nd" in self.name:
                result["indices"], shape = np.stack([ids, ids % 3], -1), (len(ids), *shape[2:])
            else:
                result["indices"], shape = ids, (len(ids), *shape[1:])
        value = draw(random, shape, dtype)
        if self.name.endswith(("Mul", "Div")):  # Never 0, and near 1 so that products stay small.
            whole = np.dtype(dtype).kind in "iu"
            value = random.choice([-2, -1, 1, 1, 1] if whole else [-1.25, 0.75, 1.125], shape)
            value = value.astype(dtype)
        (name,) = NOT_SLOTS.intersection(self.arguments) - {"indices"}
        return {**result, name: value}

    def step(self, state, operands, **overrides):
        """The pure op's new state, by name."""
        new = self.pure(**state, **operands, **self.settings | overrides)
        return dict(zip(self.state_names, new if len(state) > 1 else [new], strict=True))

    def raw_keywords(self, module, state, name=None):
        """The state under the names that `module`'s raw op gives it."""
        first = next(iter(inspect.signature(getattr(module, name or self.name)).parameters))
        return {first if x == self.state_names[0] else x: state[x] for x in self.state_names}


def draw(random, shape, dtype):
    real, imaginary = random.randint(-100, 100, (2, *shape))
    kind = np.dtype(dtype).kind
    if kind in "biu":
        return np.asarray(real > 0 if kind == "b" else real).astype(dtype)
    return np.asarray((real + 0.25j * imaginary) / 64 if kind == "c" else real / 64).astype(dtype)


def pure_op(name):
    words = re.findall(r"RMS|DA|[A-Z][a-z0-9]*", name.removeprefix("Resource"))
    return getattr(ja, "_".join(words).lower().removesuffix("_variable_op"))


def _training(prefix, families):
    for family in families:
        settings, variants, takes_complex = TRAINING[family]
        for variant in [{}, *variants]:
            label = "".join(f",{key}={value}" for key, value in variant.items())
            name = prefix + family
            yield Case(name, pure_op(name), settings | variant, takes_complex, label)


DENSE = list(_training("ResourceApply", TRAINING))
SPARSE = list(_training("ResourceSparseApply", [x for x in TRAINING if x not in DENSE_ONLY]))
STATE = [
    Case(name, pure_op(name), complex=not name.endswith(("Min", "Max")))
    for name in (
        *(f"Assign{how}VariableOp" for how in ("", "Add", "Sub")),
        *(f"ResourceScatter{how}" for how in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max")),
        *(f"ResourceScatterNd{how}" for how in ("Update", "Add", "Sub", "Min", "Max")),
    )
]
ALL = DENSE + SPARSE + STATE


def plain(cases):
    """One case for each op."""
    return [case for case in cases if not case.label]


def dtypes(case):
    """The dtypes to compare with TensorFlow in. Half types are compared with its float32."""
    result = ["float32", "float64"] + ["complex64", "complex128"] * case.complex
    if case in STATE:
        result += INTEGERS + ["bool"] * bool(re.search("NdAdd|NdSub|Update|AssignVar", case.name))
    return result


def run(case, dtype, step, shape=SHAPE):
    """The states after each of `STEPS` calls of `step(state, operands)`, as one array."""
    state, history = case.state(dtype, shape), []
    for i in range(STEPS):
        state = step(state, case.operands(i, dtype, shape))
        history.append([np.asarray(x) for x in state.values()])
    return np.array(history)


def assert_close(actual, expected):
    """Equal to TensorFlow's result within rounding: exactly, for integers."""
    assert np.asarray(actual).dtype == expected.dtype
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        tolerance = 1e-12 if np.finfo(expected.dtype).bits == 64 else 1e-5
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False)
