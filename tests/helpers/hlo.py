"""Counts the work in a program that XLA has optimized for a GPU, from the program's text.

A launch is an instruction that gives the device work. Most are one kernel, but a sort is several.
"""

import math
import re
from dataclasses import dataclass, field, replace

_NO_WORK = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("after-all", "add-dependency", "opt-barrier"),
}
_COLLECTIVES = {
    *("all-reduce", "all-gather", "all-to-all", "ragged-all-to-all"),
    *("collective-permute", "collective-broadcast", "reduce-scatter"),
}
_HEADING = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{")
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<opcode>[a-z][a-z0-9-]*)"
    r"\((?P<operands>.*?)\)(?P<attributes>, .*)?"
)
_ARRAY_TYPE = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


@dataclass(frozen=True)
class Instruction:
    """One line of a program. `type` is that of its result, such as `f32[8192,64]{1,0}`."""

    name: str
    type: str
    opcode: str
    operands: str = field(repr=False)
    attributes: str = field(repr=False)

    @property
    def bytes(self):
        """The size of its results."""
        total = 0
        for bits, shape in _ARRAY_TYPE.findall(self.type):
            total += math.prod(map(int, re.findall(r"\d+", shape))) * int(bits or 8) // 8
        return total

    def called(self, *keys):
        """The names of the computations that it lists under any of the attributes `keys`."""
        lists = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{.*?\}}|%[\w.-]+)", self.attributes)
        return re.findall(r"%([\w.-]+)", " ".join(lists))

    def __str__(self):
        source = re.search(r'op_name="(.*?)"', self.attributes)
        return f"{self.name} {re.sub(r'{.*?}', '', self.type)} {source[1] if source else ''}"


@dataclass
class Block:
    """A program, a turn of a loop or a branch. Printing it lists its launches, indented.

    Attributes:
        own_launches: Its kernels, copies and collectives, without those in its loops and branches.
        loops: Those directly in it.
        conditionals: Those directly in it, each as a list of branches.
    """

    own_launches: list[Instruction] = field(default_factory=list)
    loops: list["Loop"] = field(default_factory=list)
    conditionals: list[list["Block"]] = field(default_factory=list)

    def blocks(self):
        """This block, and all that are inside it at any depth."""
        inner = [loop.turn for loop in self.loops]
        inner += [branch for branches in self.conditionals for branch in branches]
        return [self, *(block for child in inner for block in child.blocks())]

    @property
    def launches(self):
        """Every launch at any depth. Those of a loop count once, and so do each branch's."""
        return [launch for block in self.blocks() for launch in block.own_launches]

    @property
    def all_loops(self):
        """The loops at any depth, the outer ones first."""
        return [loop for block in self.blocks() for loop in block.loops]

    @property
    def waits(self):
        """The number of conditionals and of loops of unknown length, at any depth.

        At each of them, and in each turn, the host waits for the device to tell it what comes next.
        """
        conditionals = sum(len(block.conditionals) for block in self.blocks())
        return conditionals + sum(loop.length is None for loop in self.all_loops)

    @property
    def copies(self):
        """The launches that only copy an array."""
        return [x for x in self.launches if x.opcode == "copy"]

    @property
    def collective_bytes(self):
        """The size of what the collectives among `launches` leave on each device."""
        return sum(x.bytes for x in self.launches if x.opcode in _COLLECTIVES)

    def __str__(self):
        inner = [(f"loop of {x.length or 'unknown'} turns", x.turn) for x in self.loops]
        inner += [(f"branch {i}", x) for xs in self.conditionals for i, x in enumerate(xs)]
        lines = [str(launch) for launch in self.own_launches]
        for title, block in inner:
            lines += [f"{title}:", *(f"    {line}" for line in str(block).splitlines())]
        return "\n".join(lines)


@dataclass
class Loop:
    """A loop, with its number of turns if XLA knows it. Otherwise a `turn` includes the test."""

    length: int | None
    turn: Block


def read(text):
    """The outermost block of a compiled program's `as_text()`."""
    computations, entry = _computations(text)
    return _block(computations, [entry])


def _computations(text):
    """The instructions of each computation by its name, and the name of the outermost one."""
    computations, current, entry = {}, None, None
    for line in text.splitlines():
        if heading := _HEADING.fullmatch(line):
            current = computations[heading["name"]] = []
            if heading["entry"]:
                entry = heading["name"]
        elif line == "}":
            current = None
        elif current is not None and line.startswith(("  %", "  ROOT ")):
            parts = _INSTRUCTION.fullmatch(line)
            assert parts, f"This line would go uncounted: {line}"
            current.append(Instruction(**parts.groupdict(default="")))
    return computations, entry


def _block(computations, names):
    block = Block()
    for instruction in _inlined(computations, names):
        if instruction.opcode == "while":
            block.loops.append(_loop(computations, instruction))
        elif instruction.opcode == "conditional":
            keys = "branch_computations", "true_computation", "false_computation"
            branches = [_block(computations, [name]) for name in instruction.called(*keys)]
            block.conditionals.append(branches)
        elif instruction.opcode not in _NO_WORK:
            block.own_launches.append(instruction)
    return block


def _loop(computations, instruction):
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes):
        return Loop(int(known[1]), _block(computations, instruction.called("body")))
    return Loop(None, _block(computations, instruction.called("body", "condition")))


def _inlined(computations, names):
    """The instructions of the computations, with calls opened and each asynchronous pair as one."""
    for name in names:
        for instruction in computations[name]:
            opcode = instruction.opcode
            if opcode in ("call", "async-start"):
                yield from _inlined(computations, instruction.called("to_apply", "calls"))
            elif opcode == "async-done" or opcode.endswith("-start"):
                continue  # The type of a start includes its operands, so its end stands for it.
            elif opcode == "fusion" and _only_copies(computations, instruction):
                yield replace(instruction, opcode="copy")
            else:
                yield replace(instruction, opcode=opcode.removesuffix("-done"))


def _only_copies(computations, fusion):
    (name,) = fusion.called("calls")
    return {x.opcode for x in computations[name]} - _NO_WORK == {"copy"}
