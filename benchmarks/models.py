"""Three models in plain JAX, each with its loss and some batches."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .problems import HEIGHTS, ids_in
from .race import settings, values


@dataclass
class Model:
    """`loss(params, *batch)` is a scalar. Each contender copies the NumPy arrays in `params`."""

    params: Any
    loss: Callable
    batches: list


def _layer(inputs, outputs, seed):
    return values((inputs, outputs), seed=seed) / np.float32(inputs**0.5), values(outputs) / 100


def _layers(*widths):
    return [_layer(*pair, seed) for seed, pair in enumerate(pairwise(widths))]


def _linear(layer, x):
    return x @ layer[0] + layer[1]


def mlp(depth, width, examples=16):
    """A residual MLP. With so few examples, its step is mostly its optimizer."""
    width = settings.size(width)

    def loss(layers, x, y):
        for layer in layers:
            x = x + jnp.tanh(_linear(layer, x)) / depth
        return jnp.square(x - y).mean()

    batches = np.random.default_rng(0).standard_normal((16, 2, examples, width), np.float32)
    return Model(_layers(*[width] * (depth + 1)), loss, [tuple(x) for x in batches])


def transformer(depth=4, width=256, heads=4, words=4096, sentences=4, length=32):
    """A causal language model, whose embedding also scores the next word."""
    width, words = settings.size(width), settings.size(words)

    def normed(scale, x):
        return jax.nn.standardize(x) * scale

    def attended(block, x):
        mixed = _linear(block["in"], x).reshape(*x.shape[:2], 3 * heads, -1)
        x = jax.nn.dot_product_attention(*jnp.split(mixed, 3, axis=2), is_causal=True)
        return _linear(block["out"], x.reshape(*x.shape[:2], width))

    def loss(params, tokens):
        x = params["words"][tokens[:, :-1]] + params["places"]
        for block in params["blocks"]:
            x += attended(block, normed(block["scales"][0], x))
            hidden = jax.nn.gelu(_linear(block["up"], normed(block["scales"][1], x)))
            x += _linear(block["down"], hidden)
        scores = jax.nn.standardize(x) @ params["words"].T
        return optax.softmax_cross_entropy_with_integer_labels(scores, tokens[:, 1:]).mean()

    def block(seed):
        shapes = {"in": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        layers = {name: _layer(m * width, n * width, seed) for name, (m, n) in shapes.items()}
        return layers | {"scales": [np.ones(width, np.float32)] * 2}

    params = {
        "words": values((words, width)) / 50,
        "places": values((length, width), seed=1) / 50,
        "blocks": [block(seed) for seed in range(depth)],
    }
    tokens = np.random.default_rng(0).integers(words, size=(16, sentences, length + 1))
    return Model(params, loss, [(np.int32(x),) for x in tokens])


def dlrm(width=16, examples=512):
    """Predicts a click from 13 numbers and an id in each of 26 tables, by their dot products."""
    heights, examples = [settings.size(n) for n in HEIGHTS], settings.size(examples)
    pairs = np.triu_indices(len(heights) + 1, 1)

    def through(layers, x):
        for layer in layers[:-1]:
            x = jax.nn.relu(_linear(layer, x))
        return _linear(layers[-1], x)

    def loss(params, numbers, ids, clicks):
        bottom = through(params["bottom"], numbers)
        rows = [table[own] for table, own in zip(params["tables"], ids, strict=True)]
        features = jnp.stack([bottom, *rows], axis=1)
        products = (features @ features.mT)[:, *pairs]
        logits = through(params["top"], jnp.hstack([bottom, products]))[:, 0]
        return optax.sigmoid_binary_cross_entropy(logits, clicks).mean()

    params = {
        "bottom": _layers(13, 512, 256, 64, width),
        "tables": [values((n, width), seed=i) / 10 for i, n in enumerate(heights)],
        "top": _layers(width + len(pairs[0]), 512, 256, 1),
    }
    random = np.random.default_rng(0)
    numbers = random.standard_normal((64, examples, 13), np.float32)
    ids = np.stack([ids_in(n, (64, examples), "Zipf") for n in heights], axis=1)
    clicks = np.float32(random.random((64, examples)) < 0.25)
    return Model(params, loss, list(zip(numbers, ids, clicks, strict=True)))
