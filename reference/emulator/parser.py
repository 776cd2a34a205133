"""PTX text to a list of instructions, with scoped names resolved. It knows syntax, not meaning."""

import re
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nvfp4.reference.emulator.errors import EmulationError


class Register(NamedTuple):
    name: str  # unique in the kernel
    bits: int  # 1 for a predicate


class Address(NamedTuple):
    base: Any
    offset: int
    coordinates: list[Any]  # of a tensor copy


class Variable(NamedTuple):
    """A parameter or a shared array."""

    name: str
    nbytes: int  # 0 for the dynamic shared array
    alignment: int


@dataclass
class Instruction:
    """An operand is a Register, an int (a float's bits), an Address, a list (a vector, or `a|b`), None
    for `_`, or a str: a special register or a variable. A label has become an instruction's index."""

    opcode: str
    operands: list[Any]
    guard: Register | None
    negated: bool
    line: int
    text: str

    def __str__(self) -> str:
        return f"line {self.line}, `{self.text if len(self.text) < 100 else self.text[:97] + '...'}`"


@dataclass
class Program:
    parameters: list[Variable]
    shared: list[Variable]
    instructions: list[Instruction] = field(default_factory=list)


_ENTRY = re.compile(r"\.entry\s+[\w$]+\s*(?:\((.*?)\))?[^{]*", re.DOTALL)
_VARIABLE = r"(?:\s+\.align\s+(\d+))?\s+\.[a-z](\d+)\s+(?:\.\w+\s+(?:\d+\s+)?)*([\w$]+)(?:\[(\d*)\])?"
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|(?P<text>[^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")


def _variables(space: str, text: str) -> list[Variable]:
    found = []
    for match in re.finditer(rf"\.{space}{_VARIABLE}", text):
        alignment, bits, name, count = match.groups()
        item = int(bits) // 8
        found.append(Variable(name, item * (1 if count is None else int(count or 0)), int(alignment or item)))
    return found


def _declare(text: str, scope: ChainMap[str, Any], suffix: int) -> None:
    _, kind, names = text.split(None, 2)
    bits = 1 if kind == ".pred" else int(kind[2:].removesuffix("x2")) * (2 if kind.endswith("x2") else 1)
    for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", names):
        for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
            scope[name] = Register(f"{name}#{suffix}", bits)


def _operand(text: str, scope: ChainMap[str, Any]) -> Any:
    text = text.strip()
    if text.startswith("["):
        place, *coordinates = _OPERAND.findall(text[1:-1])
        base, _, offset = place.partition("+")
        return Address(
            _operand(base, scope),
            int(offset or "0", 0),
            _operand(coordinates[0], scope) if coordinates else [],
        )
    if text.startswith("{") or "|" in text:
        return [_operand(part, scope) for part in re.split("[,|]", text.strip("{}"))]
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", text):
        return int(text.removesuffix("U"), 0)
    return None if text == "_" else scope.get(text, text)


def parse(ptx: str) -> Program:
    """The first `.entry` of a module."""
    ptx = re.sub(r"//[^\n]*|/\*.*?\*/", lambda comment: "\n" * comment[0].count("\n"), ptx, flags=re.DOTALL)
    entry = _ENTRY.search(ptx)
    if entry is None:
        raise EmulationError("the PTX has no .entry")
    declarations = "\n".join(re.findall(r"(?<![\w:])\.shared\s[^;]*", ptx))
    program = Program(_variables("param", entry[1] or ""), _variables("shared", declarations))

    scope: ChainMap[str, Any] = ChainMap()
    statements: list[tuple[str, ChainMap[str, Any], int]] = []
    position, line = entry.end(), 1 + ptx.count("\n", 0, entry.end())
    while match := _STATEMENT.match(ptx, position):
        start = line + ptx.count("\n", position, match.start(match.lastgroup or 0))
        line, position = line + match[0].count("\n"), match.end()
        if match["brace"]:
            scope = scope.new_child() if match["brace"] == "{" else scope.parents
            if len(scope.maps) == 1:
                break
        elif match["label"]:
            scope[match["label"]] = len(statements)
        elif match["text"].startswith(".reg"):
            _declare(match["text"], scope, position)
        elif not match["text"].startswith((".shared", ".pragma")):
            statements.append((" ".join(match["text"].split()), scope, start))

    for text, scope, line in statements:  # only now are forward labels known
        parts = _INSTRUCTION.fullmatch(text)
        assert parts
        operands = [_operand(operand, scope) for operand in _OPERAND.findall(parts[4])]
        guard = _operand(parts[2], scope) if parts[2] else None
        program.instructions.append(Instruction(parts[3], operands, guard, bool(parts[1]), line, text))
    return program
