"""Parses PTX text into instructions, with scoped names resolved. It knows syntax, not meaning."""

import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.source_lines import source_lines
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


_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)(?=\{)")
_IGNORED = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:loc|file)\s[^\n]*", re.DOTALL | re.MULTILINE)
_VARIABLE = r"(?:\s+\.align\s+(\d+))?\s+\.([a-z](\d+))\s+(?:\.\w+\s+(?:\d+\s+)?)*([\w$]+)(?:\[(\d*)\])?"
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|(?P<text>[^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([^\s{\[]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_REGISTERS = re.compile(r"\.reg\s*(?:\.v([24])\s*)?\.(?:pred|[a-z]+(8|16|32|64|128)(x2)?)\s+(.*)", re.DOTALL)
_CALL = re.compile(r"call(?:\.uni)?\s*(?:\(([^)]*)\)\s*,)?\s*([%\w$]+)\s*(?:,\s*\(([^)]*)\))?.*")
_CALL_PARAMETER = re.compile(r"(?:ld|st)\.param(\.\w+ .*)\[([\w$]+)(?:\+0)?\](.*)")


def _variables(space: str, text: str) -> list[Variable]:
    found = []
    for match in re.finditer(rf"\.{space}{_VARIABLE}", text):
        alignment, kind, bits, name, count = match.groups()
        item = int(bits) // 8
        nbytes = item * (1 if count is None else int(count or 0))
        found.append(Variable(name, nbytes, int(alignment or item), kind))
    return found


def _declare(text: str, scope: ChainMap[str, Any], suffix: int) -> None:
    parts = _REGISTERS.fullmatch(text)
    if parts is None:
        raise EmulationError(f"the declaration `{text}` is not modelled")
    length, bits = int(parts[1] or 0), int(parts[2] or 1) * (2 if parts[3] else 1)
    if bits == 128:  # NumPy has no integer of that width, so the register is a vector of two.
        length, bits = 2, 64
    for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", parts[4]):
        for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
            elements = {
                f"{name}.{axis}": Register(f"{name}.{axis}#{suffix}", bits) for axis in "xyzw"[:length]
            }
            scope[name] = list(elements.values()) or Register(f"{name}#{suffix}", bits)
            scope.update(elements)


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
        parts = [_operand(part, scope) for part in re.split("[,|]", text.strip("{}"))]
        return parts[0] if isinstance(parts[0], list) else parts
    if text.startswith("!"):
        return Negated(_operand(text[1:], scope))
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", text):
        return int(text.removesuffix("U"), 0)
    return None if text == "_" else scope.get(text, text)


def _without_calls(text: str, scope: ChainMap[str, Any]) -> str:
    """Rewrites a call as the instruction `call.name`, whose parameters are registers."""
    if (access := _CALL_PARAMETER.fullmatch(text)) and f".param {access[2]}" in scope:
        return "mov" + "".join(access.groups())
    return _CALL.sub(lambda call: f"call.{call[2]} {call[1] or '_'}, {call[3] or ''}", text, count=1)


def _instruction(text: str, scope: ChainMap[str, Any], line: int, source: str) -> Instruction:
    parts = _INSTRUCTION.fullmatch(
        _without_calls(text, scope) if "call" in text or ".param" in text else text
    )
    assert parts
    operands = [_operand(operand, scope) for operand in _OPERAND.findall(parts[4])]
    if parts[3].startswith("brx"):
        operands[1] = [_operand(label, scope) for label in scope[f".branchtargets {parts[4].split()[-1]}"]]
    guard = _operand(parts[2], scope) if parts[2] else None
    return Instruction(parts[3], operands, guard, bool(parts[1]), line, text, source)


def _find_entry(ptx: str, name: str | None) -> re.Match[str]:
    entries = {match[1]: match for match in _ENTRY.finditer(ptx)}
    if not entries:
        raise ValueError("the PTX has no .entry; pass the text of a module, such as `nvcc -ptx` writes")
    if name is None and len(entries) == 1:
        (name,) = entries
    if name not in entries:
        raise ValueError(
            f"entry={name!r} does not name a kernel of this PTX; use one of {', '.join(entries)}"
        )
    return entries[name]


def _module_scope(ptx: str) -> str:
    """Returns the text that lies outside all braces."""
    depth = 0
    kept = []
    for piece in re.split(r"([{}])", ptx):
        depth += (piece == "{") - (piece == "}")
        if depth == 0:
            kept.append(piece)
    return "".join(kept)


def _statics(ptx: str, space: str, used: set[str]) -> Iterator[tuple[Variable, bytes]]:
    """Yields each variable in global or constant memory that is used, with its initial bytes."""
    for match in re.finditer(rf"(?<![\w:])\.{space}\s[^;=()]*(?:=([^;]*))?;", ptx):
        for variable in _variables(space, match[0]):
            if variable.name in used:
                item = int(variable.kind[1:]) // 8
                words = re.findall(r"[^\s,{}]+", match[1] or "")
                values = [_operand(word, ChainMap()) for word in words]
                if not all(isinstance(value, int) for value in values):
                    raise EmulationError(f"only numbers are modelled as initial values of {variable.name}")
                raw = b"".join((value % 256**item).to_bytes(item, "little") for value in values)
                yield variable, raw.ljust(variable.nbytes, b"\0")


def _header(ptx: str, entry: re.Match[str]) -> Program:
    target = re.search(r"\.target\s+sm_(\d+)([af]?)", ptx)
    if target is None:
        raise ValueError("the PTX has no .target; pass the text of a whole module")
    directives = {
        name: tuple(map(int, sides.split(",")))
        for name, sides in re.findall(r"\.(\w+)\s+(\d+(?:\s*,\s*\d+)*)", entry[3])
    }
    parameters, shared = _variables("param", entry[2] or ""), _variables("shared", _module_scope(ptx))
    return Program(entry[1], Target(int(target[1]), target[2]), parameters, directives, shared)


def _statements(ptx: str, position: int, program: Program) -> Iterator[tuple[str, ChainMap[str, Any], int]]:
    """Yields each instruction of the body at `position`, with its scope and line. It records declarations."""
    scope: ChainMap[str, Any] = ChainMap()
    line, count, label = 1 + ptx.count("\n", 0, position), 0, ""
    while match := _STATEMENT.match(ptx, position):
        start = line + ptx.count("\n", position, match.start(match.lastgroup or 0))
        line, position, text = line + match[0].count("\n"), match.end(), match["text"]
        if match["brace"]:
            scope = scope.new_child() if match["brace"] == "{" else scope.parents
            if len(scope.maps) == 1:
                break
        elif match["label"]:
            scope[label := match["label"]] = count
        elif text.startswith(".reg"):
            _declare(text, scope, position)
        elif text.startswith(".param"):
            for name, *_ in _variables("param", text):
                scope[name] = scope[f".param {name}"] = Register(f"{name}#{position}", 64)
        elif text.startswith(".branchtargets"):
            scope[f".branchtargets {label}"] = text.removeprefix(".branchtargets").split(",")
        elif text.startswith((".shared", ".local")):
            program.shared += _variables("shared", text)
            program.local += _variables("local", text)
        elif not text.startswith((".pragma", ".callprototype")):
            count += 1
            yield " ".join(text.split()), scope, start
    yield "ret", scope, line  # Running off the end of a kernel is a return.


def parse(module: str, name: str | None = None) -> Program:
    """Parses the `.entry` of a module that has this name. A module with only one needs no name."""
    ptx = _IGNORED.sub(lambda comment: "\n" * comment[0].count("\n"), module)
    entry = _find_entry(ptx, name)
    program = _header(ptx, entry)
    statements = list(_statements(ptx, entry.end(), program))  # Forward labels are known only after this.
    sources = source_lines(module, ptx.count("\n", 0, entry.end()))
    program.instructions = [_instruction(*found, sources[found[2]]) for found in statements]
    words = set(re.findall(r"[\w$]+", " ".join(text for text, _, _ in statements)))
    program.shared = [array for array in program.shared if array.name in words or not array.nbytes]
    program.globals, program.constants = (dict(_statics(ptx, space, words)) for space in ("global", "const"))
    return program
