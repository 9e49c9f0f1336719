"""Whole models as contenders: the DLRM in PyTorch, and a table in Keras, if they are installed."""

import importlib.util
import itertools

import numpy as np

from .peers import cycling, fbgemm, fbgemm_tables, tensor, torch
from .race import Contender, settings

HAS_KERAS = importlib.util.find_spec("keras") is not None


def dlrm(model, learning_rate, accumulator):
    """`models.dlrm` with Adagrad: FBGEMM's for the tables, and PyTorch's fused one for the rest."""
    if not fbgemm:
        return None
    tables = model.params["tables"]
    embedding = fbgemm_tables("EXACT_ADAGRAD", tables, learning_rate, accumulator)
    bottom, top = (
        [[tensor(x).requires_grad_() for x in layer] for layer in model.params[part]]
        for part in ("bottom", "top")
    )
    weights = [x for layer in (*bottom, *top) for x in layer]
    optimizer = torch.optim.Adagrad(
        weights, learning_rate, initial_accumulator_value=accumulator, fused=True
    )
    pairs = torch.triu_indices(len(tables) + 1, len(tables) + 1, 1)
    offsets = torch.arange(model.batches[0][1].size + 1)  # Each bag has one row.

    def through(layers, x):
        for weight, bias in layers[:-1]:
            x = torch.addmm(bias, x, weight).relu()
        weight, bias = layers[-1]
        return torch.addmm(bias, x, weight)

    def step(numbers, ids, clicks):
        optimizer.zero_grad()
        dense = through(bottom, numbers)
        features = torch.hstack([dense, embedding(ids, offsets)]).unflatten(1, (-1, dense.shape[1]))
        products = (features @ features.mT)[:, *pairs]
        logits = through(top, torch.hstack([dense, products]))[:, 0]
        torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks).backward()
        optimizer.step()

    batches = [
        (tensor(numbers), tensor(np.int64(ids).ravel()), tensor(clicks))
        for numbers, ids, clicks in model.batches
    ]
    return cycling(step, batches, weights[0].detach().numpy)


def keras_fit(problem, steps, prepare=lambda model: model):
    """A `fit` of so many steps of Adam, on the problem's table under one dense layer.

    The first `fit` has two steps for every contender, so that their results can be compared.
    """
    import keras

    keras.utils.set_random_seed(0)
    ids = keras.Input((), dtype="int32")
    rows = keras.layers.Embedding(*problem.shapes[0], embeddings_initializer="ones")(ids)
    model = keras.Model(ids, keras.layers.Dense(1)(rows))
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model = prepare(model)
    steps = min(steps, settings.size(steps))
    batch_size, x = len(problem.target), np.concatenate(problem.batches[:steps])
    y, lengths = np.float32(x % 3), itertools.chain([2], itertools.repeat(steps))

    def fit():
        count = next(lengths) * batch_size
        model.fit(x[:count], y[:count], batch_size, verbose=0, shuffle=False)

    return Contender(fit, model.weights[0].numpy, steps=steps)
