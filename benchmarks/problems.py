"""Tables, batches of ids, and the training steps that a user would write for them."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxapply as ja

from .race import jitted, settings, values

# A table's shape, and the number of ids in a batch.
LAYOUTS = {"embedding": ((10**6, 64), 8192), "wide": ((2**24,), 160_000)}
HEIGHTS = np.geomspace(10**6, 10, 26).round().astype(int).tolist()  # Of a model with many tables.


@cache
def ids_in(height, shape, pattern):
    random = np.random.default_rng(0)
    first = random.integers(height, size=(shape[0], 1))
    ids = {
        # A hash spreads the frequent ids over the table.
        "Zipf": lambda: np.uint64(random.zipf(1.1, shape)) * np.uint64(2654435761),
        "random": lambda: random.integers(height, size=shape),
        "strided": lambda: first + 64 * np.arange(shape[1]),
    }[pattern]()
    return np.int32(ids % height)


class Problem:
    """A table of ones and batches of ids. The loss is half the squared error from `target`.

    If the gradient is `given`, it is `target` itself, and a step returns the looked-up rows.
    """

    def __init__(self, shape, count, pattern="Zipf", given=False):
        height, count = settings.size(shape[0]), settings.size(count)
        self.shapes, self.pattern, self.given = [(height, *shape[1:])], pattern, given
        self.target = values((count, *shape[1:]))
        # So many that their rows have left the cache when the first comes round again.
        self.batches = list(self.ids(np.clip(2**22 // count, 4, 256)))

    def ids(self, steps):
        return ids_in(self.shapes[0][0], (steps, len(self.target)), self.pattern)

    def look_up(self, tables, ids):
        return tables[0][ids]

    def ragged(self, ids):
        """A batch as FBGEMM takes it: all the ids, and the length of each bag."""
        return ids, np.ones_like(ids)

    def gradient(self, tables, target, batch):
        """The tables' gradient, and what the step returns beside its state."""
        if self.given:
            rows, pull_back = jax.vjp(lambda x: self.look_up(x, batch), tables)
            return *pull_back(target), rows
        loss = lambda x: jnp.square(self.look_up(x, batch) - target).sum() / 2  # noqa: E731
        return jax.grad(loss)(tables), None

    def dense_step(self, tx, state, target, batch):
        tables, opt_state = state
        grads, rows = self.gradient(tables, target, batch)
        updates, opt_state = tx.update(grads, opt_state, tables)
        return (optax.apply_updates(tables, updates), opt_state), rows

    def sparse(self, tx, **options):
        """The dense step under `ja.sparse`, as a contender."""
        return self.dense(tx, ja.sparse, **options)

    def jit(self, tx, **options):
        """The dense step under `ja.jit`, which raises if the timed loop keeps reading the table."""
        return self.dense(tx, jit=partial(ja.jit, strict=True), **options)

    def dense(self, tx, decorate=lambda step: step, scanned=None, **options):
        """The dense step as a contender, or a `scan` of so many of them."""
        step = partial(self.dense_step, tx)
        if not scanned:
            return self.contender(decorate(step), tx.init, self.batches, **options)

        def train(state, target, batches):
            return jax.lax.scan(lambda state, ids: step(state, target, ids), state, batches)

        batches = [self.ids(scanned)]
        return self.contender(decorate(train), tx.init, batches, steps=scanned, **options)

    def by_hand(self, tx, **options):
        """The same step, written with `select_rows` and `update_rows`."""

        def step(state, target, ids):
            tables, opt_state = state
            rows = ja.select_rows(tables, [ids])
            grads, looked_up = self.gradient(rows.params, target, rows.ids[0])
            return ja.update_rows(tx, grads, opt_state, tables, rows), looked_up

        return self.contender(step, tx.init, self.batches, **options)

    def contender(self, step, init, batches, dtype=jnp.float32, **options):
        tables = [jnp.ones(shape, dtype) for shape in self.shapes]
        state, target = (tables, jax.jit(init)(tables)), self.target.astype(dtype)
        return jitted(step, state, target, batches=[(x,) for x in batches], has_aux=True, **options)


class Bags(Problem):
    """Several tables. Each example sums 1 to `longest` rows of each, and the gradient is given."""

    def __init__(self, heights, width, examples, longest):
        self.shapes, self.given = [(settings.size(n), width) for n in heights], True
        shape = 16, settings.size(examples), longest
        self.target = values((shape[1], len(heights) * width))
        ids = np.stack([ids_in(n, shape, "Zipf") for n, _ in self.shapes], axis=1)
        lengths = np.random.default_rng(0).integers(1, longest + 1, (*ids.shape[:-1], 1))
        masks = np.arange(longest) < lengths
        self.batches = list(zip(ids * masks, masks, strict=True))

    def look_up(self, tables, batch):
        features = zip(tables, *batch, strict=True)
        return jnp.hstack([(table[ids] * mask[..., None]).sum(1) for table, ids, mask in features])

    def ragged(self, batch):
        ids, mask = batch
        return ids[mask], mask.sum(-1).ravel()
