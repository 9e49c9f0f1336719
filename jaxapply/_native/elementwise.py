"""JAX's elementwise primitives on vectors, with XLA's results for NaN, infinities and zeros."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from .ir import Value
from .runtime import has_half_conversions

Access = Literal["scalar", "array", "row", "table"]
"""How a loop reads an operand: once, element by element, once a row, or at the ids."""


class Operation(NamedTuple):
    """A primitive, the dtype of its result, and its operands as positions in the program."""

    name: str
    dtype: str
    operands: tuple[int, ...]


class Program(NamedTuple):
    """What a loop computes for one element. The inputs are numbered first, then the operations."""

    inputs: tuple[tuple[Access, str], ...]
    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]

    def dtype(self, position: int) -> str:
        later = position - len(self.inputs)
        return self.inputs[position][1] if later < 0 else self.operations[later].dtype


# The type of each dtype in memory. In registers, the half types are `float` and a bool is `i1`.
STORED = {
    **{"float64": "double", "float32": "float", "float16": "half", "bfloat16": "i16"},
    **{"int32": "i32", "uint32": "i32", "bool": "i8"},
}


COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


def _instruction(name: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: x.apply(name, y)


def _sign(x: Value) -> Value:
    size = x.apply("fcmp one", 0.0).where(x.like(1.0), 0.0)
    return x.apply("fcmp uno", x).where(x, size.intrinsic("copysign", x))


def _comparisons(prefix: str, equal: str, unequal: str) -> dict[str, Any]:
    names = {"eq": equal, "ne": unequal} | {x: prefix + x for x in COMPARISONS[2:]}
    return {name: _instruction(instruction) for name, instruction in names.items()}


_FLOAT: dict[str, Callable[..., Value]] = {
    **{name: _instruction("f" + name) for name in ("add", "sub", "mul", "div")},
    **_comparisons("fcmp o", "fcmp oeq", "fcmp une"),
    "neg": lambda x: x.function.emit(x.element, f"fneg {x}", x.lanes),
    "abs": lambda x: x.intrinsic("fabs"),
    "sign": _sign,
    "square": lambda x: x.apply("fmul", x),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: x.like(1.0).apply("fdiv", x.intrinsic("sqrt")),
    "pow": lambda x, y: x.intrinsic("pow", y),
    "min": lambda x, y: x.intrinsic("minimum", y),
    "max": lambda x, y: x.intrinsic("maximum", y),
    "is_finite": lambda x: x.intrinsic("fabs").apply("fcmp olt", "0x7FF0000000000000"),
}
_BITS: dict[str, Callable[..., Value]] = {
    **{name: _instruction(name) for name in ("and", "or", "xor")},
    "not": lambda x: x ^ -1,
}
_INTEGER = {
    **_BITS,
    **{name: _instruction(name) for name in ("add", "sub", "mul")},
    "shift_left": lambda x, y: (y < 32).where(x << y, 0),
    "shift_right_logical": lambda x, y: (y < 32).where(x >> y, 0),
}
_PRIMITIVES = {
    **dict.fromkeys(("float64", "float32", "float16", "bfloat16"), _FLOAT),
    "int32": _INTEGER | _comparisons("icmp s", "icmp eq", "icmp ne"),
    "uint32": _INTEGER | _comparisons("icmp u", "icmp eq", "icmp ne"),
    "bool": _BITS,
}


def holds(dtype: str) -> bool:
    """Whether a loop can load and store this dtype."""
    return dtype in STORED and (dtype != "float16" or has_half_conversions())


def knows(name: str, operands: Sequence[str], result: str) -> bool:
    """Whether a loop can compute this primitive on these dtypes."""
    if not all(map(holds, (*operands, result))):
        return False
    if name == "select_n":
        return len(operands) == 3 and operands[0] == "bool"
    if name == "convert_element_type":  # From float64 to a half type, it would round twice.
        return result in ("float32", "float64", *operands) or (
            "float" in result and operands[0] not in ("float64", "int32", "uint32")
        )
    if name == "bitcast_convert_type":
        return all("32" in dtype for dtype in (*operands, result))
    same = operands if name in (*COMPARISONS, "is_finite") else (*operands, result)
    return len(set(same)) == 1 and name in _PRIMITIVES[operands[0]]


def load(array: Value, dtype: str, index: Value | int, lanes: int) -> Value:
    """Elements of an array, as registers hold them."""
    x = array.at(STORED[dtype], index).load(STORED[dtype], lanes)
    if dtype == "bfloat16":
        return (x.cast("zext", "i32") << 16).cast("bitcast", "float")
    if dtype == "float16":
        return x.cast("fpext", "float")
    return x.apply("icmp ne", 0) if dtype == "bool" else x


def store(array: Value, dtype: str, index: Value, x: Value) -> None:
    """The inverse of `load`."""
    if dtype == "bfloat16":
        x = (x.cast("bitcast", "i32") >> 16).cast("trunc", "i16")
    elif dtype in ("float16", "bool"):
        x = x.cast("zext" if dtype == "bool" else "fptrunc", STORED[dtype])
    array.at(STORED[dtype], index).store(x)


def evaluate(program: Program, inputs: Sequence[Value]) -> list[Value]:
    """The outputs of `program`."""
    values = list(inputs)
    for position, (name, dtype, operands) in enumerate(program.operations, len(inputs)):
        x, *others = (values[i] for i in operands)
        source = program.dtype(operands[0])
        if name == "select_n":
            values.append(x.where(others[1], others[0]))
        elif name == "bitcast_convert_type":
            values.append(x.cast("bitcast", STORED[dtype]))
        elif name == "convert_element_type":
            values.append(x if source == dtype else _round(_convert(x, source, dtype), dtype))
        elif name == "pow" and (needed := _needed(program, position, values)):
            result = x.function.variable(x)
            with x.function.when(needed):
                x.function.call("void", "llvm.sideeffect")  # Or LLVM would compute it regardless.
                result.store(_round(_FLOAT[name](x, *others), dtype))
            values.append(result.load(x.element, x.lanes))
        else:
            values.append(_round(_PRIMITIVES[source][name](x, *others), dtype))
    return [values[i] for i in program.outputs]


def _needed(program: Program, position: int, values: Sequence[Value]) -> Value | None:
    """Whether a slow value is needed, if a scalar decides that by choosing a side of a `where`.

    `where(exponent == 0.5, sqrt(x), x**exponent)` is many times faster with such a branch.
    """
    users = [x for x in program.operations for i in x.operands if i == position]
    if position in program.outputs or [x.name for x in users] != ["select_n"]:
        return None
    choice, _, if_true = users[0].operands
    if choice >= len(program.inputs) or program.inputs[choice][0] != "scalar":
        return None
    chosen = values[choice].function.emit("i1", f"extractelement {values[choice]}, i32 0")
    return chosen if position == if_true else chosen ^ 1


def _convert(x: Value, source: str, dtype: str) -> Value:
    element = "double" if dtype == "float64" else "float"
    if "float" not in source:
        return x.cast("sitofp" if source == "int32" else "uitofp", element)
    return (
        x
        if x.element == element
        else x.cast("fptrunc" if source == "float64" else "fpext", element)
    )


def _round(x: Value, dtype: str) -> Value:
    """A `float`, rounded to the nearest value of a half type. Ties go to the even one."""
    if dtype == "float16":
        return x.cast("fptrunc", "half").cast("fpext", "float")
    if dtype == "bfloat16":
        bits = x.cast("bitcast", "i32")
        nearest = bits + 0x7FFF + (bits >> 16 & 1)
        return (x.apply("fcmp uno", x).where(bits | 1 << 22, nearest) & -(1 << 16)).cast(
            "bitcast", "float"
        )
    return x
