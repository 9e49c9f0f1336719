"""The loops that find the distinct ids of a batch, with a hash table, and where each one lies."""

from functools import cache

from .body import id_at
from .ir import Value
from .runtime import Loop, data, length, size

_AHEAD = 16  # Slots are requested this many ids before they are needed.


def mixed(key: Value) -> Value:
    """A hash, from 32 bits to 32 bits."""
    code = key * 0x61C88647
    return (code ^ code >> 15) * 0x2C1B3C6D  # Without this round, strided ids pile up.


def below(code: Value, limit: Value) -> Value:
    """A hash, scaled to a number below `limit`."""
    return code.cast("zext", "i64") * limit.intrinsic("umin", 2**32) >> 32


@cache
def distinct() -> str:
    """From ids, the distinct ones in order of appearance and then -1, and each id's place there.

    A negative id has the place -1, and so has every id that comes after the first result is full.
    The third is scratch, and taller than the first: a hash table of places, with -1 in empty slots.
    """
    f = Loop()
    ids, (origins, places, table) = data(f.operand(0)), (data(f.result(i)) for i in range(3))
    room, slots = length(f.result(0)), length(f.result(2))
    table.fill(-1, slots * 4)
    found = f.variable(f.integer(0))

    def read(array: Value, index: Value, lanes: int | None = None) -> Value:
        return array.at("i32", index).load("i32", lanes)

    # Until they are used, the hashes wait in `places`.
    f.in_lanes(f.start, f.stop, lambda n, i: places.at("i32", i).store(mixed(read(ids, i, n))))
    with f.each(f.start, f.stop) as i:
        coming = (i + _AHEAD).intrinsic("umin", f.stop - 1)
        table.at("i32", below(read(places, coming), slots)).prefetch()
        slot = f.variable(below(read(places, i), slots))
        places.at("i32", i).store("i32 -1")
        with f.when((count := found.load("i64")) < room):
            # Whether an id is new cannot be predicted, so no branch depends on it. Each id is put
            # in the next free place, to which every empty slot leads, so the search always ends.
            origins.at("i32", count).store(key := read(ids, i))

            def place() -> Value:
                return read(table, slot.load("i64")).cast("zext", "i64").intrinsic("umin", count)

            with f.as_long_as(lambda: read(origins, place()).apply("icmp ne", key)):
                following = slot.load("i64") + 1
                slot.store((following < slots).where(following, 0))
            result = place().cast("trunc", "i32") | key.apply("ashr", 31)
            table.at("i32", slot.load("i64")).store(result)
            places.at("i32", i).store(result)
            is_new = result.cast("zext", "i64").apply("icmp eq", count)
            found.store(count + is_new.cast("zext", "i64"))
    count = found.load("i64")
    origins.at("i32", count).fill(-1, (room - count) * 4)
    return f.register(lambda f: length(f.operand(0)))


@cache
def lists() -> str:
    """From the places of some terms, a vector in which `v[v[i] : v[i + 1]]` are those at place `i`.

    It has an element for each term, one for each place, and two more. Terms keep their order, and
    those with no valid place come last.
    """
    f = Loop()
    places, vector = data(f.operand(0)), data(f.result(0))
    count = size(f.operand(0))
    room = length(f.result(0)) - count - 2

    def add(place: Value, amount: Value | int) -> Value:
        address = vector.at("i32", place)
        address.store(new := address.load("i32") + amount)
        return new

    def place_of(term: Value) -> Value:
        return id_at(places, term).intrinsic("umin", room)

    vector.fill(0, (room + 2) * 4)
    with f.each(0, count) as term:
        add(place_of(term), 1)
    end = f.variable((room + 2).cast("trunc", "i32"))
    with f.each(0, room + 2) as place:
        end.store(add(place, end.load("i32")))
    with f.each(0, count) as step:
        term = count - 1 - step
        vector.at("i32", add(place_of(term), -1).cast("zext", "i64")).store(
            term.cast("trunc", "i32")
        )
    return f.register(lambda f: f.integer(1))
