"""A parsed kernel: its instructions, their operands, and its variables."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from nvfp4.reference.emulator.targets import Target


class Register(NamedTuple):
    name: str  # unique in the kernel
    bits: int  # 1 for a predicate

    def __str__(self) -> str:
        return self.name.partition("#")[0]


class Negated(NamedTuple):
    predicate: Register


class Address(NamedTuple):
    base: Any
    offset: int
    coordinates: list[Any]  # the tensor coordinates of a TMA copy, or empty


class Variable(NamedTuple):
    """A parameter, or a variable in memory."""

    name: str
    nbytes: int  # 0 for the dynamic shared array
    alignment: int
    kind: str  # the type of an element, such as "u32", "f32" or "b8"


def as_vector(operand: Any) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]


def _registers(operand: Any) -> list[Register]:
    if isinstance(operand, list | Negated):
        return [register for part in operand for register in _registers(part)]
    return [operand] if isinstance(operand, Register) else []


@dataclass
class Instruction:
    """One parsed PTX instruction.

    An operand is a Register, a Negated one, an int (a number, a float's bits, or the index that a label
    points to), an Address, a list (a vector, or `a|b`), None for `_`, or a str (a special register or a
    variable).
    """

    opcode: str
    operands: list[Any]
    guard: Register | None
    negated: bool
    line: int
    text: str
    source: str = ""  # the file and line that it was compiled from, if the PTX says

    @cached_property
    def results(self) -> list[Register]:
        return _registers(self.operands[:1])

    @cached_property
    def sources(self) -> list[Register]:
        """The registers in the operands after the first, except those inside an address."""
        return _registers(self.operands[1:])

    @cached_property
    def result_names(self) -> set[str]:
        return {register.name for register in self.results}

    @cached_property
    def reads(self) -> set[str]:
        """The names of its guard, its sources and the registers in its addresses."""
        addresses = [[at.base, at.coordinates] for at in self.operands if isinstance(at, Address)]
        return {register.name for register in _registers([self.guard, self.sources, addresses])}

    def __str__(self) -> str:
        text = self.text if len(self.text) < 100 else self.text[:97] + "..."
        return f"line {self.line}, `{text}`" + (self.source and f", from {self.source}")


@dataclass
class Program:
    name: str
    target: Target
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]  # the entry's directives, such as maxntid
    shared: list[Variable]
    local: list[Variable] = field(default_factory=list)
    globals: dict[Variable, bytes] = field(default_factory=dict)  # with their initial values
    constants: dict[Variable, bytes] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)
