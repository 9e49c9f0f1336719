"""The loops that run a program. Each returns the name of its custom call.

They read lengths from their buffers, so one compilation serves arrays of every size.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Literal

from . import hashing
from .elementwise import STORED, evaluate, load, store
from .ir import LANES, Value
from .program import Program
from .runtime import Loop, data, length, size

_GRAIN = 2**15  # The elements that repay waking a thread.
_LONGEST = 2**19  # The elements in a chunk: a long run for memory, but a short wait for the last.
_MISS = 16  # A row costs about as much as this many more elements, for its trip to memory.
_AHEAD = 16  # Short rows are requested this many ids before they are needed.
_LEAD = 2048  # Arrays are requested this many bytes ahead, since the processor stops at each page.
_BLOCK = 1024  # The ids that a thread sifts at a time.
_LINE, _PAGE = 64, 4096  # The bytes in a line of cache, and in a page of memory.


class _Counter:
    """An iota in a dense loop, `index // run % length`, with no division for a whole vector."""

    def __init__(self, f: Loop, period: Value, first: bool, last: bool) -> None:
        # The first axis never wraps and the last has runs of 1, so LLVM can drop most of the work.
        self.run = f.integer(1) if last else period.load("i64")
        self.length, self.wraps = period.at("i64", 1).load("i64"), not first
        self.offsets, self.values = (f.local(f"<{LANES} x i32>") for _ in range(2))
        for address, x in zip(
            (self.offsets, self.values), self._at(f.start.counting(LANES)), strict=True
        ):
            address.store(x)
        self.steps = self._at(f.integer(LANES).spread(1))

    def _at(self, index: Value) -> list[Value]:
        run, length = (x.spread(index.lanes or 1) for x in (self.run, self.length))
        return [x.cast("trunc", "i32") for x in (index % run, index // run % length)]

    def next(self, index: Value, lanes: int) -> Value:
        """The values from `index` on. Whole vectors must be asked for once each, in order."""
        if lanes == 1:
            return self._at(index.spread(1))[1]
        run, length = (x.cast("trunc", "i32").spread(lanes) for x in (self.run, self.length))
        offsets = self.offsets.load("i32", lanes) + self.steps[0].spread(lanes)
        values = self.values.load("i32", lanes)
        following = values + self.steps[1].spread(lanes) + (offsets >= run).cast("zext", "i32")
        self.offsets.store(offsets.intrinsic("umin", offsets - run))
        self.values.store(
            following.intrinsic("umin", following - length) if self.wraps else following
        )
        return values


class _Body:
    """Emits `program`, whose inputs are the operands of the loop `f` from `first` on."""

    def __init__(self, f: Loop, program: Program, first: int) -> None:
        self.f, self.program, self.nodes = f, program, program.nodes
        self.arrays = [data(f.operand(first + i)) for i in range(len(program.inputs))]
        self.results = [data(f.result(i)) for i in range(len(program.outputs))]
        self.counters: dict[int, _Counter] = {}
        self.scalars = {
            i: load(self.arrays[i], x.dtype, 0, 1)
            if x.value is None
            else Value(f, "i32", str(x.value)).spread(1)
            for i, x in enumerate(program.inputs)
            if x.name == "scalar"
        }

    def _read(self, position: int, index: Value, lanes: int, coming: Value | None = None) -> Value:
        """Elements of an input. Each read asks for a later one, so memory is never left idle."""
        array, node = self.arrays[position], self.nodes[position]
        if coming:
            for offset in range(0, lanes * node.itemsize, _LINE):
                array.at("i8", coming * node.itemsize + offset).prefetch()
        elif lanes > 1:
            array.at("i8", index * node.itemsize + _LEAD).prefetch()
        return load(array, node.dtype, index, lanes)

    def elements(self, lanes: int, index: Value) -> None:
        """The program for some elements of arrays of one shape."""

        def read(position: int) -> Value:
            if position in self.counters:
                return self.counters[position].next(index, lanes)
            return self._read(position, index, lanes)

        # Every load comes before the first store, so a result may share an operand's memory.
        values = evaluate(self.program, self.program.outputs, self.scalars, read, lanes)
        for result, position in zip(self.results, self.program.outputs, strict=True):
            store(result, self.nodes[position].dtype, index, values[position])

    def row(self, i: Value, row: Value, coming: Value, to: Value) -> None:
        """The program for row `i` of the arrays and `row` of the tables, stored in row `to`."""
        once = dict(self.scalars)

        def part(wanted: Sequence[int], lanes: int, column: Value | int) -> dict[int, Value]:
            def read(position: int) -> Value:
                node = self.nodes[position]
                if node.name == "iota" and not node.period:
                    return i.cast("trunc", "i32").spread(lanes)
                if node.name == "iota":
                    columns = self.f.integer(column).cast("trunc", "i32").counting(lanes)
                    return columns // node.period[0] % node.period[1]
                if node.name == "row":
                    return load(self.arrays[position], node.dtype, column, lanes)
                if node.name == "table":
                    later = coming * node.width + column
                    return self._read(position, row * node.width + column, lanes, later)
                return self._read(position, i * node.width + column, lanes)

            return evaluate(self.program, wanted, once, read, lanes)

        def write(width: int, lanes: int, column: Value) -> None:
            outputs = [x for x in self.program.outputs if self.nodes[x].width == width]
            # A table that is only written must be requested too.
            inputs = [i for i, x in enumerate(self.program.inputs) if x.width == width]
            values = part([*inputs, *outputs], lanes, column)
            for result, x in zip(self.results, self.program.outputs, strict=True):
                if x in outputs:
                    store(result, self.nodes[x].dtype, to * width + column, values[x])

        # What has one value a row comes first, since it may read any column that is then written.
        for position, node in enumerate(self.nodes):
            if node.name == "column":
                once[position] = part(node.operands, 1, node.column)[node.operands[0]]
            elif node.name == "reduce_sum":
                once[position] = self._sum(node.operands[0], part)
            elif node.width == 1:
                once[position] = part([position], 1, 0)[position]
        for width in sorted({self.nodes[x].width for x in self.program.outputs}):
            self.f.in_lanes(0, width, partial(write, width))

    def _sum(self, operand: int, part: Callable[..., dict[int, Value]]) -> Value:
        """The sum of a row, from one running sum in each lane."""
        node = self.nodes[operand]
        zero = Value(self.f, STORED[node.dtype], "zeroinitializer", LANES)
        sums = self.f.variable(zero)

        def add(lanes: int, column: Value) -> None:
            x = part([operand], lanes, column)[operand]
            sums.store(sums.load(x.element, lanes).apply("fadd", x))

        self.f.in_lanes(0, node.width, add)
        lanes = (sums.at(zero.element, i).load(zero.element, 1) for i in range(node.width)[:LANES])
        return reduce(lambda x, y: x.apply("fadd", y), lanes)


@cache
def dense(program: Program) -> str:
    """`program` on every element."""
    f = Loop()
    body = _Body(f, program, 0)
    for i, x in enumerate(program.inputs):
        if x.name == "iota":
            body.counters[i] = _Counter(f, body.arrays[i], *x.ends)
    f.in_lanes(f.start, f.stop, body.elements)
    return f.register(lambda f: size(f.result(0)), _GRAIN, _LONGEST)


@cache
def rows(program: Program, mode: Literal["all", "gather", "update", "in order"]) -> str:
    """`program` on rows: "all" of them, or those of the ids in the first operand.

    "update" writes the tables at distinct ids, and "in order" at any ids, one after another. Both
    skip an id outside the tables. "gather" has one result: a row for each id, or zeros for those.
    """
    f = Loop()
    body, widest = _Body(f, program, int(mode != "all")), max(x.width for x in program.nodes)
    grain, longest = (max(x // (widest + _MISS), 1) for x in (_GRAIN, _LONGEST))
    if mode == "all":
        with f.each(f.start, f.stop) as i:
            body.row(i, i, i, to=i)
        return f.register(lambda f: length(f.result(0)), grain, longest)

    ids = data(f.operand(0))
    tables = {i: x for i, x in enumerate(program.inputs, 1) if x.name == "table"}
    heights = [size(f.operand(i)) // x.width for i, x in tables.items()]
    height = reduce(lambda a, b: a.intrinsic("umin", b), heights)

    def id_at(i: Value) -> Value:  # A negative one becomes larger than any height.
        return ids.at("i32", i).load("i32").cast("sext", "i64")

    def ahead(i: Value, stop: Value) -> Value:
        return (i + min(_LEAD // widest + 1, _AHEAD)).intrinsic("umin", stop - 1)

    def step(i: Value, later: Value) -> None:
        row, coming = id_at(i), id_at(later)
        with f.when(row < height):
            body.row(i, row, (coming < height).where(coming, row), i if mode == "gather" else row)
        if mode == "gather":
            stride = program.nodes[program.outputs[0]].stride
            with f.when(row >= height):
                body.results[0].at("i8", i * stride).fill(0, stride)

    if mode != "in order":
        with f.each(f.start, f.stop) as i:
            step(i, ahead(i, f.stop))
        # Short chunks, since padding gathers at the end and would leave some threads idle.
        return f.register(lambda f: length(f.operand(0)), grain, grain)

    # Each thread reads all the ids, a block at a time, and steps those whose page hashes into its
    # range. So no two threads share a row, and each has fewer addresses to translate.
    count, own = length(f.operand(0)), f.local(f"[{_BLOCK} x i64]")
    in_a_page = max(_PAGE // min(x.stride for x in tables.values()), 1)
    with f.each(0, count, _BLOCK) as block:
        found = f.variable(f.integer(0))
        with f.each(block, (block + _BLOCK).intrinsic("umin", count)) as i:
            own.at("i64", found.load("i64")).store(i)
            code = hashing.mixed(id_at(i).cast("trunc", "i32") // in_a_page)
            mine = hashing.below(code, count) - f.start < f.stop - f.start
            found.store(found.load("i64") + mine.cast("zext", "i64"))
        with f.each(0, total := found.load("i64")) as j:
            step(own.at("i64", j).load("i64"), own.at("i64", ahead(j, total)).load("i64"))
    return f.register(lambda f: length(f.operand(0)), grain)
