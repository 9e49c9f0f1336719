"""Fits a photograph with a multi-resolution hash grid, under `jax.jit` and under `ja.jit`.

As in Instant-NGP (Müller and others, 2022), each level of the grid has a table of features, and a
point mixes those at the corners of its cell. The levels are one array, trained with `optax.adam`.
The picture that this saves has the photograph on the left and the fit on the right.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image
from sklearn.datasets import load_sample_image

import jaxapply as ja

LEVELS, ROWS, FEATURES, HIDDEN = 16, 2**19, 2, 32
CELLS = np.geomspace(16, 640, LEVELS, dtype=np.float32)  # Along each side, at each level.
CORNERS = np.uint32([[0, 0], [0, 1], [1, 0], [1, 1]])
BATCH, COMPARED_STEPS, STEPS = 1024, 50, 1500


def encode(table, cells, points):
    """The features of some points in the unit square, at one level."""
    scaled = points * cells
    corners = scaled.astype(jnp.uint32)[:, None] + CORNERS[None]
    ids = (corners[..., 0] ^ (corners[..., 1] * np.uint32(2654435761))) % ROWS
    weights = (1 - jnp.abs(scaled[:, None] - corners)).prod(axis=-1, keepdims=True)
    return (table[ids] * weights).sum(axis=1)


def colours(params, points):
    features = jax.vmap(encode, (0, 0, None), 1)(params["grid"], CELLS, points)
    hidden = jax.nn.relu(features.reshape(len(points), -1) @ params["first"])
    return jax.nn.sigmoid(hidden @ params["last"])


def init():
    keys, layer = jax.random.split(jax.random.key(0), 3), jax.nn.initializers.he_normal()
    return {
        "grid": jax.random.uniform(keys[0], (LEVELS, ROWS, FEATURES), minval=-1e-4, maxval=1e-4),
        "first": layer(keys[1], (LEVELS * FEATURES, HIDDEN)),
        "last": layer(keys[2], (HIDDEN, 3)),
    }


tx = optax.adam(optax.cosine_decay_schedule(0.02, STEPS), b2=0.99)


def dense_step(params, opt_state, points, targets):
    """An ordinary step, with nothing from jaxapply in it."""
    grads = jax.grad(lambda x: jnp.square(colours(x, points) - targets).mean())(params)
    updates, opt_state = tx.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state


def train(jit, steps, points, targets):
    """Returns the weights, and the mean time of the steps after the first."""
    step, params, seconds = jit(dense_step, donate_argnums=(0, 1)), init(), []
    opt_state = tx.init(params)
    for batch in np.random.default_rng(0).integers(len(points), size=(steps, BATCH)):
        start = time.perf_counter()
        params, opt_state = step(params, opt_state, points[batch], targets[batch])
        jax.block_until_ready(params)
        seconds.append(time.perf_counter() - start)
    return params, np.mean(seconds[1:])


def main(path):
    photograph = load_sample_image("china.jpg")  # By danielbuechele, under CC BY 2.0.
    pixels = np.indices(photograph.shape[:2]).reshape(2, -1).T
    points = np.float32((pixels + 0.5) / max(photograph.shape))
    targets = np.float32(photograph.reshape(-1, 3) / 255)

    def fit(params):
        picture = np.asarray(jax.jit(colours)(params, points))
        error = np.square(picture - targets).mean()
        print(f"  PSNR {-10 * np.log10(error):.2f} dB", flush=True)
        return np.uint8(255 * picture.reshape(photograph.shape))

    print(f"{COMPARED_STEPS} steps under jax.jit", flush=True)
    params, slow = train(jax.jit, COMPARED_STEPS, points, targets)
    print(f"  {1000 * slow:.2f} ms a step")
    fit(params)

    print("The same steps under ja.jit", flush=True)
    params, quick = train(ja.jit, COMPARED_STEPS, points, targets)
    print(f"  {1000 * quick:.2f} ms a step, which is {slow / quick:.1f} times as fast")
    fit(params)

    print(f"A whole run of {STEPS:,} steps under ja.jit", flush=True)
    params, _ = train(ja.jit, STEPS, points, targets)
    Image.fromarray(np.hstack([photograph, fit(params)])).save(path)
    print(f"  saved the photograph and the fit in {path}")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "hash_grid.jpg")
