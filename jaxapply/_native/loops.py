"""The loops that run a program. Each returns the name of its custom call.

They read lengths from their buffers, so one compilation serves arrays of every size.
"""

import itertools
from functools import cache, reduce
from typing import Literal

from . import hashing
from .body import AHEAD, LEAD, Body, Place, Row, id_at
from .ir import Value
from .program import Program
from .runtime import Loop, data, length, size

_GRAIN = 2**15  # The elements that repay waking a thread.
_DENSE_GRAIN = 2**16  # More, since that thread is often busy with the rest of a gradient.
_LONGEST = 2**19  # The elements in a chunk: a long run for memory, but a short wait for the last.
_MISS = 16  # A row costs about as much as this many more elements, for its trip to memory.
_TERMS = 8  # A guess at the terms in a sum.
_BLOCK = 1024  # The ids that a thread sifts at a time.
_PAGE = 4096  # The bytes in a page of memory.


@cache
def dense(program: Program) -> str:
    """`program` on every element."""
    f = Loop()
    Body(f, program, itertools.count()).elements(f.start, f.stop)
    return f.register(lambda f: size(f.result(0)), _DENSE_GRAIN, _LONGEST)


@cache
def rows(program: Program, mode: Literal["all", "gather", "update", "in order"]) -> str:
    """`program` on rows: "all" of them, or those of the ids in the first operand.

    "update" writes the tables at distinct ids, and "in order" at any ids, one after another. Both
    skip an id outside the tables. "gather" has one result: a row for each id, or zeros for those.
    """
    f = Loop()
    body = Body(f, program, itertools.count(mode != "all"))
    results, output = body.results(), program.nodes[program.outputs[0]]
    widest = max(x.width for x in program.nodes)
    grain, longest = (max(x // (widest + _MISS), 1) for x in (_GRAIN, _LONGEST))

    if mode == "all":
        with f.each(f.start, f.stop) as i:
            Row(body, here := Place(i, i), here).write(results, i)
        if body.terms:  # Some rows have far more than others.
            grain = longest = max(grain // _TERMS, 1)
        return f.register(lambda f: size(f.result(0)) // output.width, grain, longest)

    ids = data(f.operand(0))
    tables = {i: x for i, x in program.inputs.items() if x.name == "table"}
    height = reduce(lambda a, b: a.intrinsic("umin", b), map(body.heights.__getitem__, tables))

    def ahead(i: Value, stop: Value) -> Value:
        return (i + min(LEAD // widest + 1, AHEAD)).intrinsic("umin", stop - 1)

    def step(i: Value, later: Value) -> None:
        row, coming = id_at(ids, i), id_at(ids, later)
        with f.when(row < height):
            places = Place(i, row), Place(later, (coming < height).where(coming, row))
            Row(body, *places).write(results, i if mode == "gather" else row)
        if mode == "gather":
            with f.when(row >= height):
                results[0].at("i8", i * output.stride).fill(0, output.stride)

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
            code = hashing.mixed(id_at(ids, i).cast("trunc", "i32") // in_a_page)
            mine = hashing.below(code, count) - f.start < f.stop - f.start
            found.store(found.load("i64") + mine.cast("zext", "i64"))
        with f.each(0, total := found.load("i64")) as j:
            step(own.at("i64", j).load("i64"), own.at("i64", ahead(j, total)).load("i64"))
    return f.register(lambda f: length(f.operand(0)), grain)
