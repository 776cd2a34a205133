"""The two library functions that kernels call, for `printf` and for a failed `assert`."""

import itertools
import re
import struct
from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.machine import Warp

_CONVERSION = re.compile(r"%([-+ #0-9.]*)(h*|l*)([diuxXoceEfFgGsp%])")


def _byte_string(warp: Warp, address: int, count: int) -> bytes:
    return warp.launch.memory.read(address + np.arange(count)).tobytes()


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
def print_formatted(warp: Warp, count: Any, template: Any, values: Any) -> None:
    for _ in warp.each_lane():
        print(
            _formatted(warp, _text(warp, warp.uniform(template, "u64")), warp.uniform(values, "u64")), end=""
        )
    warp.set(count, np.zeros(32, np.uint32))


@instruction("call.__assertfail")
def fail_assertion(warp: Warp, result: None, message: Any, file: Any, line: Any, *rest: Any) -> None:
    for _ in warp.each_lane():
        where = f"{_text(warp, warp.uniform(file, 'u64'))}:{warp.uniform(line, 'u32')}"
        raise EmulationError(f"the assertion `{_text(warp, warp.uniform(message, 'u64'))}` at {where} failed")
