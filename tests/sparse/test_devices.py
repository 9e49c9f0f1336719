"""What each device sends and holds in a step on rows, read from the compiled program."""

import math
import re
from contextlib import nullcontext
from functools import cache, partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from behind import on_rows, passes
from compiled import as_for_users, program_of_a_read
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from steps import close, strictly

import jaxapply as ja

each, slow = pytest.mark.parametrize, pytest.mark.slow
pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
HEIGHT, WIDTH, BATCH, ROUNDS = 2**15, 32, 16, 3  # A batch is one device's.
RANDOM = np.random.RandomState(0)
TABLE, LAYER = (np.float32(RANDOM.normal(size=(n, WIDTH))) for n in (HEIGHT, WIDTH))
IDS = np.int32(RANDOM.zipf(1.2, (2, ROUNDS, 8 * BATCH)) * 9973 % HEIGHT)
ROWS, COLUMNS, GRID = P("x", None), P(None, "x"), P("x", "y")
ADAGRAD, ADAMW = ja.adagrad(0.1), optax.adamw(0.1, eps=1e-3, weight_decay=0.1)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), optax.adagrad(0.1))
ROWWISE, LAZY = ja.rowwise_adagrad(0.1), ja.lazy(ADAMW)


def loss(table, ids):
    mesh = jax.typeof(ids).sharding.mesh
    by_batch = NamedSharding(mesh, P("x")) if "x" in mesh.axis_names else None
    rows = (
        table.astype("float32").at[ids].get(out_sharding=by_batch if mesh.explicit_axes else None)
    )
    if mesh.auto_axes:
        rows = jax.lax.with_sharding_constraint(rows, by_batch)
    return jnp.sin(rows @ LAYER / 8).sum()


def applied(tx, state, grads):
    updates, opt_state = tx.update(grads, state[1], state[0])
    return optax.apply_updates(state[0], updates), opt_state


def once(tx, state, ids):
    return applied(tx, state, jax.grad(loss)(state[0], ids[0]))


def under_jit(tx, state, ids):
    """The same step, which `run` gives to `ja.jit`."""
    return once(tx, state, ids)


def rounded(tx, state, ids):
    grads = jax.grad(loss)(state[0].astype("float32"), ids[0])
    return ja.apply_gradients(tx, grads, state[1], state[0], rounding_key=jax.random.key(0))


def accumulated(tx, state, ids):
    def add(total, ids):
        return total + jax.grad(loss)(state[0], ids), None

    return applied(tx, state, jax.lax.scan(add, jnp.zeros_like(state[0]), ids)[0])


def scanned(tx, state, ids):
    return jax.lax.scan(lambda state, ids: (once(tx, state, ids[None]), None), state, ids)[0]


def by_hand(tx, state, ids):
    rows = ja.select_rows(state[0], ids[0])
    return ja.update_rows(tx, jax.grad(loss)(rows.params, rows.ids), state[1], state[0], rows)


def make_mesh(kind, *shape):
    names, devices = ("x", "y")[: len(shape)], jax.devices()[: math.prod(shape)]
    return jax.make_mesh(shape, names, (AxisType[kind],) * len(shape), devices=devices)


def placed(tree, mesh, spec):
    """A table and its slots are split by `spec`, and all else is on every device."""

    def place(x):
        own = P(*spec[: np.ndim(x)]) if np.shape(x)[:1] == (HEIGHT,) else P()
        return jax.device_put(np.array(x), NamedSharding(mesh, own))

    return jax.tree.map(place, tree)


def traffic(program, rounds=1):
    """How many numbers the collectives leave on one device, if each loop has so many `rounds`."""
    found = re.findall(r"= (.*?) (?:all-[a-z-]+|reduce-scatter|collective-permute)\((.*)", program)
    return sum(
        math.prod(map(int, shape.split(","))) * (rounds if "/while/" in rest else 1)
        for result, rest in found
        for shape in re.findall(r"\[([\d,]+)\]", result)
    )


def run(function, state, *batches, rounds=1, jit=jax.jit):
    """The state after a call for each batch, and the traffic of one. Tables stay in place."""
    jitted = jit(function, donate_argnums=0)
    compiled = as_for_users(jitted, state, batches[0])
    shardings = [x.sharding for x in jax.tree.leaves(state)]
    part = max(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))
    call = compiled if jit is jax.jit else jitted
    with passes(0):
        for batch in batches:
            state = jax.block_until_ready(call(state, batch))
    for new, sharding in zip(jax.tree.leaves(state), shardings, strict=True):
        assert new.shape[:1] != (HEIGHT,) or new.sharding.is_equivalent_to(sharding, new.ndim)
    assert compiled.memory_analysis().temp_size_in_bytes < part / 2
    return state, traffic(compiled.as_text(), rounds)


@cache
def dense(form, tx, devices):
    """A start, two batches, and the result of the undecorated step on one device."""
    table = TABLE.astype("float16" if form is rounded else "float32")
    start, batches = jax.device_get((table, tx.init(table))), IDS[..., : devices * BATCH]
    return start, batches, reduce(jax.jit(partial(form, tx)), batches, start)


@cache
def checked(form, tx, mesh, spec, ambient):
    """The traffic of a step that gives the dense results."""
    start, batches, expected = dense(once if form is by_hand else form, tx, mesh.size)
    step = partial(form, tx) if form in (by_hand, under_jit) else strictly(partial(form, tx))
    jit = on_rows if form is under_jit else jax.jit
    batches = [jax.device_put(x, NamedSharding(mesh, P(None, "x"))) for x in batches]
    with jax.set_mesh(mesh) if ambient else nullcontext():
        actual, sent = run(step, placed(start, mesh, spec), *batches, rounds=ROUNDS, jit=jit)
        if form is under_jit:
            settle, arguments = program_of_a_read(actual[0])
            to_settle = as_for_users(settle, *arguments)
            assert traffic(to_settle.as_text()) == 0
            part = actual[0].addressable_shards[0].data.nbytes
            assert to_settle.memory_analysis().temp_size_in_bytes < part / 2
    if form is rounded:  # The random bits are the same, so only a last digit can tip the balance.
        assert np.sum(np.asarray(actual[0]) != np.asarray(expected[0])) < 5
    close(actual, expected, 2e-3 if form is rounded else 2e-4)
    return sent


# Each with the optimizer and the number of the steps by hand that do as much.
STEPS = {
    "clipped": (once, CLIPPED, CLIPPED, 1),
    "rowwise": (once, ROWWISE, ROWWISE, 1),
    "lazy": (once, LAZY, LAZY, 1),
    "under_jit": (under_jit, ADAMW, LAZY, 1),
    "rounded": (rounded, ADAGRAD, CLIPPED, 1),
    "accumulated": (accumulated, ADAGRAD, CLIPPED, ROUNDS),
    "scanned": (scanned, ADAMW, LAZY, ROUNDS),
}
LAYOUTS = {
    "explicit_rows": ("Explicit", ROWS, False),
    "explicit_columns": ("Explicit", COLUMNS, True),
    "automatic_rows": ("Auto", ROWS, True),
    "automatic_columns": ("Auto", COLUMNS, False),
}
QUICK = {("clipped", "explicit_rows"), ("clipped", "automatic_columns")}


@pytest.mark.thorough
@each(
    ("name", "layout"),
    [pytest.param(x, y, marks=() if (x, y) in QUICK else slow) for x in STEPS for y in LAYOUTS],
)
def test_a_step_sends_no_more_than_select_rows(name, layout):
    (form, tx, peer, steps), (kind, spec, ambient) = STEPS[name], LAYOUTS[layout]
    where = make_mesh(kind, 4), spec, ambient
    sent, limit = checked(form, tx, *where), checked(by_hand, peer, *where)
    if tx is ADAMW and layout == "automatic_rows":  # A missed step needs the stamps and the slots.
        limit = 4 * BATCH * (6 * WIDTH + 3)
    assert 0 < sent <= steps * limit
    if layout != "automatic_rows":  # No slot travels, only weights and gradients.
        assert limit < 2.4 * BATCH * WIDTH * (4 if spec == ROWS else 1)
    elif tx is LAZY:  # The gradient, two slots, and the weights twice.
        assert sent == 4 * BATCH * (5 * WIDTH + 1)


@slow
@each("kind", ["Auto", "Explicit"])
def test_split_by_columns_more_devices_cost_each_of_them_only_more_ids(kind):
    for devices in 2, 8:
        sent = checked(once, ADAGRAD, make_mesh(kind, devices), COLUMNS, kind == "Auto")
        assert sent == 2 * BATCH * WIDTH + devices * BATCH


@slow
@each("ambient", [False, True])
def test_a_scan_on_a_grid(ambient):
    checked(scanned, ADAMW, make_mesh("Explicit", 2, 2), GRID, ambient)


def on_a_grid(function, table, ids=IDS[0, 0, :8], kind="Explicit", decorator=strictly):
    mesh = make_mesh(kind, 2, 2)
    given = placed(table, mesh, GRID), jax.device_put(ids, NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        actual = jax.jit(decorator(function))(*given)
    close(actual, jax.jit(function)(table, ids), 1e-4)


def test_the_norm_of_the_gradient_of_bags():
    on_a_grid(lambda *x: optax.tree.norm(jax.grad(loss)(*x)), TABLE, IDS[0, :2, :4])


def test_part_of_a_row_runs_on_rows_unless_the_axes_are_explicit():
    def step(table, ids):
        def loss(table):
            explicit = jax.typeof(table).sharding.mesh.explicit_axes
            return jnp.sin(table.at[ids, ids % 5].get(out_sharding=P() if explicit else None)).sum()

        return table - jax.grad(loss)(table)

    on_a_grid(step, TABLE, kind="Auto")
    with pytest.warns(UserWarning, match="sparse: `table` steps densely.*whole rows"):
        on_a_grid(step, TABLE, decorator=ja.sparse)


@slow
def test_select_rows_gives_whole_rows_for_ids_that_are_on_no_mesh():
    def step(table, _):
        rows = ja.select_rows(table, IDS[0, 0, :4])
        grads = jax.grad(lambda x: jnp.sin(x[rows.ids] @ x[rows.ids].T / 32).sum())(rows.params)
        return ja.update_rows(tx, grads, tx.init(table), table, rows)

    tx = ja.with_weight_decay(ROWWISE, 0.1)
    on_a_grid(step, TABLE, decorator=lambda x: x)


@slow
@each("form", [once, by_hand])
def test_slots_may_be_split_less_than_their_table(form):
    step, mesh = partial(form, ja.lazy(optax.trace(0.9))), make_mesh("Explicit", 2, 2)
    state, ids = (TABLE, optax.TraceState(-TABLE)), IDS[0, :, :8]
    with jax.set_mesh(mesh):
        given = placed(state[0], mesh, GRID), placed(state[1], mesh, ROWS)
        actual = jax.jit(strictly(step) if form is once else step)(given, jnp.array(ids))
    close(actual, jax.jit(step)(state, ids), 1e-4)


@pytest.mark.thorough
@each("spec", [pytest.param(ROWS, marks=slow), COLUMNS], ids=["rows", "columns"])
def test_stock_linen_on_automatic_axes(spec):
    nn, train_state = map(pytest.importorskip, ["flax.linen", "flax.training.train_state"])
    model, mesh = nn.Sequential([nn.Embed(HEIGHT, WIDTH), nn.Dense(3)]), make_mesh("Auto", 4)

    def step(state, batch):
        def loss(params):
            logits = model.apply(params, batch[0])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    batch = IDS[0, 0, : 4 * BATCH], IDS[0, 1, : 4 * BATCH] % 3
    layers = {"embedding": TABLE}, {"kernel": LAYER[:, :3], "bias": LAYER[0, :3]}
    params = {"params": {f"layers_{i}": x for i, x in enumerate(layers)}}
    state = train_state.TrainState.create(apply_fn=None, params=params, tx=CLIPPED)
    split = jax.device_put(batch, NamedSharding(mesh, P("x")))
    actual, sent = run(strictly(step), placed(state, mesh, spec), split)
    close(actual, jax.jit(step)(state, batch))
    assert sent < 2.4 * BATCH * WIDTH * (8 if spec == ROWS else 1) + 3 * (WIDTH + 1)


@pytest.mark.thorough
@each("mapper", ["shard_map", pytest.param("pmap", marks=slow)])
@each("name", ["clipped", *(pytest.param(x, marks=slow) for x in ("accumulated", "scanned"))])
def test_each_device_may_step_a_table_of_its_own(mapper, name):
    form, tx = STEPS[name][:2]
    step, tables = partial(form, tx), np.stack([TABLE, -TABLE])
    state, ids = jax.device_get(jax.vmap(lambda x: (x, tx.init(x)))(tables)), IDS[..., :BATCH]
    if mapper == "pmap":
        actual = jax.pmap(strictly(step))(state, ids)
    else:

        def local(*blocks):
            new = strictly(step)(*jax.tree.map(lambda x: x[0], blocks))
            return jax.tree.map(lambda x: x[None], new)

        mesh = make_mesh("Explicit", 2)
        mapped = jax.jit(jax.shard_map(local, mesh=mesh, out_specs=P("x")))
        actual = mapped(*jax.device_put((state, ids), NamedSharding(mesh, P("x"))))
    close(actual, jax.jit(jax.vmap(step))(state, ids), 2e-4)


CLIPPED_TWICE = optax.chain(CLIPPED, optax.clip_by_global_norm(0.01))


@pytest.mark.thorough
@each(
    "kind, spec",
    [
        ("Explicit", GRID),
        pytest.param("Explicit", ROWS, marks=slow),
        pytest.param("Auto", ROWS, marks=slow),
    ],
    ids=str,
)
@each("ambient", [True, pytest.param(False, marks=slow)])
def test_a_statistic_that_needs_a_stored_idle_row(kind, spec, ambient):
    """The second clip computes one idle row of the update, from a real row of the slot."""
    mesh = make_mesh(kind, 2, 2) if spec is GRID else make_mesh(kind, 4)
    assert checked(once, CLIPPED_TWICE, mesh, spec, ambient) < HEIGHT
