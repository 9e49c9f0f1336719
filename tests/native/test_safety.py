"""The loops touch no memory but their own. Some tests play XLA's part, to control every address."""

import ctypes
import mmap
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import native_only
from numpy.testing import assert_array_equal

import jaxapply as ja
from jaxapply._native import abi, hashing, loops, runtime
from jaxapply._native.program import Node, Program

pytestmark = native_only
each = pytest.mark.parametrize
CALLBACK = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to read the header")
def test_structures_match_the_header_of_this_jaxlib():
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    checks = [f"XLA_FFI_Extension_Metadata == {abi.METADATA_EXTENSION}"]
    for struct in vars(abi).values():
        if isinstance(struct, type) and struct.__name__.startswith("XLA"):
            name = struct.__name__
            name = name if name in header else "XLA_FFI_Extension_Base"  # Its name before 0.4.
            for key in (key for key, _ in struct._fields_ if key[0] != "_"):
                field = getattr(struct, key)
                checks.append(f"offsetof(struct {name}, {key}) == {field.offset}")
                checks.append(f"sizeof(((struct {name} *) 0)->{key}) == {field.size}")
    assert len(checks) > 100
    source = header + "".join(f'_Static_assert({x}, "{x}");\n' for x in checks)
    subprocess.run(["cc", "-fsyntax-only", "-w", "-xc", "-"], input=source, text=True, check=True)


def fenced(shape, dtype, fill=None, at_end=True):
    """An array that ends or starts right at a page which nobody may touch."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inside = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for fence in memory, memory[page + inside :]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
    array = memory[page + (inside - size) * at_end :][:size].view(dtype).reshape(shape)
    if fill is not None:
        array[...] = fill
    return array


def call(name, operands, results, api=None):
    arrays = [*operands, *results]
    dims = [np.array(x.shape, np.int64) for x in arrays]
    buffers = [
        abi.Buffer(data=x.ctypes.data, rank=x.ndim, dims=y.ctypes.data)
        for x, y in zip(arrays, dims, strict=True)
    ]
    addresses = np.uint64([ctypes.addressof(x) for x in buffers])
    frame = abi.CallFrame(
        api=api and ctypes.addressof(api),
        args=abi.Args(args=addresses.ctypes.data),
        rets=abi.Rets(rets=addresses[len(operands) :].ctypes.data),
    )
    assert (
        CALLBACK(runtime._compiler()("").get_function_address(name))(ctypes.addressof(frame))
        is None
    )


def adding(access, dtype, width=1):
    inputs = Node(access, dtype, width), Node("array", dtype, width)
    return Program((*inputs, Node("add", dtype, width, (0, 1))), (2,))


@each("at_end", [False, True])
@each("dtype", ["float64", "float32", "bfloat16"])
def test_dense_tails(dtype, at_end):
    for size in range(1, 50):
        x, y = (fenced(size, dtype, fill, at_end) for fill in (1, np.arange(size)))
        call(loops.dense(adding("array", dtype)), [x, y], [x])
        assert_array_equal(x, 1 + y)


@each("at_end", [False, True])
@each("mode", ["gather", "update", "in order"])
@each("width", [1, 3, 21])
def test_ids_outside_the_table(width, mode, at_end):
    ids = fenced(7, np.int32, [-1, 5, 4, 2**31 - 1, -(2**31), 0, 6], at_end)
    table, rows = (fenced((n, width), "float16", 1, at_end) for n in (5, 7))
    if mode == "gather":
        call(
            loops.rows(Program((Node("table", "float16", width),), (0,)), mode),
            [ids, table],
            [rows],
        )
        assert_array_equal(rows.T, [[0, 0, 1, 0, 0, 1, 0]] * width)
    else:
        call(loops.rows(adding("table", "float16", width), mode), [ids, table, rows], [table])
        assert_array_equal(table.T, [[2, 1, 1, 1, 2]] * width)


@each("at_end", [False, True])
@each("width", [2, 16, 21])
def test_sums_and_columns_stay_inside_their_rows(width, at_end):
    wide, narrow = partial(Node, dtype="float32", width=width), partial(Node, dtype="float32")
    nodes = [wide("table"), narrow("table"), narrow("reduce_sum", operands=(0,))]
    nodes += [narrow("column", operands=(0,), column=width - 1), wide("sub", operands=(0, 3))]
    table, sums = fenced((3, width), "f", np.arange(width), at_end), fenced(3, "f", 0, at_end)
    name = loops.rows(Program(tuple(nodes), (4, 2)), "update")
    call(name, [np.int32([2, 3, -1, 0]), table, sums], [table, sums])
    assert_array_equal(sums, np.array([1, 0, 1]) * sum(range(width)))
    assert_array_equal(table, np.arange(width) - np.array([[width - 1], [0], [width - 1]]))


@each("at_end", [False, True])
def test_lists_and_their_sums_stay_inside_their_arrays(at_end):
    places = fenced(7, np.int32, [2, -1, 0, 3, 2, 2**31 - 1, -(2**31)], at_end)
    lists, values = fenced(12, np.int32, 99, at_end), fenced((7, 9), "f", np.c_[:7], at_end)
    call(hashing.lists(), [places], [lists])
    assert_array_equal(lists, [5, 6, 6, 8, 12, 2, 0, 4, 1, 3, 5, 6])
    terms = Program((Node("array", "float32", 9),), (0,))
    program, totals = Program((Node("sum", "float32", 9, terms=terms),), (0,)), fenced((3, 9), "f")
    call(loops.rows(program, "all"), [lists, values], [totals])
    assert_array_equal(totals.T, [[2, 0, 4]] * 9)


@each("at_end", [False, True])
def test_a_bag_reads_no_row_outside_the_table(at_end):
    ids = fenced(6, np.int32, [4, -1, 5, 2**31 - 1, -(2**31), 0], at_end)
    table, bags = fenced((5, 9), "f", np.c_[1:6], at_end), fenced((2, 9), "f", 0, at_end)
    terms = Program((Node("array", "int32"), Node("lookup", "float32", 9, ids=0)), (1,))
    program = Program((Node("bag", "float32", 9, terms=terms),), (0,))
    call(loops.rows(program, "all"), [np.int32([3, 5]), ids, table], [bags])
    assert_array_equal(bags.T, [[5, 1]] * 9)


def test_more_distinct_ids_than_there_is_room_for():
    ids = fenced(100, np.int32, np.arange(100) * 3)
    origins, places, buckets = (fenced(n, np.int32) for n in (3, 100, 4))
    call(hashing.distinct(), [ids], [origins, places, buckets])
    assert_array_equal(origins, [0, 3, 6])
    assert_array_equal(places, [0, 1, 2] + [-1] * 97)


def test_offsets_past_32_bits():
    table = fenced((2**26 + 1, 64), "float16")  # Only the pages that are touched take memory.
    ids, rows = np.int32([2**26, 2**25]), np.ones((2, 64), np.float16)
    call(loops.rows(adding("table", "float16", 64), "update"), [ids, table, rows], [table])
    assert_array_equal(table[[2**26, 2**25, 0]].sum(1), [64, 64, 0])


@each("pool", ["prompt", "late", "refusing", "absent"])
@each("mode", ["dense", "in order"])
def test_any_pool_gets_each_element_done_once(mode, pool):
    tasks, destroyed = [], []

    def count(address):
        if pool == "absent":
            return 1
        ctypes.c_int64.from_address(
            abi.ThreadPool_NumThreads.from_address(address).num_threads
        ).value = 7

    def schedule(address):
        if pool == "refusing":
            return 1
        arguments = abi.ThreadPool_Schedule.from_address(address)
        task, data = CALLBACK(arguments.task), arguments.data
        tasks.append(threads.submit(task, data).result if pool == "prompt" else lambda: task(data))

    callbacks = {
        "ThreadPool_NumThreads": count,
        "ThreadPool_Schedule": schedule,
        "Error_Destroy": destroyed.append,
    }
    callbacks = {f"XLA_FFI_{name}": CALLBACK(x) for name, x in callbacks.items()}
    api = abi.Api(**{name: ctypes.cast(x, ctypes.c_void_p) for name, x in callbacks.items()})
    x, ones = fenced(500_009, "float32", 0), np.ones(500_009, np.float32)
    ids = np.random.RandomState(0).randint(0, 9999, len(x), np.int32)
    with ThreadPoolExecutor(6) as threads:
        if mode == "dense":
            call(loops.dense(adding("array", "float32")), [x, ones], [x], api)
        else:
            call(loops.rows(adding("table", "float32"), mode), [ids, x, ones], [x], api)
        at_return = x.copy()
        for finish in tasks:
            finish()
    for result in at_return, x:
        assert_array_equal(result, ones if mode == "dense" else np.bincount(ids, minlength=len(x)))
    assert (len(tasks), len(destroyed)) == {"refusing": (0, 6), "absent": (0, 1)}.get(pool, (6, 0))


def test_inputs_survive_unless_donated_even_when_one_array_has_several_roles():
    x, ids = jnp.arange(1.0, 5), jnp.array([3, 2, 1, 0])
    for donated in (), 0:
        dense = jax.jit(lambda x: ja.apply_momentum(x, x, 1.0, x, 2.0), donate_argnums=donated)
        sparse = jax.jit(lambda x: ja.scatter_add(x, ids, x), donate_argnums=donated)
        assert_array_equal(dense(x if donated == () else x.copy()), [-2 * x, 3 * x])
        assert_array_equal(sparse(x if donated == () else x.copy()), [5, 5, 5, 5])
    assert_array_equal(x, [1, 2, 3, 4])


def test_threads_compile_and_run_at_once():
    def train(thread):
        state = jnp.zeros(2**17 + thread), jnp.zeros(2**17 + thread)
        for _ in range(20):
            state = ja.apply_keras_momentum(*state, 1.0, jnp.full_like(state[0], thread), 0.0)
        return set(np.asarray(state[0]).tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, range(4))) == [{0}, {-20}, {-40}, {-60}]
