"""Writes a function in LLVM's assembly language, with Python's operators and blocks."""

import ctypes
import itertools
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

LANES = 16  # A whole number of registers on every processor.


def _operator(instruction: str) -> Callable[["Value", "Value | int"], "Value"]:
    return lambda self, other: self.apply(instruction, other)


@dataclass(frozen=True)
class Value:
    """A register or constant. The operators are for integers, which they take as unsigned."""

    function: "IrFunction"
    element: str
    name: str
    lanes: int | None = None

    __add__, __sub__, __mul__, __floordiv__ = map(_operator, ("add", "sub", "mul", "udiv"))
    __and__, __or__, __xor__, __mod__ = map(_operator, ("and", "or", "xor", "urem"))
    __lshift__, __rshift__, __lt__, __ge__ = map(_operator, ("shl", "lshr", "icmp ult", "icmp uge"))

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def constant(self, number: Any) -> "Value":
        """A constant of this type."""
        if isinstance(number, Value):
            return number
        if isinstance(number, float):  # LLVM wants the bits of a double, exact in this type.
            rounded = ctypes.c_float(number).value if self.element == "float" else number
            number = "0x" + struct.pack(">d", rounded).hex()
        name = f"splat ({self.element} {number})" if self.lanes else str(number)
        return Value(self.function, self.element, name, self.lanes)

    def apply(self, instruction: str, other: Any) -> "Value":
        element = "i1" if "cmp" in instruction else self.element
        text = f"{instruction} {self}, {self.constant(other).name}"
        return self.function.emit(element, text, self.lanes)

    def cast(self, instruction: str, element: str) -> "Value":
        target = Value(self.function, element, "", self.lanes).type
        return self.function.emit(element, f"{instruction} {self} to {target}", self.lanes)

    def intrinsic(self, name: str, *others: Any) -> "Value":
        suffix = {"float": "f32", "double": "f64"}.get(self.element, self.element)
        name = f"llvm.{name}.{f'v{self.lanes}' if self.lanes else ''}{suffix}"
        return self.function.call(
            self.element, name, self, *map(self.constant, others), lanes=self.lanes
        )

    def where(self, yes: "Value", no: Any) -> "Value":
        return self.function.emit(
            yes.element, f"select {self}, {yes}, {yes.constant(no)}", yes.lanes
        )

    def spread(self, lanes: int) -> "Value":
        """This scalar, or vector of one lane, repeated."""
        if not self.lanes:
            text = f"insertelement <1 x {self.element}> poison, {self}, i32 0"
            return self.function.emit(self.element, text, 1).spread(lanes)
        text = f"shufflevector {self}, {self}, <{lanes} x i32> zeroinitializer"
        return self.function.emit(self.element, text, lanes)

    def counting(self, lanes: int) -> "Value":
        """This integer, and those that follow it."""
        steps = ", ".join(f"{self.element} {i}" for i in range(lanes))
        return self.spread(lanes) + Value(self.function, self.element, f"<{steps}>", lanes)

    def first(self) -> "Value":
        """The first lane of this vector."""
        return self.function.emit(self.element, f"extractelement {self}, i32 0")

    def at(self, element: str, index: "Value | int") -> "Value":
        """The address of an element of the array that this points to."""
        index = self.function.integer(index)
        return self.function.emit("ptr", f"getelementptr {element}, {self}, {index}")

    def field(self, field: Any) -> "Value":
        """The address of a field of the `ctypes` structure that this points to."""
        return self.at("i8", field.offset)

    def load(self, element: str = "ptr", lanes: int | None = None) -> "Value":
        loaded = Value(self.function, element, "", lanes).type
        return self.function.emit(element, f"load {loaded}, {self}, align 1", lanes)

    def store(self, value: "Value | str") -> None:
        self.function.do(f"store {value}, {self}, align 1")

    def atomic_add(self, amount: "Value | int") -> "Value":
        """Adds to the 64-bit counter that this points to, and returns its old value."""
        amount = self.function.integer(amount)
        return self.function.emit("i64", f"atomicrmw add {self}, {amount} acq_rel")

    def fill(self, byte: int, count: "Value | int") -> None:
        """Sets `count` bytes from this address on."""
        count = self.function.integer(count)
        self.function.call("void", "llvm.memset.p0.i64", self, f"i8 {byte}", count, "i1 false")

    def prefetch(self) -> None:
        """A hint, which is harmless at any address."""
        self.function.call("void", "llvm.prefetch.p0", self, "i32 0", "i32 3", "i32 1")


class IrFunction:
    """A function that returns a null pointer, which XLA takes for success."""

    def __init__(self, name: str, *parameters: str) -> None:
        self.name, self._numbers = name, itertools.count()
        self.parameters = [Value(self, x, f"%p{i}") for i, x in enumerate(parameters)]
        self.declarations: dict[str, str] = {}
        self._lines: list[str] = []

    def __str__(self) -> str:
        head = f"define ptr @{self.name}({', '.join(map(str, self.parameters))}) nounwind {{"
        return "\n".join([head, *self._lines, "ret ptr null", "}"])

    def integer(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else Value(self, "i64", str(value))

    def do(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, element: str, text: str, lanes: int | None = None) -> Value:
        value = Value(self, element, f"%v{next(self._numbers)}", lanes)
        self.do(text if element == "void" else f"{value.name} = {text}")
        return value

    def call(
        self, element: str, callee: Value | str, *args: Any, lanes: int | None = None
    ) -> Value:
        """Calls a function by its address or its name."""
        result = Value(self, element, "", lanes).type
        if isinstance(callee, str):
            types = ", ".join(x.type if isinstance(x, Value) else x.split()[0] for x in args)
            self.declarations[callee] = f"declare {result} @{callee}({types})"
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        return self.emit(element, f"call {result} {name}({', '.join(map(str, args))})", lanes)

    def local(self, type: str) -> Value:
        """The address of a local variable."""
        address = self.emit("ptr", f"alloca {type}, align 8")
        self._lines.insert(0, self._lines.pop())  # From there, LLVM moves it into a register.
        return address

    def variable(self, value: Value) -> Value:
        """The address of a local variable that starts at `value`."""
        address = self.local(value.type)
        address.store(value)
        return address

    @contextmanager
    def when(self, condition: Value, again: str | None = None) -> Iterator[None]:
        """`if condition:`"""
        label = f"b{next(self._numbers)}"
        self.do(f"br {condition}, label %{label}.then, label %{label}.end\n{label}.then:")
        yield
        self.do(f"br label %{again or f'{label}.end'}\n{label}.end:")

    @contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`while condition():`"""
        label = f"b{next(self._numbers)}"
        self.do(f"br label %{label}\n{label}:")
        with self.when(condition(), again=label):
            yield

    @contextmanager
    def each(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step):`"""
        counter = self.variable(self.integer(start))
        with self.as_long_as(lambda: counter.load("i64") < stop):
            yield (index := counter.load("i64"))
            counter.store(index + step)

    def in_lanes(
        self,
        start: Value | int,
        stop: Value | int,
        emit: Callable[[int, Value], None],
        lanes: int = LANES,
    ) -> None:
        """`emit(lanes, index)` over a range, in whole vectors as far as they go."""
        if isinstance(start, int) and isinstance(stop, int):
            rest = (stop - start) % lanes
            if stop - rest > start:
                with self.each(start, stop - rest, lanes) as index:
                    emit(lanes, index)
            if rest:
                emit(rest, self.integer(stop - rest))
        else:
            tail = self.integer(stop) - (self.integer(stop) - start) % lanes
            with self.each(start, tail, lanes) as index:
                emit(lanes, index)
            with self.each(tail, stop) as index:
                emit(1, index)


def module(*functions: IrFunction) -> str:
    """The text of `functions`, and the declarations of what else they call."""
    own = {function.name for function in functions}
    called = {name: text for x in functions for name, text in x.declarations.items()}
    return "\n".join([*(called[x] for x in called if x not in own), *map(str, functions)])
