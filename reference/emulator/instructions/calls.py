"""The two library functions that kernels call, for `printf` and for a failed `assert`."""

import itertools
import re
import struct

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.instructions.spaces import generic_address
from nvfp4.reference.emulator.machine import Warp
from nvfp4.reference.emulator.program import Address

_CONVERSION = re.compile(r"%([-+ #0-9.]*)(h*|l*)([diuxXoceEfFgGsp%])")


def _byte_string(warp: Warp, address: int, count: int) -> bytes:
    return warp.launch.memory.read(address + np.arange(count)).tobytes()


def _place(warp: Warp, parameter: str) -> np.ndarray:
    return generic_address(warp, Address(parameter, 0, []), "local")


def _value(warp: Warp, parameter: str, nbytes: int = 8) -> int:
    return int.from_bytes(_byte_string(warp, int(_place(warp, parameter)[0]), nbytes), "little")


def _text(warp: Warp, address: int) -> str:
    characters = (_byte_string(warp, at, 1) for at in itertools.count(address))
    return b"".join(iter(characters.__next__, b"\0")).decode(errors="replace")


def _formatted(warp: Warp, template: str, values: int) -> str:
    """Fills in a `printf` template from the packed `values`, each of which is aligned to its own size."""

    def convert(found: re.Match[str]) -> str:
        nonlocal values
        flags, length, letter = found.groups()
        if letter == "%":
            return "%"
        code = "d" if letter in "eEfFgG" else "q" if "l" in length or letter in "sp" else "i"
        code = code if letter in "dieEfFgG" else code.upper()
        size = struct.calcsize(code)
        values += -values % size + size
        (value,) = struct.unpack(code, _byte_string(warp, values - size, size))
        return f"%{flags}{letter}".replace("p", "#x") % (_text(warp, value) if letter == "s" else value)

    return _CONVERSION.sub(convert, template)


@instruction("call.vprintf")
def print_formatted(warp: Warp, count: str, template: str, values: str) -> None:
    for _ in warp.each_lane():
        print(_formatted(warp, _text(warp, _value(warp, template)), _value(warp, values)), end="")
        warp.launch.memory.write(_place(warp, count) + np.arange(4), np.zeros(4, np.uint8))


@instruction("call.__assertfail")
def fail_assertion(warp: Warp, result: None, message: str, file: str, line: str, *rest: str) -> None:
    where = f"{_text(warp, _value(warp, file))}:{_value(warp, line, 4)}"
    raise EmulationError(f"the assertion `{_text(warp, _value(warp, message))}` at {where} failed")
