"""Integer arithmetic, logic and comparison."""

from typing import Any

import numpy as np

from nvfp4.reference.emulator.errors import EmulationError
from nvfp4.reference.emulator.instructions.registry import instruction
from nvfp4.reference.emulator.machine import Warp

_NUMBER = "<kind=[us](?:16|32|64)>"
_BITS = "<kind=pred|b(?:16|32|64)>"
_BINARY: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
COMPARISONS: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@instruction(f"<op=add|sub|mul.lo|min|max>.{_NUMBER}")
@instruction(f"<op=and|or|xor>.{_BITS}")
def binary(warp: Warp, d: Any, a: Any, b: Any, op: str, kind: str) -> None:
    warp.set(d, _BINARY[op](warp.get(a, kind), warp.get(b, kind)))


@instruction(f"<op=not>.{_BITS}")
@instruction("<op=neg>.<kind=s(?:16|32|64)>")
def unary(warp: Warp, d: Any, a: Any, op: str, kind: str) -> None:
    warp.set(d, ~warp.get(a, kind) if op == "not" else -warp.get(a, kind))


@instruction(f"mad.lo.{_NUMBER}")
def multiply_add(warp: Warp, d: Any, a: Any, b: Any, c: Any, kind: str) -> None:
    warp.set(d, warp.get(a, kind) * warp.get(b, kind) + warp.get(c, kind))


@instruction("(mul|mad).wide.<kind=[us](?:16|32)>")
def multiply_wide(warp: Warp, d: Any, a: Any, b: Any, c: Any = 0, *, kind: str) -> None:
    addend = warp.get(c, f"{kind[0]}{2 * int(kind[1:])}")
    warp.set(d, warp.get(a, kind).astype(addend.dtype) * warp.get(b, kind) + addend)


@instruction(f"<op=div|rem>.{_NUMBER}")
def divide(warp: Warp, d: Any, a: Any, b: Any, op: str, kind: str) -> None:
    x, y = warp.get(a, kind), warp.get(b, kind)
    if not y[warp.active].all():
        raise EmulationError("division by zero")
    remainder = np.fmod(x, y)  # toward zero, unlike // and %
    warp.set(d, remainder if op == "rem" else (x - remainder) // y)


@instruction("sh<side=[lr]>.<kind=[bus](?:16|32|64)>")
def shift(warp: Warp, d: Any, a: Any, b: Any, side: str, kind: str) -> None:
    x = warp.get(a, kind)
    count = np.minimum(warp.get(b, "u32"), 64).astype(x.dtype)  # NumPy clamps long shifts as PTX does
    warp.set(d, x << count if side == "l" else x >> count)


@instruction("shf.<side=[lr]>.wrap.b32")
def funnel_shift(warp: Warp, d: Any, low: Any, high: Any, count: Any, side: str) -> None:
    both, by = warp.bits(high, 32).astype(np.uint64) << 32 | warp.bits(low, 32), warp.bits(count, 32) & 31
    warp.set(d, both << by >> 32 if side == "l" else both >> by)


@instruction("bfi.b<width=32|64>")
def insert_field(warp: Warp, d: Any, field: Any, base: Any, start: Any, length: Any, width: str) -> None:
    at, count = (warp.bits(operand, 8).astype(np.uint64) for operand in (start, length))
    mask = ((1 << count) - 1) << at
    warp.set(d, warp.bits(base, int(width)) & ~mask | (warp.bits(field, int(width)) << at) & mask)


@instruction("bfe.u<width=32|64>")
def extract_field(warp: Warp, d: Any, a: Any, start: Any, length: Any, width: str) -> None:
    at, count = (warp.bits(operand, 8).astype(np.uint64) for operand in (start, length))
    warp.set(d, warp.bits(a, int(width)) >> at & ((1 << count) - 1))


@instruction("lop3.b32")
def truth_table(warp: Warp, d: Any, a: Any, b: Any, c: Any, table: int) -> None:
    x, y, z = (warp.bits(operand, 32) for operand in (a, b, c))
    result = np.zeros(32, np.uint32)
    for row in range(8):
        if table >> row & 1:
            result |= (x if row & 4 else ~x) & (y if row & 2 else ~y) & (z if row & 1 else ~z)
    warp.set(d, result)


@instruction("setp.<op=eq|ne|lt|le|gt|ge>.<kind=[bus](?:16|32|64)>")
def compare(warp: Warp, p: Any, a: Any, b: Any, op: str, kind: str) -> None:
    warp.set(p, COMPARISONS[op](warp.get(a, kind), warp.get(b, kind)))


@instruction("cvt.<sign=[us]><width=8|16|32|64>.<kind=[us](?:8|16|32|64)>")
def convert(warp: Warp, d: Any, a: Any, sign: str, width: str, kind: str) -> None:
    warp.set(d, warp.get(a, kind).astype(f"{'i' if sign == 's' else 'u'}{int(width) // 8}"))
