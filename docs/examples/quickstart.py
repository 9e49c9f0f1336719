"""Trains word embeddings with `optax.adamw`, and compares the step with and without `ja.sparse`.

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
STEPS, CALLS = 100, 40  # Each call scans this many steps.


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


tx = optax.adamw(optax.cosine_decay_schedule(0.01, STEPS * CALLS), weight_decay=0.1)


def train(state, batches):
    """Ordinary dense steps, with nothing from jaxapply in them."""

    def step(state, batch):
        params, opt_state = state
        value, grads = jax.value_and_grad(loss)(params, batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), value

    return jax.lax.scan(step, state, batches)


def timed(name, function, vocabulary, batches):
    """Compiles `function` and calls it once. Returns it, the new state and the call's time."""
    params = init(vocabulary)
    state = jax.block_until_ready((params, tx.init(params)))
    compiled = jax.jit(function, donate_argnums=0).lower(state, batches).compile()
    start = time.perf_counter()
    state, _ = jax.block_until_ready(compiled(state, batches))
    seconds = time.perf_counter() - start
    print(f"  {name:<17}{1000 * seconds / STEPS:7.2f} ms a step", flush=True)
    return compiled, state, seconds


def main():
    print("Reading the standard library's docstrings", flush=True)
    vocabulary, stretches = read()
    grams, rng = np.stack([rows_of(word) for word in vocabulary]), np.random.default_rng(0)
    print(f"  {len(vocabulary):,} words use {len(np.unique(grams)):,} of the {ROWS:,} rows")

    def draw():
        return examples(rng.choice(stretches, (STEPS, BATCH)), grams)

    print(f"Taking the same {STEPS} steps of optax.adamw twice", flush=True)
    batches = draw()
    _, (dense, _), slow = timed("train", train, vocabulary, batches)
    on_rows, state, quick = timed("ja.sparse(train)", ja.sparse(train), vocabulary, batches)
    apart = jnp.linalg.norm(dense["grams"] - state[0]["grams"])
    moved = jnp.linalg.norm(dense["grams"] - init(vocabulary)["grams"])
    print(f"  {slow / quick:.0f} times as fast")
    print(f"  the tables differ by {apart / moved:.1e} of the distance that they moved")

    print("Training on with ja.sparse", flush=True)
    for call in range(2, CALLS + 1):
        state, losses = on_rows(state, draw())
        if call % 10 == 0:
            print(f"  step {call * STEPS}: loss {losses.mean():.3f}", flush=True)

    print("Nearest neighbours")
    table, common = np.asarray(state[0]["grams"]), vocabulary[:2000]
    vectors = table[grams[: len(common)]].mean(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for word in "socket", "thread", "month", "integer", "color", "directry":
        order = np.argsort(-vectors @ table[rows_of(word)].mean(axis=0))
        print(f"  {word}:", ", ".join([common[i] for i in order if common[i] != word][:6]))


if __name__ == "__main__":
    main()
