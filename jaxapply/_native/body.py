"""What a loop does in one turn: a program on some elements, or on a row."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

from .elementwise import STORED, evaluate, load, store
from .ir import LANES, Value
from .program import Node, Program
from .runtime import Loop, data, size

AHEAD = 16  # Short rows are requested this many turns before they are needed.
LEAD = 2048  # Arrays are requested this many bytes ahead, since the processor stops at each page.
_LINE = 64  # The bytes in a line of cache.
_HELD = 64  # The elements of a running sum that stay in registers.


class Place(NamedTuple):
    """A turn of a loop, which is a row of its arrays, and the row of its tables in that turn."""

    turn: Value
    row: Value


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


class Body:
    """Emits `program`, whose inputs are the next `operands` of the loop `f`, by number."""

    def __init__(self, f: Loop, program: Program, operands: Iterator[int]) -> None:
        self.f, self.program, self.nodes = f, program, program.nodes
        inputs = program.inputs.items()
        buffers = {i: f.operand(next(operands)) for i, _ in inputs}
        self.arrays = {i: _start(buffers[i], x) for i, x in inputs}
        self.heights = {
            i: _elements(buffers[i], x) // x.width
            for i, x in inputs
            if x.name in ("table", "lookup")
        }
        self.zeros = {i: f.local(f"[{x.stride} x i8]") for i, x in inputs if x.name == "lookup"}
        for i, row in self.zeros.items():
            row.fill(0, self.nodes[i].stride)
        self.lasts = {i: size(buffers[i]) - 1 for i, x in inputs if x.name == "sum"}
        self.terms = {i: Body(f, x.terms, operands) for i, x in inputs if x.terms}
        self.scalars = {
            i: load(self.arrays[i], x.dtype, 0, 1)
            if x.value is None
            else Value(f, "i32", str(x.value)).spread(1)
            for i, x in inputs
            if x.name == "scalar"
        }

    def elements(self, start: Value, stop: Value) -> None:
        """The program for a range of the elements of arrays of one shape."""
        iotas = {i: x for i, x in self.program.inputs.items() if x.name == "iota"}
        counters = {i: _Counter(self.f, self.arrays[i], *x.ends) for i, x in iotas.items()}
        results = self.results()

        def emit(lanes: int, index: Value) -> None:
            def read(position: int) -> Value:
                if position in counters:
                    return counters[position].next(index, lanes)
                array, node = self.arrays[position], self.nodes[position]
                if lanes > 1:  # Each read asks for a later one, so memory is never left idle.
                    array.at("i8", index * node.itemsize + LEAD).prefetch()
                return load(array, node.dtype, index, lanes)

            # Every load comes before the first store, so a result may share an operand's memory.
            values = evaluate(self.program, self.program.outputs, self.scalars, read, lanes)
            for result, position in zip(results, self.program.outputs, strict=True):
                store(result, self.nodes[position].dtype, index, values[position])

        self.f.in_lanes(start, stop, emit)

    def results(self) -> list[Value]:
        return [data(self.f.result(i)) for i in range(len(self.program.outputs))]


class Row:
    """The program of a `body` at the place `here`, while the place `later` is requested."""

    def __init__(self, body: Body, here: Place, later: Place) -> None:
        self.body, self.turn = body, here.turn
        self.f, self.program, self.nodes = body.f, body.program, body.nodes
        self.rows = {
            i: self._total(i) if i in body.terms else self._address(i, here) for i in body.arrays
        }
        self.coming: dict[int, Value] = {}
        for i, x in self.program.inputs.items():
            # To request a lookup whose id lies in a table, the loop would have to wait for that id.
            listed = x.name == "lookup" and self.nodes[x.ids].name == "array"
            if x.name == "array" and not x.period:
                self.coming[i] = self.rows[i].at("i8", LEAD)
            elif x.name in ("array", "table") or listed:
                self.coming[i] = self._address(i, later)
        # What has one value a row comes first, since it may read any column that is then written.
        self.once = dict(body.scalars)
        for position, node in enumerate(self.nodes):
            if node.name == "column":
                self.once[position] = self.value(node.operands[0], 1, node.column)
            elif node.name.startswith("reduce_"):
                self.once[position] = self._reduced(node.name, node.operands[0])
            elif node.width == 1:
                self.once[position] = self.value(position, 1, 0)

    def write(self, results: Sequence[Value], to: Value) -> None:
        """Stores the outputs in row `to` of the `results`."""

        def emit(width: int, lanes: int, column: Value) -> None:
            outputs = [x for x in self.program.outputs if self.nodes[x].width == width]
            # A table that is only written must be requested too.
            tables = [i for i in self.program.inputs if self.nodes[i].width == width]
            values = self._values([*tables, *outputs], lanes, column)
            for result, x in zip(results, self.program.outputs, strict=True):
                if x in outputs:
                    store(result, self.nodes[x].dtype, to * width + column, values[x])

        for width in sorted({self.nodes[x].width for x in self.program.outputs}):
            self.f.in_lanes(0, width, partial(emit, width))

    def value(self, position: int, lanes: int, column: Value | int) -> Value:
        return self._values([position], lanes, column)[position]

    def _values(self, wanted: Sequence[int], lanes: int, column: Value | int) -> dict[int, Value]:
        read = partial(self._read, lanes=lanes, column=column)
        return evaluate(self.program, wanted, self.once, read, lanes)

    def _read(self, position: int, lanes: int, column: Value | int) -> Value:
        node = self.nodes[position]
        if node.name == "iota" and not node.period:
            return self.turn.cast("trunc", "i32").spread(lanes)
        if node.name == "iota":
            columns = self.f.integer(column).cast("trunc", "i32").counting(lanes)
            return columns // node.period[0] % node.period[1]
        for offset in range(0, lanes * node.itemsize, _LINE) if position in self.coming else ():
            self.coming[position].at(
                "i8", self.f.integer(column) * node.itemsize + offset
            ).prefetch()
        return load(self.rows[position], node.dtype, column, lanes)

    def _address(self, position: int, place: Place) -> Value:
        """That of an input's row at a place."""
        node, array = self.nodes[position], self.body.arrays[position]
        if node.name == "lookup":
            row = id_at(self._address(node.ids, place), 0)
            inside = row < self.body.heights[position]
            return inside.where(array.at("i8", row * node.stride), self.body.zeros[position])
        if node.name == "array":
            run, length = node.period or (1, 0)
            row = place.turn // run % length if length else place.turn // run
            return array.at("i8", row * node.stride)
        return array.at("i8", place.row * node.stride) if node.name == "table" else array

    def _reduced(self, name: str, operand: int) -> Value:
        """The sum of a row, from one running sum in each lane. Truths are counted."""
        node, counts = self.nodes[operand], name != "reduce_sum"
        element, add = ("i32", "add") if counts else (STORED[node.dtype], "fadd")
        sums = self.f.variable(Value(self.f, element, "zeroinitializer", LANES))

        def emit(lanes: int, column: Value) -> None:
            x = self.value(operand, lanes, column)
            sums.store(sums.load(element, lanes).apply(add, x.cast("zext", "i32") if counts else x))

        self.f.in_lanes(0, node.width, emit)
        lanes = (sums.at(element, i).load(element, 1) for i in range(node.width)[:LANES])
        total = reduce(lambda x, y: x.apply(add, y), lanes)
        return total >= (1 if name == "reduce_or" else node.width) if counts else total

    def _total(self, position: int) -> Value:
        """The address of this row of a "sum" or a "bag", whose terms are added in their order."""
        f, node, terms = self.f, self.nodes[position], self.body.terms[position]
        operand, index, element = self.body.arrays[position], self.turn, STORED[node.dtype]
        if node.name == "sum":
            start, stop = id_at(operand, index), id_at(operand, index + 1)
            last = self.body.lasts[position]
        else:
            count = id_at(operand, 0)
            start, stop, last = index * count, (index + 1) * count, id_at(operand, 1)

        def place(term: Value) -> Place:
            term = id_at(operand, term) if node.name == "sum" else term
            return Place(term, term)

        row = f.local(f"[{node.width} x {element}]")

        def emit(lanes: int, column: Value) -> None:
            total = f.variable(Value(f, element, "zeroinitializer", lanes))
            with f.each(start, stop) as i:
                term = Row(terms, place(i), place((i + AHEAD).intrinsic("umin", last)))
                x = term.value(terms.program.outputs[0], lanes, column)
                total.store(total.load(element, lanes).apply("fadd", x))
            row.at(element, column).store(total.load(element, lanes))

        f.in_lanes(0, node.width, emit, _HELD)
        return row


def _elements(buffer: Value, node: Node) -> Value:
    """How many an input has, which may be only a part of its buffer."""
    return size(buffer) // node.part[1]


def _start(buffer: Value, node: Node) -> Value:
    position, _ = node.part
    if not position:
        return data(buffer)
    return data(buffer).at("i8", _elements(buffer, node) * (position * node.itemsize))


def id_at(ids: Value, index: Value | int) -> Value:
    """An element of a vector of int32, where a negative one becomes larger than any height."""
    return ids.at("i32", index).load("i32").cast("sext", "i64")
