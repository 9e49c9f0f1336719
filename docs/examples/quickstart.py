"""Trains word embeddings with `optax.adamw`, under `jax.jit` and under `ja.jit`.

The text is the docstrings of Python's standard library. As in fastText, a word's vector is the mean
of the rows to which its character n-grams hash, so even a misspelt word has one.
"""

import ast
import re
import sysconfig
import time
import warnings
import zlib
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxapply as ja

ROWS, WIDTH, GRAMS = 2**20, 32, 16
BATCH, WINDOW = 256, 4
COMPARED_STEPS, STEPS = 100, 4000


def docstrings():
    """Parses the library's files, without importing them."""
    root = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings"}
    packages = (x for x in root.iterdir() if x.is_dir() and x.name not in skipped)
    for path in sorted([*root.glob("*.py"), *(y for x in packages for y in x.rglob("*.py"))]):
        if skipped.isdisjoint(path.relative_to(root).parts):
            with warnings.catch_warnings(action="ignore"):  # They are about the library's code.
                nodes = [ast.parse(path.read_bytes())]
            for node in nodes:
                yield ast.get_docstring(node) or ""
                nodes += [x for x in node.body if isinstance(x, (ast.ClassDef, ast.FunctionDef))]


def rows_of(word):
    """The rows of the whole word and of its n-grams, repeated or cut to a fixed number."""
    word = f"<{word}>"
    grams = [word] + [word[i : i + n] for n in (5, 4) for i in range(len(word) - n + 1)]
    return np.resize(np.int32([zlib.crc32(x.encode()) % ROWS for x in grams]), GRAMS)


def read():
    """The vocabulary, commonest word first, and every stretch of the text as numbers of words."""
    text = re.findall("[a-z]{2,}", " ".join(dict.fromkeys(docstrings())).lower())
    counts = {word: count for word, count in Counter(text).most_common() if count >= 3}
    numbers = {word: i for i, word in enumerate(counts)}
    chances = np.random.default_rng(0).random(len(text))
    # As in word2vec, most copies of the commonest words are dropped.
    pairs = zip(text, chances, strict=True)
    kept = [numbers[x] for x, chance in pairs if x in counts and chance**2 * counts[x] < 100]
    return list(counts), np.lib.stride_tricks.sliding_window_view(np.int32(kept), 2 * WINDOW + 1)


def examples(stretches, grams):
    """The rows of each stretch's middle word, and the words around it."""
    return grams[stretches[..., WINDOW]], np.delete(stretches, WINDOW, axis=-1)


def init(vocabulary):
    table = 0.05 * jax.random.normal(jax.random.key(0), (ROWS, WIDTH))
    return {"grams": table, "contexts": jnp.zeros((len(vocabulary), WIDTH))}


def loss(params, batch):
    """Each word must pick its own context from those of the batch."""
    grams, around = batch
    scores = params["grams"][grams].mean(axis=1) @ params["contexts"][around].mean(axis=1).T
    return -jnp.diag(jax.nn.log_softmax(scores)).mean()


tx = optax.adamw(optax.cosine_decay_schedule(0.01, STEPS), weight_decay=0.1)


def dense_step(params, opt_state, batch):
    """An ordinary step, with nothing from jaxapply in it."""
    updates, opt_state = tx.update(jax.grad(loss)(params, batch), opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def train(step, params, batches, sample, evaluate_every):
    """An ordinary loop. Returns the weights, and the mean time of the steps after the first."""
    opt_state, seconds = tx.init(params), []
    for number, batch in enumerate(batches, 1):
        start = time.perf_counter()
        params, opt_state = jax.block_until_ready(step(params, opt_state, batch))
        seconds.append(time.perf_counter() - start)
        if number % evaluate_every == 0:  # Plain code reads the table in the middle of the run.
            print(f"  step {number}: loss {loss(params, sample):.4f}", flush=True)
    return params, np.mean(seconds[1:])


def main():
    print("Reading the standard library's docstrings", flush=True)
    vocabulary, stretches = read()
    grams = np.stack([rows_of(word) for word in vocabulary])
    print(f"  {len(vocabulary):,} words use {len(np.unique(grams)):,} of the {ROWS:,} rows")
    sample = examples(np.random.default_rng(1).choice(stretches, BATCH), grams)

    def run(step, steps, evaluate_every):
        rng = np.random.default_rng(0)  # Every run has the same batches.
        batches = (examples(rng.choice(stretches, BATCH), grams) for _ in range(steps))
        return train(step, init(vocabulary), batches, sample, evaluate_every)

    plain_step = jax.jit(dense_step, donate_argnums=(0, 1))
    row_step = ja.jit(dense_step, donate_argnums=(0, 1))

    print(f"{COMPARED_STEPS} steps of optax.adamw under jax.jit", flush=True)
    dense, slow = run(plain_step, COMPARED_STEPS, COMPARED_STEPS // 2)
    print(f"  {1000 * slow:.2f} ms a step")

    print("The same steps under ja.jit", flush=True)
    params, quick = run(row_step, COMPARED_STEPS, COMPARED_STEPS // 2)
    print(f"  {1000 * quick:.2f} ms a step, which is {slow / quick:.0f} times as fast")
    apart = jnp.linalg.norm(dense["grams"] - params["grams"])
    moved = jnp.linalg.norm(dense["grams"] - init(vocabulary)["grams"])
    print(f"  the tables differ by {apart / moved:.1e} of the distance that they moved")

    print(f"A whole run of {STEPS:,} steps under ja.jit", flush=True)
    params, _ = run(row_step, STEPS, STEPS // 4)

    print("Nearest neighbours")
    table, common = np.asarray(params["grams"]), vocabulary[:2000]
    vectors = table[grams[: len(common)]].mean(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for word in "socket", "thread", "month", "integer", "color", "directry":
        order = np.argsort(-vectors @ table[rows_of(word)].mean(axis=0))
        print(f"  {word}:", ", ".join([common[i] for i in order if common[i] != word][:6]))


if __name__ == "__main__":
    main()
