"""Every transform of `optax` and `optax.contrib`, built for a small model."""

import inspect
import warnings
from functools import partial

import jax
import numpy as np
import optax
from optax import contrib

HEIGHT, RANDOM = 12, np.random.RandomState(0)
SHAPES = {"dense": (3,), "embedding": (HEIGHT, 3)}
PARAMS = {name: np.float32(RANDOM.normal(size=shape)) for name, shape in SHAPES.items()}


def is_factory(name, x):
    """By its annotation, apart from a few that have none."""
    if name[0] != "_" and (inspect.isfunction(x) or isinstance(x, partial)):
        return name in UNMARKED or "Transformation" in str(inspect.signature(x).return_annotation)
    return x is optax.MultiSteps


UNMARKED = {"dog", "dowg", "hutchinson_estimator_diag_hessian", "monitor", "scale_by_factored_rms"}
FACTORIES = {
    name: x for m in (optax, contrib) for name, x in vars(m).items() if is_factory(name, x)
}
ADAM = optax.adam(0.1)
NUMBERS = ["learning_rate", "step_size", "clipping", "max_delta", "threshold", "max_norm", "eta"]
NUMBERS += ["decay", "gamma", "l2_norm_clip", "noise_multiplier", "slow_step_size"]
COUNTS = ["every_k_schedule", "max_consecutive_errors", "sync_period"]
COUNTS += ["max_backtracking_steps", "max_linesearch_steps"]
# What to pass for a factory's required arguments, by name.
REQUIRED = {
    **dict.fromkeys(NUMBERS, 0.1),
    **dict.fromkeys(COUNTS, 2),
    **dict.fromkeys(["inner", "tx", "opt", "optimizer", "base_optimizer", "fast_optimizer"], ADAM),
    **{key: {name: name == "embedding" for name in SHAPES} for key in ("mask", "freeze_mask")},
    "adv_optimizer": optax.chain(contrib.normalize(), optax.sgd(0.1)),
    "f": lambda updates, params: updates,
    "inner_factory": optax.adamw,
    "measure": lambda updates: updates,
    "measure_name": "updates",
    "measures": {"norm": optax.tree.norm},
    "param_labels": {name: name for name in SHAPES},
    "should_transform_fn": lambda step, **_: step % 2 == 0,
    "step_size_fn": optax.linear_schedule(0.1, 0.2, 3),
    "transforms": dict.fromkeys(SHAPES, ADAM),
}
MATRICES = partial(jax.tree.map, lambda _: contrib.MuonDimensionNumbers())
SPECIAL = {
    "adadelta": lambda f: f(0.1),
    "add_decayed_weights": lambda f: f(0.1),
    "apply_every": lambda f: f(2),
    "chain": lambda f: f(optax.clip(0.1), ADAM),
    "inject_hyperparams": lambda f: f(optax.adamw)(0.1),
    "inject_stateful_hyperparams": lambda f: f(optax.adamw)(0.1),
    "named_chain": lambda f: f(("adam", ADAM)),
    "prodigy": lambda f: f(estim_lr_coef=1e3),  # So that its estimate moves within a few steps.
    "scale_by_muon": lambda f: optax.masked(f(weight_dimension_numbers=MATRICES), REQUIRED["mask"]),
    "snapshot": lambda f: f("norm", optax.tree.norm),
}
NEED_THE_VALUE = {"momo", "momo_adam", "polyak_sgd", "reduce_on_plateau", "scale_by_polyak"}
NEED_THE_LOSS = {"hutchinson_estimator_diag_hessian", "sophia"}
LINE_SEARCHES = {"scale_by_backtracking_linesearch", "scale_by_zoom_linesearch"}
PER_EXAMPLE = {"differentially_private_aggregate", "dpsgd"}


def build(name):
    with warnings.catch_warnings(action="ignore"):  # Some are deprecated, or ask for a key.
        if name in SPECIAL:
            return SPECIAL[name](FACTORIES[name])
        parameters = inspect.signature(FACTORIES[name]).parameters.values()
        required = {x.name: REQUIRED[x.name] for x in parameters if x.default is x.empty}
        return FACTORIES[name](**required)
