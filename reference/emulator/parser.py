"""Parses PTX text into instructions, with scoped names resolved. It knows syntax, not meaning."""

import re
import struct
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.program import Address, Instruction, Negated, Program, Register, Variable
from nvfp4.reference.emulator.source_lines import source_lines
from nvfp4.reference.emulator.targets import Target

_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)(?=\{)")
_IGNORED = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:loc|file)\s[^\n]*", re.DOTALL | re.MULTILINE)
_VARIABLE = r"(?:\s+\.align\s+(\d+))?\s+\.([a-z](\d+))\s+(?:\.\w+\s+(?:\d+\s+)?)*([\w$]+)(?:\[(\d*)\])?"
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|(?P<text>[^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([^\s{\[]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_DECIMAL = re.compile(r"-?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")
_REGISTERS = re.compile(r"\.reg\s*(?:\.v([24])\s*)?\.(?:pred|[a-z]+(8|16|32|64|128)(x2)?)\s+(.*)", re.DOTALL)
_FUNCTION = re.compile(r"\.func\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?[^{;]*(?=\{)")
_CALL = re.compile(r"(?:@(!?)(\S+) )?call(?:\.uni)? ?(?:\(([^)]*)\) ?, ?)?([%\w$]+) ?(?:, ?\(([^)]*)\))?.*")
_CALL_PARAMETER, _RETURN = "passed#", "return#"  # No name in PTX has a "#".


def _variables(space: str, text: str) -> list[Variable]:
    found = []
    for match in re.finditer(rf"\.{space}{_VARIABLE}", text):
        alignment, kind, bits, name, count = match.groups()
        item = int(bits) // 8
        nbytes = item * (1 if count is None else int(count or 0))
        found.append(Variable(name, nbytes, int(alignment or item), kind))
    return found


def _declare_registers(text: str, scope: ChainMap[str, Any], suffix: int) -> None:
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


def _instruction(text: str, scope: ChainMap[str, Any], line: int, source: str) -> Instruction:
    parts = _INSTRUCTION.fullmatch(text)
    assert parts
    opcode, operands = parts[3], [_operand(operand, scope) for operand in _OPERAND.findall(parts[4])]
    for index, operand in enumerate(operands):
        if isinstance(operand, str) and _DECIMAL.fullmatch(operand):  # It takes the type of the sources.
            raw = struct.pack("<d" if opcode.endswith("64") else "<f", float(operand))
            operands[index] = int.from_bytes(raw, "little")
    if opcode.startswith("brx"):
        operands[1] = [_operand(label, scope) for label in scope[f".branchtargets {parts[4].split()[-1]}"]]
    elif opcode.startswith("ret") and _RETURN in scope:
        opcode, operands = "bra", [scope[_RETURN]]
    elif ".param" in opcode and _CALL_PARAMETER in str(operands):
        opcode = re.sub(r"\.param(::func)?", ".local", opcode)
    guard = _operand(parts[2], scope) if parts[2] else None
    return Instruction(opcode, operands, guard, bool(parts[1]), line, text, source)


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


class _Reader:
    """Collects a kernel's statements, with the bodies of the functions that it calls in their place."""

    def __init__(self, ptx: str, program: Program) -> None:
        self._ptx, self._program = ptx, program
        self._functions = {match[2]: match for match in _FUNCTION.finditer(ptx)}
        self.statements: list[tuple[str, ChainMap[str, Any], int]] = []  # with their scopes and lines

    def read(self, position: int, scope: ChainMap[str, Any]) -> None:
        ptx, label = self._ptx, ""
        line = 1 + ptx.count("\n", 0, position)
        while match := _STATEMENT.match(ptx, position):
            start = line + ptx.count("\n", position, match.start(match.lastgroup or 0))
            line, position, text = line + match[0].count("\n"), match.end(), match["text"]
            if match["brace"]:
                scope = scope.new_child() if match["brace"] == "{" else scope.parents
                if len(scope.maps) == 1:
                    break
            elif match["label"]:
                scope[label := match["label"]] = len(self.statements)
            elif text.startswith("."):
                self._declare(text, scope, position, label)
            elif call := _CALL.fullmatch(text := " ".join(text.split())):
                self._call(call, scope, start)
            else:
                self.statements.append((text, scope, start))
        self.statements.append(("ret", scope, line))  # Running off the end of a body is a return.

    def _declare(self, text: str, scope: ChainMap[str, Any], position: int, label: str) -> None:
        program = self._program
        if text.startswith(".reg"):
            _declare_registers(text, scope, position)
        elif text.startswith(".branchtargets"):
            scope[f".branchtargets {label}"] = text.removeprefix(".branchtargets").split(",")
        local = _variables("local", text)
        for variable in _variables("param", text):  # A call's parameters are kept in local memory.
            scope[variable.name] = f"{_CALL_PARAMETER}{position}"
            local.append(variable._replace(name=scope[variable.name]))
        program.local += [variable for variable in local if variable not in program.local]
        program.shared += [
            variable for variable in _variables("shared", text) if variable not in program.shared
        ]

    def _call(self, call: re.Match[str], scope: ChainMap[str, Any], line: int) -> None:
        """Inlines a function. One that is recursive, or not in the module, is the instruction `call.name`."""
        negated, guard, results, name, arguments = call.groups("")
        function = self._functions.pop(name, None)
        if function is None:
            text = f"call.{name} {results or '_'}, {arguments}"
            self.statements.append((f"@{negated}{guard} {text}" if guard else text, scope, line))
            return
        formal = [variable.name for variable in _variables("param", f"{function[1]} {function[3]}")]
        actual = [_operand(word, scope) for word in re.findall(r"[%\w$]+", f"{results} {arguments}")]
        inner = dict(zip(formal, actual, strict=True))
        if guard:
            self.statements.append((f"@{'' if negated else '!'}{guard} ret", scope.new_child(inner), line))
        self.read(function.end(), ChainMap(inner))
        inner[_RETURN], self._functions[name] = len(self.statements), function


def parse(module: str, name: str | None = None) -> Program:
    """Parses the `.entry` of a module that has this name. A module with only one needs no name."""
    ptx = _IGNORED.sub(lambda comment: "\n" * comment[0].count("\n"), module)
    entry = _find_entry(ptx, name)
    program = _header(ptx, entry)
    reader = _Reader(ptx, program)
    reader.read(entry.end(), ChainMap())  # Forward labels are known only after this.
    statements = reader.statements
    sources = source_lines(module, ptx.count("\n", 0, entry.end()))
    program.instructions = [_instruction(*found, sources[found[2]]) for found in statements]
    words = set(re.findall(r"[\w$]+", " ".join(text for text, _, _ in statements)))
    program.shared = [array for array in program.shared if array.name in words or not array.nbytes]
    program.globals, program.constants = (dict(_statics(ptx, space, words)) for space in ("global", "const"))
    return program
