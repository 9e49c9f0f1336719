"""JAX's elementwise primitives on vectors, with XLA's results for NaN, infinities and zeros."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .ir import Value
from .program import INPUTS, Program
from .runtime import has_half_conversions

# The type of each dtype in memory. In registers, the half types are `float` and a bool is `i1`.
STORED = {
    **{"float64": "double", "float32": "float", "float16": "half", "bfloat16": "i16"},
    **{"int32": "i32", "uint32": "i32", "uint16": "i16", "bool": "i8"},
}


COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


def _instruction(name: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: x.apply(name, y)


def _sign(x: Value) -> Value:
    size = x.apply("fcmp one", 0.0).where(x.constant(1.0), 0.0)
    return x.apply("fcmp uno", x).where(x, size.intrinsic("copysign", x))


def _exp(x: Value, minus_one: bool = False) -> Value:
    """`2**k * exp(r)` for a small `r`, within a few units in the last place."""
    info = np.finfo(np.float32 if x.element == "float" else np.float64)
    integer, limit = f"i{info.bits}", float(info.maxexp)  # Past it, the result is 0 or infinite.
    size = (
        x.intrinsic("fabs")
        .apply("fcmp olt", limit)
        .where(x, x.constant(limit).intrinsic("copysign", x))
    )
    k = size.apply("fmul", 1 / math.log(2)).intrinsic("rint")
    r = x.apply("fcmp uno", x).where(x, size)
    for part in 0.693359375, -2.1219444005469058e-4:  # They sum to log(2); the first is short.
        r = k.intrinsic("fmuladd", -part, r)
    series = x.constant(0.0)
    for n in range(7 if info.bits == 32 else 13, 0, -1):
        series = series.intrinsic("fmuladd", r, 1 / math.factorial(n))
    result, whole = series.intrinsic("fmuladd", r, 1.0), k.cast("fptosi", integer)
    for half in (first := whole.apply("ashr", 1)), whole - first:  # `2**k` alone might overflow.
        result = result.apply(
            "fmul", ((half + (info.maxexp - 1)) << info.nmant).cast("bitcast", x.element)
        )
    if minus_one:
        return k.apply("fcmp oeq", 0.0).where(series.apply("fmul", x), result.apply("fsub", 1.0))
    return result


def _comparisons(prefix: str, equal: str, unequal: str) -> dict[str, Any]:
    names = {"eq": equal, "ne": unequal} | {x: prefix + x for x in COMPARISONS[2:]}
    return {name: _instruction(instruction) for name, instruction in names.items()}


def _ordering(sign: str) -> dict[str, Any]:
    return _comparisons("icmp " + sign, "icmp eq", "icmp ne") | {
        "min": lambda x, y: x.intrinsic(sign + "min", y),
        "max": lambda x, y: x.intrinsic(sign + "max", y),
        "clamp": lambda low, x, high: x.intrinsic(sign + "max", low).intrinsic(sign + "min", high),
    }


_FLOAT: dict[str, Callable[..., Value]] = {
    **{name: _instruction("f" + name) for name in ("add", "sub", "mul", "div")},
    **_comparisons("fcmp o", "fcmp oeq", "fcmp une"),
    "neg": lambda x: x.function.emit(x.element, f"fneg {x}", x.lanes),
    "abs": lambda x: x.intrinsic("fabs"),
    "sign": _sign,
    "square": lambda x: x.apply("fmul", x),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: x.constant(1.0).apply("fdiv", x.intrinsic("sqrt")),
    "pow": lambda x, y: x.intrinsic("pow", y),
    "exp": _exp,
    "expm1": lambda x: _exp(x, minus_one=True),
    "min": lambda x, y: x.intrinsic("minimum", y),
    "max": lambda x, y: x.intrinsic("maximum", y),
    "clamp": lambda low, x, high: x.intrinsic("maximum", low).intrinsic("minimum", high),
    "is_finite": lambda x: x.intrinsic("fabs").apply("fcmp olt", math.inf),
}
_BITS: dict[str, Callable[..., Value]] = {
    **{name: _instruction(name) for name in ("and", "or", "xor")},
    "not": lambda x: x ^ -1,
}
_INTEGER = {
    **_BITS,
    **{name: _instruction(name) for name in ("add", "sub", "mul")},
    "neg": lambda x: x.constant(0) - x,
    "shift_right_arithmetic": lambda x, y: x.apply("ashr", y.intrinsic("umin", 31)),
    "shift_left": lambda x, y: (y < 32).where(x << y, 0),
    "shift_right_logical": lambda x, y: (y < 32).where(x >> y, 0),
}
_PRIMITIVES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("float64", "float32", "float16", "bfloat16"), _FLOAT),
    "int32": _INTEGER | _ordering("s"),
    "uint32": _INTEGER | _ordering("u"),
    "bool": _BITS | _ordering("u"),
}


def holds(dtype: str) -> bool:
    """Whether a loop can load and store this dtype."""
    return dtype in STORED and (dtype != "float16" or has_half_conversions())


def knows(name: str, operands: Sequence[str], result: str) -> bool:
    """Whether a loop can compute this primitive on these dtypes."""
    if not all(map(holds, (*operands, result))):
        return False
    if "uint16" in (*operands, result):  # It serves only to make a bfloat16 from its bits.
        return (name, *operands, result) in (
            ("convert_element_type", "uint32", "uint16"),
            ("bitcast_convert_type", "uint16", "bfloat16"),
        )
    if name == "select_n":
        return len(operands) == 3 and operands[0] == "bool"
    if name == "convert_element_type":  # From float64 to a half type, it would round twice.
        if "float" not in result:
            return result == "bool" or "float" not in operands[0]
        exact = operands[0] not in ("float64", "int32", "uint32")
        return exact or result in ("float32", "float64")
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


def evaluate(
    program: Program,
    wanted: Sequence[int],
    known: Mapping[int, Value],
    read: Callable[[int], Value],
    lanes: int,
) -> dict[int, Value]:
    """The values at the positions `wanted`. Those already `known` have one lane."""
    needed = set(wanted)
    for position in range(max(wanted), -1, -1):
        if position in needed and position not in known:
            needed.update(program.nodes[position].operands)
    values: dict[int, Value] = {}
    for position in sorted(needed):
        if position in known:
            values[position] = known[position].spread(lanes)
        elif program.nodes[position].name in INPUTS:
            values[position] = read(position)
        else:
            values[position] = _compute(program, position, values, known)
    return values


def _compute(
    program: Program, position: int, values: Mapping[int, Value], known: Mapping[int, Value]
) -> Value:
    name, dtype, _, operands, *_ = program.nodes[position]
    x, *others = (values[i] for i in operands)
    source = program.nodes[operands[0]].dtype
    if name == "identity" or (name == "convert_element_type" and source == dtype):
        return x
    if name == "select_n":
        return x.where(others[1], others[0])
    if dtype == "uint16":
        return x.cast("trunc", "i16")
    if name == "bitcast_convert_type":
        x = x.cast("zext", "i32") << 16 if dtype == "bfloat16" else x
        return x.cast("bitcast", "float" if "float" in dtype else "i32")
    if name == "convert_element_type":
        return _round(_convert(x, source, dtype), dtype)
    if name == "mul" and (mask := _mask_among(program, position)) is not None:
        factor = values[operands[1 - mask]]
        return values[operands[mask]].apply("fcmp une", 0.0).where(factor, 0.0)
    if name == "pow" and (needed := _needed(program, position, known)):
        result = x.function.variable(x)
        with x.function.when(needed):
            x.function.call("void", "llvm.sideeffect")  # Or LLVM would compute it regardless.
            result.store(_round(_FLOAT[name](x, *others), dtype))
        return result.load(x.element, x.lanes)
    return _round(_PRIMITIVES[source][name](x, *others), dtype)


def _mask_among(program: Program, position: int) -> int | None:
    """Which factor of a product is cast from booleans. XLA then selects, so `False * nan` is 0."""
    product = program.nodes[position]
    if not product.dtype.startswith("float"):  # XLA does multiply in bfloat16.
        return None
    for which, factor in enumerate(program.nodes[i] for i in product.operands):
        is_a_cast = factor.name == "convert_element_type" and factor.width == product.width
        if is_a_cast and program.nodes[factor.operands[0]].dtype == "bool":
            return which
    return None


def _needed(program: Program, position: int, known: Mapping[int, Value]) -> Value | None:
    """Whether a slow value is needed, if a scalar decides that by choosing a side of a `where`.

    `where(exponent == 0.5, sqrt(x), x**exponent)` is many times faster with such a branch.
    """
    users = [x for x in program.nodes for i in x.operands if i == position]
    if position in program.outputs or [x.name for x in users] != ["select_n"]:
        return None
    choice, _, if_true = users[0].operands
    while program.nodes[choice].name == "identity":
        (choice,) = program.nodes[choice].operands
    if choice not in known:
        return None
    return known[choice].first() if position == if_true else known[choice].first() ^ 1


def _convert(x: Value, source: str, dtype: str) -> Value:
    if dtype == "bool":
        return x.apply("fcmp une", 0.0) if "float" in source else x.apply("icmp ne", 0)
    if "int" in dtype:
        return x.cast("zext", "i32") if source == "bool" else x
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
