"""The loops themselves. Each returns the name of its custom call.

They read lengths from their buffers, so one compilation serves arrays of every size.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import Literal

import jax.numpy as jnp

from .elementwise import Program, evaluate, load, store
from .ir import Value
from .runtime import Loop, data, length, size

_LANES = 16  # A whole number of registers on every processor.
_GRAIN = 2**15  # The elements that repay waking a thread.
_LONGEST = 2**19  # The elements in a chunk: a long run for memory, but a short wait for the last.
_MISS = 16  # A row costs about as much as this many more elements, for its trip to memory.
_AHEAD = 16  # Rows are requested this many ids before they are needed.
_LEAD = 2048  # Arrays are requested this many bytes ahead, since the processor stops at each page.
_BLOCK = 1024  # The ids that a thread sifts at a time.
_LINE = 64  # The bytes in a line of cache.


def _body(f: Loop, program: Program, first: int) -> Callable[..., None]:
    """Emits `program` for some lanes. Its inputs are the call's operands from `first` on."""
    arrays = [data(f.operand(first + i)) for i in range(len(program.inputs))]
    results = [data(f.result(i)) for i in range(len(program.outputs))]
    named = list(zip(arrays, program.inputs, strict=True))
    scalars = {x: load(x, dtype, 0, 1) for x, (access, dtype) in named if access == "scalar"}

    def emit(lanes: int, to: Value, **index: Value) -> None:
        def read(array: Value, access: str, dtype: str) -> Value:
            if access == "scalar":
                return scalars[array].spread(lanes)
            if access == "row":
                return load(array, dtype, index[access], 1).spread(lanes)
            return load(array, dtype, index[access], lanes)

        # Every load comes before the first store, so a result may share an operand's memory.
        values = evaluate(program, [read(x, *how) for x, how in named])
        for result, position, value in zip(results, program.outputs, values, strict=True):
            store(result, program.dtype(position), to, value)

    return emit


@cache
def dense(program: Program) -> str:
    """`program` on every element."""
    f = Loop()
    emit = _body(f, program, 0)
    streams = [
        (data(f.operand(i)), jnp.dtype(dtype).itemsize)
        for i, (access, dtype) in enumerate(program.inputs)
        if access == "array"
    ]
    tail = f.stop - (f.stop - f.start & _LANES - 1)
    with f.each(f.start, tail, _LANES) as i:
        for array, itemsize in streams:
            array.at("i8", i * itemsize + _LEAD).prefetch()
        emit(_LANES, i, array=i)
    with f.each(tail, f.stop) as i:
        emit(1, i, array=i)
    return f.register(lambda f: size(f.result(0)), _GRAIN, _LONGEST)


@cache
def rows(program: Program, width: int, mode: Literal["all", "gather", "update", "in order"]) -> str:
    """`program` on rows: "all" of them, or those of the ids in the first operand.

    "update" writes the tables at distinct ids, and "in order" at any ids, one after another. Both
    skip an id outside the tables. "gather" has one result: a row for each id, or zeros for those.
    """
    f = Loop()
    emit = _body(f, program, int(mode != "all"))
    grain, longest = (max(x // (width + _MISS), 1) for x in (_GRAIN, _LONGEST))

    def visit(i: Value, row: Value) -> None:
        def part(lanes: int, column: Value) -> None:
            index = {"row": i, "array": i * width + column, "table": row * width + column}
            emit(lanes, index["array" if mode == "gather" else "table"], **index)

        whole = width - width % _LANES
        with f.each(0, whole, _LANES) as column:
            part(_LANES, column)
        if whole < width:
            part(width - whole, f.integer(whole))

    if mode == "all":
        with f.each(f.start, f.stop) as i:
            visit(i, i)
        return f.register(lambda f: length(f.result(0)), grain, longest)

    ids, gathered, heights, tables = data(f.operand(0)), data(f.result(0)), [], []
    for position, (access, dtype) in enumerate(program.inputs, 1):
        if access == "table":
            heights.append(size(f.operand(position)) // width)
            tables.append((data(f.operand(position)), width * jnp.dtype(dtype).itemsize))
    height = reduce(lambda a, b: a.intrinsic("umin", b), heights)

    def id_at(i: Value) -> Value:  # A negative one becomes larger than any height.
        return ids.at("i32", i).load("i32").cast("sext", "i64")

    def step(i: Value, coming: Value) -> None:
        with f.when((row := id_at(coming)) < height):
            for table, stride in tables:
                # In a long row, the processor's own prefetcher takes over.
                for offset in range(0, stride, _LINE)[:8]:
                    table.at("i8", row * stride + offset).prefetch()
        with f.when((row := id_at(i)) < height):
            visit(i, row)
        if mode == "gather":
            stride = width * jnp.dtype(program.dtype(program.outputs[0])).itemsize
            with f.when(row >= height):
                _fill(gathered.at("i8", i * stride), 0, f.integer(stride))

    if mode != "in order":
        with f.each(f.start, f.stop) as i:
            step(i, _ahead(i, f.stop))
        # Short chunks, since padding gathers at the end and would leave some threads idle.
        return f.register(lambda f: length(f.operand(0)), grain, grain)

    # Each thread reads all the ids, a block at a time, and steps those that hash into its range.
    count, own = length(f.operand(0)), f.local(f"[{_BLOCK} x i64]")
    with f.each(0, count, _BLOCK) as block:
        found = f.variable(f.integer(0))
        with f.each(block, (block + _BLOCK).intrinsic("umin", count)) as i:
            own.at("i64", found.load("i64")).store(i)
            line = id_at(i).cast("trunc", "i32") // max(_LINE // tables[0][1], 1)
            mine = _hash(line, count) - f.start < f.stop - f.start
            found.store(found.load("i64") + mine.cast("zext", "i64"))
        with f.each(0, total := found.load("i64")) as j:
            step(own.at("i64", j).load("i64"), own.at("i64", _ahead(j, total)).load("i64"))
    return f.register(lambda f: length(f.operand(0)), grain)


@cache
def distinct() -> str:
    """From ids, the distinct ones in order of appearance and then -1, and each id's place there.

    A negative id has the place -1, as has any that finds no room. The third result is scratch, and
    taller than the first: a hash table of pairs, each an id and its place, or -1 twice.
    """
    f = Loop()
    ids, (origins, places, pairs) = data(f.operand(0)), (data(f.result(i)) for i in range(3))
    room, slots = length(f.result(0)), length(f.result(2))
    _fill(origins, -1, room * 4)
    _fill(pairs, -1, slots * 8)
    found = f.variable(f.integer(0))

    with f.each(f.start, f.stop) as i:
        key, coming = (ids.at("i32", j).load("i32") for j in (i, _ahead(i, f.stop)))
        pairs.at("i64", _hash(coming, slots)).prefetch()
        slot = f.variable(_hash(key, slots))

        # Whether an id is new cannot be predicted, so no branch depends on it.
        def taken_by_another() -> Value:
            other = pairs.at("i64", slot.load("i64")).load("i32")
            return (other ^ key).intrinsic("umin", other + 1) >= 1

        with f.as_long_as(taken_by_another):
            following = slot.load("i64") + 1
            slot.store((following < slots).where(following, 0))
        pair, count = pairs.at("i64", slot.load("i64")), found.load("i64")
        # The three sign bits say that the slot is empty, the id is real, and there is room.
        fresh = (pair.load("i32") & (key ^ -1) & (count - room).cast("trunc", "i32")) >> 31
        unless_fresh = fresh - 1  # All ones, which leave the pair as it is, or else zero.
        pair.store(pair.load("i32") & (key | unless_fresh))
        place = pair.at("i32", 1).load("i32") & (count.cast("trunc", "i32") | unless_fresh)
        pair.at("i32", 1).store(place)
        places.at("i32", i).store(place)
        found.store(count + fresh.cast("zext", "i64"))
    with f.each(f.start, f.stop) as i:
        place = places.at("i32", i).load("i32").cast("sext", "i64")
        with f.when(place < room):
            origins.at("i32", place).store(ids.at("i32", i).load("i32"))
    return f.register(lambda f: length(f.operand(0)))


def _hash(key: Value, limit: Value) -> Value:
    """A number below `limit`, from 32 bits."""
    code = key * 0x61C88647
    code = (code ^ code >> 15) * 0x2C1B3C6D  # Without this round, strided ids pile up.
    return code.cast("zext", "i64") * limit.intrinsic("umin", 2**32) >> 32


def _ahead(i: Value, stop: Value) -> Value:
    return (i + _AHEAD).intrinsic("umin", stop - 1)


def _fill(address: Value, byte: int, count: Value) -> None:
    address.function.call("void", "llvm.memset.p0.i64", address, f"i8 {byte}", count, "i1 false")
